"""Carries out, on a node, the access points' throttles and the requests that have been lowered in their queues.

An access point speaks only for its own jobs. While it is silent, its last orders hold until they expire.
"""

import contextlib
import time
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import classad2

from ...core import Core, Node, Run
from ...core.parts import Limiter, TrafficPolicy
from ...settings import ads
from ...settings.policy import with_places
from ...values import Job, Policy
from .pool_ads import schedd_of
from .staging import Staging
from .starter import Starter
from .throttles import Common, NodeOrders, name_of

_LEAST = 0.1  # Mb/s


class Orders:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._heard: dict[str, tuple[Common, NodeOrders]] = {}  # by the schedd's name

    def hear(self, schedd: str, common: Common, own: NodeOrders) -> None:
        self._heard[schedd] = common, own
        allowances = {}
        for name, (said, told) in self._heard.items():
            for rule in (rule for rule in said.rules if rule.is_total):
                first = (max(rule.rate / max(said.nodes, 1), _LEAST),) * 2
                into, out = (min(max(0, rate), rule.rate) for rate in told.allowances.get(rule.number, first))
                allowances[name_of(name, rule.number)] = into, out
        self._node.shared(Limiter).allowances = allowances

    def met_by(self, job: Job, ad: Any) -> list[str]:
        """Return the throttles whose constraint a starting job meets, so that they hold from its first packet."""
        met = []
        for rule in self._heard.get(schedd := schedd_of(job.global_id), (Common(),))[0].rules:
            with contextlib.suppress(classad2.ClassAdException, ValueError):
                met += [name_of(schedd, rule.number)] * (ads.evaluate(rule.constraint, ad, ad) is True)
        return met

    def applied(self, policy: Policy, job: Job, met: Collection[str]) -> Policy:
        """Return a job's policy under the present orders."""
        schedd, now = schedd_of(job.global_id), time.time()
        if schedd not in self._heard:
            return replace(policy, throttles=tuple(each for each in policy.throttles if (each.until or now + 1) > now))
        common, own = self._heard[schedd]
        named = own.throttles.get(str(job), ())
        rules = (rule for rule in common.rules if rule.number in named or name_of(schedd, rule.number) in met)
        throttles = tuple(rule.throttle(schedd) for rule in rules if not rule.is_over(now))
        request = own.requests.get(str(job), 0)
        lowered = request if _LEAST <= request < (policy.requested or 10**6) else 0
        policy = replace(policy, throttles=throttles, lowered=lowered)
        return with_places(policy, self._node.settings, (each.traffic_class for each in throttles))

    def carry_out(self, core: Core) -> None:
        for run in core.by_id.values():
            if not run.is_over and self._for(run) != run.spec.policy:
                run.post("throttling a job", partial(self._change, run))

    def _for(self, run: Run) -> Policy:
        """A run stays under a throttle that it has once met, so that a schedd's restart does not lift it."""
        met = [*run.part(Starter).record.throttles, *(each.name for each in run.spec.policy.throttles)]
        return self.applied(run.spec.policy, run.spec.job, met)

    async def _change(self, run: Run) -> None:
        policy = self._for(run)
        if run.spec.has_link:
            await run.part(TrafficPolicy).change(throttles=policy.throttles, lowered=policy.lowered)
        else:
            run.amend(policy=policy)
            if run.state.is_admitted and run.spec.mode != "none":
                run.add_gap(f"a throttle or a lowered request does not apply in {run.spec.mode} mode")
        await run.part(Staging).enforce()
