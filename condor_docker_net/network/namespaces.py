"""Enters network namespaces, and pins them with a bind mount so that they outlive their processes."""

import contextlib
import errno
import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..kernel import syscalls
from ..kernel.syscalls import CLONE_NEWNET
from ..kernel.system import opened as opened
from ..kernel.system import read_small

NS_GET_USERNS = 0xB701
MNT_DETACH = 2
MS_PRIVATE = 0x40000
OWN = "/proc/thread-self/ns/net"
_TCP_LISTEN = "0A"


def identity(path: str | Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


_NODE = identity(OWN)


def of_process(pid: int) -> Path:
    return Path(f"/proc/{pid}/ns/net")


def is_ours(pid: int) -> bool:
    return identity(of_process(pid)) == _NODE


def is_thread_on_node() -> bool:
    return identity(OWN) == _NODE


def is_pinned(path: Path) -> bool:
    return path.exists() and identity(path)[0] == _NODE[0]


@contextlib.contextmanager
def _returning() -> Iterator[None]:
    with opened(OWN) as home:
        try:
            yield
        finally:
            syscalls.libc("setns", home, CLONE_NEWNET)


@contextlib.contextmanager
def inside(path: Path | None) -> Iterator[None]:
    """Move this thread into a namespace for the block; sockets opened there stay in it. Never await in the block."""
    if not path:
        yield
        return
    with opened(path) as target, _returning():
        syscalls.libc("setns", target, CLONE_NEWNET)
        yield


def make_pinboard(folder: Path) -> None:
    """Mount a private tmpfs for pins, if there is none. Otherwise each pin would spread to all jobs' mount tables."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not folder.is_mount() and not any(folder.iterdir()):
        syscalls.libc("mount", b"tmpfs", bytes(folder), b"tmpfs", 0, b"mode=0700", doing=f"mount {folder}")
        syscalls.libc("mount", None, bytes(folder), None, MS_PRIVATE, None, doing=f"mount {folder}")


def remove_pinboard(folder: Path) -> None:
    """Unpin all namespaces in the folder, and unmount it if it is mounted."""
    for path in folder.glob("*"):
        unpin(path)
    if folder.is_mount():
        syscalls.libc("umount2", bytes(folder), MNT_DETACH)


def new() -> int:
    """Make a namespace, and return the descriptor that alone keeps it alive."""
    with _returning():
        syscalls.libc("unshare", CLONE_NEWNET)
        return os.open(OWN, os.O_RDONLY)


def pin(descriptor: int, path: Path) -> None:
    """Bind-mount a namespace at `path`, so that it outlives the job and the daemon."""
    unpin(path)
    path.touch(mode=0o400)
    syscalls.libc("mount", b"/proc/self/fd/%d" % descriptor, bytes(path), None, syscalls.MS_BIND, None)


def unpin(path: Path) -> None:
    """Unmount and delete a namespace's pin, if there is one. The unlink removes it from jobs' mount tables too."""
    try:
        syscalls.libc("umount2", bytes(path), MNT_DETACH)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOENT):
            raise
    path.unlink(missing_ok=True)


def owner(descriptor: int) -> int:
    """Return a new descriptor for the user namespace that owns a namespace."""
    return fcntl.ioctl(descriptor, NS_GET_USERNS)


def unsent_bytes(path: Path, listeners: int) -> int:
    """Return the bytes that the namespace's TCP sockets, even closed ones, have yet to deliver."""
    with inside(path):
        # Reading the tables takes milliseconds even if they are empty, so skip it if only our `listeners` exist.
        counts = "".join(read_small(f"/proc/thread-self/net/{name}") or "" for name in ("sockstat", "sockstat6"))
        if sum(map(int, re.findall(r"TCP6?: inuse (\d+)", counts))) <= listeners:
            return 0
        tables = [Path("/proc/thread-self/net", name) for name in ("tcp", "tcp6")]
        rows = [row.split() for table in tables if table.exists() for row in table.read_text().splitlines()[1:]]
    queued = (int(row[4].partition(":")[0], 16) for row in rows if row[3] != _TCP_LISTEN)
    return sum(count for count in queued if count > 1)  # a FIN or a SYN counts as one byte
