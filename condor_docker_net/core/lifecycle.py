"""Admits and recovers runs, and walks each through its phases in a task of its own."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ..errors import BadRequest, Error, Hold
from ..kernel import children
from ..logs import log
from ..values import Job
from . import failures, publisher, sampler
from .failed_starts import ROUNDS
from .journal import CONVERTER, Entry
from .node import Node
from .recorder import Recorder
from .run import Part, Run, Runs, State, in_time
from .scheduler import Scheduler
from .spec import Phase, RunSpec

RETRY_SECONDS = 2


@dataclass(frozen=True)
class Admission:
    spec: RunSpec
    description: str = ""  # the job's ad, for the admin's hooks and device plugins
    gaps: Sequence[str] = ()
    records: Mapping[str, object] = field(default_factory=dict)  # of the scheduler's own parts


class Core(Runs):
    def __init__(self, node: Node, scheduler: Scheduler, kinds: Sequence[type[Part]]) -> None:
        super().__init__(node, kinds)
        self.scheduler, self.recorder = scheduler, Recorder(node)
        self.ended: Counter[str] = Counter()  # since the daemon started: `runs`, `unreported`, and each total's sum
        self.check: asyncio.Task[list[str]] | None = None  # of health; shared, so a hung file system costs one thread

    def announce(self, spec: RunSpec, records: Mapping[str, object]) -> Run:
        """Begin a run that has only its lifelong parts, for a scheduler that works for a job before it describes it."""
        run = self.by_id[spec.id] = Run(self, State(spec, is_admitted=False), records)
        run.save()
        self._begin(run, is_recovered=False)
        return run

    def announced_by(self, supervisor: int) -> Run | None:
        waiting = (run for run in self.by_id.values() if not run.state.is_admitted and not run.mailbox.closed.is_set())
        return next((run for run in waiting if run.spec.supervisor.pid == supervisor), None)

    async def admit(self, job: Job, failed_elsewhere: tuple[int, str], describe: Callable[[], Admission]) -> Run:
        """Begin a run, or raise and leave all as it was. Any error but a BadRequest counts as a failed start."""
        count, cause = self.node.failed_starts.so_far(job, failed_elsewhere)
        try:
            if count >= ROUNDS:
                raise BadRequest(f"the job failed to start {count} times in a row: {cause}", Hold.FAILED_STARTS)
            admission = describe()
            if announced := self.announced_by(admission.spec.supervisor.pid):
                await announced.mailbox.call(partial(self._widen, run := announced, admission, count))
            else:
                run = Run(self, State(admission.spec, failed_starts=count, gaps=[*admission.gaps]), admission.records)
                await self._reserve(run, admission.description, undo=partial(self.forget, run))
        except Exception as error:
            self.note_refusal(job, count, error)
            raise
        log.info("%s of %s is run %s on %s", run, job.owner, run.id, job.slot)
        if not announced:
            self._begin(run, is_recovered=False)
        return run

    def note_refusal(self, job: Job, failed_starts: int, error: Exception) -> None:
        """Count a start that an error has stopped before the run was admitted."""
        starts, is_held = self.node.failed_starts, isinstance(error, BadRequest)
        starts.refused[failures.Verdict.HOLD if is_held else failures.Verdict.REQUEUE] += 1
        if not is_held:
            starts.note(job, failed_starts, str(error), failures.blame_for(error), self.last_success())

    async def _widen(self, run: Run, admission: Admission, failed_starts: int) -> None:
        """Admit a run that was announced. It keeps its id, and is sampled again once it is let in."""

        def become(spec: RunSpec, is_admitted: bool) -> None:
            state.spec, state.is_admitted = spec, is_admitted
            run.equip(admission.records)

        state, before = run.state, run.spec
        become(replace(admission.spec, id=before.id), True)
        await self._reserve(run, admission.description, undo=partial(become, before, False))
        state.failed_starts, state.gaps = failed_starts, [*state.gaps, *admission.gaps]
        run.sampled_since = None if run.spec.mode else time.monotonic()
        run.save()
        self.recorder.add(run)

    async def _reserve(self, run: Run, description: str, undo: Callable[[], None]) -> None:
        self.by_id[run.id] = self.by_supervisor[run.spec.supervisor.pid] = run  # others must see what it reserves
        try:
            for part in run.parts:
                await in_time(part, "admit", description)
            if not run.save():
                raise Error(self.node.warnings["journal"])
        except Exception:
            self.by_supervisor.pop(run.spec.supervisor.pid, None)
            await self._try_each((part for part in reversed(run.parts) if not part.is_lifelong), "release")
            undo()
            raise

    def decode(self, entry: Entry) -> tuple[State, dict[str, object]]:
        """Return a journal entry's state, and its records by the names of their parts."""
        records = {k.name: CONVERTER.structure(entry["parts"].get(k.name, {}), k.Record) for k in self.kinds}
        return CONVERTER.structure(entry["run"], State), dict(records)

    def recover(self) -> None:
        """Take over the runs of an earlier daemon. Each one's task starts at the phase that the journal has."""
        entries = self.node.journal.read(self.scheduler.upgrade, self.decode)
        for state, records in sorted(entries, key=lambda entry: entry[0].spec.started):
            run = self.by_id[state.spec.id] = Run(self, state, records)
            self._begin(run, is_recovered=True)
        log.info("recovered %d runs", len(entries))

    def _begin(self, run: Run, *, is_recovered: bool) -> None:
        supervisor = run.spec.supervisor
        with contextlib.suppress(ProcessLookupError):
            children.on_exit(supervisor.pid, partial(self._supervisor_gone, run))
        if not supervisor.is_alive:  # asked after the pidfd is open, so that this is no successor's
            self._supervisor_gone(run)
        elif run.state.is_admitted:
            self.by_supervisor[supervisor.pid] = run
        if run.is_over:
            run.mailbox.close()
        elif is_recovered:
            run.post("resuming a job", partial(self._try_each, run.parts, "resume"))
        if run.state.was_let_in or run.state.failure or not run.spec.mode:
            run.sample_afresh()
        self.node.tasks.keep("a run's task", partial(self._live, run, self.recorder.add(run)))

    def _supervisor_gone(self, run: Run) -> None:
        """End the run. This stands in for any last request that the scheduler did not make."""
        if self.by_supervisor.get(run.spec.supervisor.pid) is run:
            del self.by_supervisor[run.spec.supervisor.pid]
        run.supervisor_gone.set()
        run.mailbox.close()

    async def _live(self, run: Run, recorded: asyncio.Event) -> None:
        if run.state.phase < Phase.REPORTED:
            publishing = asyncio.create_task(publisher.keep_current(run, self.scheduler))
            try:
                await self._serve(run)
                await self._measure(run)
                await self._report(run, publishing)
            finally:
                publishing.cancel()
        run.reported.set()
        await self._try_each(run.parts, "linger")
        self.recorder.wake()
        await run.supervisor_gone.wait()  # until then it may still use the job's cgroup, container and volumes
        while run.state.phase < Phase.RELEASED:
            causes = "; ".join(await self._try_each(reversed(run.parts), "release"))
            self.node.warnings.set(run.id, causes and f"cannot clean up after {run} yet: {causes}")
            await asyncio.sleep(RETRY_SECONDS) if causes else run.enter(Phase.RELEASED)
        await recorded.wait()
        self.forget(run)

    async def _serve(self, run: Run) -> None:
        """Answer the run's requests and take its samples, until something closes its mailbox."""
        look = sampler.Sampler(run, self.scheduler.report_seconds).look
        while not run.mailbox.closed.is_set():
            await run.mailbox.serve_one(look())
        run.enter(Phase.STOPPING)

    async def _measure(self, run: Run) -> None:
        """Stop every part, so that no counter moves any more, and then read the final totals."""
        if run.state.phase < Phase.MEASURED:
            for helper in run.helpers:
                helper.cancel()
            await asyncio.gather(*run.helpers, return_exceptions=True)
            await self._try_each(reversed(run.parts), "stop")
            sampler.finish(run)
            run.enter(Phase.MEASURED)
            self.recorder.add(run)
            if run.state.is_admitted:
                self.ended.update({name: total or 0 for name, total in vars(run.state.usage).items()}, runs=1)
                log.info("%s ended: %s", run, run.state.usage)

    async def _report(self, run: Run, publishing: asyncio.Task[None]) -> None:
        """Wait until the scheduler has the final totals, or cannot get them."""
        run.report_due.set()
        gone = asyncio.create_task(run.supervisor_gone.wait())
        if not run.supervisor_gone.is_set():
            await asyncio.wait([publishing, gone], return_when=asyncio.FIRST_COMPLETED)
        gone.cancel()
        cause = publishing.exception() if publishing.done() else f"its {run.spec.supervisor_program} has gone"
        if cause and run.state.is_admitted:
            log.warning("%s: its final totals are only in the ledger: %s", run, cause)
            self.ended["unreported"] += 1
        run.enter(Phase.REPORTED)

    async def _try_each(self, parts: Iterable[Part], method: str) -> list[str]:
        """Call a method of every part, whichever fail, and return the failures."""
        causes = []
        for part in parts:
            try:
                await in_time(part, method)
            except Exception as error:
                causes.append(str(error) or repr(error))
                if not isinstance(error, Error | OSError):
                    self.node.tasks.report(f"the {method} of a job's {part.name}", error)
                elif method != "release":  # which has a warning of its own, and would be logged at every try
                    log.error("%s: cannot %s its %s: %s", part.run, method, part.name, error)
        return causes
