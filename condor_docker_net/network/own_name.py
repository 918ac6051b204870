"""Lets a job behind NAT reach the node's services by the node's name, which for the job means its own address.

A packet to that address that none of the job's sockets wants leaves by the link, and the node's firewall translates it
to the node's address. The namespace changes no header, which the kernel forbids in one that a user owns.
"""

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


def pass_on(namespace: Path, link: links.Link) -> None:
    commands = ""
    for own in link.meant_for_node:
        ip = nftables.FAMILIES[version := 6 if ":" in own else 4]
        rules = ["iif != lo accept", f"{ip} daddr != {own} accept", "meta l4proto != { tcp, udp } accept", WANTED]
        rules += [clamp(version, link.mtu), f'dup to {GATEWAYS[version]} device "{links.JOB_NAME}" drop']
        commands += nftables.rewritten(ip, TABLE, [chain("leaving", rules, "prerouting", -300)])
    if commands:
        with namespaces.inside(namespace):
            try_write(f"{sysctls.ROOT}/ipv4/conf/{links.JOB_NAME}/accept_local", "1")  # for the answers
            nftables.run(commands)
