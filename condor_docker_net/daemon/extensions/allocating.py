"""Asking device plugins: which devices there are, what a job gets with them, and to take them back."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping

from ... import paths
from ...devices import Allocation, Runtime, calling
from ...errors import CannotServe, Error
from ...system import replace_file, run_program
from .. import journal
from ..node import Node
from ..run import Run
from . import children, granting
from .duties import DONE, UNDER_WAY, Duties, Loan

log = logging.getLogger(__name__)


async def allocate(node: Node, run: Run, runtime: Runtime) -> None:
    """Once for each run. Whatever goes wrong costs this job a retry, and nobody else anything."""
    duties = run.duties
    if not duties or duties.allocation == DONE:
        return
    if duties.allocation == UNDER_WAY:
        raise CannotServe("the daemon was restarted while it allocated the job's devices")
    duties.runtime, duties.allocation = runtime, UNDER_WAY
    for loan in duties.loans:
        try:
            await _wait_until_free(node, run, duties, loan)
            loan.asked = True
            await duties.save()
            question = calling.Question("allocate", loan.resource, loan.words, loan.devices, duties.launch)
            allocation: Allocation = calling.allocation_in(await _call(question, duties.seconds, duties, run.ending))
            await granting.prepare(run, duties, allocation)
        except (Error, OSError) as error:
            raise CannotServe(f"cannot allocate {loan.resource} {', '.join(loan.devices)}: {error}") from None
    journal.save(run)
    duties.allocation = DONE
    await duties.save()


async def _wait_until_free(node: Node, run: Run, duties: Duties, loan: Loan) -> None:
    """HTCondor hands a device on as soon as a starter has gone, which is when we begin to release it."""
    deadline = time.monotonic() + 2 * duties.seconds
    while node.lent(loan.resource) & set(loan.devices):
        if time.monotonic() > deadline or run.ending.is_set():
            raise Error("another job still has it")
        await asyncio.sleep(0.02)
    if offline := node.offline.get(loan.resource, {}).keys() & loan.devices:
        raise Error(f"{min(offline)} is offline")


async def release(duties: Duties) -> None:
    """Safe to repeat."""
    await granting.undo(duties)
    for loan in [loan for loan in duties.loans if loan.asked]:
        try:
            question = calling.Question("release", loan.resource, loan.words, loan.devices, duties.launch)
            await _call(question, duties.seconds, duties)
        except Error as error:
            log.error("cannot release %s %s after job %s: %s", loan.resource, loan.devices, duties.job, error)
        loan.asked = False
        with contextlib.suppress(Error):
            await duties.save()


async def _call(
    question: calling.Question, seconds: float, duties: Duties | None = None, unless: asyncio.Event | None = None
) -> str:
    ending = await children.run(calling.COMMAND, question.encode(), {}, seconds, duties, unless)
    if ending.status != 0:
        raise Error(f"the plugin {question.words[0]} {ending.message}")
    return ending.output


async def watch_health(node: Node) -> None:
    while True:
        await asyncio.sleep(2 * node.settings.update_interval)
        resources = node.settings.devices
        found = await asyncio.gather(*(_unhealthy(node, name, words) for name, words in resources.items()))
        node.offline = {name: reasons for name, reasons in zip(resources, found, strict=True) if reasons}
        texts = [f"{name} {id_} is offline: {why}" for name, ids in node.offline.items() for id_, why in ids.items()]
        node.warnings.set("devices", "; ".join(texts[:8]))
        try:
            await asyncio.to_thread(_tell_startd, node.offline)
        except (Error, OSError) as error:
            log.warning("cannot tell the startd which devices are offline: %s", error)


async def _unhealthy(node: Node, resource: str, words: tuple[str, ...]) -> dict[str, str]:
    """Of the devices that the startd offers. One that a job has may be out of its plugin's sight."""
    offered, lent = node.config.offered(resource), node.lent(resource)
    try:
        answer = await _call(calling.Question("list", resource, words), node.settings.hook_timeout)
    except Error as error:
        return dict.fromkeys(offered, str(error))
    reasons = dict.fromkeys(set(offered) - lent - node.lent(resource), "its plugin no longer lists it")
    reasons |= {d.id: "" if d.healthy else d.reason[:200] or "unhealthy" for d in calling.devices_in(answer)}
    return {name: reasons[name] for name in offered if reasons.get(name)}


def _tell_startd(offline: Mapping[str, Mapping[str, str]]) -> None:
    """Our drop-in includes this file."""
    knobs = ((f"OFFLINE_MACHINE_RESOURCE_{name}", ", ".join(ids)) for name, ids in offline.items())
    text = "".join(f"{knob} = $({knob}) {ids}\n" for knob, ids in knobs)
    if text != (paths.OFFLINE.read_text() if paths.OFFLINE.exists() else ""):
        replace_file(paths.OFFLINE, text.encode(), 0o644)
        run_program("condor_reconfig", "-startd")
