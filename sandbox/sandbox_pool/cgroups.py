"""The native pool's cgroups: one in each of the machine's hierarchies, as near the caller's as can be."""

import errno
import os
import time
from dataclasses import dataclass
from pathlib import Path

from .machine import SandboxError

_CONTROLLERS = {"cpu", "cpuset", "io", "memory", "pids"}
# A v2 cgroup that hands controllers down may hold no process itself.
_LEAF = "init"


@dataclass(frozen=True)
class Hierarchy:
    fstype: str
    options: str
    mountpoint: Path
    parent: Path
    """Where the pool's cgroup belongs."""


def hierarchies() -> list[Hierarchy]:
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    found = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        wanted = "cgroup" if controllers else "cgroup2"
        options = controllers or "rw"
        for _, where, fstype, mount_options, *_ in mounts:
            if (
                fstype == wanted
                and where.startswith("/sys/fs/cgroup")
                and set(options.split(",")) <= set(mount_options.split(","))
            ):
                mountpoint = Path(where)
                own = mountpoint / path.lstrip("/")
                parent = own if controllers else _nearest_delegator(own, mountpoint)
                found.append(Hierarchy(fstype, options, mountpoint, parent))
                break
    if not found:
        raise SandboxError("cannot make the pool's cgroups: none is mounted under /sys/fs/cgroup")
    return found


def create(hierarchy: Hierarchy, name: str) -> None:
    cgroup = hierarchy.parent / name
    if hierarchy.fstype == "cgroup2":
        # systemd hands `io` down only once a unit asks for it. It stays on afterwards, because by
        # then others may have come to use it.
        for ancestor in reversed(cgroup.parents):
            if ancestor.is_relative_to(hierarchy.mountpoint):
                _delegate(ancestor)
    cgroup.mkdir()
    if "cpuset" in hierarchy.options.split(","):
        # A v1 cpuset starts empty, and admits no process like that.
        for setting in ("cpuset.cpus", "cpuset.mems"):
            _write(cgroup / setting, (hierarchy.parent / setting).read_text())


def move_to_leaf(cgroup: Path, init: int) -> None:
    """Free a v2 cgroup, by now the root of the pool's cgroup namespace, to have children with controllers."""
    if (cgroup / "cgroup.controllers").exists():
        (cgroup / _LEAF).mkdir()
        _write(cgroup / _LEAF / "cgroup.procs", str(init))
        # Only now, when init's next child would be born in the leaf, is this list complete.
        for child in _words(cgroup / "cgroup.procs"):
            _write(cgroup / _LEAF / "cgroup.procs", child)
        _delegate(cgroup)


def entry(cgroup: Path) -> Path:
    """Where a process that enters the pool belongs."""
    leaf = cgroup / _LEAF
    return leaf if leaf.exists() else cgroup


def members(cgroup: Path) -> set[int]:
    return {int(pid) for folder in _tree(cgroup) for pid in _words(folder / "cgroup.procs")}


def thaw(cgroup: Path) -> None:
    """Under the v1 freezer, not even SIGKILL ends a paused container."""
    for folder in _tree(cgroup):
        if _words(folder / "freezer.state") - {"THAWED"}:
            _write(folder / "freezer.state", "THAWED")


def remove(cgroup: Path) -> None:
    deadline = time.monotonic() + 30
    while cgroup.exists():
        try:
            for folder in _tree(cgroup):
                folder.rmdir()
        except OSError as error:
            # A process leaves cgroup.procs a moment before it stops keeping its cgroup busy.
            if error.errno != errno.EBUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _nearest_delegator(own: Path, mountpoint: Path) -> Path:
    if not _words(mountpoint / "cgroup.controllers") & _CONTROLLERS:
        return own
    for cgroup in (own, *own.parents):
        # Only the machine's root cgroup has no type, and only that may both delegate and hold processes.
        if not (cgroup / "cgroup.type").exists() or not _words(cgroup / "cgroup.procs"):
            return cgroup
        if cgroup == mountpoint:
            break
    raise SandboxError(
        f"cannot make the pool's cgroup: {own} and every cgroup above it hold processes, so none can "
        "delegate controllers; move them to a leaf, or use --vm"
    )


def _delegate(cgroup: Path) -> None:
    control = cgroup / "cgroup.subtree_control"
    missing = (_words(cgroup / "cgroup.controllers") & _CONTROLLERS) - _words(control)
    if missing:
        _write(control, " ".join(f"+{controller}" for controller in sorted(missing)))


def _tree(cgroup: Path) -> list[Path]:
    """Children come before their parents."""
    return [Path(folder) for folder, _, _ in os.walk(cgroup, topdown=False)]


def _write(file: Path, value: str) -> None:
    try:
        file.write_text(value)
    except ProcessLookupError:
        pass  # The process to be moved has exited.
    except OSError as error:
        raise SandboxError(f"cannot write {value.strip()!r} to {file}: {error.strerror}") from error


def _words(file: Path) -> set[str]:
    try:
        return set(file.read_text().split())
    except OSError as error:
        # Its controller is not enabled here, or the cgroup has just gone.
        if error.errno in (errno.ENOENT, errno.ENODEV):
            return set()
        raise
