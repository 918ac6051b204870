"""A run's beginning and end. Each step is safe to repeat, because a crash may have cut it short."""

import asyncio
import contextlib
import hashlib
import logging
import os
import secrets
import signal
import time
from collections.abc import Callable
from functools import partial

from ..cgroups import gate, naming, slices
from ..cgroups.parent import Parent
from ..condor import ads, attributes, chirp, policy, postcmd
from ..errors import Error
from ..network import links, namespaces
from ..values import Policy, Universe
from . import (
    adopting,
    bridging,
    granting,
    guests,
    hook_running,
    journal,
    meter,
    owing,
    processes,
    publishing,
    recording,
    wiring,
)
from .node import Node
from .processes import Peer
from .run import Run

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 60
_STALLED_SECONDS = 5


async def begin(node: Node, peer: Peer, job_ad: bytes, slot_ad: bytes, chirp_config: bytes) -> str:
    """Register the run. Returns the changes to the starter's job ad."""
    starter = peer.parent
    ad, slot = ads.parse(job_ad), ads.parse(slot_ad)
    changes, gaps = postcmd.changes(ad, postcmd.site_allows(node.config, slot, ad))
    digest = hashlib.sha256(job_ad).hexdigest()
    if known := node.by_starter.get(starter):
        if known.ad_digest != digest:
            raise Error(f"the starter already runs {known}")
        return changes
    request = ads.read_request(slot, ad)
    mode, limits = None, Policy()
    if request.job.universe != Universe.VM:
        mode, limits = policy.decide(node.settings, slot, ad, node.bridge_works)
        policy.refuse_escape(mode, limits, ad)
    base = naming.base(node.layout, node.config.site.get("BASE_CGROUP", ""), starter)
    node.cgroup_bases.add(base)
    run = Run(
        id=secrets.token_hex(5),
        job=request.job,
        uid=peer.uid,
        starter=starter,
        starter_birth=processes.birth(starter) or 0,
        started=time.time(),
        ad_digest=digest,
        mode=mode,
        policy=limits,
        stale=list(request.stale),
        privileged=node.settings.enter == "privileged",
        cgroup=str(base / naming.LEAF.format(starter)),
        earlier=request.earlier,
        fallback=request.fallback,
        services=request.services,
        loopback_ports=[] if mode == "none" else list(node.settings.loopback_ports),
        gaps=[*request.gaps, *gaps],
    )
    try:
        run.chirp = _checked_chirp(starter, chirp_config)
    except Error as error:
        run.add_gap(f"the job ad gets no totals: {error}")
    node.parent(run).remove()  # an earlier starter may have had this pid
    if run.mode in ("nat", "bridge"):
        await wiring.reserve_link(node, run)
    await owing.take_on(node, run, job_ad, slot, ad)
    journal.save(run)
    track(node, run)
    node.spawn(recording.record(node, [run]))
    if run.job.universe == Universe.VM:
        run.add_gap("nothing was counted: VM universe jobs run untouched")
        publishing.start_sampling(node, run)
    log.info("%s of %s is run %s on %s", run, run.job.owner, run.id, run.job.slot)
    return changes


def _checked_chirp(starter: int, config: bytes) -> chirp.Endpoint:
    if not config:
        raise Error("chirp is off for it (WantDelayedUpdates or ENABLE_CHIRP_DELAYED is false)")
    endpoint = chirp.parse_config(config)
    if not processes.listens_on(starter, endpoint.host, endpoint.port):
        raise Error("its chirp configuration does not name its starter")
    return endpoint


def track(node: Node, run: Run) -> None:
    """Take a new or recovered run in. Its starter's death is the backstop for every step that was missed."""
    node.runs[run.id] = run
    node.note_cgroups(run)
    if run.link and not run.cleaned:
        node.addresses.add(run.link.address)
        if run.link.bridge and run.link_ready:
            node.bridges.add(run.link.bridge)
    node.by_endpoint.update(dict.fromkeys(filter(None, (run.endpoint, *run.adopted.guests)), run))
    with contextlib.suppress(ProcessLookupError):
        run.starter_pidfd = os.pidfd_open(run.starter)
    if run.starter_pidfd is None or processes.birth(run.starter) != run.starter_birth:
        _starter_ended(node, run)
    else:
        node.by_starter[run.starter] = run
        asyncio.get_running_loop().add_reader(run.starter_pidfd, _starter_ended, node, run)


def _starter_ended(node: Node, run: Run) -> None:
    if run.starter_pidfd is not None:
        asyncio.get_running_loop().remove_reader(run.starter_pidfd)
        os.close(run.starter_pidfd)
        run.starter_pidfd = None
    if node.by_starter.get(run.starter) is run:
        del node.by_starter[run.starter]
    node.spawn(settle(node, run))


def give_up(node: Node, run: Run, reason: str) -> bool:
    """The job cannot be counted. Send it back to idle, or return False if the admin would rather run it."""
    log.error("cannot connect %s: %s", run, reason)
    run.gave_up = True
    run.add_gap(f"{'not all was' if run.connected else 'nothing was'} counted: {reason}")
    journal.save(run)
    if node.settings.on_failure == "run":
        publishing.start_sampling(node, run)
        return False
    if not run.is_container:  # for those, see containers.refuse
        _evict(run)
    return True


def turn_away(node: Node, run: Run, reason: str, *, hold: bool) -> None:
    """A hook or a plugin refuses the job. For a Docker job the caller goes on to make Docker fail."""
    log.info("%s is refused: %s", run, reason)
    if not run.refusal:
        run.refusal = reason
        run.add_gap(f"the job was not started: {reason}")
        if hold and (run.is_container or run.can_be_held):
            run.hold_reason = reason
        journal.save(run)
    publishing.start_sampling(node, run)
    if not run.is_container and not run.hold_reason:
        _evict(run)


def _evict(run: Run) -> None:
    if run.starter_pidfd is not None:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(run.starter_pidfd, signal.SIGQUIT)  # a fast shutdown


def watch(node: Node, run: Run) -> None:
    """Start what goes on for as long as a job runs. Safe to repeat."""
    publishing.start_sampling(node, run)
    if run.lease and not run.lease_keeper:
        run.lease_keeper = node.spawn(_keep_lease(run))


async def _keep_lease(run: Run) -> None:
    """Without its lease a job would be using another host's address."""
    run.add_gap(f"the job was evicted: {await bridging.keep_lease(run)}")
    journal.save(run)
    await asyncio.to_thread(links.cut, run.link_name)
    _evict(run)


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
    while unsent := namespaces.unsent_bytes(run.namespace):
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
