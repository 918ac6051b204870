"""The plan for PostCmd: has the daemon read the final totals, and keeps the starter waiting until they are sent."""

from ....wire import client
from ....wire.steps import Step, be_patient, complain, step
from .launch import Launch

_PATIENCE_SECONDS = 20
_TIMEOUT_SECONDS = 120


async def plan(launch: Launch) -> list[Step]:
    if launch["stage"] == b"failed":
        return [complain(launch.failure), step("exit", 127)]
    if "patient" not in launch:  # a daemon that refuses is busy, or is about to be replaced
        return be_patient(_TIMEOUT_SECONDS, _TIMEOUT_SECONDS if "refused" in launch else _PATIENCE_SECONDS)
    end = step("exec") if launch["first"] else step("exit", 0)  # the job's own PostCmd
    try:
        await launch.ask(b"finish")
    except client.Unreachable as error:
        # The counters outlive the job: the daemon reads them for the ledger when it is back.
        return [complain(str(error)), end]
    return [end]
