"""Putting a run's policy into force on its link, and keeping it there."""

import asyncio
import logging
from dataclasses import replace

from ...errors import Error
from ...network import filter_counters, filters, links, shaping
from .. import journal
from ..counting import meter
from ..node import Node
from ..run import Run

log = logging.getLogger(__name__)


async def apply(run: Run) -> None:
    """Safe to repeat. The caller holds the run's lock."""
    link, policy = run.link, run.policy
    if not link or not (run.filtered or filters.is_needed(policy)):
        return
    if not filter_counters.read(link.name, policy):
        run.earlier_tally = dict(run.tally)
    run.filtered = True
    journal.save(run)

    def steps(used: int) -> None:
        if filters.needs_ifb(policy):
            links.ensure_ifb(link)
        if links.exists(link.ifb):
            shaping.shape(link, policy.bandwidth)
        filters.apply(link, policy, used)

    await asyncio.to_thread(steps, policy.quota if run.over_quota else _used(run))


def _used(run: Run) -> int:
    return (run.usage.network_in or 0) + (run.usage.network_out or 0)


async def restore(node: Node) -> None:
    """After a change of the node's rules: put back the tables that were flushed."""
    present = filter_counters.tables()
    for run in [run for run in node.runs.values() if run.filtered and run.link_name not in present]:
        if not run.link_ready or run.lock.locked():  # such as by a slow hook; the housekeeping comes again
            continue
        async with run.lock:
            if (
                run.ended is None
                and links.exists(run.link_name)
                and not filter_counters.read(run.link_name, run.policy)
            ):
                meter.read_traffic(run)
                run.add_gap("the node's firewall was flushed: for a moment the job's policy and classes did not apply")
                try:
                    await apply(run)
                except Error as error:
                    log.error("%s: %s", run, error)


async def throttle(run: Run, megabits: float) -> None:
    async with run.lock:
        if run.ended is not None:
            raise Error(f"{run} has ended")
        if run.mode not in ("nat", "bridge"):
            raise Error(f"{run} is in {run.mode} mode, and has no interface to throttle")
        before, run.policy = run.policy, replace(run.policy, bandwidth=megabits)
        try:
            if run.link_ready:
                await apply(run)
        except Error:
            run.policy = before
            raise
        run.stale = sorted({*run.stale, "NetworkBandwidth"})  # should the limit be lifted
        journal.save(run)
    log.info("%s is throttled to %g Mb/s", run, megabits)
