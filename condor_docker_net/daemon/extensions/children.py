"""Running the admin's hooks and plugins, each within a time limit and without holding up any other job."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ...errors import Error
from .. import processes
from .duties import Duties

MAX_OUTPUT_BYTES = 1 << 20
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_BOOT = Path("/proc/sys/kernel/random/boot_id")


@dataclass(frozen=True)
class Ending:
    status: int | None  # none if we had to stop it
    output: str
    message: str  # why it failed


async def run(
    argv: Sequence[str],
    stdin: bytes,
    environment: Mapping[str, str],
    seconds: float,
    duties: Duties | None = None,
    unless: asyncio.Event | None = None,
) -> Ending:
    """Its streams are files, so that something it leaves in the background keeps nobody waiting."""
    with _file(stdin) as given, _file() as output, _file() as errors:
        try:
            child = subprocess.Popen(
                argv,
                stdin=given,
                stdout=output,
                stderr=errors,
                cwd="/",
                env={"PATH": _PATH, "LANG": "C.UTF-8", **environment},
                start_new_session=True,
            )
        except OSError as error:
            return Ending(None, "", f"cannot be executed ({error.strerror}); check its #! line and its line ends")
        ended = asyncio.Event()
        processes.reap(child, ended.set)
        if duties:
            duties.child, duties.boot = (child.pid, processes.birth(child.pid) or 0), _BOOT.read_text()
            with contextlib.suppress(Error):
                await duties.save()
        waits = [asyncio.create_task(event.wait()) for event in (ended, unless) if event]
        await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
        if not ended.is_set():
            os.killpg(child.pid, signal.SIGKILL)
            cause = "was stopped as the job ended" if unless and unless.is_set() else f"took more than {seconds:g} s"
            return Ending(None, "", cause)
        size = os.fstat(errors.fileno()).st_size
        said = os.pread(errors.fileno(), 1000, max(size - 1000, 0)).decode(errors="replace").strip().splitlines()
        text = os.pread(output.fileno(), MAX_OUTPUT_BYTES, 0).decode(errors="replace")
        return Ending(child.returncode, text, f"said: {said[-1][:400]}" if said else f"ended with {child.returncode}")


def stop_leftover(duties: Duties) -> None:
    """One that an earlier daemon was waiting for."""
    if duties.child and duties.boot == _BOOT.read_text() and processes.birth(duties.child[0]) == duties.child[1]:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(duties.child[0], signal.SIGKILL)


def _file(content: bytes = b"") -> IO[bytes]:
    file = open(os.memfd_create("condor_docker_net"), "w+b")  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file
