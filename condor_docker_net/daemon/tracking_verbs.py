"""The verbs `track` and `orphan`: who may put which process into which job, and take it out again.

A caller names a process by a pidfd of its own, so neither a recycled pid nor a PID namespace can mislead us.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator

from .. import paths
from ..core import PASS, Core, NodeNetwork, Peer, Reply, Run, Verbs, reply
from ..core.parts import AdoptedWork, Adoption, Namespace, ProcessMover, entry, run_of
from ..docker import engine
from ..errors import Error
from ..kernel import processes
from ..launcher import entry_steps
from ..network import namespaces
from ..wire import protocol
from ..wire.steps import complain, step


async def track(core: Core, peer: Peer, *arguments: bytes) -> Reply:
    """The arguments are the job, or nothing for the caller's own; `self`, `pidfd` or `container`; and which."""
    job, kind, which = (word.decode(errors="replace") for word in arguments)
    run = _callers_job(core, peer, job)
    if kind == "self" and run_of(core, peer.pid) is run:
        return PASS
    way_in = _way_in(run, peer) if kind == "self" else None
    mover = ProcessMover(run, core.scheduler)
    async with _target(peer, kind, which) as target:
        adoption, notes = await run.mailbox.call(lambda: mover.adopt(target, peer.uid))
    if not way_in:
        run.part(AdoptedWork).note_own_network(adoption)
    if way_in == protocol.OK:
        return _hand_over(run, adoption, peer)
    if kind == "self":
        return Reply(way_in or protocol.PASS, entry.surroundings(run))
    for note in notes:
        run.add_gap(note)
    return reply(run.spec.names[0], *notes)


async def orphan(core: Core, peer: Peer, *arguments: bytes) -> Reply:
    """The arguments are as for `track`, but without a job it is whichever has the process."""
    job, kind, which = (word.decode(errors="replace") for word in arguments)
    async with _target(peer, kind, which) as target:
        if not (run := run_of(core, target.pid)):
            raise Error(f"{target} belongs to no job")
        if job and _callers_job(core, peer, job) is not run:
            raise Error(f"{target} belongs to {run}, not to job {job}")
        _check_owner(run, peer)
        mover = ProcessMover(run, core.scheduler)
        adoption = await run.mailbox.call(lambda: mover.let_go(target, peer.uid))
    keeps = adoption.inside and run.spec.has_namespace
    return reply(run.spec.names[0], *["it keeps the job's network namespace, whose link ends with the job"] * keeps)


async def join(core: Core, peer: Peer) -> Reply:
    """Let in the launcher with the capability, which `track` has become."""
    run = run_of(core, peer.pid)
    adoption = run.part(AdoptedWork).containing(peer.pid) if run else None
    if not run or not adoption or adoption.pid != peer.pid or peer.uid != run.spec.uid or not _way_in(run, peer):
        raise Error("only the hooks of a running job, and commands that it tracks, may ask that")
    return _hand_over(run, adoption, peer)


async def launch(core: Core, peer: Peer, *facts: bytes) -> Reply:
    """Give that launcher its steps, under a scheduler that has no other use for it."""
    try:
        if b"errno" in facts[::2]:
            raise Error(os.strerror(int(facts[2 * facts[::2].index(b"errno") + 1][:4])))
        answer = await join(core, peer)
    except (Error, ValueError, IndexError) as error:
        failure = [complain(f"cannot execute the command in the job: {error}"), step("exit", 1)]
        return Reply(protocol.STEPS, protocol.join_steps(failure))
    steps = [*entry_steps.mounts(answer), step("exec")]
    return answer._replace(word=protocol.STEPS, arguments=protocol.join_steps(steps))


def _callers_job(core: Core, peer: Peer, job: str) -> Run:
    if not (run := core.find(job) if job else run_of(core, peer.pid)):
        raise Error("this process is in no job; name one with -j")
    _check_owner(run, peer)
    return run


def _check_owner(run: Run, peer: Peer) -> None:
    if peer.uid not in (0, uid := run.spec.uid):
        raise Error(f"{run} belongs to {run.spec.job.owner} and runs as uid {uid}; only that user and root may do that")


@contextlib.asynccontextmanager
async def _target(peer: Peer, kind: str, which: str) -> AsyncIterator[processes.Held]:
    """Hold the process that the caller names, if it is the caller's to move."""
    if kind == "container":
        found = await asyncio.to_thread(engine.running_container, which)
        target = processes.Held(found[1], container=found[0])
    else:
        target = processes.Held(peer.pid) if kind == "self" else processes.held_by(peer.pid, which)
    with target:
        # Had the container's first process ended before we held it, Docker would know by now.
        if target.container and await asyncio.to_thread(engine.running_container, which) != found:
            raise Error(f"{target} has ended")
        if not processes.belongs_to(target.pid, peer.uid):
            raise Error(f"{target} is another user's; only root may do that")
        yield target


def _way_in(run: Run, peer: Peer) -> bytes | None:
    """Return how a command enters the job's namespace: by itself (OK), through the helper (HELPER), or not at all."""
    if not run.spec.has_namespace:
        return None
    if run.part(Namespace).identity:
        if peer.uid == 0 or run.spec.has_user_namespace:
            return protocol.OK
        # The helper is kept only for runs that started with it. For any other, it could go before the command's exec.
        if run.spec.privileged and run.node.shared(NodeNetwork).way_in.helper_works and paths.ENTER_HELPER.exists():
            return protocol.HELPER
    if peer.uid != 0 and run.spec.restrictions:
        raise Error(f"a user's command needs the privileged way in to come under the network policy of {run}")
    return None


def _hand_over(run: Run, adoption: Adoption, peer: Peer) -> Reply:
    """Give a command what it needs to enter the namespace. When it hangs up, see whether it did."""

    def verify() -> None:
        with contextlib.suppress(OSError):  # it has ended
            if namespaces.is_ours(peer.pid) and not run.is_over:
                run.part(AdoptedWork).note_own_network(adoption)

    run.part(AdoptedWork).note_entry(adoption)
    return Reply(protocol.OK, entry.surroundings(run), entry.descriptors(run, peer.uid), verify)


VERBS: Verbs = {"track": (track, 3), "orphan": (orphan, 3), "join": (join, 0), "launch": (launch, None)}
