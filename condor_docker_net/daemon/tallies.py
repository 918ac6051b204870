"""Counters by owner, group and traffic class, which outlast the jobs and a restart of the daemon."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from .. import attributes, paths
from ..core import Run
from ..core.parts import TrafficPolicy
from ..kernel.system import read_or_empty, replace_file
from ..values import OUTSIDE, Record

# The name and text of each counter, and whether it is also by class.
BY_ACCOUNT = {
    "NetworkIn": ("receive_bytes", "Bytes received by jobs", True),
    "NetworkOut": ("transmit_bytes", "Bytes sent by jobs", True),
    attributes.STAGED[0]: ("staged_receive_bytes", "Bytes received by jobs' file transfers", True),
    attributes.STAGED[1]: ("staged_transmit_bytes", "Bytes sent by jobs' file transfers", True),
    attributes.THROTTLED_SECONDS: ("throttled_seconds", "Time for which rate limits held jobs back", False),
    "Drops": ("dropped_packets", "Packets that the queues of rate limits dropped", False),
    "NetworkDeniedPackets": ("denied_packets", "Packets of jobs that egress rules refused", False),
    "NetworkStagedDeniedPackets": ("staged_denied_packets", "Packets of URL transfers that they refused", False),
    attributes.REFUSED_CONNECTIONS: ("refused_connections", "Connections beyond a job's limit", False),
    "NetworkQuotaExceeded": ("quota_exceeded_runs", "Runs that a quota has cut off", False),
}

_MAX_SERIES = 5000
Key = tuple[str, str, str, str]  # the counter, the owner, the group and the class


def _figures(run: Run, record: Record) -> Iterator[tuple[str, str, float]]:
    """Yield each counter's name, class and value for a run. Without classes all is outside."""
    values = attributes.of_run(record) | {"Drops": run.part(TrafficPolicy).record.drops}
    of_classes = {key: key.partition("_") for key in values if "_" in key}
    for name, (_, _, by_class) in BY_ACCOUNT.items():
        parts = {traffic_class: values[key] for key, (total, _, traffic_class) in of_classes.items() if total == name}
        for traffic_class, value in (parts or {OUTSIDE * by_class: values.get(name)}).items():
            if isinstance(value, int | float):
                yield name, traffic_class, value


class Tallies:
    def __init__(self) -> None:
        self.sums: Counter[Key] = Counter()
        self._seen: dict[str, dict[str, float]] = {}  # what is in the sums, by run id
        with contextlib.suppress(ValueError, TypeError):  # then they begin again, which Prometheus understands
            sums, self._seen = json.loads(read_or_empty(str(paths.TALLIES)))
            self.sums.update({tuple(key): value for *key, value in sums})

    def add(self, run: Run, record: Record | None = None) -> None:
        """Add what a run has used since it was last added."""
        job, seen = run.spec.job, self._seen.setdefault(run.id, {})
        account = job.owner, job.accounting_group.lower()
        if len(self.sums) >= _MAX_SERIES and ("Drops", *account, "") not in self.sums:  # users can invent groups
            account = job.owner, "(other)"
        for name, traffic_class, value in _figures(run, record or run.record()):
            old = seen.get(key := f"{name} {traffic_class}", 0)
            seen[key] = max(value, old)
            self.sums[name, *account, traffic_class] += seen[key] - old  # type: ignore[assignment]

    def keep(self, runs: Iterable[Run], records: Mapping[str, Record]) -> None:
        """Add these runs, by their records if those are at hand. Forget all others, and save the sums."""
        ids = set()
        for run in (run for run in runs if not run.is_blank):
            self.add(run, records.get(run.id))
            ids.add(run.id)
        self._seen = {run_id: seen for run_id, seen in self._seen.items() if run_id in ids}
        with contextlib.suppress(OSError):  # the journal warns of that folder
            replace_file(
                paths.TALLIES, json.dumps([[[*key, n] for key, n in self.sums.items()], self._seen]).encode(), 0o600
            )
