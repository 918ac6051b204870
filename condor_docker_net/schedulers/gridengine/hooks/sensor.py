"""The load sensor, which keeps jobs away from an unhealthy node. Without systemd it also keeps the daemon running.

execd spins, and starts no job, if a sensor ends with a question unanswered or prints an empty line. So every failure
here becomes the answer that the node is down.
"""

import contextlib
import fcntl
import os
import select
import signal
import socket
import subprocess

from ....wire import client, protocol
from . import site

_ANSWER_SECONDS = 15  # the daemon's own check gives up after 10
_started: "list[subprocess.Popen[bytes]]" = []


def revive(words: list[str]) -> None:
    """Start the daemon, unless it is listening or we have just done so. Of two that start together, one exits."""
    _started[:] = [daemon for daemon in _started if daemon.poll() is None]
    if _started:
        return None
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            return probe.connect(protocol.SOCKET)
    nowhere = subprocess.DEVNULL
    daemon = subprocess.Popen(words, stdin=nowhere, stdout=nowhere, stderr=nowhere, cwd="/", start_new_session=True)
    _started.append(daemon)
    return None


def _is_healthy() -> bool:
    try:
        reply = client.ask(b"health", timeout=_ANSWER_SECONDS)
    except (client.Unreachable, ValueError):
        return False
    return reply.word == protocol.OK and not reply.arguments[0]


def main() -> int:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.setuid(0)
    known = site.load()
    with contextlib.suppress(OSError):  # `setup --remove` waits for this lock, and so for execd to drop our hooks
        os.makedirs(os.path.dirname(site.SENSOR_LOCK), 0o755, exist_ok=True)
        fcntl.flock(os.open(site.SENSOR_LOCK, os.O_CREAT | os.O_RDONLY, 0o600), fcntl.LOCK_SH)
    while True:
        with contextlib.suppress(OSError, ValueError):
            known = site.load()
            if known.daemon:
                revive(known.daemon)
        if select.select([0], [], [], 1 if known.daemon else None)[0]:
            if not (questions := os.read(0, 4096)) or b"quit" in questions:
                return 0
            is_down = not known.runs_on_failure and not _is_healthy()
            os.write(1, f"begin\n{known.host}:{site.DOWN}:{is_down:d}\nend\n".encode() * questions.count(b"\n"))
