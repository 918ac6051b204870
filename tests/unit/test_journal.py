"""formats/ has an entry of each version of the journal, and they must always open whole."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_docker_net.core import journal
from condor_docker_net.core.failures import Verdict
from condor_docker_net.core.lifecycle import Core
from condor_docker_net.core.parts import PARTS
from condor_docker_net.core.spec import Phase
from condor_docker_net.errors import Error
from condor_docker_net.schedulers.htcondor.scheduler import HTCondor
from condor_docker_net.schedulers.htcondor.starter import Starter

FORMATS = Path(__file__).with_name("formats")
ONE, TWO = ((FORMATS / f"journal-{version}.json").read_bytes().strip() for version in (1, 2))
KINDS = SimpleNamespace(kinds=(*PARTS, Starter))


def decode(text):
    return journal.decode(text, HTCondor(None).upgrade, lambda entry: Core.decode(KINDS, entry))


def encode(tmp_path, state, records):
    journal.Journal(tmp_path).write("run", state, records)
    return (tmp_path / "run.json").read_bytes()


def leaves(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def test_a_version_1_journal_opens_whole(tmp_path):
    state, records = decode(ONE)
    assert records["link"].link.address.startswith("198.18.") and records["htcondor"].endpoint.port
    assert state.usage.network_in >= 5_000_000 and state.phase is Phase.RUNNING
    assert state.spec.policy.egress[0].ports == ((25, 25),)
    assert records["guests"].by_endpoint["e" * 12].ports[0].outer == 8080
    assert decode(encode(tmp_path, state, records)) == (state, records)


def test_every_value_of_version_1_is_in_version_2(tmp_path):
    """Each in turn is changed, and the entry that is written must then change too."""
    unchanged = encode(tmp_path, *decode(ONE))
    assert set(leaves(json.loads(ONE)["run"])) <= set(leaves(json.loads(unchanged)))
    changes = {"slice": "a.slice", "endpoint": "e", "container_namespace": "/n", "host_address": "10.0.0.1"}
    changes |= {"socket_map": 5, "start_date": 5, "sampled": 5.0, "ended": 5.0, "page_cache_peak": 5}
    changes |= {"refusal": "no", "hold_reason": "no", "stale": ["A"], "gaps": ["a"], "loopback_ports": [5]}
    changes |= {"services": {"a": 5}, "host_ports": {"a": 5}, "earlier_tally": {"a": 5}, "device_stacks": {"a": ["b"]}}
    changes |= {name: {"reads": 5} for name in ("earlier", "earlier_links", "sampled_usage")} | {"device_io": {"a": {}}}
    changes |= {name: not value for name, value in json.loads(ONE)["run"].items() if isinstance(value, bool)}
    del changes["recorded"]  # the ledger ignores a record that it has
    del changes["link_ready"]  # for a vanilla job, namespace_ready implies it
    for name, value in changes.items():
        entry = {"version": 1, "run": json.loads(ONE)["run"] | {name: value}}
        assert encode(tmp_path, *decode(json.dumps(entry))) != unchanged, name


@pytest.mark.parametrize(
    ("flags", "phase", "verdict"),
    [
        ({"connected": False}, Phase.STARTING, None),
        ({"gave_up": True}, Phase.RUNNING, Verdict.UNCOUNTED),
        ({"refusal": "no"}, Phase.RUNNING, Verdict.REQUEUE),
        ({"refusal": "no", "hold_reason": "no"}, Phase.RUNNING, Verdict.HOLD),
        ({"ended": 5.0}, Phase.MEASURED, None),
        ({"ended": 5.0, "cleaned": True}, Phase.RELEASED, None),
    ],
)
def test_the_flags_of_version_1_become_a_phase_and_a_verdict(flags, phase, verdict):
    state, _ = decode(json.dumps({"version": 1, "run": json.loads(ONE)["run"] | flags}))
    assert (state.phase, state.failure and state.failure.verdict) == (phase, verdict)


def test_a_version_2_journal_opens_whole(tmp_path):
    def within(old, new):
        if isinstance(old, list):
            return len(old) == len(new) and all(map(within, old, new))
        return all(within(old[key], new[key]) for key in old) if isinstance(old, dict) else old == new

    assert within(json.loads(TWO), json.loads(encode(tmp_path, *decode(TWO))))


@pytest.mark.parametrize("text", [ONE, TWO])
def test_an_unknown_field_or_part_is_not_damage(text):
    entry = json.loads(text)
    for place in (entry, entry["run"], entry["run"]["usage"], entry.get("parts", {})):
        place["from_a_later_release"] = {"a": 1}
    assert decode(json.dumps(entry)) == decode(text)


@given(st.sampled_from([ONE, TWO]), st.data())
def test_a_torn_journal_entry_is_an_error_that_we_explain(whole, data):
    with pytest.raises(Error, match="damaged"):
        decode(whole[: data.draw(st.integers(0, len(whole) - 1))])


def test_an_entry_of_a_later_version_or_with_a_wrong_type_is_named():
    with pytest.raises(Error, match="version 3"):
        decode(TWO.replace(b'"version": 2', b'"version": 3'))
    with pytest.raises(Error, match="damaged"):
        decode(TWO.replace(b'"uid": 1000', b'"uid": "alice"'))
