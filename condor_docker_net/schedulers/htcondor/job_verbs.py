"""The verbs of a job's wrapper, of its DOCKER hook and of its PostCmd.

No hook names a run. Its run is that of the starter whose child it is, so it cannot ask for another's.
"""

import asyncio
import contextlib
import os
from functools import partial
from pathlib import Path

from ... import paths
from ...cgroups.layout import cgroups_of
from ...core import (
    PASS,
    Blame,
    Core,
    Failure,
    NodeNetwork,
    Peer,
    Reply,
    Run,
    StartFailed,
    Verbs,
    Verdict,
    reply,
    wait_up_to,
)
from ...core.parts import Cgroup, Container, DutyFile, Namespace, entry
from ...docker import create_options
from ...errors import CannotServe, Error
from ...network import namespaces
from ...wire import protocol
from .hooks import program
from .starter import Starter

_FINISH_SECONDS = 100  # PostCmd has no timeout of its own


def _run_of(core: Core, peer: Peer) -> Run:
    if not peer.on_host_network or not (run := core.by_supervisor.get(peer.supervisor or 0)):
        raise Error("only the hooks of a running job may ask that")
    return run


def _is_unregistered(core: Core, peer: Peer) -> bool:
    """Whether the job began before we were installed, or was let through by DOCKER_NET_ON_FAILURE = run."""
    return peer.supervisor not in core.by_supervisor


def _after(run: Run, failure: Failure) -> Reply:
    """Tell a hook what becomes of its job. The cause may be that the way in has stopped working, so try that again."""
    run.node.tasks.spawn("probing the way in", run.node.shared(NodeNetwork).probe(unless_within=1))
    if failure.verdict is Verdict.UNCOUNTED:
        return PASS
    is_held = failure.verdict is Verdict.HOLD and run.spec.is_container
    return reply(failure.reason, word=protocol.HOLD if is_held else protocol.EVICTED)


async def enter(core: Core, peer: Peer, kind: bytes) -> Reply:
    """Set the run up for a wrapper: the job's first, one after a checkpoint, or an ssh session's."""
    if _is_unregistered(core, peer):
        return PASS
    run, is_session = _run_of(core, peer), kind != b"job"
    starter, failure, spec = run.part(Starter), run.state.failure, run.spec

    async def set_up() -> Reply:
        if starter.record.unexecutable:
            raise CannotServe(starter.record.unexecutable)
        if spec.has_user_namespace and not run.part(Namespace).identity:
            return Reply(protocol.CREATE)
        await run.start(peer.pid)
        if spec.has_namespace and spec.privileged:
            return Reply(protocol.HELPER, entry.surroundings(run))
        return _let_in(run, peer)

    if spec.is_container:
        return PASS  # an sshd that hands over to `docker exec`
    if (is_session or not starter.take_as_job(peer.pid)) and failure and failure.at_start:
        return _after(run, failure)
    if not is_session:
        try:
            return await run.attempt(set_up)
        except StartFailed as error:
            return _after(run, error.failure)
    if run.part(DutyFile).duties and not run.state.was_let_in:
        raise Error(f"{run} has not started yet")
    # Where this socket is, the starter itself makes the session's shell, in the job's container.
    if spec.has_namespace and await asyncio.to_thread(os.path.exists, f"/proc/{peer.parent}/cwd/.docker_sock"):
        run.add_gap("an ssh session into the Apptainer container ran on the node's network and is not counted")
    return await run.mailbox.call(set_up)  # a session's failure is not the job's


def _let_in(run: Run, peer: Peer) -> Reply:
    """Give a wrapper what it needs to enter. When it hangs up, see whether it did."""

    def verify() -> None:
        run.part(Starter).note_hang_up(peer.pid)
        with contextlib.suppress(OSError):  # it has ended
            if spec.has_namespace and not run.is_over and not run.state.failure and namespaces.is_ours(peer.pid):
                run.fail(Error("the job did not enter its namespace"), Blame.JOB)

    spec = run.spec
    descriptors = entry.descriptors(run, peer.uid) if spec.has_namespace else []
    run.let_in()
    return Reply(protocol.OK, entry.surroundings(run), descriptors, verify)


