"""A run's duties to hooks and plugins: taking them on, and seeing them done however the run ends."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ... import admin_hooks
from ...accounting.ledger import Ledger
from ...condor import ads, attributes
from ...errors import CannotServe, Error
from ..node import Node
from ..run import Run
from . import allocating, children, duties, hook_running
from .duties import Duties, Loan

log = logging.getLogger(__name__)

_RETRY_SECONDS = 10


async def take_on(node: Node, run: Run, text: bytes, slot: Any, ad: Any) -> None:
    """Most runs have none, and pay nothing for them."""
    settings = node.settings
    assigned = {name: ads.assigned(name, slot, ad) for name in settings.devices}
    loans = [Loan(name, settings.devices[name], ids) for name, ids in assigned.items() if ids]
    for loan in loans:
        if not set(loan.devices) <= set(node.config.offered(loan.resource)):
            raise CannotServe(f"the slot has a {loan.resource} that is no longer offered; restart the startd")
    if loans or any(admin_hooks.listed(settings.hook_dir, stage) for stage in (admin_hooks.START, admin_hooks.FINISH)):
        job_ad = text.decode(errors="replace")
        owed = Duties(
            run.id, run.uid, run.job, run.started, job_ad, str(settings.hook_dir), settings.hook_timeout, loans
        )
        try:
            await owed.save()
        except Error as error:
            raise CannotServe(str(error)) from None
        run.duties = node.duties[run.id] = owed
    if loans and "ContainerImage" in ad:
        run.add_gap("in an Apptainer container, devices and mounts show only where the site binds them")


def recover(node: Node, runs: list[Run]) -> None:
    found, complaints = duties.load()
    node.warnings.set("duties", "; ".join(complaints))
    for owed in found:
        children.stop_leftover(owed)
        node.duties[owed.run_id] = owed
    for run in runs:
        run.duties = node.duties.get(run.id)
    node.unclaimed = node.duties.keys() - {run.id for run in runs} - node.unreadable


async def after_reboot(node: Node) -> None:
    """Those whose runs the journal no longer has."""
    while node.unclaimed:
        for run_id in sorted(node.unclaimed):
            try:
                await hook_running.finish(node.duties[run_id], await _last_sample(node, node.duties[run_id]))
                await discharge(node, node.duties[run_id])
                node.unclaimed.discard(run_id)
            except (Error, OSError) as error:  # dockerd starts after us
                log.warning("%s", error)
        await asyncio.sleep(_RETRY_SECONDS)


async def _last_sample(node: Node, owed: Duties) -> Mapping[str, attributes.Value]:
    with contextlib.suppress(Error):
        for record in await asyncio.to_thread(Ledger(node.settings.ledger).during, owed.started, owed.started):
            if record.run_id == owed.run_id:
                return attributes.of_run(replace(record, ended=None))  # "running", for it lacks the last bytes
    return {}


async def discharge(node: Node, owed: Duties) -> None:
    """After the finish hooks."""
    await allocating.release(owed)
    owed.path.unlink(missing_ok=True)
    node.duties.pop(owed.run_id, None)
