"""Asks all nodes' connection logs, through condor_fetchlog. A startd grants that only to its administrators."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from ...accounting import connections, log_copy
from ...accounting.connections import Gap, Question
from ...accounting.targets import Place
from ...accounting.whois import Match
from ...errors import Error
from ...kernel.system import run_for_bytes
from . import collector, pool_ads

SUBSYSTEM = "DOCKERNETWHOIS"  # condor_fetchlog fetches the file in the knob of this name and _LOG
_AT_ONCE = 16
_TIMEOUT_SECONDS = 30
_STALE_SECONDS = 180


@dataclass
class NodeAnswer:
    matches: list[Match] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    failure: str | None = None


def ask(pool: str, question: Question, place: Place | None) -> dict[str, NodeAnswer]:
    """Return the answer of each node that has the plugin, by its name."""
    ours = f"{collector.ONE_SLOT} && isBoolean(DockerNetHealthy)"
    slots = {ad["Machine"]: ad["Name"] for ad in collector.query(collector.MACHINE, ours, ["Machine", "Name"], pool)}
    known = (ad["Name"] for ad in collector.query(pool_ads.NODE, pool_ads.KNOWN, ["Name"], pool))
    gone = {machine: NodeAnswer(failure="its startd is not in the collector") for machine in known}
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        answers = threads.map(functools.partial(_ask_node, pool, question, place), slots.values())
        return gone | dict(zip(slots, answers, strict=True))


def _ask_node(pool: str, question: Question, place: Place | None, slot: str) -> NodeAnswer:
    def fetch(suffix: str) -> bytes:
        where = [*["-pool", pool] * bool(pool), "-startd", slot]
        return run_for_bytes("condor_fetchlog", *where, SUBSYSTEM + suffix, timeout=_TIMEOUT_SECONDS)

    answer = NodeAnswer()
    try:
        index = log_copy.read_index(fetch(""))
        question = replace(question, to=place.target(index.classes) if place else None)
        stale = Gap(index.written, int(time.time()), "the node's daemon has not written it since")
        answer.gaps = connections.within(index.gaps + [stale] * (stale.until - stale.since > _STALE_SECONDS), question)
        for number in index.covering(question):
            found = log_copy.matches(fetch(f".{number}"), question)
            answer.matches += (one for one in found if collector.host_of(one["Slot"]) == collector.host_of(slot))
    except Error as error:
        answer.failure = str(error)
    except ValueError as error:
        answer.failure = f"its log cannot be read: {error}"
    return answer
