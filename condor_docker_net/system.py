"""What every room does: run a system program, use the kernel's small files, and replace a file."""

import os
import subprocess
from pathlib import Path

from .errors import Error

# condor_master and cron hand their children a PATH without the sbin directories.
PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


def run_program(*argv: str, stdin: str = "", timeout: float = 60) -> str:
    """Return the program's output, or raise an Error that quotes its complaint."""
    try:
        done = subprocess.run(
            argv,
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            env=os.environ | {"PATH": PATH, "LC_ALL": "C"},
        )
    except FileNotFoundError:
        raise Error(f"{argv[0]} is not installed") from None
    except subprocess.TimeoutExpired:
        raise Error(f"{argv[0]} did not finish within {timeout:g} s") from None
    if done.returncode:
        complaint = " ".join((done.stderr or done.stdout).split()) or f"exit status {done.returncode}"
        raise Error(f"{argv[0]} failed: {complaint}")
    return done.stdout


def read_small(path: str | Path) -> str | None:
    """A file in /proc or /sys; None if it is not there. Several times quicker than `open`, which samples feel."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data = b""
            while chunk := os.read(descriptor, 8192):
                data += chunk
                if len(chunk) < 1024:  # the kernel stops short of a page only at the end, or before a huge line
                    break
            return data.decode(errors="replace")
        finally:
            os.close(descriptor)
    except OSError:
        return None


def try_write(path: str | Path, text: str) -> bool:
    """To a file in /proc or /sys."""
    try:
        descriptor = os.open(path, os.O_WRONLY)
        try:
            os.write(descriptor, text.encode())
        finally:
            os.close(descriptor)
    except OSError:
        return False
    return True


def replace_file(path: Path, content: bytes, mode: int, *, durably: bool = False) -> None:
    """Readers see the old content or the new, never a part. HTCondor skips the dot file meanwhile."""
    scratch = path.with_name(f".{path.name}.new")
    try:
        with open(scratch, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            os.fchmod(file.fileno(), mode)
            file.write(content)
            if durably:
                file.flush()
                os.fsync(file.fileno())
        scratch.replace(path)
        if durably:
            directory = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)
    except OSError:
        scratch.unlink(missing_ok=True)
        raise
