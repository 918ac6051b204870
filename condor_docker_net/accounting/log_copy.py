"""Keeps a copy of the connection log in small files, which a scheduler can serve to its administrators, and reads it.

Each file has one block of connections. An index says which time each block covers, so a reader fetches only a few.
"""

import contextlib
import os
import shutil
import sqlite3
import time
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cattrs

from ..kernel.system import replacing
from ..values import Job
from . import connections, packing, whois
from .connections import BLOCK, FORMAT, Connection, Gap, Log, Question
from .ledger import Ledger

INDEX = "connections"  # a block's file has this name, a dot and its number
VERSION = 1
_HEARTBEAT_SECONDS = 60
_IN_BLOCK = "connections.id BETWEEN :first AND :last"
_ROWS = (
    "SELECT run_id, opened, forgotten, bytes_in, bytes_out, protocol, inbound, hex(job_address), job_port, "
    "hex(address), port, hex(remote_address), remote_port "
    f"FROM connections JOIN runs ON runs.id = run WHERE {_IN_BLOCK} ORDER BY opened"
)


@dataclass(frozen=True)
class Block:
    since: int
    until: int | None  # None while any of its connections is open
    running: list[str]  # the ids of its runs that have not ended


@dataclass
class Index:
    version: int = VERSION
    blocks: dict[int, Block] = field(default_factory=dict)
    gaps: list[Gap] = field(default_factory=list)
    classes: dict[str, list[str]] = field(default_factory=dict)  # the networks of the node's traffic classes
    written: int = field(default=0, compare=False)

    def covering(self, question: Question) -> list[int]:
        spans = ((number, block.since, block.until or question.end) for number, block in self.blocks.items())
        return sorted(number for number, since, until in spans if since <= question.end and until >= question.begin)


def read_index(content: bytes) -> Index:
    """Raises a ValueError if the content is no index of this version."""
    value = packing.unpack(content)
    if not isinstance(value, dict) or value.get("version") != VERSION:
        raise ValueError("it has a format that this release does not know")
    try:
        return cattrs.structure(value, Index)
    except cattrs.BaseValidationError:
        raise ValueError("it is damaged") from None


def update(folder: Path, owner: int, log: Log, ledger: Ledger, classes: Mapping[str, Sequence[str]]) -> None:
    """Copy the blocks that have changed. Only `owner` may read the files. The log must not be written meanwhile."""
    old, now = Index(), int(time.time())
    with contextlib.suppress(OSError, ValueError):
        old = read_index((folder / INDEX).read_bytes())
    ended = ledger.ends({run_id for block in old.blocks.values() for run_id in block.running})
    with FORMAT.reading(log.path) as database:
        marked = {number for (number,) in database.execute("SELECT number FROM changed_blocks")}
        ends = "SELECT (SELECT min(id) FROM connections), (SELECT max(id) FROM connections)"
        first, last = database.execute(ends).fetchone()
        new = Index(VERSION, {}, connections.all_gaps(database), {name: [*nets] for name, nets in classes.items()}, now)
        folder.mkdir(0o755, exist_ok=True)
        for number in range(first // BLOCK, last // BLOCK + 1) if first else ():
            known = old.blocks.get(number)
            if known and number not in marked and ended.keys().isdisjoint(known.running):
                new.blocks[number] = known
            else:
                new.blocks[number] = _write_block(folder / f"{INDEX}.{number}", owner, database, number, ledger)
    if new != old or abs(now - old.written) >= _HEARTBEAT_SECONDS:
        _write(folder / INDEX, owner, cattrs.unstructure(new))
        for path in folder.glob(f"{INDEX}.*"):
            if path.suffix[1:] not in map(str, new.blocks):
                path.unlink()
    if marked:
        with FORMAT.writing(log.path) as database:
            database.execute("DELETE FROM changed_blocks")


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _write(path: Path, owner: int, value: object) -> None:
    with replacing(path, 0o400) as file:
        os.fchown(file.fileno(), owner, -1)
        file.write(packing.pack(value, zlib.Z_BEST_SPEED))


def _write_block(path: Path, owner: int, database: sqlite3.Connection, number: int, ledger: Ledger) -> Block:
    """Copy one block. A busy node does so every few seconds, so the rows go from SQLite to JSON as they are."""
    limits = {"first": number * BLOCK, "last": (number + 1) * BLOCK - 1}
    rows = database.execute(_ROWS, limits).fetchall()
    ours = f"connections.id IN (SELECT min(id) FROM connections WHERE {_IN_BLOCK} GROUP BY run)"
    jobs = {one.run_id: [*vars(one.job).values()] for one in connections.select(database, ours, limits)}
    ends = ledger.ends(jobs)
    _write(path, owner, {"jobs": jobs, "ends": ends, "rows": rows})
    span = f"SELECT ifnull(min(opened), 0), ifnull(max(forgotten), 1) FROM connections WHERE {_IN_BLOCK}"
    since, until = database.execute(span, limits).fetchone()
    for one in connections.select(database, f"{_IN_BLOCK} AND forgotten IS NULL", limits):
        if (end := whois.cut_off(one, ends)) is None:
            return Block(since, None, sorted(jobs.keys() - ends))
        until = max(until, int(end) + 1)
    return Block(since, until, sorted(jobs.keys() - ends))


def matches(content: bytes, question: Question) -> list[whois.Match]:
    """Return the matches in one block. Raises a ValueError if it is damaged."""
    try:
        block = packing.unpack(content)
        jobs = {run_id: cattrs.structure_attrs_fromtuple(values, Job) for run_id, values in block["jobs"].items()}
        with contextlib.closing(sqlite3.connect(":memory:")) as database:
            FORMAT.migrate(database)
            runs: dict[str, int] = {}
            for row in block["rows"]:
                connections.insert(database, _connection(row, jobs), runs)
            return whois.of_connections(connections.matching(database, question), block["ends"], question)
    except (LookupError, TypeError, AttributeError, OverflowError, sqlite3.Error):
        raise ValueError("it is damaged") from None


def _connection(row: Sequence[Any], jobs: Mapping[str, Job]) -> Connection:
    run_id, opened, *numbers = row[:5]
    forgotten, into, out = (None if number is None else int(number) for number in numbers)
    ends: Any = tuple(bytes.fromhex(part) if index in (2, 4, 6) else int(part) for index, part in enumerate(row[5:]))
    return Connection(run_id, jobs[run_id], ends, int(opened), forgotten, (into, out))
