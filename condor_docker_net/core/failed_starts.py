"""Ends the rounds of a job that matches, fails to start and matches again.

After a few failures in a row the job is held if the cause is its own, and the node closes for a while if it is ours.
"""

import time
from collections import Counter
from dataclasses import dataclass

from ..values import Job
from .failures import Blame

ROUNDS = 3
_FIRST_PAUSE_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 600
_MAX_JOBS = 10_000


@dataclass(frozen=True)
class _Failure:
    run_number: int
    count: int  # of the job's own, in a row
    reason: str
    first: float  # when the job's failures began, whoever was to blame


class FailedStarts:
    def __init__(self) -> None:
        self._jobs: dict[str, _Failure] = {}
        self._last_failure = self._closed_until = 0.0
        self._in_a_row = self._closings = 0
        self._reason = ""
        self.refused: Counter[str] = Counter()  # all starts since the daemon's own, by what became of the job

    def so_far(self, job: Job, elsewhere: tuple[int, str]) -> tuple[int, str]:
        """Return how many starts in a row have failed by the job's fault, here or elsewhere, and the last reason.

        A hold uses up a run number, so the count begins again for a job that has been released.
        """
        known = self._before(job)
        return max(elsewhere, (known.count, known.reason)) if known else elsewhere

    def _before(self, job: Job) -> _Failure | None:
        known = self._jobs.get(job.global_id)
        return known if known and known.run_number == job.run_number - 1 else None

    def note(self, job: Job, count: int, reason: str, blame: Blame, success: float) -> int:
        """Count a failed start, and return the job's new count. `success` is when the last good start began."""
        now, known = time.time(), self._before(job)
        first = known.first if known else now
        if blame is Blame.JOB or (blame is Blame.UNKNOWN and success > first):
            count += 1
        elif blame is not Blame.NOBODY:
            self._blame_node(now, success, reason)
        self._jobs.pop(job.global_id, None)
        self._jobs[job.global_id] = _Failure(job.run_number, count, reason, first)
        if len(self._jobs) > _MAX_JOBS:
            del self._jobs[next(iter(self._jobs))]
        return count

    def _blame_node(self, now: float, success: float, reason: str) -> None:
        if now < self._closed_until:  # these had matched before
            return
        if success > self._last_failure or now - self._last_failure > 2 * _LONGEST_PAUSE_SECONDS:
            self.reopen()
        self._in_a_row, self._last_failure, self._reason = self._in_a_row + 1, now, reason
        if self._in_a_row >= ROUNDS:
            self._closed_until = now + min(_FIRST_PAUSE_SECONDS << self._closings, _LONGEST_PAUSE_SECONDS)
            self._closings += 1

    def reopen(self) -> None:
        self._in_a_row = self._closings = 0
        self._closed_until = 0

    @property
    def problem(self) -> str | None:
        if time.time() >= self._closed_until:
            return None
        pause = round(self._closed_until - self._last_failure)
        return f"{self._in_a_row} starts in a row failed, so no job starts for {pause} s; the last: {self._reason}"
