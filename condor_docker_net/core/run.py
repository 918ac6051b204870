"""A run, the parts that it is made of, and the set of all runs. lifecycle.py walks a run through its phases."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar, cast

from .. import attributes, values
from ..errors import CannotServe, Error
from ..logs import log
from ..values import Usage
from . import failures
from .failures import Blame, Failure, StartFailed, Verdict
from .findings import RECENT_SECONDS
from .mailbox import Ended, Mailbox
from .node import Node
from .spec import Phase, RunSpec

_MAX_GAPS = 16

Details = dict[str, int | float | str]
T = TypeVar("T")
P = TypeVar("P", bound="Part")


class Part:
    """One concern of a run, such as its link. Each method does nothing unless the part overrides it.

    The core calls the parts in order, and in reverse for `stop` and `release`. After a crash or a failure it calls a
    method again, so each must do only what is still missing, and save its record before it makes anything.
    """

    name: ClassVar[str]  # its key in the journal
    seconds: ClassVar[float | None] = 150  # the deadline of each call; None if the part bounds all its own waits
    is_lifelong: ClassVar[bool] = False  # it works for as long as the supervisor lives, and not only beside the job
    lingers = False  # it is still counting, so the run's final record must wait even if the job has ended

    @dataclass
    class Record:
        """What the journal keeps for the part. Only the part writes it, and each field has a default."""

    def __init__(self, run: "Run", record: Any) -> None:
        self.run, self.node, self.record = run, run.node, record

    @classmethod
    @functools.cache
    def does(cls, method: str) -> bool:
        """Return whether the part overrides a method. Most calls would do nothing, and are saved."""
        return getattr(cls, method) is not getattr(Part, method)

    async def admit(self, description: str) -> None:
        """Reserve what the run will need, or raise to refuse it. `description` is the job's ad, as plain text."""

    async def start(self, pid: int | None) -> None:
        """Set up all that can be set up by now. `pid` is the process that is about to enter the run, if any."""

    async def resume(self) -> None:
        """Begin again, after a restart of the daemon, whatever lived only in its process."""

    def read(self) -> None:
        """Read the kernel's counters into the record. This runs on the event loop, and must not block."""

    def glance(self) -> None:
        """Read, more often than `read`, the gauges for which the kernel keeps no total."""

    def inspect(self) -> None:
        """Look, less often than `read`, for work that the counters miss."""

    async def stop(self) -> None:
        """End all that could still move a counter. The final reading follows."""

    async def linger(self) -> None:
        """Count on after the final report, and return when `lingers` is false."""

    async def release(self) -> None:
        """Remove all that the part has made. Raise to be called again later."""

    def usage(self) -> Usage:
        """Return the part's share of the run's totals, from its record. The shares are added up."""
        return Usage()

    def details(self) -> Details:
        """Return the attributes that the part adds to the run's record."""
        return {}

    def address(self) -> str | None:
        return None

    @classmethod
    def problems(cls, runs: "Runs") -> Iterable[str]:
        """Return what keeps the node from taking another job. This runs in a thread."""
        return ()

    @classmethod
    def leftovers(cls, runs: "Runs") -> Iterable[Callable[[], None]]:
        """Return, for each thing of this part's kind that belongs to no run, a function that removes it."""
        return ()


@dataclass
class State:
    """What the journal keeps for the run itself. Only the core writes it."""

    spec: RunSpec
    phase: Phase = Phase.ADMITTED
    is_admitted: bool = True  # false for a run that is only announced, and so has only its lifelong parts
    was_let_in: bool = False
    ended: float | None = None
    failure: Failure | None = None
    failed_starts: int = 0  # in a row, by the job's own fault
    gaps: list[str] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)  # for the job's own log, by topic
    findings: dict[str, bool | str] = field(default_factory=dict)  # the attributes that say the same
    usage: Usage = field(default_factory=Usage)
    sampled: float | None = None
    sampled_usage: Usage = field(default_factory=Usage)
    rates: tuple[int, ...] = ()  # in and out, in bytes a second
    peak_rates: tuple[int, ...] = ()
    sampled_classes: dict[str, int] = field(default_factory=dict)  # the totals of classes and staging, by attribute
    class_rates: dict[str, int] = field(default_factory=dict)
    series: list[list[int]] = field(default_factory=list)


