"""Declares and runs `condor_docker_net setup` and `doctor`."""

import argparse
import contextlib
import json
from urllib.parse import urlsplit

from .options import AddVerb, positive


def add_verbs(verb: AddVerb) -> None:
    setup = verb("setup", _setup, "install the hooks, drop-ins and daemon on this host, or remove them; safe to repeat")
    setup.add_argument(
        "--role",
        type=str.lower,
        choices=("ep", "ap", "both"),
        help="execute point, access point or both (default: what the scheduler says; with --remove, both)",
    )
    setup.add_argument(
        "--scheduler",
        type=str.lower,
        choices=("htcondor", "gridengine"),
        help="default: the one that this host is set up for, or else HTCondor unless only Grid Engine is installed",
    )
    setup.add_argument("--dry-run", action="store_true", help="print the files instead of writing or deleting them")
    setup.add_argument(
        "--remove",
        action="store_true",
        help="start no more jobs, wait for the running ones, remove all but the ledgers, and reopen the node",
    )
    setup.add_argument(
        "--timeout",
        type=positive,
        metavar="SECONDS",
        help="with --remove, fail if jobs still run after this long; the node stays closed (default: wait)",
    )

    doctor = verb("doctor", _doctor, "check this host, and say how to mend what is wrong")
    doctor.add_argument(
        "--probe",
        nargs="?",
        const=(),
        type=_host_and_port,
        metavar="HOST:PORT",
        help="also connect a trial namespace, and from it to this TCP port (default: the scheduler's); needs root",
    )
    doctor.add_argument("--json", action="store_true", help="print JSON")


def _host_and_port(text: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        place = urlsplit(f"//{text.strip()}")
        if place.hostname and place.port and not place.path:
            return place.hostname, place.port
    raise argparse.ArgumentTypeError(f"expected HOST:PORT or [IPV6]:PORT, not {text!r}")


def _setup(options: argparse.Namespace) -> int:
    from ..install import gridengine, host, removal, setup

    if options.timeout and not options.remove:
        options.usage_error("--timeout needs --remove")
    roles = {"ep", "ap"} if options.role == "both" else {options.role} if options.role else set()
    if gridengine.is_meant(options.scheduler):
        lines = gridengine.run(roles, remove=options.remove, dry_run=options.dry_run, timeout=options.timeout)
    elif options.remove:
        # Removal must work even if a device plugin is broken or HTCondor is already uninstalled.
        this, roles = host.inspect(need_htcondor=False, need_resources=False), roles or {"ep", "ap"}
        lines = map(str, removal.plan(this, roles)) if options.dry_run else removal.apply(this, roles, options.timeout)
    else:
        this = host.inspect(need_htcondor=not options.dry_run)
        lines = (setup.preview if options.dry_run else setup.apply)(this, roles or host.roles(this.config))
    for line in lines:
        print(line, flush=True)
    return 0


def _doctor(options: argparse.Namespace) -> int:
    from ..install import doctor, gridengine

    examine = gridengine.examine if gridengine.is_meant(None) else doctor.examine
    findings = examine(options.probe is not None, options.probe or None)
    if options.json:
        print(json.dumps([vars(finding) for finding in findings], indent=2))
    else:
        for finding in findings:
            print(f"{finding.level:8} {finding.check + ':':11} {finding.text}")
    return int(any(finding.level == doctor.PROBLEM for finding in findings))
