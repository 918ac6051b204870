"""Selects and sums runs in an access point's ledger. User input reaches SQL only as a parameter."""

import json
import re
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from . import accounts, reports, series
from .reports import Run

_JOB_ID = re.compile(r"(?:[^#]*#(?=.*#))?([0-9]{1,18})(?:\.([0-9]{1,18})?)?(#[0-9]+)?")
# A run that only its node has reported is hidden for this long, because its ad usually arrives a moment later.
AD_AWAITED_SECONDS = 8

_BYTES = ("NetworkIn", "NetworkOut", "BlkioReadBytes", "BlkioWriteBytes", "StagedInBytes", "StagedOutBytes")
SUMS = {
    "Runs": "count(*)",
    "RemoteWallClockTime": "sum(max(CompletionDate - JobCurrentStartDate, 0))",
    **{name: f"sum({name})" for name in (*reports.CPU_TIMES, *_BYTES)},
    "MemoryPeakBytes": "max(MemoryPeakBytes)",
    # No sum, since those are turned into floats after an overflow.
    "PartialRuns": "count(nullif(DockerNetState IS NOT 'final' OR NetworkIn IS NULL OR BlkioWriteBytes IS NULL, 0))",
}

CLASS = "Class"
_PERIODS = {"Day": "%Y-%m-%d", "Month": "%Y-%m"}
# Only traffic is known by class. A run without classes, and what its classes leave over, is outside.
CLASS_SUMS = {
    name: SUMS[name] for name in ("Runs", "NetworkIn", "NetworkOut", "StagedInBytes", "StagedOutBytes", "PartialRuns")
}
_BY_CLASS = """
WITH chosen AS (SELECT {kept}, NetworkIn, NetworkOut, details FROM runs WHERE {where}),
inside AS (
    SELECT chosen.*, substr(key, 11) AS Class, value AS ClassIn,
        json_extract(details, '$.NetworkOut_' || substr(key, 11)) AS ClassOut
    FROM chosen, json_each(details) WHERE key GLOB 'NetworkIn_*' AND key != 'NetworkIn_outside' AND type = 'integer'
),
shares AS (
    SELECT {kept}, Class, ClassIn AS NetworkIn, ClassOut + 0 AS NetworkOut,
        json_extract(details, '$.NetworkStagedIn_' || Class) + 0 AS StagedInBytes,
        json_extract(details, '$.NetworkStagedOut_' || Class) + 0 AS StagedOutBytes FROM inside
    UNION ALL SELECT {kept}, 'outside', {outside} FROM chosen
)
SELECT {columns} FROM shares WHERE Class = ifnull(?, Class) {tail}
"""
_KEPT = "Owner, AcctGroup, Machine, CompletionDate, DockerNetState, BlkioWriteBytes"
_OUTSIDE = ", ".join(
    f"max({way} - (SELECT CAST(total(value) AS INTEGER) FROM json_each(details) WHERE key GLOB '{way}_*' "
    f"AND key != '{way}_outside' AND type = 'integer'), 0)"
    for way in ("NetworkIn", "NetworkOut")
)
_OUTSIDE += "".join(
    f", ifnull(json_extract(details, '$.{name}_outside'), json_extract(details, '$.{name}')) + 0"
    for name in ("NetworkStagedIn", "NetworkStagedOut")
)


@dataclass(frozen=True)
class Selection:
    """Which runs to show. The texts are names or patterns. A run is in the period if `begin` <= its end < `end`."""

    job: str | None = None
    owner: str | None = None
    group: str | None = None
    host: str | None = None
    begin: float | None = None
    end: float | None = None
    run: float | None = None
    now: float | None = None  # set for a live ledger, to hide the runs whose ad is still awaited


