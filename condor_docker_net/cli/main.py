"""The entry point of `condor_docker_net VERB`. Each verb imports what it needs, so that `status` starts quickly."""

import argparse
import json
import os
import sys
from pathlib import Path

from .. import __version__
from ..errors import Error
from ..wire import client
from . import accounts, installation, table, throttle, tracking
from .options import Command, complain


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="condor_docker_net",
        description="A network namespace and exact network, block I/O and memory totals for every batch job.",
        epilog="Exit status: 0 success, 1 failure, 2 usage, 3 `setup --check` has found something to do.",
    )
    top.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    verbs = top.add_subparsers(dest="verb", metavar="VERB", required=True)

    def verb(name: str, run: Command, summary: str) -> argparse.ArgumentParser:
        added = verbs.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        added.set_defaults(run=run, usage_error=added.error)
        return added

    installation.add_verbs(verb)

    jobs = verb("status", _status, "show the jobs on this node, with their addresses and totals")
    jobs.add_argument("--json", action="store_true", help="print JSON")

    throttle.add_verb(verb)
    tracking.add_verbs(verb)
    accounts.add_verbs(verb)

    daemon = verb("daemon", _daemon, "run the daemon in the foreground; systemd or condor_master does this for you")
    daemon.add_argument("--log", type=Path, metavar="FILE", help="log to FILE instead of standard error")
    return top


def main() -> int:
    options, more = (top := parser()).parse_known_args()
    # argparse takes positional words only side by side, and `throttle --pool 12.0 --for 2h 10` is as good as any order.
    if more and (options.verb != "throttle" or any(word.startswith("--") for word in more)):
        top.error(f"unrecognized arguments: {' '.join(more)}")
    options.more = more
    try:
        exit_status: int = options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as when piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # else the last flush complains
        return 1
    except (Error, OSError) as error:
        complain(options, *str(error).splitlines())
        return 1
    except KeyboardInterrupt:
        return 130
    return exit_status


def _status(options: argparse.Namespace) -> int:
    report = json.loads(client.command("status").text)
    print(json.dumps(report["jobs"], indent=2) if options.json else table.of_jobs(report["jobs"]))
    complain(options, *report["problems"], *report["warnings"])
    return 0


def _daemon(options: argparse.Namespace) -> int:
    from ..daemon import main as daemon

    daemon.run(options.log)
    return 0
