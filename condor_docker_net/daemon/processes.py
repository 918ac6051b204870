"""Who is asking. The answer comes from the kernel alone."""

import errno
import os
import select
import socket
import struct
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..network import namespaces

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
    pid, uid, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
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
    try:
        sockets = psutil.Process(pid).net_connections("tcp6" if ":" in host else "tcp4")
    except psutil.Error:
        return False
    return any(entry.status == psutil.CONN_LISTEN and entry.laddr == (host, port) for entry in sockets)
