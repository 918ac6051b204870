"""What the daemon does unasked: recover at its start, and keep the node in order from then on."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import PurePosixPath

from .. import paths
from ..cgroups import gate, naming, slices
from ..cgroups.parent import Parent
from ..errors import Error
from ..network import firewall, links, namespaces, uplink
from . import ending, health, journal, life, processes
from .adopted import adopting
from .connecting import containers, enforcing, wiring
from .counting import recording
from .extensions import allocating, owing
from .node import Node
from .run import Run

log = logging.getLogger(__name__)

_TICK_SECONDS = 2
_SLOW_SECONDS = 30
_SETTLE_SECONDS = 0.5


def recover(node: Node) -> None:
    """Pick up the runs of an earlier daemon. Call this before the firewall is touched: it has their ports."""
    runs, unreadable = journal.load()
    node.unreadable = set(unreadable)
    node.problems.set("journal", "; ".join(unreadable.values()))
    owing.recover(node, runs)
    for run in sorted(runs, key=lambda run: run.started):
        life.track(node, run)
        node.note_namespace(run)
        node.cgroup_bases.add(PurePosixPath(run.cgroup).parent)
        node.last_address = run.link.address if run.link and not run.link.bridge else node.last_address
        if run.ended is None and run.starter_pidfd is not None:
            _resume(node, run)
    log.info("recovered %d runs", len(runs))


def _resume(node: Node, run: Run) -> None:
    gates = [(adopting.cgroup_of(node, adoption), node.adopted(run)) for adoption in run.adopted.current]
    for parent, keeper in [(node.parent(run), node.parent(run)), *gates]:
        if gate.is_closed(parent):
            node.spawn(containers.mind_gate(run, parent, keeper))
    if run.container_namespace:
        node.spawn(containers.adopt_namespace(node, run))
    elif run.namespace_ready:
        wiring.open_loopback(run, run.namespace)
    if run.container_namespace or run.namespace_ready:
        try:
            wiring.open_services(run)
        except OSError as error:
            log.warning("%s: cannot hold its ports again: %s", run, error)
    if run.connected or run.gave_up or run.refusal:
        life.watch(node, run)


async def _mend_rules(node: Node) -> None:
    await wiring.ensure_firewall(node)
    await enforcing.restore(node)


async def _rules_changed(node: Node) -> None:
    node.firewall.doubt()
    await _mend_rules(node)


async def keep_house(node: Node) -> None:
    node.firewall.doubt()  # of what happened before we listened
    node.spawn(_react(firewall.change_notices(), lambda: _rules_changed(node)))
    node.spawn(_react(uplink.change_notices(), lambda: health.check_network(node), uplink.concerns_node))
    node.spawn(allocating.watch_health(node))
    node.spawn(owing.after_reboot(node))
    abandoned_closed = False
    swept = checkpointed = -float("inf")
    while True:
        try:
            now = time.monotonic()
            if node.config.site and (not abandoned_closed or "ledger" in node.warnings):
                abandoned_closed = await recording.close_abandoned(node)
            ended = [run for run in node.runs.values() if run.ended is not None]
            due = now - checkpointed >= node.settings.update_interval
            checkpointed = now if due else checkpointed
            await recording.record(node, list(node.runs.values()) if due else ended)
            for run in ended:
                if not run.lock.locked():
                    node.spawn(ending.settle(node, run))
            if "namespaces" in node.problems:
                await health.check_namespaces(node)
            if now - swept >= _SLOW_SECONDS or "firewall" in node.problems:
                swept = now
                await _mend_rules(node)  # sysctls and legacy iptables send no notices
                await _sweep(node)
        except Exception:
            log.exception("housekeeping failed")
        await asyncio.sleep(_TICK_SECONDS)


async def _react(
    notices: socket.socket, action: Callable[[], Awaitable[None]], matters: Callable[[bytes], bool] = bool
) -> None:
    """Act on the kernel's notices of change, once for each burst."""
    while True:
        with contextlib.suppress(OSError):  # notices were lost, which is notice enough
            if not matters(await asyncio.get_running_loop().sock_recv(notices, 1 << 16)):
                await asyncio.sleep(0)
                continue
        await asyncio.sleep(_SETTLE_SECONDS)
        with contextlib.suppress(OSError):
            while notices.recv(1):
                pass
        try:
            await action()
        except Exception:
            log.exception("cannot follow a change of the node's network")


async def _sweep(node: Node) -> None:
    """Remove what belongs to no run, such as the parents that HTCondor makes for local universe jobs."""
    node.unreadable = {run_id for run_id in node.unreadable if (paths.JOURNAL / f"{run_id}.json").exists()}
    if node.unreadable:
        return
    node.problems.set("journal", None)
    leftovers: list[Callable[[], None]] = []
    for _, name in socket.if_nameindex():
        if (run_id := links.run_id_of(name)) and run_id not in node.runs:
            leftovers.append(partial(links.delete, name))
    for path in (*paths.NAMESPACES.iterdir(), *paths.HOSTS.iterdir()):
        if path.name not in node.runs:
            leftovers.append(partial(namespaces.unpin, path))
    runs = node.runs.values()
    in_use = {str(cgroup.path) for run in runs for cgroup in (node.parent(run), *node.annexes(run))}
    for base in node.cgroup_bases:
        for child in Parent(node.layout, base).children():
            starter = naming.starter_of(child)
            if str(base / child) in in_use:
                continue
            if slices.run_id_of(child):
                leftovers.append(partial(slices.stop, child))
            elif starter and processes.birth(starter) is None:
                leftovers.append(Parent(node.layout, base / child).remove)
    for remove in leftovers:
        try:
            await asyncio.to_thread(remove)
        except (Error, OSError) as error:
            log.warning("%s", error)
