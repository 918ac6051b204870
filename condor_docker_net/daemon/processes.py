"""Processes, and who is asking. The answer comes from the kernel alone."""

import asyncio
import contextlib
import errno
import os
import select
import socket
import struct
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ..errors import Error
from ..network import listeners, namespaces

SO_PEERGROUPS = 59
PF_KTHREAD = 0x200000
SO_PEERPIDFD = 77  # Linux 6.5
_CREDENTIALS = struct.Struct("iII")


@dataclass(frozen=True)
class Peer:
    pid: int
    uid: int
    parent: int
    grandparent: int
    starter: int | None  # if the peer is the child of a real starter
    on_host_network: bool


def _stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the third on; the second is a name that its owner chooses."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def parent_of(pid: int) -> int:
    return int(_stat(pid)[1])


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


def _is_htcondor(pid: int, program: str) -> bool:
    """Anybody can run a program of that name, as glideins do; only the site's has root's privilege."""
    try:
        process = psutil.Process(pid)
        name = os.readlink(f"/proc/{pid}/exe").removesuffix(" (deleted)").rpartition("/")[2]
        return name == program and 0 in process.uids()
    except (OSError, psutil.Error):
        return False


def is_starter(pid: int) -> bool:
    return _is_htcondor(pid, "condor_starter")


def is_startd(pid: int) -> bool:
    return _is_htcondor(pid, "condor_startd")


def identify(connection: socket.socket) -> Peer:
    """Raises OSError if the process that connected has gone, since its pid may be another's by now."""
    pid, uid, _ = _credentials(connection)
    try:
        pidfd = connection.getsockopt(socket.SOL_SOCKET, SO_PEERPIDFD)
    except OSError as error:
        if error.errno != errno.ENOPROTOOPT:
            raise
        pidfd = os.pidfd_open(pid)
    try:
        parent = parent_of(pid)
        starter = parent if is_starter(parent) else None
        peer = Peer(pid, uid, parent, parent and parent_of(parent), starter, namespaces.is_ours(pid))
        # Before Linux 6.5 the pidfd may already be a successor's; then at least it is the same user's.
        if has_ended(pidfd) or uid not in psutil.Process(pid).uids():
            raise ProcessLookupError(pid)
    except psutil.Error:
        raise ProcessLookupError(pid) from None
    finally:
        os.close(pidfd)
    return peer


def has_ended(pidfd: int) -> bool:
    poll = select.poll()
    poll.register(pidfd, select.POLLIN)
    return bool(poll.poll(0))


def listens_on(pid: int, host: str, port: int) -> bool:
    wanted = {f"socket:[{inode}]" for inode in listeners.inodes(host, port)} if port < 1 << 16 else set()
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/fd/{descriptor}") in wanted:
                return True
    return False


class Held:
    """A process that cannot be mistaken for a later one with its pid, for as long as this is open."""

    def __init__(self, pid: int, container: str | None = None) -> None:
        self.pid, self.container = pid, container
        try:
            self._pidfd = os.pidfd_open(pid)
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
        os.close(self._pidfd)

    def check(self) -> None:
        if has_ended(self._pidfd):
            raise Error(f"{self} has ended")


def held_by(holder: int, descriptor: str) -> Held:
    """The process that one of another process's pidfds stands for."""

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
    """Root's are all. A program that has, or once had, other rights is nobody else's."""
    try:
        return uid == 0 or {*psutil.Process(pid).uids(), os.stat(f"/proc/{pid}/environ").st_uid} == {uid}
    except psutil.Error:
        raise ProcessLookupError(pid) from None


def is_vital(pid: int) -> bool:
    ours = psutil.Process()
    programs = ("condor_master", "condor_startd", "condor_starter")
    return (
        pid in (ours.pid, *(ancestor.pid for ancestor in ours.parents()))
        or bool(int(_stat(pid)[6]) & PF_KTHREAD)
        or any(_is_htcondor(pid, program) for program in programs)
    )


def descendants(pid: int) -> list[int]:
    """Each comes after its parent."""
    try:
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    except psutil.Error:
        return []


def has_sockets(pid: int) -> bool:
    """Internet sockets, in whichever namespace."""
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.getxattr(descriptor, "system.sockprotoname").startswith((b"TCP", b"UDP")):
                return True
    return False


def start(
    argv: list[str], ids_of: socket.socket | None = None, ended: Callable[[], None] = lambda: None
) -> "subprocess.Popen[bytes]":
    """A child that may outlive us. With a connection, it has that and the ids of whoever made it."""
    options: dict[str, Any] = {}
    if ids_of:
        _, uid, gid = _credentials(ids_of)
        groups = memoryview(ids_of.getsockopt(socket.SOL_SOCKET, SO_PEERGROUPS, 1024)).cast("I").tolist()
        options = {"user": uid, "group": gid, "extra_groups": groups, "pass_fds": [ids_of.fileno()]}
    options |= {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
    stdin = subprocess.PIPE if ids_of else subprocess.DEVNULL
    child = subprocess.Popen(argv, stdin=stdin, cwd="/", env={"PATH": os.defpath}, **options)
    reap(child, ended)
    return child


def reap(child: "subprocess.Popen[bytes]", ended: Callable[[], None]) -> None:
    loop, pidfd = asyncio.get_running_loop(), os.pidfd_open(child.pid)

    def collect() -> None:
        loop.remove_reader(pidfd)
        os.close(pidfd)
        child.wait()
        ended()

    loop.add_reader(pidfd, collect)


def _credentials(connection: socket.socket) -> tuple[int, int, int]:
    return _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
