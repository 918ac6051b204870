"""Turns egress rules and traffic classes into nft's conditions, for a job's link and for its staging alike."""

import socket
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from ipaddress import collapse_addresses, ip_address, ip_network, summarize_address_range
from itertools import pairwise

from ..values import DENY_ALL, OUTSIDE, Policy, Rule
from . import nftables
from .nftables import FAMILIES

Classes = Mapping[str, Iterable[str]]
_PROTOCOLS: dict[int, str] = {socket.IPPROTO_TCP: "tcp", socket.IPPROTO_UDP: "udp"}


def egress_rules(policy: Policy) -> tuple[Rule, ...]:
    """Return the policy's rules with networks in the place of `outside`."""
    if not any(OUTSIDE in rule.networks for rule in policy.egress):
        return policy.egress
    spans = (span for version in FAMILIES for span in _with_outside(policy.places, version).get(OUTSIDE, ()))
    outside = [str(net) for span in spans for net in summarize_address_range(*map(ip_address, span))]
    return tuple(
        replace(rule, networks=tuple(net for one in rule.networks for net in (outside if one == OUTSIDE else [one])))
        for rule in policy.egress
    )


def verdicts(rules: Iterable[Rule], refuse: str) -> Iterator[str]:
    """Yield nft's rules for a chain of their own. They cover what is begun here; answers on inbound TCP pass."""
    yield "tcp flags & (syn | ack) != syn return"
    for rule in rules:
        conditions = [f"meta l4proto {_set(rule.protocols)}"] if rule.protocols else []
        conditions += [f"th dport {_set(f'{low}-{high}' for low, high in _merged(rule.ports))}"] if rule.ports else []
        networks = [ip_network(text) for text in rule.networks]
        for version, family in FAMILIES.items():
            if places := list(collapse_addresses(net for net in networks if net.version == version)):  # type: ignore[type-var]
                verdict = "return" if rule.allow else f"goto {refuse}"
                yield " ".join([f"{family} daddr {_set(map(str, places))}", *conditions, verdict])


def denied_sets(prefix: str) -> dict[str, str]:
    """Return, by name, the declarations of the sets that keep the first refused destination."""
    kinds = {f"{prefix}denied{version}": f"ipv{version}_addr . inet_proto . inet_service" for version in FAMILIES}
    return {name: f"{{ type {kind}; flags dynamic; size 1; }}" for name, kind in kinds.items()}


def noting_denied(prefix: str) -> list[str]:
    return [
        f"add @{prefix}denied{version} {{ {ip} daddr . meta l4proto . th dport }}" for version, ip in FAMILIES.items()
    ]


def first_denied(family: int, table: str, prefix: str, policy: Policy) -> str:
    """Return in words which destination was refused first, and by which rule."""
    for key in (key for name in denied_sets(prefix) for key in nftables.elements(family, table, name)):
        address, protocol, port = ip_address(key[:-8]), _PROTOCOLS.get(key[-8]), int.from_bytes(key[-4:-2])
        place = f"{address} {protocol} port {port}" if protocol else str(address)
        for rule in egress_rules(policy):
            is_there = any(address in ip_network(text) for text in rule.networks)
            has_port = not rule.ports or any(low <= port <= high for low, high in rule.ports)
            if is_there and has_port and (not rule.protocols or protocol in rule.protocols) and rule.text:
                return f"{place} ({rule.text})"
        return place
    return "a destination"


def of_classes(classes: Classes, names: Iterable[str], remote: str) -> Iterator[tuple[str, str]]:
    """Yield those of the names that are classes, with a condition for each IP version that they have."""
    wanted = list(names)
    for version, family in FAMILIES.items() if wanted else ():
        for name, ranges in _with_outside(classes, version).items():
            if name in wanted:
                yield name, f"{family} {remote} {_set(f'{low}-{high}' for low, high in ranges)}"


def _with_outside(classes: Classes, version: int) -> dict[str, list[tuple[str, str]]]:
    return class_ranges({**classes, OUTSIDE: DENY_ALL.networks}, version)


def class_ranges(classes: Classes, version: int) -> dict[str, list[tuple[str, str]]]:
    """Return each class's disjoint address ranges. The narrowest network wins an address; of equals, the first."""
    named = [(ip_network(text), name) for name, networks in classes.items() for text in networks]
    spans = [(int(net[0]), int(net[-1]) + 1, name, type(net[0])) for net, name in named if net.version == version]
    spans.sort(key=lambda span: span[1] - span[0])
    ranges: dict[str, list[tuple[str, str]]] = {}
    for low, end in pairwise(sorted({edge for span in spans for edge in span[:2]})):
        for first, beyond, name, address in spans:
            if first <= low < beyond:
                ranges.setdefault(name, []).append((str(address(low)), str(address(end - 1))))
                break
    return ranges


def _merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1]:
            low, high = merged[-1][0], max(high, merged.pop()[1])
        merged.append((low, high))
    return merged


def _set(elements: Iterable[str]) -> str:
    """Format an nft set, writing a range of one element as that element, which nft requires."""
    ends = (element.partition("-") for element in elements)
    return "{ " + ", ".join(low if low == high else low + dash + high for low, dash, high in ends) + " }"
