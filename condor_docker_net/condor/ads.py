"""Reading a run's ads. They are the user's: we take literals from them, and evaluate only the admin's policy."""

from dataclasses import dataclass
from typing import Any, TypeVar

import classad2

from ..errors import BadRequest
from ..values import Job, Universe, Usage
from . import attributes, knobs

_MAX_TEXT = 256
_MAX_NUMBER = 1 << 62
MAX_SERVICES = 16

T = TypeVar("T", int, str)


def parse(text: bytes) -> Any:
    """An ad in HTCondor's long form; of two lines for one name, the later wins."""
    lines = [line for line in text.decode(errors="replace").replace("\0", "").split("\n") if line.strip()]
    whole = _parse("\n".join(lines))
    if whole is not None and len(whole) == len({line.partition("=")[0].strip().lower() for line in lines}):
        return whole
    # The library stops, without a word, at the first line that it cannot read.
    ad = classad2.ClassAd()
    for line in lines:
        if (part := _parse(line)) is not None:
            ad.update(part)
    return ad


def _parse(text: str) -> Any:
    try:
        return classad2.parseOne(text, classad2.ParserType.Old)
    except (classad2.ClassAdException, ValueError, StopIteration):
        return None


def literal(ad: Any, name: str, kind: type[T]) -> T | None:
    try:
        value = ad.get(name)
    except ValueError:  # an escape that is not UTF-8
        return None
    if type(value) is not kind or (isinstance(value, int) and not 0 <= value < _MAX_NUMBER):
        return None
    return value


def evaluate(expression: str, slot: Any, job: Any) -> object:
    return classad2.ExprTree(expression).eval(slot, job)


@dataclass(frozen=True)
class Request:
    """All that the daemon keeps of the ads."""

    job: Job
    earlier: Usage  # the sums over the job's earlier runs
    fallback: bool  # the access point may lack our drop-in
    services: dict[str, int]  # container_service_names, with their ports
    gaps: tuple[str, ...]


def read_request(slot: Any, ad: Any) -> Request:
    def text(name: str, source: Any = ad) -> str:
        return (literal(source, name, str) or "")[:_MAX_TEXT]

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
        universe=number("JobUniverse") or Universe.VANILLA.value,
        slot=text("Name", slot),
        cpus=literal(slot, "Cpus", int) or 1,
    )
    gaps = []
    if _ours(ad, "DockerNetState", str) == "running":
        run = _ours(ad, "DockerNetRun", int)
        gaps.append(f"the Cumulative totals lack the end of run {run}, which only its node's ledger has")
    if "ToolDaemonCmd" in ad:
        gaps.append("ToolDaemonCmd runs outside the job's namespace and is not counted")
    earlier = Usage(**{total.field: _ours(ad, name, int) for name, total in attributes.CUMULATIVE.items()})
    return Request(job, earlier, attributes.ACCESS_POINT_MARK not in ad, _services(ad), tuple(gaps))


def _ours(ad: Any, name: str, kind: type[T]) -> T | None:
    """An attribute that an earlier run left, under either of its names."""
    value = literal(ad, name, kind)
    return literal(ad, attributes.FALLBACK_PREFIX + name, kind) if value is None else value


def _services(ad: Any) -> dict[str, int]:
    names = (literal(ad, "ContainerServiceNames", str) or "").replace(",", " ").split()
    if len(names) > MAX_SERVICES:
        raise BadRequest(f"ContainerServiceNames lists {len(names)} services; the limit is {MAX_SERVICES}")
    usable = [name for name in names if name.isascii() and name.isidentifier() and len(name) < _MAX_TEXT]
    ports = {name: literal(ad, f"{name}_ContainerPort", int) for name in usable}
    return {name: port for name, port in ports.items() if port and port < 1 << 16}


def choose_mode(policy: str, slot: Any, ad: Any) -> str:
    """A policy that is undefined for this job has no opinion, and the default decides."""
    value = evaluate(policy, slot, ad)
    if value is classad2.Value.Undefined:
        return "host" if literal(ad, "JobUniverse", int) == Universe.PARALLEL else "nat"
    if not isinstance(value, str) or value.strip().lower() not in knobs.MODES:
        raise BadRequest(
            f"DOCKER_NET_MODE = {policy} gives {str(value)[:_MAX_TEXT]!r} for this job, "
            f"not {' or '.join(knobs.MODES)}; mend the job attribute that it reads"
        )
    return value.strip().lower()
