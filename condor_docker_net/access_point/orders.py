"""Works out what to order each node: which of its jobs are throttled, its part of each total, and edited requests."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ..network.fair_shares import UNLIMITED, divide
from ..schedulers.htcondor.collector import host_of
from ..schedulers.htcondor.courier import Courier
from ..schedulers.htcondor.throttles import NodeOrders, Rule, name_of

_NAMES = ["ClusterId", "ProcId", "RemoteHost"]
_EDITED = "RequestBandwidth > 0 && RequestBandwidth =!= BandwidthProvisioned"
_ROOM_TO_GROW = 1.1
_KEPT_FREE = 0.1  # of an even part, for a node whose jobs are idle

Wanted = Mapping[str, Mapping[str, tuple[float, float]]]  # by machine and throttle, in and out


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
