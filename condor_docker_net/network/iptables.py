"""Lets jobs' packets through iptables' FORWARD chain, whose policy Docker sets to DROP.

A packet must pass every table, so an accept in ours cannot override that. Our own table still does the
isolating. The rules go last, behind DOCKER-USER and all that the site wrote, but before a final reject.
"""

import re

from ..errors import Error
from ..kernel.system import run_program
from .links import PREFIX

_RULES = tuple(f"{direction} {PREFIX}+ -j ACCEPT" for direction in ("-i", "-o"))
# With br_netfilter, which Docker loads, a bridge's traffic passes FORWARD too.
_BRIDGE_RULES = tuple(f"-m physdev --physdev-{end} {PREFIX}+ --physdev-is-bridged -j ACCEPT" for end in ("in", "out"))
_CATCH_ALL = re.compile(r"-A FORWARD (-m comment --comment .* )?-j (DROP|REJECT)\b")


def missing(listing: str, bridged: bool = False) -> list[list[str]]:
    """Return the iptables commands that add our rules where the output of `iptables -S FORWARD` lacks them."""
    rules = [line for line in listing.splitlines() if line.startswith("-A ")]
    end = next((number for number, rule in enumerate(rules) if _CATCH_ALL.match(rule)), len(rules))
    absent = [rule for rule in _RULES + _BRIDGE_RULES * bridged if f"-A FORWARD {rule}" not in rules[:end]]
    return [["-I", "FORWARD", str(end + 1), *rule.split()] for rule in absent]


def remove(program: str) -> None:
    """Delete those of our rules that are in the FORWARD chain."""
    for line in (_listing(program) or "").splitlines():
        if (rule := line.removeprefix("-A FORWARD ")) in _RULES + _BRIDGE_RULES:
            run_program(program, "-w", "-D", "FORWARD", *rule.split())


def ensure(program: str, bridged: bool) -> None:
    if (listing := _listing(program)) is not None:
        for command in missing(listing, bridged):
            run_program(program, "-w", *command)


def _listing(program: str) -> str | None:
    try:
        return run_program(program, "-w", "-S", "FORWARD")
    except Error:
        return None  # no such program, no filter table, or one that iptables cannot manage; `doctor` looks at those
