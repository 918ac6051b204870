"""Runs `condor_docker_net whois`."""

import argparse
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from .. import paths
from ..accounting import whois
from ..errors import Error
from ..settings import config
from . import dates, table
from .options import complain

_MAX_SHOWN = 50


def run(options: argparse.Namespace) -> int:
    address, port = options.address or (None, None)
    if not address and not options.port:
        options.usage_error("give --port or --address")
    if port and options.port not in (None, port):
        options.usage_error("--port and --address name different ports")
    if os.geteuid() != 0:
        raise Error("only root may ask who made a connection")
    ledger = config.look_up_path("DOCKER_NET_LEDGER", paths.NODE_LEDGER)
    begin, end = options.at.begin - options.slack, options.at.end + options.slack
    answer = whois.ask(ledger, begin, end, address, port or options.port)
    if options.json:
        print(json.dumps(answer.matches, indent=2))
    elif answer.matches:
        print(_connections(answer.matches))
    for gap in answer.gaps:
        since = f"from {dates.shown(gap.since)} " * bool(gap.since)
        complain(options, f"the log is not complete {since}until {dates.shown(gap.until)}: {gap.reason}")
    if not answer.matches:
        complain(options, f"no job's connection matches from {dates.shown(begin)} to {dates.shown(end)}")
        for suspect in answer.suspects:
            job = f"job {suspect.job} of {suspect.job.owner}"
            complain(options, f"{job} ran then in {suspect.mode} mode, whose connections are not logged")
    return int(not answer.matches)


def _connections(matches: list[dict[str, Any]]) -> str:
    def end(address: str | None, port: int | None) -> str:
        host = f"[{address}]" if ":" in (address or "") else address
        return f"{host}:{port}" if address and port else address or "-"

    def row(match: dict[str, Any]) -> Iterable[str]:
        yield f"{match['ClusterId']}.{match['ProcId']}"
        yield from (table.text(match["Owner"]), table.text(match["GlobalJobId"].partition("#")[0]))
        yield from (dates.shown(match["From"]), dates.shown(match["Until"]))
        yield f"{match['Protocol']} {match['Direction']}" if match["Protocol"] else "-"
        yield end(match["NetworkAddress"], match["JobPort"])
        yield end(match["Address"], match["Port"])
        yield end(match["RemoteAddress"], match["RemotePort"])

    # Rank each job's first connection before any job's second, so that every job stays in the shortened list.
    seen: dict[str, Iterator[int]] = defaultdict(itertools.count)
    ranks = [next(seen[match["GlobalJobId"]]) for match in matches]
    shown = sorted(sorted(range(len(matches)), key=ranks.__getitem__)[: max(_MAX_SHOWN, len(seen))])
    heading = ["JOB", "OWNER", "SCHEDD", "FROM", "UNTIL", "KIND", "INSIDE", "SEEN AS", "OTHER END"]
    text = table.aligned([heading, *(list(row(matches[index])) for index in shown)], left=len(heading))
    hidden = len(matches) - len(shown)
    return text + f"\nand {hidden} more connections of these jobs; --json lists all" * bool(hidden)
