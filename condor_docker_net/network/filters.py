"""Builds a job's own nftables table: egress rules, quota, traffic classes, and a bridged job's anti-spoofing.

Its chains hang on the job's interface, so no other job's packets meet them, and they work alike under NAT and
on either kind of bridge. A job that needs none of this has no table.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from ipaddress import collapse_addresses, ip_address, ip_network
from itertools import pairwise

from ..values import Policy, Rule
from . import nftables
from .firewall import REFUSED_MARK
from .links import Link
from .nftables import FAMILIES, chain

_DHCP = "meta length < 1500 limit rate 10/second"  # limits what passes as DHCP, so it cannot bypass the policy

# The counters' names. "Aside" bytes crossed the link but are not the job's traffic; "over" ones exceeded the quota.
DENIED = "denied"
ASIDE_IN, ASIDE_OUT = "aside_in", "aside_out"
OVER_IN, OVER_OUT = "over_in", "over_out"
ALL_IN, ALL_OUT = "in", "out"  # and for each class, these with _NAME


def is_needed(policy: Policy) -> bool:
    return bool(policy.restrictions or policy.classes or policy.bridge)


def needs_ifb(policy: Policy) -> bool:
    """Return whether sent packets need an IFB device: to be shaped, or for a quota to see their Ethernet header."""
    return bool(policy.bandwidth or policy.quota)


def lacks_header(counter: str, policy: Policy) -> bool:
    """Return whether a counter sees packets without their Ethernet header."""
    return counter in (DENIED, ASIDE_OUT) or (counter.partition("_")[0] == ALL_OUT and not policy.quota)


def apply(link: Link, policy: Policy, used: int) -> None:
    """Create or update the table atomically. Counters and quota carry on, so `used` matters only for a new table."""
    nftables.run(render(link, policy, used))


def delete(name: str) -> None:
    """Delete a job's table, if it exists."""
    nftables.run(nftables.deleted("netdev", name))


def _around(address: str, networks: Iterable[str]) -> list[int]:
    """Return the prefix lengths of those networks that have the address."""
    return [network.prefixlen for network in map(ip_network, networks) if ip_address(address) in network]


def _as_for_node(link: Link, policy: Policy) -> Policy:
    """Return the policy with the job's own address wherever it has the node's, which is what that leads to."""
    for own, node in link.meant_for_node.items():
        covering = [replace(rule, networks=(own,)) for rule in policy.egress if _around(node, rule.networks)]
        lengths = {name: max(found) for name, nets in policy.classes.items() if (found := _around(node, nets))}
        classes = dict(policy.classes)
        if lengths:
            classes[max(lengths, key=lengths.__getitem__)] += (own,)
        rules = (*covering, Rule(True, (own,)), *policy.egress) if policy.egress else ()
        policy = replace(policy, egress=rules, classes=classes)
    return policy


def render(link: Link, policy: Policy, used: int) -> str:
    policy = _as_for_node(link, policy)
    counters = [DENIED, ASIDE_IN, ASIDE_OUT, OVER_IN, OVER_OUT, ALL_IN, ALL_OUT]
    counters += [f"{direction}_{name}" for name in policy.classes for direction in (ALL_IN, ALL_OUT)]
    sent = list(_counting(policy, ALL_OUT, "daddr", OVER_OUT))
    from_job = [*_guards_from_job(link, policy), "jump egress_rules", *([] if policy.quota else sent)]
    if needs_ifb(policy):
        from_job.append(f'fwd to "{link.ifb}"')
    to_job = [*_guards_to_job(link, policy), *_counting(policy, ALL_IN, "saddr", OVER_IN)]
    parts = [
        *(f"counter n_{name} {{ }}" for name in counters),
        *([f"quota allowance {{ over {policy.quota} bytes used {used} bytes }}"] if policy.quota else []),
        chain("refuse", [_count(DENIED), "drop" if link.bridge else f"meta mark set {REFUSED_MARK} accept"]),
        chain("egress_rules", _egress(policy.egress)),
        chain("from_job", from_job, f'ingress device "{link.name}"'),
        chain("to_job", to_job, f'egress device "{link.name}"'),
        *([chain("sent", sent, f'egress device "{link.ifb}"')] if policy.quota else []),
    ]
    return nftables.rewritten("netdev", link.name, parts)


