"""The node's two shared queues, each a tree of HTB classes on an IFB device.

A job's table gives each packet the id of its lane as its priority, and leads it through the device, which then gives
it back to the job's link. The devices exist only while a job needs them.
"""

import contextlib
import itertools
import socket
from collections.abc import Iterator, Mapping

from ..kernel.system import run_program
from . import links, queue_counters
from .fair_shares import Path, Rates

DEVICES = (links.IFB_PREFIX + "ToJobs", links.IFB_PREFIX + "FromJobs")  # in and out, as the jobs see it
MAX_LANES = 15  # of a job, besides that for all its other traffic
MAX_SEAT = 2047
_MAJOR = 0x6364  # the priority stays on the packet, and must mean nothing to a queue of the site's
_FIRST_INNER = (MAX_SEAT + 1) * (MAX_LANES + 1)
_MTU = 65535
# With longer bursts BBR overrates its share, and fills the queue of the real bottleneck.
_BURST_SECONDS, _QUEUE_SECONDS = 0.02, 0.05
_LARGEST_PACKET = 72_000  # the kernel's 64 kB, with the headers that they would have on the wire


def number(seat: int, lane: int) -> int:
    return seat * (MAX_LANES + 1) + lane


def class_id(minor: int) -> str:
    return f"{_MAJOR:x}:{minor:x}"


def ensure_devices() -> None:
    for name in DEVICES:
        links.ensure_ifb(name, _MTU)


def _bytes(megabits: float, seconds: float, least: int) -> int:
    return min(max(int(megabits * 125_000 * seconds), least), 1 << 30)


class Tree:
    """What we have put on one device. A new daemon, or one whose last change failed, starts from an empty tree."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._classes: dict[int, tuple[Path, Rates]] = {}

    def counters(self) -> dict[int, queue_counters.Counts]:
        """Return each class's counters by its number, and notice if somebody has removed any."""
        counts = {}
        with contextlib.suppress(OSError):  # the device has gone
            found = queue_counters.of_classes(socket.if_nametoindex(self.device))
            counts = {handle & 0xFFFF: each for handle, each in found.items()}
        if self._classes.keys() - counts.keys():
            self.forget()
        return counts

    def forget(self) -> None:
        self._classes = {}

    def apply(self, tree: Mapping[Path, Rates], leaves: Mapping[Path, int]) -> None:
        """Change the classes that differ, as `tc class change` does. Those of the leaves have the given numbers."""
        old, self._classes = self._classes, {}
        numbers = {path: minor for minor, (path, _) in old.items() if minor >= _FIRST_INNER} | dict(leaves)
        free = (minor for minor in itertools.count(_FIRST_INNER) if minor not in old)
        numbers |= {path: next(free) for path in tree if path not in numbers}
        new = {numbers[path]: (path, tree[path]) for path in sorted(tree, key=len)}
        if commands := "".join(f"{line}\n" for line in self._changes(old, new, numbers)):
            run_program("tc", "-batch", "-", stdin=commands)
        self._classes = new

    def _changes(
        self, old: Mapping[int, tuple[Path, Rates]], new: Mapping[int, tuple[Path, Rates]], numbers: Mapping[Path, int]
    ) -> Iterator[str]:
        device = f"dev {self.device}"
        if not old:  # HTB cannot replace itself
            yield f"qdisc replace {device} root handle 1: pfifo"
            yield f"qdisc replace {device} root handle {_MAJOR:x}: htb"
        kept = {minor for minor in old.keys() & new.keys() if old[minor][0] == new[minor][0]}
        for minor in sorted(old.keys() - kept, key=lambda minor: -len(old[minor][0])):
            yield f"class delete {device} classid {class_id(minor)}"
        for minor, (path, rates) in new.items():
            if minor in kept and old[minor][1] == rates:
                continue
            parent = class_id(numbers[path[:-1]] if path else 0)
            bursts = (
                _bytes(rates.own, _BURST_SECONDS, 3200),
                _bytes(rates.ceiling, _BURST_SECONDS, _LARGEST_PACKET),
            )
            yield (
                f"class {'change' if minor in kept else 'add'} {device} parent {parent} classid {class_id(minor)} htb "
                f"rate {round(rates.own * 10**6)}bit ceil {round(rates.ceiling * 10**6)}bit "
                f"burst {bursts[0]} cburst {bursts[1]} quantum {_LARGEST_PACKET} prio {rates.is_hungry:d}"
            )
            if minor < _FIRST_INNER:
                limit = _bytes(rates.own, _QUEUE_SECONDS, 4 * _LARGEST_PACKET)
                verb = "change" if minor in kept else "add"
                yield f"qdisc {verb} {device} parent {class_id(minor)} bfifo limit {limit}"
