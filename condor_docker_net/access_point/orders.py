"""Works out what to order each node: which of its jobs are throttled, its part of each total, and edited requests."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import Error
from ..network.fair_shares import UNLIMITED, divide
from ..schedulers.htcondor import pool_ads
from ..schedulers.htcondor.collector import Ad, host_of
from ..schedulers.htcondor.courier import Courier
from ..schedulers.htcondor.throttles import Common, NodeOrders, Rule, name_of
from ..values import OUTSIDE
from . import throttle_desk

_NAMES = ["ClusterId", "ProcId", "RemoteHost"]
_EDITED = "RequestBandwidth > 0 && RequestBandwidth =!= BandwidthProvisioned"
_ROOM_TO_GROW = 1.1
_KEPT_FREE = 0.1  # of an even part, for a node whose jobs are idle

Wanted = Mapping[str, Mapping[str, tuple[float, float]]]  # by machine and throttle, in and out


class Orders:
    def __init__(self, courier: Courier, schedd: str, throttles: Path) -> None:
        self.ad = Ad()  # what the orders add to the access point's ad
        self.node_ads: Mapping[str, Ad] = {}  # by machine. The desk's thread reads it, so it is replaced whole.
        self._courier, self._schedd, self._throttles = courier, schedd, throttles

    def check(self, rule: Rule) -> list[str]:
        """Return the nodes' reasons not to obey a throttle. Raises an Error if none has its class."""
        ads = self.node_ads
        old = [machine for machine, ad in ads.items() if "Classes" not in ad]
        known = ("", OUTSIDE)
        lacking = [
            name for name, ad in ads.items() if rule.traffic_class not in (*known, *str(ad.get("Classes")).split())
        ]
        if lacking and len(lacking) == len(ads):
            raise Error(f"no node has the traffic class {rule.traffic_class}; see DOCKER_NET_CLASS_<NAME>")
        reasons = {"an earlier release": old, f"no class {rule.traffic_class}": sorted(set(lacking) - set(old))}
        warnings = [
            f"it will not hold on {len(nodes)} nodes with {why}, such as {nodes[0]}"
            for why, nodes in reasons.items()
            if nodes
        ]
        return warnings + ["no node is heard just now; run condor_docker_net doctor"] * (not ads)

    def give(self, wanted: Wanted) -> None:
        rules = throttle_desk.read(self._throttles).rules
        common = Common(rules, len(wanted))
        self.ad = {name: text for name, text in self.ad.items() if name != "Throttles"}
        self.ad |= pool_ads.of_orders(common, {})  # these hold even if the schedd does not answer
        self.ad = pool_ads.of_orders(common, work_out(self._courier, self._schedd, rules, wanted))


def parts_of(rate: float, jobs: Mapping[str, int], wanted: Mapping[str, float]) -> dict[str, float]:
    """Divide a total among nodes, evenly by job. What a node does not want goes to the others."""
    least = _KEPT_FREE * rate / sum(jobs.values())
    each = {node: max(_ROOM_TO_GROW * wanted.get(node, UNLIMITED) / count, least) for node, count in jobs.items()}
    shares = divide(rate, {(f"{node} {n}", node): each[node] for node, count in jobs.items() for n in range(count)})
    parts = dict.fromkeys(jobs, max(rate - sum(shares.values()), 0) / len(jobs))
    for (_, node), share in shares.items():
        parts[node] += share
    return {node: float(f"{part:.3g}") for node, part in parts.items()}


def work_out(courier: Courier, schedd: str, rules: Sequence[Rule], wanted: Wanted) -> dict[str, NodeOrders]:
    """Return the orders by machine. Each throttle costs the schedd one pass over its queue, and the requests one."""

    def running(constraint: str, *more: str) -> list[tuple[str, str, dict[str, Any]]]:
        found = courier.ask("jobs", f"JobStatus == 2 && ({constraint})", [*_NAMES, *more])
        return [(host_of(ad.get("RemoteHost")), "{ClusterId}.{ProcId}".format(**ad), ad) for ad in found]

    orders: dict[str, NodeOrders] = defaultdict(NodeOrders)
    for machine, job, ad in running(_EDITED, "RequestBandwidth"):
        if type(ad.get("RequestBandwidth")) in (int, float):
            orders[machine].requests[job] = ad["RequestBandwidth"]
    for rule in rules:
        jobs, name = running(rule.constraint), name_of(schedd, rule.number)
        for machine, job, _ in jobs:
            orders[machine].throttles.setdefault(job, []).append(rule.number)
        if rule.is_total and (counts := Counter(machine for machine, _, _ in jobs)):
            known = {machine: rates[name] for machine, rates in wanted.items() if name in rates}
            into, out = (parts_of(rule.rate, counts, {node: known[node][way] for node in known}) for way in (0, 1))
            for machine in counts:
                orders[machine].allowances[rule.number] = into[machine], out[machine]
    return dict(orders)
