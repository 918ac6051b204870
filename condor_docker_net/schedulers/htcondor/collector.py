"""Talks to the collector through HTCondor's own tools, which know how the site authenticates and have time limits."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...errors import Error
from ...kernel.system import run_program
from .hooks.ad import quote

Ad = dict[str, Any]
MACHINE, SCHEDULER = "Machine", "Scheduler"
ONE_SLOT = "SlotID == 1 && DynamicSlot =!= true"  # of each node
_OPTIONS = {MACHINE: [], SCHEDULER: ["-schedd"]}
_TIMEOUT_SECONDS = 30
_FEW = 9


def query_few(kind: str, constraint: str, names: Sequence[str]) -> list[Ad]:
    """Like `query`, in pieces so small that the collector does not fork for them, which costs it ten times as much."""
    ads: list[Ad] = []
    while True:
        seen = "".join(f" && Name =!= {literal(ad['Name'])}" for ad in ads)
        ads += (piece := query(kind, constraint + seen, ["Name", *names], limit=_FEW))
        if len(piece) < _FEW:
            return ads


def query(kind: str, constraint: str, names: Iterable[str], pool: str = "", limit: int = 0) -> list[Ad]:
    """Return these attributes of the ads of one MyType."""
    options = [*_OPTIONS.get(kind, ["-subsystem", kind]), *["-pool", pool] * bool(pool)]
    options += ["-limit", str(limit)] * bool(limit)
    which = "-constraint", constraint, "-attributes", ",".join(names)
    try:
        text = run_program("condor_status", *options, *which, "-json", timeout=_TIMEOUT_SECONDS)
        ads: list[Ad] = json.loads(text.strip() or "[]", strict=False)
    except (Error, ValueError) as error:
        raise Error(f"cannot query the collector: {error}") from None
    return ads


def advertise(ad: Mapping[str, object]) -> None:
    """Send a generic ad to each collector. Its values are numbers, booleans and texts."""
    _send("UPDATE_AD_GENERIC", "".join(f"{name} = {literal(value)}\n" for name, value in ad.items()))


def withdraw(kind: str, name: str) -> None:
    lines = f"TargetType = {quote(kind)}\nName = {quote(name)}\nRequirements = TARGET.Name == {quote(name)}\n"
    _send("INVALIDATE_ADS_GENERIC", f'MyType = "Query"\n{lines}')


def check_permission() -> None:
    """Raise an Error unless the collector would take an ad from us."""
    _as_daemon("condor_ping", "-type", "collector", "DAEMON")


def _send(command: str, text: str) -> None:
    _as_daemon("condor_advertise", command, "-", stdin=text)


def _as_daemon(*argv: str, stdin: str = "") -> None:
    try:
        run_program(*argv, stdin=stdin, timeout=_TIMEOUT_SECONDS)
    except Error as error:
        raise Error(
            f"the collector does not take this host's ads ({str(error)[:300]}); "
            "it must be running, and its ALLOW_DAEMON must include the identity that root has on this host"
        ) from None


def literal(value: object) -> str:
    return quote(value) if isinstance(value, str) else "undefined" if value is None else repr(value)


def host_of(slot: object) -> str:
    """Return the host in a slot's name, in lower case."""
    return str(slot).rpartition("@")[2].lower()
