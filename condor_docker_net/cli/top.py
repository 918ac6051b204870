"""Draws the screen of `condor_docker_net top`, and reads its keys."""

import argparse
import contextlib
import gc
import os
import select
import signal
import socket
import sys
import termios
import time
import tty
from collections.abc import Iterator, Sequence

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ..attributes import STAGED
from ..errors import Error
from . import runs, table, watch
from .accounts import TOP_KEYS, TOP_ORDERS
from .options import complain
from .watch import Row

_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-:=+*#"
_QUIET = 100_000  # bytes a second; the smallest full scale of a graph, so that a trickle looks small
_MIN_GRAPH = 8
_TEXTS = ("JOB", "OWNER", "GROUP", "HOST", "SLOT")
_HEADINGS = {name: key.upper() for key, name in TOP_KEYS.items()}
# The columns that are dropped on a narrow screen, first to last.
_DISPENSABLE = (
    "WRITE/s",
    "READ/s",
    "PEAK MEM",
    "AGE",
    "LIMIT",
    "STAGED",
    "NET OUT",
    "NET IN",
    "SLOT",
    "HOST",
    "STAGED/s",
)
_FIGURES = {
    "IN/s": "NetworkInRate",
    "OUT/s": "NetworkOutRate",
    "NET IN": "NetworkIn",
    "NET OUT": "NetworkOut",
    "READ/s": "BlkioReadRate",
    "WRITE/s": "BlkioWriteRate",
    "PEAK MEM": "MemoryPeakBytes",
}


def graph(row: Row, way: str, width: int, bars: str) -> str:
    """Draw one direction's recent rates as bars. Both directions share a scale, so that acknowledgements look small."""
    shown = {name: history[-width:] for name, history in row.history.items()}
    peak = max(_QUIET, *(value or 0 for values in shown.values() for value in values))
    steps = (" " if value is None else bars[round(value / peak * (len(bars) - 1))] for value in shown[way])
    return "".join(steps).rjust(width)


def _names(row: Row, watcher: watch.Watcher) -> dict[str, str]:
    """Return the cells that say what a row is about."""
    ad = row.ad
    host = table.text((ad.get("Machine") or "").partition(".")[0])[:16]
    texts = {"OWNER": table.text(ad.get("Owner"))[:12], "GROUP": table.text(ad.get("AcctGroup"))[:24], "HOST": host}
    kind = "(silent)" if ad.get("Silent") else "(no job)"
    if watcher.by:
        cells = {_HEADINGS[name]: texts[_HEADINGS[name]] for name in watcher.by}
        if row.is_node and ad["Silent"] and "HOST" not in cells:
            cells[next(iter(cells))] = host
        return cells | {"JOBS": kind if row.is_node else str(ad["Jobs"])}
    slot = table.text((ad.get("Slot") or "").rpartition("@")[0])[:12]
    place = {"SLOT": slot} if watcher.pool is None else {"HOST": host}
    return {"JOB": kind if row.is_node else table.text(ad["DockerNetJob"])[:14], "OWNER": texts["OWNER"], **place}


def _cells(row: Row, watcher: watch.Watcher) -> dict[str, str]:
    cells = _names(row, watcher) | {heading: table.size(row.figure(name)) for heading, name in _FIGURES.items()}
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


def _heading(watcher: watch.Watcher, rows: Sequence[Row]) -> list[Text]:
    """Return the title, with the jobs' sums, and the notes."""
    jobs = [row for row in rows if not row.is_node]
    rates = [table.rate(sum(row.figure(f"Network{way}Rate") or 0 for row in jobs)) for way in ("In", "Out")]
    place = socket.gethostname() if watcher.pool is None else watcher.pool or "all nodes"
    title = Text.assemble(
        (place, "bold"),
        f"  {time.strftime('%H:%M:%S')}  {watcher.jobs} job{'s' * (watcher.jobs != 1)}  ",
        f"class {watcher.only}  " * bool(watcher.only),
        (f"in {rates[0]}", "cyan"),
        "  ",
        (f"out {rates[1]}", "yellow"),
    )
    notes = [Text(table.text(note), "red") for note in watcher.notes[:3]]
    return [
        title,
        *notes,
        *[Text("no jobs are running")] * (not watcher.jobs and not watcher.notes and not watcher.only),
    ]


def listing(watcher: watch.Watcher, order: str) -> str:
    """Return all rows as plain text. It has no disk rates, which need two samples."""
    rows = watcher.rows(order)
    cells = [_cells(row, watcher) for row in rows]
    names = [name for name in cells[0] if name not in ("READ/s", "WRITE/s")] if cells else []
    lines = [names, *([cell[name] for name in names] for cell in cells)]
    grid = [table.aligned(lines, left=sum(name in _TEXTS for name in names))] if cells else []
    return "\n".join([*(line.plain for line in _heading(watcher, rows)), *grid])


