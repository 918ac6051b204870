"""Reads all nodes' running jobs from the collector, for `top --pool`."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from ... import attributes
from . import collector, pool_ads
from .collector import Ad
from .pool_ads import Row

_FIGURES = (*attributes.LIVE_TOTALS, *attributes.RATES[:2], "DockerNetSampleTime")
_BLANK = dict.fromkeys((*_FIGURES, "GlobalJobId", "Owner", "AcctGroup", "NetworkBandwidth"))
_MISSED_ADS = 3  # after which a node is silent
_NAMED = 50  # nodes in one constraint


@dataclass
class View:
    jobs: list[Row] = field(default_factory=list)
    nodes: list[Row] = field(default_factory=list)  # with the rates of the traffic that is no job's
    notes: list[str] = field(default_factory=list)


def look(pool: str) -> View:
    ours = f"{collector.ONE_SLOT} && isBoolean(DockerNetHealthy)"
    with ThreadPoolExecutor() as threads:
        slots = threads.submit(collector.query, collector.MACHINE, ours, ["Machine", "DockerNetVersion"], pool)
        view = of_nodes(collector.query(pool_ads.NODE, pool_ads.KNOWN, pool_ads.NODE_NAMES, pool), time.time())
    heard = {node["Machine"].lower() for node in view.nodes}
    if others := {ad["Machine"]: ad for ad in slots.result() if ad["Machine"].lower() not in heard}:
        _add_slots(view, others, pool)
    return view


def of_nodes(ads: list[Ad], now: float) -> View:
    view = View()
    for ad in ads:
        seconds, silent = age(ad, now), is_silent(ad, now)
        try:
            rows = pool_ads.rows(ad)
        except ValueError as error:
            rows, silent = [], True
            view.notes.append(f"the ad of {ad['Name']} cannot be read: {error}")
        node = {"Machine": str(ad["Name"]), "Silent": silent}
        rates = {
            f"Network{way}Rate": _number(ad, f"Other{way}Rate") for way in ("In", "Out") if f"Other{way}Rate" in ad
        }
        view.nodes.append(_without_rates(node | rates) if silent else node | rates)
        view.nodes[-1]["Age"] = round(seconds)
        sent = _number(ad, "Sent")  # on the node's clock, like its samples
        for row in rows:
            row.pop(pool_ads.EDITABLE, None)
            row = _BLANK | row | node | {"Age": round(seconds + max(sent - row.get("DockerNetSampleTime", sent), 0))}
            view.jobs.append(_without_rates(row) if silent else row)
    return view


def age(ad: Ad, now: float) -> float:
    return max(now - _number(ad, "LastHeardFrom"), 0)


def is_silent(ad: Ad, now: float) -> bool:
    return age(ad, now) > _MISSED_ADS * max(_number(ad, "Period"), 5)


def _number(ad: Ad, name: str) -> float:
    return value if isinstance(value := ad.get(name), int | float) else 0


def _without_rates(row: Row) -> Row:
    return {name: None if "Rate" in name else value for name, value in row.items()}


def _add_slots(view: View, machines: dict[str, Ad], pool: str) -> None:
    """Add the nodes that send no ad of their own, from their slot ads. One whose daemon is away is silent."""
    named = " || ".join(f"Machine == {collector.literal(name)}" for name in machines)
    constraint = "isString(DockerNetJob)" + f" && ({named})" * (len(machines) <= _NAMED)
    names = ("Name", "Machine", "DockerNetJob", "RemoteOwner", "GlobalJobId", "AccountingGroup", *_FIGURES)
    now = time.time()
    for slot in collector.query(collector.MACHINE, constraint, names, pool):
        if slot["Machine"] in machines:
            row = _BLANK | {name: slot.get(name) for name in ("DockerNetJob", "GlobalJobId", "Machine", *_FIGURES)}
            row |= {"Owner": str(slot.get("RemoteOwner", "")).partition("@")[0], "Slot": slot["Name"], "Silent": False}
            row["AcctGroup"] = str(slot.get("AccountingGroup", "")).partition("@")[0].rpartition(".")[0] or None
            view.jobs.append(row | {"Age": round(max(now - (_number(slot, "DockerNetSampleTime") or now), 0))})
    view.nodes += (
        {"Machine": name, "Silent": not ad.get("DockerNetVersion"), "Age": None} for name, ad in machines.items()
    )
    if slow := sorted(name for name, ad in machines.items() if ad.get("DockerNetVersion")):
        others = f" and {len(slow) - 1} more" * bool(slow[1:])
        view.notes.append(f"only slot ads tell of {slow[0]}{others}, and may be minutes old; see doctor there")
