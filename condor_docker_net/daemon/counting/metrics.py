"""Prometheus metrics, as a file for node_exporter's textfile collector. It is made anew from the runs under way."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ... import __version__
from ...condor import places
from ...system import replace_file
from ...values import Record, Usage
from .. import health
from ..node import Node

PREFIX = "condor_docker_net"
LABELS = ("job_id", "schedd", "owner", "group", "slot", "mode")  # Prometheus keeps `job` for itself

# By field of Usage: the name, and what it counts.
COUNTERS = {
    "network_in": ("network_receive_bytes", "Bytes received"),
    "network_out": ("network_transmit_bytes", "Bytes sent"),
    "packets_in": ("network_receive_packets", "Packets received"),
    "packets_out": ("network_transmit_packets", "Packets sent"),
    "read_bytes": ("disk_read_bytes", "Bytes read from block devices"),
    "write_bytes": ("disk_written_bytes", "Bytes written to block devices"),
    "reads": ("disk_reads", "Read requests to block devices"),
    "writes": ("disk_writes", "Write requests to block devices"),
}
GAUGES = {
    "memory_peak": ("memory_peak_bytes", "High-water mark of memory, page cache included"),
    "memory_peak_anon": ("memory_peak_anon_bytes", "Sampled peak of anonymous and shared memory"),
}


@dataclass(frozen=True, eq=False)
class Snapshot(Collector):
    running: Sequence[Record]
    ended: Counter[str]  # since the daemon started: "runs", and the sum of each of COUNTERS
    daemon: Mapping[str, tuple[str, float]]

    def collect(self) -> Iterator[Metric]:
        yield from self._of_jobs()
        for field, (name, text) in COUNTERS.items():
            total = self.ended[field] + sum(getattr(record.usage, field) or 0 for record in self.running)
            yield CounterMetricFamily(f"{PREFIX}_{name}", f"{text} by all jobs, ended ones too.", total)
        yield CounterMetricFamily(f"{PREFIX}_ended_runs", "Runs that have ended.", self.ended["runs"])
        for name, (text, value) in self.daemon.items():
            yield GaugeMetricFamily(f"{PREFIX}_{name}", text, value)
        build = GaugeMetricFamily(f"{PREFIX}_build_info", "The daemon's version.", labels=["version"])
        build.add_metric([__version__], 1)
        yield build

    def _of_jobs(self) -> Iterable[Metric]:
        # node_exporter refuses two series with the same labels, so of two runs in one slot the later is shown.
        records = {_labels(record): record for record in sorted(self.running, key=lambda record: record.started)}
        for field, (name, text) in (COUNTERS | GAUGES).items():
            kind = CounterMetricFamily if field in COUNTERS else GaugeMetricFamily
            family = kind(f"{PREFIX}_job_{name}", f"{text}, in the job's current run.", labels=LABELS)
            for labels, record in records.items():
                if (value := getattr(record.usage, field)) is not None:
                    family.add_metric(labels, value)
            yield family
        starts = GaugeMetricFamily(f"{PREFIX}_job_start_time_seconds", "When the run began.", labels=LABELS)
        for labels, record in records.items():
            starts.add_metric(labels, record.started)
        yield starts


def _labels(record: Record) -> tuple[str, ...]:
    job = record.job
    return str(job), job.global_id.partition("#")[0], job.owner, job.accounting_group, job.slot, record.mode or ""


def render(snapshot: Snapshot) -> bytes:
    registry = CollectorRegistry(auto_describe=False)
    registry.register(snapshot)
    ProcessCollector(namespace=PREFIX, registry=registry)
    return generate_latest(registry)


def count_ended(totals: Counter[str], usage: Usage) -> None:
    totals.update({field: getattr(usage, field) or 0 for field in COUNTERS}, runs=1)


def _snapshot(node: Node) -> Snapshot:
    runs = [run for run in node.runs.values() if not run.recorded]
    ended = node.ended_totals.copy()
    for run in runs:
        if run.ended is not None:  # between its end and its record, which may be long on a full disk
            count_ended(ended, run.usage)
    running = [run.record() for run in runs if run.ended is None]
    problems = len(health.problems(node))
    daemon = {
        "healthy": ("Whether the node can count a job, and so accepts one.", float(not problems)),
        "problems": ("Findings that keep jobs away; condor_docker_net doctor names them.", problems),
        "warnings": ("Findings that do not.", len(node.warnings.texts())),
        "running_jobs": ("Runs under way.", len(running)),
        "waiting_records": ("Ended runs that are not in the ledger yet.", len(runs) - len(running)),
        "last_update_time_seconds": ("When this file was written; it stays if the daemon stops.", time.time()),
    }
    return Snapshot(running, ended, daemon)


def _write(path: Path, snapshot: Snapshot) -> None:
    replace_file(path, render(snapshot), 0o644)


async def keep_current(node: Node) -> None:
    written = None
    while True:
        path = node.settings.metrics_dir / places.METRICS_FILE
        try:
            if written and written != path:
                old, written = written, None
                old.unlink(missing_ok=True)
            if path.parent != places.METRICS or path.parent.exists():
                await asyncio.to_thread(_write, path, _snapshot(node))
                written = path
            node.warnings.set("metrics", None)
        except OSError as error:
            node.warnings.set("metrics", f"cannot write {path}: {error.strerror}; see DOCKER_NET_METRICS_DIR")
        await asyncio.sleep(min(node.settings.update_interval, 60))
