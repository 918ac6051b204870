"""Lets a job that removes its initial directory complete, as it does on stock HTCondor.

The starter runs our PostCmd in that directory, and holds the job if it cannot. So as the job exits we make the
directory again, with the job's own rights, and remove it when the starter has gone.
"""

import contextlib
import os
import threading
from pathlib import Path

import psutil

from ...errors import Error
from ...kernel import processes, syscalls
from ...logs import log

_URGENT = -15  # a nice value: the starter needs only some milliseconds to get to the PostCmd


def watch(directory: str, uid: int, job_pid: int, starter: int) -> None:
    """Start a thread that waits for the job's exit. It is one of its own, because it takes on the job's ids."""
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError, psutil.Error, Error):  # the job has ended
        ends = [stack.enter_context(processes.Held(pid)).pidfd for pid in (job_pid, starter)]
        if (job := psutil.Process(job_pid)).ppid() == starter:
            status = Path(f"/proc/{job.pid}/status").read_bytes().partition(b"\nGroups:")[2]
            groups = [job.gids().real, *map(int, status.partition(b"\n")[0].split())]
            arguments = (Path(directory), uid, groups, *ends, stack.pop_all())
            threading.Thread(target=_restore, args=arguments, name=f"directory-{job_pid}", daemon=True).start()


def _restore(path: Path, uid: int, groups: list[int], job: int, starter: int, closing: contextlib.ExitStack) -> None:
    with closing:
        with contextlib.suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _URGENT)
        try:
            syscalls.libc("setfsuid", uid)  # for this thread alone
            syscalls.libc("setfsgid", groups[0])
            processes.has_ended(job, wait=True)
            for folder in reversed(_make(path, groups)):
                processes.has_ended(starter, wait=True)
                folder.rmdir()
        except OSError as error:
            log.warning("cannot stand in for a job's initial directory: %s", error)


def _make(directory: Path, groups: list[int]) -> list[Path]:
    """Make the missing folders, and return them from the top down. A thread has only one group, so each has a try."""
    made = []
    for group in groups:
        syscalls.libc("setfsgid", group)
        with contextlib.suppress(PermissionError):
            for folder in (*reversed(directory.parents), directory):
                if not os.path.lexists(folder):
                    folder.mkdir(0o700)
                    made.append(folder)
            break
    return made
