"""Chooses jobs' IP and MAC addresses."""

from collections.abc import Container, Mapping
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from ..errors import Error
from ..values import AddressPool
from .links import StandIn


def capacity(subnet: IPv4Network) -> int:
    # Each job has a /32, but programs distrust a network's first and last address.
    return subnet.num_addresses - 2


def next_free(subnet: IPv4Network, taken: Container[str], last: str | None) -> str:
    if address := _next_in(range(int(subnet[1]), int(subnet[-1])), taken, last):
        return address
    raise Error(f"DOCKER_NET_SUBNET {subnet} has no free address; widen it and reconfigure")


def next_in_pool(pool: AddressPool, taken: Container[str], last: str | None) -> str:
    if address := _next_in(range(int(IPv4Address(pool.first)), int(IPv4Address(pool.last)) + 1), taken, last):
        return address
    raise Error(f"DOCKER_NET_BRIDGE_ADDRESSES has no free address from {pool.first} to {pool.last}")


def _next_in(numbers: range, taken: Container[str], last: str | None) -> str | None:
    """Return the first free address after `last`, wrapping round, so an ended job's late packets miss the next job."""
    after = int(IPv4Address(last)) if last else -1
    start = after - numbers.start + 1 if after in numbers else 0
    candidates = (str(IPv4Address(numbers[(start + step) % len(numbers)])) for step in range(len(numbers)))
    return next((address for address in candidates if address not in taken), None)


def mac(run_id: str, address: str) -> str:
    """Return a locally administered MAC, made from the IP address if there is one so that ARP caches stay valid."""
    return (b"\x02\x63" + IPv4Address(address).packed if address else b"\x06" + bytes.fromhex(run_id)).hex(":")


def ipv6_twin(address: str, subnet6: IPv6Network) -> str:
    return str(subnet6[int(IPv4Address(address))])


def ipv4_twin(address: str) -> str:
    """Return the IPv4 address of which an IPv6 address is the twin, or else the address itself."""
    return str(IPv4Address(IPv6Address(address).packed[-4:])) if ":" in address else address


def stand_ins(
    wearers: Mapping[str, str], first: str, taken: set[str], subnet: IPv4Network, subnet6: IPv6Network
) -> tuple[StandIn, ...]:
    """Return a stand-in for each address in `wearers`, which has their MAC addresses. `first` is the job's already.

    An IPv6 stand-in is the twin of an IPv4 address that the job holds, as under NAT.
    """
    by_version = [[address for address in wearers if (":" in address) == is_ipv6] for is_ipv6 in (False, True)]
    held = [first]
    while len(held) < max(map(len, by_version)):
        held.append(next_free(subnet, taken.union(held), held[-1]))
    pairs = [*zip(by_version[0], held, strict=False)]
    pairs += zip(by_version[1], (ipv6_twin(address, subnet6) for address in held), strict=False)
    return tuple(StandIn(address, private, wearers[address]) for address, private in pairs)
