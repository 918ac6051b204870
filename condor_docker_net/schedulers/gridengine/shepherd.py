"""The part of a run that is Grid Engine's own: its CPU time, and the job control that execd cannot exert itself."""

import asyncio
import os
import signal
from dataclasses import dataclass, field

from ...cgroups import placement
from ...cgroups.parent import Parent
from ...core import Details, Part, Runs
from ...core.parts import AdoptedWork, Cgroup
from .hooks import site, spool

KILL = signal.SIGTSTP  # as a shepherd understands it
_BLOCK_BYTES = 512
_ROUNDS = 20  # of looking for processes that were born while their parents were being stopped


class Shepherd(Part):
    name = "gridengine"

    @dataclass
    class Record:
        cpu_limit: float | None = None
        submitted: int | None = None
        cpu_seconds: float = 0  # with the adopted work's
        system_seconds: float = 0
        cache_peaks: dict[str, int] = field(default_factory=dict)  # by cgroup
        spike: int = 0
        is_suspended: bool = False
        exit_code: int | None = None
        exit_signal: int | None = None

    record: Record

    async def start(self, pid: int | None) -> None:
        """On cgroup v1, put the job into the hierarchies that count CPU time too."""
        cgroup, layout = self.run.part(Cgroup), self.node.layout
        if pid and not layout.is_v2:
            place = dict.fromkeys(layout.mounts.keys() & {"cpu", "cpuacct"}, str(cgroup.parent.path))
            await asyncio.to_thread(placement.put, layout, pid, place)
            cgroup.parent.set_cpu_weight(cgroup.weight)

    def glance(self) -> None:
        """End a job that is over its limits together with its adopted work. execd sees only some of that work."""
        for each in self.run.part(Cgroup).all:
            _, cache = each.memory() or (0, 0)
            self.record.cache_peaks[str(each.path)] = max(cache, self.record.cache_peaks.get(str(each.path), 0))
        if self.run.part(AdoptedWork).record.count and not self.run.is_over:
            self._read_cpu()
            memory_limit = self.run.spec.memory_limit if self.run.part(Cgroup).annexes else None  # else the kernel's
            for name, used, limit in (
                ("CPU time", self.record.cpu_seconds, self.record.cpu_limit),
                ("memory", self.run.memory_now, memory_limit),
            ):
                if limit and used > limit:
                    self.run.add_gap(f"the job was killed: with its containers it exceeded its limit of {name}")
                    self.run.spec.supervisor.send(KILL)
            if self.record.is_suspended:  # a container may have been starting
                self._signal_adopted(signal.SIGSTOP)

    def read(self) -> None:
        self._read_cpu()
        self.glance()
        # The kernel's high-water mark sees every spike, but includes page cache, which is no resident set.
        peaks = ((each.memory_peak() or 0, str(each.path)) for each in self.run.part(Cgroup).all)
        self.record.spike = max(peak - self.record.cache_peaks.get(path, 0) for peak, path in peaks)

    def _read_cpu(self) -> None:
        times = [(each.cpu_seconds() or 0, each.system_share()) for each in self.run.part(Cgroup).all]
        if (total := sum(seconds for seconds, _ in times)) > self.record.cpu_seconds:
            self.record.cpu_seconds = total
            self.record.system_seconds = sum(seconds * share for seconds, share in times)

    def suspend(self, is_suspended: bool) -> None:
        """Stop or continue the adopted work, by the signals with which the shepherd does that to the job."""
        self.record.is_suspended = is_suspended
        self._signal_adopted(signal.SIGSTOP if is_suspended else signal.SIGCONT)
        self.run.save()
        self.run.sample_afresh()

    def _signal_adopted(self, number: int) -> None:
        cgroup = self.run.part(Cgroup)
        for each in (cgroup.adopted, *cgroup.annexes):
            _signal_all(each, number)

    def note_ending(self, usage: bytes) -> None:
        figures = {key: int(value) for key, value in spool.pairs(usage).items() if value.isdigit()}
        self.record.exit_signal = figures.get(b"signal") or None
        self.record.exit_code = None if self.record.exit_signal else figures.get(b"exit_status")

    def details(self) -> Details:
        """As under HTCondor, the job's own CPU time leaves out the adopted work's, which has a figure of its own."""
        record, adopted = self.record, self.run.part(AdoptedWork).record.cpu_seconds or 0
        values = {"QDate": record.submitted, "ExitCode": record.exit_code, "ExitSignal": record.exit_signal}
        times: Details = {}
        if record.cpu_seconds:
            own, share = max(record.cpu_seconds - adopted, 0), record.system_seconds / record.cpu_seconds
            times = {"RemoteUserCpu": round(own * (1 - share), 3), "RemoteSysCpu": round(own * share, 3)}
        return times | {name: value for name, value in values.items() if value is not None}

    def amended(self, usage: bytes) -> bytes:
        """Return the shepherd's `usage` file with our totals, which include all that the shepherd has counted."""
        figures, totals, record = spool.pairs(usage), self.run.state.usage, self.record
        if not figures:
            return b""
        if record.cpu_seconds:
            figures[b"ru_utime"] = b"%f" % (record.cpu_seconds - record.system_seconds)
            figures[b"ru_stime"] = b"%f" % record.system_seconds
        at_least = {
            b"ru_maxrss": max(record.spike, totals.memory_peak_anon or 0) // 1024,
            b"ru_inblock": (totals.read_bytes or 0) // _BLOCK_BYTES,
            b"ru_oublock": (totals.write_bytes or 0) // _BLOCK_BYTES,
            b"ru_msgrcv": totals.network_in or 0,
            b"ru_msgsnd": totals.network_out or 0,
        }
        for key, ours in at_least.items():
            figures[key] = b"%d" % max(ours, int(figures[key]) if figures.get(key, b"").isdigit() else 0)
        return b"".join(key + b"=" + value + b"\n" for key, value in figures.items())

    @classmethod
    def problems(cls, runs: Runs) -> list[str]:
        hooks = (site.WRAPPER, site.PATH)
        return [f"{hook} is missing; run condor_docker_net setup" for hook in hooks if not os.path.exists(hook)][:1]


def _signal_all(cgroup: Parent, number: int) -> None:
    seen: set[int] = set()
    for _ in range(_ROUNDS):
        if (present := cgroup.processes()) <= seen:
            return
        seen |= present
        cgroup.signal(number)
