"""The logger of both services, and where its lines go."""

import logging
import logging.handlers
from pathlib import Path

log = logging.getLogger("condor_docker_net")


def start_logging(file: Path | None, megabytes: int) -> None:
    """Log to a file that is rotated at this size, or else to standard error. A full disk costs only the lines."""
    handler: logging.Handler = logging.StreamHandler()
    if file:
        handler = logging.handlers.RotatingFileHandler(file, "a", megabytes << 20, 1, delay=True, errors="replace")
    logging.basicConfig(format="%(asctime)s " * bool(file) + "%(levelname)s %(message)s", handlers=[handler])
    logging.raiseExceptions = False
    log.setLevel(logging.INFO)
