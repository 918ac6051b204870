"""Our nftables table. No rule names a job, so a packet's way is as short among a thousand jobs as among one."""

import json
import re
import socket
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..errors import Error
from ..system import run_program
from .links import PREFIX
from .netlink import NETLINK_NETFILTER

TABLE = "condor_docker_net"
NFNLGRP_NFTABLES = 7
# A job's own table marks what it denies, and we answer here. Debian's kernel cannot reject at an interface.
REFUSED_MARK = "0x63646e01"
_JOBS = f'"{PREFIX}*"'


@dataclass(frozen=True)
class Plan:
    subnets: tuple[str, ...]
    closed: tuple[tuple[str, tuple[str, ...]], ...]  # by family: interfaces that must not route to each other
    published: tuple[tuple[int, str, int], ...]  # the node's TCP port, the job's address, the job's port
    bridges: tuple[str, ...] = ()  # with br_netfilter, what these bridge looks as if they routed it


def render(plan: Plan) -> str:
    guards = [
        f"iifname != {_JOBS} accept",
        "fib saddr . iif oif 0 drop",
        f"meta mark {REFUSED_MARK} reject with tcp reset",
        f"meta mark {REFUSED_MARK} reject with icmpx admin-prohibited",
    ]
    forward = [
        f"iifname {_JOBS} tcp flags & (syn | rst) == syn tcp option maxseg size set rt mtu",
        f"oifname {_JOBS} ct status dnat accept",
        f"oifname {_JOBS} iifname != {_JOBS} ct state established,related accept",
        f"iifname {_JOBS} ct status dnat accept",
        f"oifname {_JOBS} drop",
        # An invalid packet is not translated, and would leave with the job's private address.
        f"iifname {_JOBS} ct state invalid drop",
        *(f"{'ip6' if ':' in subnet else 'ip'} daddr {subnet} drop" for subnet in plan.subnets),
    ]
    forward += [f"iifname {name} oifname {name} accept" for name in _quoted(plan.bridges)]
    for family, names in plan.closed:
        if group := ", ".join(_quoted(names)):
            forward.append(f"meta nfproto {family} iifname {{ {group} }} oifname {{ {group} }} drop")
    elements = ", ".join(f"{port:d} : {address} . {inner:d}" for port, address, inner in plan.published)
    publish = "ip daddr != 127.0.0.0/8 fib daddr type local dnat ip to tcp dport map @published"
    return "\n".join(
        [
            f"table inet {TABLE}",
            f"delete table inet {TABLE}",
            f"table inet {TABLE} {{",
            _block(
                "map published",
                "type inet_service : ipv4_addr . inet_service",
                [f"elements = {{ {elements} }}"] if elements else [],
            ),
            _chain("guards", "filter", "prerouting", -300, guards),
            _chain("inbound", "nat", "prerouting", -100, [publish]),
            _chain("isolation", "filter", "forward", 0, forward),
            _chain("outbound", "nat", "postrouting", 100, [f"iifname {_JOBS} masquerade"]),
            "}\n",
        ]
    )


def _quoted(interfaces: Iterable[str]) -> list[str]:
    return [f'"{name}"' for name in interfaces if re.fullmatch(r"[\w.@+-]+", name, re.ASCII)]


def _chain(name: str, kind: str, hook: str, priority: int, rules: Iterable[str]) -> str:
    return _block(f"chain {name}", f"type {kind} hook {hook} priority {priority}; policy accept;", rules)


def _block(title: str, head: str, lines: Iterable[str]) -> str:
    return "\n".join([f"  {title} {{", *(f"    {line}" for line in (head, *lines)), "  }"])


class Firewall:
    def __init__(self) -> None:
        self._applied: tuple[Plan, str] | None = None
        self._is_in_doubt = False

    def doubt(self) -> None:
        """Somebody has changed the node's rules, perhaps ours."""
        self._is_in_doubt = True

    def ensure(self, plan: Plan) -> bool:
        """Replace the table, in one atomic batch, unless it is just as we left it. True if it was not."""
        is_in_doubt, self._is_in_doubt = self._is_in_doubt, False
        if self._applied and self._applied[0] == plan and (not is_in_doubt or self._applied[1] == listing()):
            return False
        self._applied = None
        run_program("nft", "-f", "-", stdin=render(plan))
        text = listing()
        self._applied = (plan, text) if text else None
        return True


def listing() -> str:
    try:
        return run_program("nft", "list", "table", "inet", TABLE)
    except Error:
        return ""


def blocking_chains() -> Iterator[str]:
    """The site's own that would drop jobs' packets. We open iptables' FORWARD ourselves."""
    entries = json.loads(run_program("nft", "--json", "list", "chains"))["nftables"]
    for chain in (entry["chain"] for entry in entries if "chain" in entry):
        drops = chain.get("hook") == "forward" and chain.get("policy") == "drop"
        if drops and chain["table"] != TABLE and chain["name"] != "FORWARD":
            rules = run_program("nft", "list", "chain", chain["family"], chain["table"], chain["name"])
            if PREFIX not in rules:
                yield f"{chain['table']} {chain['name']}"


def change_notices() -> socket.socket:
    """Becomes readable whenever anybody changes the node's nftables rules."""
    notices = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, NETLINK_NETFILTER)
    notices.bind((0, 1 << (NFNLGRP_NFTABLES - 1)))
    return notices
