"""Draws the screen of `condor_docker_net top`, and reads its keys."""

import argparse
import contextlib
import json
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

from ..errors import Error
from . import table, watch
from .accounts import TOP_ORDERS
from .watch import Row

_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-:=+*#"
_QUIET = 100_000  # bytes a second; the smallest full scale of a graph, so that a trickle looks small
_MIN_GRAPH = 8
_TEXTS = ("JOB", "OWNER", "HOST", "SLOT")
# The columns that are dropped on a narrow screen, first to last.
_DISPENSABLE = ("WRITE/s", "READ/s", "PEAK MEM", "NET OUT", "NET IN", "SLOT", "HOST")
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
    shown = {name: list(history)[-width:] for name, history in row.history.items()}
    peak = max(_QUIET, *(value or 0 for values in shown.values() for value in values))
    steps = (" " if value is None else bars[round(value / peak * (len(bars) - 1))] for value in shown[way])
    return "".join(steps).rjust(width)


def _cells(row: Row, pool: bool) -> dict[str, str]:
    slot, _, host = (row.ad.get("Slot") or "").rpartition("@")
    return {
        "JOB": table.text(row.job)[:14],
        "OWNER": table.text(row.ad.get("Owner"))[:12],
        **({"HOST": table.text(host.partition(".")[0])[:16]} if pool else {"SLOT": table.text(slot)[:12]}),
        **{heading: table.size(row.figure(name)) for heading, name in _FIGURES.items()},
    }


def screen(watcher: watch.Watcher, order: str, width: int, height: int | None, bars: str = _BARS) -> Group:
    """Render the title, the notes and the jobs. With a `height` it is the live view, which adds graphs and key help."""
    rows, pool = watcher.rows(order), watcher.pool is not None
    rates = [table.rate(sum(row.figure(f"Network{way}Rate") or 0 for row in rows)) for way in ("In", "Out")]
    place = (watcher.pool or "all nodes") if pool else socket.gethostname()
    title = Text.assemble(
        (place, "bold"),
        f"  {time.strftime('%H:%M:%S')}  {len(rows)} job{'s' * (len(rows) != 1)}  ",
        (f"in {rates[0]}", "cyan"),
        "  ",
        (f"out {rates[1]}", "yellow"),
    )
    lines: list[Text | Table] = [title, *(Text(table.text(note), "red") for note in watcher.notes[:3])]
    room = len(rows) if height is None else max(height - len(lines) - 2, 1)
    if rows:
        lines.append(_table(rows[:room], pool, order, width if height else None, bars))
    else:
        lines.append(Text("no jobs are running"))
    if height:
        more = f"{len(rows) - room} more jobs   " * (len(rows) > room)
        lines.append(Text(f"{more}s: sort (by {order})   q: quit", "dim"))
    for line in lines:
        if isinstance(line, Text) and height:
            line.no_wrap, line.overflow = True, "ellipsis"
    return Group(*lines)


def _table(rows: Sequence[Row], pool: bool, order: str, width: int | None, bars: str) -> Table:
    cells = [_cells(row, pool) for row in rows]
    # Size each column of figures for its widest possible value, so that the columns do not move.
    least = {name: len(name) if name in _TEXTS else len("999.9 MB") for name in cells[0]}
    widths = {name: max(size, *(len(cell[name]) for cell in cells)) for name, size in least.items()}
    graphs = 0
    if not width:
        del widths["READ/s"], widths["WRITE/s"]  # disk rates need two samples
    else:
        for name in (*_DISPENSABLE, None):
            graphs = min((width - sum(size + 2 for size in widths.values()) - 2) // 2, watch.HISTORY)
            if graphs >= _MIN_GRAPH or not name:
                break
            if _FIGURES.get(name) not in watch.ORDERS[order]:
                widths.pop(name, None)
    grid = Table(box=None, padding=(0, 1), pad_edge=False, header_style="bold")
    columns: list[list[Text]] = []
    for name, size in widths.items():
        heading = Text(name, "underline" if width and _FIGURES.get(name) in watch.ORDERS[order] else "")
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
    watcher = watch.Watcher(options.pool)
    watcher.look()
    console = Console(highlight=False)
    if options.json:
        print(json.dumps([row.ad for row in watcher.rows(options.sort)], indent=2))
    elif options.once or not sys.stdout.isatty() or console.is_dumb_terminal:
        Console(highlight=False, width=200).print(screen(watcher, options.sort, 200, None))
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
