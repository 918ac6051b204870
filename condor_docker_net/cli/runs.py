"""Formats runs and their sums for condor_qacct: as text, JSON and CSV."""

import csv
import json
import re
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..accounting import reports
from ..accounting.reports import END, START, Run
from . import dates
from .table import TOTALS, aligned, duration, rate, size, text

_RULE = "=" * 62
_UNIVERSES = {5: "vanilla", 10: "java", 11: "parallel", 13: "vm"}
_SOURCES = {
    reports.AD: "the job ad",
    reports.NODE: "the node's ledger; the access point has no ad for this run",
    reports.BOTH: "the node's ledger and the job ad",
}
_NOT_FINAL = "the totals end at the last sample that reached the job ad; only the node's ledger has the rest"
_HEADINGS = {"Owner": "OWNER", "AcctGroup": "GROUP", "Machine": "HOST"}
TOTAL = "Total"  # true in the row that sums all others
_SIZES = TOTALS | {"STAGED IN": "StagedInBytes", "STAGED OUT": "StagedOutBytes", "PEAK MEM": "MemoryPeakBytes"}
# Matches where a formula would begin: at the start, or after a semicolon, which separates cells in many locales.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+@\-\uff1d\uff0b\uff20\uff0d])")


def _exact(count: object) -> str:
    """Format a byte count as the exact number, which scripts expect of qacct, followed by a readable size."""
    if not isinstance(count, int | float):
        return "-" if count is None else str(count)
    return f"{count:.0f} ({size(count)})" if count >= 1000 else f"{count:.0f}"


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}s" + f" ({duration(value)})" * (value >= 60)


def _exit(run: Run) -> str:
    if (number := run.get("ExitSignal")) is None:
        return str(run.get("ExitCode", "-"))
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    return f"{128 + number} ({name})"


def _network(run: Run, rest: Run) -> Iterator[tuple[str, str]]:
    for way in ("In", "Out"):
        total = run.get(f"Network{way}")
        yield f"net_{way.lower()}", _exact(total)
        prefix = f"Network{way}_"
        classes = {name.removeprefix(prefix): rest.pop(name) for name in sorted(rest) if name.startswith(prefix)}
        if classes:
            outside = classes.pop("outside", None)
            if outside is None and total is not None:
                outside = total - sum(count for count in classes.values() if not isinstance(count, str))
            yield from ((f"  {name}", _exact(count)) for name, count in (*classes.items(), ("outside", outside)))
    yield "packets_in", str(run.get("NetworkPacketsIn", "-"))
    yield "packets_out", str(run.get("NetworkPacketsOut", "-"))
    for way in ("In", "Out"):
        peak = rest.pop(f"NetworkPeak{way}Rate", None)
        yield f"peak_rate_{way.lower()}", peak if isinstance(peak, str) else rate(peak)


