"""Network namespaces: pinning them, and doing something inside."""

import contextlib
import errno
import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..hooks import namespace
from ..hooks.namespace import CLONE_NEWNET
from ..system import read_small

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
    return identity(f"/proc/{pid}/ns/net") == _NODE


def is_pinned(path: Path) -> bool:
    return path.exists() and identity(path)[0] == _NODE[0]


@contextlib.contextmanager
def opened(path: str | Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _returning() -> Iterator[None]:
    with opened(OWN) as home:
        try:
            yield
        finally:
            namespace.setns(home, CLONE_NEWNET)


@contextlib.contextmanager
def inside(path: Path | None) -> Iterator[None]:
    """Sockets that this thread opens meanwhile belong to the namespace for good. Never await in here."""
    if not path:
        yield
        return
    with opened(path) as target, _returning():
        namespace.setns(target, CLONE_NEWNET)
        yield


def make_pinboard(folder: Path) -> None:
    """A private mount, or each new pin would be passed on to every running job's mount table. Safe to repeat."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not folder.is_mount() and not any(folder.iterdir()):
        namespace.libc("mount", b"tmpfs", bytes(folder), b"tmpfs", 0, b"mode=0700", doing=f"mount {folder}")
        namespace.libc("mount", None, bytes(folder), None, MS_PRIVATE, None, doing=f"mount {folder}")


def remove_pinboard(folder: Path) -> None:
    """Safe to repeat."""
    for path in folder.glob("*"):
        unpin(path)
    if folder.is_mount():
        namespace.unmount(bytes(folder), MNT_DETACH)


def pin(descriptor: int | None, path: Path) -> None:
    """Keep a namespace, or a new one, alive at `path`: beyond the job's last process, and beyond ours."""
    unpin(path)
    path.touch(mode=0o400)
    with _returning():
        if descriptor is None:
            namespace.unshare(CLONE_NEWNET)
        source = OWN if descriptor is None else f"/proc/self/fd/{descriptor}"
        namespace.bind_mount(source.encode(), bytes(path))


def unpin(path: Path) -> None:
    """Safe to repeat. The unlink also takes the mount out of other jobs' copies of the mount table."""
    try:
        namespace.unmount(bytes(path), MNT_DETACH)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOENT):
            raise
    path.unlink(missing_ok=True)


def owner(descriptor: int) -> int:
    """A new descriptor for the user namespace that owns a namespace."""
    return fcntl.ioctl(descriptor, NS_GET_USERNS)


def unsent_bytes(path: Path, listeners: int) -> int:
    """What TCP sockets in the namespace, closed ones too, have yet to deliver. `listeners` of them are ours."""
    with inside(path):
        # Reading the tables takes milliseconds even if they are empty.
        counts = "".join(read_small(f"/proc/thread-self/net/{name}") or "" for name in ("sockstat", "sockstat6"))
        if sum(map(int, re.findall(r"TCP6?: inuse (\d+)", counts))) <= listeners:
            return 0
        tables = [Path("/proc/thread-self/net", name) for name in ("tcp", "tcp6")]
        rows = [row.split() for table in tables if table.exists() for row in table.read_text().splitlines()[1:]]
    queued = (int(row[4].partition(":")[0], 16) for row in rows if row[3] != _TCP_LISTEN)
    return sum(count for count in queued if count > 1)  # a FIN or a SYN counts as one byte
