"""Says in a few sentences whether the network held a run back, and what to request next time."""

import math
import textwrap
from collections.abc import Iterator

from .. import attributes
from ..accounting.reports import END, START, Run
from .table import size, text

_NOTICEABLE, _LEAST_SECONDS = 0.05, 2  # a share of the run's time
_HEADROOM = 1.2
_MIB = 1 << 20


def block(run: Run) -> str:
    title = f"Job {run['ClusterId']}.{run['ProcId']}, run {run['DockerNetRun']}, took {_time(_seconds(run))}."
    paragraphs = (" ".join(sentences) for sentences in (_traffic(run), _limits(run), _bandwidth(run), _memory(run)))
    gaps = f"Not everything was measured: {run['DockerNetGaps']}." if run.get("DockerNetGaps") else ""
    lines = (
        textwrap.fill(text(each), 100, initial_indent="  ", subsequent_indent="  ")
        for each in (*paragraphs, gaps)
        if each
    )
    return "\n".join([title, *lines])


def _seconds(run: Run) -> float:
    return float(max(run[END] - run[START], 1))


def _number(run: Run, name: str) -> float:
    """Return a figure, or 0. In a run that only its ad has reported, the owner may have made it a text."""
    return value if isinstance(value := run.get(name), int | float) else 0


def _time(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 120
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )


def _rounded_up(value: float) -> int:
    """Round up to two digits."""
    unit = 10 ** max(len(str(math.ceil(value))) - 2, 0)
    return int(math.ceil(value / unit) * unit)


def _traffic(run: Run) -> Iterator[str]:
    if "NetworkIn" in run:
        yield f"It received {size(run['NetworkIn'])} and sent {size(run.get('NetworkOut'))}."
    if any(staged := [_number(run, name) for name in attributes.STAGED]):
        yield f"Its file transfers received {size(staged[0])} and sent {size(staged[1])}."


def _was_slowed(run: Run) -> bool:
    return _number(run, attributes.THROTTLED_SECONDS) >= max(_NOTICEABLE * _seconds(run), _LEAST_SECONDS)


def _limits(run: Run) -> Iterator[str]:
    held, found = min(_number(run, attributes.THROTTLED_SECONDS), _seconds(run)), []
    if _was_slowed(run):
        cause = run.get(attributes.THROTTLED_BY, "a rate limit")
        found.append(
            f"The network held it back for {_time(held)}, {held / _seconds(run):.0%} of the run, through {cause}."
        )
    if denied := _number(run, "NetworkDeniedPackets") + _number(run, "NetworkStagedDeniedPackets"):
        first = f", first to {run[attributes.FIRST_DENIED]}" if attributes.FIRST_DENIED in run else ""
        found.append(f"The pool's rules refused {denied:.0f} of its packets{first}; only an admin can allow them.")
    if run.get("NetworkQuotaExceeded"):
        found.append(
            f"It was cut off at its {run.get('NetworkQuotaUsed', 'network quota')}; move less, or ask an admin."
        )
    if refused := _number(run, attributes.REFUSED_CONNECTIONS):
        found.append(f"It had too many connections open, and {refused:.0f} more were refused.")
    is_known = attributes.THROTTLED_SECONDS in run or ("NetworkIn" in run and "NetworkBandwidth" not in run)
    yield from found or [
        "No limit of the pool's held it back." if is_known else "It is not known whether the network held it back."
    ]


def _bandwidth(run: Run) -> Iterator[str]:
    requested, cause = _number(run, "NetworkBandwidthRequested"), str(run.get(attributes.THROTTLED_BY))
    peak = max(_number(run, name) for name in attributes.PEAK_RATES) * 8 / 10**6
    if not _was_slowed(run):
        if (
            requested
            and attributes.PEAK_RATES[0] in run
            and (enough := _rounded_up(max(_HEADROOM * peak, 1))) < requested / 2
        ):
            yield f"It used at most {peak:.1f} of the {requested:g} Mb/s that it requested."
            yield f"With request_bandwidth = {enough} it would match sooner."
        elif "NetworkIn" in run:
            yield f"Keep request_bandwidth = {requested:g}." if requested else "It needs no request_bandwidth."
    elif cause.startswith(attributes.OWN_REQUEST):
        yield f"Next time try request_bandwidth = {_rounded_up(2 * (requested or peak))}."
    elif "for all jobs" in cause:
        yield "A request is guaranteed before the rest is shared."
        yield f"Next time try request_bandwidth = {_rounded_up(2 * max(peak, requested, 1))}."
    else:
        yield "A larger request_bandwidth would not help, since an admin has set that limit."


def _memory(run: Run) -> Iterator[str]:
    peak, granted = _number(run, "MemoryPeakAnonBytes") / _MIB, _number(run, "MemoryProvisioned")
    if not peak:
        return
    enough = _rounded_up(max(_HEADROOM * peak, 100))
    yield f"Its memory peaked at {peak:.0f} MiB" + (f" of the {granted:.0f} MiB that it had." if granted else ".")
    if "memory" in run.get("VacateReason", "").lower():  # so the peak is only what it was allowed
        yield f"It was stopped for its memory; try request_memory = {_rounded_up(2 * max(peak, granted))}."
    elif granted and enough <= granted <= 2 * enough:
        yield "That request fits."
    else:
        yield f"Next time use request_memory = {enough}."
