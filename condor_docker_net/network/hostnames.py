"""The names that a job in a namespace must still be able to use: its own host's, and the resolver's."""

import socket
from ipaddress import ip_address
from pathlib import Path

from .links import Link


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="surrogateescape")
    except OSError:
        return ""


def private_hosts(link: Link | None, full_name: str) -> bytes:
    """The node's /etc/hosts, with its own name at the job's address: the job can bind no other."""
    name = socket.gethostname()
    return rewrite_hosts(_read("/etc/hosts"), [full_name or name, name], link).encode(errors="surrogateescape")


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
    text = _read("/etc/resolv.conf") if resolv_conf is None else resolv_conf
    servers = []
    for words in map(str.split, text.splitlines()):
        try:
            if words[0] == "nameserver":
                servers.append(ip_address(words[1]))
        except (IndexError, ValueError):
            continue
    # With no server named, or with 0.0.0.0, the C library asks 127.0.0.1.
    local = [str(server) for server in servers if server.is_loopback]
    implied = not servers or any(server.is_unspecified for server in servers)
    return list(dict.fromkeys([*local, *(["127.0.0.1"] if implied else [])]))