class Query:
    def __init__(self, database: sqlite3.Connection, selection: Selection) -> None:
        self._database = database
        clauses = list(self._clauses(selection))
        self._where = " AND ".join(f"({clause})" for clause, _ in clauses) or "1"
        self._values = [value for _, values in clauses for value in values]

    def _clauses(self, selection: Selection) -> Iterator[tuple[str, Sequence[object]]]:
        if selection.job:
            yield self._job(selection.job)
        if selection.run is not None:
            yield "DockerNetRun = ?", [selection.run]
        if selection.owner:
            yield "Owner = ? OR Owner GLOB ?", [selection.owner, _glob(selection.owner)]
        if selection.group:  # HTCondor ignores the case of groups, and a group holds its subgroups
            yield _caseless_with_dotted_tail("AcctGroup", selection.group)
        if selection.host:
            yield _caseless_with_dotted_tail("Machine", selection.host)
        # A job has few runs and a period many, so the + stops SQLite from using the index on CompletionDate.
        end = "+CompletionDate" if selection.job else "CompletionDate"
        if selection.begin is not None:
            yield f"{end} >= ?", [selection.begin]
        if selection.end is not None:
            yield f"{end} < ?", [selection.end]
        if selection.now is not None:
            awaited = reports.NODE, selection.now, AD_AWAITED_SECONDS
            yield "DockerNetSource != ? OR abs(CompletionDate - ?) > ?", awaited

    def _job(self, text: str) -> tuple[str, Sequence[object]]:
        """Return the SQL condition for a job id, or for a name if no job has that id: a job may be named 2024."""
        if match := _JOB_ID.fullmatch(text):
            parts = {"ClusterId": int(match[1]), "ProcId": match[2] and int(match[2]), "GlobalJobId": match[3] and text}
            given = {name: value for name, value in parts.items() if value is not None}
            clause, values = " AND ".join(f"{name} = ?" for name in given), list(given.values())
            if self._database.execute(f"SELECT 1 FROM runs WHERE {clause}", values).fetchone():
                return clause, values
        if match := re.fullmatch(r"([0-9]{1,18})\.\*", text):
            return "ClusterId = ?", [int(match[1])]
        # In subqueries, so that even a pattern that begins with * reads only the index of names.
        names = "SELECT id FROM runs WHERE JobBatchName = ? UNION ALL SELECT id FROM runs WHERE JobBatchName GLOB ?"
        return f"id IN ({names})", [text, _glob(text)]

    def _select(self, columns: str, tail: str = "") -> sqlite3.Cursor:
        return self._database.execute(f"SELECT {columns} FROM runs WHERE {self._where} {tail}", self._values)

    def runs(self) -> Iterator[Run]:
        """Return the selected runs in the order in which they ended."""
        rows = self._select(accounts.COLUMNS, "ORDER BY CompletionDate, ClusterId, ProcId, DockerNetRun")
        return map(accounts.decode, rows)

    def detail_names(self) -> list[str]:
        """Return the names of the optional attributes that any of the selected runs has."""
        rows = self._select("details", "AND details NOT NULL")
        return sorted({name for (text,) in rows for name in json.loads(text)})

    def sums(self, by: Sequence[str], only: str | None = None) -> list[dict[str, Any]]:
        """Return the SUMS, grouped by the keys in `by`. A sum of only undefined figures is None.

        A key is a column, Day, Month or CLASS. By class, or for `only` one, the sums beyond CLASS_SUMS are None.
        """
        is_split = CLASS in by or only is not None
        sums = CLASS_SUMS if is_split else SUMS
        keys = [_key(name) for name in by]
        order = ", ".join(key + " COLLATE NOCASE" * (key != "Owner") for key in keys)
        columns, tail = ", ".join([*keys, *sums.values()]), f"GROUP BY {order} ORDER BY {order}" if by else ""

        def fetch(columns: str) -> list[Any]:
            if not is_split:
                return self._select(columns, tail).fetchall()
            query = _BY_CLASS.format(where=self._where, kept=_KEPT, outside=_OUTSIDE, columns=columns, tail=tail)
            return self._database.execute(query, [*self._values, only]).fetchall()

        try:
            rows = fetch(columns)
        except sqlite3.OperationalError as error:
            if "overflow" not in str(error):
                raise
            # Sum as floats, so that one owner's absurd figures do not break the report for everybody.
            rows = fetch(columns.replace("sum(", "sum(1.0 * "))
        blank = dict.fromkeys((*by, *SUMS))
        return [row for values in rows if (row := blank | dict(zip((*by, *sums), values, strict=True)))["Runs"]]

    def series(self, run: Run) -> list[tuple[str, list[list[int]]]]:
        """Return the slot and the points of each node that has reported a time series for the run."""
        key = " AND ".join(f"{name} = ?" for name in reports.KEY)
        query = f"SELECT slot, series FROM node_records WHERE run IN (SELECT id FROM runs WHERE {key}) ORDER BY slot"
        rows = self._database.execute(query, [run[name] for name in reports.KEY])
        return [(slot or "", series.unpack(packed)) for slot, packed in rows if packed]


def cluster_of(job: str | None) -> int | None:
    match = _JOB_ID.fullmatch(job or "")
    return int(match[1]) if match else None


def _key(name: str) -> str:
    return f"strftime('{_PERIODS[name]}', CompletionDate, 'unixepoch', 'localtime')" if name in _PERIODS else name


def _glob(pattern: str) -> str:
    return pattern.replace("[!", "[^")  # the shell's negation, in SQLite's spelling


def _caseless_with_dotted_tail(column: str, pattern: str) -> tuple[str, Sequence[object]]:
    """Return a case-blind SQL condition that allows a dotted suffix: `physics` also matches physics.cms."""
    glob = "".join(letter.lower() if letter.isascii() else letter for letter in _glob(pattern))
    return f"lower({column}) || '.' GLOB ?", [glob + ".*"]
