"""Starting and stopping the daemon."""

import asyncio
import contextlib
import fcntl
import logging
import logging.handlers
import os
import resource
import signal
import socket
from pathlib import Path

from .. import __version__, paths
from ..cgroups import layout
from ..errors import Error
from ..network import docker_driver, namespaces
from . import health, housekeeping, requests
from .adopted import guests
from .connecting import endpoints
from .counting import recording
from .node import Node
from .server import Server

log = logging.getLogger(__name__)

SD_LISTEN_FDS_START = 3
_LOG_BYTES = 10 << 20


def run(log_file: Path | None) -> None:
    if os.geteuid() != 0:
        raise Error("the daemon must run as root")
    os.umask(0o022)
    _start_logging(log_file)
    for directory, mode in ((paths.HOSTS, 0o755), (paths.JOURNAL, 0o700)):
        directory.mkdir(mode, parents=True, exist_ok=True)
    try:
        # The descriptor stays open, and the lock held, until we exit.
        fcntl.flock(os.open(paths.LOCK, os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Error("the daemon is already running") from None
    namespaces.make_pinboard(paths.NAMESPACES)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    log.info("condor_docker_net %s starts", __version__)
    inherited = _inherited_sockets()
    hooks = inherited.get(paths.SOCKET) or _listen(paths.SOCKET, 0o666)
    driver = inherited.get(paths.DRIVER_SOCKET) or _listen(paths.DRIVER_SOCKET, 0o600)
    proxy = inherited.get(paths.PROXY_SOCKET) or _listen(paths.PROXY_SOCKET, 0o666)
    with contextlib.suppress(FileExistsError):
        paths.PROXY_LINK.symlink_to(paths.PROXY_SOCKET)
    asyncio.run(_serve(hooks, driver, proxy))


async def _serve(hooks: socket.socket, driver: socket.socket, proxy: socket.socket) -> None:
    node = Node(layout.detect())
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        loop.add_signal_handler(number, _stop)
    loop.add_signal_handler(signal.SIGHUP, lambda: node.spawn(health.reload(node)))
    housekeeping.recover(node)
    await health.reload(node)
    docker_driver.serve(driver, endpoints.Endpoints(node))
    node.spawn(guests.serve(node, proxy))
    node.spawn(housekeeping.keep_house(node))
    recording.start(node)
    await Server(node, requests.handle).serve(hooks)


def _stop() -> None:
    """Stopping is crashing: the journal is always current, and jobs keep their links."""
    log.info("stopping")
    logging.shutdown()
    os._exit(0)


def _start_logging(file: Path | None) -> None:
    handler: logging.Handler = logging.StreamHandler()
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        handler = logging.handlers.RotatingFileHandler(file, maxBytes=_LOG_BYTES, backupCount=1, errors="replace")
    pattern = "%(asctime)s %(levelname)s %(message)s" if file else "%(levelname)s %(message)s"
    logging.basicConfig(level=logging.WARNING, format=pattern, handlers=[handler])
    logging.getLogger("condor_docker_net").setLevel(logging.INFO)


def _inherited_sockets() -> dict[Path, socket.socket]:
    """systemd's socket activation."""
    if os.environ.pop("LISTEN_PID", None) != str(os.getpid()):
        return {}
    numbers = range(SD_LISTEN_FDS_START, SD_LISTEN_FDS_START + int(os.environ.pop("LISTEN_FDS")))
    listeners = [socket.socket(fileno=number) for number in numbers]
    for listener in listeners:
        listener.set_inheritable(False)
    return {Path(listener.getsockname()): listener for listener in listeners}


def _listen(path: Path, mode: int) -> socket.socket:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(mode)
    listener.listen(socket.SOMAXCONN)
    return listener
