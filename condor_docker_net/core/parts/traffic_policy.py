"""The rate limits, quotas, egress rules and traffic classes on a run's link, and the counters that they keep."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ... import attributes
from ...errors import Error
from ...network import filter_counters, filters, links, matches, nftables, shaping, shared_queues
from ...settings.policy import has_node_limit, with_places
from ...values import OUTSIDE, Policy, Usage
from .. import Details, NodeNetwork, Part, QuotaUsed, Run
from .limiter import OWN, THROTTLE, Limiter, Member, name_of

_PAUSE_SECONDS = 60


def used_up(policy: Policy, tally: Mapping[str, int]) -> dict[str, str]:
    """Return each quota that has stopped a packet, in words, by the suffix of its counters."""
    found = {}
    for suffix, size in filters.quotas(policy).items():
        if tally.get(filters.OVER_IN + suffix) or tally.get(filters.OVER_OUT + suffix):
            found[suffix] = f"network quota of {size:,} bytes (DOCKER_NET_QUOTA{suffix.upper()})"
    return found


class TrafficPolicy(Part):
    """The link calls this part, because the policy must be in force before the link carries its first packet."""

    name = "policy"

    @dataclass
    class Record:
        table: str | None = None  # the name of its nftables table, which is the link's, once it needs one
        tally: dict[str, int] = field(default_factory=dict)  # the counters of all its tables so far
        earlier: dict[str, int] = field(default_factory=dict)  # of those that were flushed or replaced
        over_quota: bool = False
        staged: dict[str, int] = field(default_factory=dict)  # what URL transfers have used of each quota
        is_throttled: bool = False  # by root, on this node
        held: dict[str, float] = field(default_factory=dict)  # the seconds for which each limit has held it back
        drops: int = 0  # by its queues

    record: Record

    def __init__(self, run: Run, record: Record) -> None:
        super().__init__(run, record)
        self._limiter = self.node.shared(Limiter)
        self._link: links.Link | None = None
        self._is_applying = False

    def attach(self, link: links.Link) -> None:
        """Note the run's link, and have the limiter watch its queues."""
        self._link = link
        self._limiter.members[self.run.id] = Member(self.run, link, self._note_queues, self._reapply)

    async def apply(self, link: links.Link) -> None:
        """Put the run's policy into force on its link, in the place of any older one."""
        self.attach(link)
        await self.change(force=True)

    def _reapply(self) -> None:
        if not self._is_applying and self._link:
            self.run.post("restoring a job's policy", lambda: self.change(force=True))

    async def throttle(self, megabits: float) -> None:
        await self.change(bandwidth=megabits)
        self.record.is_throttled = True

    async def change(self, *, force: bool = False, **changes: Any) -> None:
        """Change the policy, and adapt it to the node's present limits. A link that is made later gets it then."""
        before, link = self.run.spec.policy, self._link
        policy = self._fitted(replace(before, **changes))
        if policy == before and not force:
            return
        # In the shared queues some counters hang elsewhere, so the table begins again.
        afresh = bool(self.record.table) and policy.seat != before.seat
        if afresh:
            self.read_table()
        if policy != before:
            self.run.amend(policy=policy)
        try:
            self._is_applying = True
            if link and (self.record.table or filters.is_needed(policy)):
                await self._enforce(link, policy, afresh=afresh)
        except Error as error:  # the node's fault, such as a kernel module that it lacks
            self.run.amend(policy=before)
            self.node.problems.set_for(_PAUSE_SECONDS, "policy", f"cannot enforce a job's network policy: {error}")
            raise
        finally:
            self._is_applying = False

    def _fitted(self, policy: Policy) -> Policy:
        """Return the policy with a lane for each class that has a rate limit, and with a seat if it needs one."""
        settings = self.node.settings
        named = [*policy.class_rates, *settings.class_node_limits, *(each.traffic_class for each in policy.throttles)]
        policy = with_places(policy, settings, named)
        limited = (name for name in named if name in policy.places or name == OUTSIDE)
        lanes = tuple(dict.fromkeys([*policy.lanes, *limited]))[: shared_queues.MAX_LANES]
        for name in sorted(set(named) - {"", *lanes}):
            self.run.add_gap(f"a limit in class {name} was not applied: this node has no such class, or too many")
        if self._link:
            policy = replace(policy, lanes=lanes, under_node_limit=policy.under_node_limit or has_node_limit(settings))
        if self._link and not self.record.table:
            policy = replace(policy, has_detour=self.node.shared(NodeNetwork).needs_detour)
        is_new = self._link and policy.needs_seat and not policy.seat
        return replace(policy, seat=self._limiter.free_seat()) if is_new else policy

    async def _enforce(self, link: links.Link, policy: Policy, *, afresh: bool) -> None:
        record, earlier = self.record, self.record.earlier
        if afresh or not filter_counters.read(link.name, policy):
            earlier = dict(record.tally)
        record.table, used = link.name, self.used()
        self.run.save()

        def steps() -> None:
            if filters.needs_ifb(policy):
                links.ensure_ifb(link.ifb, link.mtu)
            filters.apply(link, policy, used, afresh=afresh)
            record.earlier = earlier
            if links.exists(link.ifb):
                shaping.shape(link, 0 if policy.seat else policy.ceiling)

        if policy.seat:
            await self._limiter.update()
        await asyncio.to_thread(steps)
        self.run.save()

    def used(self) -> dict[str, int]:
        """Return how much of each quota the run has used, by the suffix of its counters."""
        record, policy, usage = self.record, self.run.spec.policy, self.run.state.usage
        quotas, gone = filters.quotas(policy), used_up(policy, record.tally)
        own = {suffix: record.tally.get(filters.SPENT + suffix, 0) for suffix in quotas}
        own[""] = (usage.network_in or 0) + (usage.network_out or 0)
        return {key: size if key in gone else own[key] + record.staged.get(key, 0) for key, size in quotas.items()}

    def read_table(self) -> None:
        run, record, policy = self.run, self.record, self.run.spec.policy
        if not record.table or self._is_applying:
            return
        counts = filter_counters.read(record.table, policy)
        record.tally |= {name: record.earlier.get(name, 0) + count for name, count in counts.items()}
        if record.tally.get(filters.DENIED) and "denied" not in run.state.notes:
            where = matches.first_denied(nftables.NFPROTO_NETDEV, record.table, "", policy)
            run.tell("denied", f"Network: the pool's rules refused {where}", **{attributes.FIRST_DENIED: where})
        for suffix, quota in used_up(policy, record.tally).items():
            record.over_quota |= not suffix
            if (topic := f"quota{suffix}") not in run.state.notes:
                run.tell(
                    topic, f"Network: the job has used its {quota}", NetworkQuotaExceeded=True, NetworkQuotaUsed=quota
                )
                if policy.hold_at_quota:
                    run.fail(QuotaUsed(f"The job has used its {quota}"))

    def _note_queues(self, limit: str | None, seconds: float, drops: int) -> None:
        if self.run.state.ended is not None:
            return
        self.record.drops += drops
        if limit is not None:
            limit = self._own_limit() if limit == OWN else limit
            self.record.held[limit] = self.record.held.get(limit, 0) + seconds
            if limit.startswith(THROTTLE):
                self.run.tell(limit, f"Network: slowed by {limit}")

    def _own_limit(self) -> str:
        policy = self.run.spec.policy
        for each in policy.throttles:
            if each.rate == policy.ceiling and not each.is_total and not each.traffic_class:
                return name_of(each)
        if self.record.is_throttled and policy.ceiling == policy.bandwidth:
            return f"{THROTTLE} of {policy.ceiling:g} Mb/s"
        kind = attributes.OWN_REQUEST if policy.ceiling in (policy.requested, policy.lowered) else "the pool's limit"
        return f"{kind} of {policy.ceiling:g} Mb/s"

    def uncharged(self) -> Usage:
        """Return, as negative figures, what crossed the link but was refused, or was the daemon's own DHCP."""
        over = (filters.OVER_OUT + suffix for suffix in filters.quotas(self.run.spec.policy))
        directions = ((filters.ASIDE_IN,), (filters.ASIDE_OUT, filters.DENIED, *over))
        tally, units = self.record.tally, ("", filter_counters.PACKETS)
        counts = (-sum(tally.get(name + unit, 0) for name in names) for unit in units for names in directions)
        return Usage(*counts) if tally else Usage()

    def describe(self, on_link: Usage) -> Details:
        """Return the policy's attributes. Traffic beside the link counts for no class, and so as outside."""
        record, policy = self.record, self.run.spec.policy
        details = attributes.of_policy(policy, record.tally.get(filters.DENIED + filter_counters.PACKETS, 0))
        details[attributes.THROTTLED_SECONDS] = round(sum(record.held.values()), 1)
        if record.held:
            details[attributes.THROTTLED_BY] = max(record.held, key=record.held.__getitem__)
        counters, fields = (filters.ALL_IN, filters.ALL_OUT), ("network_in", "network_out")
        for counter, figure, prefix in zip(counters, fields, attributes.CLASS_PREFIXES, strict=True):
            total = getattr(self.run.state.usage, figure) or 0
            own = min(max(getattr(on_link, figure) or 0, 0), total)
            if shares := filter_counters.by_class(record.tally, counter, policy, own):
                shares[OUTSIDE] += total - own
            details |= {prefix + name: share for name, share in shares.items()}
        return details

    async def release(self) -> None:
        if self.record.table:
            await asyncio.to_thread(filters.delete, self.record.table)
        if self.run.is_over:  # and not only its link is being replaced
            self._limiter.members.pop(self.run.id, None)
            if self.run.spec.policy.seat:
                await self._limiter.update()
