"""Choosing runs from an access point's ledger, and summing them. What people type is only ever a parameter."""

import json
import re
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from . import accounts, reports, series
from .reports import Run

_JOB_ID = re.compile(r"(?:[^#]*#(?=.*#))?([0-9]{1,18})(?:\.([0-9]{1,18})?)?(#[0-9]+)?")
# The node reports a moment before the access point does, and half a run would only confuse.
AD_AWAITED_SECONDS = 8

SUMS = {
    "Runs": "count(*)",
    "RemoteWallClockTime": "sum(max(CompletionDate - JobCurrentStartDate, 0))",
    **{
        name: f"sum({name})"
        for name in (
            *("RemoteUserCpu", "RemoteSysCpu", "AdoptedCpuSeconds", "NetworkIn", "NetworkOut"),
            *("BlkioReadBytes", "BlkioWriteBytes", "StagedInBytes", "StagedOutBytes"),
        )
    },
    "MemoryPeakBytes": "max(MemoryPeakBytes)",
    "PartialRuns": "sum(DockerNetState IS NOT 'final' OR NetworkIn IS NULL OR BlkioWriteBytes IS NULL)",
}


@dataclass(frozen=True)
class Selection:
    """The texts are names or patterns. A run is in the period if it ended from `begin` on and before `end`."""

    job: str | None = None
    owner: str | None = None
    group: str | None = None
    host: str | None = None
    begin: float | None = None
    end: float | None = None
    run: float | None = None
    now: float | None = None  # given for a ledger that is being fed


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
        # A job has few runs and a period many; the + keeps SQLite off the period's index.
        end = "+CompletionDate" if selection.job else "CompletionDate"
        if selection.begin is not None:
            yield f"{end} >= ?", [selection.begin]
        if selection.end is not None:
            yield f"{end} < ?", [selection.end]
        if selection.now is not None:
            awaited = reports.NODE, selection.now, AD_AWAITED_SECONDS
            yield "DockerNetSource != ? OR abs(CompletionDate - ?) > ?", awaited

    def _job(self, text: str) -> tuple[str, Sequence[object]]:
        """An id, unless no job has it: a job may be named 2024."""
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
        """In the order in which they ended."""
        rows = self._select(accounts.COLUMNS, "ORDER BY CompletionDate, ClusterId, ProcId, DockerNetRun")
        return map(accounts.decode, rows)

    def detail_names(self) -> list[str]:
        """The attributes that only some of the runs have."""
        return sorted(
            {name for (text,) in self._select("details", "AND details NOT NULL") for name in json.loads(text)}
        )

    def sums(self, by: Sequence[str]) -> list[dict[str, Any]]:
        """`by` holds column names. A sum of nothing but undefined figures is None."""
        keys = ", ".join(name + " COLLATE NOCASE" * (name != "Owner") for name in by)
        columns, tail = ", ".join([*by, *SUMS.values()]), f"GROUP BY {keys} ORDER BY {keys}" if by else ""
        try:
            rows = self._select(columns, tail).fetchall()
        except sqlite3.OperationalError as error:
            if "overflow" not in str(error):
                raise
            # One owner's absurd figures must not take the report from everybody.
            rows = self._select(columns.replace("sum(", "sum(1.0 * "), tail).fetchall()
        return [row for values in rows if (row := dict(zip((*by, *SUMS), values, strict=True)))["Runs"]]

    def series(self, run: Run) -> list[tuple[str, list[list[int]]]]:
        """For each node that has reported a series: its slot, and the points."""
        key = " AND ".join(f"{name} = ?" for name in reports.KEY)
        query = f"SELECT slot, series FROM node_records WHERE run IN (SELECT id FROM runs WHERE {key}) ORDER BY slot"
        rows = self._database.execute(query, [run[name] for name in reports.KEY])
        return [(slot or "", series.unpack(packed)) for slot, packed in rows if packed]


def cluster_of(job: str | None) -> int | None:
    match = _JOB_ID.fullmatch(job or "")
    return int(match[1]) if match else None


def _glob(pattern: str) -> str:
    return pattern.replace("[!", "[^")  # the shell's negation, in SQLite's spelling


def _caseless_with_dotted_tail(column: str, pattern: str) -> tuple[str, Sequence[object]]:
    """`node7` finds node7.example.org, and `physics` physics.cms."""
    glob = "".join(letter.lower() if letter.isascii() else letter for letter in _glob(pattern))
    return f"lower({column}) || '.' GLOB ?", [glob + ".*"]
