"""Runs `condor_docker_net whois`."""

import argparse
import itertools
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from .. import paths
from ..accounting import whois
from ..accounting.connections import Gap, Question
from ..accounting.targets import Place
from ..accounting.whois import Match
from ..errors import Error
from ..schedulers.htcondor import pool_whois
from ..settings import config, knobs
from . import dates, table
from .options import complain, period

_MAX_SHOWN = 50
_JOB = ("JOB", "OWNER", "SCHEDD", "FROM", "UNTIL")
_UNLOGGED = "whose connections are not logged"

# The matches; the gaps, each with the name of its log; and what to add if nothing matches.
Findings = tuple[list[Match], list[tuple[str, Gap]], list[str]]


def run(options: argparse.Namespace) -> int:
    question, place = _question(options), options.to and Place(*options.to)
    matches, gaps, hints = (_ask_node if options.pool is None else _ask_pool)(options, question, place)
    if place and not place.was_found:
        raise Error(f"{place.name!r} is no address, network or traffic class, and no host of that name is known")
    if question.begin > time.time():  # a connection that is open now has no end, and so would match
        matches, hints = [], ["that time has not come yet"]
    matches.sort(key=lambda match: match["From"])
    rows = whois.summary(matches) if options.summary else matches
    if options.json:
        print(json.dumps(rows, indent=2))
    elif rows:
        print(_summary(rows) if options.summary else _connections(rows))
    for log, gap in gaps:
        since = f"from {dates.shown(gap.since)} " * bool(gap.since)
        complain(options, f"{log} is not complete {since}until {dates.shown(gap.until)}: {gap.reason}")
    if not matches:
        span = f"from {dates.shown(question.begin)} to {dates.shown(question.end)}"
        complain(options, f"no job's connection matches {span}", *hints)
    return int(not matches)


def _question(options: argparse.Namespace) -> Question:
    address, port = options.address or (None, None)
    if not (address or options.port or options.to or options.summary):
        options.usage_error("give --port, --address, --to or --summary")
    if port and options.port not in (None, port):
        options.usage_error("--port and --address name different ports")
    if bool(options.at) == bool(options.begin or options.end):
        options.usage_error("give either --at, or -b and -e")
    options.days = None
    begin, end = (options.at.begin, options.at.end) if options.at else period(options)
    span = max((begin or 0) - options.slack, 0), (end or time.time()) + options.slack
    return Question(*span, address and address.packed, port or options.port)


def _ask_node(options: argparse.Namespace, question: Question, place: Place | None) -> Findings:
    if os.geteuid() != 0:
        raise Error("only root may ask who made a connection")
    classes = knobs.read(config.load().site)[0].class_networks if place and config.exists() else {}
    ledger = config.look_up_path("DOCKER_NET_LEDGER", paths.NODE_LEDGER)
    answer = whois.ask(ledger, replace(question, to=place.target(classes) if place else None))
    jobs = (f"job {run.job} of {run.job.owner} ran then in {run.mode} mode" for run in answer.suspects)
    return answer.matches, [("the log", gap) for gap in answer.gaps], [f"{job}, {_UNLOGGED}" for job in jobs]


def _ask_pool(options: argparse.Namespace, question: Question, place: Place | None) -> Findings:
    answers = pool_whois.ask(options.pool, question, place)
    failures = [f"{machine} did not answer: {answer.failure}" for machine, answer in answers.items() if answer.failure]
    if len(failures) == len(answers):
        raise Error(
            f"{failures[0] if failures else 'the collector knows no node with the plugin'}\n"
            "no node answered; only HTCondor's administrators (ALLOW_ADMINISTRATOR on the nodes) may ask the pool, "
            "and the nodes need this release"
        )
    complain(options, *failures)
    gaps = [(f"the log of {machine}", gap) for machine, answer in answers.items() for gap in answer.gaps]
    hint = f"jobs may have run then in host or bridge mode, {_UNLOGGED}; whois on a node names them"
    return [match for answer in answers.values() for match in answer.matches], gaps, [hint]


def _job(match: Match) -> list[str]:
    names = f"{match['ClusterId']}.{match['ProcId']}", match["Owner"], match["GlobalJobId"].partition("#")[0]
    return [*map(table.text, names), dates.shown(match["From"]), dates.shown(match["Until"])]


def _summary(rows: list[Match]) -> str:
    lines = [[*_JOB, "HOST", "CONNECTIONS", "IN", "OUT"]]
    for row in rows:
        figures = str(row["Connections"]), table.size(row["BytesIn"]), table.size(row["BytesOut"])
        lines.append([*_job(row), table.text(row["Slot"].rpartition("@")[2]), *figures])
    return table.aligned(lines, left=len(_JOB) + 1)


def _connections(matches: list[Match]) -> str:
    def end(address: str | None, port: int | None) -> str:
        host = f"[{address}]" if ":" in (address or "") else address
        return f"{host}:{port}" if address and port else address or "-"

    def row(match: Match) -> Iterable[str]:
        yield from _job(match)
        yield f"{match['Protocol']} {match['Direction']}" if match["Protocol"] else "-"
        yield end(match["NetworkAddress"], match["JobPort"])
        yield end(match["Address"], match["Port"])
        yield end(match["RemoteAddress"], match["RemotePort"])

    # Rank each job's first connection before any job's second, so that every job stays in the shortened list.
    seen: dict[str, Iterator[int]] = defaultdict(itertools.count)
    ranks = [next(seen[match["GlobalJobId"]]) for match in matches]
    shown = sorted(sorted(range(len(matches)), key=ranks.__getitem__)[: max(_MAX_SHOWN, len(seen))])
    heading = [*_JOB, "KIND", "INSIDE", "SEEN AS", "OTHER END"]
    text = table.aligned([heading, *(list(row(matches[index])) for index in shown)], left=len(heading))
    hidden = len(matches) - len(shown)
    return text + f"\nand {hidden} more connections of these jobs; --json lists all" * bool(hidden)
