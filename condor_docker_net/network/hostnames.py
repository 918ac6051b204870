"""Keeps name resolution working in a job's namespace: for the host's own name, and for resolvers on loopback."""

import contextlib
import os
import socket
from ipaddress import ip_address

from ..kernel.system import read_or_empty
from .links import Link


def private_hosts(link: Link | None, full_name: str) -> bytes:
    """Return the node's /etc/hosts with the host name mapped to the job's address, the only one that it can bind."""
    name = socket.gethostname()
    text = os.fsdecode(read_or_empty("/etc/hosts"))
    return rewrite_hosts(text, [full_name or name, name], link).encode(errors="surrogateescape")


def rewrite_hosts(text: str, host_names: list[str], link: Link | None) -> str:
    own = dict.fromkeys(form for name in host_names for form in (name, name.partition(".")[0]))
    names = [name for name in own if name != "localhost"]
    taken = {name.lower() for name in names}
    addresses = (link.address, link.address6) if link else ("127.0.0.1",)
    lines = [f"{address} {' '.join(names)}" for address in addresses if address and names]
    for line in text.splitlines():
        address, *aliases = line.partition("#")[0].split() or [""]
        if kept := [alias for alias in aliases if alias.lower() not in taken]:
            lines.append(" ".join([address, *kept]))
    return "".join(line + "\n" for line in lines)


def loopback_resolvers(resolv_conf: str | None = None) -> list[str]:
    text = os.fsdecode(read_or_empty("/etc/resolv.conf")) if resolv_conf is None else resolv_conf
    servers = []
    for words in map(str.split, text.splitlines()):
        with contextlib.suppress(IndexError, ValueError):
            if words[0] == "nameserver":
                servers.append(ip_address(words[1]))
    # With no server named, or with 0.0.0.0, the C library asks 127.0.0.1.
    local = [str(server) for server in servers if server.is_loopback]
    implied = not servers or any(server.is_unspecified for server in servers)
    return list(dict.fromkeys([*local, *(["127.0.0.1"] if implied else [])]))
