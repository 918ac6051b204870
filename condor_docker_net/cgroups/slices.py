"""Manages parent cgroups as systemd slices, because Docker's systemd cgroup driver accepts nothing else."""

from pathlib import PurePosixPath

from ..errors import Error
from ..kernel.system import run_program

_MANAGER = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")
_SUFFIX = ".slice"


def name(site_parent: str | None, run_id: str) -> str:
    """Return a run's slice name. It has the run id, not the starter's pid: a reused slice keeps its memory peak."""
    return f"{(site_parent or 'system').removesuffix(_SUFFIX)}-condor_docker_net-{run_id}{_SUFFIX}"


def path(unit: str) -> PurePosixPath:
    parts = unit.removesuffix(_SUFFIX).split("-")
    return PurePosixPath("/", *("-".join(parts[: depth + 1]) + _SUFFIX for depth in range(len(parts))))


def run_id_of(unit: str) -> str | None:
    _, found, run_id = unit.removesuffix(_SUFFIX).rpartition("-condor_docker_net-")
    return run_id if found and unit.endswith(_SUFFIX) else None


def start(unit: str, cpu_weight: int, memory_limit: int | None = None) -> None:
    """Start a slice unless it exists. Without IOAccounting it would lose io.stat when the container exits."""
    properties = [("IOAccounting", "b", "true"), ("MemoryAccounting", "b", "true")]
    properties.append(("CPUWeight", "t", str(cpu_weight)))
    if memory_limit:
        properties.append(("MemoryMax", "t", str(memory_limit)))
    words = [str(len(properties)), *(word for entry in properties for word in entry)]
    _call("StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", *words, "0", fine="already")


def stop(unit: str) -> None:
    """Stop a slice, if it is loaded."""
    _call("StopUnit", "ss", unit, "replace", fine="not loaded")


def _call(*words: str, fine: str) -> None:
    try:
        run_program("busctl", "call", *_MANAGER, *words)
    except Error as error:
        if fine not in str(error):
            raise
