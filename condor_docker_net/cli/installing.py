"""`condor_docker_net setup` and `doctor`."""

import argparse
import json
from collections.abc import Callable
from urllib.parse import urlsplit

from ..errors import Error
from .options import positive


def add_verbs(verb: Callable[[str, str], argparse.ArgumentParser]) -> None:
    setup = verb("setup", "install the hooks, drop-ins and daemon on this host, or remove them; safe to repeat")
    setup.add_argument(
        "--role",
        type=str.lower,
        choices=("ep", "ap", "both"),
        help="execute point, access point or both (default: what DAEMON_LIST says; with --remove, both)",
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
    setup.set_defaults(run=_setup, usage_error=setup.error)

    doctor = verb("doctor", "check this host, and say how to mend what is wrong")
    doctor.add_argument(
        "--probe",
        nargs="?",
        const=(),
        type=_host_and_port,
        metavar="HOST:PORT",
        help="also connect a trial namespace, and from it to this TCP port (default: the collector's); needs root",
    )
    doctor.add_argument("--json", action="store_true", help="print JSON")
    doctor.set_defaults(run=_doctor)


def _host_and_port(text: str) -> tuple[str, int]:
    try:
        place = urlsplit(f"//{text.strip()}")
        if place.hostname and place.port and not place.path:
            return place.hostname, place.port
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected HOST:PORT or [IPV6]:PORT, not {text!r}")


def _setup(options: argparse.Namespace) -> int:
    from ..install import host, setup
    from ..paths import ENTER_HELPER

    if options.timeout and not options.remove:
        options.usage_error("--timeout needs --remove")
    roles = {"ep", "ap"} if options.role == "both" else {options.role} if options.role else set()
    if options.remove:
        return _remove(options, roles or {"ep", "ap"})
    this = host.inspect(need_htcondor=not options.dry_run)
    roles = roles or host.roles(this.config)
    if not options.dry_run:
        for line in setup.apply(this, roles):
            print(line, flush=True)
        return 0
    for file in setup.plan(this, roles):
        print(f"==> {file.path} <==" + ("" if file.is_code else f"\n{file.text}"))
    if setup.wants_helper(this, roles):
        print(f"==> {ENTER_HELPER} <==")
    return 0


def _remove(options: argparse.Namespace, roles: set[str]) -> int:
    from ..install import host, removal

    # Neither a broken device plugin nor an HTCondor that has gone already may stand in the way.
    this = host.inspect(need_htcondor=False, need_resources=False)
    if options.dry_run:
        for path in removal.plan(this, roles):
            print(path)
        return 0
    try:
        for line in removal.apply(this, roles, options.timeout):
            print(line, flush=True)
    except KeyboardInterrupt:
        raise Error(f"interrupted; {removal.HOW_TO_GO_ON}") from None
    return 0


def _doctor(options: argparse.Namespace) -> int:
    from ..install import doctor, probing

    findings = doctor.examine(None if options.probe is None else probing.Trial(options.probe or None))
    if options.json:
        print(json.dumps([vars(finding) for finding in findings], indent=2))
    else:
        for finding in findings:
            print(f"{finding.level:8} {finding.check + ':':11} {finding.text}")
    return int(any(finding.level == doctor.PROBLEM for finding in findings))
