"""The verbs of the shepherd's wrapper. None names a run: its run is the one that the wrapper supervises."""

import asyncio
import math
import pwd
import secrets
import time
from collections.abc import Mapping
from dataclasses import replace

from ...attributes import Value
from ...cgroups.layout import LEAF, OWN_BASE
from ...core import (
    PASS,
    Admission,
    Blame,
    Core,
    Failure,
    Node,
    NodeNetwork,
    Peer,
    Reply,
    Run,
    RunSpec,
    StartFailed,
    Verbs,
    Verdict,
    health,
    reply,
    wait_up_to,
)
from ...core.parts import entry
from ...errors import Error
from ...kernel.processes import Process
from ...network import probe
from ...settings import ads, knobs, policy
from ...values import Job
from ...wire import protocol
from . import job
from .hooks import site, spool
from .job import Request, Task
from .shepherd import Shepherd

_FINISH_SECONDS = 100
_MAX_REMEMBERED = 10_000
_NODE_MODE = knobs.KNOBS["default_mode"].parse("node")
_STATUSES = {Verdict.HOLD: spool.JOB_ERROR, Verdict.REQUEUE: spool.RESCHEDULE}


class _RunNumbers(dict[tuple[int, int, str], int]):
    """Grid Engine says only whether a job has run before, so we count the runs that this daemon sees."""

    def __init__(self, node: Node) -> None:
        pass

    def next(self, task: Task, is_rerun: bool) -> int:
        key = task.number, task.array_task, task.parallel_task
        self[key] = max(self.pop(key, 0), is_rerun) + 1
        if len(self) > _MAX_REMEMBERED:
            del self[next(iter(self))]
        return self[key]


async def start(core: Core, peer: Peer, config: bytes, part: bytes, remote: bytes, restarted: bytes) -> Reply:
    """Admit the run and set it up. The reply has what the wrapper's child needs to enter it."""
    if peer.supervisor != peer.parent:
        raise Error("only the wrapper of a starting job may ask that")
    async with core.node.config_lock:  # a job that starts after a change gets the new settings
        pass
    if not core.node.settings.enable and peer.parent not in core.by_supervisor:
        return PASS
    task = Task(config, part.decode(errors="replace"), is_remote=bool(remote))
    run = core.by_supervisor.get(peer.parent) or await _admit(core, peer, task, restarted)

    async def set_up() -> Reply:
        await run.start(peer.pid)
        descriptors = entry.descriptors(run, peer.uid) if run.spec.has_namespace else []
        run.let_in()
        return Reply(protocol.OK, entry.surroundings(run), descriptors)

    try:
        return await run.attempt(set_up)
    except StartFailed as error:
        return _after(error.failure)


def _after(failure: Failure) -> Reply:
    if failure.verdict is Verdict.UNCOUNTED:
        return PASS
    return reply(failure.reason, word=protocol.HOLD if failure.verdict is Verdict.HOLD else protocol.EVICTED)


async def _admit(core: Core, peer: Peer, task: Task, restarted: bytes) -> Run:
    node, gaps = core.node, []
    await node.shared(NodeNetwork).probe(unless_within=math.inf)
    if problems := await health.problems(core):
        raise Error("; ".join(problems))
    cluster = await asyncio.to_thread(site.load)
    try:
        requests = await asyncio.to_thread(job.ask_for_requests, cluster, task.number)
    except Error as error:
        requests = {}
        gaps.append(f"the policy did not see the job's requests: {error}")
    try:
        uid = (await asyncio.to_thread(pwd.getpwnam, task["job_owner"])).pw_uid
    except KeyError:
        uid = 0  # the shepherd will say so, as it does without us
    run_number = node.shared(_RunNumbers).next(task, restarted not in (b"", b"0"))
    described = task.job(cluster.environment.get("SGE_CELL", "default"), run_number)

    def describe() -> Admission:
        ad = _ad(task, described, requests, gaps)
        record = Shepherd.Record(task.limit("h_cpu"), task.integer("submission_time") or None)
        text = "".join(f"{name} = {ads.expression(value)}\n" for name, value in ad.items() if value is not None)
        return Admission(_spec(node, peer, task, described, uid, ad, gaps), text, gaps, {Shepherd.name: record})

    return await core.admit(described, (0, ""), describe)


