"""Becoming another program without leaving a trace of Python in it."""

import _signal  # type: ignore[import-not-found]
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def original_environment() -> dict[bytes, bytes]:
    """The environment that we were started with; Python has since put LC_CTYPE into `os.environ`."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = (entry.partition(b"=") for entry in file.read().split(b"\0"))
            return {name: value for name, _, value in entries if name}
    except PermissionError:  # the starter runs some docker commands with two different uids; never a job
        return dict(os.environb)


def become(argv: list[bytes], environment: dict[bytes, bytes]) -> "NoReturn":
    """Exec `argv`; returns only by raising OSError."""
    # Python ignores SIGXFSZ and SIGPIPE, and an exec passes that on. So does the starter, but only for SIGPIPE.
    _signal.signal(_signal.SIGXFSZ, _signal.SIG_DFL)
    os.execve(argv[0], argv, environment)


def complain(message: str) -> None:
    os.write(2, os.fsencode(f"condor_docker_net: {message}\n"))
