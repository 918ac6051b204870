"""Moves running processes into a run's adopted work, and back to the cgroups that they came from."""

import asyncio
import contextlib
from pathlib import PurePosixPath

from ...cgroups import placement
from ...cgroups.parent import Parent
from ...errors import Error, cause_of
from ...kernel import children, processes
from ...kernel.processes import Held
from .. import Run, Scheduler
from .adopted_work import AdoptedWork, Adoption
from .cgroup import run_of

_ROUNDS = 20  # of looking for children that were born while their parents were moved
_HELD_MEMORY = "memory that an adopted process already held is not counted"
_OPEN_SOCKETS = "sockets that an adopted process already had are not counted, nor connections accepted on them"


class ProcessMover:
    """Its public methods are steps for the run's task."""

    _lock = asyncio.Lock()  # or two runs would each find the same process free

    def __init__(self, run: Run, scheduler: Scheduler) -> None:
        self._run, self._scheduler, self._work, self._layout = run, scheduler, run.part(AdoptedWork), run.node.layout

    def _is_vital(self, pid: int) -> bool:
        return processes.is_vital(pid) or processes.is_daemon(pid, *self._scheduler.daemons)

    async def adopt(self, target: Held, by: int) -> tuple[Adoption, list[str]]:
        """Adopt a process and its descendants. Also returns what of their use cannot be charged to the run."""
        work = self._work
        async with self._lock:
            if first := run_of(self._run.runs, target.pid):
                raise Error(f"{target} already belongs to {first}")
            if self._is_vital(target.pid):
                raise Error(
                    f"{target} is part of the system, the scheduler or this daemon, and would be ended with the job"
                )
            for over in [each for each in work.record.current if each.pid and not work.cgroup_of(each).processes()]:
                await work.retire(over)
            adoption = await work.begin(by)
            adoption.pid, adoption.container = target.pid, target.container
            try:
                await work.count_at_sockets(adoption)
                notes = await self._take(adoption, target)
            except Exception:
                await self._give_back(adoption, None)
                raise
        self._run.save()
        return adoption, notes

    async def let_go(self, target: Held, by: int) -> Adoption:
        """Put an adopted process and its descendants back."""
        if not (adoption := self._work.containing(target.pid)) or not adoption.pid:
            raise Error(f"{self._run} started {target} itself, and cannot let it go")
        if by not in (0, adoption.by):
            raise Error(f"root put {target} into {self._run}, and only root may take it out")
        async with self._lock:
            await self._give_back(adoption, None if target.pid == adoption.pid else target.pid)
        return adoption

    async def _take(self, adoption: Adoption, target: Held) -> list[str]:
        place, notes = self._work.place_of(adoption), [_HELD_MEMORY]
        if adoption.container and self._layout.is_v2:
            # systemd removes a container's scope once it is empty, and `docker exec` needs it.
            anchor = await children.start(["sleep", "infinity"], lambda: None)
            adoption.anchor = tuple(processes.Process.of(anchor.pid))
            await asyncio.to_thread(placement.put, self._layout, anchor.pid, placement.place_of(target.pid, set(place)))
        seen, batch = set[int](), [target.pid]
        for _ in range(_ROUNDS):
            seen.update(batch)
            for pid in batch:
                try:
                    with contextlib.nullcontext(target) if pid == target.pid else Held(pid) as process:
                        if process is not target:
                            if run_of(self._run.runs, pid) or processes.parent_of(pid) not in seen:
                                continue
                            if not processes.belongs_to(pid, adoption.by) or self._is_vital(pid):
                                notes.append("an adopted process has a child that could not be adopted with it")
                                continue
                        await self._move_in(adoption, process, place)
                    if _OPEN_SOCKETS not in notes and await asyncio.to_thread(processes.has_sockets, pid):
                        notes.append(_OPEN_SOCKETS)
                except (Error, OSError) as error:
                    if pid == target.pid or processes.birth(pid):
                        raise Error(f"cannot adopt process {pid}: {cause_of(error)}") from None
            family = await asyncio.to_thread(processes.descendants, target.pid)
            if not (batch := [pid for pid in family if pid not in seen]):
                break
        return list(dict.fromkeys(notes))

    async def _move_in(self, adoption: Adoption, process: Held, place: placement.Place) -> None:
        origin = placement.place_of(process.pid, set(place))
        if origin != adoption.origins.get(str(adoption.pid)):
            adoption.origins[str(process.pid)] = origin
            self._run.save()
            home = Parent(self._layout, PurePosixPath(origin[self._layout.key("memory")]))
            placement.copy_device_rules(home, self._work.cgroup_of(adoption))

        def move() -> None:
            process.check()
            placement.put(self._layout, process.pid, place)
            try:
                process.check()
            except Error:  # the kernel takes only a pid here, and in that instant it may have become another's
                with contextlib.suppress(OSError):
                    placement.put(self._layout, process.pid, origin)
                raise

        await asyncio.to_thread(move)

    async def _give_back(self, adoption: Adoption, top: int | None) -> None:
        """Move all of an adoption's processes back, or only `top` and its descendants."""
        cgroup, default = self._work.cgroup_of(adoption), adoption.origins.get(str(adoption.pid), {})

        def move_out() -> None:
            for _ in range(_ROUNDS):
                pids = cgroup.processes()
                if not (pids := pids & {top, *processes.descendants(top)} if top else pids):
                    return
                for pid in sorted(pids):
                    with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                        placement.put(self._layout, pid, adoption.origins.get(str(pid), default))

        await asyncio.to_thread(move_out)
        if not cgroup.processes():
            await self._work.retire(adoption)
