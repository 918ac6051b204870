"""The connection log: a root-only database that records which job made each of the most recent connections."""

import hashlib
import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..values import Job
from .database import Format

FORMAT = Format(
    title="connection log",
    knob="DOCKER_NET_LEDGER",
    application_id=0x43444E43,  # "CDNC"
    migrations=(
        (
            "CREATE TABLE runs (id INTEGER PRIMARY KEY, run_id TEXT NOT NULL UNIQUE, global_id TEXT NOT NULL, "
            "cluster INTEGER NOT NULL, proc INTEGER NOT NULL, run_number INTEGER NOT NULL, owner TEXT NOT NULL, "
            "slot TEXT NOT NULL, last_connection INTEGER NOT NULL DEFAULT 0)",
            "CREATE TABLE connections (id INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER NOT NULL, "
            "opened INTEGER NOT NULL, forgotten INTEGER, protocol INTEGER NOT NULL, inbound INTEGER NOT NULL, "
            "job_address BLOB NOT NULL, job_port INTEGER NOT NULL, address BLOB NOT NULL, port INTEGER NOT NULL, "
            "remote_address BLOB NOT NULL, remote_port INTEGER NOT NULL, key INTEGER NOT NULL)",
            "CREATE INDEX open_connections ON connections (key) WHERE forgotten IS NULL",
            # Periods for which the log is incomplete. Losses for one reason within a minute share a row.
            "CREATE TABLE gaps (id INTEGER PRIMARY KEY, since INTEGER NOT NULL, until INTEGER NOT NULL, "
            "reason TEXT NOT NULL)",
            "CREATE TABLE state AS SELECT 0 AS written, 0 AS complete_since",
        ),
    ),
)
_MAX_GAPS = 1000
_IS_OPEN = "WHERE key = ? AND forgotten IS NULL"
_ENDS = "protocol, inbound, job_address, job_port, address, port, remote_address, remote_port"

# The protocol, whether the connection is inbound, and three pairs of address and port: the job's, the job's as the
# remote end sees it, and the remote end's.
Ends = tuple[int, bool, bytes, int, bytes, int, bytes, int]


@dataclass(frozen=True)
class Connection:
    run_id: str
    job: Job
    ends: Ends
    opened: int
    forgotten: int | None = None  # when conntrack dropped it, up to two minutes after it closed


@dataclass(frozen=True)
class Gap:
    since: int
    until: int
    reason: str


def _key(run_id: str, ends: Ends) -> int:
    return int.from_bytes(hashlib.blake2b(repr((run_id, ends)).encode(), digest_size=6).digest())


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, events: Iterable[Connection], gaps: Iterable[Gap], now: int, limit: int, keep_since: float) -> None:
        """Log connections and gaps, and trim the log. An open connection is added once; a `forgotten` one is closed."""
        with FORMAT.writing(self.path) as database:
            runs: dict[str, int] = {}
            for event in events:
                key = _key(event.run_id, event.ends)
                if event.forgotten is not None:
                    database.execute(f"UPDATE connections SET forgotten = ? {_IS_OPEN}", (event.forgotten, key))
                elif not database.execute(f"SELECT 1 FROM connections {_IS_OPEN}", [key]).fetchone():
                    run = runs.get(event.run_id) or runs.setdefault(event.run_id, _run(database, event))
                    add = f"INSERT INTO connections (run, opened, key, {_ENDS}) VALUES (?{', ?' * 10})"
                    database.execute(add, (run, event.opened, key, *event.ends))
            (newest,) = database.execute("SELECT ifnull(max(id), 0) FROM connections").fetchone()
            for run in runs.values():
                database.execute("UPDATE runs SET last_connection = ? WHERE id = ?", (newest, run))
            for gap in gaps:
                longer = "UPDATE gaps SET until = max(until, :until) WHERE reason = :reason AND until >= :since - 60"
                if not database.execute(longer, vars(gap)).rowcount:
                    database.execute("INSERT INTO gaps VALUES (NULL, :since, :until, :reason)", vars(gap))
            database.execute("UPDATE state SET written = ?", (now,))
            _trim(database, newest - limit, keep_since)

    def last_written(self) -> int:
        if not self.path.exists():
            return 0
        with FORMAT.writing(self.path) as database:
            return int(database.execute("SELECT written FROM state").fetchone()[0])

    def find(
        self, begin: float, end: float, address: bytes | None, port: int | None
    ) -> tuple[list[Connection], Sequence[Gap]]:
        """Return the matching connections that may have been open from `begin` to `end`, and the log's gaps then.

        A port alone matches the port that the remote end saw. An address matches any of the three; a pair, either end.
        """
        if address is None:
            ends = "port = :port"
        elif port is None:
            ends = ":address IN (address, job_address, remote_address)"
        else:
            ends = "port = :port AND :address IN (address, job_address, remote_address) "
            ends += "OR remote_port = :port AND remote_address = :address"
        values = {"begin": begin, "end": end, "address": address, "port": port}
        with FORMAT.reading(self.path) as database:
            rows = database.execute(
                f"SELECT run_id, global_id, cluster, proc, run_number, owner, slot, opened, forgotten, {_ENDS} "
                "FROM connections JOIN runs ON runs.id = run "
                f"WHERE opened <= :end AND ifnull(forgotten, :end) >= :begin AND ({ends}) ORDER BY opened",
                values,
            )
            found = [
                Connection(run_id, Job(name, cluster, proc, number, owner, slot=slot), tuple(rest), opened, forgotten)
                for run_id, name, cluster, proc, number, owner, slot, opened, forgotten, *rest in rows
            ]
            query = "SELECT since, until, reason FROM gaps WHERE since <= :end AND until >= :begin"
            gaps = [Gap(*row) for row in database.execute(query, values)]
            (horizon,) = database.execute("SELECT complete_since FROM state").fetchone()
        if horizon >= begin:
            gaps.append(Gap(0, horizon, "older connections have made room: see DOCKER_NET_WHOIS_CONNECTIONS"))
        return found, gaps


def _run(database: sqlite3.Connection, event: Connection) -> int:
    job = event.job
    values = event.run_id, job.global_id, job.cluster, job.proc, job.run_number, job.owner, job.slot
    database.execute("INSERT OR IGNORE INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, 0)", values)
    return int(database.execute("SELECT id FROM runs WHERE run_id = ?", (event.run_id,)).fetchone()[0])


def _trim(database: sqlite3.Connection, last: int, keep_since: float) -> None:
    """Delete the connections up to number `last`, and those that are too old. SQLite reuses their pages."""
    oldest = "SELECT id FROM connections WHERE opened >= ? ORDER BY id LIMIT 1"
    kept = database.execute(oldest, (keep_since,)).fetchone()
    last = max(last, kept[0] - 1) if kept else 1 << 62
    (opened,) = database.execute("SELECT max(opened) FROM connections WHERE id <= ?", (last,)).fetchone()
    if opened is not None:
        database.execute("UPDATE state SET complete_since = max(complete_since, ?)", (opened,))
        database.execute("DELETE FROM connections WHERE id <= ?", (last,))
        database.execute("DELETE FROM runs WHERE last_connection <= ?", (last,))
    database.execute("DELETE FROM gaps WHERE id <= (SELECT max(id) FROM gaps) - ?", (_MAX_GAPS,))
