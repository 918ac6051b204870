"""Takes the records that nodes offer into the access point's ledger, if the runs were really theirs."""

import time
from collections.abc import Mapping
from typing import Any

from .. import attributes
from ..accounting import reports
from ..accounting.accounts import Accounts
from ..accounting.offers import Bookmark, Offer
from ..accounting.reports import Report
from ..logs import log
from ..schedulers.htcondor import job_filters
from ..schedulers.htcondor.collector import host_of
from ..schedulers.htcondor.courier import Courier
from ..schedulers.htcondor.job_filters import PARALLEL_UNIVERSE

_PLACE = "the collector"  # in the ledger's table of files, where each node's bookmark stands in the place of a stamp
_NAMES = ["GlobalJobId", "JobUniverse", "NumShadowStarts", "RemoteHost", "LastRemoteHost", "JobCurrentStartDate"]
_NAMES += ["DockerNetRun", attributes.RUN_START]
_DOUBTS_A_QUERY = 2000


def bookmarks(ledger: Accounts) -> dict[str, Bookmark]:
    return {machine: Bookmark.parse(stamp) for machine, (stamp, _) in ledger.files(_PLACE).items()}


def take(offers: Mapping[str, Offer], schedd: str, ledger: Accounts, courier: Courier, since: float) -> int:
    """Store the new records of these offers, which are by machine, with the bookmarks. Returns how many were new.

    A record is refused if the run's job ad names another host. While the ledger has no such ad, the queue is asked,
    and a record that the queue contradicts is deferred: its node goes on offering it.
    """
    marks = bookmarks(ledger)
    news = [(m, report) for m, offer in offers.items() for report in offer.news(marks.get(m, Bookmark()))]
    news = [(machine, report) for machine, report in news if report.run[reports.END] >= since]
    taken: list[Report] = []
    doubts: list[tuple[str, Report]] = []
    for (machine, report), ad in zip(news, ledger.ads_of([report.run for _, report in news]), strict=True):
        is_elsewhere = ad and ad.get("JobUniverse") != PARALLEL_UNIVERSE and host_of(ad.get("RemoteHost")) != machine
        if is_elsewhere or not _is_plausible(report.run, machine, schedd):
            log.warning("refused %s's record of %a: it did not run there", machine, report.run["GlobalJobId"])
        elif ad:
            taken.append(report)
        else:
            doubts.append((machine, report))
    deferred = {report.run_id for _, report in doubts[_DOUBTS_A_QUERY:]}
    if doubts := doubts[:_DOUBTS_A_QUERY]:
        ids = job_filters.among((report.run["ClusterId"], report.run["ProcId"]) for _, report in doubts)
        queue = {job.get("GlobalJobId"): job for job in courier.ask("jobs", ids, _NAMES)}
        for machine, report in doubts:
            if _contradicts(queue.get(report.run["GlobalJobId"]), report.run["DockerNetRun"], machine):
                deferred.add(report.run_id)
            else:
                taken.append(report)
    moved = {machine: offer.advance(marks.get(machine, Bookmark()), deferred) for machine, offer in offers.items()}
    stamps = {machine: (str(mark), None) for machine, mark in moved.items() if mark != marks.get(machine, Bookmark())}
    return ledger.add(taken, folder=_PLACE, files=stamps) if taken or stamps else 0


def _is_plausible(run: reports.Run, machine: str, schedd: str) -> bool:
    """Return whether a record names its own node, and a job that this schedd can have had by now."""
    submitted = run["GlobalJobId"].rpartition("#")[2]
    is_ours = run["GlobalJobId"] == f"{schedd}#{run['ClusterId']}.{run['ProcId']}#{submitted}"
    is_past = submitted.isdecimal() and int(submitted) <= time.time()
    return is_ours and is_past and host_of(run.get("RemoteHost")) == machine


def _contradicts(job: Mapping[str, Any] | None, run_number: int, machine: str) -> bool:
    """Return whether a queued job has not had this run yet, or has had it last and on another host."""
    if not job or job.get("JobUniverse") == PARALLEL_UNIVERSE:
        return False
    starts = job.get("NumShadowStarts")
    if not isinstance(starts, int) or run_number > starts:
        return True
    is_current = job.get(attributes.RUN_START) == job.get("JobCurrentStartDate")  # the schedd may have reconnected
    is_last = run_number == starts or (is_current and run_number == job.get("DockerNetRun"))
    return is_last and host_of(job.get("RemoteHost") or job.get("LastRemoteHost")) != machine
