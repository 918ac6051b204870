"""What the daemon tells the startd's cron job about each slot."""

import asyncio
import weakref
from types import SimpleNamespace

import pytest

from condor_docker_net.schedulers.htcondor import node_verbs
from condor_docker_net.values import Job, Usage


@pytest.fixture(autouse=True)
def no_slot_is_known(monkeypatch):
    monkeypatch.setattr(node_verbs, "_shown", {})


def running(proc, slot, received):
    spec = SimpleNamespace(job=Job(f"ap#7.{proc}#1", 7, proc, 1, slot=slot))
    return SimpleNamespace(spec=spec, usage=Usage(network_in=received), rates=(0, 0), sampled=100.0)


def shown(*states):
    core = SimpleNamespace(running=lambda: [SimpleNamespace(state=state) for state in states])
    _, *texts = asyncio.run(node_verbs.slots(core, None))[1]
    pairs = zip(texts[::2], texts[1::2], strict=True)
    return {slot.decode(): dict(line.split(" = ") for line in text.decode().splitlines()) for slot, text in pairs}


def test_a_slot_follows_its_job_and_is_blank_between_jobs():
    other = running(0, "slot1_2", 9)
    steps = [running(1, "slot1_1", 5)], [running(1, "slot1_1", 6)], [], [running(2, "slot1_1", 6)]
    answers = [shown(*states, other) for states in steps]
    seen = [(answer["slot1_1"]["DockerNetJob"], answer["slot1_1"]["NetworkIn"]) for answer in answers]
    assert seen == [('"7.1"', "5"), ('"7.1"', "6"), ("undefined", "undefined"), ('"7.2"', "6")]
    assert all(answer["slot1_2"]["NetworkIn"] == "9" for answer in answers)


def test_nothing_is_kept_of_a_job_that_has_gone():
    state = running(1, "slot1_1", 5)
    job = weakref.ref(state.spec.job)
    shown(state)
    del state
    shown()
    assert job() is None
