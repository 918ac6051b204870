"""The Python API for charging a job with work outside its process tree.

    from condor_docker_net import tracking

    helper = tracking.start(["./helper", "--serve"], job="12.0")
    tracking.track_process(4711, job="12.0")
    tracking.orphan_process(4711)

Inside a job, `job` can be left out. Every refusal raises `tracking.Error`, whose text names the cause.
"""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from .errors import Error as Error
from .errors import explained
from .kernel.system import closing
from .launcher import entry_steps
from .launcher.twin import Twin, original_environment
from .wire import client, protocol
from .wire.steps import step


@dataclass(frozen=True)
class Outcome:
    job: str
    notes: tuple[str, ...]  # such as what cannot be attributed to the job


def track_process(pid: int, job: str | None = None) -> Outcome:
    """Charge the job with a running process and its descendants from now on, and end them with it."""
    return _for_process("track", pid, job)


def track_container(name: str, job: str | None = None) -> Outcome:
    """Charge the job with a running container from now on, and end the container with it."""
    return _ask("track", job, "container", name)


def orphan_process(pid: int, job: str | None = None) -> Outcome:
    """Put an adopted process and its descendants back where they were. What they used stays charged."""
    return _for_process("orphan", pid, job)


def orphan_container(name: str, job: str | None = None) -> Outcome:
    """Release an adopted container from the job. What it used stays charged."""
    return _ask("orphan", job, "container", name)


def start(argv: Sequence[str], job: str | None = None, **options: Any) -> "subprocess.Popen[Any]":
    """Start a command as part of the job; it does not run if that fails. The options are `subprocess.Popen`'s."""
    reader, writer = os.pipe()
    with open(reader, errors="replace") as failure:
        try:
            command = [sys.executable, "-Pm", __name__, str(writer), job or "", *argv]
            child = subprocess.Popen(command, pass_fds=(*options.pop("pass_fds", ()), writer), **options)
        finally:
            os.close(writer)
        if reason := failure.read():
            child.communicate()
            raise Error(reason)
    return child


def execute(argv: Sequence[str], job: str | None = None) -> NoReturn:
    """Replace this process with a command that is part of the job. The process must have only one thread."""
    _execute(argv, job, dict(os.environb))


def _execute(argv: Sequence[str], job: str | None, environment: dict[bytes, bytes]) -> NoReturn:
    if not argv or not (program := shutil.which(argv[0])):
        raise Error(f"cannot execute {argv[0] if argv else 'an empty command'}: no such program")
    reply = client.command("track", job or "", "self", "")
    twin = Twin([os.fsencode(word) for word in (program, *argv[1:])], environment)
    twin.descriptors = reply.descriptors
    with explained(f"cannot execute {argv[0]} in the job"):
        twin.perform(entry_steps.mounts(reply))
        twin.perform(entry_steps.variables(reply, environment))
        if reply.connection:
            reply.connection.close()  # the daemon now checks where we are
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        twin.perform([step("escalate" if reply.word == protocol.HELPER else "exec")])
    raise AssertionError("the last step executes a program")


def _for_process(verb: str, pid: int, job: str | None) -> Outcome:
    try:
        pidfd = os.pidfd_open(pid)
    except (OSError, OverflowError):
        raise Error(f"there is no process {pid}") from None
    with closing(pidfd):
        return _ask(verb, job, "pidfd", str(pidfd))


def _ask(verb: str, job: str | None, kind: str, which: str) -> Outcome:
    name, *notes = (word.decode() for word in client.command(verb, job or "", kind, which).arguments)
    return Outcome(name, tuple(notes))


if __name__ == "__main__":  # the child of `start`
    _failure = int(sys.argv[1])
    os.set_inheritable(_failure, False)
    try:
        _execute(sys.argv[3:], sys.argv[2], original_environment())
    except Error as _error:
        os.write(_failure, os.fsencode(str(_error)))
        sys.exit(1)
