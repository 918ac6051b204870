"""Run programs on the machine that holds the sandbox, and install those it lacks."""

import fcntl
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

# apt fails, and does not wait, when another apt has its lists. The Makefile takes this lock too.
_APT_LOCK = Path("/run/condor_docker_net-sandbox-apt.lock")


class SandboxError(Exception):
    """A failure whose message is enough for the user."""


def say(message: str) -> None:
    print(f"pool: {message}", file=sys.stderr, flush=True)


def run(*command: str | Path, stdin: bytes = b"", timeout: float | None = None, shown: Sequence[str] = ()) -> str:
    """Return a command's standard output. Its diagnostics appear only if it fails.

    An error calls the command `shown`, which lets a caller leave its wrappers out.
    """
    words = [str(word) for word in command]
    name = shlex.join(shown or words)
    try:
        done = subprocess.run(words, input=stdin, capture_output=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        raise SandboxError(f"`{name}` did not finish in {timeout:g} s") from None
    if done.returncode != 0:
        output = tail((done.stdout + done.stderr).decode(errors="replace"))
        raise SandboxError(f"`{name}` exited with status {done.returncode}:\n{output}")
    return done.stdout.decode(errors="replace")


def tail(text: str, lines: int = 40) -> str:
    return "\n".join(text.splitlines()[-lines:])


@contextmanager
def locked(file: Path, what: str) -> Iterator[None]:
    with file.open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another command to finish with {what}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def apt_get(*arguments: str) -> str:
    with locked(_APT_LOCK, "apt"):
        return run("apt-get", *arguments)


def install(*packages: str) -> None:
    if not shutil.which("apt-get"):
        raise SandboxError(f"cannot install {', '.join(packages)}: this machine has no apt-get")
    say(f"installing {', '.join(packages)}")
    os.environ["DEBIAN_FRONTEND"] = "noninteractive"
    apt_get("update")
    apt_get("install", "--yes", "--no-install-recommends", *packages)


def ensure_programs(package_of: Mapping[str, str]) -> None:
    missing = {package for program, package in package_of.items() if not shutil.which(program)}
    if missing:
        install(*sorted(missing))
