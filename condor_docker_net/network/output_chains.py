"""Reads the site's output chains from iptables and nftables, as they apply to a packet that opens a connection."""

import contextlib
import json
import re
import shlex
import shutil
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network, summarize_address_range
from typing import Any

from ..errors import Error
from ..kernel.system import PATH, run_program
from . import staging_rules
from .links import PREFIX

Network = IPv4Network | IPv6Network
ALLOW, DENY, RETURN, JUMP, GOTO = "allow", "deny", "return", "jump", "goto"
EVERYWHERE = {4: ip_network("0.0.0.0/0"), 6: ip_network("::/0")}
ALL_PORTS = ((1, 65535),)
TCP_AND_UDP = frozenset({"tcp", "udp"})

_MAX_SET = 200
# Loopback, and the IPv6 forms of IPv4 addresses that stock firewalld rejects, following RFC 3964.
_6TO4 = (":/24", "a00::/24", "7f00::/24", "a9fe::/32", "ac10::/28", "c0a8::/32", "e000::/19")
_IGNORED = tuple(map(ip_network, ("127.0.0.0/8", "::/96", "::ffff:0:0/96", *(f"2002:{rest}" for rest in _6TO4))))
_TARGETS = {"ACCEPT": ALLOW, "DROP": DENY, "REJECT": DENY, "RETURN": RETURN}
_PASSING = re.compile(r"(NF|U)?LOG|(CONN)?(SEC)?MARK|AUDIT|TRACE|CT|NOTRACK|SET|TCPMSS|DSCP|TOS|CLASSIFY|TTL|HL")
_PLAIN_MODULES = ("tcp", "udp", "multiport", "iprange", "conntrack", "state", "comment", "addrtype")
_VERDICTS = {"accept": ALLOW, "drop": DENY, "reject": DENY, "return": RETURN, "jump": JUMP, "goto": GOTO}
_PASSING_STATEMENTS = ("counter", "log", "mangle", "notrack", "continue")
_DIVERTING_STATEMENTS = ("queue", "dnat", "redirect", "vmap")
# What a condition is about, by iptables' option or nft's expression.
_SUBJECTS = {
    **dict.fromkeys(("-d", "--dst-range", "ip daddr", "ip6 daddr"), "address"),
    **dict.fromkeys(("-p", "meta l4proto", "ip protocol", "ip6 nexthdr"), "protocol"),
    **dict.fromkeys(("--dport", "--dports", "tcp dport", "udp dport", "th dport"), "port"),
    **dict.fromkeys(("-o", "meta oif", "meta oifname"), "interface"),
    **dict.fromkeys(("--ctstate", "--state", "ct state", "ct status"), "state"),
    **dict.fromkeys(("--dst-type", "fib daddr type"), "route"),
    "meta nfproto": "family",
}


@dataclass(frozen=True)
class Match:
    """A set of packets. No `protocols` means all, and `unknown` has the conditions that egress rules cannot express."""

    networks: tuple[Network, ...] = tuple(EVERYWHERE.values())
    protocols: frozenset[str] = frozenset()
    ports: tuple[tuple[int, int], ...] = ALL_PORTS
    unknown: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.networks and self.ports)

    def __and__(self, other: "Match") -> "Match":
        protocols = self.protocols & other.protocols
        if self.protocols and other.protocols and not protocols:
            return NOTHING
        pairs = ((a, b) for a in self.networks for b in other.networks)
        networks = (a if _within(a, b) else b for a, b in pairs if _within(a, b) or _within(b, a))
        ports = ((max(a, c), min(b, d)) for a, b in self.ports for c, d in other.ports if max(a, c) <= min(b, d))
        protocols = protocols or self.protocols | other.protocols
        return Match(tuple(dict.fromkeys(networks)), protocols, tuple(ports), self.unknown | other.unknown)

    def covers(self, other: "Match") -> bool:
        """Return whether all of the other's packets are certain to match."""
        return (
            self.unknown <= other.unknown
            and (not self.protocols or frozenset() < other.protocols <= self.protocols)
            and all(any(a <= low and high <= b for a, b in self.ports) for low, high in other.ports)
            and all(any(_within(inner, outer) for outer in self.networks) for inner in other.networks)
        )


