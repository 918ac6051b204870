"""The run's parent cgroup. It outlives the job's own, and so keeps the totals of block I/O and memory."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import PurePosixPath

from ...cgroups import devices, gate, slices
from ...cgroups.layout import ADOPTED, cgroups_of, starter_of
from ...cgroups.parent import Parent, weight_of
from ...kernel import processes
from ...network import namespaces
from ...values import Usage
from .. import Part, Run, Runs

START_SECONDS = 120  # for a container, from `docker start` to its first process
POLL_SECONDS, _WAIT_SECONDS = 0.005, 0.025
_NOTICEABLE_BYTES = 1 << 20
_ENTERING_SECONDS = 10
_RDMA_DEVICES = "/dev/infiniband/"
_RDMA = "RDMA traffic is neither counted nor limited: the job has opened a device that bypasses the kernel's network"
_MAX_FILES = 5000  # that one look goes through, since it holds up the daemon


class Cgroup(Part):
    name = "cgroup"

    @dataclass
    class Record:
        path: str | None = None  # where Docker needs it elsewhere than the spec says
        slice: str | None = None  # the systemd unit that it is, with Docker's systemd driver
        annex: str | None = None  # with that driver, a second slice for the containers that the job starts
        usage: Usage = field(default_factory=Usage)
        device_io: dict[str, Usage] = field(default_factory=dict)
        device_stacks: dict[str, list[str]] = field(default_factory=dict)
        page_cache_peak: int = 0

    record: Record

    def __init__(self, run: Run, record: Record) -> None:
        super().__init__(run, record)
        self.weight = weight_of(run.spec.job.cpus)
        self._strays: set[int] = set()
        self._locate()

    def _locate(self) -> None:
        layout = self.node.layout
        self.parent = Parent(layout, PurePosixPath(self.record.path or self.run.spec.cgroup))
        self.adopted = Parent(layout, self.parent.path / ADOPTED)
        self.annexes = [Parent(layout, slices.path(self.record.annex))] if self.record.annex else []
        self.all = [self.parent, *self.annexes]
        self.node.cgroup_bases.update(cgroup.path.parent for cgroup in self.all)

    @property
    def _is_ours(self) -> bool:
        """False if the supervisor's pid, and with it the cgroup's name, has passed to another supervisor."""
        return bool(self.record.slice) or not self.run.spec.is_pid_reused

    async def admit(self, description: str) -> None:
        await asyncio.to_thread(self.parent.remove)  # an earlier supervisor may have had this pid

    async def start(self, pid: int | None) -> None:
        if pid:
            spec = self.run.spec
            # eBPF programs count or bind the job's sockets, or else must not take them for the supervisor's.
            sockets = not spec.has_namespace or spec.mode == "node" or any(part.lingers for part in self.run.parts)
            await asyncio.to_thread(self.parent.adopt, pid, spec.supervisor.pid, sockets=sockets)
            self.parent.set_cpu_weight(self.weight)

    async def make_for_docker(self, site_parent: str | None, *, as_slice: bool) -> str:
        """Make the cgroup below any parent that the site gives its containers. Returns it as Docker names it."""
        record = self.record
        if as_slice:
            record.slice = slices.name(site_parent, self.run.id)
            record.path = str(slices.path(record.slice))
        elif site_parent:
            record.path = str(PurePosixPath("/", site_parent, PurePosixPath(self.run.spec.cgroup).name))
        self._locate()
        self.run.save()
        if record.slice:
            await asyncio.to_thread(slices.start, record.slice, self.weight)
        if not (record.slice and self.node.layout.is_v2):
            await asyncio.to_thread(self.parent.make, "cpu")
            self.parent.set_cpu_weight(self.weight)
        return record.slice or str(self.parent.path)

    async def make_annex(self, memory_limit: int | None) -> None:
        self.record.annex = slices.name(None, self.run.id)
        self._locate()
        self.run.save()
        await asyncio.to_thread(slices.start, self.record.annex, self.weight, memory_limit)

    def close_gate(self, parent: Parent, keeper: Parent) -> None:
        """On cgroup v1, have the container that is about to start below `parent` moved to `keeper`; see gate.py."""
        try:
            if gate.is_needed(parent):
                gate.close(parent)
                self.mind_gate(parent, keeper)
        except OSError as error:
            self.run.add_gap(f"block I/O ends at the last sample: {error}")

    def mind_gate(self, parent: Parent, keeper: Parent) -> None:
        async def mind() -> None:
            deadline = time.monotonic() + START_SECONDS
            try:
                while gate.is_closed(parent):
                    is_near = parent.has_children("freezer")  # runc has made the container's cgroup
                    if is_near and await asyncio.to_thread(gate.catch, parent, keeper):
                        break
                    if self.run.mailbox.is_busy:  # the admin's hooks take their time
                        deadline = time.monotonic() + START_SECONDS
                    if time.monotonic() > deadline:
                        raise TimeoutError("the container was slow to start")
                    await asyncio.sleep(POLL_SECONDS if is_near else _WAIT_SECONDS)
            except OSError as error:
                self.run.add_gap(f"block I/O ends at the last sample: {error}")
            finally:
                gate.release(parent)

        self.run.spawn("catching a container's first process", mind())

    async def resume(self) -> None:
        self.mind_gate(self.parent, self.parent)

    def glance(self) -> None:
        if found := [memory for cgroup in self.all if (memory := cgroup.memory())]:
            anon, cache = map(sum, zip(*found, strict=True))
            self.record.usage |= Usage(memory_peak_anon=anon or None, memory_peak=anon + cache if found[1:] else None)
            self.record.page_cache_peak = max(self.record.page_cache_peak, cache)
            self.run.memory_now = anon

    def read(self) -> None:
        record = self.record
        self.glance()
        record.usage |= self.measure(self.all, record.device_io)
        # Page cache that the job did not read from a disk is, on most nodes, what it wrote.
        unexplained = record.page_cache_peak - (record.usage.read_bytes or 0)
        if not self.node.layout.is_v2 and record.usage.read_bytes is not None and unexplained > _NOTICEABLE_BYTES:
            self.run.add_gap("BlkioWriteBytes may lack buffered writes, which cgroup v1 does not charge to the job")

    def measure(self, cgroups: list[Parent], seen: dict[str, Usage]) -> Usage:
        """Return the cgroups' memory peak and block I/O. `seen` keeps the I/O of disks that have been removed since."""
        usage = Usage(memory_peak=max(cgroup.memory_peak() or 0 for cgroup in cgroups) or None)
        found, stacks = [io for cgroup in cgroups if (io := cgroup.io()) is not None], self.record.device_stacks
        for device in {device for io in found for device, figures in io.items() if figures.reads or figures.writes}:
            seen[device] = seen.get(device, Usage()) | sum((io[device] for io in found if device in io), Usage())
            if device not in stacks:
                stacks[device] = devices.below(device)
        return usage | devices.count_once(seen, stacks) if found else usage

    def usage(self) -> Usage:
        return self.record.usage

    def inspect(self) -> None:
        self._look_for_strays()
        if _RDMA not in self.run.state.gaps and os.path.isdir(_RDMA_DEVICES):
            pids = (pid for cgroup in self.all for pid in cgroup.processes())
            files = (path for pid in pids for path in processes.open_files(pid))
            if any(path.startswith(_RDMA_DEVICES) for path in islice(files, _MAX_FILES)):
                self.run.add_gap(_RDMA)

    def _look_for_strays(self) -> None:
        """Name the gap if a process of the job stays on the node's network. Each wrapper is there for a moment."""
        if self.run.spec.has_namespace and not self.run.spec.is_container:
            strays = set()
            for pid in self.parent.processes() - self.adopted.processes():
                with contextlib.suppress(OSError):  # it has ended
                    strays.update([pid] * namespaces.is_ours(pid))
            if any(processes.age(pid) > _ENTERING_SECONDS for pid in strays & self._strays):
                self.run.add_gap("a process of the job ran outside its namespace, and its traffic is not counted")
            self._strays = strays

    def survivors(self) -> list[Parent]:
        """Return those of the run's cgroups that still hold processes."""
        return [cgroup for cgroup in self.all if cgroup.processes() and self._is_ours]

    async def stop(self) -> None:
        """Kill the job's remaining processes, so that no work follows the final reading."""
        for cgroup in self.survivors():
            await asyncio.to_thread(cgroup.kill)

    async def release(self) -> None:
        await self.stop()
        for unit in filter(None, (self.record.slice, self.record.annex)):
            await asyncio.to_thread(slices.stop, unit)
        if self._is_ours:
            await asyncio.to_thread(self.parent.remove)

    @classmethod
    def leftovers(cls, runs: Runs) -> Iterator[Callable[[], None]]:
        """Such as the parents that HTCondor makes for jobs of the local universe."""
        in_use = {cgroup.path for part in runs.parts(Cgroup) for cgroup in part.all}
        for base in runs.node.cgroup_bases:
            for child in (name for name in Parent(runs.node.layout, base).children() if base / name not in in_use):
                if slices.run_id_of(child):
                    yield partial(slices.stop, child)
                elif (supervisor := starter_of(child)) and processes.birth(supervisor) is None:
                    yield Parent(runs.node.layout, base / child).remove


def run_of(runs: Runs, pid: int) -> Run | None:
    """Return the run that a process is charged to."""
    own = cgroups_of(pid)[runs.node.layout.key("memory")]
    around = {own, *own.parents}
    return next((part.run for part in reversed(runs.parts(Cgroup)) for each in part.all if each.path in around), None)
