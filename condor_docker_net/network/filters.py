"""Builds a job's own nftables table: egress rules, quotas, traffic classes, the way to its queues, and anti-spoofing.

Its chains hang on the job's interface, so no other job's packets meet them, and they work alike under NAT and
on either kind of bridge. A job that needs none of this has no table.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from ipaddress import ip_address, ip_network

from ..values import Policy, Rule
from . import detour, matches, nftables, shared_queues
from .firewall import REFUSED_MARK
from .links import Link
from .nftables import chain

_DHCP = "meta length < 1500 limit rate 10/second"  # limits what passes as DHCP, so it cannot bypass the policy

_NOT_THE_JOBS = (
    "meta protocol arp return",
    "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } ip6 daddr { fe80::/64, ff02::/16 } return",
    "ip6 daddr ff02::16 drop",  # multicast reports are the kernel's doing
)

# The counters' names. "Aside" bytes crossed the link but are not the job's traffic; "over" ones exceeded the quota.
DENIED = "denied"
ASIDE_IN, ASIDE_OUT = "aside_in", "aside_out"
OVER_IN, OVER_OUT = "over_in", "over_out"
ALL_IN, ALL_OUT = "in", "out"  # and for each class, these with _NAME
SPENT = "spent"  # of a quota
WOULD = "would_"  # begins the names of the things that only watch, for a policy that is not enforced


def is_needed(policy: Policy) -> bool:
    return bool(policy.restrictions or policy.seat or policy.classes or policy.bridge or _watched(policy))


def _watched(policy: Policy) -> Policy | None:
    """Return what to watch of a policy that is not enforced: its egress rules, and the classes of its limits."""
    if not (strict := policy.unenforced) or not strict.restrictions:
        return None
    return Policy(egress=matches.egress_rules(strict), classes=strict.places)


def _filters_received(policy: Policy) -> bool:
    return bool(quotas(policy) or policy.classes or policy.seat or policy.bridge or _watched(policy))


def takes_detour(policy: Policy) -> bool:
    return policy.has_detour and _filters_received(policy)


def _counts_at_ifb(policy: Policy) -> bool:
    """Return whether sent packets are counted at the job's own IFB device, where a quota sees their Ethernet header."""
    return bool(policy.quota or policy.class_quotas) and not policy.seat and not policy.has_detour


def needs_ifb(policy: Policy) -> bool:
    return _sends_through_ifb(policy) or takes_detour(policy)


def _sends_through_ifb(policy: Policy) -> bool:
    """Return whether sent packets need an IFB device of the job's own. They can pass through only one."""
    return _counts_at_ifb(policy) or bool(policy.ceiling and not policy.seat)


def lacks_header(counter: str, policy: Policy) -> bool:
    """Return whether a counter sees packets without their Ethernet header."""
    if policy.has_detour or counter.startswith((WOULD + ALL_OUT, WOULD + DENIED)):
        return True
    return counter in (DENIED, ASIDE_OUT) or (counter.startswith((ALL_OUT, OVER_OUT)) and not _counts_at_ifb(policy))


def apply(link: Link, policy: Policy, used: Mapping[str, int], *, afresh: bool) -> None:
    """Create or update the table atomically. Counters and quotas carry on, so `used` matters only for a new table."""
    nftables.run(nftables.deleted("netdev", link.name) * afresh + render(link, policy, used))
    if takes_detour(policy):
        detour.lay(link, shared_queues.DEVICES[0] if policy.seat else None)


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
        classes, places = dict(policy.classes), dict(policy.places)
        for each in (classes, places):
            if lengths := {name: max(found) for name, nets in each.items() if (found := _around(node, nets))}:
                each[max(lengths, key=lengths.__getitem__)] += (own,)
        rules = (*covering, Rule(True, (own,)), *policy.egress) if policy.egress else ()
        policy = replace(policy, egress=rules, classes=classes, places=places)
    return policy


def render(link: Link, policy: Policy, used: Mapping[str, int]) -> str:
    policy = _as_for_node(link, replace(policy, egress=matches.egress_rules(policy)))
    at_ifb, sent = _counts_at_ifb(policy), (_counting(policy, ALL_OUT, "daddr"))
    from_job = [*_guards_from_job(link, policy), "jump egress_rules", *([] if at_ifb else sent)]
    to_job = [*_guards_to_job(link, policy), *_counting(policy, ALL_IN, "saddr")]
    watching = []
    if watched := _watched(policy):
        watching = _watching(watched := _as_for_node(link, watched))
        from_job += [f"jump {WOULD}egress", _count(WOULD + ALL_OUT), *_by_class(watched, ALL_OUT, "daddr", WOULD)]
        to_job += [_count(WOULD + ALL_IN), *_by_class(watched, ALL_IN, "saddr", WOULD)]
    if policy.seat:
        to_job += _queueing(policy, "saddr")
        from_job += [*_queueing(policy, "daddr"), f'fwd to "{shared_queues.DEVICES[1]}"']
    elif _sends_through_ifb(policy):
        from_job.append(f'fwd to "{link.ifb}"')
    if policy.has_detour:
        received = [chain("to_job", [*to_job, detour.way_back(link)], f'ingress device "{link.ifb}"')]
    else:
        to_job += [f'fwd to "{shared_queues.DEVICES[0]}"'] * bool(policy.seat)
        received = [chain("to_job", to_job, f'egress device "{link.name}"')]
    refusal = "drop" if link.bridge else f"meta mark set {REFUSED_MARK} accept"
    parts = [
        *(f"{name} {text}" for name, text in objects(policy, used).items()),
        chain("refuse", [_count(DENIED), *matches.noting_denied("") * bool(policy.egress), refusal]),
        chain("egress_rules", [*_NOT_THE_JOBS, *matches.verdicts(policy.egress, "refuse")] if policy.egress else ()),
        *watching,
        chain("from_job", from_job, f'ingress device "{link.name}"'),
        *(received if _filters_received(policy) else []),
        *([chain("sent", sent, f'egress device "{link.ifb}"')] if at_ifb else []),
    ]
    return nftables.rewritten("netdev", link.name, parts)


