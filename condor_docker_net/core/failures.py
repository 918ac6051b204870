"""The one place that decides what a failure means for a job: a hold, a return to the queue, or an uncounted run."""

from dataclasses import dataclass
from enum import StrEnum, auto

from ..errors import BadPolicy, BadRequest, CannotServe, Error, Hold
from .spec import RunSpec

NOT_STARTED, NOT_COUNTED = "the job was not started", "nothing was counted"


class QuotaUsed(Error):
    """The job has used its quota, and the admin wants such a job held."""


class AddressLost(Error):
    """The job's DHCP lease has ended, so its address may now be another host's."""


class DeviceBroken(CannotServe):
    """A device keeps failing. It goes offline, so neither the job nor the rest of the node has to suffer."""


class Verdict(StrEnum):
    HOLD = auto()
    REQUEUE = auto()
    UNCOUNTED = auto()  # the job runs without us, as DOCKER_NET_ON_FAILURE = run asks
    CARRY_ON = auto()  # nothing changes but the gap


class Blame(StrEnum):
    """Against whom a failed start counts; see failed_starts.py."""

    JOB = auto()
    NODE = auto()
    UNKNOWN = auto()  # such as an admin's hook that refuses: the job's, if other jobs start meanwhile
    NOBODY = auto()


@dataclass(frozen=True)
class Failure:
    verdict: Verdict
    reason: str
    gap: str = ""
    blame: Blame = Blame.NOBODY
    at_start: bool = True
    hold_code: int = 0


class StartFailed(Error):
    """Raised to the request that was starting a job. The failure has already been recorded in the run."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.failure = failure


def blame_for(error: Exception) -> Blame:
    kinds = (
        (BadRequest, Blame.JOB),
        (DeviceBroken, Blame.NOBODY),
        (BadPolicy, Blame.NODE),
        (CannotServe, Blame.UNKNOWN),
    )
    return next((blame for kind, blame in kinds if isinstance(error, kind)), Blame.NODE)


def decide(error: Exception, blame: Blame | None, spec: RunSpec, *, was_let_in: bool, on_failure: str) -> Failure:
    """Decide what becomes of a job after an error. A caller that knows whose fault it was passes `blame`."""
    reason, blame = str(error).encode(errors="replace").decode() or repr(error), blame or blame_for(error)
    match error:
        case QuotaUsed() if spec.can_be_held:
            return Failure(Verdict.HOLD, reason, at_start=False, hold_code=Hold.QUOTA_USED.value)
        case QuotaUsed():
            gap = "the job was cut off at its quota, not held: its access point takes no such request from us"
            return Failure(Verdict.CARRY_ON, reason, gap, at_start=False)
        case AddressLost():
            return Failure(Verdict.REQUEUE, reason, f"the job was evicted: {reason}", at_start=False)
        case BadRequest() if spec.can_be_held or spec.is_container:  # a container is held by making Docker fail
            return Failure(Verdict.HOLD, reason, f"{NOT_STARTED}: {reason}", hold_code=error.code.value)
        case BadRequest() | CannotServe():
            return Failure(Verdict.REQUEUE, reason, f"{NOT_STARTED}: {reason}", blame)
    gap = f"{'not all was counted' if was_let_in else NOT_COUNTED}: {reason}"
    if on_failure == "run":
        return Failure(Verdict.UNCOUNTED, reason, gap)
    return Failure(Verdict.REQUEUE, reason, gap, blame)
