"""A run's life, with the real core, journal and ledger, and with parts and a scheduler that fail on command."""

import asyncio
import contextlib
import itertools
import sqlite3
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_docker_net.accounting.ledger import Ledger
from condor_docker_net.cgroups.layout import Layout
from condor_docker_net.core import failures, lifecycle, publisher, recorder, tasks
from condor_docker_net.core.failures import Blame, StartFailed, Verdict
from condor_docker_net.core.journal import Journal
from condor_docker_net.core.lifecycle import Admission, Core
from condor_docker_net.core.mailbox import Ended
from condor_docker_net.core.node import Node
from condor_docker_net.core.run import Part
from condor_docker_net.core.spec import RunSpec
from condor_docker_net.errors import BadRequest, CannotServe, Error
from condor_docker_net.kernel import children, processes
from condor_docker_net.settings.config import Config
from condor_docker_net.settings.knobs import Settings
from condor_docker_net.values import Job, Usage

PARTS = ("first", "second", "third")
METHODS = ("admit", "start", "resume", "read", "stop", "release")
SINKS = (("journal", "write"), ("ledger", "write"), ("scheduler", "publish"))
WORK, LAST_BYTES = 1000, 7  # what each part counts while the job runs, and while it is being stopped


class Crash(SystemExit):
    """asyncio lets this through every task, and stops its loop."""


class World:
    """All that outlives a daemon: the kernel, the scheduler and the disk.

    `faults` has, for the nth call of a step, what goes wrong and whether that comes after the step's effect.
    """

    def __init__(self, folder, faults, jobs=2):
        self.folder, self.faults = Path(folder), faults
        self.calls, self.met, self.history = Counter(), [], []
        self.things = {}  # by run and part: what its counter says
        self.supervisors = dict.fromkeys(range(1, jobs + 1), lambda: None)  # by pid: whom to tell of its exit
        self.worked, self.ads, self.requeued, self.journalled = set(), {}, set(), set()
        self.numbers, self.is_down = itertools.count(), False

    @contextlib.contextmanager
    def step(self, *step):
        """Yields whether the step is to hang."""
        if self.is_down:
            raise asyncio.CancelledError  # a dead daemon does nothing more
        self.calls[step] += 1
        kind, is_late = self.faults.get((*step, self.calls[step]), (None, False))
        if kind:
            self.met.append((*step, kind))
        if not is_late:
            self._strike(kind)
        yield kind == "stall"
        self._strike(kind)

    def _strike(self, kind):
        self.is_down |= kind == "crash"
        if error := {"fail": OSError(5, "no"), "bug": KeyError("bug"), "crash": Crash()}.get(kind):
            raise error

    def ledger(self, table):
        with contextlib.closing(sqlite3.connect(self.folder / "ledger")) as database:
            return database.execute(f"SELECT run_id, network_in FROM {table} ORDER BY run_id").fetchall()


def part_of(world, part_name):
    class Fake(Part):
        name, seconds = part_name, 0.05

        @dataclass
        class Record:
            counted: int = 0

        async def _do(self, method, effect):
            with world.step(self.name, method) as hangs:
                world.history.append((self.run.id, method, self.name))
                effect(self.run.id, self.name)
                if hangs:
                    await asyncio.Event().wait()

        async def admit(self, description):
            await self._do("admit", lambda *key: None)

        async def start(self, pid):
            await self._do("start", lambda *key: world.things.setdefault(key, 0))

        async def resume(self):
            await self._do("resume", lambda *key: None)

        def read(self):
            with world.step(self.name, "read"):
                self.record.counted = world.things[self.run.id, self.name]

        def usage(self):
            return Usage(network_in=self.record.counted)

        async def stop(self):
            await self._do("stop", lambda *key: world.things.get(key) and world.things.update({key: WORK + LAST_BYTES}))

        async def release(self):
            await self._do("release", lambda *key: world.things.pop(key, None))

    return Fake


class FakeScheduler:
    def __init__(self, world):
        self.world, self.upgrade = world, None

    def report_seconds(self):
        return 0

    async def publish(self, run):
        with self.world.step("scheduler", "publish"):
            self.world.ads[run.id] = run.record()

    def requeue(self, run):
        self.world.requeued.add(run.id)


