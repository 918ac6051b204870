"""The access point's ledger, which every user may read: one row for each run, with the job ad's attribute names."""

import json
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import reports, series
from .database import Format
from .ledger import PRUNED_AT_ONCE
from .reports import Report, Run

FORMAT = Format(
    title="ledger",
    knob="DOCKER_NET_AP_LEDGER",
    application_id=0x43444E41,  # "CDNA"
    public=True,
    patience=30,
    migrations=(
        (
            # `number` orders the ads that this host ingested itself, for export. `details` is JSON.
            """CREATE TABLE runs (
    id INTEGER PRIMARY KEY, CompletionDate INTEGER NOT NULL, JobCurrentStartDate INTEGER NOT NULL,
    Owner TEXT NOT NULL, AcctGroup TEXT, Machine TEXT, DockerNetSource TEXT NOT NULL, DockerNetState TEXT,
    RemoteUserCpu REAL, RemoteSysCpu REAL, AdoptedCpuSeconds REAL, NetworkIn INTEGER, NetworkOut INTEGER,
    BlkioReadBytes INTEGER, BlkioWriteBytes INTEGER, MemoryPeakBytes INTEGER,
    StagedInBytes INTEGER, StagedOutBytes INTEGER,
    ClusterId INTEGER NOT NULL, ProcId INTEGER NOT NULL, DockerNetRun INTEGER NOT NULL, GlobalJobId TEXT NOT NULL,
    JobBatchName TEXT, JobUniverse INTEGER, RemoteHost TEXT, CpusProvisioned INTEGER, MemoryProvisioned INTEGER,
    QDate INTEGER, ExitCode INTEGER, ExitSignal INTEGER, VacateReason TEXT, ResidentSetSize INTEGER,
    NetworkPacketsIn INTEGER, NetworkPacketsOut INTEGER, BlkioReads INTEGER, BlkioWrites INTEGER,
    MemoryPeakAnonBytes INTEGER, NetworkMode TEXT, NetworkAddress TEXT, DockerNetGaps TEXT,
    details TEXT, number INTEGER
)""",
            "CREATE INDEX runs_by_job ON runs (ClusterId, ProcId)",
            "CREATE INDEX runs_by_name ON runs (JobBatchName)",
            "CREATE INDEX runs_by_end ON runs (CompletionDate)",
            "CREATE INDEX runs_by_number ON runs (number) WHERE number IS NOT NULL",
            "CREATE TABLE node_records (run INTEGER NOT NULL, run_id TEXT NOT NULL, slot TEXT, series BLOB)",
            "CREATE INDEX node_records_by_run ON node_records (run)",
            # The files that we read but may not delete. A `problem` sets one aside until its stamp changes.
            # The nodes' bookmarks are here too.
            "CREATE TABLE files (folder TEXT, name TEXT, stamp TEXT NOT NULL, problem TEXT, "
            "PRIMARY KEY (folder, name)) WITHOUT ROWID",
            "CREATE TABLE identity AS SELECT lower(hex(randomblob(4))) AS id, 0 AS last_number",
        ),
    ),
)

# A total that is declared later than the schema goes into `details`, until a migration gives it a column.
_STORED = tuple(name for name in (*reports.TYPES, reports.SOURCE) if f" {name} " in FORMAT.migrations[0][0])
_IS_STORED = frozenset(_STORED)
COLUMNS = ", ".join((*_STORED, "details"))
_FIND = f"SELECT id, number, {COLUMNS} FROM runs WHERE {' AND '.join(f'{name} = ?' for name in reports.KEY)}"
_STORE = f"INSERT OR REPLACE INTO runs (id, number, Machine, {COLUMNS}) VALUES (?{', ?' * (len(_STORED) + 3)})"

Seen = Mapping[str, tuple[str, str | None]]  # by file name: its stamp, and its problem if it has one


def decode(row: Sequence[Any]) -> Run:
    """Build a run from the values of COLUMNS."""
    run = {name: value for name, value in zip(_STORED, row, strict=False) if value is not None}
    return run | json.loads(row[-1]) if row[-1] else run