ANYTHING, NOTHING = Match(), Match(networks=())


@dataclass(frozen=True)
class SiteRule:
    name: str  # where it is, and its text
    match: Match
    action: str
    target: str = ""  # of a jump or goto


@dataclass(frozen=True)
class BaseChain:
    """A chain on the output hook. A packet must pass all of them."""

    name: str
    table: Mapping[str, list[SiteRule]]  # all of its table's chains
    scope: Match  # its table's address families
    policy: SiteRule


def read() -> tuple[list[BaseChain], list[str]]:
    """Return the node's output chains, and the complaints of the programs that failed. Needs root."""
    chains: list[BaseChain] = []
    complaints = []
    seen: set[tuple[str, str]] = set()

    def output(*argv: str) -> str:
        try:
            return run_program(*argv) if shutil.which(argv[0], path=PATH) else ""
        except Error as error:
            if not argv[0].endswith("-nft-save"):  # nft shows the tables that iptables cannot
                complaints.append(str(error))
            return ""

    for program, family, version in (("iptables", "ip", 4), ("ip6tables", "ip6", 6)):
        # Unlike `iptables -S`, these create no table.
        saved = output(f"{program}-nft-save")
        chains += from_iptables(saved, program, version)
        chains += from_iptables(output(f"{program}-legacy-save"), f"{program}-legacy", version)
        seen |= {(family, table) for table in re.findall(r"^\*(\S+)", saved, re.M)}
    if ruleset := output("nft", "--json", "--terse", "list", "ruleset"):
        try:
            chains += from_nft(ruleset, output("nft", "--handle", "--stateless", "--terse", "list", "ruleset"), seen)
        except (ValueError, LookupError, TypeError, AttributeError) as error:  # its forms vary with nft's version
            complaints.append(f"nft's JSON is not as expected: {error!r}")
    return chains, complaints


def from_iptables(saved: str, program: str, version: int) -> Iterator[BaseChain]:
    """Yield the OUTPUT chains in what `iptables-save` printed."""
    for table, body in re.findall(r"^\*(\S+)\n(.*?)^COMMIT$", saved, re.M | re.S):
        command = program if table == "filter" else f"{program} -t {table}"
        policies = dict(re.findall(r"^:(\S+) (\S+)", body, re.M))
        chains: dict[str, list[SiteRule]] = {chain: [] for chain in policies}
        # Only a quoted text, such as a comment, can span lines.
        for line, chain, rest in re.findall(r'^(-A (\S+)((?:"(?:\\.|[^"\\])*"|[^"\n])*))', body, re.M):
            chains[chain] += _iptables_rule(f"{command} {line}", shlex.split(rest), policies)
        if policy := policies.get("OUTPUT"):
            last = SiteRule(f"{command} -P OUTPUT {policy}", ANYTHING, _TARGETS.get(policy, ALLOW))
            yield BaseChain("OUTPUT", chains, Match((EVERYWHERE[version],)), last)


def _iptables_rule(name: str, words: list[str], chains: Mapping[str, str]) -> Iterator[SiteRule]:
    """Yield the rule, unless it decides nothing for a job's packets."""
    conditions, action, target, is_negated = [], "", "", False
    rest = iter(words)
    for word in rest:
        if word in ("-j", "-g"):
            target = next(rest, "")
            action = (JUMP if word == "-j" else GOTO) if target in chains else _TARGETS.get(target, "")
            break
        if word in (*_SUBJECTS, "--comment", "--rt-type", "-m"):
            conditions.append((word, next(rest, ""), is_negated))
        elif word != "!":
            conditions.append((word, "", is_negated))
        is_negated = word == "!"
    if not target or (not action and _PASSING.fullmatch(target)):
        return
    match = ANYTHING if action else _unknown(name)  # another target may divert the packet, or drop it
    for option, value, is_negated in conditions:
        if (option, value, is_negated) == ("--rt-type", "0", False):
            return  # stock ufw drops this obsolete routing header
        if option != "--comment" and not (option == "-m" and value in _PLAIN_MODULES):
            values = (value.replace(":", "-") if _SUBJECTS.get(option) == "port" else value).split(",")
            match &= _condition(name, _SUBJECTS.get(option, ""), values, is_negated, action)
    if match:
        yield SiteRule(name, match, action or DENY, target)


