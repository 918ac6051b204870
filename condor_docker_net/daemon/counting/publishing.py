"""Getting a run's figures into its job ad."""

import asyncio
import logging
import math
import time

from ...condor import attributes, chirp
from .. import journal
from ..node import Node
from ..run import Run
from . import meter, recording

log = logging.getLogger(__name__)

_FIRST_SAMPLE_SECONDS = 0.02
_REPORTS_AN_UPDATE = 4
_GROUPS = 4


async def publish(node: Node, run: Run) -> None:
    async with run.chirp_lock:
        if not run.chirp or run.starter_pidfd is None:
            return
        extra: dict[str, attributes.Value] = dict.fromkeys(run.stale) | {attributes.HOLD_REASON: run.hold_reason}
        extra[attributes.RUN_START] = run.start_date
        for service, port in run.published.items():
            extra[service + attributes.HOST_PORT_SUFFIX] = port if run.ended is None else None
        printed = {node.config.chirp_name(name): value for name, value in run.printed.items()}
        values = printed | attributes.for_job_ad(run.record(printed=False), run.earlier, extra, run.fallback)
        try:
            if refused := await chirp.send(run.chirp, values):
                run.add_gap(f"the starter refused {refused[0]}; run condor_docker_net doctor on the node")
        except OSError as error:
            log.debug("%s: cannot reach its starter: %s", run, error)


def start_sampling(node: Node, run: Run) -> None:
    """Begin again at the quick pace, as for a job that has just started."""
    if run.sampler:
        run.sampler.cancel()
    run.sampler = node.spawn(_sample(node, run))


async def _sample(node: Node, run: Run) -> None:
    """Young jobs are looked at more often: most jobs are short, and the starter's first update comes early."""
    began = due = report_due = time.monotonic()
    fragile: object = None
    news: object = None
    while run.ended is None:
        now = time.monotonic()
        age, interval = now - began, node.settings.update_interval
        if now >= due:
            due = now + min(max(age, 1), interval) if age < interval else _next_turn(run, now, interval)
            meter.read_all(node, run)
            meter.note_rates(run)
            recording.add_point(run)
            if report := now >= report_due or news != _news(run):
                # What we tell the starter only waits there for its next update, so a few for each are enough.
                report_due = now + min(age, node.config.starter_interval / _REPORTS_AN_UPDATE) - interval / 2
                meter.look_for_strays(node, run)
            if report or fragile != _fragile(run):
                journal.save(run)
            fragile, news = _fragile(run), _news(run)
            if report and run.chirp_lock.locked():  # the starter is busy, and the next sample will do
                report_due = now
            elif report:
                node.spawn(publish(node, run))
        elif run.connected:
            meter.read_memory(node, run)
        await asyncio.sleep(min(max(age / 8, _FIRST_SAMPLE_SECONDS), due - now))


def _next_turn(run: Run, now: float, interval: float) -> float:
    """Jobs are read in a few groups: one after the other costs far less than each in a wake-up of its own."""
    phase = int(run.id, 16) % _GROUPS / _GROUPS
    return (math.floor(now / interval - phase + 0.5) + 1 + phase) * interval


def _fragile(run: Run) -> object:
    """What a restarted daemon could not read from the kernel again."""
    others = run.adopted.count or run.grant.interfaces or run.tally or len(run.device_io) > 1
    return run.usage.memory_peak_anon, run.peak_rates, others and run.usage


def _news(run: Run) -> object:
    return len(run.gaps), run.hold_reason, run.over_quota, run.policy.bandwidth
