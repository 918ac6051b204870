"""Runs `condor_qacct`, which reports finished runs with the options of Grid Engine's qacct."""

import argparse
import io
import itertools
import os
import sys
import time
from pathlib import Path

from .. import __version__, paths
from ..accounting import queries, reports, sources
from ..accounting.queries import Query, Selection
from ..errors import Error
from ..settings import config
from . import dates, explain, runs, table
from .options import add_period, class_option, names_option, period, positive

_PROGRAM = "condor_qacct"
_GROUPINGS = {"Machine": "host", "AcctGroup": "group", "Owner": "owner"}
_KEYS = {
    "owner": "Owner",
    "group": "AcctGroup",
    "host": "Machine",
    "class": queries.CLASS,
    "day": "Day",
    "month": "Month",
}


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog=_PROGRAM,
        add_help=False,
        description="Show what finished runs used: each run with -j, and their sums without.",
        epilog=f"A TIME is like {dates.EXAMPLES}. A run counts whole in the period in which it ended. "
        "Names may hold the patterns *, ? and [...]. Exit status: 0 success, 1 failure or no such job, 2 usage.",
    )
    top.add_argument("-help", "--help", action="help", help="show this")
    top.add_argument("--version", action="version", version=f"%(prog)s {__version__}")

    def choice(short: str, name: str, metavar: str, help: str) -> None:
        top.add_argument(short, name, nargs="?", const="", type=_typed, metavar=metavar, help=help)

    choice("-j", "--job", "ID|NAME|PATTERN", "show each run of these jobs (12, 12.0, a batch name), or of all")
    choice("-o", "--owner", "OWNER", "only this owner's runs; alone, a sum for each owner")
    choice("-g", "--group", "GROUP", "the same by accounting group; a group includes its subgroups")
    choice("-h", "--host", "HOST", "the same by execute point")
    top.add_argument(
        "--by",
        type=names_option(*_KEYS),
        action="extend",
        metavar="KEY,...",
        help=f"a sum for each {', '.join(_KEYS)} or combination of them, and a total",
    )
    top.add_argument("--class", type=class_option, dest="only", metavar="NAME", help="sum only this class's traffic")
    add_period(top)
    top.add_argument("-f", "--file", type=Path, help="read this ledger, export or shared folder")
    output = top.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print a list with an object for each run or sum")
    output.add_argument("--csv", action="store_true", help="print the same for a spreadsheet")
    output.add_argument("--explain", action="store_true", help="say what held a run back, and what to request next")
    output.add_argument("--plot", type=Path, metavar="FILE", help="draw a run over time, as .png, .svg or .pdf")
    top.add_argument("--run", type=positive, metavar="N", help="with -j, only the run with this number")
    return top


def _typed(text: str) -> str:
    return os.fsencode(text.strip()).decode(errors="replace")


def main() -> int:
    top = parser()
    options = top.parse_args()
    begin, end = period(options)
    if options.job is None and (options.plot or options.explain or options.run is not None):
        top.error("--plot, --explain and --run need -j")
    if options.job is not None and (options.by or options.only):
        top.error("--by and --class make sums, and -j shows single runs; give one or the other")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        path = options.file or default_source()
        now = None if options.file or config.is_standalone() else time.time()  # only HTCondor sends ads
        selection = Selection(options.job, options.owner, options.group, options.host, begin, end, options.run, now)
        with sources.opened(path, queries.cluster_of(options.job), warn) as database:
            (_sum if options.job is None else _show)(Query(database, selection), options)
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # else the last flush complains
        if not isinstance(error, BrokenPipeError):
            warn(f"cannot {f'read {error.filename}' if error.filename else 'write the output'}: {error.strerror}")
            return 1
    except Error as error:
        warn(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def warn(message: str) -> None:
    print(f"{_PROGRAM}: {table.text(message)}", file=sys.stderr)


def default_source() -> Path:
    """Return the access point's ledger, or else the node's ledger or the shared folder if the caller can read it."""
    if os.path.exists(ledger := config.look_up_path("DOCKER_NET_AP_LEDGER", paths.AP_LEDGER)):
        return ledger
    for knob, default in (("DOCKER_NET_LEDGER", paths.NODE_LEDGER), ("DOCKER_NET_EXPORT_DIR", paths.LOCAL_EXPORTS)):
        if os.access(path := config.look_up_path(knob, default), os.R_OK):
            return path
    raise Error(f"there is no ledger at {ledger}; name one with -f, or have condor_docker_net setup run on this host")


def _show(query: Query, options: argparse.Namespace) -> None:
    found = query.runs()
    if first := next(found, None):
        found = itertools.chain([first], found)
    elif options.job or options.plot:
        narrowed = options.owner or options.group or options.host or options.begin or options.end or options.days
        hint = " that meets the other options" if narrowed or options.run is not None else " in the ledger"
        raise Error(f"job {options.job or '*'} not found: it has no finished run{hint}")
    if options.plot:
        _plot(query, list(itertools.islice(found, 1000)), options.plot)
    elif options.json:
        runs.print_json(map(reports.completed, found))
    elif options.csv:
        names = [*reports.TYPES, *reports.DERIVED, "Started", "Ended", *query.detail_names()]
        times = {"Started": reports.START, "Ended": reports.END}
        rows = (reports.completed(run) | {key: dates.shown(run[name]) for key, name in times.items()} for run in found)
        runs.print_csv(names, rows)
    else:
        for run in found:
            print((explain if options.explain else runs).block(run))


def _plot(query: Query, found: list[reports.Run], file: Path) -> None:
    from . import plot

    if len({run["GlobalJobId"] for run in found}) > 1:
        example = found[-1]["GlobalJobId"]
        raise Error(f"--plot draws one job, and several match; name one as CLUSTER.PROC, or in full as {example}")
    for run in reversed(found):
        if series := query.series(run):
            plot.draw(run, series, file)
            if found[1:]:
                warn(f"drew run {run['DockerNetRun']} of {len(found)}; --run chooses another")
            return
    raise Error(
        "there is nothing to draw: only the node's record has a run's series, and none has come here yet; "
        "it usually takes half a minute, and condor_docker_net doctor says what keeps it"
    )


def _sum(query: Query, options: argparse.Namespace) -> None:
    if options.by:  # -o NAME then only narrows
        bare = (column for column, option in _GROUPINGS.items() if getattr(options, option) == "")
        by = list(dict.fromkeys([*(_KEYS[key] for key in options.by), *bare]))
    else:
        by = [column for column, option in _GROUPINGS.items() if getattr(options, option) is not None]
    sums = query.sums(by, options.only)
    if options.only and not sums and query.sums([]):
        raise Error(f"none of these runs has the traffic class {options.only}; --by class lists those that they have")
    if options.by:
        totals = [dict.fromkeys(by) | total | {runs.TOTAL: True} for total in query.sums([], options.only)]
        sums = [row | {runs.TOTAL: False} for row in sums] + totals
    if options.json:
        runs.print_json(sums)
    elif options.csv:
        runs.print_csv([*by, *queries.SUMS, *[runs.TOTAL] * bool(options.by)], (runs.labelled(row, by) for row in sums))
    else:
        print(runs.table(sums, by) if sums else "no runs match")
