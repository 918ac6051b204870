"""Whether this node can count a job. While it cannot, the machine ad says why and no job matches."""

import asyncio
import logging
import os
import time

from .. import admin_hooks, paths
from ..condor import config, conflicts, knobs
from ..errors import Error
from ..network import addresses, probe, uplink
from ..system import replace_file
from .connecting import wiring
from .node import Node
from .run import Run

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 10


def problems(node: Node) -> list[str]:
    found = node.problems.texts() + admin_hooks.problems(node.settings.hook_dir)
    subnet = node.settings.subnet
    if len(node.addresses) >= addresses.capacity(subnet):
        try:
            addresses.next_free(subnet, node.addresses, None)  # some may be from an earlier subnet
        except Error as error:
            found.append(str(error))
    if limit := probe.exhausted_limit(node.settings.enter):
        found.append(limit)
    return found


async def reload(node: Node) -> None:
    """Read the configuration. Runs under way keep what they began with."""
    async with node.config_lock:
        try:
            node.config = await asyncio.to_thread(config.load)
        except Error as error:
            node.problems.set("configuration", str(error))
            return
        log.info("read the configuration")
        _tell_docker_hook(node.config.site.get("DOCKER", ""))
        node.settings, errors = knobs.read(node.config.site)
        errors += conflicts.find(node.config, node.settings)
        node.problems.set("configuration", "; ".join(errors))
        node.warnings.set("knobs", "; ".join(knobs.unknown(node.config.site)))
        await check_network(node)
        await check_namespaces(node)


def _tell_docker_hook(program: str) -> None:
    try:
        replace_file(paths.SITE_DOCKER, os.fsencode(program + "\n"), 0o644)
    except OSError:  # without the file the hook asks
        paths.SITE_DOCKER.unlink(missing_ok=True)


async def check_network(node: Node) -> None:
    node.uplink = await asyncio.to_thread(uplink.survey)
    clashes = node.uplink.clashes(node.settings.subnet, node.settings.subnet6)
    node.problems.set("subnet", "; ".join(clashes))
    await wiring.ensure_firewall(node)


async def check_namespaces(node: Node) -> None:
    node.problems.set("namespaces", await asyncio.to_thread(probe.try_entering, node.settings.enter))


async def after_failure(node: Node, run: Run, reason: str) -> None:
    """An evicted job would match here again at once. Only our own test decides, as a job can fake a failure."""
    if run.is_container:
        node.problems.set_for(_PAUSE_SECONDS, "docker", f"cannot connect Docker jobs: {reason}")
    elif time.monotonic() - node.probed > 1:
        node.probed = time.monotonic()
        await check_namespaces(node)
