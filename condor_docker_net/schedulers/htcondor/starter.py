"""The part of a run that is HTCondor's own: how to reach its starter, and what the job ad said of earlier runs."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from ... import attributes, paths
from ...core import Part, Runs, Verdict, wait_up_to
from ...core.parts import AdminHooks, Ports
from ...kernel import processes
from ...kernel.system import locking
from ...logs import log
from ...values import Usage
from . import chirp, initial_directory
from .collector import host_of
from .endings import Endings
from .job_filters import PARALLEL_UNIVERSE
from .pool_ads import schedd_of
from .route import Route

STARTER, STARTD = "condor_starter", "condor_startd"
_ANSWERS_DURING_OUTPUT_SINCE = (25, 4)  # an earlier starter reads no chirp request while it sends the output
_LONGEST_PAUSE_SECONDS = 15


class Starter(Part):
    name = "htcondor"
    is_lifelong = True
    _is_due = _is_all_due = False  # of the reports after the final one: any, and a whole one
    _is_watched = False  # this daemon has seen the starter alive
    _sender: asyncio.Task[None] | None = None
    is_entering = False  # the wrapper has not yet become the job

    @dataclass
    class Record:
        ad_digest: str = ""  # tells a repeated prepare hook from one for another job
        endpoint: chirp.Endpoint | None = None
        earlier: Usage = field(default_factory=Usage)  # the sums over the job's earlier runs
        start_date: int | None = None  # unlike NumShadowStarts, this stays when a restarted schedd reconnects
        fallback: bool = True  # the access point may lack our drop-in
        stale: list[str] = field(default_factory=list)  # attributes to make undefined unless the run has them now
        directory: str | None = None  # the job's initial one, unless that is HTCondor's scratch directory
        job_pid: int | None = None  # of the wrapper that becomes the job
        unexecutable: str | None = None  # why the prepare hook could not execute the job's program
        chirped: float | None = None  # when live totals were last chirped; None if an earlier release may have
        told: int = 0  # how many of the run's notes are in the job's log
        throttles: list[str] = field(default_factory=list)  # those whose constraint the job met as it started

    record: Record

    def take_as_job(self, pid: int) -> bool:
        """Note that a wrapper is about to become the job. Returns False if the run has a living one already."""
        if self.record.job_pid and processes.birth(self.record.job_pid):
            return False
        self.record.job_pid, self.is_entering = pid, True
        self._watch_directory()
        return True

    def note_hang_up(self, pid: int) -> None:
        """Note that a wrapper has closed its connection, which it does by its exec or after reporting a failure."""
        self.is_entering &= pid != self.record.job_pid

    def note_unexecutable(self, reason: str) -> None:
        self.record.unexecutable = reason
        self.run.save()

    async def admit(self, description: str) -> None:
        self._is_watched = True

    async def stop(self) -> None:
        if self._is_watched and self.run.state.was_let_in:
            self.node.shared(Endings).note(had_finish_step=not self.run.supervisor_gone.is_set())

    async def resume(self) -> None:
        self._is_watched = True
        if self.record.chirped is None:
            self.record.chirped = time.time()
        self._watch_directory()

    def _watch_directory(self) -> None:
        if self.record.directory and self.record.job_pid:
            spec = self.run.spec
            initial_directory.watch(self.record.directory, spec.uid, self.record.job_pid, spec.supervisor.pid)

    @classmethod
    def problems(cls, runs: Runs) -> list[str]:
        hooks = (paths.LIBEXEC / name for name in ("prepare", "wrapper", "finish"))  # or the starter holds each job
        return [f"{h} cannot be executed; run condor_docker_net setup" for h in hooks if not os.access(h, os.X_OK)][:1]

    @classmethod
    def leftovers(cls, runs: Runs) -> list[Callable[[], None]]:
        """Under DOCKER_NET_ENTER = user no file may keep a capability, once the jobs that need it have ended.

        `setup` and a reload write that file before we know the new knob. So leave it while either is at work, and
        remove it here and not in a thread, so that neither can begin between the check and the removal.
        """
        is_needed = runs.node.settings.enter != "user" or any(run.spec.privileged for run in runs.running())
        if not is_needed and paths.ENTER_HELPER.exists() and not runs.node.config_lock.locked():
            try:
                with locking(paths.SETUP_LOCK, wait=False) as is_ours:
                    if is_ours:
                        paths.ENTER_HELPER.unlink()
            except OSError as error:
                log.warning("%s", error)
        return []

    def _goes_by_collector(self) -> bool:
        """Return whether the access point, and not the starter, is to put the run's live totals into the job ad."""
        own, state, job = self.record, self.run.state, self.run.spec.job
        is_ordinary = own.endpoint and own.start_date and not own.fallback and job.universe != PARALLEL_UNIVERSE
        is_live = state.ended is None and not state.failure  # a hold must reach the shadow, with the run that it is for
        # The access point takes a node's word only for slots that bear the node's name.
        is_believed = host_of(job.slot) == self.node.config.effective.get("FULL_HOSTNAME", "").lower()
        is_open = self.node.shared(Route).is_collector(self._schedd, self.run.spec.started, time.time())
        return bool(is_ordinary and is_live and is_believed and is_open)

    @property
    def _schedd(self) -> str:
        return schedd_of(self.run.spec.job.global_id)

    def is_editable(self) -> bool:
        """Return whether the access point may edit the live totals now, without the shadow putting older ones back."""
        chirped, route = self.record.chirped, self.node.shared(Route)
        return (
            self._goes_by_collector() and chirped is not None and route.has_arrived(self._schedd, chirped, time.time())
        )

    @property
    def is_deaf(self) -> bool:
        """Whether the starter has not yet answered the last report of `publish_soon`."""
        return bool(self._sender and not self._sender.done())

    async def linger(self) -> None:
        if self.run.state.is_admitted:
            self.node.tasks.spawn("repeating a job's final report", self._repeat())

    async def _repeat(self) -> None:
        """Send the final report again while the starter lives, which forgets it even if the shadow never got it."""
        began = time.monotonic()
        while True:
            pause = min(max((time.monotonic() - began) / 4, 1), _LONGEST_PAUSE_SECONDS)
            if await wait_up_to(pause, self.run.supervisor_gone):
                return
            self._is_all_due = True
            self.publish_soon()

    def publish_soon(self) -> None:
        """After the final report, send the figures of staging again, or all if that is due; one report at a time."""

        async def send() -> None:
            with contextlib.suppress(OSError):  # the starter has ended
                while self._is_due:
                    send_one = self.publish if self._is_all_due else self._publish_staging
                    self._is_due = self._is_all_due = False
                    await send_one()

        self._is_due = True
        if not self.is_deaf:
            self._sender = self.node.tasks.spawn("reporting a job's output", send())

    async def _publish_staging(self) -> None:
        details, own = self.run.record().details, self.record
        values = {name: value for name, value in details.items() if name.startswith("NetworkStaged")}
        if self._goes_by_collector():
            values = {name: value for name, value in values.items() if name not in attributes.EDITED}
        if own.fallback:
            values |= {attributes.FALLBACK_PREFIX + name: value for name, value in values.items()}
        await self._send({**values, **self.run.state.findings})

    async def _send(self, values: Mapping[str, attributes.Value]) -> None:
        if self.run.state.ended is not None and self.node.config.version < _ANSWERS_DURING_OUTPUT_SINCE:
            # It will not hear of the output, and undefined is better than a figure that lacks it.
            values = {name: None if attributes.STAGED[1] in name else value for name, value in values.items()}
        notes = list(self.run.state.notes.values())
        if self.record.endpoint and (values or notes[self.record.told :]):
            if refused := await chirp.send(self.record.endpoint, values, notes[self.record.told :]):
                self.run.add_gap(f"the starter refused {refused[0]}; run condor_docker_net doctor on the node")
            self.record.told = len(notes)

    async def publish(self) -> None:
        """Send the run's attributes to its starter, which adds them to its next update of the job ad."""
        if not self.run.state.is_admitted:
            return await self._publish_staging() if self.run.state.ended is None else None
        own, state, record, failure = self.record, self.run.state, self.run.record(), self.run.state.failure
        printed = self.run.part(AdminHooks).record.printed
        record = replace(record, details={name: record.details[name] for name in record.details if name not in printed})
        if "NetworkBandwidth" in record.details:  # `throttle` may lift the limit again
            own.stale = sorted({*own.stale, "NetworkBandwidth"})
        extra: dict[str, attributes.Value] = dict.fromkeys(own.stale)
        extra[attributes.HOLD_REASON] = failure.reason if failure and failure.verdict is Verdict.HOLD else None
        extra[attributes.RUN_START] = own.start_date
        extra[attributes.FAILED_STARTS] = (state.failed_starts or None) if failure and failure.at_start else None
        for service, port in self.run.part(Ports).published.items():
            extra[service + attributes.HOST_PORT_SUFFIX] = port if state.ended is None else None
        values: dict[str, attributes.Value]
        values = {self.node.config.chirp_name(name): value for name, value in printed.items()}
        values |= attributes.for_job_ad(record, own.earlier, extra, own.fallback)
        if self._goes_by_collector():
            # Nor may we declare an earlier run's totals this one's, before the access point has replaced them.
            edited = [*attributes.EDITED, *["DockerNetRun", attributes.RUN_START] * (record.job.run_number > 1)]
            values = {name: value for name, value in values.items() if name not in edited}
        else:
            own.chirped = time.time()
        return await self._send(values)
