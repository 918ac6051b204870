"""Parents for Docker's systemd cgroup driver, which accepts only slices."""

from pathlib import PurePosixPath

from ..errors import Error
from ..system import run_program

_MANAGER = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")
_SUFFIX = ".slice"


def name(site_parent: str | None, run_id: str) -> str:
    """Named for the run, not the starter: a slice that is used again keeps its old memory peak."""
    return f"{(site_parent or 'system').removesuffix(_SUFFIX)}-condor_docker_net-{run_id}{_SUFFIX}"


def path(unit: str) -> PurePosixPath:
    parts = unit.removesuffix(_SUFFIX).split("-")
    return PurePosixPath("/", *("-".join(parts[: depth + 1]) + _SUFFIX for depth in range(len(parts))))


def run_id_of(unit: str) -> str | None:
    _, found, run_id = unit.removesuffix(_SUFFIX).rpartition("-condor_docker_net-")
    return run_id if found and unit.endswith(_SUFFIX) else None


def start(unit: str, cpu_weight: int, memory_limit: int | None = None) -> None:
    """Safe to repeat. Without IOAccounting the slice would lose io.stat when the container exits."""
    properties = [("IOAccounting", "b", "true"), ("MemoryAccounting", "b", "true")]
    properties.append(("CPUWeight", "t", str(cpu_weight)))
    if memory_limit:
        properties.append(("MemoryMax", "t", str(memory_limit)))
    words = [str(len(properties)), *(word for entry in properties for word in entry)]
    _call("StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", *words, "0", fine="already")


def stop(unit: str) -> None:
    """Safe to repeat."""
    _call("StopUnit", "ss", unit, "replace", fine="not loaded")


def _call(*words: str, fine: str) -> None:
    try:
        run_program("busctl", "call", *_MANAGER, *words)
    except Error as error:
        if fine not in str(error):
            raise
