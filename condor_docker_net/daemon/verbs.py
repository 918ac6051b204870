"""The table of the daemon's verbs, and those that the commands use."""

import asyncio
import json
import signal
from collections.abc import Callable

from .. import __version__, attributes
from ..core import Core, Handle, Peer, Reply, Verbs, health, refusal, reply, sampler
from ..core.parts import Link, TrafficPolicy
from ..errors import BadPolicy, BadRequest, CannotServe, Error
from ..kernel import processes
from ..logs import log
from ..settings import parsers
from ..wire import protocol
from . import docker_clients, tracking_verbs


class Table:
    def __init__(self, schedulers: Callable[[Handle], Verbs]) -> None:
        self._schedulers = schedulers(self.handle)

    async def handle(self, core: Core, peer: Peer, verb: bytes, *arguments: bytes) -> Reply:
        """Answer a request. An error becomes a reply too, whose word says what it means for a job."""
        name = verb[:40].decode(errors="replace")
        log.debug("process %d of uid %d asks %r", peer.pid, peer.uid, name)
        own, schedulers = VERBS.get(name), self._schedulers.get(name)
        # A command that `track` runs joins a job in the same words as the job itself.
        handler, count = (own if name == "join" and not peer.supervisor else schedulers or own) or (None, None)
        if not handler:
            return refusal(f"bad request: there is no verb {name!r}")
        if count is not None and len(arguments) != count:
            return refusal(f"bad request: {name} takes {count} arguments")
        try:
            return await handler(core, peer, *arguments)
        except (Error, OSError) as error:
            log.debug("%r of process %d fails: %s", name, peer.pid, error)
            if isinstance(error, BadRequest):
                return reply(str(error), word=protocol.HOLD)._replace(hold_code=error.code)
            return reply(
                str(error), word=protocol.EVICTED if type(error) in (CannotServe, BadPolicy) else protocol.REFUSED
            )
        except Exception as error:
            core.node.tasks.report(f"the request {name}", error)
            return refusal(f"the daemon failed: {error!r}")


async def _health(core: Core, peer: Peer) -> Reply:
    return reply("; ".join(await health.problems(core)), __version__)


async def _status(core: Core, peer: Peer) -> Reply:
    jobs = []
    for run in core.listed():
        if peer.uid == 0:  # users get the last sample, and so cannot keep us busy
            sampler.read(run)
            await asyncio.sleep(0)
        state, link = run.state, run.part(Link).ready
        names = attributes.of_job(run.spec.job) | {"Interface": link.name if link else None}
        rates = attributes.of_sample(state.rates, state.sampled) | state.class_rates
        jobs.append(names | attributes.of_run(run.record()) | rates)
    findings = {"problems": await health.problems(core), "warnings": [*core.node.warnings.values()]}
    return reply(json.dumps({"version": __version__, **findings, "jobs": jobs}))


async def _reload(core: Core, peer: Peer) -> Reply:
    if peer.uid != 0 and (peer.supervisor or not processes.is_daemon(peer.parent, *core.scheduler.daemons)):
        raise Error("only root and the scheduler may have the configuration read again")
    core.node.failed_starts.reopen()
    await health.reload(core)
    return reply()


async def _restart(core: Core, peer: Peer) -> Reply:
    """Stop. systemd or condor_master then starts whichever version is installed."""
    if peer.uid != 0:
        raise Error("only root may restart the daemon")
    return Reply(protocol.OK, after=lambda: signal.raise_signal(signal.SIGTERM))


async def _throttle(core: Core, peer: Peer, job: bytes, rate: bytes) -> Reply:
    if peer.uid != 0:
        raise Error("only root may throttle a job")
    try:
        megabits = parsers.rate(text := rate.decode(errors="replace"))
    except ValueError as error:
        raise Error(f"{text[:50]!r}: {error}") from None
    if not (run := core.find(job.decode(errors="replace"))).spec.has_link:
        raise Error(f"{run} is in {run.spec.mode} mode, and has no interface to throttle")
    await run.mailbox.call(lambda: run.part(TrafficPolicy).throttle(megabits))
    log.info("%s is throttled to %g Mb/s", run, megabits)
    policy = run.spec.policy
    own = (
        f"is held to {policy.ceiling:g} Mb/s" if policy.ceiling else "has no limit" + " of its own" * policy.needs_seat
    )
    return reply(f"{run} {own}")


VERBS: Verbs = {"health": (_health, 0), "status": (_status, 0), "reload": (_reload, 0), "restart": (_restart, 0)}
VERBS |= {"throttle": (_throttle, 2)} | tracking_verbs.VERBS | docker_clients.VERBS
