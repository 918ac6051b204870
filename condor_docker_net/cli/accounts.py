"""Declares the options of top, whois, export and ingest. What a verb needs is imported only to run it."""

import argparse
import importlib
import json
from pathlib import Path

from . import dates
from .options import (
    AddVerb,
    add_period,
    address_option,
    class_option,
    complain,
    names_option,
    past_time_option,
    place_option,
    port_option,
    positive,
    time_option,
)

TOP_ORDERS = ("rate", "in", "out", "total", "disk", "memory")
TOP_KEYS = {"owner": "Owner", "group": "AcctGroup", "host": "Machine"}


def add_verbs(verb: AddVerb) -> None:
    top = verb("top", _run, "show running jobs by their network rate, live")
    top.add_argument("--pool", nargs="?", const="", metavar="COLLECTOR", help="the whole pool's jobs")
    keys = names_option(*TOP_KEYS)
    top.add_argument("--by", type=keys, action="extend", metavar="owner|group|host", help="show sums instead of jobs")
    top.add_argument("--class", type=class_option, dest="only", metavar="NAME", help="only this traffic class")
    top.add_argument("--nodes", action="store_true", help="with --pool and --json, also each node's row")
    top.add_argument("--sort", type=str.lower, choices=TOP_ORDERS, default=TOP_ORDERS[0], help="default: rate")
    top.add_argument("-d", "--interval", type=positive, metavar="SECONDS", help="default: 2, and 10 with --pool")
    top.add_argument("--once", action="store_true", help="print one table, as when the output is no terminal")

    whois = verb("whois", _run, "name the job and owner behind a connection, also long after it closed")
    whois.add_argument("--pool", nargs="?", const="", metavar="COLLECTOR", help="ask all nodes, as their administrator")
    whois.add_argument("--at", type=past_time_option, metavar="TIME", help=f"like {dates.EXAMPLES}; or 01:00-02:00")
    whois.add_argument("-b", "--begin", type=time_option, metavar="TIME", help="instead of --at: from TIME on")
    whois.add_argument("-e", "--end", type=time_option, metavar="TIME", help="up to TIME (default: now)")
    whois.add_argument(
        "--to", type=place_option, metavar="PLACE[:PORT]", help="the other end: an address, network, host or class"
    )
    whois.add_argument("--summary", action="store_true", help="a row for each job, with its connections and bytes")
    whois.add_argument("--port", type=port_option, metavar="P", help="this node's port, as the other end saw it")
    whois.add_argument(
        "--address",
        type=address_option,
        metavar="A",
        help="the other end's, the job's or this node's; also as ADDRESS:PORT",
    )
    whois.add_argument(
        "--slack", type=positive, default=2, metavar="SECONDS", help="how far TIME may be off (default: %(default)s)"
    )

    export = verb(
        "export", _run, "write a ledger's new records to the shared folder, or its runs for Grid Engine's qacct"
    )
    export.add_argument(
        "target",
        nargs="?",
        type=Path,
        metavar="TARGET",
        help="the shared folder (default: DOCKER_NET_EXPORT_DIR); for other formats a file (default: standard output)",
    )
    export.add_argument(
        "--format",
        type=str.lower,
        choices=("native", "gridengine", "adstash"),
        default="native",
        help="adstash: not runs, but our attributes' types for condor_adstash",
    )
    export.add_argument("-f", "--file", type=Path, metavar="LEDGER", help="export this instead of the host's own")
    add_period(export)

    ingest = verb("ingest", _ingest, "bring the access point's ledger up to date; condor_master does this for you")
    either = ingest.add_mutually_exclusive_group()
    either.add_argument("--follow", action="store_true", help="keep at it until stopped")
    either.add_argument(
        "files", nargs="*", type=Path, default=[], metavar="FILE", help="take earlier runs from this epoch history"
    )

    for reporter in (top, whois, export, ingest):
        reporter.add_argument("--json", action="store_true", help="print JSON")


def _run(options: argparse.Namespace) -> int:
    status: int = importlib.import_module(f"{__package__}.{options.verb}").run(options)
    return status


def _ingest(options: argparse.Namespace) -> int:
    from ..access_point import service
    from ..settings import config

    if options.follow:
        from ..install import accounts

        accounts.finish_installation()
        service.follow()
    plan = service.plan(config.load_htcondors())
    records, aside = 0, []
    for outcome in service.backfill(plan, options.files) if options.files else service.once(plan):
        records += outcome.records
        aside += outcome.set_aside
        complain(options, *outcome.set_aside)
    print(json.dumps({"records": records, "set_aside": aside}) if options.json else f"took in {records} new records")
    return int(bool(aside and options.files))
