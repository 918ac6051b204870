"""Puts the nodes' figures into the ads of queued jobs, within a budget of edits.

An edit by constraint is atomic: it cannot land after the run's final totals. But the schedd tries the constraint on
every job, so in a large queue that is short of budget we check the jobs with one query, and then edit them by id.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import attributes
from ..accounting import reports
from ..accounting.accounts import Accounts
from ..schedulers.htcondor import job_filters
from ..schedulers.htcondor.collector import host_of
from ..schedulers.htcondor.courier import Courier
from ..schedulers.htcondor.job_filters import SETTLED, JobId
from ..schedulers.htcondor.pool_ads import Row
from ..settings import ads
from ..values import Usage

BUSIEST = 100
_JOBS_AN_EDIT = 1000  # trying a constraint on this many jobs costs the schedd as much as one edit by id
_CHEAP = 2  # up to this price, every edit goes by constraint
_SAVED_SECONDS = 20  # of budget that may be saved up
_REST_SECONDS = 25  # between two turns of one of the busiest jobs, while others wait
_DOCKER_FAILED = (6, 35)  # as HoldReasonCode
_FACTS = ("NetworkMode", "NetworkAddress")
_STALE = ("DockerNetGaps", *(total.name for total in attributes.TOTALS if total.name not in attributes.EDITED))
_WHICH = ["ClusterId", "ProcId", "GlobalJobId", "Owner", "JobStatus", "JobCurrentStartDate", "NumShadowStarts"]
_LIVE_NAMES = [*_WHICH, "RemoteHost", *attributes.EDITED, *_FACTS, *_STALE]
_LIVE_NAMES += ["DockerNetRun", "DockerNetState", attributes.RUN_START]
_FINAL_NAMES = [
    *_WHICH,
    "RemoteHost",
    "LastRemoteHost",
    "ShadowBday",
    "HoldReasonCode",
    "HoldReasonSubCode",
    *(name for name in attributes.ALL_NAMES if "*" not in name),
]

Ad = Mapping[str, Any]
Changes = dict[str, attributes.Value]  # in the order in which they must be made
RunKey = tuple[str, int]


@dataclass(frozen=True)
class Wish:
    job: JobId
    guard: str  # a constraint that matches the job for as long as the changes are right
    changes: Changes


def live_changes(row: Row, ad: Ad, *, briefly: bool) -> Changes:
    """Return the edits that bring a running job's ad up to a node's row; none if the row is not for the ad's run.

    `briefly` leaves the facts of a job's first run to HTCondor's own updates.
    """
    start = row[attributes.RUN_START]
    is_there = ad.get("JobStatus") == 2 and host_of(ad.get("RemoteHost")) == host_of(row["Slot"])
    if not is_there or (ad.get("GlobalJobId"), ad.get("JobCurrentStartDate")) != (row["GlobalJobId"], start):
        return {}
    if ad.get(attributes.RUN_START) != start and not (briefly and row["DockerNetRun"] == 1):
        # The ad has an earlier run's totals, or none. The last change declares them this run's.
        wanted: Changes = {name: row.get(name) for name in (*attributes.EDITED, *_STALE, *_FACTS)}
        wanted |= {"DockerNetState": "running", "DockerNetRun": row["DockerNetRun"], attributes.RUN_START: start}
        return _differing(wanted, ad)
    if ad.get("DockerNetState") == "final":
        return {}
    # A run that was declared while its input arrived had no mode or address yet.
    changes = {} if briefly else _differing({name: row[name] for name in _FACTS if row.get(name)}, ad)
    totals = (name for name in attributes.EDITED if name in row)
    return changes | {name: row[name] for name in totals if not isinstance(ad.get(name), int) or row[name] > ad[name]}


def final_changes(runs: Sequence[reports.Run], ad: Ad) -> Changes:
    """Return the edits that give an ad its last run's totals; none until `runs` has that run's record from its node."""
    start = ad.get("JobCurrentStartDate")

    def is_last(run: reports.Run) -> bool:
        if run[reports.SOURCE] == reports.NODE:  # which has the node's own clock
            return bool(run["DockerNetRun"] == ad.get("NumShadowStarts"))
        return bool(run[reports.SOURCE] == reports.BOTH and run[reports.START] == start)

    last = next(filter(is_last, reversed(runs)), None)
    if not last or host_of(last.get("RemoteHost")) != host_of(ad.get("RemoteHost") or ad.get("LastRemoteHost")):
        return {}
    wanted: Changes = {name: last.get(name) for name in (*reports.MEASURED, *filter(attributes.is_detail, last))}
    for name, total in attributes.CUMULATIVE.items():
        counts = [run[total.name] for run in runs if total.name in run]
        known = [ad[name]] if isinstance(ad.get(name), int) else []  # the ledger may have lost an earlier run
        wanted[name] = max([sum(counts), *known]) if counts else ad.get(name)
    wanted |= attributes.mirrors(Usage(**{total.field: last.get(total.name) for total in attributes.TOTALS}))
    wanted |= {"DockerNetRun": last["DockerNetRun"], attributes.RUN_START: start}
    if "NetworkMode" not in last:  # the run ended before its admission, and so ends a row of failed starts
        wanted[attributes.FAILED_STARTS] = None
    if attributes.HOLD_CODE in last and ad.get("HoldReasonCode") in _DOCKER_FAILED:
        wanted["HoldReasonSubCode"] = last[attributes.HOLD_CODE]  # a container is held through a failure of Docker's
    wanted["DockerNetState"] = wanted.pop("DockerNetState")
    # A shadow that was cut off can linger, and write older figures as it goes. Until then we keep looking.
    return _differing(wanted, ad) | ({} if "ShadowBday" in ad else {SETTLED: start})


def _differing(wanted: Changes, ad: Ad) -> Changes:
    return {name: value for name, value in wanted.items() if ad.get(name) != value}


def _job(ad: Ad) -> JobId:
    return ad["ClusterId"], ad["ProcId"]


def _key(row: Row) -> RunKey:
    return row["GlobalJobId"], row[attributes.RUN_START]


def _totals(row: Row) -> list[int | None]:
    return [row.get(name) for name in attributes.EDITED]


class Editor:
    def __init__(self, courier: Courier, ledger: Accounts, rate: float) -> None:
        """`rate` is the budget, in edits by id a second."""
        self._courier, self._ledger, self._rate = courier, ledger, rate
        self.queued = 0  # jobs
        self._credit, self._earned = 0.0, -math.inf
        self._shown: dict[RunKey, tuple[float, object]] = {}  # when each run last had its turn, and its totals then

    def earn(self, now: float) -> None:
        self._credit = min(self._credit + self._rate * (now - self._earned), self._rate * _SAVED_SECONDS)
        self._earned = now

    def forget(self) -> None:
        """Give every job a turn again, as a schedd that has crashed may have lost its last edits."""
        self._shown.clear()

    def settle(self) -> None:
        """Give the jobs whose last run is over its final totals, with at most half of the budget."""
        found = self._courier.ask("jobs", job_filters.UNSETTLED, _FINAL_NAMES)
        jobs = [ad for ad in found if isinstance(ad.get("JobCurrentStartDate"), int)]
        wishes, room = [], self._credit / 2
        for ad, runs in zip(jobs, self._ledger.runs_of(jobs), strict=True):
            if room > 0 and (changes := final_changes(runs, ad)):
                wishes.append(Wish(_job(ad), job_filters.ended(_job(ad), ad["JobCurrentStartDate"]), changes))
                room -= len(changes) * self._price(math.inf)
        self._grant(wishes)

    def follow(self, rows: Sequence[Row]) -> None:
        """Bring running jobs' ads up to these rows: the busiest jobs first, then those that have waited longest."""
        self._shown = {key: self._shown[key] for key in map(_key, rows) if key in self._shown}
        ranked, now = sorted(rows, key=lambda row: -row.get("NetworkRate", 0)), self._earned
        room = self._credit / self._price(math.inf)
        others = self._behind(ranked[BUSIEST:], math.inf)
        is_short = len(others) > room / 2
        busiest = self._behind(ranked[:BUSIEST], now - _REST_SECONDS if is_short else math.inf)
        del others[max(int(room / 2), 0) :]
        if not (chosen := busiest + others) or room <= 0:
            return
        found = self._courier.ask("jobs", job_filters.among(map(_job, chosen)), _LIVE_NAMES)
        queue = {_job(ad): ad for ad in found}
        changes = {_key(row): live_changes(row, queue.get(_job(row), {}), briefly=is_short) for row in chosen}
        # The busiest leave a quarter of the budget to the others, if those need it.
        reserve = min(room / 4, sum(len(changes[_key(row)]) for row in others))
        wishes = []
        for part, least in ((busiest, reserve), (others, 0)):
            for row in part:
                if room > least or not changes[_key(row)]:
                    room -= len(changes[_key(row)])
                    guard = job_filters.running(_job(row), row[attributes.RUN_START])
                    wishes.append(Wish(_job(row), guard, changes[_key(row)]))
                    self._shown[_key(row)] = now, _totals(row)
        self._grant(wishes)

    def _behind(self, rows: Sequence[Row], before: float) -> list[Row]:
        """Return the rows that have changed since a turn before that time, the one that has waited longest first."""
        turns = [(self._shown.get(_key(row), (-math.inf, None)), row) for row in rows]
        turns.sort(key=lambda turn: turn[0][0])
        return [row for (when, totals), row in turns if when < before and totals != _totals(row)]

    def _price(self, edits: float) -> float:
        """Return what each of so many edits costs. 1 means that they go by id."""
        guarded = 1 + (self.queued + 1) / _JOBS_AN_EDIT
        return guarded if edits and (guarded <= _CHEAP or edits * guarded <= self._credit) else 1

    def _grant(self, wishes: Sequence[Wish]) -> None:
        price = self._price(sum(len(wish.changes) for wish in wishes))
        edits = [
            ("{}.{}".format(*wish.job) if price == 1 else wish.guard, name, ads.expression(value))
            for wish in wishes
            for name, value in wish.changes.items()
        ]
        if edits:
            self._credit -= price * len(edits)
            self._courier.ask("edit", edits)
