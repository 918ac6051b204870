"""The verbs, and who may use which.

No hook names a run. Its run is that of the starter whose child it is, so it cannot ask for another's.
"""

import asyncio
import json
import logging
import os
import signal
from collections.abc import Awaitable, Callable
from pathlib import PurePosixPath

from .. import __version__
from ..cgroups.layout import cgroups_of
from ..condor import attributes, policy, spelling
from ..errors import BadRequest, CannotServe, Error
from ..hooks import protocol
from . import ending, health, journal, life, processes, trial
from .adopted import guests, tracking
from .connecting import containers, enforcing, vanilla
from .counting import meter, slots
from .node import Node
from .processes import Peer
from .run import Run
from .server import Reply, refusal

log = logging.getLogger(__name__)

_FINISH_SECONDS = 100


async def handle(node: Node, peer: Peer, verb: bytes, arguments: list[bytes]) -> Reply:
    name = verb[:40].decode(errors="replace")
    handler, count = _VERBS.get(name, (None, None))
    if not handler:
        return refusal(f"bad request: there is no verb {name!r}")
    if count is not None and len(arguments) != count:
        return refusal(f"bad request: {name} takes {count} arguments")
    try:
        return await handler(node, peer, arguments)
    except BadRequest as error:
        return Reply(protocol.HOLD, [str(error).encode(errors="replace")])
    except CannotServe as error:
        return Reply(protocol.EVICTED, [str(error).encode(errors="replace")])
    except (Error, OSError) as error:
        return refusal(str(error))
    except Exception as error:
        log.exception("cannot answer %s", name)
        return refusal(f"the daemon failed: {error!r}")


# For everybody


