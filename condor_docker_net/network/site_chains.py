"""Lets jobs' packets through the site's own nftables chains, if those drop all that they do not name.

A packet must pass every table, so an accept in ours cannot override them. As in iptables.py, our rules go behind all
that the site wrote, but before a final drop or reject. Our own table still does the isolating.
"""

import json
from collections.abc import Iterator
from typing import Any

from ..kernel.system import run_program
from . import netlink, nftables
from .links import PREFIX

NFT_MSG_GETCHAIN = 4
NFTA_CHAIN_TABLE, NFTA_CHAIN_NAME, NFTA_CHAIN_HOOK, NFTA_HOOK_HOOKNUM = 1, 3, 4, 1
_FAMILIES = {1: "inet", 2: "ip", 10: "ip6"}
_HOOKS = (1, 2)  # input and forward
_ENDS = {"input": ("iifname",), "forward": ("iifname", "oifname")}
_MARK = "condor_docker_net"  # the comment of our rules, and how the names of our tables begin
_IPTABLES_CHAINS = ("INPUT", "FORWARD")

Thing = dict[str, Any]  # in nft's JSON


def _chains() -> Iterator[tuple[Thing, list[Thing]]]:
    """Yield the site's input and forward chains with their rules. firewalld has our zone instead."""
    for _, body in list(netlink.dump(netlink.NETLINK_NETFILTER, nftables.SUBSYSTEM | NFT_MSG_GETCHAIN, bytes(4))):
        fields = netlink.attributes(body[4:])
        table, name = netlink.text(fields[NFTA_CHAIN_TABLE]), netlink.text(fields[NFTA_CHAIN_NAME])
        hook = int.from_bytes(netlink.nested(body[4:], NFTA_CHAIN_HOOK, NFTA_HOOK_HOOKNUM))
        is_sites = not table.startswith(_MARK) and table != "firewalld" and name not in _IPTABLES_CHAINS
        if is_sites and hook in _HOOKS and body[0] in _FAMILIES:
            listing = run_program("nft", "--json", "list", "chain", _FAMILIES[body[0]], table, name)
            things = json.loads(listing)["nftables"]
            yield next(each["chain"] for each in things if "chain" in each), [e["rule"] for e in things if "rule" in e]


def _place(chain: Thing) -> Thing:
    return {"family": chain["family"], "table": chain["table"], "chain": chain["name"]}


def _ends_all(rule: Thing) -> bool:
    kinds = {kind for statement in rule["expr"] if isinstance(statement, dict) for kind in statement}
    return kinds - {"counter", "log"} in ({"drop"}, {"reject"})


def missing(chain: Thing, rules: list[Thing]) -> list[Thing]:
    """Return the commands that open a chain, or none if it is open. One that names jobs' links is left to the site."""
    end = next((number for number, rule in enumerate(rules) if _ends_all(rule)), len(rules))
    if (end == len(rules) and chain.get("policy") != "drop") or f'"{PREFIX}*"' in json.dumps(rules[:end]):
        return []
    verb, where = ("insert", {"handle": rules[end]["handle"]}) if rules[end:] else ("add", {})
    matches = ({"op": "==", "left": {"meta": {"key": key}}, "right": f"{PREFIX}*"} for key in _ENDS[chain["hook"]])
    new = ({"expr": [{"match": match}, {"accept": None}], "comment": _MARK} for match in matches)
    return [{verb: {"rule": _place(chain) | where | rule}} for rule in new]


def closed() -> list[str]:
    """Return the names of the chains that would drop jobs' packets."""
    return [f"{chain['table']} {chain['name']}" for chain, rules in _chains() if missing(chain, rules)]


def ensure() -> None:
    for chain, rules in _chains():
        _run(missing(chain, rules))


def remove() -> None:
    for chain, rules in _chains():
        ours = (rule for rule in rules if rule.get("comment") == _MARK)
        _run([{"delete": {"rule": _place(chain) | {"handle": rule["handle"]}}} for rule in ours])


def _run(commands: list[Thing]) -> None:
    if commands:
        run_program("nft", "--json", "-f", "-", stdin=json.dumps({"nftables": commands}))
