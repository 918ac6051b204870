"""The prepare hooks' verbs: they turn a job's ads into a run, or leave the job alone."""

import asyncio
import contextlib
import hashlib
import math
import secrets
import time
from dataclasses import replace
from functools import partial
from ipaddress import ip_address
from typing import Any

from ...cgroups.layout import LEAF, base_of
from ...cgroups.parent import Parent, weight_of
from ...core import (
    NOT_COUNTED,
    NOT_STARTED,
    PASS,
    Admission,
    Core,
    Node,
    NodeNetwork,
    Peer,
    Reply,
    RunSpec,
    Verbs,
    Verdict,
    health,
    reply,
)
from ...errors import CannotServe, Error
from ...kernel import processes
from ...network import listeners, probe
from ...settings import ads, policy
from ...values import DENY_ALL, VM_UNIVERSE, Policy
from ...wire import protocol
from . import chirp, postcmd, request, staging
from .hooks.ad import has_sandbox
from .orders import Orders
from .staging import Staging
from .starter import STARTD, STARTER, Starter


def _is_hook(peer: Peer) -> bool:
    return bool(peer.supervisor) and peer.on_host_network and processes.is_daemon(peer.grandparent, STARTD)


async def stage(core: Core, peer: Peer, job_ad: bytes, slot_ad: bytes, chirp_config: bytes) -> Reply:
    """Announce the run before its input is transferred. Only under `police` does a failure keep the job away."""
    node, ad, slot = core.node, ads.parse(job_ad), ads.parse(slot_ad)
    if not _is_hook(peer) or node.settings.staging == "off" or peer.parent in core.by_supervisor:
        return PASS
    polices, asked = node.settings.staging == "police", request.read(slot, ad)
    if polices and (problems := await health.problems(core)):
        node.failed_starts.refused[Verdict.REQUEUE] += 1
        raise Error("; ".join(problems))
    try:
        if not (run := core.announced_by(peer.parent)):
            record, limits = _starter(node, peer, asked, ad, chirp_config, []), Policy()
            with contextlib.nullcontext() if polices else contextlib.suppress(Error):  # the prepare hook will say it
                mode, limits = policy.decide(node.settings, slot, ad, node.shared(NodeNetwork).abilities)
                limits = replace(limits, egress=(DENY_ALL,)) if mode == "none" else limits
            limits = node.shared(Orders).applied(limits, asked.job, record.throttles)
            run = core.announce(replace(_bare_spec(node, peer, asked), policy=limits), {Starter.name: record})
        attempt = f"{asked.job.global_id} {ads.literal(ad, 'NumHolds', int) or 0}"
        await run.mailbox.call(partial(run.part(Staging).begin, attempt))
    except Error as error:
        if polices:
            core.note_refusal(asked.job, 0, error)
            raise
        if run := core.announced_by(peer.parent):
            run.add_gap(f"{staging.NOT_COUNTED}: {error}")
    return reply()


async def prepare(core: Core, peer: Peer, job_ad: bytes, slot_ad: bytes, chirp_config: bytes) -> Reply:
    """Admit the run. The reply has the changes to the starter's job ad."""
    if not _is_hook(peer):
        return PASS  # a user's own HTCondor, perhaps, that reads the node's configuration
    node, ad, slot = core.node, ads.parse(job_ad), ads.parse(slot_ad)
    changes, gaps = postcmd.changes(ad, postcmd.site_allows(node.config, slot, ad))
    digest = hashlib.sha256(job_ad).hexdigest()
    await node.shared(NodeNetwork).probe(unless_within=math.inf)
    problems = await health.problems(core)
    if known := core.by_supervisor.get(peer.parent):
        if known.part(Starter).record.ad_digest != digest:
            raise Error(f"the starter already runs {known}")
        return reply(changes)
    if problems:
        node.failed_starts.refused[Verdict.REQUEUE] += 1
        raise Error("; ".join(problems))
    asked = request.read(slot, ad)
    gaps = [*asked.gaps, *gaps, *policy.misspelt_requests(ad)]
    record = _starter(node, peer, asked, ad, chirp_config, gaps)
    record.ad_digest, record.directory = digest, None if has_sandbox(job_ad) else ads.literal(ad, "Iwd", str)
    if announced := core.announced_by(peer.parent):
        record.told = announced.part(Starter).record.told
    elif node.settings.staging != "off" and has_sandbox(job_ad):
        gaps.append(f"{staging.NOT_COUNTED}: the daemon did not hear of the job before its input was transferred")

    def describe() -> Admission:
        spec = _spec(node, peer, asked, slot, ad, record.endpoint, gaps)
        spec = replace(spec, policy=node.shared(Orders).applied(spec.policy, asked.job, record.throttles))
        return Admission(spec, job_ad.decode(errors="replace"), gaps, {Starter.name: record})

    await core.admit(asked.job, asked.failed_starts, describe)
    return reply(changes)