async def offer(core: Core, peer: Peer) -> Reply:
    """Take the namespace that a wrapper's child has made, inside a user namespace, for the run's."""
    run = core.by_supervisor.get(peer.grandparent)
    if not run or peer.uid != run.spec.uid or not run.spec.has_user_namespace:
        raise Error("only the wrapper of a starting job may offer a namespace")
    perform = run.attempt if peer.parent == run.part(Starter).record.job_pid else run.mailbox.call
    try:
        await perform(partial(run.part(Namespace).accept, peer.pid))
    except StartFailed as error:
        return _after(run, error.failure)
    return reply()


async def join(core: Core, peer: Peer) -> Reply:
    """Let in the launcher with the capability, which a wrapper has become."""
    run = _run_of(core, peer)
    is_placed = run.part(Cgroup).parent.contains(peer.pid)  # by `enter`
    if not run.spec.privileged or not run.part(Namespace).identity or not is_placed or run.is_over:
        raise Error(f"{run} has no namespace for the helper")
    return _let_in(run, peer)


def _run_of_wrapper(core: Core, peer: Peer) -> Run | None:
    """Return the run whose job the caller is. An ssh session has none, as its failure is not the job's."""
    run = core.by_supervisor.get(peer.supervisor or 0)
    return run if run and not run.is_over and run.part(Starter).record.job_pid in (None, peer.pid) else None


def _blame(run: Run, peer: Peer) -> Blame:
    """Blame the node only for the compiled launcher, before the job runs. A job can make any other wrapper fail."""
    with contextlib.suppress(OSError):
        if run.part(Starter).is_entering and Path(f"/proc/{peer.pid}/exe").readlink().parent == paths.LIBEXEC.resolve():
            return Blame.NODE
    return Blame.JOB


async def failed(core: Core, peer: Peer, reason: bytes) -> Reply:
    if peer.supervisor and _is_unregistered(core, peer):
        return PASS
    if not (run := _run_of_wrapper(core, peer)):
        raise Error("only the wrapper of a starting job may say that")
    return _after(run, run.fail(Error(reason[:300].decode(errors="replace")), _blame(run, peer)))


async def exec_failed(core: Core, peer: Peer, path: bytes, errno: bytes) -> Reply:
    if not (run := _run_of_wrapper(core, peer)):
        return PASS
    blame = _blame(run, peer) if os.fsdecode(path) == core.node.config.site.get("USER_JOB_WRAPPER") else Blame.JOB
    return _after(run, run.fail(CannotServe(program.complaint(path, int(errno[:4]))), blame))


def _run_of_docker(core: Core, peer: Peer) -> Run:
    if peer.uid == (run := _run_of(core, peer)).spec.uid:
        raise Error("only the starter's own docker command may ask that")
    return run


async def docker_create(core: Core, peer: Peer, *arguments: bytes) -> Reply:
    """Reply with the arguments for `docker create`.

    A job that is to go back to the queue gets a network that does not exist, and the DOCKER hook then hides its
    container. The starter would hold a job whose `create` fails, and ignores a shutdown while it waits for one.
    """
    if _is_unregistered(core, peer):
        return PASS
    run, words = _run_of_docker(core, peer), [os.fsdecode(word) for word in arguments]
    try:
        words = await run.attempt(partial(run.part(Container).create, words))
    except StartFailed as error:
        if (answer := _after(run, error.failure)).word != protocol.EVICTED:
            return answer
        words = create_options.parse(words).amended("", f"{protocol.DOCKER_NETWORK}-refused")
    return Reply(protocol.OK, [os.fsencode(word) for word in words])


async def docker_start(core: Core, peer: Peer) -> Reply:
    if _is_unregistered(core, peer):
        return PASS
    run = _run_of_docker(core, peer)
    if run.spec.is_container and not run.state.failure and not run.is_over:  # otherwise it was created without us
        run.part(Container).before_start()
    return reply()


async def finish(core: Core, peer: Peer) -> Reply:
    """End the run, and keep the starter waiting until it has the final totals."""
    run = _run_of(core, peer)
    if any(path.is_relative_to(run.part(Cgroup).parent.path) for path in cgroups_of(peer.pid).values()):
        raise Error("a job cannot finish its own run")
    run.mailbox.close()
    await wait_up_to(_FINISH_SECONDS, run.reported)
    return reply()


VERBS: Verbs = {
    "enter": (enter, 1),
    "offer": (offer, 0),
    "join": (join, 0),
    "failed": (failed, 1),
    "exec-failed": (exec_failed, 2),
    "docker-create": (docker_create, None),
    "docker-start": (docker_start, 0),
    "finish": (finish, 0),
}
