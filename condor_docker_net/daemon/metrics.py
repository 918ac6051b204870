"""Prometheus metrics, as a file for node_exporter's textfile collector. It is made anew from the runs under way."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric

from .. import __version__, paths
from ..core import Core, health
from ..core.parts import Limiter
from ..kernel.system import replace_file
from ..values import Record
from .tallies import BY_ACCOUNT, Tallies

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
EVENTS = {
    "runs": ("ended_runs", "Runs that have ended."),
    "unreported": ("unreported_runs", "Ended runs whose final totals reached only the ledger."),
    "task_failures": ("task_failures", "Errors in the daemon's background tasks, each of which was restarted."),
}
GAUGES = {
    "memory_peak": ("memory_peak_bytes", "High-water mark of memory, page cache included"),
    "memory_peak_anon": ("memory_peak_anon_bytes", "Sampled peak of anonymous and shared memory"),
}
_BYTES_A_MEGABIT = 125_000
# By attribute: the kind, the name, what it shows, and the factor to that unit.
LIMITS: dict[str, tuple[type[CounterMetricFamily | GaugeMetricFamily], str, str, int]] = {
    "NetworkBandwidth": (GaugeMetricFamily, "limit_bytes_per_second", "Its own rate limit", _BYTES_A_MEGABIT),
    "NetworkQuotaBytes": (GaugeMetricFamily, "quota_bytes", "Its quota", 1),
    "NetworkThrottledSeconds": (CounterMetricFamily, "throttled_seconds", "Time held back by a rate limit", 1),
    "NetworkDeniedPackets": (CounterMetricFamily, "denied_packets", "Packets refused by egress rules", 1),
}


def _of_jobs(running: list[Record]) -> Iterator[Metric]:
    # node_exporter refuses two series with the same labels, so of two runs in one slot the later is shown.
    records = {_labels(record): record for record in sorted(running, key=lambda record: record.started)}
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
    for attribute, (kind, name, text, factor) in LIMITS.items():
        family = kind(f"{PREFIX}_job_{name}", f"{text}, in the job's current run.", labels=LABELS)
        for labels, record in records.items():
            if isinstance(figure := record.details.get(attribute), int | float):
                family.add_metric(labels, figure * factor)
        yield family


def _of_limits(core: Core, tallies: Tallies) -> Iterator[Metric]:
    for counter, (name, text, by_class) in BY_ACCOUNT.items():
        labels = ["owner", "group", *["class"] * by_class]
        family = CounterMetricFamily(f"{PREFIX}_account_{name}", f"{text}, ended ones too.", labels=labels)
        for (kind, *values), total in tallies.sums.items():
            if kind == counter:
                family.add_metric(values[: len(labels)], total)
        yield family
    limits = GaugeMetricFamily(
        f"{PREFIX}_node_limit_bytes_per_second", "What all jobs share, each way.", labels=["class"]
    )
    for name, megabits in core.node.shared(Limiter).node_limits().items():
        limits.add_metric([name or "any"], megabits * _BYTES_A_MEGABIT)
    yield limits
    throttled = sum(bool(run.spec.policy.throttles) for run in core.running())
    yield GaugeMetricFamily(f"{PREFIX}_throttled_jobs", "Runs under a throttle of their access point's.", throttled)
    refused = CounterMetricFamily(
        f"{PREFIX}_refused_starts", "Starts that failed, by their outcome.", labels=["outcome"]
    )
    for outcome in ("hold", "requeue", "uncounted"):
        refused.add_metric([outcome], core.node.failed_starts.refused[outcome])
    yield refused


def _labels(record: Record) -> tuple[str, ...]:
    job = record.job
    return str(job), job.global_id.partition("#")[0], job.owner, job.accounting_group, job.slot, record.mode or ""


def _of_node(core: Core, running: list[Record], problems: int) -> Iterator[Metric]:
    ended = core.ended + Counter(task_failures=core.node.tasks.failures)
    for field, (name, text) in COUNTERS.items():
        total = ended[field] + sum(getattr(record.usage, field) or 0 for record in running)
        yield CounterMetricFamily(f"{PREFIX}_{name}", f"{text} by all jobs, ended ones too.", total)
    yield from (CounterMetricFamily(f"{PREFIX}_{name}", text, ended[key]) for key, (name, text) in EVENTS.items())
    for name, text, value in (
        ("healthy", "Whether the node can count a job, and so accepts one.", float(not problems)),
        ("enabled", "DOCKER_NET_ENABLE; at 0 new jobs run as without the plugin.", core.node.settings.enable),
        ("enforcing", "DOCKER_NET_ENFORCE; at 0 the policy is only recorded.", core.node.settings.enforce),
        ("problems", "Findings that keep jobs away; condor_docker_net doctor names them.", problems),
        ("warnings", "Findings that do not.", len(core.node.warnings)),
        ("running_jobs", "Runs under way.", len(running)),
        ("waiting_records", "Ended runs that are not in the ledger yet.", core.recorder.waiting),
        ("last_update_time_seconds", "When this file was written; it stays if the daemon stops.", time.time()),
    ):
        yield GaugeMetricFamily(f"{PREFIX}_{name}", text, value)
    yield InfoMetricFamily(f"{PREFIX}_build", "The daemon's version.", {"version": __version__})


def _write(path: Path, old: Path, running: list[Record], node: list[Metric]) -> None:
    if old != path:
        with contextlib.suppress(OSError):  # it may never have been written
            old.unlink()
    if path.parent != paths.METRICS or path.parent.exists():
        families = [*_of_jobs(running), *node, *ProcessCollector(namespace=PREFIX, registry=None).collect()]
        replace_file(path, generate_latest(SimpleNamespace(collect=lambda: families)), 0o644)


async def keep_current(core: Core) -> None:
    node, path = core.node, core.node.settings.metrics_dir / paths.METRICS_FILE
    tallies = Tallies()
    core.on_forget = tallies.add
    while True:
        old, path = path, node.settings.metrics_dir / paths.METRICS_FILE
        problems, running = len(await health.problems(core)), [run.record() for run in core.running()]
        tallies.keep(core.by_id.values(), {record.run_id: record for record in running})
        common = [*_of_node(core, running, problems), *_of_limits(core, tallies)]
        try:
            await asyncio.to_thread(_write, path, old, running * node.settings.metrics_by_job, common)
            node.warnings.set("metrics", None)
        except OSError as error:
            node.warnings.set("metrics", f"cannot write {path}: {error.strerror}; see DOCKER_NET_METRICS_DIR")
        await asyncio.sleep(min(node.settings.update_interval, 60))