def screen(watcher: watch.Watcher, order: str, width: int, height: int, bars: str = _BARS) -> Group:
    """Render the live view: the title, the notes, the rows that fit with their graphs, and the keys."""
    rows = watcher.rows(order)
    heading = _heading(watcher, rows)
    room = max(height - len(heading) - 2, 1)
    more = f"{len(rows) - room} more rows   " * (len(rows) > room)
    keys = Text(f"{more}s: sort (by {order})   q: quit", "dim")
    for line in (*heading, keys):
        line.no_wrap, line.overflow = True, "ellipsis"
    return Group(*heading, *([_table(rows[:room], watcher, order, width, bars)] if rows else []), keys)


def _table(rows: Sequence[Row], watcher: watch.Watcher, order: str, width: int, bars: str) -> Table:
    cells = [_cells(row, watcher) for row in rows]
    # Size each column of figures for its widest possible value, so that the columns do not move.
    least = {name: len("999.9 MB") if name in _FIGURES else len(name) for name in cells[0]}
    widths = {name: max(size, *(len(cell[name]) for cell in cells)) for name, size in least.items()}
    widths["AGE"] = max(widths["AGE"], len("99 s"))
    kept = {_HEADINGS[name] for name in watcher.by} | ({"AGE"} if watcher.pool is not None else set())
    graphs = 0
    for name in (*_DISPENSABLE, None):
        graphs = min((width - sum(size + 2 for size in widths.values()) - 2) // 2, watch.HISTORY)
        if graphs >= _MIN_GRAPH or not name:
            break
        if _FIGURES.get(name) not in watch.ORDERS[order] and name not in kept:
            widths.pop(name, None)
    grid = Table(box=None, padding=(0, 1), pad_edge=False, header_style="bold")
    columns: list[list[Text]] = []
    for name, size in widths.items():
        heading = Text(name, "underline" if _FIGURES.get(name) in watch.ORDERS[order] else "")
        grid.add_column(heading, justify="left" if name in _TEXTS else "right", width=size, no_wrap=True)
        columns.append([Text(cell[name]) for cell in cells])
        if name in ("IN/s", "OUT/s") and graphs > 0:
            way, colour = ("In", "cyan") if name == "IN/s" else ("Out", "yellow")
            grid.add_column("", width=graphs, no_wrap=True, style=colour)
            columns.append([Text(graph(row, way, graphs, bars)) for row in rows])
    for line in zip(*columns, strict=True):
        grid.add_row(*line)
    return grid


@contextlib.contextmanager
def _keyboard() -> Iterator[list[int]]:
    """Put the terminal into cbreak mode, and yield the descriptors to read keys from: none without a terminal."""
    if not sys.stdin.isatty():
        yield []
        return
    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        yield [sys.stdin.fileno()]
    finally:
        with contextlib.suppress(termios.error):  # the terminal has gone
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)


def run(options: argparse.Namespace) -> int:
    watcher = watch.Watcher(options.pool, list(dict.fromkeys(TOP_KEYS[key] for key in options.by or ())), options.only)
    gc.set_threshold(100_000)  # a large pool's rows would set off many collections, which find nothing
    watcher.look()
    console = Console(highlight=False)
    if options.json:
        has_nodes = options.nodes or options.by  # a plain list stays a list of jobs, for the programs that read it
        runs.print_json(row.ad for row in watcher.rows(options.sort) if has_nodes or not row.is_node)
        complain(options, *watcher.notes * (options.pool is not None))
    elif options.once or not sys.stdout.isatty() or console.is_dumb_terminal:
        print(listing(watcher, options.sort))
    else:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is put back
        with contextlib.suppress(KeyboardInterrupt):
            _follow(console, watcher, options.sort, options.interval or (2 if options.pool is None else 10))
    return 0


def _follow(console: Console, watcher: watch.Watcher, order: str, interval: float) -> None:
    bars = _ASCII_BARS if console.options.ascii_only else _BARS
    due = time.monotonic() + interval
    with _keyboard() as keys, Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(screen(watcher, order, *console.size, bars), refresh=True)
            if select.select(keys, [], [], min(max(due - time.monotonic(), 0), 1))[0]:
                typed = os.read(keys[0], 64).lower()
                if not typed or b"q" in typed:
                    return
                order = TOP_ORDERS[(TOP_ORDERS.index(order) + typed.count(b"s")) % len(TOP_ORDERS)]
            if time.monotonic() >= due:
                try:
                    watcher.look()
                except Error as error:  # a daemon that restarts, say
                    watcher.notes = [f"these figures are old: {error}"]
                due = time.monotonic() + max(interval, 0.2)
