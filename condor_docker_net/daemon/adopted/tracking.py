"""`track` and `orphan`: who may put which process into which job, and take it out again.

A caller names a process by a pidfd of its own, so neither a recycled pid nor a PID namespace can mislead us.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import PurePosixPath

from ... import paths
from ...cgroups import moving
from ...cgroups.parent import Parent
from ...errors import Error
from ...hooks import protocol
from ...network import docker_engine, namespaces
from .. import journal, processes
from ..connecting import vanilla
from ..node import Node
from ..processes import Peer
from ..run import Run
from ..server import Reply
from . import adopting
from .adoption import Adoption

_ROUNDS = 20  # of looking for children that were born while their parents were moved
_HELD_MEMORY = "memory that an adopted process already held is not counted"
_OPEN_SOCKETS = "sockets that an adopted process already had are not counted, nor connections accepted on them"


async def track(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    """The arguments are the job, or nothing for the caller's own; `self`, `pidfd` or `container`; and which."""
    job, kind, which = (word.decode(errors="replace") for word in arguments)
    run = _callers_job(node, peer, job)
    if kind == "self" and node.run_of(peer.pid) is run:
        return Reply(protocol.PASS)
    async with _target(peer, kind, which) as target, node.adoption_lock, run.lock:
        _check_free(node, target)
        way_in = _way_in(run, peer) if kind == "self" else None
        for over in [each for each in run.adopted.current if each.pid]:
            if not adopting.cgroup_of(node, over).processes():
                await adopting.retire(node, run, over)
        adoption = await adopting.begin(node, run, peer.uid)
        adoption.pid, adoption.container = target.pid, target.container
        try:
            adopting.count_at_sockets(node, run, adoption)
            notes = await _take(node, run, adoption, target)
        except BaseException:
            await _give_back(node, run, adoption, None)
            raise
        if not way_in:
            adopting.name_unapplied(run)
        for note in notes if kind != "self" else ():
            run.add_gap(note)
        journal.save(run)
    if way_in == protocol.OK:
        return _hand_over(node, run, adoption, peer)
    if kind == "self":
        return Reply(way_in or protocol.PASS, vanilla.surroundings(node, run))
    return Reply(protocol.OK, [str(run.job).encode(), *(note.encode() for note in notes)])


