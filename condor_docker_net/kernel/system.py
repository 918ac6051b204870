"""Helpers for running a program, reading and writing the kernel's small files, and replacing a file atomically."""

import contextlib
import fcntl
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..errors import Error

# condor_master and cron hand their children a PATH without the sbin directories.
PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
CAPABILITY = "security.capability"  # the extended attribute that setcap writes
SHARED_SCRATCH = ".writing-"  # the prefix of temporary files in a shared folder


def run_program(*argv: str, stdin: str = "", timeout: float = 60) -> str:
    """Return the program's output, or raise an Error that quotes its complaint."""
    return run_for_bytes(*argv, stdin=stdin.encode(errors="replace"), timeout=timeout).decode(errors="replace")


def run_for_bytes(*argv: str, stdin: bytes = b"", timeout: float = 60) -> bytes:
    try:
        environment = os.environ | {"PATH": PATH, "LC_ALL": "C"}
        done = subprocess.run(argv, input=stdin, capture_output=True, timeout=timeout, env=environment)
    except FileNotFoundError:
        raise Error(f"{argv[0]} is not installed") from None
    except subprocess.TimeoutExpired:
        raise Error(f"{argv[0]} did not finish within {timeout:g} s") from None
    if done.returncode:
        complaint = " ".join((done.stderr or done.stdout).decode(errors="replace").split())
        raise Error(f"{argv[0]} failed: {complaint or f'exit status {done.returncode}'}")
    return done.stdout


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def opened(path: str | Path, flags: int = os.O_RDONLY) -> contextlib.AbstractContextManager[int]:
    return closing(os.open(path, flags))


@contextlib.contextmanager
def locking(path: Path, *, wait: bool) -> Iterator[bool]:
    """Hold the lock on a file, which is made if need be. Without `wait`, yields False if another process holds it."""
    with closing(os.open(path, os.O_CREAT | os.O_RDWR, 0o600)) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB * (not wait))
        except BlockingIOError:
            yield False
        else:
            yield True


def read_raw(path: str | Path) -> bytes:
    """Return the content of a file in /proc or /sys. Sampling needs this faster than `open`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = chunk = os.read(descriptor, 8192)
        while len(chunk) >= 1024:  # the kernel stops short of a page only at the end, or before a huge line
            data += (chunk := os.read(descriptor, 8192))
        return data
    finally:
        os.close(descriptor)


def read_small(path: str | Path) -> str | None:
    """Return such a file's text, or None if it cannot be read."""
    try:
        return read_raw(path).decode(errors="replace")
    except OSError:
        return None


def read_or_empty(path: str) -> bytes:
    """Return a file's content, or nothing if it cannot be read."""
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""


def try_write(path: str | Path, text: str) -> bool:
    """Write to a file in /proc or /sys, and return whether that worked."""
    try:
        with opened(path, os.O_WRONLY) as descriptor:
            os.write(descriptor, text.encode())
    except OSError:
        return False
    return True


@contextlib.contextmanager
def replacing(path: Path, mode: int, *, durably: bool = False, shared: bool = False) -> Iterator[BinaryIO]:
    """Yield a temporary file that atomically replaces `path` at the end. It is a dot file, which HTCondor skips.

    In a `shared` folder it gets a random name that must be new, since others write there too.
    """
    scratch = path.with_name(SHARED_SCRATCH + os.urandom(8).hex() if shared else f".{path.name}.new")
    try:
        with open(scratch, "xb" if shared else "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            os.fchmod(file.fileno(), mode)
            yield file
            file.flush()
            if durably:
                os.fsync(file.fileno())
        scratch.replace(path)
    except BaseException:
        scratch.unlink(missing_ok=True)
        raise
    if durably:
        with opened(path.parent) as directory:
            os.fsync(directory)


def replace_file(path: Path, content: bytes, mode: int, *, durably: bool = False, capability: bytes = b"") -> None:
    with replacing(path, mode, durably=durably) as file:
        file.write(content)
        if capability:
            file.flush()  # a later write would clear the capability
            os.setxattr(file.fileno(), CAPABILITY, capability)
