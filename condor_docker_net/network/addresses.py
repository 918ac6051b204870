"""Handing out addresses."""

from collections.abc import Container
from ipaddress import IPv4Address, IPv4Network, IPv6Network

from ..errors import Error


def capacity(subnet: IPv4Network) -> int:
    # Each job has a /32, but programs distrust a network's first and last address.
    return subnet.num_addresses - 2


def exhausted(subnet: IPv4Network) -> str:
    return f"DOCKER_NET_SUBNET {subnet} has no free address; widen it and run condor_reconfig"


def next_free(subnet: IPv4Network, taken: Container[str], last: str | None) -> str:
    """Go round the subnet, so that packets still on their way to an ended job do not reach the next one."""
    start = int(IPv4Address(last)) - int(subnet[0]) if last and IPv4Address(last) in subnet else 0
    for step in range(capacity(subnet)):
        if (address := str(subnet[1 + (start + step) % capacity(subnet)])) not in taken:
            return address
    raise Error(exhausted(subnet))


def ipv6_twin(address: str, subnet6: IPv6Network) -> str:
    return str(subnet6[int(IPv4Address(address))])