def from_nft(ruleset: str, listing: str, seen: Container[tuple[str, str]] = ()) -> Iterator[BaseChain]:
    """Yield the output chains in nft's JSON, but not iptables' in the tables `seen`. `listing` has the rules' texts."""
    entries = json.loads(ruleset)["nftables"]
    texts = {
        (family, table, int(handle)): text
        for family, table, body in re.findall(r"^table (\S+) (\S+) \{(.*?)^\}", listing, re.M | re.S)
        for text, handle in re.findall(r"^\t\t(.*) # handle (\d+)$", body, re.M)
    }

    def objects(kind: str) -> list[Any]:
        return [entry[kind] for entry in entries if kind in entry]

    tables: dict[tuple[str, str], dict[str, list[SiteRule]]] = {}
    for rule in objects("rule"):
        family, table, chain, handle = (rule[key] for key in ("family", "table", "chain", "handle"))
        name = f"nft {family} {table} {chain}: {texts.get((family, table, handle), f'handle {handle}')}"
        tables.setdefault((family, table), {}).setdefault(chain, []).extend(_nft_rules(name, rule["expr"]))
    dormant = {(each["family"], each["name"]) for each in objects("table") if "dormant" in each.get("flags", ())}
    for each in objects("chain"):
        place = each["family"], each["table"]
        is_skipped = place in dormant or (place in seen and each["name"] == "OUTPUT") or place[1] == staging_rules.TABLE
        if each.get("hook") == "output" and each["family"] in ("ip", "ip6", "inet") and not is_skipped:
            policy = each.get("policy", "accept")
            last = SiteRule(f"nft {' '.join(place)} {each['name']}: policy {policy}", ANYTHING, _VERDICTS[policy])
            yield BaseChain(each["name"], tables.get(place, {}), _implied(each["family"]), last)


def _nft_rules(name: str, statements: list[Any]) -> Iterator[SiteRule]:
    """Yield the rule, unless it decides nothing for a job's packets. A verdict map gives one for each element."""
    for number, statement in enumerate(statements):
        kind, body = _only(statement)
        if kind == "vmap" and isinstance(body["data"], dict):
            for key, verdict in body["data"]["set"]:
                test = {"match": {"op": "==", "left": body["key"], "right": key}}
                yield from _nft_rules(name, [*statements[:number], test, verdict])
            return
        is_target = kind == "xt" and (body or {}).get("type") == "target"
        if kind in (*_VERDICTS, *_DIVERTING_STATEMENTS) or (is_target and not _PASSING.fullmatch(body["name"])):
            break
    else:
        return
    action = _VERDICTS.get(kind, DENY)
    match = ANYTHING if kind in _VERDICTS else _unknown(name)
    if kind == "reject":  # nft leaves out a condition on the family that the kind of answer implies
        match &= _implied({"icmp": "ip", "icmpv6": "ip6"}.get((body or {}).get("type", ""), ""))
    for kind, test in map(_only, statements[:number]):
        if kind not in _PASSING_STATEMENTS:
            match &= _nft_match(name, test, action) if kind == "match" else _unknown(name)
    if match:
        yield SiteRule(name, match, action, body["target"] if action in (JUMP, GOTO) else "")


