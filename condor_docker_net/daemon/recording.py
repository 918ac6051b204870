"""Getting runs into the ledger, however long its disk stays full."""

import asyncio
import time
from collections.abc import Collection

from ..accounting.ledger import Ledger
from ..errors import Error
from . import journal
from .node import Node
from .run import Run

MAX_WAITING_RECORDS = 1000
_ABANDONED = "the node restarted during the run: totals end at the last sample"


async def record(node: Node, runs: Collection[Run]) -> None:
    """A failure is reported and not raised: the runs stay in the journal, and are tried again."""
    async with node.ledger_lock:
        records = {run.id: run.record() for run in runs if not run.recorded}
        if not records or not node.config.site:  # without the configuration we do not know the ledger
            return
        try:
            await asyncio.to_thread(Ledger(node.settings.ledger).write, records.values(), time.time())
        except Error as error:
            _report(node, error)
            return
        for run in runs:
            if run.id in records and records[run.id].ended is not None:
                run.recorded = True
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


def _report(node: Node, error: Error | None) -> None:
    """A full disk is only a warning, until so many records wait that they should not depend on memory."""
    node.warnings.set("ledger", f"{error}; records wait in memory until that is mended" if error else None)
    waiting = sum(run.ended is not None and not run.recorded for run in node.runs.values()) if error else 0
    node.problems.set("ledger", f"too many records wait: {error}" if waiting >= MAX_WAITING_RECORDS else None)
