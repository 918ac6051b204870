"""Runs `doctor --probe`, which tests a namespace connected like a job's, under the daemon's firewall rules."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from pathlib import Path

from ..errors import Error, cause_of
from ..kernel.system import closing
from ..network import addresses, links, namespaces, uplink
from ..settings import knobs
from ..settings.config import Config

LINK = links.PREFIX + "probe"  # the firewall treats it as a job's link, but the daemon's sweep ignores it
_PAYLOAD = 1_000_000
_MOST_OVERHEAD = 1.15  # of headers, at the smallest MTU
_SECONDS = 5
_COLLECTOR_PORT = 9618

Results = Iterator[tuple[bool | None, str]]  # whether each check passed (None: cannot tell), and a message


def run(config: Config, target: tuple[str, int] | None) -> Results:
    """Probe the network as far as the host and port in `target`, or else as far as the collector."""
    if os.geteuid() != 0:
        yield False, "only root can connect a namespace; run this as root"
        return
    if links.exists(LINK):
        yield False, f"{LINK} exists, so another probe is running; try again"
        return
    settings, node = knobs.read(config.site)[0], uplink.survey()
    address = str(settings.subnet[-1])  # which no job is ever given
    address6 = addresses.ipv6_twin(address, node.subnet6(settings.subnet6)) if node.gives_ipv6(settings.ipv6) else None
    link = links.Link(LINK, address, address6, settings.mtu or node.mtu)
    try:
        with _connected(link) as inside:
            yield True, f"made a namespace behind {LINK}, with {' and '.join(filter(None, (address, address6)))}"
            yield _download_from_node(inside)
            yield from _reach(inside, link, target or _collector(config))
    except (Error, OSError) as error:
        yield False, f"cannot connect a namespace: {error}"


@contextlib.contextmanager
def _connected(link: links.Link) -> Iterator[Path]:
    with closing(namespaces.new()) as descriptor:
        inside = Path(f"/proc/self/fd/{descriptor}")
        links.create(link, "doctor --probe", inside)
        links.configure_inside(link, inside)
        yield inside
        links.delete(link.name)  # the kernel would, but later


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
            return None, f"it cannot reach a port of this node ({cause_of(error)}); see the node's input rules"
    usage = links.traffic(LINK)
    counted = (usage.network_in if usage else None) or 0
    text = f"it downloaded {_PAYLOAD - left:,} bytes from this node, and its link counted {counted:,}"
    return _PAYLOAD <= counted <= _PAYLOAD * _MOST_OVERHEAD, text


def _collector(config: Config) -> tuple[str, int] | None:
    """Return the host and port of the first COLLECTOR_HOST, which may have brackets, a port and parameters."""
    first = next(iter(config.words("COLLECTOR_HOST")), "")
    match = re.match(r"<?(?:\[([^\]]+)\]|([^:?>]+))(?::([0-9]+))?", first)
    return (match[1] or match[2], int(match[3] or _COLLECTOR_PORT)) if match else None


def _reach(inside: Path, link: links.Link, target: tuple[str, int] | None) -> Results:
    """Try one address of each family through NAT. The node tries first, to tell the target's faults from ours."""
    another = "name a port of another host with --probe HOST:PORT"
    if not target:
        yield None, f"COLLECTOR_HOST is not set, so NAT was not tried; {another}"
        return
    host, port = target
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        yield None, f"cannot look up {host} ({cause_of(error)}), so NAT was not tried; {another}"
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
    """Return whether an address is the node's own, in which case the kernel picks it as the source address too."""
    with socket.socket(family, socket.SOCK_DGRAM) as unsent, contextlib.suppress(OSError):
        unsent.connect((address, _COLLECTOR_PORT))
        return ip_address(address).is_loopback or bool(unsent.getsockname()[0] == address)
    return False


def _failure(inside: Path | None, address: str, port: int) -> str | None:
    try:
        _connect(inside, address, port).close()
    except OSError as error:
        return cause_of(error)
    return None