def take_in(database: sqlite3.Connection, arrivals: Iterable[Report], *, own: bool = False) -> int:
    """Merge reports into the ledger, and return how many changed it. `own` ones get a number, for export."""
    (last_number,) = database.execute("SELECT last_number FROM identity").fetchone()
    news = 0
    for report in arrivals:
        row = database.execute(_FIND, report.key).fetchone()
        row_id, number, known = (row[0], row[1], decode(row[2:])) if row else (None, None, None)
        if row and report.source == reports.NODE:
            repeated = "SELECT 1 FROM node_records WHERE run = ? AND run_id = ?"
            if database.execute(repeated, (row_id, report.run_id)).fetchone():
                continue
        run = reports.merged(known, report)
        if report.source == reports.AD and run == known:
            continue
        news += 1
        if own:
            number = last_number = last_number + 1
        details = {name: value for name, value in run.items() if name not in _IS_STORED}
        text = json.dumps(details, separators=(",", ":")) if details else None
        values = row_id, number, reports.machine(run) or None, *map(run.get, _STORED), text
        row_id = database.execute(_STORE, values).lastrowid
        if report.source == reports.NODE:
            record = row_id, report.run_id, report.run.get("RemoteHost"), series.pack(report.series)
            database.execute("INSERT INTO node_records VALUES (?, ?, ?, ?)", record)
    if own and news:
        database.execute("UPDATE identity SET last_number = ?", (last_number,))
    return news


class Accounts:
    """The access point's ledger at `path`. Each method is one durable transaction, and is safe to repeat."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, arrivals: Iterable[Report], *, own: bool = False, folder: str = "", files: Seen | None = None) -> int:
        """Merge reports, and return how many were new. The stamps of their `files` go into the same transaction."""
        with FORMAT.writing(self.path) as database:
            notes = ((folder, name, *note) for name, note in (files or {}).items())
            database.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?)", notes)
            return take_in(database, arrivals, own=own)

    def runs_of(self, jobs: Iterable[Mapping[str, Any]]) -> list[list[Run]]:
        """Return the runs of each job, in order. A job is given by ClusterId, ProcId and GlobalJobId."""
        names = ("ClusterId", "ProcId", "GlobalJobId")
        query = (
            f"SELECT {COLUMNS} FROM runs WHERE {' AND '.join(f'{name} = ?' for name in names)} ORDER BY DockerNetRun"
        )
        with FORMAT.reading(self.path) as database:
            return [list(map(decode, database.execute(query, [job.get(name) for name in names]))) for job in jobs]

    def ads_of(self, runs: Sequence[Run]) -> list[Run | None]:
        """Return the ledger's version of each run, if its job ad has arrived."""
        described = ([one for one in known if one[reports.SOURCE] != reports.NODE] for known in self.runs_of(runs))
        pairs = zip(runs, described, strict=True)
        return [next((ad for ad in ads if ad["DockerNetRun"] == run["DockerNetRun"]), None) for run, ads in pairs]

    def files(self, folder: str) -> Seen:
        with FORMAT.reading(self.path) as database:
            rows = database.execute("SELECT name, stamp, problem FROM files WHERE folder = ?", (folder,))
            return {name: (stamp, problem) for name, stamp, problem in rows}

    def forget_files(self, folder: str, names: Iterable[str]) -> None:
        with FORMAT.writing(self.path) as database:
            database.executemany("DELETE FROM files WHERE folder = ? AND name = ?", ((folder, name) for name in names))

    def set_aside(self) -> list[tuple[Path, str]]:
        with FORMAT.reading(self.path) as database:
            rows = database.execute("SELECT folder, name, problem FROM files WHERE problem IS NOT NULL")
            return [(Path(folder, name), problem) for folder, name, problem in rows]

    def prune(self, before: float) -> int:
        """Delete up to PRUNED_AT_ONCE runs that ended before the given time, and return how many."""
        with FORMAT.writing(self.path) as database:
            oldest = "SELECT id FROM runs WHERE CompletionDate < ? ORDER BY CompletionDate LIMIT ?"
            ids = database.execute(oldest, (before, PRUNED_AT_ONCE)).fetchall()
            database.executemany("DELETE FROM node_records WHERE run = ?", ids)
            database.executemany("DELETE FROM runs WHERE id = ?", ids)
            return len(ids)

    def extent(self) -> tuple[str, range]:
        """Return the ledger's unique name, and the range of export numbers from the oldest kept to the last given."""
        with FORMAT.reading(self.path) as database:
            name, last = database.execute("SELECT id, last_number FROM identity").fetchone()
            (first,) = database.execute("SELECT min(number) FROM runs WHERE number IS NOT NULL").fetchone()
            return f"ap-{name}", range(first or last + 1, last + 1)

    def reports(self, numbers: range) -> list[Report]:
        with FORMAT.reading(self.path) as database:
            query = f"SELECT {COLUMNS} FROM runs WHERE number >= ? AND number < ? ORDER BY number"
            rows = database.execute(query, (numbers.start, numbers.stop))
            return [reports.checked(reports.AD, decode(row)) for row in rows]
