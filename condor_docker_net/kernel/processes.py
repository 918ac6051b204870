"""Facts about processes, and about the peer of a Unix socket. They come from the kernel, never from the process."""

import contextlib
import ctypes
import errno
import os
import select
import signal
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from ..errors import Error
from .syscalls import libc
from .system import closing, read_raw

SO_PEERGROUPS, SO_PEERPIDFD = 59, 77  # the latter since Linux 6.5
PF_KTHREAD = 0x200000
NGROUPS_MAX = 65536
_CREDENTIALS = struct.Struct("iII")


class Process(NamedTuple):
    """A pid and its start time, which tells the process from a later one with the same pid."""

    pid: int
    birth: int

    @classmethod
    def of(cls, pid: int) -> "Process":
        return cls(pid, birth(pid) or 0)

    @property
    def is_alive(self) -> bool:
        return birth(self.pid) == self.birth

    def send(self, signal_number: int) -> None:
        """Send a signal, unless the process has ended."""
        with contextlib.suppress(Error, ProcessLookupError), Held(self.pid) as held:
            if self.is_alive:
                signal.pidfd_send_signal(held.pidfd, signal_number)


def _stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the third on; the second is a name that its owner chooses."""
    return read_raw(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def parent_of(pid: int) -> int:
    return int(_stat(pid)[1])


def uids_of(pid: int) -> set[int]:
    """Return a process's real, effective and saved uid. Raises OSError if it has gone."""
    return set(map(int, read_raw(f"/proc/{pid}/status").partition(b"\nUid:")[2].split()[:3]))


def birth(pid: int) -> int | None:
    """Clock ticks from the boot to the start of a process; None if it has ended."""
    try:
        fields = _stat(pid)
    except OSError:
        return None
    return None if fields[0] in (b"Z", b"X") else int(fields[19])


def age(pid: int) -> float:
    born = birth(pid)
    now = float(Path("/proc/uptime").read_text().split()[0])
    return 0 if born is None else now - born / os.sysconf("SC_CLK_TCK")


def is_daemon(pid: int, *programs: str) -> bool:
    """Whether a process is one of these programs, with root's privilege. A glidein's has the name but not that."""
    try:
        name = os.readlink(f"/proc/{pid}/exe").removesuffix(" (deleted)").rpartition("/")[2]
        return name in programs and 0 in uids_of(pid)
    except OSError:
        return False


def daemons(name: str) -> list[psutil.Process]:
    """The living processes of this name that have root's privilege. Unlike `is_daemon`, any user can ask this."""
    named = (each for each in psutil.process_iter(["name", "uids", "status"]) if each.info["name"] == name)
    return [each for each in named if 0 in (each.info["uids"] or ()) and each.info["status"] != psutil.STATUS_ZOMBIE]


def credentials(connection: socket.socket) -> tuple[int, int, int]:
    """The pid, uid and gid that the peer had when it connected."""
    return _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))


def peer_groups(connection: socket.socket) -> list[int]:
    """The peer's supplementary groups. Python's own getsockopt has room for only 256."""
    groups, size = (ctypes.c_uint32 * NGROUPS_MAX)(), ctypes.c_uint32(4 * NGROUPS_MAX)
    libc("getsockopt", connection.fileno(), socket.SOL_SOCKET, SO_PEERGROUPS, groups, ctypes.byref(size))
    return groups[: size.value // 4]


@contextlib.contextmanager
def peer(connection: socket.socket) -> Iterator[tuple[int, int]]:
    """Yield the peer's pid and uid. Raises OSError afterwards if it has ended, as the pid may then be another's."""
    pid, uid, _ = credentials(connection)
    try:
        pidfd = connection.getsockopt(socket.SOL_SOCKET, SO_PEERPIDFD)
    except OSError as error:
        if error.errno != errno.ENOPROTOOPT:
            raise
        pidfd = os.pidfd_open(pid)
    with closing(pidfd):
        yield pid, uid
        # Before Linux 6.5 the pidfd may already be a successor's; then at least it is the same user's.
        if has_ended(pidfd) or uid not in uids_of(pid):
            raise ProcessLookupError(pid)


def has_ended(pidfd: int, *, wait: bool = False) -> bool:
    poll = select.poll()
    poll.register(pidfd, select.POLLIN)
    return bool(poll.poll(None if wait else 0))


def holds_socket(pid: int, inodes: set[int]) -> bool:
    return not {f"socket:[{inode}]" for inode in inodes}.isdisjoint(open_files(pid))


def open_files(pid: int) -> Iterator[str]:
    """Yield what each descriptor of a process leads to."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                yield os.readlink(f"/proc/{pid}/fd/{descriptor}")


class Held:
    """Holds a pidfd, so that `check` can tell whether the pid still means the same process."""

    def __init__(self, pid: int, container: str | None = None) -> None:
        self.pid, self.container = pid, container
        try:
            self.pidfd = os.pidfd_open(pid)
        except OSError:
            raise Error(f"{self} has ended") from None

    def __str__(self) -> str:
        return f"container {self.container[:12]}" if self.container else f"process {self.pid}"

    def __enter__(self) -> "Held":
        try:
            self.check()
        except Error:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.pidfd)

    def check(self) -> None:
        if has_ended(self.pidfd):
            raise Error(f"{self} has ended")


def held_by(holder: int, descriptor: str) -> Held:
    """Return the process that a pidfd of the process `holder` refers to."""

    def pid() -> int:
        try:
            lines = Path(f"/proc/{holder}/fdinfo/{int(descriptor)}").read_text().splitlines()
            return next(int(line.split()[1]) for line in lines if line.startswith("Pid:"))
        except (OSError, ValueError, StopIteration):
            return -1

    if (first := pid()) > 0:
        held = Held(first)
        if pid() == first:  # it was still there when we took hold
            return held
        held.__exit__()
    raise Error("the process has ended")


def belongs_to(pid: int, uid: int) -> bool:
    """Whether a user may act on a process. Only root may on one that has, or once had, the rights of another."""
    return uid == 0 or {*uids_of(pid), os.stat(f"/proc/{pid}/environ").st_uid} == {uid}


def is_vital(pid: int) -> bool:
    """Whether a process is a kernel thread, this process, or one of its ancestors."""
    ours = psutil.Process()
    return pid in (ours.pid, *(ancestor.pid for ancestor in ours.parents())) or bool(int(_stat(pid)[6]) & PF_KTHREAD)


def descendants(pid: int) -> list[int]:
    """Return the pids below a process, each after its parent."""
    try:
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    except psutil.Error:
        return []


def has_sockets(pid: int) -> bool:
    """Whether a process has a TCP or UDP socket open, in any namespace."""
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.getxattr(descriptor, "system.sockprotoname").startswith((b"TCP", b"UDP")):
                return True
    return False
