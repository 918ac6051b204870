"""Whether this node can count a job. While it cannot, the scheduler is told why, and matches none."""

import asyncio
import os
import sys

from ..errors import Error
from ..kernel.system import run_program
from ..logs import log
from ..settings import knobs
from .lifecycle import Core
from .node_network import NodeNetwork

_REFRESH_SECONDS = 1200


async def problems(core: Core) -> list[str]:
    """Return all that keeps the node from taking a job."""
    node, found = core.node, (text for kind in core.kinds for text in kind.problems(core))
    if not core.check or core.check.done():
        core.check = asyncio.create_task(asyncio.to_thread(list, found))
    try:
        parts = await asyncio.wait_for(asyncio.shield(core.check), timeout=10)
    except OSError as error:
        parts = [f"cannot check the admin's hooks and our own: {error.strerror or 'their file system hangs'}"]
    journal = node.journal.unreadable.values()
    return [*node.problems.values(), *journal, *parts, *filter(None, [node.failed_starts.problem])]


async def reload(core: Core) -> None:
    """Read the configuration. Runs under way keep the policy that they began with."""
    node = core.node
    async with node.config_lock:
        try:
            node.config = await asyncio.to_thread(core.scheduler.configuration)
        except Error as error:
            node.problems.set("configuration", str(error))
            return
        node.settings, errors = knobs.read(node.config.site)
        log.setLevel("DEBUG" if node.settings.debug else "INFO")
        log.info("read the configuration")
        node.problems.set("configuration", "; ".join(errors + core.scheduler.conflicts()))
        node.warnings.set("knobs", "; ".join(knobs.doubts(node.config.site)))
        await node.shared(NodeNetwork).survey()
        await node.shared(NodeNetwork).probe()
        await node.shared(NodeNetwork).look_at_docker()


def refresh_installation() -> None:
    """Have our own program bring what `setup` has made into line with the knobs. Call this in a thread."""
    for line in run_program(os.path.abspath(sys.argv[0]), "setup", "--refresh", timeout=_REFRESH_SECONDS).splitlines():
        log.info("setup: %s", line)
