"""A run's end: its final totals, then the clean-up. Each step is safe to repeat, as a crash may cut it short."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from ..cgroups import gate, slices
from ..cgroups.parent import Parent
from ..condor import attributes
from ..errors import Error
from ..network import links, namespaces
from . import journal, processes
from .adopted import adopting, guests
from .connecting import bridging, wiring
from .counting import meter, publishing, recording
from .extensions import granting, hook_running, owing
from .node import Node
from .run import Run

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 60
_STALLED_SECONDS = 5


async def finish(node: Node, run: Run) -> None:
    """Make the totals final, in the ledger and then in the job ad."""
    run.ending.set()
    async with run.lock:
        if run.ended is None:
            if run.lease_keeper:
                run.lease_keeper.cancel()
            await _stop(node, run)
            meter.read_all(node, run)
            meter.note_rates(run)
            meter.name_missing(run)
            run.ended = time.time()
            node.endings += 1
            if run.sampler:
                run.sampler.cancel()
            journal.save(run)
            log.info("%s ended: %s", run, run.usage)
    await recording.record(node, [run])
    await publishing.publish(node, run)


def _own_parent(node: Node, run: Run) -> Parent | None:
    """None if the starter's pid, and with it the cgroup's name, has passed to another starter."""
    reused = processes.birth(run.starter) != run.starter_birth and processes.is_starter(run.starter)
    return None if reused and not run.slice else node.parent(run)


async def _stop(node: Node, run: Run) -> None:
    """Nothing of the job outlives its final totals, so having them read early gains nobody anything."""
    try:
        if run.adopted.count:
            await _stop_adopted(node, run)
        if (parent := _own_parent(node, run)) and parent.processes():
            await asyncio.to_thread(parent.kill)
        if run.link_ready:
            meter.read_traffic(run)
            if not run.is_container and not run.over_quota and namespaces.is_pinned(run.namespace):
                await _drain(run)
            await bridging.release(run)
            await asyncio.to_thread(links.cut, run.link_name)
    except (Error, OSError) as error:
        log.error("%s: %s", run, error)
    except Exception:  # the totals must be read whatever happens here
        log.exception("cannot stop %s", run)


async def _stop_adopted(node: Node, run: Run) -> None:
    for adoption in run.adopted.current:
        gate.release(adopting.cgroup_of(node, adoption))
    try:
        await asyncio.to_thread(guests.end_containers, run)
    except Error as error:  # the clean-up tries again
        log.warning("%s: %s", run, error)
    for annex in node.annexes(run):
        await asyncio.to_thread(annex.kill)


async def _drain(run: Run) -> None:
    """A job may exit with data still in its sockets. On the node's own network that would be delivered."""
    began = progressed = time.monotonic()
    least = None
    while unsent := namespaces.unsent_bytes(run.namespace, run.relays.loopback_listeners):
        now = time.monotonic()
        if least is None or unsent < least:
            least, progressed = unsent, now
        if now - progressed > _STALLED_SECONDS or now - began > _DRAIN_SECONDS:
            log.warning("%s: %d bytes that it had sent were not delivered", run, unsent)
            return
        await asyncio.sleep(0.05)


async def settle(node: Node, run: Run) -> None:
    """Do whatever an ended run still lacks. The housekeeping calls this again until nothing is left."""
    if run.ended is None:
        await finish(node, run)
    async with run.lock:
        if run.id not in node.runs:
            return
        # Docker lets go of a volume only when the starter has removed the container.
        if not run.cleaned and not (run.duties and run.starter_pidfd is not None):
            await _clean_up(node, run)
        if run.cleaned and run.recorded and run.starter_pidfd is None:
            async with node.ledger_lock:  # whoever is recording may yet save the journal entry
                journal.forget(run)
                del node.runs[run.id]


async def _clean_up(node: Node, run: Run) -> None:
    await run.relays.close()
    if run.duties:
        await hook_running.finish(run.duties, attributes.of_run(run.record()))
    if run.host_ports:
        await wiring.ensure_firewall(node)
    steps: list[Callable[[], None]] = [
        partial(guests.end_containers, run),
        partial(wiring.delete_link, run),
        partial(_drop_namespace, run),
        partial(run.hosts_file.unlink, missing_ok=True),
    ]
    if parent := _own_parent(node, run):
        steps += [parent.kill, *([partial(slices.stop, run.slice)] if run.slice else []), parent.remove]
    if run.adopted.slice:
        steps.append(partial(slices.stop, run.adopted.slice))
    failures = await asyncio.get_running_loop().run_in_executor(node.cleaners, _try_all, steps)
    if run.duties and not failures:
        try:
            await owing.discharge(node, run.duties)
        except (Error, OSError) as error:
            failures.append(str(error))
    node.warnings.set(run.id, f"cannot clean up after {run} yet: {'; '.join(failures)}" if failures else None)
    if not failures:
        run.cleaned = True
        node.addresses.discard(run.link.address if run.link else "")
        node.holders.retire(run)
        for endpoint in (run.endpoint or "", *run.adopted.guests):
            node.by_endpoint.pop(endpoint, None)
        journal.save(run)


def _try_all(steps: list[Callable[[], None]]) -> list[str]:
    failures = []
    for step in steps:
        try:
            step()
        except (Error, OSError) as error:
            failures.append(str(error))
    return failures


def _drop_namespace(run: Run) -> None:
    granting.take_interfaces_back(run)
    namespaces.unpin(run.namespace)
