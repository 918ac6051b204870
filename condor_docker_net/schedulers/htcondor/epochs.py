"""Parses HTCondor's epoch files (a job ad and a banner line for each run), dropping values left by earlier runs."""

import re
from dataclasses import dataclass
from typing import Any

import classad2

from ... import attributes
from ...settings import ads

_BANNER = re.compile(
    rb'^\*\*\* (?:(\w+) )?ClusterId=(\d+) ProcId=(-?\d+) \S+ Owner="(.*)" CurrentTime=(\d+)\r?\n', re.M
)
_COPIED = ("GlobalJobId", "JobUniverse", "RemoteHost", "CpusProvisioned", "MemoryProvisioned", "QDate")
_CPU = ("RemoteUserCpu", "RemoteSysCpu")
_OURS = (*(total.name for total in attributes.TOTALS), *(fact.name for fact in attributes.FACTS))
_DETAIL = "|".join(detail.name.replace("*", r"\w+") for detail in attributes.DETAILS)
_OTHERS = (
    *("AcctGroup", "AccountingGroup", "JobBatchName", "Cmd", "NumShadowStarts", "ShadowBday", "ResidentSetSize"),
    *("JobCurrentStart\\w*Date", "JobCurrentReconnectAttempt", "Transfer(?:In|Out)putStats", "BytesRecvd", "BytesSent"),
    *("ExitBySignal", "ExitCode", "ExitSignal", "VacateReason", "HoldReason"),
)
# An ad has some 150 lines, and parsing is most of ingest's work.
_WANTED = re.compile(rf"^(?:{'|'.join((*_COPIED, *_CPU, *_OURS, *_OTHERS, _DETAIL))}) = .*".encode(), re.M | re.I)
_IS_DETAIL = re.compile(_DETAIL)
_MAX_NAME = 256  # as on the node
_NO_TOTALS = "the job ad has no totals for this run: it did not start, or its node did not report them"


@dataclass(frozen=True)
class Contents:
    runs: list[dict[str, object]]
    problem: str | None  # if set, `runs` has those that were still readable


def parse(text: bytes, *, one_job: bool = True) -> Contents:
    banners = list(_BANNER.finditer(text))
    if not banners:
        return Contents([], "it is torn, or not an epoch file: it has no whole ad")
    problem = None if banners[-1].end() == len(text) else "it is torn: its last ad has no end"
    runs, begin = [], 0
    for banner in banners:
        body, begin = text[begin : banner.start()], banner.end()
        if one_job and banner.group(2, 3, 4) != banners[-1].group(2, 3, 4):
            problem = "it has ads of more than one job"
        elif banner[1] in (None, b"EPOCH"):  # the others tell of a shadow's start, and of file transfers
            # After a write that was cut short, the next ad begins in the middle of a line.
            if len(re.findall(rb"^GlobalJobId = ", body, re.M)) > 1:
                problem = "it is torn: two of its ads run together"
                continue
            ad = ads.parse(b"\n".join(line.rstrip(b"\r") for line in _WANTED.findall(body)))
            job = {"ClusterId": int(banner[2][:30]), "ProcId": int(banner[3][:30])}
            runs.append(_run(ad, int(banner[5][:30])) | job | {"Owner": banner[4].decode(errors="replace")})
    return Contents(runs, problem)


def _run(ad: Any, ended: int) -> dict[str, object]:
    def number(name: str) -> int:
        return ads.literal(ad, name, int) or 0

    def text(name: str) -> str:
        return ads.literal(ad, name, str) or ""

    started = number("JobCurrentStartDate") or number("ShadowBday") or ended
    run_number = _run_number(ad, started)
    is_first = run_number == 1
    is_counted = number("DockerNetRun") == run_number
    run = {name: ads.scalar(ad, name) for name in (*_COPIED, *_CPU)}
    if is_counted:
        run |= {name: ads.scalar(ad, name) for name in (*_OURS, *sorted(filter(_IS_DETAIL.fullmatch, ad.keys())))}
    else:
        run["DockerNetGaps"] = _NO_TOTALS
    # The schedd deletes both before each run.
    reason = text("VacateReason") or text("HoldReason") or ("evicted" if "VacateReason" in ad else None)
    if not reason or is_first or (is_counted and text("DockerNetState") == "final"):
        status = "ExitSignal" if ads.scalar(ad, "ExitBySignal") else "ExitCode"
        run[status] = ads.scalar(ad, status)
    if number("JobCurrentStartExecutingDate") >= started:
        run["ResidentSetSize"] = ads.scalar(ad, "ResidentSetSize")
    for way, sum_of_runs in (("In", "BytesRecvd"), ("Out", "BytesSent")):
        staged = _staged(ad, f"Transfer{way}putStats", ads.scalar(ad, sum_of_runs), is_first)
        is_fresh = is_first or not staged or number(f"JobCurrentStartTransfer{way}putDate") >= started
        run[f"Staged{way}Bytes"] = staged if is_fresh else None
    return run | {
        "GlobalJobId": text("GlobalJobId")[:_MAX_NAME],
        "DockerNetRun": run_number,
        "AcctGroup": (text("AcctGroup") or text("AccountingGroup"))[:_MAX_NAME] or None,
        "JobBatchName": (text("JobBatchName") or text("Cmd").rpartition("/")[2])[:_MAX_NAME],
        "JobCurrentStartDate": started,
        "CompletionDate": ended,
        "VacateReason": reason,
    }


def _run_number(ad: Any, started: int) -> int:
    """Return the run's number: NumShadowStarts, less any shadow that only reconnected after a schedd restart."""
    shadows = ads.literal(ad, "NumShadowStarts", int) or 0
    if (ads.literal(ad, "ShadowBday", int) or 0) <= started or shadows < 2:
        return shadows
    counted = ads.literal(ad, "DockerNetRun", int) or 0
    reconnected = ads.literal(ad, "JobCurrentReconnectAttempt", int) is None
    is_current = reconnected or ads.literal(ad, "DockerNetState", str) == "running"
    return counted if is_current and 0 < counted <= shadows else shadows - 1


def _staged(ad: Any, name: str, sum_of_runs: object, is_first: bool) -> int | None:
    """Return a run's transferred bytes over all protocols. HTCondor 23 has non-URL transfers only in `sum_of_runs`."""
    try:
        statistics = ad.get(name)
        names = list(statistics) if isinstance(statistics, classad2.ClassAd) else []
    except ValueError:  # an escape that is not UTF-8
        return None
    staged = sum(ads.literal(statistics, key, int) or 0 for key in names if key.endswith("SizeBytesLastRun"))
    if "CedarSizeBytesLastRun" in names or not sum_of_runs:
        return staged
    if is_first and isinstance(sum_of_runs, int | float) and 0 <= sum_of_runs < 1 << 62:
        return staged + int(sum_of_runs)
    return None
