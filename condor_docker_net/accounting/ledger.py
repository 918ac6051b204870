"""The node's ledger: one row a run, in SQLite.

`runs` only ever grows. `open_runs` has the latest reading of each run under way, so that a run is accounted
for even if the node loses power.
"""

import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from ..errors import Error
from ..values import Record

APPLICATION_ID = 0x43444E4C  # "CDNL"

# A released migration is never edited. The schema's version, in user_version, is the number applied.
_COLUMNS_1 = """
    run_id TEXT NOT NULL UNIQUE, global_id TEXT NOT NULL, cluster INTEGER NOT NULL, proc INTEGER NOT NULL,
    run_number INTEGER NOT NULL, owner TEXT NOT NULL, uid INTEGER NOT NULL, accounting_group TEXT NOT NULL,
    name TEXT NOT NULL, universe INTEGER NOT NULL, slot TEXT NOT NULL, cpus INTEGER NOT NULL,
    started REAL NOT NULL, ended REAL NOT NULL, mode TEXT, address TEXT,
    network_in INTEGER, network_out INTEGER, packets_in INTEGER, packets_out INTEGER,
    read_bytes INTEGER, write_bytes INTEGER, reads INTEGER, writes INTEGER,
    memory_peak INTEGER, memory_peak_anon INTEGER, gaps TEXT NOT NULL, details TEXT NOT NULL
"""
_MIGRATIONS = (
    (
        f"PRAGMA application_id = {APPLICATION_ID}",
        f"CREATE TABLE runs (id INTEGER PRIMARY KEY AUTOINCREMENT, {_COLUMNS_1})",
        f"CREATE TABLE open_runs ({_COLUMNS_1})",
        "CREATE INDEX runs_by_job ON runs (cluster, proc)",
    ),
)
VERSION = len(_MIGRATIONS)


class Ledger:
    """Each method is one durable transaction, and safe to repeat."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, records: Iterable[Record], now: float) -> None:
        """Add the ended runs for good, and note where the others stand."""
        with self._transaction() as database:
            for record in records:
                row = _row(record, now)
                values = f"({', '.join(row)}) VALUES ({', '.join(':' + column for column in row)})"
                if record.ended is None:
                    database.execute(f"INSERT OR REPLACE INTO open_runs {values}", row)
                else:
                    database.execute(f"INSERT INTO runs {values} ON CONFLICT (run_id) DO NOTHING", row)
                    database.execute("DELETE FROM open_runs WHERE run_id = :run_id", row)

    def close_abandoned(self, known: Collection[str], gap: str) -> int:
        """End each open run that is not among `known` at its last reading. Returns how many."""
        with self._transaction() as database:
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

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Root's alone, since whoever can read a database can also lock it.
            self.path.touch(mode=0o600)
            with closing(sqlite3.connect(self.path, timeout=2, isolation_level=None)) as database:
                self._check_format(database)
                # With a write-ahead log, an admin's long query does not keep records out.
                database.execute("PRAGMA journal_mode = WAL")
                database.execute("PRAGMA synchronous = FULL")
                database.execute("BEGIN IMMEDIATE")
                self._migrate(database)
                yield database
                database.execute("COMMIT")
        except (sqlite3.Error, OSError) as error:
            raise Error(f"cannot write the ledger {self.path}: {error}") from None

    def _check_format(self, database: sqlite3.Connection) -> None:
        (application,) = database.execute("PRAGMA application_id").fetchone()
        if application != APPLICATION_ID and database.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise Error(f"{self.path} is another program's database; point DOCKER_NET_LEDGER elsewhere")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise Error(f"the ledger {self.path} has version {version}, and this release knows {VERSION}; upgrade")

    @staticmethod
    def _migrate(database: sqlite3.Connection) -> None:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        for number, statements in enumerate(_MIGRATIONS[version:], version + 1):
            for statement in (*statements, f"PRAGMA user_version = {number}"):
                database.execute(statement)


def _row(record: Record, now: float) -> dict[str, object]:
    row = vars(record) | vars(record.job) | vars(record.usage) | {"ended": record.ended or now}
    del row["job"], row["usage"]
    return row | {"details": json.dumps(record.details)}
