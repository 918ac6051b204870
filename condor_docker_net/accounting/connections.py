"""The connection log: a root-only database that records which job made each of the most recent connections."""

import functools
import hashlib
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_address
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
        (
            "ALTER TABLE connections ADD COLUMN bytes_in INTEGER",
            "ALTER TABLE connections ADD COLUMN bytes_out INTEGER",
            "CREATE TABLE changed_blocks (number INTEGER PRIMARY KEY)",  # since log_copy.py last copied them
        ),
    ),
)
BLOCK = 5000  # connections, by their numbers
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
    counts: tuple[int | None, int | None] = None, None  # bytes into the job and out of it


@dataclass(frozen=True)
class Count:
    """The bytes that a logged connection has carried so far, into the job and out of it."""

    run_id: str
    ends: Ends
    counts: tuple[int, int]


@dataclass(frozen=True)
class Gap:
    since: int
    until: int
    reason: str


@dataclass(frozen=True)
class Target:
    """Where a connection's other end is: in one of the networks or, if `inside` is false, in none of them."""

    networks: Sequence[IPv4Network | IPv6Network]
    port: int | None = None
    inside: bool = True


@dataclass(frozen=True)
class Question:
    """Asks for the connections that may have been open from `begin` to `end`.

    A port alone matches the port that the remote end saw. An address matches any of the three; a pair, either end.
    """

    begin: float
    end: float
    address: bytes | None = None
    port: int | None = None
    to: Target | None = None


def _key(run_id: str, ends: Ends) -> int:
    return int.from_bytes(hashlib.blake2b(repr((run_id, ends)).encode(), digest_size=6).digest())


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path

    def write(
        self, events: Iterable[Connection | Count], gaps: Iterable[Gap], now: int, limit: int, keep_since: float
    ) -> None:
        """Log connections and gaps, and trim the log. An open connection is added once; a `forgotten` one is closed."""
        with FORMAT.writing(self.path) as database:
            runs: dict[str, int] = {}
            changed = {number // BLOCK for event in events if (number := _apply(database, event, runs))}
            database.executemany("INSERT OR IGNORE INTO changed_blocks VALUES (?)", zip(changed))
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

    def find(self, question: Question) -> tuple[list[Connection], list[Gap]]:
        """Return the matching connections, and the log's gaps at that time."""
        FORMAT.upgrade(self.path)
        with FORMAT.reading(self.path) as database:
            return matching(database, question), within(all_gaps(database), question)


def _apply(database: sqlite3.Connection, event: Connection | Count, runs: dict[str, int]) -> int | None:
    """Store one event, and return the number of the connection that it has changed. `runs` gains those with news."""
    key = _key(event.run_id, event.ends)
    number: int | None = next(
        (row[0] for row in database.execute(f"SELECT id FROM connections {_IS_OPEN}", [key])), None
    )
    forgotten = event.forgotten if isinstance(event, Connection) else None
    if number:
        counts = "bytes_in = ifnull(?, bytes_in), bytes_out = ifnull(?, bytes_out)"
        database.execute(
            f"UPDATE connections SET forgotten = ?, {counts} WHERE id = ?", (forgotten, *event.counts, number)
        )
    elif isinstance(event, Connection) and forgotten is None:
        number = insert(database, event, runs, key)
    return number


def insert(database: sqlite3.Connection, one: Connection, runs: dict[str, int], key: int = 0) -> int | None:
    run = runs.get(one.run_id) or runs.setdefault(one.run_id, _run(database, one))
    add = f"INSERT INTO connections (run, opened, forgotten, key, bytes_in, bytes_out, {_ENDS}) VALUES (?{', ?' * 13})"
    return database.execute(add, (run, one.opened, one.forgotten, key, *one.counts, *one.ends)).lastrowid


def select(database: sqlite3.Connection, condition: str, values: Mapping[str, object]) -> Iterator[Connection]:
    columns = (
        f"run_id, global_id, cluster, proc, run_number, owner, slot, opened, forgotten, bytes_in, bytes_out, {_ENDS}"
    )
    query = f"SELECT {columns} FROM connections JOIN runs ON runs.id = run WHERE {condition} ORDER BY opened"
    jobs: dict[str, Job] = {}
    for run_id, name, cluster, proc, number, owner, slot, opened, forgotten, *rest in database.execute(query, values):
        job = jobs.get(run_id) or jobs.setdefault(run_id, Job(name, cluster, proc, number, owner, slot=slot))
        yield Connection(run_id, job, tuple(rest[2:]), opened, forgotten, (rest[0], rest[1]))


def matching(database: sqlite3.Connection, question: Question) -> list[Connection]:
    clauses = ["opened <= :end AND ifnull(forgotten, :end) >= :begin"]
    values: dict[str, object] = {name: getattr(question, name) for name in ("begin", "end", "address", "port")}
    anywhere = ":address IN (address, job_address, remote_address)"
    if question.address and question.port:
        clauses.append(f"port = :port AND {anywhere} OR remote_port = :port AND remote_address = :address")
    elif question.address or question.port:
        clauses.append(anywhere if question.address else "port = :port")
    if to := question.to:

        @functools.cache
        def is_in(packed: bytes) -> bool:
            return any(ip_address(packed) in network for network in to.networks) == to.inside

        database.create_function("is_target", 1, is_in)
        clauses.append("remote_port = ifnull(:to_port, remote_port) AND is_target(remote_address)")
        values["to_port"] = to.port
    return list(select(database, " AND ".join(f"({clause})" for clause in clauses), values))


def all_gaps(database: sqlite3.Connection) -> list[Gap]:
    gaps = [Gap(*row) for row in database.execute("SELECT since, until, reason FROM gaps")]
    (horizon,) = database.execute("SELECT complete_since FROM state").fetchone()
    return gaps + [Gap(0, horizon, "older connections have made room: see DOCKER_NET_WHOIS_CONNECTIONS")] * bool(
        horizon
    )


def within(gaps: Iterable[Gap], question: Question) -> list[Gap]:
    return [gap for gap in gaps if gap.since <= question.end and gap.until >= question.begin]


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
        oldest = f"SELECT DISTINCT id / {BLOCK} FROM connections WHERE id <= ?"
        database.execute(f"INSERT OR IGNORE INTO changed_blocks {oldest}", (last,))
        database.execute("DELETE FROM connections WHERE id <= ?", (last,))
        database.execute("DELETE FROM runs WHERE last_connection <= ?", (last,))
    database.execute("DELETE FROM gaps WHERE id <= (SELECT max(id) FROM gaps) - ?", (_MAX_GAPS,))
