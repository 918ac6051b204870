"""Plots a run's network, disk and memory use over time."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..accounting import reports, series
from ..accounting.reports import Run
from ..errors import Error, explained
from . import dates, table

_FORMATS = ("png", "svg", "pdf")
_BLUE, _ORANGE, _GREEN, _GREY = "#0072b2", "#d55e00", "#009e73", "#555555"  # colour-blind people can tell these apart
_PANELS = {
    "network": (
        ("received", series.NETWORK_IN, "NetworkIn", _BLUE),
        ("sent", series.NETWORK_OUT, "NetworkOut", _ORANGE),
    ),
    "disk": (("read", series.READ, "BlkioReadBytes", _BLUE), ("written", series.WRITTEN, "BlkioWriteBytes", _ORANGE)),
}
_TIME_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))


def draw(run: Run, nodes: Sequence[tuple[str, Sequence[series.Point]]], file: Path) -> None:
    """Write a run's plot to a PNG, SVG or PDF file. A parallel job gets a line for each node."""
    kind = file.suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        raise Error(f"cannot tell which format {file} should have; end its name in .png, .svg or .pdf")
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError:
        raise Error("--plot needs matplotlib; have the admin install condor_docker_net[plot]") from None
    picture = io.BytesIO()
    # Draw a job's name literally, even if it has a $ or a letter that the font lacks.
    with rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 10}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(9, 6.5), layout="constrained")
        _fill(figure, run, [points for _, points in nodes])
        figure.savefig(picture, format=kind, dpi=100)
    with explained(f"cannot write {file}"):
        file.write_bytes(picture.getvalue())


def _fill(figure: Any, run: Run, nodes: Sequence[Sequence[series.Point]]) -> None:
    length = max(points[-1][series.TIME] for points in nodes) / 1000
    unit, seconds = next((pair for pair in _TIME_UNITS if length >= 3 * pair[1]), _TIME_UNITS[-1])
    edges = [[point[series.TIME] / 1000 / seconds for point in points] for points in nodes]
    *counters, memory = figure.subplots(3, sharex=True)

    def steps(axes: Any, values: Sequence[Sequence[float]], label: str, colour: str) -> None:
        for index, (heights, times) in enumerate(zip(values, edges, strict=True)):
            axes.stairs(heights, times, color=colour, fill=True, alpha=0.15)
            axes.stairs(heights, times, color=colour, linewidth=1.5, label=None if index else label)

    for axes, (title, lines) in zip(counters, _PANELS.items(), strict=True):
        for label, counter, name, colour in lines:
            if name in run:
                rates = [series.rates(points, counter) for points in nodes]
                steps(axes, rates, f"{label}: {table.size(run[name])}", colour)
        _finish(axes, title, "B/s")
    if "MemoryPeakAnonBytes" in run:
        levels = [[point[series.MEMORY] for point in points[1:]] for points in nodes]
        steps(memory, levels, f"anonymous and shared: up to {table.size(run['MemoryPeakAnonBytes'])}", _GREEN)
    if peak := run.get("MemoryPeakBytes"):
        memory.axhline(peak, color=_GREY, linestyle=":", label=f"peak with page cache: {table.size(peak)}")
    _finish(memory, "memory", "B")
    memory.set_xlim(0, length / seconds)
    memory.set_xlabel(f"{unit} since {dates.shown(run[reports.START])}")
    name = table.text(run.get("JobBatchName"))[:40]
    place = f"{len(nodes)} nodes" if nodes[1:] else table.text(reports.machine(run))
    job = f"Job {run['ClusterId']}.{run['ProcId']} ({name}) of {table.text(run['Owner'])}"
    figure.suptitle(f"{job}, run {run['DockerNetRun']}, on {place}")


def _finish(axes: Any, title: str, unit: str) -> None:
    from matplotlib.ticker import EngFormatter

    axes.set_title(title, loc="left", fontweight="bold")
    axes.set_ylim(0, max(1.05 * axes.get_ylim()[1], 1000))
    axes.yaxis.set_major_formatter(EngFormatter(unit))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0, borderpad=0.2)
    else:
        axes.text(0.5, 0.5, "not measured", transform=axes.transAxes, ha="center", color=_GREY)
