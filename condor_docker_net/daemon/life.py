"""A run's beginning, and what becomes of one that cannot go on. Each step is safe to repeat."""

import asyncio
import contextlib
import hashlib
import logging
import os
import secrets
import signal
import time

from ..cgroups import naming
from ..condor import ads, chirp, policy, postcmd
from ..errors import Error
from ..network import links
from ..values import Policy, Universe
from . import ending, journal, processes
from .connecting import bridging, wiring
from .counting import recording, sampling
from .extensions import owing
from .node import Node
from .processes import Peer
from .run import Run

log = logging.getLogger(__name__)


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
        start_date=ads.literal(ad, "JobCurrentStartDate", int),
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
        sampling.start(node, run)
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
        node.holders.add(run)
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
    node.spawn(ending.settle(node, run))


def give_up(node: Node, run: Run, reason: str) -> bool:
    """The job cannot be counted. Send it back to idle, or return False if the admin would rather run it."""
    log.error("cannot connect %s: %s", run, reason)
    run.gave_up = True
    run.add_gap(f"{'not all was' if run.connected else 'nothing was'} counted: {reason}")
    journal.save(run)
    if node.settings.on_failure == "run":
        sampling.start(node, run)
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
    sampling.start(node, run)
    if not run.is_container and not run.hold_reason:
        _evict(run)


def _evict(run: Run) -> None:
    if run.starter_pidfd is not None:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(run.starter_pidfd, signal.SIGQUIT)  # a fast shutdown


def watch(node: Node, run: Run) -> None:
    """Start what goes on for as long as a job runs. Safe to repeat."""
    sampling.start(node, run)
    if run.lease and not run.lease_keeper:
        run.lease_keeper = node.spawn(_keep_lease(run))


async def _keep_lease(run: Run) -> None:
    """Without its lease a job would be using another host's address."""
    run.add_gap(f"the job was evicted: {await bridging.keep_lease(run)}")
    journal.save(run)
    await asyncio.to_thread(links.cut, run.link_name)
    _evict(run)