def _count(name: str) -> str:
    return f'counter name "n_{name}"'  # the prefix keeps it from being one of nft's keywords


def _guards_from_job(link: Link, policy: Policy) -> Iterator[str]:
    """Yield the rules that stop a bridged job from sending with another's address or acting as a DHCP server."""
    if not link.bridge:
        return
    drop = f"{_count(ASIDE_OUT)} drop"
    yield f"ether saddr != {link.mac} {drop}"
    yield f"ether type != {{ ip, arp }} {drop}"
    if not policy.pool:
        yield f"udp sport 68 udp dport 67 {_DHCP} {_count(ASIDE_OUT)} accept"
    if not link.address:
        yield drop
        return
    yield f"udp sport 67 udp dport 68 {drop}"
    yield f"arp saddr ether != {link.mac} {drop}"
    yield f"arp saddr ip != {link.address} {drop}"
    yield f"ip saddr != {link.address} {drop}"


def _guards_to_job(link: Link, policy: Policy) -> Iterator[str]:
    """Yield the rules that drop what a bridge floods, so that a job is not charged for its neighbours' broadcasts."""
    if not link.bridge:
        return
    if not policy.pool:  # the client's hardware address is 36 bytes behind the start of the UDP header
        ours = f"@th,288,48 0x{link.mac.replace(':', '')}"
        yield f"udp sport 67 udp dport 68 {ours} {_DHCP} {_count(ASIDE_IN)} accept"
    if not link.address:
        yield "drop"
        return
    yield f"arp daddr ip != {link.address} drop"
    yield f"ether type != arp ether daddr != {link.mac} drop"


def _egress(rules: tuple[Rule, ...]) -> Iterator[str]:
    """Yield the egress rules for nft. They cover what the job initiates; answers on inbound TCP always pass."""
    if not rules:
        return
    yield "meta protocol arp return"
    yield "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } ip6 daddr { fe80::/64, ff02::/16 } return"
    yield "ip6 daddr ff02::16 drop"  # multicast reports are the kernel's doing, not the job's
    yield "tcp flags & (syn | ack) != syn return"
    for rule in rules:
        conditions = [f"meta l4proto {_set(rule.protocols)}"] if rule.protocols else []
        conditions += [f"th dport {_set(f'{low}-{high}' for low, high in _merged(rule.ports))}"] if rule.ports else []
        networks = [ip_network(text) for text in rule.networks]
        for version, family in FAMILIES.items():
            if places := list(collapse_addresses(net for net in networks if net.version == version)):  # type: ignore[type-var]
                verdict = "return" if rule.allow else "goto refuse"
                yield " ".join([f"{family} daddr {_set(map(str, places))}", *conditions, verdict])


def _merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1]:
            low, high = merged[-1][0], max(high, merged.pop()[1])
        merged.append((low, high))
    return merged


def _counting(policy: Policy, direction: str, remote: str, over: str) -> Iterator[str]:
    if policy.quota:
        yield f'quota name "allowance" {_count(over)} drop'
    if policy.classes:
        yield _count(direction)
    for version, family in FAMILIES.items():
        for name, ranges in class_ranges(policy.classes, version).items():
            yield f"{family} {remote} {_set(f'{low}-{high}' for low, high in ranges)} {_count(f'{direction}_{name}')}"


def class_ranges(classes: Mapping[str, Iterable[str]], version: int) -> dict[str, list[tuple[str, str]]]:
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


def _set(elements: Iterable[str]) -> str:
    """Format an nft set, writing a range of one element as that element, which nft requires."""
    ends = (element.partition("-") for element in elements)
    return "{ " + ", ".join(low if low == high else low + dash + high for low, dash, high in ends) + " }"
