"""`doctor --pool`: finds, in the collector's ads, the nodes that are unhealthy, silent, or unlike the others."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from ..schedulers.htcondor import collector, pool_ads, pool_view
from ..schedulers.htcondor.collector import Ad
from .doctor import OK, PROBLEM, WARNING, Finding

_SLOT_NAMES = ("Machine", "DaemonStartTime", "LastHeardFrom", "DockerNetVersion", "DockerNetEnabled")
_HEALTH = ("DockerNetHealthy", "DockerNetProblems", "DockerNetGate")
_SETTLING_SECONDS = 60  # for a node that has just started to send its first ads
_MAX_TEXT = 300

T = TypeVar("T")


def examine(pool: str) -> list[Finding]:
    slots = collector.query(collector.MACHINE, collector.ONE_SLOT, (*_SLOT_NAMES, *_HEALTH), pool)
    names = ("Name", "LastHeardFrom", "Period", "DockerNetVersion", pool_ads.POLICY)
    return compare(slots, collector.query(pool_ads.NODE, pool_ads.KNOWN, names, pool), time.time())


def compare(slots: Iterable[Ad], own_ads: Iterable[Ad], now: float) -> list[Finding]:
    """Return the findings from the startds' ads and the daemons' own, sorted by node."""
    startds = {str(ad.get("Machine")).lower(): ad for ad in slots}
    daemons = {str(ad["Name"]).lower(): ad for ad in own_ads}
    nodes = startds.keys() | daemons.keys()
    versions = {name: daemons.get(name, startds.get(name, {})).get("DockerNetVersion") for name in nodes}
    policies = {name: pool_ads.policy(ad) for name, ad in daemons.items() if pool_ads.POLICY in ad}
    found = [(name, *each) for name in nodes for each in _faults(startds.get(name), daemons.get(name), now)]
    usual, odd = _odd_ones({name: str(version) for name, version in versions.items() if version})
    found += ((name, "version", WARNING, f"it runs {versions[name]}, and most nodes {usual}") for name in odd)
    found += ((name, "policy", WARNING, text) for name, text in _other_policies(policies))
    well = len(nodes - {name for name, *_ in found})
    summary = Finding("pool", OK if nodes else WARNING, f"{well} of {len(nodes)} nodes are healthy and like the others")
    shown = (
        Finding(check, level, ascii(f"{name}: {text}"[:_MAX_TEXT])[1:-1]) for name, check, level, text in sorted(found)
    )
    return [*shown, summary]


def _faults(startd: Ad | None, daemon: Ad | None, now: float) -> Iterator[tuple[str, str, str]]:
    if daemon and pool_view.is_silent(daemon, now):
        yield "silent", PROBLEM, f"its daemon was last heard {pool_view.age(daemon, now):.0f} s ago"
    if not startd:
        yield "silent", PROBLEM, "the collector has no ad of its startd"
    elif startd.get("DockerNetEnabled") is False:
        yield "off", WARNING, "DOCKER_NET_ENABLE is false"
    elif startd.get("DockerNetHealthy") is False:
        yield "unhealthy", PROBLEM, str(startd.get("DockerNetProblems"))
    elif not daemon and "DockerNetHealthy" not in startd and "DockerNetGate" not in startd:
        yield "off", WARNING, "it runs jobs without the plugin"
    elif startd.get("LastHeardFrom", 0) - startd.get("DaemonStartTime", 0) > _SETTLING_SECONDS:
        if "DockerNetHealthy" not in startd:
            yield "unhealthy", PROBLEM, "its startd has no word from our cron job, and so takes no jobs"
        elif not daemon:
            yield "silent", PROBLEM, "the collector has no ad of its daemon"


def _odd_ones(values: Mapping[str, T]) -> tuple[T | None, list[str]]:
    """Return the most common value, of equals the first node's, and the nodes that have another."""
    usual = next((value for value, _ in Counter(values[name] for name in sorted(values)).most_common(1)), None)
    return usual, [name for name, value in values.items() if value != usual]


def _other_policies(policies: Mapping[str, Mapping[str, str]]) -> Iterator[tuple[str, str]]:
    differing: dict[str, list[str]] = {}
    for knob in sorted({knob for policy in policies.values() for knob in policy}):
        for name in _odd_ones({name: policy.get(knob) for name, policy in policies.items()})[1]:
            differing.setdefault(name, []).append(knob)
    return ((name, f"it differs from most nodes in {', '.join(found)}") for name, found in differing.items())
