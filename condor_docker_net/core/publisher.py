"""Passes a run's figures on to the scheduler, one report at a time, so that no sample can overtake the final totals."""

import asyncio

from ..logs import log
from .failures import Verdict
from .run import Run
from .scheduler import Scheduler

RETRY_SECONDS = (0.2, 0.5, 1, 2, 4)  # for a report that no later one would replace; the slot waits meanwhile


async def keep_current(run: Run, scheduler: Scheduler) -> None:
    """Send each report that is due, until the final one. Raises the last error if that one could not be sent.

    A job that has failed is requeued only after its report, which tells its next node how often it has failed.
    """
    is_requeued = False
    while True:
        await run.report_due.wait()
        run.report_due.clear()
        is_final, failure = run.state.ended is not None, run.state.failure
        must_requeue = failure and failure.verdict is Verdict.REQUEUE and not is_requeued and not is_final
        try:
            await _send(run, scheduler, RETRY_SECONDS if is_final or must_requeue else ())
        except Exception as error:
            log.debug("%s: cannot report: %s", run, error)
            if not isinstance(error, OSError):
                run.node.tasks.report("reporting a job", error)
            if is_final:
                raise
        if is_final:
            return
        if must_requeue:
            scheduler.requeue(run)
            is_requeued = True


async def _send(run: Run, scheduler: Scheduler, pauses: tuple[float, ...]) -> None:
    for pause in pauses:
        try:
            return await scheduler.publish(run)
        except OSError as error:
            log.info("%s: cannot report to the scheduler yet: %s", run, error)
            await asyncio.sleep(pause)
    return await scheduler.publish(run)
