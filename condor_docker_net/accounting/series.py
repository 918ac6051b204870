"""Keeps a run's resource use over time, in at most MAX_POINTS points."""

import json
import zlib
from collections.abc import Sequence
from itertools import accumulate, pairwise

from ..values import Usage

MAX_POINTS = 120

# Milliseconds since the start; the totals so far of network in, network out, read and written; and the most
# anonymous memory seen since the point before. What was not measured is 0 here, and undefined in the run's totals.
Point = Sequence[int]
TIME, NETWORK_IN, NETWORK_OUT, READ, WRITTEN, MEMORY = range(6)
WIDTH = 6


def extended(series: Sequence[list[int]], seconds: float, usage: Usage, memory: int) -> list[list[int]]:
    """Return the series with one more point, thinned if it is full. Counters are totals, so no byte is lost."""
    points = list(series) or [[0] * WIDTH]
    if (usage.memory_peak_anon or 0) > max(point[MEMORY] for point in points):
        memory = usage.memory_peak_anon or 0  # a spike between two points
    counters = usage.network_in, usage.network_out, usage.read_bytes, usage.write_bytes
    milliseconds = max(round(seconds * 1000), points[-1][TIME] + 1)  # the clock may be set back
    points.append([milliseconds, *(count or 0 for count in counters), memory])
    if len(points) > MAX_POINTS:
        # Drop the point whose neighbours are closest, so that the points stay about evenly spread.
        index = min(range(1, len(points) - 1), key=lambda i: points[i + 1][TIME] - points[i - 1][TIME])
        dropped = points.pop(index)
        points[index] = [*points[index][:MEMORY], max(points[index][MEMORY], dropped[MEMORY])]
    return points


def has_grown(series: Sequence[Point], since: int) -> bool:
    """Return whether the series has grown by more than one average interval since the time `since`."""
    return bool(series) and series[-1][TIME] - since > series[-1][TIME] / MAX_POINTS


def rates(series: Sequence[Point], counter: int) -> list[float]:
    """Return a counter's rate, in bytes a second, between each point and the next."""
    return [1000 * (b[counter] - a[counter]) / max(b[TIME] - a[TIME], 1) for a, b in pairwise(series)]


def pack(series: Sequence[Point]) -> bytes | None:
    """Compress a series. It is stored by column as differences, which compress far better than totals."""
    columns = [[b - a for a, b in pairwise((0, *column))] for column in zip(*series, strict=True)]
    return zlib.compress(json.dumps(columns, separators=(",", ":")).encode()) if columns else None


def unpack(packed: bytes | None) -> list[list[int]]:
    columns = json.loads(zlib.decompress(packed)) if packed else []
    return [list(point) for point in zip(*map(accumulate, columns), strict=True)]
