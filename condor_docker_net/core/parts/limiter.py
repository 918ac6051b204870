"""Watches the queues of all runs that have a rate limit, and keeps the shares in the node's shared queues fair."""

import asyncio
import contextlib
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from ...errors import CannotServe, Error
from ...network import fair_shares, links, queue_counters, shared_queues
from ...network.fair_shares import LEAST, UNLIMITED, Cap, Lane, Load, Plan
from ...network.queue_counters import Counts
from ...values import Policy, Throttle
from .. import Node, NodeNetwork, Run

TICK_SECONDS = 1
OWN, THROTTLE = "", "an admin's throttle"  # how the name of a limit begins
_FULL = 0.9  # of its rate: a queue that has carried so much is held back, even if it is empty just now
_WAYS = (0, 1)  # in and out
_MEMORY_SECONDS = 15  # for which a throttle's demand is remembered, since access points hear of it only so often


@dataclass(frozen=True)
class Member:
    run: Run
    link: links.Link
    note: Callable[[str | None, float, int], None]  # takes the limit that has held it back, the seconds and the drops
    reapply: Callable[[], None]

    @property
    def policy(self) -> Policy:
        return self.run.spec.policy

    def lanes(self) -> dict[Lane, int]:
        """Return the number of each of its lanes."""
        job, policy = self.run.spec.job, self.policy
        lanes = (Lane(job.accounting_group.lower(), job.owner, self.run.id, name) for name in ("", *policy.lanes))
        return {lane: shared_queues.number(policy.seat, index) for index, lane in enumerate(lanes)}


def name_of(throttle: Throttle) -> str:
    scope = f" in class {throttle.traffic_class}" * bool(throttle.traffic_class) + " in total" * throttle.is_total
    return f"{THROTTLE} of {throttle.rate:g} Mb/s{scope} for {throttle.subject}"


