"""Reading a run's ads. They are the user's: we take literals from them, and evaluate only the admin's policy."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

import classad2

from ..errors import BadRequest
from ..values import Job, Universe, Usage
from . import attributes

_MAX_TEXT = 256
_MAX_NUMBER = 1 << 62
MAX_SERVICES = 16
MAX_STALE = 40
MAX_PRINTED = 16
_MAX_PRINTED_BYTES = 800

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


def expression(value: attributes.Value) -> str:
    """A value as one line of an ad."""
    if isinstance(value, str):
        return str(classad2.quote("".join(letter if letter.isprintable() else " " for letter in value)))
    return "undefined" if value is None else repr(value)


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
    stale: tuple[str, ...]  # details of an earlier run, which must not pass for this one's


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
    names = {name.removeprefix(attributes.FALLBACK_PREFIX) for name in ad.keys() if _is_name(name)}  # noqa: SIM118
    stale = tuple(sorted(filter(attributes.is_detail, names))[:MAX_STALE])
    return Request(job, earlier, attributes.ACCESS_POINT_MARK not in ad, _services(ad), tuple(gaps), stale)


def _is_name(name: str) -> bool:
    return name.isascii() and name.isidentifier() and len(name) < _MAX_TEXT


def _ours(ad: Any, name: str, kind: type[T]) -> T | None:
    """An attribute that an earlier run left, under either of its names."""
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
        if not _is_name(name):
            raise BadRequest(f"ContainerServiceNames lists {name[:50]!r}; a name has only letters, digits and _")
        if not 0 < (port := literal(ad, f"{name}_ContainerPort", int) or 0) < 1 << 16:
            raise BadRequest(f"ContainerServiceNames lists {name}, but {name}_ContainerPort is not a port number")
        services[name] = port
    return services


def assigned(resource: str, slot: Any, ad: Any) -> tuple[str, ...]:
    """The devices that HTCondor gave the job. A static slot has its share whether or not the job asks."""
    wanted = evaluate(f"TARGET.Request{resource} > 0", slot, ad) is True
    return tuple((literal(slot, f"Assigned{resource}", str) or "").replace(",", " ").split()) if wanted else ()


def read_printed(text: str, earlier: dict[str, int | float | str]) -> tuple[dict[str, int | float | str], list[str]]:
    """The attributes that hooks have printed, with this one's; and what it printed that we cannot use."""
    values, complaints = dict(earlier), []
    for line in filter(None, map(str.strip, text.removeprefix("\ufeff").splitlines())):
        name = line.partition("=")[0].strip()
        ad = _parse(line) if _is_name(name) and len(line.encode()) < _MAX_PRINTED_BYTES else None
        value = _plain(ad, name) if ad else None
        if value is None or attributes.is_ours(name):
            complaints.append(f"{line[:60]!r}, which is not NAME = a plain value, or has one of our names")
        elif name not in values and len(values) >= MAX_PRINTED:
            complaints.append(f"more than {MAX_PRINTED} attributes")
        else:
            values[name] = value
    return values, complaints[:2]


def _plain(ad: Any, name: str) -> int | float | str | None:
    try:
        value = ad.eval(name)
    except (ValueError, KeyError):
        return None
    return value if type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value)) else None