async def orphan(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    """The arguments are as for `track`, but without a job it is whichever has the process."""
    job, kind, which = (word.decode(errors="replace") for word in arguments)
    async with _target(peer, kind, which) as target, node.adoption_lock:
        run = node.run_of(target.pid)
        if not run:
            raise Error(f"{target} belongs to no job")
        if job and _callers_job(node, peer, job) is not run:
            raise Error(f"{target} belongs to {run}, not to job {job}")
        _check_owner(run, peer)
        async with run.lock:
            adoption = _adoption_of(node, run, target.pid)
            if not adoption or not adoption.pid:
                raise Error(f"{run} started {target} itself, and cannot let it go")
            if peer.uid not in (0, adoption.by):
                raise Error(f"root put {target} into {run}, and only root may take it out")
            await _give_back(node, run, adoption, None if target.pid == adoption.pid else target.pid)
    notes = ["it keeps the job's network namespace, whose link ends with the job"] * (
        adoption.inside and run.has_namespace
    )
    return Reply(protocol.OK, [str(run.job).encode(), *(note.encode() for note in notes)])


def join(node: Node, peer: Peer) -> Reply:
    """For the privileged helper, which `track` has become."""
    run = node.run_of(peer.pid)
    adoption = run and _adoption_of(node, run, peer.pid)
    if not run or not adoption or adoption.pid != peer.pid or peer.uid != run.uid or not _way_in(run, peer):
        raise Error("only the hooks of a running job, and commands that it tracks, may ask that")
    return _hand_over(node, run, adoption, peer)


def _callers_job(node: Node, peer: Peer, job: str) -> Run:
    run = node.find(job) if job else node.run_of(peer.pid)
    if not run:
        raise Error("this process is in no job; name one with -j")
    _check_owner(run, peer)
    return run


def _check_owner(run: Run, peer: Peer) -> None:
    if peer.uid not in (0, run.uid):
        raise Error(f"{run} belongs to {run.job.owner} and runs as uid {run.uid}; only that user and root may do that")


@contextlib.asynccontextmanager
async def _target(peer: Peer, kind: str, which: str) -> AsyncIterator[processes.Held]:
    if kind == "container":
        found = await asyncio.to_thread(docker_engine.running_container, which)
        target = processes.Held(found[1], container=found[0])
    else:
        target = processes.Held(peer.pid) if kind == "self" else processes.held_by(peer.pid, which)
    with target:
        # Had the container's first process ended before we held it, Docker would know by now.
        if target.container and await asyncio.to_thread(docker_engine.running_container, which) != found:
            raise Error(f"{target} has ended")
        if not processes.belongs_to(target.pid, peer.uid):
            raise Error(f"{target} is another user's; only root may do that")
        yield target


def _check_free(node: Node, target: processes.Held) -> None:
    if first := node.run_of(target.pid):
        raise Error(f"{target} already belongs to {first}")
    if processes.is_vital(target.pid):
        raise Error(f"{target} is part of the system, HTCondor or this daemon, and would be ended with the job")


def _adoption_of(node: Node, run: Run, pid: int) -> Adoption | None:
    return next((each for each in run.adopted.current if adopting.cgroup_of(node, each).contains(pid)), None)


def _way_in(run: Run, peer: Peer) -> bytes | None:
    """How a command enters the job's namespace: by itself, through the helper, or not at all."""
    if not run.has_namespace:
        return None
    if namespaces.is_pinned(run.namespace):
        if peer.uid == 0 or not (run.privileged or run.is_container):
            return protocol.OK
        if paths.ENTER_HELPER.exists():
            return protocol.HELPER
    if peer.uid != 0 and (run.policy.restrictions or run.mode == "none"):
        raise Error(f"a user's command needs DOCKER_NET_ENTER = privileged to come under the network policy of {run}")
    return None


def _hand_over(node: Node, run: Run, adoption: Adoption, peer: Peer) -> Reply:
    def verify() -> None:
        with contextlib.suppress(OSError):  # it has ended
            if namespaces.is_ours(peer.pid) and run.ended is None:
                adoption.inside = False
                adopting.name_unapplied(run)

    adoption.inside = True
    journal.save(run)
    descriptors = vanilla.descriptors(run, user=peer.uid != 0 and not run.privileged and not run.is_container)
    return Reply(protocol.OK, vanilla.surroundings(node, run), descriptors, verify)


async def _take(node: Node, run: Run, adoption: Adoption, target: processes.Held) -> list[str]:
    """Move the process and its descendants. Returns what cannot be attributed."""
    place = adopting.place_of(node, run, adoption)
    notes = {_HELD_MEMORY: True}
    if adoption.container and node.layout.is_v2:
        # systemd removes a container's scope once it is empty, and `docker exec` needs it.
        anchor = processes.start(["sleep", "infinity"])
        adoption.anchor = (anchor.pid, processes.birth(anchor.pid) or 0)
        await asyncio.to_thread(moving.put, node.layout, anchor.pid, moving.place_of(target.pid, set(place)))
    seen: set[int] = set()
    batch = [target.pid]
    for _ in range(_ROUNDS):
        seen.update(batch)
        for pid in batch:
            try:
                if pid == target.pid:
                    await _move_in(node, run, adoption, target, place)
                else:
                    with processes.Held(pid) as child:
                        if node.run_of(pid) or processes.parent_of(pid) not in seen:
                            continue
                        if not processes.belongs_to(pid, adoption.by) or processes.is_vital(pid):
                            notes["an adopted process has a child that could not be adopted with it"] = True
                            continue
                        await _move_in(node, run, adoption, child, place)
                notes[_OPEN_SOCKETS] = notes.get(_OPEN_SOCKETS) or await asyncio.to_thread(processes.has_sockets, pid)
            except (Error, OSError) as error:
                if pid == target.pid or processes.birth(pid):
                    raise Error(f"cannot adopt process {pid}: {getattr(error, 'strerror', None) or error}") from None
        family = await asyncio.to_thread(processes.descendants, target.pid)
        if not (batch := [pid for pid in family if pid not in seen]):
            break
    return [note for note, applies in notes.items() if applies]


async def _move_in(node: Node, run: Run, adoption: Adoption, process: processes.Held, place: moving.Place) -> None:
    origin = moving.place_of(process.pid, set(place))
    if origin != adoption.origins.get(str(adoption.pid)):
        adoption.origins[str(process.pid)] = origin
        journal.save(run)
        home = Parent(node.layout, PurePosixPath(origin[node.layout.key("memory")]))
        moving.copy_device_rules(home, adopting.cgroup_of(node, adoption))

    def move() -> None:
        process.check()
        moving.put(node.layout, process.pid, place)
        try:
            process.check()
        except Error:  # the kernel takes only a pid here, and in that instant it may have become another's
            with contextlib.suppress(OSError):
                moving.put(node.layout, process.pid, origin)
            raise

    await asyncio.to_thread(move)


async def _give_back(node: Node, run: Run, adoption: Adoption, top: int | None) -> None:
    """All of an adoption's processes, or only `top` and its descendants."""
    cgroup = adopting.cgroup_of(node, adoption)
    default = adoption.origins.get(str(adoption.pid), {})

    def move_out() -> None:
        for _ in range(_ROUNDS):
            pids = cgroup.processes()
            if not (pids := pids & {top, *processes.descendants(top)} if top else pids):
                return
            for pid in sorted(pids):
                with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                    moving.put(node.layout, pid, adoption.origins.get(str(pid), default))

    await asyncio.to_thread(move_out)
    if not cgroup.processes():
        await adopting.retire(node, run, adoption)
