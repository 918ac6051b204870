"""The verbs of accounting: export, ingest, whois and top."""

import argparse
import itertools
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Any

from ..accounting import adstash, exports, gridengine, places, sources
from ..accounting.queries import Query, Selection
from ..condor import lookup
from ..errors import Error
from . import dates, qacct, table

TOP_ORDERS = ("rate", "in", "out", "total", "disk", "memory")
_SLACK_SECONDS = 2
_MAX_SHOWN = 50


def register(verb: Callable[[str, str], argparse.ArgumentParser]) -> None:
    top = verb("top", "show running jobs by their network rate, live")
    top.add_argument(
        "--pool", nargs="?", const="", metavar="COLLECTOR", help="the whole pool's jobs, from the slot ads"
    )
    top.add_argument("--sort", type=str.lower, choices=TOP_ORDERS, default=TOP_ORDERS[0], help="default: rate")
    top.add_argument("-d", "--interval", type=qacct.positive, metavar="SECONDS", help="default: 2, and 10 with --pool")
    top.add_argument("--once", action="store_true", help="print one table, as when the output is no terminal")
    top.set_defaults(run=_top)

    whois = verb("whois", "name the job and owner behind a connection of this node, also long after it closed")
    whois.add_argument("--at", type=qacct.time_option, required=True, metavar="TIME", help=f"like {dates.EXAMPLES}")
    whois.add_argument("--port", type=_port, metavar="P", help="this node's port, as the other end saw it")
    whois.add_argument(
        "--address", type=_address, metavar="A", help="the other end's, the job's or this node's; also as ADDRESS:PORT"
    )
    whois.add_argument(
        "--slack",
        type=qacct.positive,
        default=_SLACK_SECONDS,
        metavar="SECONDS",
        help=f"how far TIME may be off (default: {_SLACK_SECONDS})",
    )
    whois.set_defaults(run=_whois, usage_error=whois.error)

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
    qacct.add_period(export)
    export.set_defaults(run=_export, usage_error=export.error)

    ingest = verb("ingest", "bring the access point's ledger up to date; condor_master does this for you")
    either = ingest.add_mutually_exclusive_group()
    either.add_argument("--follow", action="store_true", help="keep at it until stopped")
    either.add_argument(
        "files", nargs="*", type=Path, default=[], metavar="FILE", help="take earlier runs from this epoch history"
    )
    ingest.set_defaults(run=_ingest)

    for reporter in (top, whois, export, ingest):
        reporter.add_argument("--json", action="store_true", help="print JSON")


def _complain(options: argparse.Namespace, message: str) -> None:
    print(f"condor_docker_net {options.verb}: {table.text(message)}", file=sys.stderr)


def _top(options: argparse.Namespace) -> int:
    from . import top

    top.run(options)
    return 0


def _export(options: argparse.Namespace) -> int:
    if options.format == "gridengine":
        return _export_gridengine(options)
    if options.begin or options.end or options.days:
        options.usage_error("-b, -e and -d need --format gridengine")
    if options.format == "adstash":
        return _export_adstash(options)
    target = options.target or lookup.path("DOCKER_NET_EXPORT_DIR", places.LOCAL_EXPORTS)
    if not target.is_dir():
        raise Error(f"{target} is not a folder; make or mount it, or name another")
    own = ("DOCKER_NET_LEDGER", places.NODE_LEDGER), ("DOCKER_NET_AP_LEDGER", places.AP_LEDGER)
    paths = [options.file] if options.file else [path for knob in own if os.path.exists(path := lookup.path(*knob))]
    if not paths:
        raise Error("this host has no ledger that you may read; run this as root, or name one with -f")
    done = []
    for path in paths:
        if not (source := sources.open_ledger(path)):
            raise Error(f"{path} is not a ledger")
        folder, count = exports.export(source, target)
        done.append({"ledger": str(path), "folder": str(folder), "records": count})
        if not options.json:
            print(f"wrote {count} new records of {path} to {folder}")
    if options.json:
        print(json.dumps(done, indent=2))
    return 0


def _export_adstash(options: argparse.Namespace) -> int:
    from ..condor import config, knobs

    classes = knobs.read(config.load().site)[0].class_networks if config.is_installed() else {}
    text = json.dumps(adstash.field_properties(classes), indent=2) + "\n"
    options.target.write_text(text) if options.target else sys.stdout.write(text)
    return 0