class Run:
    def __init__(self, runs: "Runs", state: State, records: Mapping[str, object]) -> None:
        self.runs, self.node, self.state, self.id = runs, runs.node, state, state.spec.id
        self.mailbox = Mailbox(str(self))
        self.report_due, self.reported, self.supervisor_gone = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.helpers: set[asyncio.Task[None]] = set()
        self.sampled_since: float | None = None
        self.has_news = False  # the next sample is to be reported
        self.memory_now = 0
        self.is_staging_out = False  # its job has ended, and the scheduler is sending its output
        self._parts: dict[type[Part], Part] = {}
        self.equip(records)

    def equip(self, records: Mapping[str, object]) -> None:
        """Make the parts anew for the present spec. A lifelong one stays, unless there is a new record for it."""
        for kind in self.runs.kinds:  # one by one, since a part may look at those before it
            if not (kind.is_lifelong and kind in self._parts) or kind.name in records:
                self._parts[kind] = kind(self, records.get(kind.name) or kind.Record())
        self.parts = [part for part in self._parts.values() if self.state.is_admitted or part.is_lifelong]

    def __str__(self) -> str:
        return f"job {self.spec.names[0]}"

    @property
    def spec(self) -> RunSpec:
        return self.state.spec

    @property
    def is_over(self) -> bool:
        return self.state.phase >= Phase.STOPPING

    @property
    def is_blank(self) -> bool:
        """Whether it is only announced, and has nothing to tell."""
        return not self.state.is_admitted and not any(part.details() for part in self.parts)

    @property
    def is_complete(self) -> bool:
        return self.state.ended is not None and not any(part.lingers for part in self.parts)

    def part(self, kind: type[P]) -> P:
        return cast(P, self._parts[kind])

    def amend(self, **changes: Any) -> None:
        """Replace the spec. Only Docker's own options and changes of rate limits do so after admission."""
        self.state.spec, self.has_news = replace(self.spec, **changes), True
        self.save()

    def enter(self, phase: Phase) -> None:
        if phase > self.state.phase:
            log.debug("%s is %s", self, phase.name)
            self.state.phase = phase
            self.save()

    def save(self) -> bool:
        """Write the journal entry, and return whether that worked. If not, the next sample or phase tries again."""
        try:
            self.node.journal.write(self.id, self.state, {part.name: part.record for part in self.parts})
        except OSError as error:
            text = f"the journal in {self.node.journal.folder} could not be written recently: {error.strerror}"
            self.node.warnings.set_for(RECENT_SECONDS, "journal", text)
            return False
        return True

    def add_gap(self, gap: str) -> None:
        """Name, in the job's ad and record, something that the totals lack."""
        gap = gap.encode(errors="replace").decode()
        if gap not in self.state.gaps and len(self.state.gaps) < _MAX_GAPS:
            log.info("%s: %s", self, gap)
            self.state.gaps.append(gap)
            self.has_news = True

    def tell(self, topic: str, text: str, **findings: bool | str) -> None:
        """Tell the job's owner, once for each topic, how the policy has affected the job."""
        if topic not in self.state.notes and len(self.state.notes) < _MAX_GAPS:
            log.info("%s: %s", self, text)
            self.state.notes[topic] = text
            self.state.findings = findings | self.state.findings
            self.save()
            if not self.is_over:  # or the final report has it
                self.report_due.set()

    def record(self) -> values.Record:
        spec, state = self.spec, self.state
        details: Details = dict(zip(attributes.PEAK_RATES, state.peak_rates, strict=False))
        if state.peak_rates:
            details[attributes.BANDWIDTH_USAGE] = round(max(state.peak_rates) * 8 / 10**6, 2)
        if state.failure and state.failure.hold_code:
            details[attributes.HOLD_CODE] = state.failure.hold_code
        details |= {name: value for part in self.parts for name, value in part.details().items()} | state.findings
        address = next(filter(None, (part.address() for part in self.parts)), None)
        place = (spec.started, state.ended, spec.mode, address)
        return values.Record(self.id, spec.job, spec.uid, *place, state.usage, "; ".join(state.gaps), details)

    def spawn(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        """Start a supervised task that is cancelled when the run stops."""
        self.helpers.add(task := self.node.tasks.spawn(name, work))
        task.add_done_callback(self.helpers.discard)

    def post(self, name: str, step: Callable[[], Awaitable[object]]) -> None:
        """Queue a step for the run's task without waiting for it. It is dropped if the run ends first."""

        def check(result: asyncio.Future[object]) -> None:
            if (error := result.exception()) and not isinstance(error, Ended):
                self.node.tasks.report(name, error)

        if not self.mailbox.closed.is_set():
            self.mailbox.call(step).add_done_callback(check)

    async def attempt(self, step: Callable[[], Awaitable[T]]) -> T:
        """Have the run's task perform a step of the job's start. Raises StartFailed if that fails, or has before."""

        async def guarded() -> T:
            try:
                if self.state.failure and self.state.failure.verdict is not Verdict.UNCOUNTED:
                    raise CannotServe(self.state.failure.reason)
                self.enter(Phase.STARTING)
                return await step()
            except Ended:
                raise
            except Exception as error:
                if not isinstance(error, Error | OSError):
                    self.node.tasks.report("a job's start", error)
                raise StartFailed(self.fail(error)) from None

        return await self.mailbox.call(guarded)

    async def start(self, pid: int | None = None) -> None:
        """Start each part in order. Call this in the run's task, each time that the job has come a step further."""
        times = []
        for part in self.parts:
            self.mailbox.check_open()
            began = time.perf_counter()
            await in_time(part, "start", pid)
            if (took := 1000 * (time.perf_counter() - began)) > 0.05:
                times.append(f"{part.name} {took:.2f}")
        log.info("%s is set up, in ms: %s", self, ", ".join(times))

    def let_in(self) -> None:
        """Note that nothing of ours stands between the job and its first instruction any more."""
        self.state.was_let_in = True
        self.enter(Phase.RUNNING)
        self.sample_afresh()

    def sample_afresh(self) -> None:
        """Take a sample now, and go on at the quick pace of a young job."""
        self.sampled_since = time.monotonic()
        self.mailbox.wake()

    def fail(self, error: Exception, blame: Blame | None = None) -> Failure:
        """Record an error and return the failure that is in force. The publisher has the scheduler carry it out."""
        state, node = self.state, self.node
        if state.failure and state.failure.verdict is not Verdict.UNCOUNTED:
            return state.failure
        on_failure = "run" if self.spec.must_start else node.settings.on_failure
        new = failures.decide(error, blame, self.spec, was_let_in=state.was_let_in, on_failure=on_failure)
        if new.gap:
            self.add_gap(new.gap)
        if new.verdict is not Verdict.CARRY_ON:
            log.warning("%s: %s: %s", self, new.verdict, new.reason)
            state.failure = new
            node.failed_starts.refused[new.verdict] += new.at_start
            if new.blame is not Blame.NOBODY:
                count, success = state.failed_starts, self.runs.last_success()
                state.failed_starts = node.failed_starts.note(self.spec.job, count, new.reason, new.blame, success)
            self.save()
            self.sample_afresh()
        return new


async def in_time(part: Part, method: str, *arguments: object) -> None:
    """Call a method of a part, and raise an Error if it outlasts the part's deadline."""
    if not part.does(method):
        return
    try:
        async with asyncio.timeout(part.seconds) as deadline:
            await getattr(part, method)(*arguments)
    except TimeoutError:
        if not deadline.expired():
            raise
        raise Error(f"the {method} of its {part.name} took more than {part.seconds} s") from None


class Runs:
    """All runs that the daemon knows. `kinds` lists the classes of their parts, in the order of starting."""

    def __init__(self, node: Node, kinds: Sequence[type[Part]]) -> None:
        self.node, self.kinds = node, kinds
        self.by_id: dict[str, Run] = {}
        self.by_supervisor: dict[int, Run] = {}  # only admitted runs, while the supervisor lives
        self.on_forget: Callable[[Run], None] = lambda run: None
        self._last_success = 0.0

    def running(self) -> list[Run]:
        return [run for run in self.by_id.values() if run.state.is_admitted and run.state.ended is None]

    def listed(self) -> list[Run]:
        """Return the runs that people are shown: those that are running, and those whose files are on the way."""
        return [run for run in self.by_id.values() if (run.is_staging_out or not run.state.ended) and not run.is_blank]

    def parts(self, kind: type[P]) -> list[P]:
        """Return one part of each run that has not been released, oldest first. Threads may call this."""
        runs = (run for run in list(self.by_id.values()) if run.state.is_admitted or kind.is_lifelong)
        return [run.part(kind) for run in runs if run.state.phase < Phase.RELEASED]

    def find(self, job: str) -> Run:
        """Return the running job that a person means by a name, or raise an Error that says why there is none."""
        name = job.strip()
        found = [run for run in self.running() if name in run.spec.names]
        if not found:
            raise Error(f"no job {name[:100]!r} is running on this node; see condor_docker_net status")
        if found[1:]:
            choices = ", ".join(f"{run.spec.job.global_id} on {run.spec.job.slot}" for run in found[:4])
            raise Error(f"{name} could mean {choices}; give the GlobalJobId or the slot")
        return found[0]

    def last_success(self) -> float:
        """Return when the latest run began that was let in and has not failed to start since."""
        states = (run.state for run in self.by_id.values() if run.state.was_let_in)
        good = (state.spec.started for state in states if not (state.failure and state.failure.at_start))
        return max([self._last_success, *good])

    def forget(self, run: Run) -> None:
        if run.state.was_let_in and not run.state.failure:
            self._last_success = max(self._last_success, run.spec.started)
        self.node.journal.path(run.id).unlink(missing_ok=True)
        del self.by_id[run.id]
        self.on_forget(run)
