"""Reads what a job asks for from its job ad and its slot ad."""

from dataclasses import dataclass
from typing import Any

import classad2

from ... import attributes
from ...errors import BadRequest
from ...settings.ads import MAX_TEXT, T, evaluate, is_name, literal
from ...values import VANILLA_UNIVERSE, Job, Usage

MAX_SERVICES = 16
MAX_STALE = 80


@dataclass(frozen=True)
class Request:
    """Everything that the daemon keeps from a run's ads."""

    job: Job
    earlier: Usage  # the sums over the job's earlier runs
    fallback: bool  # the access point may lack our drop-in
    services: dict[str, int]  # container_service_names, with their ports
    gaps: tuple[str, ...]
    stale: tuple[str, ...]  # details of an earlier run, which must not pass for this one's
    failed_starts: tuple[int, str]  # how many starts in a row the job itself made fail, and the last cause


def read(slot: Any, ad: Any) -> Request:
    def text(name: str, source: Any = ad) -> str:
        return (literal(source, name, str) or "")[:MAX_TEXT]

    def number(name: str) -> int:
        return literal(ad, name, int) or 0

    job = Job(
        global_id=text("GlobalJobId"),
        cluster=number("ClusterId"),
        proc=number("ProcId"),
        run_number=number("NumShadowStarts"),
        owner=text("Owner"),
        accounting_group=text("AcctGroup") or text("AccountingGroup"),
        name=text("JobBatchName") or text("Cmd").rpartition("/")[2],
        universe=number("JobUniverse") or VANILLA_UNIVERSE,
        slot=text("Name", slot),
        cpus=literal(slot, "Cpus", int) or 1,
    )
    gaps = []
    if _ours(ad, "DockerNetState", str) == "running":
        run = _ours(ad, "DockerNetRun", int) or job.run_number - 1
        gaps.append(f"the Cumulative totals lack the end of run {run}, which only its node's ledger has")
    if "ToolDaemonCmd" in ad:
        gaps.append("ToolDaemonCmd runs outside the job's namespace and is not counted")
    earlier = Usage(**{total.field: _ours(ad, name, int) for name, total in attributes.CUMULATIVE.items()})
    names = {name.removeprefix(attributes.FALLBACK_PREFIX) for name in ad.keys() if is_name(name)}  # noqa: SIM118
    stale = tuple(sorted(filter(attributes.is_detail, names))[:MAX_STALE])
    fallback = attributes.ACCESS_POINT_MARK not in ad
    return Request(job, earlier, fallback, _services(ad), tuple(gaps), stale, _failed_starts(ad, job))


def _failed_starts(ad: Any, job: Job) -> tuple[int, str]:
    if _ours(ad, "DockerNetRun", int) != job.run_number - 1:
        return 0, ""
    return _ours(ad, attributes.FAILED_STARTS, int) or 0, _ours(ad, "DockerNetGaps", str) or ""


def _ours(ad: Any, name: str, kind: type[T]) -> T | None:
    """Return an attribute that an earlier run left, under its own name or its Chirp name."""
    value = literal(ad, name, kind)
    return literal(ad, attributes.FALLBACK_PREFIX + name, kind) if value is None else value


def _services(ad: Any) -> dict[str, int]:
    text = literal(ad, "ContainerServiceNames", str)
    if text is None and "ContainerServiceNames" in ad and ad["ContainerServiceNames"] is not classad2.Value.Undefined:
        raise BadRequest('ContainerServiceNames is not a string; write it as "web, ssh"')
    names = (text or "").replace(",", " ").split()
    if len(names) > MAX_SERVICES:
        raise BadRequest(f"ContainerServiceNames lists {len(names)} services; the limit is {MAX_SERVICES}")
    services = {}
    for name in names:
        if not is_name(name):
            raise BadRequest(f"ContainerServiceNames lists {name[:50]!r}; a name has only letters, digits and _")
        if not 0 < (port := literal(ad, f"{name}_ContainerPort", int) or 0) < 1 << 16:
            raise BadRequest(f"ContainerServiceNames lists {name}, but {name}_ContainerPort is not a port number")
        services[name] = port
    return services


def assigned(resource: str, slot: Any, ad: Any) -> tuple[str, ...]:
    """Return the device ids assigned to a job that requested them. A static slot has some even if it did not."""
    wanted = evaluate(f"TARGET.Request{resource} > 0", slot, ad) is True
    return tuple((literal(slot, f"Assigned{resource}", str) or "").replace(",", " ").split()) if wanted else ()