def spec_of(run_id, pid=1, **fields):
    """The job has no cluster and proc of its own."""
    job, supervisor = Job(f"task-{pid}", 0, 0, 1), processes.Process(pid, 1)
    return RunSpec(run_id, (f"task-{pid}",), job, 1000, supervisor, "shepherd", 1.0, "/job", "nat", **fields)


async def supervise(world, core, pid):
    """What a job's hooks do. They ask again after the daemon's restart."""
    spec = spec_of(f"{next(world.numbers):010x}", pid)
    try:
        run = core.by_supervisor.get(pid) or await core.admit(spec.job, (0, ""), lambda: Admission(spec))
    except (Error, OSError, KeyError):
        run = None
    if run:
        try:
            if run.id not in world.worked:
                await run.attempt(run.start)
                run.let_in()
                world.worked.add(run.id)
                world.things.update(dict.fromkeys(((run.id, name) for name in PARTS), WORK))
                await asyncio.sleep(0)
        except StartFailed:
            while run.id not in world.requeued:
                await asyncio.sleep(0.001)
        except Ended:
            pass
        run.mailbox.close()
        await run.reported.wait()
    world.supervisors.pop(pid)()


def daemon(world):
    node = Node(Layout({}), world.folder)
    node.config, node.settings = Config({"KNOB": "set"}), Settings(ledger=world.folder / "ledger")
    core = Core(node, FakeScheduler(world), [part_of(world, name) for name in PARTS])
    core.recover()
    node.tasks.keep("ledger", core.recorder.keep_writing)
    return core


async def live(world):
    core = daemon(world)
    async with asyncio.timeout(60):  # only a run that is stuck for good gets this far
        await asyncio.gather(*(supervise(world, core, pid) for pid in list(world.supervisors)))
        while core.by_id:
            await asyncio.sleep(0.001)
    return core


@contextlib.contextmanager
def world_with(faults, **options):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, pytest.MonkeyPatch.context() as patch:
        world, write_journal, write_ledger = World(folder, faults, **options), Journal.write, Ledger.write

        def on_exit(pid, callback):
            if pid not in world.supervisors:
                raise ProcessLookupError
            world.supervisors[pid] = callback

        def journal(self, run_id, *arguments):
            with world.step("journal", "write"):
                write_journal(self, run_id, *arguments)
                world.journalled.add(run_id)

        def ledger(*arguments):
            with world.step("ledger", "write"):
                write_ledger(*arguments)

        patch.setattr(children, "on_exit", on_exit)
        patch.setattr(processes, "birth", lambda pid: 1 if pid in world.supervisors else None)
        patch.setattr(Journal, "write", journal)
        patch.setattr(Ledger, "write", ledger)
        patch.setattr(publisher, "RETRY_SECONDS", (0.001,) * 5)
        for module, name in ((lifecycle, "RETRY_SECONDS"), (recorder, "RETRY_SECONDS"), (tasks, "RESTART_SECONDS")):
            patch.setattr(module, name, 0.001)
        yield world


def run_to_the_end(world):
    """Returns the last daemon."""
    while True:
        world.is_down = False
        with contextlib.suppress(Crash):
            return asyncio.run(live(world))


def assert_sound(world):
    recorded = dict(world.ledger("runs"))
    assert world.things == {} and list(world.folder.glob("*.json")) == [] and world.ledger("open_runs") == []
    assert world.worked | world.requeued <= recorded.keys() <= world.journalled
    spoiled = {method for _, method, kind in world.met if kind != "crash"}
    for run_id in world.worked:
        if not spoiled & {"read", "stop", "write"}:
            assert recorded[run_id] == len(PARTS) * (WORK + LAST_BYTES)
        if ("journal", "write") not in {fault[:2] for fault in world.met if fault[2] != "crash"}:
            assert world.ads[run_id].ended and world.ads[run_id].usage.network_in == recorded[run_id]


STEPS = [*itertools.product(PARTS, METHODS), *SINKS]
KINDS = ("fail", "bug", "stall", "crash")


def is_possible(step, kind):
    """Only our own parts have bugs here. A sink's hang is tested on its own below."""
    return step not in SINKS or kind in ("fail", "crash")


