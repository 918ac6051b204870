"""Runs `condor_docker_net throttle`: for a job on this node, or with --pool for an access point's jobs everywhere."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

from ..errors import Error
from ..wire import client
from . import dates, table
from .options import AddVerb, class_option, complain

_SELECTORS = ("owner", "group", "constraint")


def add_verb(verb: AddVerb) -> None:
    parser = verb("throttle", _run, "limit the rate of a job on this node, or of jobs in the whole pool")
    parser.add_argument("job", metavar="JOB", nargs="?", help="such as 12.0, or its GlobalJobId")
    parser.add_argument("rate", metavar="RATE", nargs="*", help="each way, such as 100 (Mb/s) or 1G; off for none")
    pool = parser.add_argument_group("on an access point, for its jobs on all nodes")
    pool.add_argument("--pool", action="store_true", help="this needs HTCondor's ADMINISTRATOR right")
    which = pool.add_mutually_exclusive_group()
    which.add_argument("--owner", help="this owner's jobs, in the place of JOB")
    which.add_argument("--group", help="those of this accounting group and its subgroups")
    which.add_argument("--constraint", metavar="EXPR", help="those whose ad meets this expression")
    which.add_argument("--list", action="store_true", help="show the throttles that are in force")
    pool.add_argument("--class", type=class_option, dest="only", metavar="NAME", help="limit only this traffic class")
    pool.add_argument("--for", dest="period", metavar="TIME", help="end after such a time as 2h or 3 days")
    pool.add_argument("--total", action="store_true", help="RATE is for all those jobs together, and not for each")
    pool.add_argument("--json", action="store_true", help="with --list, print JSON")


def _run(options: argparse.Namespace) -> int:
    words = [word for word in (options.job, *options.rate, *options.more) if word is not None]
    chosen = [(kind, text) for kind in _SELECTORS if (text := getattr(options, kind)) is not None]
    has_terms = options.only or options.period is not None or options.total
    if not options.pool and (chosen or has_terms or options.list):
        options.usage_error("that option needs --pool")
    if options.list and (words or has_terms):
        options.usage_error("--list takes no job, rate or terms")
    if not options.list and (options.json or len(words) < 2 - len(chosen)):
        options.usage_error(
            "--json needs --list" if options.json else "give a RATE, and a JOB or another choice of jobs"
        )
    if options.list:
        _list(options)
    elif options.pool:
        kind, text = chosen[0] if chosen else ("job", words.pop(0))
        _change(options, kind, text.strip(), " ".join(words))
    else:
        print(client.command("throttle", words[0], " ".join(words[1:])).text)
    return 0


def _access_point() -> tuple[Path, Path, str]:
    """Return the file of the throttles, the folder of the service's socket, and the schedd's address file."""
    from ..access_point import service, throttle_desk
    from ..settings import config

    found = config.load_htcondors()
    if "CONDOR_QACCT_INGEST" not in found.effective.get("DAEMON_LIST", ""):
        raise Error("this host is not set up as an access point; run this where the jobs were submitted")
    return (
        throttle_desk.book_path(service.plan(found).ledger),
        Path(found.effective["LOCK"]),
        found.effective.get("SCHEDD_ADDRESS_FILE", ""),
    )


def _parsed(parse: Callable[[str], float], text: str) -> float:
    try:
        return parse(text)
    except ValueError as error:
        raise Error(f"{text[:50]!r}: {error}") from None


def _change(options: argparse.Namespace, kind: str, text: str, rate: str) -> None:
    from ..access_point import throttle_desk
    from ..schedulers.htcondor import throttles
    from ..settings import parsers

    megabits = _parsed(parsers.rate, rate)
    until = None if options.period is None else time.time() + _parsed(parsers.period, options.period)
    if not megabits and until:
        raise Error("off lifts a throttle for good, and takes no --for")
    try:
        subject, constraint, doubts = throttles.selection(kind, text)
    except ValueError as error:
        raise Error(str(error)) from None
    rule = throttles.Rule(0, subject, constraint, megabits or 1, options.only or "", options.total, until)
    _, folder, address_file = _access_point()
    warnings = throttle_desk.ask(folder, address_file, rule, lifts=not megabits)
    scope = f" in class {options.only}" * bool(options.only)
    terms = f"{megabits:g} Mb/s{scope} {'in total' if options.total else 'for each job'}"
    ending = f", until {dates.shown(until)}" if until else ""
    print(table.text(f"{subject}: {terms}{ending}" if megabits else f"{subject}: the throttle{scope} is lifted"))
    if megabits and not throttles.is_met(constraint):
        warnings.append("no job in the queue meets it now; it holds for those that come")
    complain(options, *doubts, *warnings, kind="warning: ")


def _list(options: argparse.Namespace) -> None:
    from ..access_point import throttle_desk
    from ..schedulers.htcondor import throttles
    from . import runs

    rules = throttle_desk.read(_access_point()[0]).rules
    if options.json:
        runs.print_json(map(throttles.describe, rules))
        return
    rows = [["JOBS", "CLASS", "FOR", "UNTIL", "RATE"]]
    for rule in rules:
        terms = "all together" if rule.is_total else "each job", dates.shown(rule.until), f"{rule.rate:g} Mb/s"
        rows.append([table.text(rule.subject), rule.traffic_class or "-", *terms])
    print(table.aligned(rows, left=4) if rules else "no throttle is in force")
