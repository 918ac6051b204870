"""The options of accounting's verbs. Each verb has a module of its name, which is imported only to run it."""

import argparse
import importlib
from collections.abc import Callable
from pathlib import Path

from . import dates
from .options import add_period, address_option, port_option, positive, time_option

TOP_ORDERS = ("rate", "in", "out", "total", "disk", "memory")
_SLACK_SECONDS = 2


def add_verbs(verb: Callable[[str, str], argparse.ArgumentParser]) -> None:
    top = verb("top", "show running jobs by their network rate, live")
    top.add_argument(
        "--pool", nargs="?", const="", metavar="COLLECTOR", help="the whole pool's jobs, from the slot ads"
    )
    top.add_argument("--sort", type=str.lower, choices=TOP_ORDERS, default=TOP_ORDERS[0], help="default: rate")
    top.add_argument("-d", "--interval", type=positive, metavar="SECONDS", help="default: 2, and 10 with --pool")
    top.add_argument("--once", action="store_true", help="print one table, as when the output is no terminal")

    whois = verb("whois", "name the job and owner behind a connection of this node, also long after it closed")
    whois.add_argument("--at", type=time_option, required=True, metavar="TIME", help=f"like {dates.EXAMPLES}")
    whois.add_argument("--port", type=port_option, metavar="P", help="this node's port, as the other end saw it")
    whois.add_argument(
        "--address",
        type=address_option,
        metavar="A",
        help="the other end's, the job's or this node's; also as ADDRESS:PORT",
    )
    whois.add_argument(
        "--slack",
        type=positive,
        default=_SLACK_SECONDS,
        metavar="SECONDS",
        help=f"how far TIME may be off (default: {_SLACK_SECONDS})",
    )

    export = verb("export", "write a ledger's new records to the shared folder, or its runs for Grid Engine's qacct")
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

    ingest = verb("ingest", "bring the access point's ledger up to date; condor_master does this for you")
    either = ingest.add_mutually_exclusive_group()
    either.add_argument("--follow", action="store_true", help="keep at it until stopped")
    either.add_argument(
        "files", nargs="*", type=Path, default=[], metavar="FILE", help="take earlier runs from this epoch history"
    )

    for reporter in (top, whois, export, ingest):
        reporter.add_argument("--json", action="store_true", help="print JSON")
        reporter.set_defaults(run=_run, usage_error=reporter.error)


def _run(options: argparse.Namespace) -> int:
    status: int = importlib.import_module(f"{__package__}.{options.verb}").run(options)
    return status