def _watching(watched: Policy) -> list[str]:
    noting = matches.noting_denied(WOULD) if watched.egress else []
    rules = [*_NOT_THE_JOBS, *matches.verdicts(watched.egress, f"{WOULD}refuse")] if watched.egress else []
    return [
        *(f"{name} {text}" for name, text in objects(watched, {}, WOULD).items()),
        chain(f"{WOULD}refuse", [_count(WOULD + DENIED), *noting]),
        chain(f"{WOULD}egress", rules),
    ]


def quotas(policy: Policy) -> dict[str, int]:
    """Return the job's quotas by the suffix of their counters: _NAME for a class, and last nothing for all traffic."""
    return {f"_{name}": size for name, size in policy.class_quotas.items()} | (
        {"": policy.quota} if policy.quota else {}
    )


def objects(policy: Policy, used: Mapping[str, int], prefix: str = "") -> dict[str, str]:
    """Return the declarations of a policy's counters, quotas and sets, by their kind and name."""
    counters = [DENIED, ASIDE_IN, ASIDE_OUT, OVER_IN, OVER_OUT, ALL_IN, ALL_OUT]
    counters += [f"{direction}_{name}" for name in policy.classes for direction in (ALL_IN, ALL_OUT)]
    counters += [kind + suffix for suffix in quotas(policy) for kind in (OVER_IN, OVER_OUT, SPENT)]
    found = {f"counter n_{prefix}{name}": "{ }" for name in counters}
    for suffix, size in quotas(policy).items():
        found[f"quota {prefix}allowance{suffix}"] = f"{{ over {size} bytes used {used.get(suffix, 0)} bytes }}"
    return found | {f"set {name}": text for name, text in matches.denied_sets(prefix).items() if policy.egress}


def limiting(policy: Policy, direction: str, remote: str, verdict: str, prefix: str = "") -> Iterator[str]:
    """Yield the rules of the quotas. `verdict` is for a packet beyond one."""
    for name, condition in matches.of_classes(policy.places, policy.class_quotas, remote):
        beyond = _count(f"{prefix}over_{direction}_{name}")
        yield f'{condition} quota name "{prefix}allowance_{name}" {beyond} {verdict}'
        yield f"{condition} {_count(f'{prefix}{SPENT}_{name}')}"
    if policy.quota:
        yield f'quota name "{prefix}allowance" {_count(f"{prefix}over_{direction}")} {verdict}'
        yield _count(prefix + SPENT)


def classifying(policy: Policy, direction: str, remote: str, prefix: str = "") -> Iterator[str]:
    if policy.classes:
        yield _count(prefix + direction)
    yield from _by_class(policy, direction, remote, prefix)


def _by_class(policy: Policy, direction: str, remote: str, prefix: str) -> Iterator[str]:
    for name, condition in matches.of_classes(policy.classes, policy.classes, remote):
        yield f"{condition} {_count(f'{prefix}{direction}_{name}')}"


def _counting(policy: Policy, direction: str, remote: str) -> list[str]:
    return [*limiting(policy, direction, remote, "drop"), *classifying(policy, direction, remote)]


def _queueing(policy: Policy, remote: str) -> Iterator[str]:
    def into(lane: int) -> str:
        return f"meta priority set {shared_queues.class_id(shared_queues.number(policy.seat, lane))}"

    yield into(0)
    for name, condition in matches.of_classes(policy.places, policy.lanes, remote):
        yield f"{condition} {into(1 + policy.lanes.index(name))}"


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
        passing = detour.way_back(link) if policy.has_detour else "accept"
        ours = f"@th,288,48 0x{link.mac.replace(':', '')}"
        yield f"udp sport 67 udp dport 68 {ours} {_DHCP} {_count(ASIDE_IN)} {passing}"
    if not link.address:
        yield "drop"
        return
    yield f"arp daddr ip != {link.address} drop"
    yield f"ether type != arp ether daddr != {link.mac} drop"
