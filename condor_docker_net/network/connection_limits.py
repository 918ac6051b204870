"""Keeps the kernel's connection tracking, on which NAT rests, from harming jobs or the node.

These rules have a table of their own, since replacing a table takes its timeouts and counts from open connections.
"""

import functools
import socket
from collections.abc import Callable, Collection
from ipaddress import IPv4Network, IPv6Network, ip_address

from ..kernel.system import read_small
from . import conntrack, netlink, nftables
from .links import PREFIX
from .nftables import chain

TABLE = "condor_docker_net_limits"
NFTA_SET_ELEM_EXPR, NFTA_EXPR_DATA, NFTA_COUNTER_PACKETS = 7, 2, 2
_JOBS = f'"{PREFIX}*"'
_SHARE = 4  # by default one job may fill a quarter of the node's table
# In seconds. A client that has closed its half may wait as long for its answer as any other.
_TIMEOUTS = {
    "tcp": {"established": 5 * 86400, "fin_wait": 86400, "close_wait": 86400},
    "udp": {"unreplied": 300, "replied": 300},
}


def default_limit() -> int:
    return int(read_small("/proc/sys/net/netfilter/nf_conntrack_max") or 0) // _SHARE


def render(limit: int) -> str:
    """Return the table. `limit` is the number of open connections that a job may have; 0 is no limit."""
    parts = [
        "set open { type iface_index; size 65535; flags dynamic; }",
        "set refused { type ifname; size 65535; flags dynamic, timeout; timeout 30d; }",
    ]
    for protocol, seconds in _TIMEOUTS.items():
        policy = ", ".join(f"{state}: {value}" for state, value in seconds.items())
        parts.append(f"ct timeout patient_{protocol} {{ protocol {protocol}; l3proto ip; policy = {{ {policy} }}; }}")
    # A resolver gives up within seconds, and asks from a new port each time.
    patience = ['meta l4proto tcp ct timeout set "patient_tcp"', 'udp dport != 53 ct timeout set "patient_udp"']
    refuse = ["update @refused { iifname counter }", "reject with tcp reset", "reject with icmpx admin-prohibited"]
    over = f"iifname {_JOBS} ct state new add @open {{ iif ct count over {limit:d} }} goto refuse"
    # A packet that conntrack calls invalid is not translated. The node would answer it with a reset.
    stray = ["ct state != invalid accept", "meta l4proto != tcp accept", "socket transparent <= 1 accept", "drop"]
    parts += [
        chain("patience", patience),
        chain("refuse", refuse),
        chain("opening", [over] * bool(limit), "prerouting", -150),
        chain("passing", [f"ct state new {way} {_JOBS} goto patience" for way in ("iifname", "oifname")], "forward"),
        chain("arriving", ["iif lo ct state new ct status snat goto patience", *stray], "input", 110),
    ]
    return nftables.rewritten("inet", TABLE, parts)


def refused(link: str) -> int:
    """Return how many connections of the job behind a link were refused, as `nft list set` shows it."""
    element = nftables.element(nftables.NFPROTO_INET, TABLE, "refused", link.encode().ljust(16, b"\0"))
    return int.from_bytes(netlink.nested(element, NFTA_SET_ELEM_EXPR, NFTA_EXPR_DATA, NFTA_COUNTER_PACKETS))


def forget_orphans(subnets: Collection[IPv4Network | IPv6Network], taken: Callable[[], set[str]]) -> None:
    """Take the connections of addresses that no run has out of the kernel's table, where our timeouts keep them."""

    @functools.cache
    def is_jobs(address: bytes) -> bool:
        return any(ip_address(address) in subnet for subnet in subnets)

    flows = list(conntrack.current(lambda caller, callee, _: is_jobs(caller) or is_jobs(callee)))
    held = {ip_address(one).packed for one in taken() if one}  # afterwards, so that it has the runs of all those flows
    for flow in (flow for flow in flows if flow.protocol in (socket.IPPROTO_TCP, socket.IPPROTO_UDP)):
        if any(is_jobs(end.address) and end.address not in held for end in (flow.caller, flow.callee)):
            conntrack.forget(flow.protocol, flow.caller, flow.called_as)