async def _health(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    return Reply(protocol.OK, ["; ".join(health.problems(node)).encode(errors="replace"), __version__.encode()])


async def _machine(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    """For the cron job: the problems, the version, what matchmaking needs, and a word that changes as a job ends."""
    texts = policy.for_machine_ad(node.settings, node.bridge_works), str(node.endings)
    return Reply(protocol.OK, [*(await _health(node, peer, [])).arguments, *(text.encode() for text in texts)])


async def _slots(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    """Likewise: the node's sums, then each slot's name and attributes."""
    texts = [slots.sums(node), *(text for entry in slots.of_jobs(node).items() for text in entry)]
    return Reply(protocol.OK, [text.encode() for text in texts])


async def _site(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    async with node.config_lock:
        if not node.config.site:
            raise Error("the configuration has not been read")
        return Reply(protocol.OK, [os.fsencode(text) for knob in node.config.for_hooks.items() for text in knob])


async def _status(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    jobs = []
    for run in [run for run in node.runs.values() if run.ended is None]:
        if peer.uid == 0 and run.ended is None:  # users get the last sample, and so cannot keep us busy
            meter.read_all(node, run)
            await asyncio.sleep(0)
        job = run.job
        names = {"GlobalJobId": job.global_id, "ClusterId": job.cluster, "ProcId": job.proc, "Owner": job.owner}
        place = {"Slot": job.slot, "Interface": run.link_name if run.link_ready else None}
        jobs.append(names | place | attributes.of_run(run.record()) | attributes.of_sample(run.rates, run.sampled))
    report = {"version": __version__, "problems": health.problems(node), "warnings": node.warnings.texts()}
    return Reply(protocol.OK, [json.dumps(report | {"jobs": jobs}).encode()])


# For root and the startd


async def _reload(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    if peer.uid != 0 and not processes.is_startd(peer.parent):
        raise Error("only root and the startd may have the configuration read again")
    await health.reload(node)
    return Reply(protocol.OK)


async def _restart(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    """Stop; systemd or condor_master then starts whichever version is installed."""
    if peer.uid != 0:
        raise Error("only root may restart the daemon")
    return Reply(protocol.OK, after=lambda: signal.raise_signal(signal.SIGTERM))


async def _throttle(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    if peer.uid != 0:
        raise Error("only root may throttle a job")
    job, rate = (word.decode(errors="replace") for word in arguments)
    try:
        megabits = spelling.rate(rate)
    except ValueError as error:
        raise Error(f"{rate[:50]!r}: {error}") from None
    run = node.find(job)
    await enforcing.throttle(run, megabits)
    return Reply(protocol.OK, [(f"{run} is held to {megabits:g} Mb/s" if megabits else f"{run} has no limit").encode()])


# For the hooks


async def _prepare(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    if not peer.starter or not peer.on_host_network or not processes.is_startd(peer.grandparent):
        return Reply(protocol.PASS)  # a user's own HTCondor, perhaps, that reads the node's configuration
    async with node.config_lock:  # one at a time, so that no two runs take the same address
        if peer.starter not in node.by_starter and (problems := health.problems(node)):
            raise Error("; ".join(problems))
        return Reply(protocol.OK, [(await life.begin(node, peer, *arguments)).encode()])


def _run_of_hook(node: Node, peer: Peer) -> Run:
    if not peer.on_host_network or not (run := node.by_starter.get(peer.starter or 0)):
        raise Error("only the hooks of a running job may ask that")
    return run


def _is_unregistered(node: Node, peer: Peer) -> bool:
    """A job that began before we were installed, or that DOCKER_NET_ON_FAILURE = run let through."""
    return peer.starter not in node.by_starter


async def _connecting(node: Node, run: Run, step: Callable[[], Awaitable[Reply]], *, evict: bool = True) -> Reply:
    async with run.lock:
        if run.ended is not None:
            raise Error(f"{run} has ended")
        try:
            if run.refusal:
                raise CannotServe(run.refusal)
            return await step()
        except Exception as error:
            if not evict:
                raise
            if isinstance(error, BadRequest | CannotServe):
                life.turn_away(node, run, str(error), hold=isinstance(error, BadRequest))
                word = protocol.HOLD if run.is_container and run.hold_reason else protocol.EVICTED
                return Reply(word, [str(error).encode(errors="replace")])
            if not isinstance(error, Error | OSError):
                log.exception("cannot connect %s", run)
            return _give_up(node, run, str(error))


def _give_up(node: Node, run: Run, reason: str) -> Reply:
    node.spawn(health.after_failure(node, run, reason))
    evicted = life.give_up(node, run, reason)
    return Reply(protocol.EVICTED, [reason.encode(errors="replace")]) if evicted else Reply(protocol.PASS)


async def _enter(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    if _is_unregistered(node, peer):
        return Reply(protocol.PASS)
    run = _run_of_hook(node, peer)
    is_session = arguments[0] != b"job"
    if is_session and run.duties and not run.connected and not run.gave_up:
        raise Error(f"{run} has not started yet")
    if run.is_container or (is_session and run.gave_up):
        return Reply(protocol.PASS)  # an sshd that hands over to `docker exec`, or joins an uncounted job
    if arguments[0] == b"container-session" and run.has_namespace:
        run.add_gap("an ssh session into the Apptainer container ran on the node's network and is not counted")
    return await _connecting(node, run, lambda: vanilla.enter(node, run, peer), evict=not is_session)


async def _offer(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    run = node.by_starter.get(peer.grandparent)
    if not run or peer.uid != run.uid or run.privileged or run.is_container or not run.has_namespace:
        raise Error("only the wrapper of a starting job may offer a namespace")
    return await _connecting(node, run, lambda: vanilla.offer(node, run, peer), evict=False)


async def _join(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    if not peer.starter:
        return tracking.join(node, peer)
    run = _run_of_hook(node, peer)
    if not run.privileged or not run.namespace_ready or run.ended is not None:
        raise Error(f"{run} has no namespace for the helper")
    async with run.lock:
        return await vanilla.hand_over(node, run, peer)


async def _failed(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    if _is_unregistered(node, peer):
        return Reply(protocol.PASS)
    return _give_up(node, node.by_starter[peer.parent], arguments[0][:300].decode(errors="replace"))


async def _exec_failed(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    if run := node.by_starter.get(peer.starter or 0):
        program, number = arguments[0][:500].decode(errors="replace"), int(arguments[1][:4])
        run.hold_reason = f"Failed to execute '{program}': (errno={number}: '{os.strerror(number)}')"
        journal.save(run)
    return Reply(protocol.OK)


def _run_of_docker(node: Node, peer: Peer) -> Run:
    run = _run_of_hook(node, peer)
    if peer.uid == run.uid:
        raise Error("only the starter's own docker command may ask that")
    return run


async def _docker_create(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    async def step() -> Reply:
        return Reply(protocol.OK, [os.fsencode(word) for word in await containers.create(node, run, words)])

    if _is_unregistered(node, peer):
        return Reply(protocol.PASS)
    run, words = _run_of_docker(node, peer), [os.fsdecode(word) for word in arguments]
    reply = await _connecting(node, run, step)
    if reply.word == protocol.EVICTED:
        return Reply(protocol.OK, [os.fsencode(word) for word in containers.refuse(words)])
    return reply


async def _docker_start(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    if _is_unregistered(node, peer):
        return Reply(protocol.PASS)
    run = _run_of_docker(node, peer)
    if run.is_container and not run.gave_up and not run.refusal and run.ended is None:  # else it was created without us
        containers.start(node, run)
    return Reply(protocol.OK)


async def _finish(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    run = _run_of_hook(node, peer)
    if any(path.is_relative_to(PurePosixPath(run.cgroup)) for path in cgroups_of(peer.pid).values()):
        raise Error("a job cannot finish its own run")
    finishing = node.spawn(ending.finish(node, run))
    finishing.add_done_callback(lambda _: node.spawn(ending.settle(node, run)))
    await asyncio.wait([finishing], timeout=_FINISH_SECONDS)  # PostCmd has no timeout of its own
    return Reply(protocol.OK)


_VERBS: dict[str, tuple[Callable[[Node, Peer, list[bytes]], Awaitable[Reply]], int | None]] = {
    "health": (_health, 0),
    "machine": (_machine, 0),
    "slots": (_slots, 0),
    "throttle": (_throttle, 2),
    "site": (_site, 0),
    "status": (_status, 0),
    "reload": (_reload, 0),
    "restart": (_restart, 0),
    "track": (tracking.track, 3),
    "orphan": (tracking.orphan, 3),
    "container-create": (guests.create_container, None),
    "container-start": (guests.start_container, 1),
    "network-create": (guests.create_network, 0),
    "docker-work": (guests.note_build, 0),
    "prepare": (_prepare, 3),
    "left-out": (trial.left_out, 1),
    "enter": (_enter, 1),
    "offer": (_offer, 0),
    "join": (_join, 0),
    "failed": (_failed, 1),
    "exec-failed": (_exec_failed, 2),
    "docker-create": (_docker_create, None),
    "docker-start": (_docker_start, 0),
    "finish": (_finish, 0),
}
