"""Declares and runs `condor_docker_net setup` and `doctor`."""

import argparse
import contextlib
import json
from urllib.parse import urlsplit

from ..errors import Error
from .options import AddVerb, positive

WOULD_CHANGE = 3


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
    looking = setup.add_mutually_exclusive_group().add_argument
    looking("--dry-run", action="store_true", help="print the files instead of writing or deleting them")
    looking(
        "--check", action="store_true", help=f"change nothing; exit with {WOULD_CHANGE} if setup would, else with 0"
    )
    looking("--refresh", action="store_true", help="only follow the knobs; the daemon runs this when that is needed")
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
    further = doctor.add_mutually_exclusive_group().add_argument
    further(
        "--pool",
        nargs="?",
        const="",
        metavar="COLLECTOR",
        help="instead list the pool's nodes that are unhealthy, silent, or differ in version or policy",
    )
    further(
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
    if options.remove and (options.check or options.refresh):
        options.usage_error("--remove goes only with --dry-run, which lists what it would delete")
    roles = {"ep", "ap"} if options.role == "both" else {options.role} if options.role else set()
    if options.check:
        return _check(options.scheduler, roles)
    if options.refresh:
        lines = gridengine.refresh() if gridengine.is_meant(None) else setup.refresh(host.inspect(need_htcondor=True))
    elif gridengine.is_meant(options.scheduler):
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


def _check(scheduler: str | None, roles: set[str]) -> int:
    from ..install import deployment, gridengine, host, setup

    if gridengine.is_meant(scheduler):
        pending = list(gridengine.pending(roles))
    else:
        this = host.inspect(need_htcondor=True)
        pending = list(setup.pending(this, roles or host.roles(this.config)))
    print("\n".join(f"would {what}" for what in pending) or deployment.NOTHING_TO_DO)
    return WOULD_CHANGE if pending else 0


def _doctor(options: argparse.Namespace) -> int:
    from ..install import doctor, gridengine, pool_check

    is_gridengine = gridengine.is_meant(None)
    if options.pool is None:
        examine = gridengine.examine if is_gridengine else doctor.examine
        findings = examine(options.probe is not None, options.probe or None)
    elif is_gridengine:
        raise Error("--pool needs HTCondor's collector; `qhost -F docker_net_down` shows the hosts that are unhealthy")
    else:
        findings = pool_check.examine(options.pool)
    if options.json:
        print(json.dumps([vars(finding) for finding in findings], indent=2))
    else:
        for finding in findings:
            print(f"{finding.level:8} {finding.check + ':':11} {finding.text}")
    return int(any(finding.level == doctor.PROBLEM for finding in findings))
