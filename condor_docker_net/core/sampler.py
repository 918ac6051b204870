"""Reads a run's counters: when, how the parts' figures become totals, and what is said of a missing one."""

import math
import time
from collections.abc import Callable

from .. import attributes
from ..accounting import series
from ..values import Usage
from .failures import NOT_COUNTED, NOT_STARTED
from .run import Run

_FIRST_GLANCE_SECONDS = 0.02
_WHY_MISSING = {
    "network_in": "the network totals could not be read",
    "write_bytes": "block I/O is not counted: the job's cgroup has no I/O controller",
    "memory_peak": "MemoryPeakBytes is unknown: the job's cgroup has no high-water mark (v2: Linux 5.19)",
    "memory_peak_anon": "MemoryPeakAnonBytes is unknown: the job ended before the first sample",
}


def _each_part(run: Run, method: str) -> None:
    """Call a method of each part. One that fails costs only its own figures, and the gap says so."""
    for part in (part for part in run.parts if run.state.was_let_in or part.is_lifelong):
        try:
            getattr(part, method)()
        except Exception as error:
            run.add_gap(f"the counters of the job's {part.name} could not always be read: {error}")
            run.node.tasks.report("sampling", error)


def read(run: Run) -> None:
    """Bring the run's totals up to date. They never fall, even if the kernel has lost a counter."""
    if run.state.ended is None:
        _each_part(run, "read")
        if run.state.was_let_in:
            run.state.usage |= sum((part.usage() for part in run.parts if part.does("usage")), Usage())


def _sample(run: Run, *, is_last: bool = False) -> None:
    """Read the totals, and work out the rates since the last sample."""
    read(run)
    state, now = run.state, time.time()
    new, old = state.usage, state.sampled_usage
    seconds = _seconds(run, now)
    if new.network_in is not None and new.network_out is not None:
        moved = (new.network_in - (old.network_in or 0), new.network_out - (old.network_out or 0))
        state.rates = tuple(round(count / seconds) for count in moved)
        state.peak_rates = tuple(map(max, state.rates, state.peak_rates or state.rates))
    _sample_details(run, seconds)
    state.sampled, state.sampled_usage = now, new
    if state.was_let_in:
        # At the end its processes have gone, so the memory that it had before stands for the last interval.
        memory = state.series[-1][series.MEMORY] if is_last and state.series else run.memory_now
        state.series = series.extended(state.series, now - run.spec.started, new, memory)


def _seconds(run: Run, now: float) -> float:
    return max(now - (run.state.sampled or now), 1)  # or a single packet could count as a peak rate


def after_end(run: Run) -> None:
    """Work out the rates of what a lingering part has counted."""
    now, run.state.rates = time.time(), (0, 0)
    _sample_details(run, _seconds(run, now))
    run.state.sampled = now


def _sample_details(run: Run, seconds: float) -> None:
    state, details = run.state, run.record().details
    totals = {
        name: int(count)
        for name, count in details.items()
        if name.startswith(attributes.RATED) and not isinstance(count, str)
    }
    moved = {name: max(count - state.sampled_classes.get(name, 0), 0) for name, count in totals.items()}
    state.class_rates = {attributes.rate_name(name): round(count / seconds) for name, count in moved.items()}
    state.sampled_classes = totals


def finish(run: Run) -> None:
    """Take the last sample, and give each total that is still undefined a gap."""
    _sample(run, is_last=True)
    state = run.state
    state.ended = state.sampled
    if state.was_let_in:
        for field, reason in _WHY_MISSING.items():
            if getattr(state.usage, field) is None:
                run.add_gap(reason)
    elif not run.is_blank and not any(gap.startswith((NOT_COUNTED, NOT_STARTED)) for gap in state.gaps):
        run.add_gap(f"{NOT_COUNTED}: the job did not start, or did not go through the job wrapper")


class Sampler:
    """Samples a young job more often than an old one: most jobs are short, and the first update comes early."""

    def __init__(self, run: Run, report_seconds: Callable[[], float]) -> None:
        self._run, self._report_seconds = run, report_seconds
        self._began = self._due = self._report_due = 0.0

    def look(self) -> float | None:
        """Take a sample if one is due, or else a glance. Returns the seconds until the next look, if there is one."""
        run, now = self._run, time.monotonic()
        if run.sampled_since is None:
            return None
        if run.sampled_since != self._began:
            self._began = self._due = self._report_due = run.sampled_since
        age, interval = now - self._began, run.node.settings.update_interval
        if now < self._due:
            _each_part(run, "glance")
        else:
            # Older jobs are read in one round, which costs far less than a wake-up for each. The node's ad follows it.
            next_round = (math.floor(now / interval + 0.1) + 1) * interval
            self._due = min(now + max(age, 1), next_round) if age < interval else next_round
            _sample(run)
            if now >= self._report_due or run.has_news:
                _each_part(run, "inspect")
                self._report_due, run.has_news = now + min(age, self._report_seconds()) - interval / 2, False
                run.report_due.set()
            run.save()
        return min(max(age / 8, _FIRST_GLANCE_SECONDS), self._due - now)
