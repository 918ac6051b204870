"""The files through which execd and a shepherd talk. They are in the current directory, which is the run's own."""

import os
from pathlib import Path

from ....kernel.system import read_or_empty, replace_file

# Exit statuses of a shepherd, from sge_status(5). Most others put the queue into an error state.
TRY_AGAIN, RESCHEDULE, JOB_ERROR = 1, 25, 30


def pairs(text: bytes) -> dict[bytes, bytes]:
    """Parse KEY=VALUE lines. Of two lines for one key the later wins, as it does for the shepherd."""
    return dict(line.partition(b"=")[::2] for line in text.split(b"\n") if b"=" in line)


def parallel_task() -> bytes:
    """Return the id of a parallel job's task, whose directory is inside the job's; or nothing for the job itself."""
    above, name = os.path.split(os.getcwdb())
    return b"" if os.path.basename(above) == b"active_jobs" else name


def read(name: str) -> bytes:
    return read_or_empty(name).replace(b"\0", b"")


def write(name: str, content: bytes) -> None:
    """Replace a file, which may belong to the job's user by now."""
    replace_file(Path(name), content, 0o644)


def append(name: str, content: bytes) -> None:
    with open(name, "ab", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW, 0o644)) as file:
        file.write(content)


def fail(status: int, reason: bytes) -> None:
    """Tell execd what is to become of the job. These files overrule our exit status."""
    write("error", b"condor_docker_net: " + b" ".join(reason.split())[:1000] + b"\n")
    write("exit_status", b"%d\n" % status)