def _ad(task: Task, described: Job, requests: Mapping[str, Request], gaps: list[str]) -> dict[str, Value]:
    values = task.attributes(described, requests)
    if asked := requests.get("bandwidth"):
        values["RequestBandwidth"] = (megabits := job.megabits(asked)) * (1 if task.parallel_task else task.slots)
        if megabits and megabits == asked.value:
            gaps.append(f"to Grid Engine bandwidth={asked.text} is bits, so it reserved nothing; write {asked.text}M")
    return values


def _spec(
    node: Node, peer: Peer, task: Task, described: Job, uid: int, ad: Mapping[str, Value], gaps: list[str]
) -> RunSpec:
    settings, run_id = node.settings, secrets.token_hex(5)
    if task.is_interactive or task.name_of("pe"):  # qrsh and its shepherd call each other at the node's address
        settings = replace(settings, default_mode=_NODE_MODE)
    # The wrapper is root, and so needs none of the ways in.
    abilities = replace(node.shared(NodeNetwork).abilities, namespaces=not probe.forbidden() & {"net", "mnt"})
    slot = ads.of({"Name": described.slot, "Cpus": described.cpus})
    mode, limits = policy.decide(settings, slot, ads.of(ad), abilities)
    if mode == policy.FALLBACK:
        mode = "host"
        gaps.append("the job ran on the node's network, and was counted at its sockets: a sysctl forbids namespaces")
    short = [f"{described}/{task.parallel_task}"] if task.parallel_task else [str(described), str(task.number)]
    memory = min(filter(None, map(task.limit, ("h_rss", "h_vmem"))), default=None)
    return RunSpec(
        id=run_id,
        names=(*short, described.global_id),
        job=described,
        uid=uid,
        supervisor=Process.of(peer.parent),
        supervisor_program="shepherd's wrapper",
        started=time.time(),
        cgroup=f"/{OWN_BASE}/{LEAF.format(peer.parent)}-{run_id}",
        mode=mode,
        policy=limits,
        can_be_held=True,
        must_start=bool(task.parallel_task),
        loopback_ports=() if mode == "none" else settings.loopback_ports,
        memory_limit=int(memory) if memory else None,
        marker_group=task.integer("add_grp_id") or None,
    )


def _run_of(core: Core, peer: Peer) -> Run | None:
    if not peer.supervisor:
        raise Error("only the wrapper of a running job may ask that")
    return core.by_supervisor.get(peer.supervisor)


async def failed(core: Core, peer: Peer, reason: bytes) -> Reply:
    text = reason[:300].decode(errors="replace")
    if not (run := _run_of(core, peer)):
        raise Error(text)
    return _after(run.fail(Error(text), Blame.NODE))


async def suspended(core: Core, peer: Peer, state: bytes) -> Reply:
    if (run := _run_of(core, peer)) and not run.is_over:
        run.part(Shepherd).suspend(state == b"1")
    return reply()


async def finish(core: Core, peer: Peer, usage: bytes) -> Reply:
    """End the run. The reply has the amended `usage` file, and a status and a reason if we ended the job."""
    if not (run := _run_of(core, peer)):
        return PASS
    shepherd = run.part(Shepherd)
    shepherd.note_ending(usage)
    run.mailbox.close()
    await wait_up_to(_FINISH_SECONDS, run.reported)
    usage, failure = shepherd.amended(usage), run.state.failure
    if failure and not failure.at_start and shepherd.record.exit_signal and failure.verdict in _STATUSES:
        # execd would take a job that died of a signal for one that has simply failed.
        status = b"%d" % _STATUSES[failure.verdict]
        usage = usage.replace(b"\nsignal=%d\n" % shepherd.record.exit_signal, b"\nsignal=0\n")
        return Reply(protocol.OK, [usage, status, failure.reason.encode()])
    return Reply(protocol.OK, [usage, b"", b""])


VERBS: Verbs = {
    "shepherd-start": (start, 4),
    "shepherd-failed": (failed, 1),
    "shepherd-suspended": (suspended, 1),
    "shepherd-finish": (finish, 1),
}