def _lines(run: Run) -> Iterator[tuple[str, str]]:
    rest = {name: value for name, value in run.items() if name not in reports.TYPES and name != reports.SOURCE}
    yield "jobnumber", f"{run['ClusterId']}.{run['ProcId']}"
    yield "run", str(run["DockerNetRun"])
    yield "jobname", run.get("JobBatchName", "")
    yield "owner", run["Owner"]
    yield "group", run.get("AcctGroup", "")
    yield "schedd", run["GlobalJobId"].partition("#")[0]
    yield "hostname", reports.machine(run)
    yield "slot", run.get("RemoteHost", "").rpartition("@")[0]
    yield "universe", _UNIVERSES.get(run.get("JobUniverse", 0), str(run.get("JobUniverse", "")))
    yield "cpus", str(run.get("CpusProvisioned", ""))
    yield "qsub_time", dates.shown(run.get("QDate"))
    yield "start_time", dates.shown(run[START])
    yield "end_time", dates.shown(run[END])
    yield "failed", run.get("VacateReason", "-" if run[reports.SOURCE] == reports.NODE else "0")
    yield "exit_status", _exit(run)
    yield "ru_wallclock", _seconds(max(run[END] - run[START], 0))
    yield "ru_utime", _seconds(run.get("RemoteUserCpu"))
    yield "ru_stime", _seconds(run.get("RemoteSysCpu"))
    yield "cpu", _seconds(reports.cpu_seconds(run))
    yield "mem_peak", _exact(run.get("MemoryPeakBytes"))
    yield "mem_peak_anon", _exact(run.get("MemoryPeakAnonBytes"))
    yield "mem_granted", _exact(run["MemoryProvisioned"] << 20 if "MemoryProvisioned" in run else None)
    yield "io_read", _exact(run.get("BlkioReadBytes"))
    yield "io_written", _exact(run.get("BlkioWriteBytes"))
    yield "io_reads", str(run.get("BlkioReads", ""))
    yield "io_writes", str(run.get("BlkioWrites", ""))
    yield "net_mode", " ".join(run[name] for name in ("NetworkMode", "NetworkAddress") if name in run)
    yield from _network(run, rest)
    yield "staged_in", _exact(run.get("StagedInBytes"))
    yield "staged_out", _exact(run.get("StagedOutBytes"))
    if "AdoptedCpuSeconds" in run:
        yield "AdoptedCpuSeconds", f"{run['AdoptedCpuSeconds']:.2f}"
    for name, value in sorted(rest.items()):
        yield (
            name,
            _exact(value) if re.search(r"(Bytes|NetworkIn|NetworkOut)$|^NetworkStaged(In|Out)", name) else str(value),
        )
    gaps = run.get("DockerNetGaps"), run.get("DockerNetState") == "running" and _NOT_FINAL
    yield "gaps", "; ".join(gap for gap in gaps if gap) or "none"
    yield "source", _SOURCES[run[reports.SOURCE]]


def block(run: Run) -> str:
    return "\n".join([_RULE, *(f"{label:13} {text(value)}" for label, value in _lines(run))])


def labelled(row: Mapping[str, Any], by: Sequence[str]) -> Mapping[str, Any]:
    return {**row, by[0]: "TOTAL", **dict.fromkeys(by[1:], "")} if row.get(TOTAL) else row


def table(sums: Sequence[Mapping[str, Any]], by: Sequence[str]) -> str:
    rows = [[*(_HEADINGS.get(name, name.upper()) for name in by), "RUNS", "WALLCLOCK", "CPU", *_SIZES]]
    for row in (labelled(row, by) for row in sums):
        times = row["RemoteWallClockTime"], reports.cpu_seconds(row)
        figures = str(row["Runs"]), *map(duration, times), *(size(row[name]) for name in _SIZES.values())
        rows.append([*(row[name] if row.get(TOTAL) else text(row[name]) for name in by), *figures])
    heading, *body = aligned(rows, left=len(by)).split("\n")
    lines = [heading, "=" * len(heading), *body]
    if has_total := sums[-1].get(TOTAL):
        lines.insert(-1, "-" * len(heading))
    if partial := sum(row["PartialRuns"] for row in (sums[-1:] if has_total else sums)):
        lines.append(f"\nTotals are missing or not final for {partial} of these runs; -j shows their gaps.")
    return "\n".join(lines)


def print_json(rows: Iterable[Mapping[str, Any]]) -> None:
    """Print a JSON list, one object a line, so that a million runs need no more memory than one."""
    separator = "\n"
    sys.stdout.write("[")
    for row in rows:
        sys.stdout.write(separator + json.dumps(row))
        separator = ",\n"
    sys.stdout.write("\n]\n")


def cell(value: object) -> object:
    """Return a value for CSV, with an apostrophe before any text that a spreadsheet would run as a formula."""
    return _FORMULA.sub(r"\1'", text(value)) if isinstance(value, str) and value else value


def print_csv(names: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(names)
    writer.writerows([cell(row.get(name)) for name in names] for row in rows)