def _nft_match(name: str, test: Any, action: str) -> Match:
    kind, left = _only(test["left"])
    words = []
    if kind == "payload":
        words = [left.get("protocol", ""), left.get("field", "")]
    elif kind in ("meta", "ct"):
        words = [kind, left["key"]]
    elif kind == "fib":
        words = [kind, *([flags] if isinstance(flags := left.get("flags", []), str) else flags), left["result"]]
    subject = _SUBJECTS.get(" ".join(words), "") if test["op"] in ("==", "!=", "in") else ""
    found = _condition(name, subject, _nft_values(test["right"]), test["op"] == "!=", action)
    return found & _implied(words[0] if kind == "payload" else "")


def _nft_values(right: Any) -> list[str]:
    """Return the values on the right of a match as text, a range as `LOW-HIGH`."""
    match right:
        case {"set": list(values)} | list(values):
            return [text for value in values for text in _nft_values(value)]
        case {"prefix": {"addr": address, "len": length}}:
            return [f"{address}/{length}"]
        case {"range": [low, high]}:
            return [f"{low}-{high}"]
    return [str(right)]


def _only(item: Any) -> tuple[str, Any]:
    """Return the key and value of one of nft's objects, which have one each."""
    return next(iter(item.items())) if isinstance(item, dict) else ("", item)


def _implied(header: str) -> Match:
    """Return the packets that have this header, as nft names it."""
    if version := {"ip": 4, "ipv4": 4, "ip6": 6, "ipv6": 6}.get(header):
        return Match((EVERYWHERE[version],))
    return Match(protocols=frozenset({header})) if header in (*TCP_AND_UDP, "icmp", "icmpv6") else ANYTHING


def _condition(name: str, subject: str, values: list[str], is_negated: bool, action: str) -> Match:
    """Return those of a job's first packets that meet one condition of the rule `name`."""
    words = {value.lower() for value in values}
    if len(values) > _MAX_SET or any(value.startswith("@") for value in values):  # a named set can change
        return _unknown(name)
    if subject == "interface" and all(value == "lo" or value.startswith(PREFIX) for value in values):
        return ANYTHING if is_negated else NOTHING
    if subject == "interface":  # rules with the same condition match the same packets, unlike with a rate limit
        return _unknown(f"interface {is_negated} {values}")
    if subject == "route" and words == {"local"}:  # which is over loopback
        return ANYTHING if is_negated else NOTHING
    if subject == "state" and words <= {"new", "established", "related", "invalid", "untracked", "dnat"}:
        if ("new" in words) != is_negated:
            return ANYTHING
        is_harmless = action in (ALLOW, RETURN) or (words == {"invalid"} and not is_negated)
        return NOTHING if is_harmless else _unknown(name)
    if is_negated:
        return _unknown(name)
    if subject == "family" and words in ({"ipv4"}, {"ipv6"}):
        return _implied(words.pop())
    if subject == "protocol":
        protocols = frozenset({"6": "tcp", "17": "udp", "ipv6-icmp": "icmpv6"}.get(word, word) for word in words)
        return Match(protocols=protocols) & (ANYTHING if protocols <= TCP_AND_UDP else _unknown(name))
    with contextlib.suppress(ValueError):
        if subject == "port":
            ranges = ((int(value.partition("-")[0]), int(value.rpartition("-")[2])) for value in values)
            return Match(ports=tuple(ranges)) & ANYTHING
        if subject == "address":
            networks = (network for value in values for network in _networks(value))
            return Match(tuple(each for each in networks if not any(_within(each, other) for other in _IGNORED)))
    return _unknown(name)


def _networks(text: str) -> Iterable[Network]:
    if "-" in text:
        return summarize_address_range(*map(ip_address, text.split("-")))
    address, _, length = text.partition("/")
    return [ip_network(f"{address}/{int(length)}" if length else address, strict=False)]  # int refuses odd masks


def _unknown(condition: str) -> Match:
    return Match(unknown=frozenset({condition}))


def _within(inner: Network, outer: Network) -> bool:
    return outer.prefixlen <= inner.prefixlen and inner.network_address in outer
