"""Writes the constraints by which the access point's service finds its jobs in the queue."""

from collections.abc import Iterable, Sequence

from ... import attributes
from .collector import literal

JobId = tuple[int, int]
PARALLEL_UNIVERSE = 11
SETTLED = "DockerNetSettled"

# Queued jobs whose last run is over, and has not yet been compared with its node's record.
UNSETTLED = (
    f"JobStatus != 2 && NumShadowStarts > 0 && {SETTLED} =!= JobCurrentStartDate "
    f"&& JobUniverse != {PARALLEL_UNIVERSE} && WantDelayedUpdates =!= false"
)


def among(jobs: Iterable[JobId]) -> str:
    """Match at least one job by id. It is a binary search, as the schedd evaluates it for each job in the queue."""
    ids = sorted(set(jobs))

    def search(part: Sequence[JobId]) -> str:
        (first, _), (last, _), (cluster, proc) = part[0], part[-1], part[len(part) // 2]
        if not part[1:]:
            return f"ProcId == {proc} && ClusterId == {cluster}"
        split = len(part) // 2
        test = f"ProcId < {proc}"
        if first != last:
            split = next(index for index, job in enumerate(part) if job[0] >= max(cluster, first + 1))
            test = f"ClusterId < {part[split][0]}"
        return f"({test} ? {search(part[:split])} : {search(part[split:])})"

    return search(ids)


def running(job: JobId, start: int) -> str:
    """Match a job only while the run that began at `start` is under way, and its ad lacks that run's final totals."""
    is_final = f"DockerNetState =?= {literal('final')} && {attributes.RUN_START} =?= {start}"
    return f"{among([job])} && JobStatus == 2 && JobCurrentStartDate == {start} && !({is_final})"


def ended(job: JobId, start: int) -> str:
    """Match a job only while the run that began at `start` is its last, and is over."""
    return f"{among([job])} && JobStatus != 2 && JobCurrentStartDate == {start}"
