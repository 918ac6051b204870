"""The folder that outlives a pool. Entries are immutable and named after all that went into them."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .machine import say

CACHE = Path(os.environ.get("DOCKER_NET_SANDBOX_CACHE") or "/var/cache/condor_docker_net-sandbox").absolute()


@contextmanager
def locked() -> Iterator[None]:
    """Keep other `pool` commands from building, starting or stopping anything meanwhile."""
    # Private, because it holds set-uid programs that get no security updates, and the VM's key.
    CACHE.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("waiting for another pool command to finish")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def ensure(name: str, inputs: Iterable[str], build: Callable[[Path], None]) -> Path:
    """Return an entry's folder, calling `build` to fill it the first time. The caller holds the lock.

    `build` may mount only in a mount namespace of its own, so that what it leaves is safe to delete.
    """
    key = hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:12]
    entry = CACHE / f"{name}-{key}"
    if not entry.exists():
        say(f"building {entry}")
        partial = CACHE / f"{name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            build(partial)
            partial.rename(entry)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return entry
