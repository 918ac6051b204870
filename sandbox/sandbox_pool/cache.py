"""The folder that all pools share. Entries are immutable and named after all that went into them."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from . import machine

CACHE = Path(os.environ.get("DOCKER_NET_SANDBOX_CACHE") or "/var/cache/condor_docker_net-sandbox").absolute()


def locked(folder: Path) -> AbstractContextManager[None]:
    """Keep other `pool` commands from making or removing one folder of the cache meanwhile."""
    # Private, because it holds set-uid programs that get no security updates, and the VM's key.
    CACHE.mkdir(mode=0o700, parents=True, exist_ok=True)
    (CACHE / "locks").mkdir(exist_ok=True)
    return machine.locked(CACHE / "locks" / folder.name, str(folder))


def ensure(name: str, inputs: Iterable[str], build: Callable[[Path], None]) -> Path:
    """Return an entry's folder, calling `build` to fill it the first time.

    `build` may mount only in a mount namespace of its own, so that what it leaves is safe to delete.
    """
    key = hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:12]
    entry = CACHE / f"{name}-{key}"
    with locked(entry):
        if not entry.exists():
            machine.say(f"building {entry}")
            partial = CACHE / f"{entry.name}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                build(partial)
                partial.rename(entry)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return entry
