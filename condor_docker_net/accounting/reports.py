"""Validates and merges the ad's and the node's reports of a run: a dict by ad attribute, without undefined values."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import attributes
from ..errors import Error
from ..values import Record
from .series import Point

Run = dict[str, Any]

AD, NODE, BOTH = "ad", "node", "ad+node"
SOURCE = "DockerNetSource"
START, END = "JobCurrentStartDate", "CompletionDate"
# Owners can edit DockerNetRun and GlobalJobId. The other three keep one user's runs apart from another's.
KEY = ("ClusterId", "ProcId", "DockerNetRun", "GlobalJobId", "Owner")

# For these attributes the job ad overrules the node's record; for all others the node's record wins.
DESCRIBED: dict[str, type] = {
    "GlobalJobId": str,
    "ClusterId": int,
    "ProcId": int,
    "DockerNetRun": int,
    "Owner": str,
    "AcctGroup": str,
    "JobBatchName": str,
    "JobUniverse": int,
    "RemoteHost": str,
    "CpusProvisioned": int,
    "MemoryProvisioned": int,
    "QDate": int,
    START: int,
    END: int,
    "ExitCode": int,
    "ExitSignal": int,
    "VacateReason": str,
    "RemoteUserCpu": float,
    "RemoteSysCpu": float,
    "ResidentSetSize": int,
    "StagedInBytes": int,
    "StagedOutBytes": int,
}
MEASURED: dict[str, type] = {
    **dict.fromkeys((total.name for total in attributes.TOTALS), int),
    "AdoptedCpuSeconds": float,
    "NetworkMode": str,
    "NetworkAddress": str,
    "DockerNetState": str,
    "DockerNetGaps": str,
}
TYPES = DESCRIBED | MEASURED
CPU_TIMES = ("RemoteUserCpu", "RemoteSysCpu", "AdoptedCpuSeconds")
DERIVED = ("Machine", "NumShadowStarts", "RemoteWallClockTime", "ExitBySignal", SOURCE)

MAX_DETAILS = 128
_MAX_TEXT = 2000
_MAX_NUMBER = 1 << 62
_LIMITS = dict.fromkeys(("QDate", START, END), 1 << 35)
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_LEVELS = re.compile("Peak|Bandwidth|Quota|VLAN|Throttled|HoldCode")  # figures that do not add up over nodes


@dataclass(frozen=True)
class Report:
    source: str
    run: Run
    run_id: str = ""  # set in a node's report; a parallel job has one for each node
    series: Sequence[Point] = ()

    @property
    def key(self) -> tuple[int | str, ...]:
        return tuple(self.run[name] for name in KEY)


def checked(source: str, values: Mapping[str, object], run_id: str = "", points: Sequence[Point] = ()) -> Report:
    """Build a report, dropping the values of a wrong type or range. An owner can put anything into an ad."""
    run: Run = {}
    details = 0
    for name, value in values.items():
        kind = TYPES.get(name)
        if kind is None:
            if details == MAX_DETAILS or name in DERIVED or not _NAME.fullmatch(name):
                continue
            details += value is not None
        if type(value) is str:
            if kind in (str, None):
                run[name] = value[:_MAX_TEXT].encode(errors="replace").decode().replace("\0", "?")
        elif isinstance(value, int | float) and kind is not str and 0 <= value < _LIMITS.get(name, _MAX_NUMBER):
            run[name] = kind(value) if kind else value
    if missing := [name for name in (*KEY, START, END) if name not in run]:
        raise Error(f"a run has no valid {missing[0]}")
    return Report(source, run, run_id, points)


def of_record(record: Record) -> Report:
    job = record.job
    described = {
        "GlobalJobId": job.global_id,
        "ClusterId": job.cluster,
        "ProcId": job.proc,
        "Owner": job.owner,
        "AcctGroup": job.accounting_group or None,
        "JobBatchName": job.name,
        "JobUniverse": job.universe,
        "RemoteHost": job.slot,
        "CpusProvisioned": job.cpus,
        START: record.started,
        END: record.ended,
    }
    # The details may tell more of what is described, such as the CPU time, where no job ad will.
    values = attributes.of_run(record) | described | {"DockerNetRun": job.run_number, "DockerNetGaps": record.gaps}
    return checked(NODE, values, record.run_id, record.series)


def merged(known: Run | None, report: Report) -> Run:
    """Return the `known` run with `report` merged in. An ad may be merged twice, but a node's report only once."""
    if known is None:
        return report.run | {SOURCE: report.source}
    described, measured = _split(known)
    new_described, new_measured = _split(report.run)
    if report.source == AD:
        if known[SOURCE] != NODE and known[END] > report.run[END]:
            return known  # HTCondor writes some runs twice, and the later ad knows more
        described = new_described
        measured = new_measured if known[SOURCE] == AD else measured
    else:
        measured = new_measured if known[SOURCE] == AD else _together(measured, new_measured)
        if known[SOURCE] == NODE:
            first = min(described, new_described, key=lambda run: (run[START], run.get("RemoteHost", "")))
            described = first | {END: max(described[END], new_described[END])}
    return described | measured | {SOURCE: report.source if known[SOURCE] == report.source else BOTH}


def _split(run: Run) -> tuple[Run, Run]:
    described = {name: value for name, value in run.items() if name in DESCRIBED}
    return described, {name: value for name, value in run.items() if name not in DESCRIBED and name != SOURCE}


def _together(one: Run, other: Run) -> Run:
    """Combine the measurements of two nodes of a parallel job: totals add up, and levels take the maximum."""
    both = one | other
    for name in one.keys() & other.keys():
        a, b = one[name], other[name]
        if name == "DockerNetGaps":
            both[name] = "; ".join(sorted({*a.split("; "), *b.split("; ")} - {""}))[:_MAX_TEXT]
        elif isinstance(a, str) or isinstance(b, str):
            both[name] = min(a, b, key=str)
        else:
            both[name] = max(a, b) if _LEVELS.search(name) else min(a + b, _MAX_NUMBER - 1)
    return both


def cpu_seconds(figures: Mapping[str, Any]) -> float | None:
    """Return a run's user, system and adopted CPU time together, or None if none of them is known."""
    parts = [figures.get(name) for name in CPU_TIMES]
    return None if parts == [None] * 3 else sum(part or 0 for part in parts)


def machine(run: Run) -> str:
    slot: str = run.get("RemoteHost", "")
    return slot.rpartition("@")[2]


def completed(run: Run) -> Run:
    """Return the run with its derived attributes added, and with None for each standard attribute that it lacks."""
    derived = {
        "Machine": machine(run) or None,
        "NumShadowStarts": run["DockerNetRun"],
        "RemoteWallClockTime": max(run[END] - run[START], 0),
        "ExitBySignal": "ExitSignal" in run if run.keys() & {"ExitCode", "ExitSignal"} else None,
        SOURCE: run[SOURCE],
    }
    return dict.fromkeys(TYPES) | derived | run
