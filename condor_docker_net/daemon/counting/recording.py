"""Getting runs into the ledger, however long its disk stays full, and from there into the shared folder."""

import asyncio
import contextlib
import time
from collections.abc import Collection
from dataclasses import replace

from ...accounting import exports, series
from ...accounting.ledger import Ledger
from ...condor import places
from ...errors import Error
from ...values import Record
from .. import journal
from ..node import Node
from ..run import Run
from . import metrics, tracing

MAX_WAITING_RECORDS = 1000
_ABANDONED = "the node restarted during the run: totals end at the last sample"
_EXPORT_SECONDS = 60  # without news; to find a folder that has come back, or a file that was deleted
_PRUNE_SECONDS = 600


def start(node: Node) -> None:
    """All that accounting does unasked."""
    for work in (_keep_exported, _keep_pruned, metrics.keep_current, tracing.trace):
        node.spawn(work(node))


def add_point(run: Run) -> None:
    """Call this just after the counters have been read."""
    if run.connected:
        run.series = series.extended(run.series, time.time() - run.started, run.usage, run.memory_now)


def _with_series(run: Run) -> Record:
    points = run.series
    if run.ended is None and not series.has_grown(points, run.series_stored):
        points = []  # the ledger keeps what it has
    elif run.ended is not None and run.connected:
        # Its processes have gone, so the memory that it had last stands for the last interval.
        points = series.extended(points, run.ended - run.started, run.usage, points[-1][series.MEMORY] if points else 0)
    return replace(run.record(), series=points)


async def record(node: Node, runs: Collection[Run]) -> None:
    """A failure is reported and not raised: the runs stay in the journal, and are tried again."""
    async with node.ledger_lock:
        records = {run.id: _with_series(run) for run in runs if not run.recorded}
        if not records or not node.config.site:  # without the configuration we do not know the ledger
            return
        try:
            await asyncio.to_thread(Ledger(node.settings.ledger).write, records.values(), time.time())
        except Error as error:
            _report(node, error)
            return
        for run in (run for run in runs if run.id in records):
            if points := records[run.id].series:
                run.series_stored = points[-1][series.TIME]
            if records[run.id].ended is not None:
                run.recorded = True
                metrics.count_ended(node.ended_totals, run.usage)
                journal.save(run)
        _report(node, None)


async def close_abandoned(node: Node) -> bool:
    """Give a record to each run that a reboot took with it. False if that must be tried again."""
    async with node.ledger_lock:
        known = node.runs.keys() | node.unreadable
        try:
            await asyncio.to_thread(Ledger(node.settings.ledger).close_abandoned, known, _ABANDONED)
        except Error as error:
            _report(node, error)
            return False
        _report(node, None)
        return True


async def _keep_exported(node: Node) -> None:
    done = None
    while True:
        await asyncio.sleep(1)
        ledger, shared = node.settings.ledger, node.settings.export_dir
        state = ledger, shared, node.ended_totals["runs"], time.monotonic() // _EXPORT_SECONDS
        if state == done or not node.config.site:
            continue
        try:
            # The default folder is there only on a host that is also an access point.
            if ledger.exists() and (shared != places.LOCAL_EXPORTS or shared.exists()):
                await asyncio.to_thread(exports.export, Ledger(ledger), shared)
        except (Error, OSError) as error:
            failure = f"{error}; the records are safe in the ledger, and follow when that is mended"
            node.warnings.set("export", None if "ledger" in node.warnings else failure)
            await asyncio.sleep(2)
        else:
            node.warnings.set("export", None)
            done = state


async def _keep_pruned(node: Node) -> None:
    while True:
        pruned = 0
        if retention := node.settings.retention:
            async with node.ledger_lock:
                with contextlib.suppress(Error):  # recording meets the same, and reports it
                    pruned = await asyncio.to_thread(Ledger(node.settings.ledger).prune, time.time() - retention)
        await asyncio.sleep(1 if pruned else _PRUNE_SECONDS)


def _report(node: Node, error: Error | None) -> None:
    """A full disk is only a warning, until so many records wait that they should not depend on memory."""
    node.warnings.set("ledger", f"{error}; records wait in memory until that is mended" if error else None)
    waiting = sum(run.ended is not None and not run.recorded for run in node.runs.values()) if error else 0
    node.problems.set("ledger", f"too many records wait: {error}" if waiting >= MAX_WAITING_RECORDS else None)
