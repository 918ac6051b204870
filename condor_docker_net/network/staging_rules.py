"""The node's table for what a scheduler transfers for its jobs, on the node's own network.

Each socket that a job's supervisor or its children open gets the run's mark from an eBPF program. The table moves
that mark to the connection, where `whois` finds it. A run with classes, or one whose URL transfers are policed, also
has chains here, which a map leads to: the node's other traffic meets only two rules, however many jobs there are.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ..values import Policy
from . import filters, matches
from .nftables import chain

TABLE = "condor_docker_net_staging"
_MARK, _MASK = 0x64000000, 0xFF800000  # the other bits hold the supervisor's pid, and whether the socket is a user's
_LEAST_BURST = 144_000
_MAPS = ("sent", "received")
_IN_TABLE = f"inet {TABLE}"


def marks(supervisor: int) -> tuple[int, int]:
    """Return the marks of the supervisor's own sockets, and of those of the programs that it runs as the job's user."""
    return _MARK | supervisor << 1, _MARK | supervisor << 1 | 1


def frame() -> str:
    """Return the commands that make the table, and leave the runs' chains in it as they are."""
    output = [
        f"meta mark & {_MASK} != {_MARK} accept",
        "oif != lo ct mark set meta mark",
        "meta mark vmap @sent",
        "meta mark set 0",
    ]
    # Just after connection tracking, and before any rule of the site's that looks at marks.
    hooks = {"leaving": (output, "output", -199), "arriving": (["iif != lo ct mark vmap @received"], "input", 10)}
    parts = [f"map {name} {{ type mark : verdict; }}" for name in _MAPS]
    empty = [*parts, *(chain(name, (), hook, priority) for name, (_, hook, priority) in hooks.items())]
    filled = [chain(name, *rest) for name, rest in hooks.items()]
    return _block(empty) + "".join(f"flush chain {_IN_TABLE} {name}\n" for name in hooks) + _block(filled)


def _block(parts: Sequence[str]) -> str:
    return "\n".join([f"table {_IN_TABLE} {{", *parts, "}\n"])


def prefix(supervisor: int) -> str:
    return f"s{supervisor}_"


def render(
    supervisor: int, policy: Policy, rates: Mapping[str, float], used: Mapping[str, int]
) -> tuple[str, list[str]]:
    """Return the commands that make a run's rules, and the kind and name of each thing that they make.

    The policy's limits and `rates`, which has Mb/s by class and for all traffic under "", bind only the user's sockets.
    """
    ours, (own, users) = prefix(supervisor), marks(supervisor)
    policy = replace(policy, egress=matches.egress_rules(policy))
    sent = [
        f"jump {ours}egress",
        "oif lo return",
        *_policing(policy, rates, "daddr"),
        *filters.limiting(policy, filters.ALL_OUT, "daddr", f"goto {ours}reset", ours),
    ]
    # Beyond a quota TCP is reset as it answers, since a download that only stalls would take minutes to fail.
    received = [
        *_policing(policy, rates, "saddr"),
        *filters.limiting(policy, filters.ALL_IN, "saddr", "meta l4proto != tcp drop", ours),
    ]
    denying = [f'counter name "n_{ours}{filters.DENIED}"', *matches.noting_denied(ours) * bool(policy.egress)]
    chains = {
        "reset": ["reject with tcp reset", "reject with icmpx admin-prohibited"],
        # TCP repeats the first packet after a second. Until then the starter is there to take our line for the log.
        "refuse": [*denying, "limit rate 1/day burst 1 packets drop", f"goto {ours}reset"],
        "egress": [
            "ip daddr 127.0.0.0/8 return",
            "ip6 daddr ::1 return",
            *matches.verdicts(policy.egress, f"{ours}refuse"),
        ],
        "users_sent": sent,
        "users_received": received,
        "sent": [f"meta mark {users} jump {ours}users_sent", "oif lo return"],
        "received": [f"ct mark {users} jump {ours}users_received"],
    }
    chains["sent"] += filters.classifying(policy, filters.ALL_OUT, "daddr", ours)
    chains["received"] += filters.classifying(policy, filters.ALL_IN, "saddr", ours)
    objects = filters.objects(policy, used, ours)
    parts = [*(f"{name} {text}" for name, text in objects.items())]
    parts += (chain(ours + name, rules) for name, rules in chains.items())
    ways = (
        f"add element {_IN_TABLE} {way} {{ {mark} : jump {ours}{way} }}\n" for way in _MAPS for mark in (own, users)
    )
    return _block(parts) + "".join(ways), [*(f"chain {ours}{name}" for name in reversed(chains)), *objects]


def _policing(policy: Policy, rates: Mapping[str, float], remote: str) -> Iterator[str]:
    """Yield the rules that drop what exceeds a rate. Nothing can be queued here, but TCP slows down all the same."""
    for name, condition in (*matches.of_classes(policy.places, rates, remote), *[("", "")] * ("" in rates)):
        yield f"{condition} limit rate over {int(rates[name] * 125_000)} bytes/second burst {_LEAST_BURST} bytes drop"


def removal(supervisor: int, made: Sequence[str]) -> str:
    """Return the commands that delete what `render` has made."""
    lines = [f"delete element {_IN_TABLE} {way} {{ {mark} }}" for way in _MAPS for mark in marks(supervisor)]
    things = [thing.split() for thing in made]
    lines += (f"flush chain {_IN_TABLE} {name}" for kind, name in things if kind == "chain")
    return "".join(f"{line}\n" for line in (*lines, *(f"delete {kind} {_IN_TABLE} {name}" for kind, name in things)))
