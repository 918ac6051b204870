"""Runs the admin's start hooks before a job's first instruction, and the finish hooks after its end."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ... import admin_hooks, attributes
from ...errors import BadRequest, CannotServe, Error, Hold
from ...logs import log
from ...settings import ads
from .. import Details, Part, Runs
from .cgroup import Cgroup
from .duties import DONE, NEW, UNDER_WAY, Duties, DutyFile
from .link import Link
from .namespace import Namespace

HOLD_STATUS = 100  # as for Grid Engine's prolog


class AdminHooks(Part):
    name = "hooks"
    seconds = None

    @dataclass
    class Record:
        printed: dict[str, bool | int | float | str] = field(default_factory=dict)  # attributes for the job

    record: Record

    async def start(self, pid: int | None) -> None:
        """Run the start hooks, once for each run. A hook that refuses raises BadRequest or CannotServe."""
        run, duties = self.run, self.run.part(DutyFile).duties
        if not duties or duties.start_hooks == DONE:
            return
        if duties.start_hooks == UNDER_WAY:
            raise CannotServe("the daemon was restarted while the start hooks ran")
        duties.start_hooks, duties.environment = UNDER_WAY, self._environment(duties)
        try:
            await duties.save()
        except Error:
            duties.start_hooks = NEW
            raise
        for hook in await asyncio.to_thread(admin_hooks.listed, Path(duties.hook_directory), admin_hooks.START):
            output = await _run(duties, hook, self.record.printed, run.mailbox.closed)
            self.record.printed, complaints = ads.read_printed(output, self.record.printed)
            for complaint in complaints:
                run.add_gap(f"the hook {hook.name} printed {complaint}")
        run.save()
        duties.start_hooks = DONE
        await duties.save()

    def _environment(self, duties: Duties) -> dict[str, str]:
        run, link, namespace = self.run, self.run.part(Link).ready, self.run.part(Namespace)
        values = {
            "JOB": run.spec.names[0],
            "RUN": run.id,
            "UID": run.spec.uid,
            "RUNTIME": duties.runtime,
            "MODE": run.spec.mode,
            "INTERFACE": link and link.name,
            "ADDRESS": run.record().address,
            "ADDRESS6": link and link.address6,
            "NAMESPACE": namespace.identity and namespace.path,
            "CGROUP": run.part(Cgroup).parent.directory(self.node.layout.key("memory")),
        }
        return {f"DOCKER_NET_{name}": "" if value is None else str(value) for name, value in values.items()}

    def details(self) -> Details:
        return self.record.printed

    async def release(self) -> None:
        if duties := self.run.part(DutyFile).duties:
            await finish(duties, attributes.of_run(self.run.record()))

    @classmethod
    def problems(cls, runs: Runs) -> list[str]:
        return admin_hooks.problems(runs.node.settings.hook_dir)


async def finish(duties: Duties, totals: Mapping[str, attributes.Value]) -> None:
    """Run each finish hook that has not run yet, if the start hooks had begun. One that fails is only logged."""
    if duties.start_hooks == NEW:
        return
    for hook in await asyncio.to_thread(admin_hooks.listed, Path(duties.hook_directory), admin_hooks.FINISH):
        if hook.name not in duties.finished_hooks:
            try:
                await _run(duties, hook, totals)
            except Error as error:
                log.error("after job %s: %s", duties.job, error)
            duties.finished_hooks.append(hook.name)
            await duties.try_to_save()


async def _run(
    duties: Duties, hook: Path, values: Mapping[str, attributes.Value], unless: asyncio.Event | None = None
) -> str:
    """Run a hook and return its output. It reads the job's ad with `values`, each name once so that grep will do."""
    try:
        await asyncio.to_thread(admin_hooks.check, hook)
    except Error as error:
        raise CannotServe(str(error)) from None
    names = {name.lower() for name in values}
    lines = [line for line in duties.ad.split("\n") if line and line.partition(" ")[0].lower() not in names]
    lines += [f"{name} = {ads.expression(value)}" for name, value in values.items() if value is not None]
    ending = await duties.run([str(hook)], "".join(line + "\n" for line in lines).encode(), duties.environment, unless)
    refusal = partial(BadRequest, code=Hold.REFUSED_BY_HOOK) if ending.status == HOLD_STATUS else CannotServe
    return ending.output_of(f"the hook {hook.name}", refusal)
