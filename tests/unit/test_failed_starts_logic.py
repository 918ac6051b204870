from types import SimpleNamespace

import pytest

from condor_docker_net.core import failed_starts
from condor_docker_net.core.failed_starts import FailedStarts
from condor_docker_net.core.failures import Blame


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1e9)
    monkeypatch.setattr(failed_starts, "time", SimpleNamespace(time=lambda: clock.now))
    return clock


def fail(tally, run_number, blame, last_success=0):
    job = SimpleNamespace(global_id="ap#1.0", run_number=run_number)
    return tally.note(job, tally.so_far(job, (0, ""))[0], "why", blame, last_success)


def test_the_pause_doubles_up_to_ten_minutes_and_ends_with_a_start_that_works(clock):
    tally, pauses = FailedStarts(), []
    for number in range(10):
        assert fail(tally, number, Blame.NODE) == 0
        began = clock.now
        while tally.problem:
            fail(tally, 100, Blame.NODE)  # those that had matched before do not lengthen it
            clock.now += 1
        pauses.append(clock.now - began)
    assert pauses == [0, 0, 10, 20, 40, 80, 160, 320, 600, 600]
    fail(tally, 11, Blame.NODE, last_success=clock.now)
    assert not tally.problem


def test_a_jobs_own_failures_never_close_the_node_and_a_release_begins_again(clock):
    tally = FailedStarts()
    assert [fail(tally, number, Blame.JOB) for number in (1, 2, 3, 5, 6)] == [1, 2, 3, 1, 2]
    assert not tally.problem


def test_a_failure_of_unknown_cause_is_the_jobs_only_if_another_job_has_started_since_its_first(clock):
    tally, older = FailedStarts(), clock.now - 1
    assert [fail(tally, number, Blame.UNKNOWN, older) for number in (1, 2)] == [0, 0]
    assert [fail(tally, number, Blame.UNKNOWN, clock.now + 1) for number in (3, 4, 5)] == [1, 2, 3]
    assert not tally.problem
