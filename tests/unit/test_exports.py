"""Records on their way from a ledger, through the shared folder, into another ledger."""

import gzip
import itertools
import json
import os
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_docker_net.access_point.folders import Shared
from condor_docker_net.accounting import exports, reports, series, sources
from condor_docker_net.accounting.accounts import Accounts
from condor_docker_net.accounting.ledger import Ledger
from condor_docker_net.accounting.queries import Query, Selection
from condor_docker_net.errors import Error
from condor_docker_net.values import Job, Record, Usage

FORMATS = Path(__file__).with_name("formats")
POINTS = [[0] * 6, [1500, 2**53 + 1, 0, 0, 4096, 10**6]]


def record(number, **changes):
    job = Job(f"ap#{number}.0#5", number, 0, 1, "alice", slot="slot1@ep")
    usage = Usage(network_in=number, memory_peak=100)
    return replace(Record(f"r{number}", job, 1000, number, number + 10.5, usage=usage, series=POINTS), **changes)


def ad(number, **values):
    return reports.checked(reports.AD, reports.of_record(record(number)).run | {"ExitCode": 0} | values)


def read(path, warn=pytest.fail):
    with sources.opened(path, None, warn) as database:
        return list(Query(database, Selection()).runs())


def exported(folder):
    """As any other program would read them."""
    lines = (
        line for path in sorted(folder.glob("*.gz")) for line in gzip.decompress(path.read_bytes()).splitlines()[1:]
    )
    return [json.loads(line)["run"]["ClusterId"] for line in lines]


@pytest.fixture
def shared(tmp_path, monkeypatch):
    monkeypatch.setattr(exports, "BLOCK", 4)
    (tmp_path / "shared").mkdir()
    return tmp_path / "shared"


@pytest.fixture
def node(tmp_path):
    return Ledger(tmp_path / "node")


@pytest.fixture
def accounts(tmp_path):
    (ledger := Accounts(tmp_path / "accounts")).add([])
    return ledger


def test_only_new_records_are_written_and_small_files_become_one(node, shared, accounts):
    importer = Shared(shared, accounts)
    for number in range(1, 7):
        node.write([record(number), record(99, ended=None)], now=0)
        folder, news = exports.export(node, shared)
        assert (news, exports.export(node, shared)[1], importer.read(0).records) == (1, 0, 1)
    assert len(os.listdir(folder)) == 3 and exported(folder) == [1, 2, 3, 4, 5, 6]
    assert read(accounts.path) == read(shared) == read(folder) == read(node.path)
    with sources.opened(accounts.path, None, pytest.fail) as database:
        assert Query(database, Selection()).series(read(shared)[0]) == [("slot1@ep", POINTS)]


def test_a_crash_at_any_step_of_an_export_loses_and_doubles_nothing(shared, crashes):
    for step in crashes:
        (place := crashes.folder / str(step)).mkdir()
        ledger = Ledger(crashes.folder / f"node{step}")
        ledger.write(map(record, (1, 2)), now=0)
        exports.export(ledger, place)
        ledger.write(map(record, range(3, 7)), now=0)
        crashes.during(lambda ledger=ledger, place=place: exports.export(ledger, place))
        assert [run["NetworkIn"] for run in read(place)] in ([1, 2], [1, 2, 3, 4], [1, 2, 3, 4, 5, 6])
        assert exported(exports.export(ledger, place)[0]) == [1, 2, 3, 4, 5, 6]
    assert step > 8


def test_a_damaged_file_is_named_once_and_comes_again_when_it_is_deleted(node, shared, accounts):
    node.write(map(record, range(1, 6)), now=0)
    folder, _ = exports.export(node, shared)
    damaged = min(folder.iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-1])
    outcome = Shared(shared, accounts).read(0)
    assert (outcome.records, outcome.set_aside) == (1, [f"set aside {damaged}: it is torn"])
    assert Shared(shared, accounts).read(0).set_aside == [] and accounts.set_aside() == [(damaged, "it is torn")]
    warnings = []
    assert len(read(shared, warnings.append)) == 1 and str(damaged) in warnings[0]
    damaged.unlink()
    assert exports.export(node, shared)[1] == Shared(shared, accounts).read(0).records == 4
    assert accounts.set_aside() == []


@pytest.mark.skipif(os.geteuid() != 0, reason="needs chown")
def test_a_users_files_in_the_shared_folder_are_not_believed(node, shared, accounts):
    node.write([record(1)], now=0)
    os.chown(exports.export(node, shared)[0], 12345, -1)
    outcome = Shared(shared, accounts).read(0)
    assert outcome.records == 0 and "uid 12345" in outcome.set_aside[0]
    assert read(shared, lambda text: None) == []


