"""Draws the screen of `condor_docker_net top`, and reads its keys."""

import contextlib
import os
import select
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
from . import watch
from .accounts import TOP_ORDERS
from .top_cells import FIGURES, HEADINGS, TEXTS, cells_of, notes, title
from .watch import Row

_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-:=+*#"
_QUIET = 100_000  # bytes a second; the smallest full scale of a graph, so that a trickle looks small
_MIN_GRAPH = 8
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


def graph(row: Row, way: str, width: int, bars: str) -> str:
    """Draw one direction's recent rates as bars. Both directions share a scale, so that acknowledgements look small."""
    shown = {name: history[-width:] for name, history in row.history.items()}
    peak = max(_QUIET, *(value or 0 for values in shown.values() for value in values))
    steps = (" " if value is None else bars[round(value / peak * (len(bars) - 1))] for value in shown[way])
    return "".join(steps).rjust(width)


def screen(watcher: watch.Watcher, order: str, width: int, height: int, bars: str = _BARS) -> Group:
    """Render the live view: the title, the notes, the rows that fit with their graphs, and the keys."""
    rows = watcher.rows(order)
    heading = [Text.assemble(*title(watcher, rows)), *(Text(*note) for note in notes(watcher))]
    room = max(height - len(heading) - 2, 1)
    more = f"{len(rows) - room} more rows   " * (len(rows) > room)
    keys = Text(f"{more}s: sort (by {order})   q: quit", "dim")
    for line in (*heading, keys):
        line.no_wrap, line.overflow = True, "ellipsis"
    return Group(*heading, *([_table(rows[:room], watcher, order, width, bars)] if rows else []), keys)


def _table(rows: Sequence[Row], watcher: watch.Watcher, order: str, width: int, bars: str) -> Table:
    cells = [cells_of(row, watcher) for row in rows]
    # Size each column of figures for its widest possible value, so that the columns do not move.
    least = {name: len("999.9 MB") if name in FIGURES else len(name) for name in cells[0]}
    widths = {name: max(size, *(len(cell[name]) for cell in cells)) for name, size in least.items()}
    widths["AGE"] = max(widths["AGE"], len("99 s"))
    kept = {HEADINGS[name] for name in watcher.by} | ({"AGE"} if watcher.pool is not None else set())
    graphs = 0
    for name in (*_DISPENSABLE, None):
        graphs = min((width - sum(size + 2 for size in widths.values()) - 2) // 2, watch.HISTORY)
        if graphs >= _MIN_GRAPH or not name:
            break
        if FIGURES.get(name) not in watch.ORDERS[order] and name not in kept:
            widths.pop(name, None)
    grid = Table(box=None, padding=(0, 1), pad_edge=False, header_style="bold")
    columns: list[list[Text]] = []
    for name, size in widths.items():
        heading = Text(name, "underline" if FIGURES.get(name) in watch.ORDERS[order] else "")
        grid.add_column(heading, justify="left" if name in TEXTS else "right", width=size, no_wrap=True)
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


def follow(watcher: watch.Watcher, order: str, interval: float) -> None:
    console = Console(highlight=False)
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
