"""`doctor --probe`: a namespace that is connected as a job's is, under the daemon's own firewall rules.

Only a descriptor holds it, so it and its link go with this process, however that ends.
"""

import contextlib
import os
import re
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

from ..condor import knobs
from ..condor.config import Config
from ..errors import Error
from ..hooks import namespace
from ..network import addresses, links, namespaces, uplink

LINK = links.PREFIX + "probe"  # the firewall takes it for a job's, and the daemon's sweep does not
_PAYLOAD = 1_000_000
_MOST_OVERHEAD = 1.15  # of headers, at the smallest MTU
_SECONDS = 5
_COLLECTOR_PORT = 9618

Results = Iterator[tuple[bool | None, str]]  # whether it worked, or None if that cannot be told; and in words


@dataclass(frozen=True)
class Trial:
    target: tuple[str, int] | None = None  # None for the collector


def run(config: Config, trial: Trial) -> Results:
    if os.geteuid() != 0:
        yield False, "only root can connect a namespace; run this as root"
        return
    if links.exists(LINK):
        yield False, f"{LINK} exists, so another probe is running; try again"
        return
    settings, node = knobs.read(config.site)[0], uplink.survey()
    address = str(settings.subnet[-1])  # which no job is ever given
    address6 = addresses.ipv6_twin(address, settings.subnet6) if node.gives_ipv6(settings.ipv6) else None
    link = links.Link(LINK, address, address6, settings.mtu or node.mtu)
    try:
        with _connected(link) as inside:
            yield True, f"made a namespace behind {LINK}, with {' and '.join(filter(None, (address, address6)))}"
            yield _download_from_node(inside)
            yield from _reach(inside, link, trial.target or _collector(config))
    except (Error, OSError) as error:
        yield False, f"cannot connect a namespace: {error}"


@contextlib.contextmanager
def _connected(link: links.Link) -> Iterator[Path]:
    def make() -> int:
        namespace.unshare(namespace.CLONE_NEWNET)
        return os.open(namespaces.OWN, os.O_RDONLY)

    with ThreadPoolExecutor(1) as thread:  # which takes its new namespace with it as it ends
        descriptor = thread.submit(make).result()
    try:
        inside = Path(f"/proc/self/fd/{descriptor}")
        links.create(link, "doctor --probe", inside)
        links.configure_inside(link, inside)
        yield inside
        links.delete(link.name)  # the kernel would, but later
    finally:
        os.close(descriptor)


def _connect(inside: Path | None, address: str, port: int) -> socket.socket:
    with namespaces.inside(inside):
        return socket.create_connection((address, port), _SECONDS)


def _download_from_node(inside: Path) -> tuple[bool | None, str]:
    with socket.create_server((links.GATEWAY, 0)) as server, ThreadPoolExecutor(1) as thread:
        server.settimeout(_SECONDS)
        try:
            with _connect(inside, *server.getsockname()) as client, server.accept()[0] as sender:
                sender.settimeout(_SECONDS)
                thread.submit(sender.sendall, bytes(_PAYLOAD))
                left = _PAYLOAD
                while left and (chunk := client.recv(left)):
                    left -= len(chunk)
        except OSError as error:
            return None, f"it cannot reach a port of this node ({_cause(error)}); see the node's input rules"
    usage = links.traffic(LINK)
    counted = (usage.network_in if usage else None) or 0
    text = f"it downloaded {_PAYLOAD - left:,} bytes from this node, and its link counted {counted:,}"
    return _PAYLOAD <= counted <= _PAYLOAD * _MOST_OVERHEAD, text


def _collector(config: Config) -> tuple[str, int] | None:
    """COLLECTOR_HOST lists names or addresses, each perhaps in brackets, with a port and with parameters."""
    first = next(iter(config.words("COLLECTOR_HOST")), "")
    match = re.match(r"<?(?:\[([^\]]+)\]|([^:?>]+))(?::([0-9]+))?", first)
    return (match[1] or match[2], int(match[3] or _COLLECTOR_PORT)) if match else None


def _reach(inside: Path, link: links.Link, target: tuple[str, int] | None) -> Results:
    """One address of each family. The node tries too, to tell our fault from the target's."""
    another = "name a port of another host with --probe HOST:PORT"
    if not target:
        yield None, f"COLLECTOR_HOST is not set, so NAT was not tried; {another}"
        return
    host, port = target
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        yield None, f"cannot look up {host} ({_cause(error)}), so NAT was not tried; {another}"
        return
    for family, address in {entry[0]: str(entry[4][0]) for entry in reversed(found)}.items():
        place = f"{address} port {port}"
        if family == socket.AF_INET6 and not link.address6:
            yield None, f"jobs get no IPv6 here, so {place} was not tried; see DOCKER_NET_IPV6"
        elif _is_own(family, address):
            yield None, f"{address} is this node, so NAT was not tried; {another}"
        elif failure := _failure(None, address, port):
            yield None, f"the node itself cannot reach {place} ({failure}), so NAT was not tried; {another}"
        elif failure := _failure(inside, address, port):
            yield False, f"the node reaches {place}, but the namespace does not ({failure}); see the forward rules"
        else:
            yield True, f"it reached {place} through NAT"


def _is_own(family: socket.AddressFamily, address: str) -> bool:
    """The node talks to an address of its own from that very address."""
    with socket.socket(family, socket.SOCK_DGRAM) as unsent, contextlib.suppress(OSError):
        unsent.connect((address, _COLLECTOR_PORT))
        return ip_address(address).is_loopback or bool(unsent.getsockname()[0] == address)
    return False


def _failure(inside: Path | None, address: str, port: int) -> str | None:
    try:
        _connect(inside, address, port).close()
    except OSError as error:
        return _cause(error)
    return None


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
