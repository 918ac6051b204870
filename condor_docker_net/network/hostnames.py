"""Keeps name resolution working in a job's namespace: for the host's own name, and for resolvers on loopback."""

import contextlib
import os
import socket
from collections.abc import Iterable
from ipaddress import ip_address

from ..kernel.system import read_or_empty


def own_addresses(full_name: str) -> tuple[str, ...]:
    """Return the first address of each IP version that the node's name has, leaving out loopback and link-local."""
    try:
        found = [ip_address(entry[4][0]) for entry in socket.getaddrinfo(full_name or socket.gethostname(), None)]
    except (OSError, UnicodeError):
        return ()
    usable = {one.version: str(one) for one in reversed(found) if not one.is_loopback and not one.is_link_local}
    return tuple(usable[version] for version in sorted(usable))


def private_hosts(addresses: Iterable[str], full_name: str) -> bytes:
    """Return the node's /etc/hosts with the host name mapped to these addresses."""
    name = socket.gethostname()
    text = os.fsdecode(read_or_empty("/etc/hosts"))
    return rewrite_hosts(text, [full_name or name, name], addresses).encode(errors="surrogateescape")


def rewrite_hosts(text: str, host_names: list[str], addresses: Iterable[str]) -> str:
    own = dict.fromkeys(form for name in host_names for form in (name, name.partition(".")[0]))
    names = [name for name in own if name != "localhost"]
    taken = {name.lower() for name in names}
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
