"""The node's ledger in SQLite. `runs` has final rows; `open_runs` has the latest readings, in case of a power cut."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path

from ..values import Job, Record, Usage
from . import reports, series
from .database import Format, insert
from .reports import Report

_COLUMNS_1 = """
    run_id TEXT NOT NULL UNIQUE, global_id TEXT NOT NULL, cluster INTEGER NOT NULL, proc INTEGER NOT NULL,
    run_number INTEGER NOT NULL, owner TEXT NOT NULL, uid INTEGER NOT NULL, accounting_group TEXT NOT NULL,
    name TEXT NOT NULL, universe INTEGER NOT NULL, slot TEXT NOT NULL, cpus INTEGER NOT NULL,
    started REAL NOT NULL, ended REAL NOT NULL, mode TEXT, address TEXT,
    network_in INTEGER, network_out INTEGER, packets_in INTEGER, packets_out INTEGER,
    read_bytes INTEGER, write_bytes INTEGER, reads INTEGER, writes INTEGER,
    memory_peak INTEGER, memory_peak_anon INTEGER, gaps TEXT NOT NULL, details TEXT NOT NULL
"""
FORMAT = Format(
    title="ledger",
    knob="DOCKER_NET_LEDGER",
    application_id=0x43444E4C,  # "CDNL"
    migrations=(
        (
            f"CREATE TABLE runs (id INTEGER PRIMARY KEY AUTOINCREMENT, {_COLUMNS_1})",
            f"CREATE TABLE open_runs ({_COLUMNS_1})",
            "CREATE INDEX runs_by_job ON runs (cluster, proc)",
            "CREATE INDEX runs_by_end ON runs (ended)",
            "CREATE TABLE series (run_id TEXT PRIMARY KEY, points BLOB NOT NULL)",
            "CREATE TABLE identity AS SELECT lower(hex(randomblob(4))) AS id",
        ),
    ),
)
PRUNED_AT_ONCE = 5000  # so that a finishing job does not wait long for the ledger


class Ledger:
    """The node's ledger at `path`. Each method is one durable transaction, and is safe to repeat."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, records: Iterable[Record], now: float) -> None:
        """Store the final record of each ended run, and the latest reading of each run that is under way."""
        with FORMAT.writing(self.path) as database:
            for record in records:
                row = _row(record, now)
                if points := series.pack(record.series):
                    database.execute("INSERT OR REPLACE INTO series VALUES (?, ?)", (record.run_id, points))
                if record.ended is None:
                    database.execute(f"INSERT OR REPLACE {insert('open_runs', row)}", row)
                else:
                    database.execute(f"INSERT {insert('runs', row)} ON CONFLICT (run_id) DO NOTHING", row)
                    database.execute("DELETE FROM open_runs WHERE run_id = :run_id", row)

    def close_abandoned(self, known: Collection[str], gap: str) -> int:
        """End each open run that is not in `known` at its last reading, with `gap` added. Return how many."""
        with FORMAT.writing(self.path) as database:
            cursor = database.execute("SELECT * FROM open_runs")
            columns = ", ".join(column for column, *_ in cursor.description)
            lost = [{"id": run_id, "gap": gap} for run_id, *_ in cursor.fetchall() if run_id not in known]
            for statement in (
                "UPDATE open_runs SET gaps = ltrim(gaps || '; ' || :gap, '; ')",
                f"INSERT OR IGNORE INTO runs ({columns}) SELECT {columns} FROM open_runs",
                "DELETE FROM open_runs",
            ):
                database.executemany(f"{statement} WHERE run_id = :id", lost)
            return len(lost)

    def prune(self, before: float) -> int:
        """Delete up to PRUNED_AT_ONCE runs that ended before the given time, and return how many."""
        with FORMAT.writing(self.path) as database:
            oldest = "SELECT run_id FROM runs WHERE ended < ? ORDER BY ended LIMIT ?"
            run_ids = database.execute(oldest, (before, PRUNED_AT_ONCE)).fetchall()
            for table in ("runs", "series"):
                database.executemany(f"DELETE FROM {table} WHERE run_id = ?", run_ids)
            return len(run_ids)

    def extent(self) -> tuple[str, range]:
        """Return the ledger's unique name, and the range of record numbers from the oldest kept to the last given."""
        with FORMAT.reading(self.path) as database:
            name, first, last = database.execute(
                "SELECT (SELECT id FROM identity), (SELECT min(id) FROM runs), "
                "ifnull((SELECT seq FROM sqlite_sequence WHERE name = 'runs'), 0)"
            ).fetchone()
            return f"ep-{name}", range(first or last + 1, last + 1)

    def reports(self, numbers: range) -> list[Report]:
        return [reports.of_record(record) for record in self._read("id >= ? AND id < ?", numbers.start, numbers.stop)]

    def last(self) -> tuple[int, str]:
        """Return the number and the run id of the newest record, or 0 and an empty text."""
        with FORMAT.reading(self.path) as database:
            number, run_id = database.execute("SELECT ifnull(max(id), 0), ifnull(run_id, '') FROM runs").fetchone()
            return number, run_id

    def run_id(self, number: int) -> str | None:
        with FORMAT.reading(self.path) as database:
            return next((row[0] for row in database.execute("SELECT run_id FROM runs WHERE id = ?", [number])), None)

    def following(self, number: int, prefix: str, *, newest_first: bool = False) -> Iterator[tuple[int, Report]]:
        """Yield the records after a number whose job's global id begins with `prefix`, each with its number."""
        condition = f"id > ? AND instr(global_id, ?) = 1 ORDER BY id {'DESC' * newest_first}"
        return ((row["id"], reports.of_record(_record(row))) for row in self._rows(condition, (number, prefix), "runs"))

    def ended(self, cluster: int | None = None) -> Iterator[Record]:
        return self._read("1") if cluster is None else self._read("cluster = ?", cluster)

    def during(self, begin: float, end: float) -> list[Record]:
        """Return the runs that were under way at some moment from `begin` to `end`."""
        under_way = [replace(record, ended=None) for record in self._read("started <= ?", end, table="open_runs")]
        ended = self._read("ended >= ? AND started <= ?", begin, end)
        return list({record.run_id: record for record in (*under_way, *ended)}.values())

    def ends(self, run_ids: Iterable[str]) -> dict[str, float]:
        """Return when each of these runs ended, for those that have a final record."""
        with FORMAT.reading(self.path) as database:
            query = "SELECT run_id, ended FROM runs WHERE run_id = ?"
            return dict(row for one in run_ids for row in database.execute(query, [one]))

    def _read(self, condition: str, *values: float, table: str = "runs") -> Iterator[Record]:
        return map(_record, self._rows(condition, values, table))

    def _rows(self, condition: str, values: Sequence[object], table: str) -> Iterator[sqlite3.Row]:
        with FORMAT.reading(self.path) as database:
            database.row_factory = sqlite3.Row
            query = f"SELECT * FROM {table} LEFT JOIN series USING (run_id) WHERE {condition}"
            yield from database.execute(query, values)


def _row(record: Record, now: float) -> dict[str, object]:
    row = vars(record) | vars(record.job) | vars(record.usage) | {"ended": record.ended or now}
    del row["job"], row["usage"], row["series"]
    return row | {"details": json.dumps(record.details)}


def _record(row: sqlite3.Row) -> Record:
    job, usage = ({field.name: row[field.name] for field in fields(part)} for part in (Job, Usage))
    return Record(
        **{name: row[name] for name in ("run_id", "uid", "started", "ended", "mode", "address", "gaps")},
        job=Job(**job),
        usage=Usage(**usage),
        details=json.loads(row["details"]),
        series=series.unpack(row["points"]),
    )
