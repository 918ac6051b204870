"""Collects the data for `top`: the running jobs of the node or the pool, and their recent rates."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..attributes import STAGED, rate_name
from ..values import OUTSIDE
from ..wire import client

HISTORY = 40
STAGED_RATES = tuple(map(rate_name, STAGED))
_SUMMED = (
    "NetworkIn",
    "NetworkOut",
    "NetworkInRate",
    "NetworkOutRate",
    "MemoryPeakBytes",
    "BlkioReadBytes",
    "BlkioWriteBytes",
    "BlkioReadRate",
    "BlkioWriteRate",
    *STAGED,
    *STAGED_RATES,
)
_NO_JOB = dict.fromkeys(("DockerNetJob", "GlobalJobId", "Owner", "AcctGroup", "Slot", *_SUMMED))
_NUMBERS = (int, float)
_DISK = (("BlkioReadBytes", "BlkioReadRate"), ("BlkioWriteBytes", "BlkioWriteRate"))
ORDERS = {
    "rate": ("NetworkInRate", "NetworkOutRate"),
    "in": ("NetworkInRate",),
    "out": ("NetworkOutRate",),
    "total": ("NetworkIn", "NetworkOut"),
    "disk": ("BlkioReadRate", "BlkioWriteRate"),
    "memory": ("MemoryPeakBytes",),
}


Ad = dict[str, Any]


class Row:
    """A job, a sum of jobs, or a node's traffic that is no job's."""

    def __init__(self) -> None:
        self.ad: Ad = {}
        self.history: dict[str, list[float | None]] = {"In": [], "Out": []}

    @property
    def is_node(self) -> bool:
        return not (self.ad.get("DockerNetJob") or self.ad.get("Jobs"))

    def figure(self, name: str) -> float | None:
        value = self.ad.get(name)
        return value if type(value) in _NUMBERS else None

    def update(self, ad: Ad) -> None:
        """Take a new ad, add its network rates to the history, and compute a job's disk rates from its previous ad."""
        old, self.ad = self.ad, ad
        elapsed = (ad.get("DockerNetSampleTime") or 0) - (old.get("DockerNetSampleTime") or float("inf"))
        for total, rate in _DISK if "DockerNetSampleTime" in ad else ():
            now, before = ad.get(total), old.get(total)
            is_new = elapsed > 0 and now is not None and before is not None
            ad[rate] = round(max((now or 0) - (before or 0), 0) / elapsed) if is_new else old.get(rate)
        for way, history in self.history.items():
            history.append(self.figure(f"Network{way}Rate"))
            del history[:-HISTORY]


class Watcher:
    def __init__(self, pool: str | None, by: Sequence[str] = (), only: str | None = None) -> None:
        """`pool` is a collector, or empty for the usual one; None watches this node.

        `by` names the attributes to sum the jobs by, and `only` a traffic class.
        """
        self.pool, self.by, self.only = pool, by, only
        self.notes: list[str] = []
        self.jobs, self.has_staging = 0, False
        self._rows: dict[object, Row] = {}
        self._shown: dict[object, Row] = {}

    def look(self) -> None:
        if self.pool is None:
            report = json.loads(client.command("status", remedy="run condor_docker_net doctor, or try --pool").text)
            self.take(list(map(_of_status, report["jobs"])), [*report["problems"], *report["warnings"]])
        else:
            from ..schedulers.htcondor import pool_view

            view = pool_view.look(self.pool)
            self.take(view.jobs, view.notes, view.nodes)

    def take(self, jobs: list[Ad], notes: list[str], nodes: Sequence[Ad] = ()) -> None:
        self.notes = list(notes)
        if silent := sorted(node["Machine"] for node in nodes if node["Silent"]):
            others = f" and {len(silent) - 1} more nodes are" if silent[1:] else " is"
            self.notes.insert(0, f"{silent[0]}{others} silent, so the traffic there is not known")
        if self.only:
            narrowed = list(filter(None, (_of_class(ad, self.only) for ad in jobs)))
            self.notes += [f"no running job has the traffic class {self.only}"] * bool(jobs and not narrowed)
            jobs, nodes = narrowed, [node for node in nodes if node["Silent"]]
        self.jobs, self.has_staging = len(jobs), any(ad.get(name) for ad in jobs for name in STAGED)
        keyed: dict[object, Ad] = {(ad["Slot"], ad["DockerNetJob"]): ad for ad in jobs}
        keyed |= {node["Machine"]: _NO_JOB | node for node in nodes if node["Silent"] or "NetworkInRate" in node}
        self._rows = _updated(self._rows, keyed)
        self._shown = _updated(self._shown, _sums(keyed.values(), self.by)) if self.by else self._rows

    def rows(self, order: str) -> list[Row]:
        def weights(row: Row) -> list[float]:
            names = (
                [*ORDERS[key], *(name.replace("Network", "NetworkStaged") for name in ORDERS[key] if "Network" in name)]
                for key in (order, "total")
            )
            return [sum(row.figure(name) or 0 for name in each) for each in names]

        return sorted(self._shown.values(), key=weights, reverse=True)


def _updated(rows: Mapping[object, Row], ads: Mapping[object, Ad]) -> dict[object, Row]:
    new = {key: rows.get(key) or Row() for key in ads}
    for key, row in new.items():
        row.update(ads[key])
    return new


def _of_status(job: Ad) -> Ad:
    age = job["DockerNetSampleTime"] and round(max(time.time() - job["DockerNetSampleTime"], 0))
    place = {"Machine": job["Slot"].rpartition("@")[2], "Age": age}
    return {"DockerNetJob": f"{job['ClusterId']}.{job['ProcId']}"} | job | place


def _of_class(ad: Ad, name: str) -> Ad | None:
    """Return a job with one class's traffic in the place of all. In a job without classes, all is outside."""
    if f"NetworkIn_{name}" not in ad and f"{STAGED[0]}_{name}" not in ad:
        return ad if name == OUTSIDE else None
    figures = {
        figure: ad.get(f"{figure}_{name}") for figure in (*ORDERS["total"], *ORDERS["rate"], *STAGED, *STAGED_RATES)
    }
    rates = [figures[figure] for figure in ORDERS["rate"]]
    return ad | figures | {"NetworkRate": None if None in rates else sum(rate or 0 for rate in rates)}


def _sums(ads: Iterable[Ad], by: Sequence[str]) -> dict[object, Ad]:
    """Sum the jobs by some attributes. The nodes' own rows are summed apart, and each silent node stays a row."""
    groups: dict[tuple[object, ...], list[Ad]] = defaultdict(list)
    for ad in ads:
        is_node = ad["DockerNetJob"] is None
        names = ["Machine"] if is_node and ad["Silent"] else by
        groups[is_node, is_node and ad["Silent"], *(_folded(name, ad.get(name)) for name in names)].append(ad)
    sums: dict[object, Ad] = {}
    for key, group in groups.items():
        row = {name: group[0].get(name) for name in ([*by, "Machine"] if key[1] else by)}
        row |= {"Jobs": 0 if key[0] else len(group), "Silent": any(ad.get("Silent") for ad in group)}
        for name in (*_SUMMED, "Age"):
            known = [value for ad in group if type(value := ad.get(name, "")) in _NUMBERS]
            row[name] = (max if name == "Age" else sum)(known) if known else None
        sums[key] = row
    return sums


def _folded(name: str, value: object) -> object:
    return value.lower() if isinstance(value, str) and name != "Owner" else value  # as HTCondor compares them
