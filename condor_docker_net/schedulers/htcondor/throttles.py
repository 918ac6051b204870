"""An admin's throttles, as an access point stores them and as it tells the nodes of them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import classad2

from ...errors import Error
from ...kernel.system import run_program
from ...settings import expressions
from ...values import Throttle
from .collector import literal

MAX_THROTTLES = 32
MAX_CONSTRAINT = 1000
_GROUPS = ("AcctGroup", "AccountingGroup")


@dataclass(frozen=True)
class Rule:
    number: int
    subject: str  # whose jobs it is for, in words
    constraint: str
    rate: float  # Mb/s each way
    traffic_class: str = ""
    is_total: bool = False
    until: float | None = None

    def __post_init__(self) -> None:
        if not 0.1 <= self.rate <= 10**6 or not re.fullmatch(r"\w{0,64}", self.traffic_class, re.ASCII):
            raise ValueError("a throttle has an impossible rate or class")

    def is_over(self, now: float) -> bool:
        return self.until is not None and self.until <= now

    def throttle(self, schedd: str) -> Throttle:
        return Throttle(
            name_of(schedd, self.number), self.subject, self.rate, self.traffic_class, self.is_total, self.until
        )


def name_of(schedd: str, number: int) -> str:
    return f"{schedd}#{number}"


@dataclass(frozen=True)
class NodeOrders:
    """What an access point tells one node, beyond the rules themselves. Jobs are named as 12.0."""

    throttles: dict[str, list[int]] = field(default_factory=dict)  # the numbers of those that each job is under
    requests: dict[str, float] = field(default_factory=dict)  # a RequestBandwidth that was edited
    allowances: dict[int, tuple[float, float]] = field(default_factory=dict)  # its part of a total, in and out


@dataclass(frozen=True)
class Common:
    """What it tells all nodes."""

    rules: list[Rule] = field(default_factory=list)
    nodes: int = 1  # until a node has its part of a total, it takes one in so many


def selection(kind: str, text: str) -> tuple[str, str, list[str]]:
    """Return the subject and the constraint for a choice of jobs, and any doubts. Raises a ValueError for a bad one."""
    if kind != "constraint":
        return *_named(kind, text), []
    try:
        constraint = " ".join(str(classad2.ExprTree(text)).split("\n"))
    except (classad2.ClassAdException, ValueError):
        raise ValueError(f"{text[:100]!r} is not a ClassAd expression") from None
    if len(constraint) > MAX_CONSTRAINT:
        raise ValueError(f"a constraint may have {MAX_CONSTRAINT} characters at most")
    return f"jobs with {constraint}", constraint, list(expressions.misspellings(constraint))


def is_met(constraint: str) -> bool:
    """Return whether a job in the local queue meets a constraint, or the schedd does not say."""
    try:
        return bool(
            run_program("condor_q", "-allusers", "-limit", "1", "-constraint", constraint, "-af", "ProcId").strip()
        )
    except Error:
        return True


def _named(kind: str, text: str) -> tuple[str, str]:
    if kind == "job":
        if not (match := re.fullmatch(r"(?:[^#]*#(?=.*#))?([0-9]{1,9})(?:\.([0-9]{1,9})?)?(?:#[0-9]+)?", text)):
            raise ValueError(f"{text[:50]!r} is not a job such as 12.0, or a cluster such as 12")
        if not match[2]:
            return f"cluster {int(match[1])}", f"ClusterId == {int(match[1])}"
        return f"job {int(match[1])}.{int(match[2])}", f"ClusterId == {int(match[1])} && ProcId == {int(match[2])}"
    if not text or not text.isprintable() or len(text) > 200:
        raise ValueError(f"{text[:50]!r} is not the name of any {kind}")
    if kind == "owner":
        return f"owner {text}", f"{'User' if '@' in text else 'Owner'} =?= {literal(text)}"
    # A group holds its subgroups, and AccountingGroup ends in the user's name. == ignores the case.
    start = text.lower() + "."
    groups = (f'substr(strcat({name}, "."), 0, {len(start.encode())}) == {literal(start)}' for name in _GROUPS)
    return f"group {text.lower()}", " || ".join(f"({condition}) =?= true" for condition in groups)


def describe(rule: Rule) -> Mapping[str, Any]:
    """Return a throttle under the names of `throttle --list --json`."""
    values = (
        rule.number,
        rule.subject,
        rule.constraint,
        rule.rate,
        rule.traffic_class or None,
        rule.is_total,
        rule.until,
    )
    return dict(zip(("Id", "Subject", "Constraint", "Rate", "Class", "Total", "Until"), values, strict=True))
