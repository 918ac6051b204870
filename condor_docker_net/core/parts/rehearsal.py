"""Under DOCKER_NET_ENFORCE = false, records what the policy would have done to a run."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ... import attributes
from ...network import filter_counters, filters, matches, nftables
from ...values import OUTSIDE, Policy
from .. import Details, Node, NodeNetwork, Part, Run
from .traffic_policy import TrafficPolicy

_WAYS = (filters.ALL_IN, filters.ALL_OUT)
_ANY = ""  # the class of all traffic

Limit = tuple[str, str, str]  # a knob without its prefix, whose traffic it is for, and the class


class _Loads(defaultdict[tuple[Limit, str], float]):
    """The Mb/s, each way, of all runs that each limit would hold together."""

    def __init__(self, node: Node) -> None:
        super().__init__(float)


class Rehearsal(Part):
    name = "rehearsal"

    @dataclass
    class Record:
        outcomes: dict[str, str] = field(default_factory=dict)  # by knob

    record: Record

    def __init__(self, run: Run, record: Record) -> None:
        super().__init__(run, record)
        self._shares: dict[tuple[Limit, str], float] = {}  # its part of the node's loads
        self._counts: dict[tuple[str, str], int] = {}
        self._rated = 0.0

    async def start(self, pid: int | None) -> None:
        self._rated = self._rated or time.monotonic()

    async def stop(self) -> None:
        self._rated = min(self._rated, time.monotonic() - 1)  # so that the final reading has rates too

    def read(self) -> None:
        if not (policy := self.run.spec.policy.unenforced) or not self.run.spec.has_link:
            return
        tally = self.run.part(TrafficPolicy).record.tally
        if tally.get(filters.WOULD + filters.DENIED + filter_counters.PACKETS) and "EGRESS" not in self.record.outcomes:
            table = self.run.part(TrafficPolicy).record.table or ""
            where = matches.first_denied(nftables.NFPROTO_NETDEV, table, filters.WOULD, policy)
            self._note("EGRESS", f"refused {where}")
        counts: dict[tuple[str, str], int] = {}
        for way in _WAYS:
            known = {name: tally.get(f"{filters.WOULD}{way}_{name}", 0) for name in policy.places}
            total = tally.get(filters.WOULD + way, 0)
            shares = known | {OUTSIDE: total - sum(known.values()), _ANY: total}
            counts |= {(name, way): count for name, count in shares.items()}
        for name, size in (*policy.class_quotas.items(), (_ANY, policy.quota)):
            if 0 < size < sum(counts.get((name, way), 0) for way in _WAYS):
                verb = "held the job" if policy.hold_at_quota else "cut the job off"
                self._note(knob := _knob("QUOTA", name), f"{verb} at {size:,} bytes (DOCKER_NET_{knob})")
        if (seconds := time.monotonic() - self._rated) >= 1:
            if self._rated:  # which it is not after a restart of the daemon
                moved = {key: count - self._counts.get(key, 0) for key, count in counts.items()}
                self._judge_rates(policy, {key: count / 125_000 / seconds for key, count in moved.items()})
            self._counts, self._rated = counts, time.monotonic()

    def _limits(self, policy: Policy) -> Iterator[tuple[Limit, float]]:
        job, uplink = self.run.spec.job, self.node.shared(NodeNetwork).uplink
        own = (*policy.class_rates.items(), (_ANY, policy.ceiling))
        yield from ((("BANDWIDTH", self.run.id, name), rate) for name, rate in own)
        yield ("OWNER_LIMIT", job.owner, _ANY), policy.owner_limit
        yield ("GROUP_LIMIT", job.accounting_group.lower(), _ANY), policy.group_limit
        if strict := self.node.settings.unenforced:
            common = (*strict.class_node_limits.items(), (_ANY, strict.node_limit))
            yield from ((("NODE_LIMIT", "", name), uplink.limit(knob)) for name, knob in common)

    def _judge_rates(self, policy: Policy, rates: dict[tuple[str, str], float]) -> None:
        limits = {limit: rate for limit, rate in self._limits(policy) if rate}
        self._share({(limit, way): rates.get((limit[2], way), 0) for limit in limits for way in _WAYS})
        loads = self.node.shared(_Loads)
        for (limit, way), own in self._shares.items():
            if own and loads[limit, way] > limits[limit]:
                knob = _knob(limit[0], limit[2])
                is_request = knob == "BANDWIDTH" and limits[limit] == policy.requested
                source = attributes.OWN_REQUEST if is_request else f"DOCKER_NET_{knob}"
                self._note(knob, f"slowed {loads[limit, way]:.1f} Mb/s to {limits[limit]:g} ({source})")

    def _share(self, shares: dict[tuple[Limit, str], float]) -> None:
        loads = self.node.shared(_Loads)
        for key in self._shares.keys() | shares.keys():
            loads[key] += shares.get(key, 0) - self._shares.get(key, 0)
            if loads[key] < 1e-6:
                del loads[key]
        self._shares = shares

    def _note(self, knob: str, outcome: str) -> None:
        if knob not in self.record.outcomes:
            self.record.outcomes[knob], self.run.has_news = outcome, True

    async def release(self) -> None:
        self._share({})

    def details(self) -> Details:
        policy = self.run.spec.policy
        outcomes = [*filter(None, [policy.refusal]), *self.record.outcomes.values()]
        return {attributes.WOULD_HAVE: attributes.shortened("; ".join(outcomes))} if policy.unenforced else {}


def _knob(name: str, traffic_class: str) -> str:
    return f"{name}_{traffic_class}".rstrip("_").upper()
