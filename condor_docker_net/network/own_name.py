"""Lets a job behind NAT reach the node's services by the node's name, which for the job means its own address.

A packet to that address that none of the job's sockets wants is sent on to the node's. So it crosses the link with
its true destination, and the job's policy applies. The rules keep no state: a socket's existence tells them all.
"""

from collections.abc import Iterable
from ipaddress import ip_address
from pathlib import Path

from ..kernel.system import try_write
from . import links, namespaces, nftables, sysctls
from .nftables import chain

TABLE = "condor_docker_net_self"
WANTED = "socket transparent <= 1 accept"  # true for any socket; a test of `wildcard` would miss some
GATEWAYS = {4: links.GATEWAY, 6: links.GATEWAY6}


def clamp(version: int, mtu: int) -> str:
    """Return the rule that fits TCP's segments to the link. Over loopback a socket offers to take 64 kB."""
    return f"tcp flags & syn == syn tcp option maxseg size set {mtu - 20 - (20 if version == 4 else 40):d}"


def pass_on(namespace: Path, link: links.Link, node_addresses: Iterable[str]) -> None:
    commands = ""
    for node in map(ip_address, node_addresses):
        ip, own = nftables.FAMILIES[node.version], link.address if node.version == 4 else link.address6
        if not own:
            continue
        send = f'{ip} daddr set {node} dup to {GATEWAYS[node.version]} device "{links.JOB_NAME}" drop'
        sorting = [
            "meta l4proto != { tcp, udp } accept",
            f"iif lo {ip} daddr {own} goto leaving",
            *[f"iif != lo ip saddr {links.GATEWAY} meta l4proto udp jump misnamed"] * (node.version == 4),
            f"iif != lo {ip} saddr {node} goto returning",
        ]
        parts = [
            chain("leaving", [WANTED, clamp(node.version, link.mtu), send]),
            # A UDP server on all of the node's addresses answers from the one on the job's link.
            chain("misnamed", [WANTED, f"{ip} saddr set {node}"]),
            chain("returning", [WANTED, f"{ip} saddr set {own}", WANTED, f"{ip} saddr set {node}"]),
            # Never reached. The mere rule has the kernel put fragments together first, without tracking connections.
            chain("whole", ["meta l4proto udp tproxy to :1"]),
            chain("sorting", sorting, "prerouting", -300),
        ]
        commands += nftables.rewritten(ip, TABLE, parts)
    if commands:
        with namespaces.inside(namespace):
            try_write(f"{sysctls.ROOT}/ipv4/conf/{links.JOB_NAME}/accept_local", "1")
            nftables.run(commands)