@pytest.mark.parametrize(("step", "kind"), [pair for pair in itertools.product(STEPS, KINDS) if is_possible(*pair)])
def test_each_single_fault_leaves_one_record_for_each_run_and_nothing_else(step, kind):
    restart = {("third", "start", 1): ("crash", True)} if step[1] == "resume" else {}
    for is_late in (False, True):
        with world_with(restart | {(*step, 1): (kind, is_late)}) as world:
            run_to_the_end(world)
            assert (*step, kind) in world.met
            assert_sound(world)


FAULTS = st.tuples(st.sampled_from(STEPS), st.integers(1, 6), st.sampled_from(KINDS), st.booleans())


@given(st.lists(FAULTS.filter(lambda fault: is_possible(fault[0], fault[2])), max_size=5))
def test_so_does_any_mix_of_faults(faults):
    with world_with({(*step, nth): (kind, is_late) for step, nth, kind, is_late in faults}) as world:
        run_to_the_end(world)
        assert_sound(world)


def test_teardown_runs_in_reverse_and_tries_every_part():
    with world_with({("third", "stop", 1): ("fail", False), ("second", "release", 1): ("bug", False)}, jobs=1) as world:
        run_to_the_end(world)
    calls = [f"{method} {name}" for _, method, name in world.history if method != "admit"]
    assert ", ".join(calls) == (
        "start first, start second, start third, stop second, stop first, release third, release first, "
        "release third, release second, release first"
    )


def test_the_final_ad_does_not_wait_for_a_ledger_that_hangs():
    async def scene(world):
        core, release = daemon(world), asyncio.Event()
        write = core.recorder._write
        core.recorder._write = lambda *arguments, **options: after(release, write(*arguments, **options))
        await supervise(world, core, 1)
        assert [ad.ended is not None for ad in world.ads.values()] == [True] and core.recorder.waiting == 1
        release.set()
        while core.by_id:
            await asyncio.sleep(0.001)

    async def after(event, work):
        await event.wait()
        await work

    with world_with({}, jobs=1) as world:
        asyncio.run(scene(world))
        assert_sound(world)


@pytest.mark.parametrize(("failures_in_a_row", "lost"), [(5, 0), (100, 1)])
def test_a_final_update_is_retried_and_its_loss_is_logged_and_counted(caplog, failures_in_a_row, lost):
    faults = {("scheduler", "publish", nth + 1): ("fail", False) for nth in range(failures_in_a_row)}
    with world_with(faults, jobs=1) as world:
        core = run_to_the_end(world)
        assert (core.ended["unreported"], len(world.ads), len(world.ledger("runs"))) == (lost, 1 - lost, 1)
    assert caplog.text.count("only in the ledger") == lost


def test_a_task_that_raises_is_started_again_counted_and_shown():
    async def scene():
        node, results = Node(Layout({}), Path()), iter([1, 0])
        await node.tasks.keep("dividing", lambda: asyncio.sleep(0, 1 / (1 - next(results))))
        return node

    with world_with({}):
        node = asyncio.run(scene())
    assert node.tasks.failures == 1 and "dividing failed recently: ZeroDivisionError" in str(node.warnings)


@pytest.mark.parametrize(
    ("error", "can_be_held", "on_failure", "verdict", "blame"),
    [
        (BadRequest("x"), True, "run", Verdict.HOLD, Blame.NOBODY),
        (BadRequest("x"), False, "run", Verdict.REQUEUE, Blame.JOB),
        (CannotServe("x"), True, "run", Verdict.REQUEUE, Blame.UNKNOWN),
        (failures.DeviceBroken("x"), True, "run", Verdict.REQUEUE, Blame.NOBODY),
        (failures.AddressLost("x"), True, "run", Verdict.REQUEUE, Blame.NOBODY),
        (failures.QuotaUsed("x"), True, "idle", Verdict.HOLD, Blame.NOBODY),
        (failures.QuotaUsed("x"), False, "idle", Verdict.CARRY_ON, Blame.NOBODY),
        (KeyError("x"), True, "idle", Verdict.REQUEUE, Blame.NODE),
        (OSError("x"), True, "run", Verdict.UNCOUNTED, Blame.NOBODY),
    ],
)
def test_only_a_jobs_own_request_holds_it_and_only_our_own_fault_lets_it_run_uncounted(
    error, can_be_held, on_failure, verdict, blame
):
    spec = replace(spec_of("0"), can_be_held=can_be_held)
    failure = failures.decide(error, None, spec, was_let_in=False, on_failure=on_failure)
    assert (failure.verdict, failure.blame) == (verdict, blame)
