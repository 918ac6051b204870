"""The node's ledger. The one in formats/ was written by version 1, and must always open whole."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from condor_docker_net.accounting.ledger import Ledger
from condor_docker_net.errors import Error
from condor_docker_net.values import Job, Record, Usage

FORMATS = Path(__file__).with_name("formats")
OPEN = Record("a", Job("ap#1.0#5", 1, 0, 1), 1000, 10.0, usage=Usage(network_in=2**53 + 1))


def query(path, statement):
    with closing(sqlite3.connect(path)) as database:
        return database.executescript(statement) if ";" in statement else database.execute(statement).fetchall()


def test_a_run_is_recorded_once_however_often_it_is_written(tmp_path):
    ledger = Ledger(tmp_path / "new/ledger")
    ledger.write([OPEN], now=11)
    for _ in range(2):
        ledger.write([replace(OPEN, ended=12)], now=13)
    assert ledger.close_abandoned([], "gone") == 0
    assert query(ledger.path, "SELECT ended, network_in, network_out FROM runs") == [(12, 2**53 + 1, None)]


def test_an_abandoned_run_ends_at_its_last_sample(tmp_path):
    ledger = Ledger(tmp_path / "ledger")
    ledger.write([OPEN, replace(OPEN, run_id="b", gaps="one"), replace(OPEN, run_id="known")], now=11)
    assert ledger.close_abandoned(["known"], "gone") == 2
    assert query(ledger.path, "SELECT run_id, ended, gaps FROM runs") == [("a", 11, "gone"), ("b", 11, "one; gone")]


@pytest.mark.parametrize(
    ("script", "cause"),
    [("CREATE TABLE theirs (x);", "another program's"), ("PRAGMA user_version = 99;", "version 99"), (None, "not a d")],
)
def test_a_file_that_is_not_our_ledger_is_named_and_left_alone(tmp_path, script, cause):
    path = tmp_path / "ledger"
    query(path, script) if script else path.write_text("some text " * 20)
    before = path.read_bytes()
    with pytest.raises(Error, match=cause):
        Ledger(path).write([OPEN], now=11)
    assert path.read_bytes() == before


def test_a_version_1_ledger_opens_whole(tmp_path):
    path = tmp_path / "ledger"
    query(path, (FORMATS / "ledger-1.sql").read_text())
    before = query(path, "SELECT * FROM runs")
    Ledger(path).write([replace(OPEN, ended=12)], now=13)
    after = query(path, "SELECT * FROM runs")
    assert before and [row[: len(before[0])] for row in after[:-1]] == before
