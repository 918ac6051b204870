"""Which cgroup hierarchies this node has, and where a process is in them."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..errors import Error

UNIFIED = ""  # the key of the v2 hierarchy, as in /proc/PID/cgroup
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
            # Flags such as "rw" become keys too. They name a real mount, and nobody asks for them.
            mounts.update(dict.fromkeys(options.split(","), Path(where)))
    if "memory" not in mounts and mounts.get(UNIFIED) != _ROOT:
        raise Error(f"no cgroup hierarchy with the memory controller is mounted under {_ROOT}")
    return Layout(mounts)


def detect() -> Layout:
    return parse_mounts(Path("/proc/self/mounts").read_text(errors="replace"))


def cgroups_of(pid: int) -> dict[str, PurePosixPath]:
    lines = Path(f"/proc/{pid}/cgroup").read_text(errors="replace").split("\n")
    entries = (line.split(":", 2) for line in lines if line)
    return {key: PurePosixPath(path) for _, keys, path in entries for key in keys.split(",")}
