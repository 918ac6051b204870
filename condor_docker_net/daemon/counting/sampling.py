"""When a running job's counters are read, and when the figures are passed on."""

import asyncio
import math
import time

from .. import journal
from ..node import Node
from ..run import Run
from . import meter, publishing, recording

_FIRST_LOOK_SECONDS = 0.02
_REPORTS_AN_UPDATE = 4
_GROUPS = 4


def start(node: Node, run: Run) -> None:
    """Begin again at the quick pace, as for a job that has just started."""
    if run.sampler:
        run.sampler.cancel()
    run.sampler = node.spawn(_Sampler(node, run).keep_on())


class _Sampler:
    """Young jobs are looked at more often: most jobs are short, and the starter's first update comes early."""

    def __init__(self, node: Node, run: Run) -> None:
        self._node, self._run = node, run
        self._began = self._report_due = time.monotonic()
        self._journalled: object = None
        self._reported: object = None

    async def keep_on(self) -> None:
        node, run, due = self._node, self._run, self._began
        while run.ended is None:
            now = time.monotonic()
            age = now - self._began
            if now >= due:
                due = self._next_sample(now)
                self._sample(now)
            elif run.connected:
                meter.read_memory(node, run)
            await asyncio.sleep(min(max(age / 8, _FIRST_LOOK_SECONDS), due - now))

    def _next_sample(self, now: float) -> float:
        """Older jobs are read in a few groups: one after the other costs far less than each in a wake-up of its own."""
        age, interval = now - self._began, self._node.settings.update_interval
        if age < interval:
            return now + min(max(age, 1), interval)
        phase = int(self._run.id, 16) % _GROUPS / _GROUPS
        return (math.floor(now / interval - phase + 0.5) + 1 + phase) * interval

    def _sample(self, now: float) -> None:
        node, run = self._node, self._run
        meter.read_all(node, run)
        meter.note_rates(run)
        recording.add_point(run)
        if now >= self._report_due or self._reported != _news(run):
            self._report(now)
        elif self._journalled != _fragile(run):
            journal.save(run)
        self._journalled = _fragile(run)

    def _report(self, now: float) -> None:
        """What we tell the starter only waits there for its next update, so a few reports for each are enough."""
        node, run = self._node, self._run
        meter.look_for_strays(node, run)
        journal.save(run)
        if run.chirp_lock.locked():  # the starter is busy, and the next sample will do
            return
        pause = min(now - self._began, node.config.starter_interval / _REPORTS_AN_UPDATE)
        self._report_due, self._reported = now + pause - node.settings.update_interval / 2, _news(run)
        node.spawn(publishing.publish(node, run))


def _fragile(run: Run) -> object:
    """What a restarted daemon could not read from the kernel again."""
    others = run.adopted.count or run.grant.interfaces or run.tally or len(run.device_io) > 1
    return run.usage.memory_peak_anon, run.peak_rates, others and run.usage


def _news(run: Run) -> object:
    """What the job ad should have without delay."""
    return len(run.gaps), run.hold_reason, run.over_quota, run.policy.bandwidth
