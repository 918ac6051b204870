"""The only writer of the node's ledger. Runs queue here, so a slow, locked or full ledger delays nothing else."""

import asyncio
import time
from dataclasses import replace

from ..accounting import series
from ..accounting.ledger import Ledger
from ..errors import Error
from ..values import Record
from .node import Node
from .run import Run
from .tasks import wait_up_to

MAX_WAITING_RECORDS = 1000
RETRY_SECONDS = 2
_PRUNE_SECONDS = 600
_ABANDONED = "the node restarted during the run: totals end at the last sample"


class Recorder:
    def __init__(self, node: Node) -> None:
        self.written = 0  # final records, since the daemon started
        self._node = node
        self._runs: dict[Run, asyncio.Event] = {}  # all that lack their final record
        self._last_points: dict[Run, int] = {}  # for those in the ledger, the time of their series' last point there
        self._woken = asyncio.Event()

    @property
    def waiting(self) -> int:
        return sum(run.is_complete for run in self._runs)

    def wake(self) -> None:
        self._woken.set()

    def add(self, run: Run) -> asyncio.Event:
        """Have a run written soon. Returns an event that is set once the ledger has its final record."""
        self._woken.set()
        return self._runs.setdefault(run, asyncio.Event())

    async def keep_writing(self) -> None:
        """Write new and ended runs at once, and where the others stand at each interval, in case of a power cut."""
        node, has_failed = self._node, True
        checkpoint_due = prune_due = 0.0
        while True:
            self._woken.clear()
            now, ledger, retention = time.monotonic(), Ledger(node.settings.ledger), node.settings.retention
            try:
                if node.config.site:  # until then we do not know where the ledger is
                    if has_failed:  # or has never been written by this daemon
                        known = {run.id for run in self._runs} | node.journal.unreadable.keys()
                        await asyncio.to_thread(ledger.close_abandoned, known, _ABANDONED)
                    await self._write(ledger, everything=now >= checkpoint_due)
                    checkpoint_due = now + node.settings.update_interval if now >= checkpoint_due else checkpoint_due
                    if retention and now >= prune_due:
                        has_more = await asyncio.to_thread(ledger.prune, time.time() - retention)
                        prune_due = now if has_more else now + _PRUNE_SECONDS
                    has_failed = self._report(None)
            except Error as error:
                has_failed = self._report(error)
            await wait_up_to(RETRY_SECONDS, self._woken)

    async def _write(self, ledger: Ledger, *, everything: bool) -> None:
        for run in [run for run in self._runs if run.is_complete and run.is_blank]:
            self._runs.pop(run).set()
        due = (run for run in self._runs if everything or run.is_complete or self._is_new(run))
        if not (records := {run: self._record(run) for run in due if not run.is_blank}):
            return
        await asyncio.to_thread(ledger.write, records.values(), time.time())
        for run, record in records.items():
            self._last_points[run] = record.series[-1][series.TIME] if record.series else self._last_points.get(run, 0)
            if record.ended is not None:
                del self._last_points[run]
                self._runs.pop(run).set()
                self.written += 1

    def _is_new(self, run: Run) -> bool:
        return run.state.is_admitted and run not in self._last_points

    def _record(self, run: Run) -> Record:
        """Return the run's record, with its series only if that is final or has grown enough to be stored again."""
        is_new = run.state.ended is not None or series.has_grown(run.state.series, self._last_points.get(run, 0))
        return replace(
            run.record(), ended=run.state.ended if run.is_complete else None, series=run.state.series if is_new else []
        )

    def _report(self, error: Error | None) -> bool:
        """Show a failing ledger as a warning, and as a problem once too many records depend on memory."""
        self._node.warnings.set("ledger", f"{error}; records wait in memory until that is mended" if error else None)
        is_full = error and self.waiting >= MAX_WAITING_RECORDS
        self._node.problems.set("ledger", f"too many records wait: {error}" if is_full else None)
        return bool(error)
