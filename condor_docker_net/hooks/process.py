"""Becoming another program without leaving a trace of Python in it."""

import _signal  # type: ignore[import-not-found]
import posix
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def to_bytes(text: str) -> bytes:
    return text.encode(sys.getfilesystemencoding(), "surrogateescape")


def to_text(data: bytes) -> str:
    return data.decode(sys.getfilesystemencoding(), "surrogateescape")


def original_environment() -> dict[bytes, bytes]:
    """The environment that we were started with; Python has since put LC_CTYPE into `os.environ`."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = (entry.partition(b"=") for entry in file.read().split(b"\0"))
            return {name: value for name, _, value in entries if name}
    except PermissionError:  # the starter runs some docker commands with two different uids; never a job
        return dict(posix.environ)


def become(argv: list[bytes], environment: dict[bytes, bytes]) -> "NoReturn":
    """Exec `argv`; returns only by raising OSError."""
    # Python ignores SIGXFSZ and SIGPIPE, and an exec passes that on. So does the starter, but only for SIGPIPE.
    _signal.signal(_signal.SIGXFSZ, _signal.SIG_DFL)
    posix.execve(argv[0], argv, environment)


def leave(status: int) -> None:
    """Exit without the interpreter's orderly shutdown, which the job would wait for."""
    if sys.stdout:
        sys.stdout.flush()
    posix._exit(status)


def complain(message: str) -> None:
    posix.write(2, to_bytes(f"condor_docker_net: {message}\n"))
