"""The rate limit, quota, egress rules and traffic classes on a run's link, and the counters that they keep."""

import asyncio
from dataclasses import dataclass, field, replace

from ... import attributes
from ...errors import Error
from ...network import filter_counters, filters, links, shaping
from ...values import OUTSIDE, Usage
from .. import Details, Part, QuotaUsed

_PAUSE_SECONDS = 60


class TrafficPolicy(Part):
    """The link calls this part, because the policy must be in force before the link carries its first packet."""

    name = "policy"

    @dataclass
    class Record:
        table: str | None = None  # the name of its nftables table, which is the link's, once it needs one
        tally: dict[str, int] = field(default_factory=dict)  # the counters of all its tables so far
        earlier: dict[str, int] = field(default_factory=dict)  # of those that were flushed or replaced
        over_quota: bool = False

    record: Record

    async def apply(self, link: links.Link) -> None:
        """Put the run's policy into force on its link, in the place of any older one."""
        record, policy, usage = self.record, self.run.spec.policy, self.run.state.usage
        if not record.table and not filters.is_needed(policy):
            return
        if not filter_counters.read(link.name, policy):
            record.earlier = dict(record.tally)
        record.table = link.name
        self.run.save()

        def steps() -> None:
            if filters.needs_ifb(policy):
                links.ensure_ifb(link)
            if links.exists(link.ifb):
                shaping.shape(link, policy.bandwidth)
            used = (usage.network_in or 0) + (usage.network_out or 0)
            filters.apply(link, policy, policy.quota if record.over_quota else used)

        try:
            await asyncio.to_thread(steps)
        except Error as error:  # the node's fault, such as a kernel module that it lacks
            self.node.problems.set_for(_PAUSE_SECONDS, "policy", f"cannot enforce a job's network policy: {error}")
            raise

    async def throttle(self, link: links.Link | None, megabits: float) -> None:
        """Change the rate limit. A link that does not exist yet gets it when it is made."""
        before = self.run.spec.policy
        self.run.amend(policy=replace(before, bandwidth=megabits))
        try:
            if link:
                await self.apply(link)
        except Error:
            self.run.amend(policy=before)
            raise

    def read_table(self) -> None:
        record, policy = self.record, self.run.spec.policy
        counts = filter_counters.read(record.table, policy) if record.table else {}
        record.tally |= {name: record.earlier.get(name, 0) + count for name, count in counts.items()}
        if not record.over_quota and (record.tally.get(filters.OVER_IN) or record.tally.get(filters.OVER_OUT)):
            record.over_quota = self.run.has_news = True
            if policy.hold_at_quota:
                reason = f"The job has used its network quota of {policy.quota:,} bytes (DOCKER_NET_QUOTA)"
                self.run.fail(QuotaUsed(reason))

    def uncharged(self) -> Usage:
        """Return, as negative figures, what crossed the link but was refused, or was the daemon's own DHCP."""
        directions = ((filters.ASIDE_IN,), (filters.ASIDE_OUT, filters.DENIED, filters.OVER_OUT))
        tally, units = self.record.tally, ("", filter_counters.PACKETS)
        counts = (-sum(tally.get(name + unit, 0) for name in names) for unit in units for names in directions)
        return Usage(*counts) if tally else Usage()

    def describe(self, on_link: Usage) -> Details:
        """Return the policy's attributes. Traffic beside the link counts for no class, and so as outside."""
        record, policy = self.record, self.run.spec.policy
        if not record.table:
            return {}
        denied = record.tally.get(filters.DENIED + filter_counters.PACKETS, 0)
        details = attributes.of_policy(policy, denied, record.over_quota)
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