class Limiter:
    def __init__(self, node: Node) -> None:
        self.members: dict[str, Member] = {}  # by run id
        self.allowances: dict[str, tuple[float, float]] = {}  # this node's part of each total throttle, in and out
        self._node = node
        self._lock = asyncio.Lock()
        self._asked = self._served = 0  # calls of `update`
        self._trees = [shared_queues.Tree(device) for device in shared_queues.DEVICES]
        self._loads: list[dict[Lane, Load]] = [{}, {}]
        self._plans = [Plan({}, {}, {}), Plan({}, {}, {})]
        self._inputs: list[object] = [None, None]  # of those plans
        self._counts: dict[tuple[object, int], Counts] = {}  # by lane or run id, and direction
        self._wanted: dict[tuple[str, int], tuple[float, float]] = {}  # by throttle and direction: how much, and when
        self._looked = time.monotonic()

    def node_limits(self) -> dict[str, float]:
        """Return the limits for all jobs together: by class, and under "" for all their traffic."""
        settings, uplink = self._node.settings, self._node.shared(NodeNetwork).uplink
        limits = {"": settings.node_limit, **settings.class_node_limits}
        return {name: rate for name, knob in limits.items() if (rate := uplink.limit(knob))}

    def free_seat(self) -> int:
        taken = {member.policy.seat for member in self.members.values()}
        if not (seat := next((n for n in range(1, shared_queues.MAX_SEAT + 1) if n not in taken), 0)):
            raise CannotServe(f"the node's shared queues hold {shared_queues.MAX_SEAT} jobs at most")
        return seat

    def wanted(self) -> dict[str, list[float]]:
        """Return what the jobs under each total throttle would use without it, in and out."""
        names = {name for name, _ in self._wanted}
        return {name: [self._wanted.get((name, way), (UNLIMITED, 0))[0] for way in _WAYS] for name in names}

    async def tick(self) -> None:
        """Read the queues, tell each run whether it was held back, and adapt the shares to the demand."""
        async with self._lock:
            now, before, self._counts = time.monotonic(), self._counts, {}
            seconds, self._looked = now - self._looked, now
            self._watch_links(before, seconds)
            self._watch_lanes(before, seconds)
        try:
            await self.update()
            self._node.warnings.set("sharing", None)
        except (Error, OSError) as error:
            self._node.warnings.set("sharing", f"cannot update the node's shared queues: {error}")

    def _moved(
        self, key: tuple[object, int], counts: Counts, before: Mapping[tuple[object, int], Counts], seconds: float
    ) -> tuple[float, int]:
        """Return a queue's Mb/s and its drops since the last look."""
        self._counts[key], old = counts, before.get(key, counts)
        return max(counts.sent - old.sent, 0) / 125_000 / seconds, max(counts.drops - old.drops, 0)

    def _watch_links(self, before: Mapping[tuple[object, int], Counts], seconds: float) -> None:
        shaped = [member for member in self.members.values() if member.policy.ceiling and not member.policy.seat]
        found = queue_counters.of_token_buckets() if shaped else {}
        for member in shaped:
            is_held, dropped = False, 0
            for way, device in zip(_WAYS, (member.link.name, member.link.ifb), strict=True):
                with contextlib.suppress(OSError, KeyError):  # it is just being made, or has gone
                    counts = found[socket.if_nametoindex(device)]
                    use, drops = self._moved((member.run.id, way), counts, before, seconds)
                    is_held |= bool(counts.backlog or drops or use >= _FULL * member.policy.ceiling)
                    dropped += drops
            member.note(OWN if is_held else None, seconds, dropped)

    def _watch_lanes(self, before: Mapping[tuple[object, int], Counts], seconds: float) -> None:
        seated = [member for member in self.members.values() if member.policy.seat]
        found = [tree.counters() for tree in self._trees] if seated else []
        on_top, self._loads = self.node_limits(), [{}, {}]
        for member in seated:
            limit, dropped = None, 0
            for lane, number in member.lanes().items():
                for way, plan in enumerate(self._plans):
                    counts, rates = found[way].get(number, Counts()), plan.tree.get(fair_shares.path(lane, on_top))
                    use, drops = self._moved((lane, way), counts, before, seconds)
                    is_full = bool(rates and use >= _FULL * max(rates.own, 2 * LEAST))
                    is_hungry = counts.backlog or drops or is_full
                    self._loads[way][lane] = Load(fair_shares.rounded(use), bool(is_hungry))
                    if is_hungry and lane in plan.held_by and (counts.backlog or use >= _FULL * plan.shares[lane]):
                        limit = limit or plan.held_by[lane]
                    dropped += drops
            member.note(limit, seconds, dropped)

    async def update(self) -> None:
        """Bring the shared queues in line with the members and their demand. All who are waiting share one plan."""
        mine = self._asked = self._asked + 1
        async with self._lock:
            if self._served < mine:
                covered = self._asked
                await self._update()
                self._served = covered

    async def _update(self) -> None:
        if not (seated := [member for member in self.members.values() if member.policy.seat]):
            self._wanted.clear()
            if any(map(links.exists, shared_queues.DEVICES)):
                await asyncio.to_thread(links.delete, *shared_queues.DEVICES)
            return
        if not all(map(links.exists, shared_queues.DEVICES)):
            await asyncio.to_thread(shared_queues.ensure_devices)
            for tree in self._trees:
                tree.forget()
            for member in seated:  # whose rules name the old devices
                member.reapply()
        numbers = {lane: number for member in seated for lane, number in member.lanes().items()}
        guarantees, on_top = {each.run.id: each.policy.guarantee for each in seated}, self.node_limits()
        caps, totals = list(self._caps(seated)), _totals(seated)
        for way, tree in enumerate(self._trees):
            loads = {lane: self._loads[way].get(lane, Load()) for lane in numbers}
            shared = [
                Cap(name_of(t), self.allowances.get(t.name, (t.rate,) * 2)[way], its) for t, its in totals.items()
            ]
            if self._inputs[way] != (inputs := (loads, guarantees, caps + shared, on_top)):
                self._inputs[way], self._plans[way] = inputs, fair_shares.plan(*inputs)
            if totals:
                demands = fair_shares.demands_of(loads)
                free = fair_shares.allocate(demands, fair_shares.promises(demands, guarantees), caps)[0]
                self._note_wanted(way, {t.name: sum(free[lane] for lane in its) for t, its in totals.items()})
            leaves = {fair_shares.path(lane, on_top): number for lane, number in numbers.items()}
            await asyncio.to_thread(tree.apply, self._plans[way].tree, leaves)

    def _note_wanted(self, way: int, rates: Mapping[str, float]) -> None:
        now = time.monotonic()
        self._wanted = {key: value for key, value in self._wanted.items() if now - value[1] < _MEMORY_SECONDS}
        for name, rate in rates.items():
            self._wanted[name, way] = max((min(rate, UNLIMITED), now), self._wanted.get((name, way), (0, 0)))

    def _caps(self, seated: list[Member]) -> Iterator[Cap]:
        """Yield all limits but the total throttles. Of several for an owner or a group the lowest holds."""
        common: dict[tuple[str, str], list[Lane]] = defaultdict(list)
        lowest: dict[tuple[str, str], float] = {}
        node_limits = self.node_limits()
        for member in seated:
            policy, lanes = member.policy, list(member.lanes())
            if policy.ceiling:
                yield Cap(OWN, policy.ceiling, lanes)
            for name, rate in policy.class_rates.items():
                yield Cap(f"its limit of {rate:g} Mb/s in class {name}", rate, _in_class(lanes, name))
            for each in (each for each in policy.throttles if each.traffic_class and not each.is_total):
                yield Cap(name_of(each), each.rate, _in_class(lanes, each.traffic_class))
            limits = {("its owner's jobs", lanes[0].owner): policy.owner_limit}
            limits["its group's jobs", lanes[0].group] = policy.group_limit
            for key, rate in ((key, rate) for key, rate in limits.items() if rate):
                common[key] += lanes
                lowest[key] = min(lowest.get(key, rate), rate)
        for key, lanes in common.items():
            yield Cap(f"the node's limit of {lowest[key]:g} Mb/s for {key[0]}", lowest[key], lanes)
        everybody = [lane for member in seated for lane in member.lanes()]
        for name, rate in node_limits.items():
            scope = f" in class {name}" * bool(name)
            yield Cap(f"the node's limit of {rate:g} Mb/s for all jobs{scope}", rate, _in_class(everybody, name))


def _in_class(lanes: list[Lane], name: str) -> list[Lane]:
    return [lane for lane in lanes if name in ("", lane.traffic_class)]


def _totals(seated: list[Member]) -> dict[Throttle, list[Lane]]:
    totals: dict[Throttle, list[Lane]] = defaultdict(list)
    for member in seated:
        for throttle in (each for each in member.policy.throttles if each.is_total):
            totals[throttle] += _in_class(list(member.lanes()), throttle.traffic_class)
    return totals
