"""Copies the node's network sysctls into a job's namespace, which would otherwise have the kernel's defaults.

It also keeps the old values of those that we change on the node.
"""

import contextlib
import functools
import io
import json
import os
import stat
import threading
import time
from fnmatch import fnmatchcase
from pathlib import Path

from ..kernel.system import read_small, replace_file, try_write
from ..paths import CHANGED_SYSCTLS
from . import namespaces

ROOT = "/proc/sys/net"
_INTERFACES = ("all", "default", "lo")  # the others are the node's own
_ROUTING = ("forwarding", "ip_forward", "force_forwarding")  # not copied: we turn these on for the node only
_READ_AND_WRITTEN = stat.S_IROTH | stat.S_IWUSR  # leaves out secret keys, which only root can read
_SHORT, _LONG = 1 << 10, 1 << 18  # bytes; only a list of ports can be long

_defaults: dict[str, str | None] = {}
_reading = threading.Lock()


def inherit(namespace: Path) -> None:
    with _reading:  # or each thread of a burst would open all the files anew
        files = _nodes_files(int(time.monotonic() / 60))
        wanted = {path: value for path, file in files.items() if (value := _read(file))}
    with namespaces.inside(namespace):
        _defaults.update({path: read_small(path) for path in wanted.keys() - _defaults.keys()})
        differing = [path for path, value in wanted.items() if _defaults[path] not in (None, value)]
        # Some values limit each other, so retry the failures once. Others can be set only in the node's namespace.
        for path in [path for path in differing if not try_write(path, wanted[path])]:
            try_write(path, wanted[path])


@functools.lru_cache(maxsize=1)
def _nodes_files(minute: int) -> dict[str, io.FileIO]:
    """Open the node's 500 or so sysctls. Opening costs four times a read; reopening each minute finds new modules'."""
    files = {}
    for folder, subfolders, names in os.walk(ROOT):
        by_interface = folder.endswith(("/conf", "/neigh"))
        subfolders[:] = sorted(name for name in subfolders if not by_interface or name in _INTERFACES)
        for path in (f"{folder}/{name}" for name in names if name not in _ROUTING):
            with contextlib.suppress(OSError):
                if os.stat(path).st_mode & _READ_AND_WRITTEN == _READ_AND_WRITTEN:
                    files[path] = io.FileIO(path)
    return files


def _read(file: io.FileIO) -> str | None:
    """Read a sysctl in one piece, as the kernel requires. Try a small buffer first, since the kernel clears it all."""
    try:
        value = os.pread(file.fileno(), _SHORT, 0)
        return (value if len(value) < _SHORT - 1 else os.pread(file.fileno(), _LONG, 0)).decode(errors="replace")
    except OSError:
        return None


def change(path: str, value: str) -> None:
    """Set one of the node's own sysctls, and note for `restore` what it was."""
    if (old := read_small(path)) and old.strip() != value:
        replace_file(CHANGED_SYSCTLS, json.dumps(_changed() | {path: old}).encode(), 0o600)
        try_write(path, value)


def restore(pattern: str) -> None:
    for path, old in _changed().items():
        if fnmatchcase(path, pattern):
            try_write(path, old)


def _changed() -> dict[str, str]:
    changed: dict[str, str] = json.loads(read_small(CHANGED_SYSCTLS) or "{}")
    return changed
