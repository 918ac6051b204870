"""Divides limited rates among jobs, in one direction. This is only arithmetic; shared_queues.py applies the result.

HTB lends what is idle to each queue in turn, so alone it would give an owner with ten jobs ten times as much. We give
each queue its fair share as its own rate, and leave HTB only the rest to lend. The rates never add up to more than a
cap, so each cap holds in the kernel, whether or not the shares are current.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

UNLIMITED = 10.0**6  # Mb/s, like all rates here
LEAST = 0.008
_ASSIGNED = 0.95  # of a share. The rest is there at once for a job that begins to send.
_ROOM_TO_GROW = 1.2
_CLAIMED = 2  # a lane that wants more has so many times its use kept from the others, up to its share
_STEP = 1.05  # uses are rounded up to its powers, so that a steady load changes nothing

Key = TypeVar("Key", bound=tuple[str, ...])
Path = tuple[str, ...]  # of a class in the tree; the root's is empty


class Lane(NamedTuple):
    """One queue: a job's traffic in one class, or all its other traffic."""

    group: str
    owner: str
    run: str
    traffic_class: str


@dataclass(frozen=True)
class Cap:
    name: str
    rate: float
    lanes: Collection[Lane]


class Load(NamedTuple):
    use: float = LEAST  # in the last second
    is_hungry: bool = False  # it was held back, and would take more


class Rates(NamedTuple):
    own: float
    ceiling: float
    is_hungry: bool = False


@dataclass(frozen=True)
class Plan:
    tree: dict[Path, Rates]
    shares: dict[Lane, float]
    held_by: dict[Lane, str]  # the cap that keeps a lane below its demand


def rounded(use: float) -> float:
    return float(_STEP ** math.ceil(math.log(use, _STEP))) if use > LEAST else LEAST


def divide(rate: float, demands: Mapping[Key, float], depth: int = 0) -> dict[Key, float]:
    """Divide a rate evenly by the keys' first element, then by their second, and so on. Nobody gets beyond a demand."""
    if sum(demands.values()) <= rate:
        return dict(demands)
    if len(demands) == 1:
        return dict.fromkeys(demands, rate)
    groups: dict[str, dict[Key, float]] = defaultdict(dict)
    for key, wanted in demands.items():
        groups[key[depth]][key] = wanted
    shares: dict[Key, float] = {}
    for served, group in enumerate(sorted(groups.values(), key=lambda group: sum(group.values()))):
        part = min(sum(group.values()), rate / (len(groups) - served))
        shares |= divide(part, group, depth + 1)
        rate = max(rate - part, 0)
    return shares


def allocate(
    demands: Mapping[Lane, float], promised: Mapping[Lane, float], caps: Sequence[Cap]
) -> tuple[dict[Lane, float], dict[Lane, str]]:
    """Return each lane's share, and the cap that decided it. Within a cap what is promised comes first."""
    shares, held_by = dict(demands), {}
    for cap in sorted(caps, key=lambda cap: (len(cap.lanes), cap.rate)):
        first = divide(cap.rate, {lane: min(promised.get(lane, 0), shares[lane]) for lane in cap.lanes})
        rest = divide(max(cap.rate - sum(first.values()), 0), {lane: shares[lane] - first[lane] for lane in first})
        for lane in cap.lanes:
            if (share := first[lane] + rest[lane]) < 0.999 * shares[lane]:
                held_by[lane] = cap.name
            shares[lane] = share
    return shares, held_by


def promises(demands: Mapping[Lane, float], guarantees: Mapping[str, float]) -> dict[Lane, float]:
    """Spread each job's guarantee over its lanes: by their demand, and what is left of it evenly."""
    jobs: dict[str, dict[Lane, float]] = defaultdict(dict)
    for lane in (lane for lane in demands if guarantees.get(lane.run)):
        jobs[lane.run][lane] = demands[lane]
    promised: dict[Lane, float] = {}
    for run, lanes in jobs.items():
        used = divide(guarantees[run], lanes)
        promised |= {lane: rate + (guarantees[run] - sum(used.values())) / len(used) for lane, rate in used.items()}
    return promised


def path(lane: Lane, on_top: Collection[str]) -> Path:
    """Return a lane's place in the tree. A class with a limit for the node is on top, so that one queue keeps it."""
    return (lane.traffic_class if lane.traffic_class in on_top else "", *lane)


def demands_of(loads: Mapping[Lane, Load]) -> dict[Lane, float]:
    return {lane: UNLIMITED if load.is_hungry else load.use for lane, load in loads.items()}


def plan(
    loads: Mapping[Lane, Load], guarantees: Mapping[str, float], caps: Sequence[Cap], on_top: Collection[str]
) -> Plan:
    """Return the rates of all classes in the tree."""
    demands = demands_of(loads)
    promised = promises(demands, guarantees)
    fair, held_by = allocate(demands, promised, caps)
    padded = {lane: min(wanted * _ROOM_TO_GROW, UNLIMITED) for lane, wanted in demands.items()}
    roomy = reserved = allocate(padded, promised, caps)[0]
    if promised:  # a request is kept free even while it is idle
        reserved = allocate({lane: max(padded[lane], promised.get(lane, 0)) for lane in padded}, promised, caps)[0]
    # If the others borrowed all that a lane leaves, the link would stay full, and its sender might never speed up.
    claims = {
        lane: max(load.use, min(_CLAIMED * load.use, UNLIMITED if load.is_hungry else promised.get(lane, 0)))
        for lane, load in loads.items()
    }
    allowed, crowded = allocate(claims, promised, caps)
    paths = {lane: path(lane, on_top) for lane in demands}
    ceilings = _ceilings(paths, roomy, caps)
    tree = {node: Rates(LEAST, max(ceiling, LEAST)) for node, ceiling in ceilings.items()}
    tree[()] = Rates(ceilings[()], ceilings[()])
    for lane, node in paths.items():
        sure = min(promised.get(lane, 0), reserved[lane])
        own = max(sure + _ASSIGNED * (reserved[lane] - sure), LEAST)
        ceiling = min(ceilings[node], allowed[lane] if lane in crowded else UNLIMITED)
        tree[node] = Rates(own, max(ceiling, own), loads[lane].is_hungry)
    return Plan(tree, fair, held_by)


def _ceilings(paths: Mapping[Lane, Path], shares: Mapping[Lane, float], caps: Sequence[Cap]) -> dict[Path, float]:
    """Put each cap on the highest classes that hold only its lanes. If there are several, they divide it."""

    def upwards(lanes: Collection[Lane]) -> Counter[Path]:
        return Counter(paths[lane][:length] for lane in lanes for length in range(len(paths[lane]) + 1))

    sizes = upwards(paths)
    ceilings = dict.fromkeys(sizes, UNLIMITED)
    for cap in caps:
        inside, parts = upwards(cap.lanes), defaultdict[Path, float](float)
        for lane in cap.lanes:
            ancestors = (paths[lane][:length] for length in range(len(paths[lane]) + 1))
            parts[next(node for node in ancestors if inside[node] == sizes[node])] += shares[lane]
        spare = max(cap.rate - sum(parts.values()), 0) / max(len(parts), 1)
        for node, part in parts.items():
            ceilings[node] = min(ceilings[node], cap.rate if len(parts) == 1 else part + spare)
    return ceilings
