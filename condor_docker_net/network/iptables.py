"""Lets jobs' packets through iptables' FORWARD chain, whose policy Docker sets to DROP, and through a closed INPUT.

A packet must pass every table, so an accept in ours cannot override that. Our own table still does the
isolating. The rules go last, behind DOCKER-USER and all that the site wrote, but before a final reject.
"""

import re

from ..errors import Error
from ..kernel.system import run_program
from .links import PREFIX

# Without a namespace a job would reach the node's services, such as its starter, over loopback.
_FROM_JOBS = f"-i {PREFIX}+ -j ACCEPT"
_RULES = (_FROM_JOBS, f"-o {PREFIX}+ -j ACCEPT")
# With br_netfilter, which Docker loads, a bridge's traffic passes FORWARD too.
_BRIDGE_RULES = tuple(f"-m physdev --physdev-{end} {PREFIX}+ --physdev-is-bridged -j ACCEPT" for end in ("in", "out"))
# ufw logs and rejects the rest in chains of its own.
_CATCH_ALL = re.compile(r"-A \w+ (-m comment --comment .* )?-j (DROP|REJECT|ufw6?-after-logging-\w+)\b")
_CHAINS = ("FORWARD", "INPUT")


def missing(listing: str, bridged: bool = False, chain: str = "FORWARD") -> list[list[str]]:
    """Return the iptables commands that add our rules where the output of `iptables -S CHAIN` lacks them."""
    rules = [line for line in listing.splitlines() if line.startswith("-A ")]
    end = next((number for number, rule in enumerate(rules) if _CATCH_ALL.match(rule)), len(rules))
    is_closed = end < len(rules) or f"-P {chain} DROP" in listing
    wanted = _RULES + _BRIDGE_RULES * bridged if chain == "FORWARD" else (_FROM_JOBS,) * is_closed
    absent = [rule for rule in wanted if f"-A {chain} {rule}" not in rules[:end]]
    return [["-I", chain, str(end + 1), *rule.split()] for rule in absent]


def remove(program: str) -> None:
    for chain in _CHAINS:
        for line in (_listing(program, chain) or "").splitlines():
            if (rule := line.removeprefix(f"-A {chain} ")) in _RULES + _BRIDGE_RULES:
                run_program(program, "-w", "-D", chain, *rule.split())


def ensure(program: str, bridged: bool) -> None:
    for chain in _CHAINS:
        if (listing := _listing(program, chain)) is not None:
            for command in missing(listing, bridged, chain):
                run_program(program, "-w", *command)


def _listing(program: str, chain: str) -> str | None:
    try:
        return run_program(program, "-w", "-S", chain)
    except Error:
        return None  # no such program, no filter table, or one that iptables cannot manage