def test_retention_reaches_the_ledgers_and_the_exports(node, shared, accounts):
    node.write(map(record, range(1, 7)), now=0)
    folder, _ = exports.export(node, shared)
    assert Shared(shared, accounts).read(since=12).records == 5
    assert (node.prune(before=15), accounts.prune(before=15)) == (4, 3)
    assert exports.export(node, shared)[1] == 0 and exported(folder) == [5, 6]
    assert [run["ClusterId"] for run in read(accounts.path)] == [5, 6]
    node.prune(before=100)
    assert exports.export(node, shared)[1] == 0 and exported(folder) == []
    node.write([record(7)], now=0)
    assert exports.export(node, shared)[1] == 1 and exported(folder) == [7]


def test_a_ledger_from_a_backup_does_not_hide_behind_its_later_exports(node, shared):
    node.write([record(1)], now=0)
    backup = node.path.read_bytes()
    node.write([record(2)], now=0)
    exports.export(node, shared)
    node.path.write_bytes(backup)
    with pytest.raises(Error, match="backup"):
        exports.export(node, shared)


def test_an_access_point_passes_on_its_own_ads_only(shared, accounts):
    accounts.add([ad(1)], own=True)
    accounts.add([ad(2), reports.of_record(record(1)), reports.of_record(record(3))])
    assert exported(exports.export(accounts, shared)[0]) == [1]
    assert Shared(shared, accounts).read(0).records == 0


def test_nodes_overrule_the_ad_and_add_up_in_whatever_order_they_come(tmp_path):
    one = reports.of_record(record(1, gaps="a", details={"NetworkPeakInRate": 5, "NetworkIn_site": 1}))
    other = reports.of_record(record(1, run_id="x", gaps="b", details={"NetworkPeakInRate": 3, "NetworkIn_site": 1}))
    edited = ad(1, NetworkIn=0, NetworkOut=7, NetworkIn_forged=1)
    results = []
    for number, order in enumerate(itertools.permutations([one, other, edited])):
        Accounts(tmp_path / str(number)).add([*order, *order])
        results += read(tmp_path / str(number))
    run = results[0]
    assert results == [run] * 6 and not run.keys() & {"NetworkOut", "NetworkIn_forged"}
    names = "NetworkIn", "NetworkIn_site", "MemoryPeakBytes", "NetworkPeakInRate", "DockerNetGaps", "ExitCode"
    assert [run[name] for name in names] == [2, 2, 100, 5, "a; b", 0]


def test_an_export_and_a_ledger_of_version_1_open_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / "accounts")) as database:
        database.executescript((FORMATS / "accounts-1.sql").read_text())
    ledger = Accounts(tmp_path / "accounts")
    files = [gzip.compress(path.read_bytes()) for path in sorted(FORMATS.glob("export-1-*.jsonl"))]
    assert len(files) == 2 and ledger.add(report for file in files for report in exports.decode(file)) == 0
    (tmp_path / "shared").mkdir()
    for number, file in enumerate(files):
        (tmp_path / f"shared/{number}").write_bytes(file)
    runs = read(tmp_path / "shared")
    assert runs == read(ledger.path) and {run["DockerNetSource"] for run in runs} == {"ad+node"}


WHOLE = exports.encode([reports.of_record(record(1)), ad(2)])
JSON = st.recursive(st.none() | st.floats() | st.integers() | st.text(max_size=3), st.lists, max_leaves=4)


@given(st.integers(0, len(WHOLE) - 1))
def test_a_torn_export_gives_no_record(length):
    with pytest.raises(exports.Damaged):
        exports.decode(WHOLE[:length])


@given(st.sampled_from(["source", "run", "run_id", "series", "NetworkIn", "Owner", "Other", "CompletionDate"]), JSON)
def test_an_export_with_any_value_is_either_refused_or_fit_for_the_ledger(name, value):
    header, line, rest = gzip.decompress(WHOLE).splitlines()
    changed = json.loads(line)
    (changed if name.islower() else changed["run"])[name] = value
    try:
        found = exports.decode(gzip.compress(b"\n".join([header, json.dumps(changed).encode(), rest])))
    except exports.Damaged:
        return
    assert exports.decode(exports.encode(found)) == found
    assert series.unpack(series.pack(found[0].series)) == found[0].series


def test_a_later_version_asks_for_an_upgrade():
    with pytest.raises(exports.Damaged, match=r"version 2.*upgrade"):
        exports.decode(gzip.compress(gzip.decompress(WHOLE).replace(b'"version":1', b'"version":2')))


def test_a_series_stays_bounded_and_even_and_keeps_every_byte_and_the_memory_spike():
    points = []
    for second in range(1, 1001):
        usage = Usage(network_in=1000 * second, memory_peak_anon=10 if second < 333 else 999)
        points = series.extended(points, second, usage, 10)
    steps = [b[series.TIME] - a[series.TIME] for a, b in itertools.pairwise(points)]
    assert len(points) == series.MAX_POINTS and max(steps) <= 2 * 1_000_000 / (series.MAX_POINTS - 1)
    assert set(series.rates(points, series.NETWORK_IN)) == {1000} and points[-1][series.NETWORK_IN] == 10**6
    ((when, *_),) = (point for point in points if point[series.MEMORY] == 999)
    assert 333_000 <= when <= 333_000 + max(steps)
