"""A run's parent cgroup. HTCondor and Docker remove the job's own cgroup with the job; this one keeps the totals."""

import contextlib
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..errors import Error
from ..kernel.system import closing, read_small, try_write
from ..values import Usage
from . import devices, stats
from .layout import UNIFIED, Layout, cgroups_of

_KILL_SECONDS = 10
_counting_disks: dict[str, str] = {}


@dataclass(frozen=True)
class Parent:
    layout: Layout
    path: PurePosixPath  # the same in every hierarchy

    def directory(self, key: str) -> Path:
        return Path(f"{self.layout.mounts[key]}{self.path}")

    def file(self, controller: str, name: str) -> str:
        """Return the path of a control file, as a string because making a Path takes longer than reading the file."""
        mount = self.layout.mounts.get(self.layout.key(controller), "/nonexistent")
        return f"{mount}{self.path}/{name}"

    def _directories(self) -> set[str]:
        return {f"{mount}{self.path}" for mount in self.layout.mounts.values()}

    def make(self, *controllers: str) -> None:
        """Create the cgroup if it is missing. On v1, do so in memory, blkio and the hierarchies of `controllers`."""
        if self.layout.is_v2:
            self.directory(UNIFIED).mkdir(parents=True, exist_ok=True)
            for ancestor in reversed(self.path.parents):
                for controller in ("memory", "io", "cpu"):
                    # An unavailable controller shows later, as a missing file and an entry in DockerNetGaps.
                    try_write(Parent(self.layout, ancestor).file("", "cgroup.subtree_control"), f"+{controller}")
            return
        for key in self.layout.mounts.keys() & {"memory", "blkio", *controllers}:
            self.directory(key).mkdir(parents=True, exist_ok=True)
        # v1 counts nothing on a disk until some cgroup has had a rule for it; "no limit" is enough.
        for number, sequence in devices.disks().items() - _counting_disks.copy().items():
            try_write(self.file("blkio", "blkio.throttle.read_bps_device"), f"{number} 0")
            _counting_disks[number] = sequence

    def adopt(self, pid: int, starter: int, *, sockets: bool) -> None:
        """Move a job's process from its starter's cgroup into this one, unless HTCondor has put it below already."""
        keys = {self.layout.key("memory"), self.layout.key("blkio"), *([UNIFIED] if sockets else [])}
        now, starters = cgroups_of(pid), cgroups_of(starter)
        self.make(*keys)
        for key in keys & self.layout.mounts.keys():
            if now[key].is_relative_to(self.path):
                self._copy_protection(now[key])
            elif now[key] == starters[key]:
                # On v2 a cgroup that holds processes could have no children for adopted work.
                home = self.directory(key) / ("job" if self.layout.is_v2 else "")
                home.mkdir(exist_ok=True)
                (home / "cgroup.procs").write_text(str(pid))
            else:
                raise Error(
                    f"HTCondor put the job in the cgroup {now[key]}, outside {self.path}; "
                    "after a change to BASE_CGROUP run condor_docker_net setup again"
                )

    def _copy_protection(self, inside: PurePosixPath) -> None:
        """Copy memory.low from the job's cgroup, because it protects a cgroup only as far as its parent's does."""
        for child in inside.relative_to(self.path).parts[:1]:
            if (low := read_small(self.file("memory", f"{child}/memory.low"))) and low.strip() != "0":
                try_write(self.file("memory", "memory.low"), low)

    def contains(self, pid: int) -> bool:
        return cgroups_of(pid)[self.layout.key("memory")].is_relative_to(self.path)

    def share_memory_limit(self, but: str, given: int | None = None) -> int | None:
        """Set the given memory limit, or the children's lowest, here, so that it covers the child `but`. Return it."""
        names = ("memory.max", "memory.swap.max") if self.layout.is_v2 else ("memory.limit_in_bytes",)
        if given:
            try_write(self.file("memory", names[0]), str(given))
        for name in names:
            texts = (read_small(self.file("memory", f"{child}/{name}")) or "" for child in self.children() - {but})
            if limits := [int(text) for text in texts if text.strip().isdigit()]:
                try_write(self.file("memory", name), str(min(limits)))
        limit = (read_small(self.file("memory", names[0])) or "").strip()
        return int(limit) if limit.isdigit() else None

    def cpu_seconds(self) -> float | None:
        if self.layout.is_v2:
            microseconds = stats.parse_keyed(read_small(self.file("cpu", "cpu.stat")) or "").get("usage_usec")
            return None if microseconds is None else microseconds / 10**6
        nanoseconds = read_small(self.file("cpuacct", "cpuacct.usage"))
        return int(nanoseconds) / 10**9 if nanoseconds else None

    def system_share(self) -> float:
        """Return how much of `cpu_seconds` was spent in the kernel, from 0 to 1."""
        name = ("cpu", "cpu.stat") if self.layout.is_v2 else ("cpuacct", "cpuacct.stat")
        times = stats.parse_keyed(read_small(self.file(*name)) or "", ("user", "system"))
        return sum(count for key, count in times.items() if key.startswith("system")) / (sum(times.values()) or 1)

    def set_cpu_weight(self, weight: int) -> None:
        """Set the CPU weight. The parents compete for CPU, so each needs the weight that its job would have had."""
        try_write(self.file("cpu", "cpu.weight" if self.layout.is_v2 else "cpu.shares"), str(weight))

    def io(self) -> dict[str, Usage] | None:
        if self.layout.is_v2:
            text = read_small(self.file("io", "io.stat"))
            return None if text is None else stats.parse_io_stat(text)
        sizes = read_small(self.file("blkio", "blkio.throttle.io_service_bytes_recursive"))
        counts = read_small(self.file("blkio", "blkio.throttle.io_serviced_recursive"))
        return None if sizes is None or counts is None else stats.parse_blkio(sizes, counts)

    def memory_peak(self) -> int | None:
        name = "memory.peak" if self.layout.is_v2 else "memory.max_usage_in_bytes"  # v2: Linux 5.19
        text = read_small(self.file("memory", name))
        return int(text) if text else None

    def memory(self) -> tuple[int, int] | None:
        """Return anonymous plus shared memory, and page cache. A young parent can show 0; a child then stands in."""
        memory, top = self._memory_stat(""), self.file("memory", "")
        if memory and not memory[0]:
            below = (cgroup.removeprefix(top) for cgroup in _tree(top) if cgroup != top)
            return max([memory, *filter(None, map(self._memory_stat, below))])
        return memory

    def has_children(self, controller: str) -> bool:
        return len(_tree(self.file(controller, ""))) > 1

    def _memory_stat(self, child: str) -> tuple[int, int] | None:
        keys = ("anon", "shmem", "file") if self.layout.is_v2 else ("total_rss", "total_shmem", "total_cache")
        values = stats.parse_keyed(read_small(self.file("memory", f"{child}/memory.stat")) or "", keys)
        if not values.keys() >= set(keys):
            return None
        anon, shared, cache = (values[key] for key in keys)
        return anon + shared, cache - shared

    def processes(self) -> set[int]:
        lists = (read_small(f"{cgroup}/cgroup.procs") for cgroup in _tree(self.file("memory", "")))
        return {pid for text in lists for pid in map(int, (text or "").split()) if pid}

    def kill(self) -> None:
        """Kill all processes in and below the cgroup. After a crash HTCondor cannot: it looks under a new pid."""
        deadline = time.monotonic() + _KILL_SECONDS
        while self.processes() and time.monotonic() < deadline:
            if not try_write(self.file("memory", "cgroup.kill"), "1"):  # v2: Linux 5.14
                self.signal(signal.SIGKILL)
                for cgroup in _tree(self.file("freezer", "")):  # a frozen process dies only once it is thawed
                    try_write(f"{cgroup}/freezer.state", "THAWED")
            time.sleep(0.01)

    def signal(self, number: int) -> None:
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError, FileNotFoundError), closing(os.pidfd_open(pid)) as pidfd:
                if self.contains(pid):  # not a reused pid
                    signal.pidfd_send_signal(pidfd, number)

    def remove(self) -> None:
        """Remove the cgroup and its children, if any, from every hierarchy. Raise the first failure at the end."""
        if failures := [why for top in self._directories() for cgroup in _tree(top) if (why := remove_one(cgroup))]:
            raise Error(f"cannot remove the cgroup {failures[0]}")

    def children(self) -> set[str]:
        names: set[str] = set()
        for directory in self._directories():
            names.update(next(os.walk(directory), ("", [], []))[1])
        return names


def remove_one(cgroup: str) -> str | None:
    """Remove a cgroup that has no children, if it exists. Return its path and the cause if that fails."""
    try:
        os.rmdir(cgroup)
    except OSError as error:
        return None if isinstance(error, FileNotFoundError) else f"{cgroup}: {error.strerror}"
    return None


def weight_of(cpus: int) -> int:
    return min(100 * cpus, 10_000)  # HTCondor's own scale, and the kernel's limit


def _tree(top: str | Path) -> list[str]:
    """List a cgroup and all below it, deepest first. A link count of 2 means no children, which saves the walk."""
    try:
        if os.stat(top).st_nlink <= 2:
            return [str(top)]
    except OSError:
        return []
    return [directory for directory, _, _ in os.walk(top, topdown=False)]
