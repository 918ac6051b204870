"""Getting a run's figures into its job ad."""

import logging

from ...condor import attributes, chirp
from ..node import Node
from ..run import Run

log = logging.getLogger(__name__)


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
