"""Our node-wide nftables table, for NAT and isolation. No rule names a job, so its cost does not grow with jobs."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ..errors import Error
from ..kernel.system import run_program
from . import nftables
from .links import PREFIX
from .netlink import NETLINK_NETFILTER
from .nftables import chain

TABLE = "condor_docker_net"
NOTICES = NETLINK_NETFILTER, 0x40  # NFNLGRP_NFTABLES: whenever anybody changes the node's rules
# A job's own table marks denied packets, and this one rejects them. Debian's kernel cannot reject at an interface.
REFUSED_MARK = "0x63646e01"
_JOBS = f'"{PREFIX}*"'
_ROUTING = (_JOBS, '"docker*"', '"br-*"')  # a new Docker network must not have to wait for us


@dataclass(frozen=True)
class Plan:
    subnets: tuple[str, ...]
    routing: tuple[tuple[str, tuple[str, ...]], ...]  # by family that we made forward: the only interfaces that may
    published: tuple[tuple[int, str, int], ...]  # the node's TCP port, the job's address, the job's port
    bridges: tuple[str, ...] = ()  # with br_netfilter, traffic across these passes the forward chain too
    node_addresses: tuple[str, ...] = ()  # one for each IP version, for what a job sends to its own address
    jobs_call_as_node: bool = False  # the node's TCP services see its own address, also from a job behind NAT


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
        *(f"{_header(subnet)} daddr {subnet} drop" for subnet in plan.subnets),
    ]
    forward += [f"iifname {name} oifname {name} accept" for name in _quoted(plan.bridges)]
    for family, names in plan.routing:
        others = (f"{way} != {name}" for name in (*_ROUTING, *_quoted(names)) for way in ("iifname", "oifname"))
        forward.append(f"meta nfproto {family} {' '.join(others)} drop")
    elements = ", ".join(f"{port:d} : {address} . {inner:d}" for port, address, inner in plan.published)
    publish = "ip daddr != 127.0.0.0/8 fib daddr type local dnat ip to tcp dport map @published"
    filling = f"elements = {{ {elements} }}" if elements else ""
    node = {_header(address): address for address in plan.node_addresses}
    to_node = [
        f"iifname {_JOBS} {ip} daddr {subnet} fib daddr . iif oif exists dnat {ip} to {node[ip]}"
        for subnet in plan.subnets
        if (ip := _header(subnet)) in node
    ]
    parts = [
        f"map published {{ type inet_service : ipv4_addr . inet_service; {filling} }}",
        chain("guards", guards, "prerouting", -300),
        chain("inbound", [publish, *to_node], "prerouting", -100, "nat"),
        chain("isolation", forward, "forward"),
        chain("outbound", [f"iifname {_JOBS} masquerade"], "postrouting", 100, "nat"),
    ]
    if plan.jobs_call_as_node:
        as_node = [f"iifname {_JOBS} {ip} daddr {to} meta l4proto tcp snat {ip} to {to}" for ip, to in node.items()]
        parts.append(chain("as_node", as_node, "input", 101, "nat"))
    return nftables.deleted("inet", TABLE) + nftables.rewritten("inet", TABLE, parts)


def _header(address: str) -> str:
    return "ip6" if ":" in address else "ip"


def _quoted(interfaces: Iterable[str]) -> list[str]:
    return [f'"{name}"' for name in interfaces if re.fullmatch(r"[\w.@+-]+", name, re.ASCII)]


class Firewall:
    def __init__(self) -> None:
        self._applied: tuple[Plan, str] | None = None
        self._is_in_doubt = False

    def doubt(self) -> None:
        """Note that the node's rules have changed, so that the next `ensure` compares our table with the kernel's."""
        self._is_in_doubt = True

    def ensure(self, plan: Plan) -> bool:
        """Replace the table atomically, unless it already matches the plan. Return whether it was replaced."""
        is_in_doubt, self._is_in_doubt = self._is_in_doubt, False
        if self._applied and self._applied[0] == plan and (not is_in_doubt or self._applied[1] == listing()):
            return False
        self._applied = None
        nftables.run(render(plan))
        text = listing()
        self._applied = (plan, text) if text else None
        return True


def listing() -> str:
    try:
        return run_program("nft", "list", "table", "inet", TABLE)
    except Error:
        return ""
