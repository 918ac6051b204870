"""Getting a run's figures into its job ad."""

import asyncio
import logging
import time

from ..condor import attributes, chirp
from . import journal, meter, recording
from .node import Node
from .run import Run

log = logging.getLogger(__name__)

_FIRST_SAMPLE_SECONDS = 0.02


async def publish(node: Node, run: Run) -> None:
    async with run.chirp_lock:
        if not run.chirp or run.starter_pidfd is None:
            return
        extra: dict[str, attributes.Value] = dict.fromkeys(run.stale) | {attributes.HOLD_REASON: run.hold_reason}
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
    began = due = time.monotonic()
    while run.ended is None:
        now = time.monotonic()
        age, interval = now - began, node.settings.update_interval
        if now >= due:
            due = now + min(max(age, 1), interval)
            meter.read_all(node, run)
            meter.note_rates(run)
            meter.look_for_strays(node, run)
            recording.add_point(node, run)
            journal.save(run)
            if not run.chirp_lock.locked():  # else the starter is busy, and the next sample will do
                node.spawn(publish(node, run))
        elif run.connected:
            meter.read_memory(node, run)
        await asyncio.sleep(min(max(age / 8, _FIRST_SAMPLE_SECONDS), due - now))
