"""Words the rows of `top`, for its screen and its plain listing alike."""

import socket
import time
from collections.abc import Sequence

from ..attributes import STAGED
from . import table, watch
from .accounts import TOP_KEYS
from .watch import Row

TEXTS = ("JOB", "OWNER", "GROUP", "HOST", "SLOT")
HEADINGS = {name: key.upper() for key, name in TOP_KEYS.items()}
FIGURES = {
    "IN/s": "NetworkInRate",
    "OUT/s": "NetworkOutRate",
    "NET IN": "NetworkIn",
    "NET OUT": "NetworkOut",
    "READ/s": "BlkioReadRate",
    "WRITE/s": "BlkioWriteRate",
    "PEAK MEM": "MemoryPeakBytes",
}


def _names(row: Row, watcher: watch.Watcher) -> dict[str, str]:
    """Return the cells that say what a row is about."""
    ad = row.ad
    host = table.text((ad.get("Machine") or "").partition(".")[0])[:16]
    texts = {"OWNER": table.text(ad.get("Owner"))[:12], "GROUP": table.text(ad.get("AcctGroup"))[:24], "HOST": host}
    kind = "(silent)" if ad.get("Silent") else "(no job)"
    if watcher.by:
        cells = {HEADINGS[name]: texts[HEADINGS[name]] for name in watcher.by}
        if row.is_node and ad["Silent"] and "HOST" not in cells:
            cells[next(iter(cells))] = host
        return cells | {"JOBS": kind if row.is_node else str(ad["Jobs"])}
    slot = table.text((ad.get("Slot") or "").rpartition("@")[0])[:12]
    place = {"SLOT": slot} if watcher.pool is None else {"HOST": host}
    return {"JOB": kind if row.is_node else table.text(ad["DockerNetJob"])[:14], "OWNER": texts["OWNER"], **place}


def cells_of(row: Row, watcher: watch.Watcher) -> dict[str, str]:
    cells = _names(row, watcher) | {heading: table.size(row.figure(name)) for heading, name in FIGURES.items()}
    if watcher.has_staging:
        for heading, names in (("STAGED/s", watch.STAGED_RATES), ("STAGED", STAGED)):
            known = [figure for name in names if (figure := row.figure(name)) is not None]
            cells[heading] = table.size(sum(known) if known else None)
    if row.ad.get("Silent") and row.figure("NetworkInRate") is None:
        cells["IN/s"] = cells["OUT/s"] = "silent"
    if not watcher.by:
        cells["LIMIT"] = f"{limit:g} Mb/s" if (limit := row.figure("NetworkBandwidth")) else "-"
    age = row.figure("Age")
    return cells | {"AGE": "-" if age is None else f"{age:.0f} s" if age < 120 else f"{age // 60:.0f} min"}


def title(watcher: watch.Watcher, rows: Sequence[Row]) -> list[tuple[str, str]]:
    """Return the title's pieces, each with its style. It has the jobs' sums."""
    jobs = [row for row in rows if not row.is_node]
    rates = [table.rate(sum(row.figure(f"Network{way}Rate") or 0 for row in jobs)) for way in ("In", "Out")]
    place = socket.gethostname() if watcher.pool is None else watcher.pool or "all nodes"
    middle = f"  {time.strftime('%H:%M:%S')}  {watcher.jobs} job{'s' * (watcher.jobs != 1)}  "
    middle += f"class {watcher.only}  " * bool(watcher.only)
    return [(place, "bold"), (middle, ""), (f"in {rates[0]}", "cyan"), ("  ", ""), (f"out {rates[1]}", "yellow")]


def notes(watcher: watch.Watcher) -> list[tuple[str, str]]:
    """Return the lines below the title, each with its style."""
    is_idle = not watcher.jobs and not watcher.notes and not watcher.only
    return [("no jobs are running", "")] if is_idle else [(table.text(note), "red") for note in watcher.notes[:3]]


def listing(watcher: watch.Watcher, order: str) -> str:
    """Return all rows as plain text. It has no disk rates, which need two samples."""
    rows = watcher.rows(order)
    cells = [cells_of(row, watcher) for row in rows]
    names = [name for name in cells[0] if name not in ("READ/s", "WRITE/s")] if cells else []
    lines = [names, *([cell[name] for name in names] for cell in cells)]
    grid = [table.aligned(lines, left=sum(name in TEXTS for name in names))] if cells else []
    return "\n".join(["".join(text for text, _ in title(watcher, rows)), *(text for text, _ in notes(watcher)), *grid])
