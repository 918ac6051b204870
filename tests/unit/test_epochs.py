"""Reading and emptying the epoch folder. The files in formats/epochs-* were written by real shadows."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_docker_net.access_point import folders, service, spool
from condor_docker_net.accounting import reports
from condor_docker_net.accounting.accounts import Accounts
from condor_docker_net.errors import Error
from condor_docker_net.schedulers.htcondor import epochs

FORMATS = Path(__file__).with_name("formats")
PLAIN, EVICTED, HELD, NEVER_STARTED = ((FORMATS / f"epochs-25/job.runs.{n}.0.ads").read_bytes() for n in (1, 2, 6, 7))


def runs_of(text):
    return [reports.checked(reports.AD, run).run for run in epochs.parse(text).runs]


def with_lines(text, *lines):
    """Later lines win."""
    head, banner, tail = text.rpartition(b"*** EPOCH")
    return head + "".join(f"{line}\n" for line in lines).encode() + banner + tail


def rows(ledger, columns="ClusterId, DockerNetRun"):
    with closing(sqlite3.connect(ledger.path)) as database:
        return sorted(database.execute(f"SELECT {columns} FROM runs"))


def empty(folder, ledger):
    outcomes = [spool.drain(folder, ledger) for _ in range(2)]
    return sum(outcome.records for outcome in outcomes), [text for outcome in outcomes for text in outcome.set_aside]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "SETTLE_SECONDS", 0)
    return shutil.copytree(FORMATS / "epochs-25", tmp_path / "epochs")


@pytest.fixture
def ledger(tmp_path):
    return Accounts(tmp_path / "ledger")


def test_a_finished_run():
    (run,) = runs_of(PLAIN)
    assert (run["NetworkIn"], run["StagedInBytes"], run["StagedOutBytes"]) == (5006080, 3000193, 1000000)
    assert (run["JobBatchName"], run["AcctGroup"], run["ExitCode"]) == ('a:b "c" \\ é', "physics", 0)
    assert (run["JobCurrentStartDate"], run["CompletionDate"]) == (1798184219, 1798184221)
    assert runs_of(PLAIN.replace(b"\n", b"\r\n")) == [run]


def test_a_run_that_was_cut_short_says_why():
    (evicted,), (held,) = runs_of(EVICTED), runs_of(HELD)
    assert (evicted["VacateReason"], evicted["ExitSignal"]) == ("Job vacated by schedd", 15)
    assert "NetworkIn" not in held and "no totals" in held["DockerNetGaps"] and "nope" in held["VacateReason"]


def test_a_run_that_never_started_inherits_nothing_from_the_one_before():
    (run,) = runs_of(NEVER_STARTED)
    assert run["DockerNetRun"] == 2
    assert not run.keys() & {"NetworkIn", "StagedInBytes", "ResidentSetSize", "ExitCode", "DockerNetState"}


def test_attributes_of_some_runs_are_kept_and_absurd_ones_are_not():
    lines = "NetworkIn_site = 7", "NetworkBandwidth = 1.5", "NetworkOut = -1", 'BlkioReads = "x"', "QDate = 1e30"
    (run,) = runs_of(with_lines(PLAIN, *lines, "NetworkIn = 1 + 1", 'MemoryPeakBytes = real("NaN")'))
    assert (run["NetworkIn_site"], run["NetworkBandwidth"]) == (7, 1.5)
    assert not run.keys() & {"NetworkOut", "BlkioReads", "QDate", "NetworkIn", "MemoryPeakBytes"}


def test_an_ad_cannot_charge_another_owner():
    forged = PLAIN.replace(b'Owner="alice"', b'Owner="bob"') + PLAIN
    assert [run["Owner"] for run in runs_of(forged)] == ["alice"] and epochs.parse(forged).problem


@given(st.integers(0, len(PLAIN) - 1))
def test_a_torn_file_gives_no_part_of_an_ad(length):
    contents = epochs.parse(PLAIN[:length])
    between_ads = length == PLAIN.index(b"\n", PLAIN.index(b"*** SPAWN")) + 1
    assert contents.runs == [] and bool(contents.problem) != between_ads


@given(st.integers(0, len(PLAIN)), st.binary(max_size=20) | st.sampled_from([b'\nTransferInputStats = "\xff"\n']))
def test_damage_is_never_a_traceback(place, rubbish):
    for run in epochs.parse(PLAIN[:place] + rubbish + PLAIN[place:]).runs:
        assert reports.checked(reports.AD, run).run["CompletionDate"]


def test_each_run_goes_in_once_and_the_later_of_two_ads_wins(folder, ledger):
    assert empty(folder, ledger) == (4, []) and os.listdir(folder) == []
    later = with_lines(PLAIN, 'HoldReason = "held at exit"').replace(b"Time=1798184221", b"Time=1798184222")
    for text, news in ((PLAIN + later, 1), (PLAIN, 0), (later, 0)):
        (folder / "job.runs.1.0.ads").write_bytes(text)
        assert empty(folder, ledger) == (news, [])
    assert rows(ledger) == [(1, 1), (2, 1), (6, 1), (7, 2)]
    assert rows(ledger, "ClusterId, VacateReason")[0] == (1, "held at exit")


def test_a_file_that_a_shadow_has_open_is_kept_until_it_has_written(folder, ledger):
    with open(folder / "job.runs.2.0.ads", "ab") as shadow:
        empty(folder, ledger)
        shadow.write(with_lines(EVICTED, "NumShadowStarts = 2"))
    empty(folder, ledger)
    assert (2, 2) in rows(ledger) and os.listdir(folder) == []


def test_rubbish_is_named_and_set_aside_with_its_whole_runs_taken(folder, ledger):
    (folder / "job.runs.1.0.ads").write_bytes(PLAIN + PLAIN[:3000])
    (folder / "job.runs.8.0.ads").write_bytes(bytes(100))
    (folder / os.fsdecode(b"notes\xff")).write_text("mine")
    os.mkfifo(folder / "job.runs.9.0.ads")
    (folder / "job.runs.10.0.ads").symlink_to("/nowhere")
    records, complaints = empty(folder, ledger)
    assert records == 4 and len(complaints) == len(os.listdir(folder / "set-aside")) == 5
    assert any("job.runs.1.0.ads" in text and "torn" in text for text in complaints)
    assert (folder / "set-aside/job.runs.1.0.ads").read_bytes() == PLAIN + PLAIN[:3000]


def test_nothing_is_deleted_while_the_ledger_cannot_be_written(folder, ledger):
    ledger.path.write_text("some text " * 20)
    with pytest.raises(Error, match="cannot write the ledger"):
        empty(folder, ledger)
    assert sorted(os.listdir(folder)) == sorted(os.listdir(FORMATS / "epochs-25"))


def test_a_crash_at_any_step_loses_and_doubles_nothing(folder, crashes):
    for step in crashes:
        copy = shutil.copytree(folder, crashes.folder / f"epochs{step}")
        ledger = Accounts(crashes.folder / f"ledger{step}")
        crashes.during(lambda copy=copy, ledger=ledger: empty(copy, ledger))
        empty(copy, ledger)
        assert rows(ledger) == [(1, 1), (2, 1), (6, 1), (7, 2)] and os.listdir(copy) == []
    assert step > 10


def test_the_sites_own_folder_is_read_and_left_as_it_is(folder, ledger):
    ledger.add([])
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert [folders.read_epochs(folder, ledger, 0).records for _ in range(2)] == [4, 0]
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    (folder / "job.runs.2.0.ads").write_bytes(EVICTED + with_lines(EVICTED, "NumShadowStarts = 2"))
    assert folders.read_epochs(folder, ledger, 0).records == 1


def test_earlier_runs_come_from_a_history_of_many_jobs_and_go_with_retention(tmp_path, ledger, monkeypatch):
    ledger.add([])
    (tmp_path / "history").write_bytes(HELD + PLAIN + EVICTED)
    plan = service.Plan(ledger.path, tmp_path, None, False, tmp_path, retention=86400, terms=None)
    assert [outcome.records for outcome in service.backfill(plan, [tmp_path / "history"] * 2)] == [3, 0]
    monkeypatch.setattr("time.time", lambda: 1798184220 + 86400)
    service.Ingest(plan).prune()
    assert rows(ledger) == [(1, 1), (2, 1)]


def test_htcondor_23_tells_the_staged_bytes_of_a_first_run_only():
    evicted, rerun = runs_of((FORMATS / "epochs-23/job.runs.2.0.ads").read_bytes())
    assert evicted["StagedInBytes"] == 3000256 and evicted["VacateReason"]
    assert (rerun["DockerNetRun"], rerun["ExitCode"]) == (2, 0)
    assert not rerun.keys() & {"StagedInBytes", "StagedOutBytes", "VacateReason", "ExitSignal"}
