"""Finds the node's cgroup hierarchies, a process's cgroup in each, and the place of runs' parent cgroups."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..errors import Error
from ..kernel.system import read_raw

UNIFIED = ""  # the key of the v2 hierarchy, as in /proc/PID/cgroup
LEAF = "job{}"  # a run's parent, with the starter's pid; the drop-in's BASE_CGROUP gives the starter the same name
STAGING = "condor_docker_net-staging{}"  # for a starter and its file transfers
ADOPTED = "adopted"  # below a run's parent
OWN_BASE = "condor_docker_net"  # for sites that turn HTCondor's cgroups off
_ROOT = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Layout:
    mounts: dict[str, Path]  # by v1 controller, or UNIFIED

    @property
    def is_v2(self) -> bool:
        return "memory" not in self.mounts

    def key(self, controller: str) -> str:
        return UNIFIED if self.is_v2 else controller


def parse_mounts(text: str) -> Layout:
    mounts: dict[str, Path] = {}
    for line in text.splitlines():
        _, where, kind, options, *_ = line.split()
        if _ROOT not in (Path(where), Path(where).parent):
            continue
        if kind == "cgroup2":
            mounts[UNIFIED] = Path(where)
        elif kind == "cgroup":
            # Flags such as "rw" become keys too, which is harmless: they map to a real mount.
            mounts.update(dict.fromkeys(options.split(","), Path(where)))
    if "memory" not in mounts and mounts.get(UNIFIED) != _ROOT:
        raise Error(f"no cgroup hierarchy with the memory controller is mounted under {_ROOT}")
    return Layout(mounts)


def detect() -> Layout:
    return parse_mounts(Path("/proc/self/mounts").read_text(errors="replace"))


def cgroups_of(pid: int) -> dict[str, PurePosixPath]:
    lines = read_raw(f"/proc/{pid}/cgroup").decode(errors="replace").split("\n")
    entries = [line.split(":", 2) for line in lines if line]
    paths = {path: PurePosixPath(path) for path in {path for _, _, path in entries}}
    return {key: paths[path] for _, keys, path in entries for key in keys.split(",")}


def base_of(layout: Layout, site_base: str, starter: int) -> PurePosixPath:
    """Return the cgroup that holds runs' parents. HTCondor puts it beside its own cgroup on v2, at the root on v1."""
    top = cgroups_of(starter)[UNIFIED].parent if layout.is_v2 else PurePosixPath("/")
    return top / (site_base.strip("/") or OWN_BASE)


def starter_of(leaf: str) -> int | None:
    """Return the supervisor's pid in the name of a run's parent. The run's id may follow it."""
    match = re.fullmatch(LEAF.format("([0-9]+)(?:-[0-9a-f]+)?"), leaf)
    return int(match[1]) if match else None
