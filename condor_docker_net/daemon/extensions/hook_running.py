"""The admin's start and finish hooks."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path

from ... import admin_hooks
from ...condor import ads, attributes
from ...errors import BadRequest, CannotServe, Error
from .. import journal
from ..node import Node
from ..run import Run
from . import children
from .duties import DONE, NEW, UNDER_WAY, Duties

log = logging.getLogger(__name__)

HOLD_STATUS = 100  # as for Grid Engine's prolog


async def start(node: Node, run: Run, namespace: Path | None) -> None:
    """Once for each run. Raises BadRequest to hold the job, and CannotServe to send it back to idle."""
    duties = run.duties
    if not duties or duties.start_hooks == DONE:
        return
    if duties.start_hooks == UNDER_WAY:
        raise CannotServe("the daemon was restarted while the start hooks ran")
    duties.start_hooks = UNDER_WAY
    duties.environment = _environment(node, run, duties, namespace)
    try:
        await duties.save()
    except Error:
        duties.start_hooks = NEW
        raise
    for hook in admin_hooks.listed(Path(duties.hook_directory), admin_hooks.START):
        try:
            admin_hooks.check(hook)
        except Error as error:
            raise CannotServe(str(error)) from None
        stdin = _ad(duties, run.printed)
        ending = await children.run([str(hook)], stdin, duties.environment, duties.seconds, duties, run.ending)
        if ending.status != 0:
            refusal = BadRequest if ending.status == HOLD_STATUS else CannotServe
            raise refusal(f"the hook {hook.name} {ending.message}")
        run.printed, complaints = ads.read_printed(ending.output, run.printed)
        for complaint in complaints:
            run.add_gap(f"the hook {hook.name} printed {complaint}")
    journal.save(run)
    duties.start_hooks = DONE
    await duties.save()


async def finish(duties: Duties, totals: Mapping[str, attributes.Value]) -> None:
    """Safe to repeat: only a hook that a crash cut short runs again."""
    if duties.start_hooks == NEW:
        return
    for hook in admin_hooks.listed(Path(duties.hook_directory), admin_hooks.FINISH):
        if hook.name in duties.finished_hooks:
            continue
        try:
            admin_hooks.check(hook)
            ending = await children.run([str(hook)], _ad(duties, totals), duties.environment, duties.seconds, duties)
            if ending.status != 0:
                raise Error(f"the hook {hook.name} {ending.message}")
        except Error as error:
            log.error("after job %s: %s", duties.job, error)
        duties.finished_hooks.append(hook.name)
        with contextlib.suppress(Error):
            await duties.save()


def _ad(duties: Duties, values: Mapping[str, attributes.Value]) -> bytes:
    """Each name is there once, so that a hook can use grep."""
    names = {name.lower() for name in values}
    lines = [line for line in duties.ad.split("\n") if line and line.partition(" ")[0].lower() not in names]
    lines += [f"{name} = {ads.expression(value)}" for name, value in values.items() if value is not None]
    return "".join(line + "\n" for line in lines).encode()


def _environment(node: Node, run: Run, duties: Duties, namespace: Path | None) -> dict[str, str]:
    link = run.link if run.link_ready else None
    values = {
        "JOB": run.job,
        "RUN": run.id,
        "UID": run.uid,
        "RUNTIME": duties.runtime,
        "MODE": run.mode,
        "INTERFACE": link and link.name,
        "ADDRESS": run.address,
        "ADDRESS6": link and link.address6,
        "NAMESPACE": namespace,
        "CGROUP": node.parent(run).directory(node.layout.key("memory")),
    }
    return {f"DOCKER_NET_{name}": "" if value is None else str(value) for name, value in values.items()}
