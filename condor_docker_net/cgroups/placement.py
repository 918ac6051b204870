"""Moves a running process to another cgroup, and back."""

import ctypes
from collections.abc import Mapping
from pathlib import PurePosixPath

from ..kernel import bpf
from ..kernel.system import closing, opened
from .layout import UNIFIED, Layout, cgroups_of
from .parent import Parent

BPF_PROG_GET_FD_BY_ID, BPF_PROG_QUERY = 13, 16
BPF_CGROUP_DEVICE = 6
BPF_F_QUERY_EFFECTIVE = 1
_MAX_PROGRAMS = 64

Place = dict[str, str]  # a cgroup's path in each hierarchy


def counting_keys(layout: Layout) -> set[str]:
    """Return the hierarchies that count usage. On v1 a process stays in the others, for device rules and systemd."""
    return {layout.key(name) for name in ("memory", "blkio", "cpu", "cpuacct", UNIFIED)} & layout.mounts.keys()


def place_of(pid: int, keys: set[str]) -> Place:
    return {key: str(path) for key, path in cgroups_of(pid).items() if key in keys}


def put(layout: Layout, pid: int, place: Mapping[str, str]) -> None:
    """Move a process into the cgroups of `place`, recreating any that was removed while it was empty."""
    now = cgroups_of(pid)
    for directory in {Parent(layout, PurePosixPath(p)).directory(k) for k, p in place.items() if str(now[k]) != p}:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "cgroup.procs").write_text(str(pid))


def copy_device_rules(source: Parent, target: Parent) -> None:
    """On v2, attach the source's device filters to the target. Without them a container could open the node's disks."""
    if not source.layout.is_v2:
        return
    with opened(source.directory(UNIFIED)) as old, opened(target.directory(UNIFIED)) as new:
        for number in _device_programs(old) - _device_programs(new):
            with closing(bpf.call(BPF_PROG_GET_FD_BY_ID, "I", number)) as program:
                bpf.attach(new, program, BPF_CGROUP_DEVICE)


def _device_programs(cgroup: int) -> set[int]:
    numbers = (ctypes.c_uint32 * _MAX_PROGRAMS)()
    query = (cgroup, BPF_CGROUP_DEVICE, BPF_F_QUERY_EFFECTIVE, 0, ctypes.addressof(numbers), len(numbers))
    bpf.call(BPF_PROG_QUERY, "4IQI", *query)
    return set(numbers) - {0}