def _starter(
    node: Node, peer: Peer, asked: request.Request, ad: Any, chirp_config: bytes, gaps: list[str]
) -> Starter.Record:
    record = Starter.Record(earlier=asked.earlier, fallback=asked.fallback, stale=list(asked.stale), chirped=0)
    record.start_date = ads.literal(ad, "JobCurrentStartDate", int)
    record.throttles = node.shared(Orders).met_by(asked.job, ad)
    try:
        record.endpoint = _checked_chirp(peer.parent, chirp_config)
    except Error as error:
        gaps.append(f"the job ad gets no totals: {error}")
    return record


def _bare_spec(node: Node, peer: Peer, asked: request.Request) -> RunSpec:
    job = asked.job
    return RunSpec(
        id=secrets.token_hex(5),
        names=(str(job), str(job.cluster), job.global_id, job.slot),
        job=job,
        uid=peer.uid,
        supervisor=processes.Process.of(peer.parent),
        supervisor_program=STARTER,
        started=time.time(),
        cgroup=str(_parent_cgroup(node, peer.parent).path),
        mode=None,
    )


def _spec(
    node: Node, peer: Peer, asked: request.Request, slot: Any, ad: Any, endpoint: chirp.Endpoint | None, gaps: list[str]
) -> RunSpec:
    """Decide the run's network and devices, and add to `gaps` what that leaves uncounted."""
    job, network, mode, limits = asked.job, node.shared(NodeNetwork), None, Policy()
    if job.universe == VM_UNIVERSE:
        gaps.append(f"{NOT_COUNTED}: VM universe jobs run untouched")
    else:
        mode, limits = policy.decide(node.settings, slot, ad, network.abilities)
        if mode == policy.FALLBACK:
            mode = "host"
            gaps.append(f"the job ran on the node's network, and was counted at its sockets: {network.way_in.reason}")
        policy.refuse_escape(mode, limits, ad)
    devices = {name: ids for name in node.settings.devices if (ids := request.assigned(name, slot, ad))}
    for name in (name for name in devices if not set(devices[name]) <= set(node.config.offered(name))):
        raise CannotServe(f"the slot has a {name} that is no longer offered; restart the startd")
    if devices and "ContainerImage" in ad:
        gaps.append("in an Apptainer container, devices and mounts show only where the site binds them")
    return replace(
        _bare_spec(node, peer, asked),
        mode=mode,
        policy=limits,
        privileged=network.way_in.name == probe.PRIVILEGED,
        can_be_held=bool(endpoint) and not asked.fallback,  # by its access point, which needs our drop-in and updates
        services=asked.services,
        loopback_ports=() if mode == "none" else node.settings.loopback_ports,
        scheduler_ports=((endpoint.host, endpoint.port),) if endpoint and ip_address(endpoint.host).is_loopback else (),
        devices=devices,
    )


def _parent_cgroup(node: Node, starter: int) -> Parent:
    base = base_of(node.layout, node.config.site.get("BASE_CGROUP", ""), starter)
    node.cgroup_bases.add(base)
    return Parent(node.layout, base / LEAF.format(starter))


def _checked_chirp(starter: int, config: bytes) -> chirp.Endpoint:
    """Return the address in the job's chirp configuration, if it is the starter that listens there."""
    if not config:
        raise Error("chirp is off for it (WantDelayedUpdates or ENABLE_CHIRP_DELAYED is false)")
    endpoint = chirp.parse_config(config)
    if endpoint.port >= 1 << 16 or not processes.holds_socket(starter, listeners.inodes(endpoint.host, endpoint.port)):
        raise Error("its chirp configuration does not name its starter")
    return endpoint


async def left_out(core: Core, peer: Peer, slot_ad: bytes) -> Reply:
    """For a job that runs without us, give the parent cgroup that BASE_CGROUP still makes the job's share of CPU."""
    if not _is_hook(peer) or peer.parent in core.by_supervisor:
        raise Error("only the prepare hook may say that")
    if core.node.config.site.get("BASE_CGROUP") and (parent := _parent_cgroup(core.node, peer.parent)).layout.is_v2:
        await asyncio.to_thread(parent.make)
        parent.set_cpu_weight(weight_of(ads.literal(ads.parse(slot_ad), "Cpus", int) or 1))
    return PASS


async def unexecutable(core: Core, peer: Peer, reason: bytes) -> Reply:
    """Say whether the starter may try the program itself. Should that work after all, it would run outside the run."""
    if not (run := core.by_supervisor.get(peer.supervisor or 0)):
        return reply()
    if run.state.was_let_in:
        raise Error("only the prepare hook may say that")
    run.add_gap(f"{NOT_STARTED}: {(text := reason[:700].decode(errors='replace'))}")
    run.part(Starter).note_unexecutable(text)
    return Reply(protocol.HOLD if run.spec.restrictions else protocol.OK)


VERBS: Verbs = {
    "stage": (stage, 3),
    "prepare": (prepare, 3),
    "left-out": (left_out, 1),
    "unexecutable": (unexecutable, 1),
}
