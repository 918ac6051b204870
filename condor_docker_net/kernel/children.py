"""Starts child processes and waits for them, without blocking the event loop."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from subprocess import DEVNULL
from typing import IO, Any

from ..errors import Error

MAX_OUTPUT_BYTES = 1 << 20
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class Exit:
    status: int | None  # None if the program could not start, or was killed by us
    output: str
    message: str  # why it failed

    def output_of(self, name: str, failure: Callable[[str], Error] = Error) -> str:
        """Return the output, or raise if the program, which the message calls `name`, has failed."""
        if self.status != 0:
            raise failure(f"{name} {self.message}")
        return self.output


def on_exit(pid: int, callback: Callable[[], object]) -> None:
    """Have the event loop call back when a process ends. Raises ProcessLookupError if it is already gone."""
    loop, pidfd = asyncio.get_running_loop(), os.pidfd_open(pid)

    def ended() -> None:
        loop.remove_reader(pidfd)
        os.close(pidfd)
        callback()

    loop.add_reader(pidfd, ended)


async def start(
    argv: Sequence[str], ended: Callable[[], object], within: AbstractContextManager[None] | None = None, **options: Any
) -> "subprocess.Popen[bytes]":
    """Start a child that may outlive the daemon, in the context `within`. The options are those of Popen."""
    defaults: dict[str, Any] = {"stdin": DEVNULL, "stdout": DEVNULL, "stderr": DEVNULL, "env": {"PATH": _PATH}}

    def spawn() -> "subprocess.Popen[bytes]":
        with within or nullcontext():
            return subprocess.Popen(argv, cwd="/", start_new_session=True, **(defaults | options))

    child = await asyncio.to_thread(spawn)
    on_exit(child.pid, lambda: (child.wait(), ended()))
    return child


async def run(
    argv: Sequence[str],
    stdin: bytes,
    environment: Mapping[str, str],
    seconds: float,
    started: Callable[[int], Awaitable[None]] | None = None,
    unless: asyncio.Event | None = None,
) -> Exit:
    """Run a program for at most `seconds`, or until `unless` is set. `started` is told its pid.

    Its streams are files and not pipes, so a process that it leaves in the background keeps nobody waiting.
    """
    ended, variables = asyncio.Event(), {"PATH": _PATH, "LANG": "C.UTF-8", **environment}
    with _file(stdin) as given, _file() as output, _file() as errors:
        try:
            child = await start(argv, ended.set, stdin=given, stdout=output, stderr=errors, env=variables)
        except OSError as error:
            return Exit(None, "", f"cannot be executed ({error.strerror}); check its #! line and its line ends")
        if started:
            await started(child.pid)
        waits = [asyncio.create_task(event.wait()) for event in (ended, unless) if event]
        await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
        if not ended.is_set():
            os.killpg(child.pid, signal.SIGKILL)
            cause = "was stopped as the job ended" if unless and unless.is_set() else f"took more than {seconds:g} s"
            return Exit(None, "", cause)
        size = os.fstat(errors.fileno()).st_size
        said = os.pread(errors.fileno(), 1000, max(size - 1000, 0)).decode(errors="replace").strip().splitlines()
        text = os.pread(output.fileno(), MAX_OUTPUT_BYTES, 0).decode(errors="replace")
        return Exit(child.returncode, text, f"said: {said[-1][:400]}" if said else f"ended with {child.returncode}")


def _file(content: bytes = b"") -> IO[bytes]:
    file = open(os.memfd_create("condor_docker_net"), "w+b")  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file