def _export_gridengine(options: argparse.Namespace) -> int:
    try:
        begin, end = qacct.period(options)
    except ValueError as error:
        options.usage_error(str(error))
    if options.json:
        options.usage_error("--json needs --format native")
    target = options.target / "accounting" if options.target and options.target.is_dir() else options.target
    source = options.file or qacct.default_source()
    if target and target.exists() and target.samefile(source):
        raise Error(f"{target} is the ledger itself; name another file")

    def write(file: Any) -> None:
        with sources.opened(source, None, lambda message: _complain(options, message)) as database:
            file.write(gridengine.HEADER.encode())
            for run in Query(database, Selection(begin=begin, end=end)).runs():
                file.write(gridengine.line(run).encode())

    try:
        if not target or str(target) == "-":
            write(sys.stdout.buffer)
            sys.stdout.buffer.flush()
        elif target.exists() and not target.is_file():  # a pipe or a device must not be replaced
            with open(target, "wb") as file:
                write(file)
        else:
            with exports.replacing(target.resolve()) as file:
                write(file)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        raise Error(f"cannot write {target or 'the output'}: {error.strerror}") from None
    return 0


def _ingest(options: argparse.Namespace) -> int:
    from ..condor import config
    from ..ingest import service

    if options.follow:
        service.follow()
    plan = service.plan(config.load())
    records, aside = 0, []
    for outcome in service.backfill(plan, options.files) if options.files else service.once(plan):
        records += outcome.records
        aside += outcome.set_aside
        for message in outcome.set_aside:
            _complain(options, message)
    print(json.dumps({"records": records, "set_aside": aside}) if options.json else f"took in {records} new records")
    return int(bool(aside and options.files))


def _port(text: str) -> int:
    match = re.fullmatch(r"(?i):?([0-9]{1,5})(?:/(?:tcp|udp))?", text.strip())
    if not match or not 0 < int(match[1]) < 1 << 16:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(match[1])


def _address(text: str) -> tuple[IPv4Address | IPv6Address, int | None]:
    """Not a name: what that stood for at the time, nobody can tell now."""
    match = re.fullmatch(r"\[(.*)\](?::(.*))?|([^:]*):([^:]*)", text.strip())
    host, port = (match[1] or match[3], match[2] or match[4]) if match else (text.strip(), None)
    try:
        address = ip_address(host or "")
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an IPv4 or IPv6 address") from None
    return getattr(address, "ipv4_mapped", None) or address, _port(port) if port else None


def _whois(options: argparse.Namespace) -> int:
    from ..accounting import whois

    address, port = options.address or (None, None)
    if not address and not options.port:
        options.usage_error("give --port or --address")
    if port and options.port not in (None, port):
        options.usage_error("--port and --address name different ports")
    if os.geteuid() != 0:
        raise Error("only root may ask who made a connection")
    ledger = lookup.path("DOCKER_NET_LEDGER", places.NODE_LEDGER)
    begin, end = options.at.begin - options.slack, options.at.end + options.slack
    answer = whois.ask(ledger, begin, end, address, port or options.port)
    if options.json:
        print(json.dumps(answer.matches, indent=2))
    elif answer.matches:
        print(_connections(answer.matches))
    for gap in answer.gaps:
        since = f"from {dates.shown(gap.since)} " * bool(gap.since)
        _complain(options, f"the log is not complete {since}until {dates.shown(gap.until)}: {gap.reason}")
    if not answer.matches:
        _complain(options, f"no job's connection matches from {dates.shown(begin)} to {dates.shown(end)}")
        for run in answer.suspects:
            job = f"job {run.job} of {run.job.owner}"
            _complain(options, f"{job} ran then in {run.mode} mode, whose connections are not logged")
    return int(not answer.matches)


def _connections(matches: list[dict[str, Any]]) -> str:
    def end(address: str | None, port: int | None) -> str:
        return (
            (f"[{address}]:{port}" if ":" in address else f"{address}:{port}") if address and port else address or "-"
        )

    def row(match: dict[str, Any]) -> Iterable[str]:
        yield f"{match['ClusterId']}.{match['ProcId']}"
        yield from (table.text(match["Owner"]), table.text(match["GlobalJobId"].partition("#")[0]))
        yield from (dates.shown(match["From"]), dates.shown(match["Until"]))
        yield f"{match['Protocol']} {match['Direction']}" if match["Protocol"] else "-"
        yield end(match["NetworkAddress"], match["JobPort"])
        yield end(match["Address"], match["Port"])
        yield end(match["RemoteAddress"], match["RemotePort"])

    # Each job's first connection comes before any job's second, so that the cut below hides no job behind another.
    seen: dict[str, Iterator[int]] = defaultdict(itertools.count)
    ranks = [next(seen[match["GlobalJobId"]]) for match in matches]
    shown = sorted(sorted(range(len(matches)), key=ranks.__getitem__)[: max(_MAX_SHOWN, len(seen))])
    heading = ["JOB", "OWNER", "SCHEDD", "FROM", "UNTIL", "KIND", "INSIDE", "SEEN AS", "OTHER END"]
    text = table.aligned([heading, *(list(row(matches[index])) for index in shown)], left=len(heading))
    hidden = len(matches) - len(shown)
    return text + f"\nand {hidden} more connections of these jobs; --json lists all" * bool(hidden)
