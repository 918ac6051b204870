"""Starts HTCondor or Grid Engine in a pool that has booted, and tells when it can run jobs."""

import secrets
from collections.abc import Callable
from typing import Protocol

from .state import GUEST_FILES_INSIDE, Spec

PROVISION = f"{GUEST_FILES_INSIDE}/provision"
_GRIDENGINE = f"{GUEST_FILES_INSIDE}/gridengine"
_POOL_ADDRESS, _FAR_ADDRESS = "192.0.2.1", "192.0.2.2"
_DEFAULT_INTERVALS = "sed -i /UPDATE_INTERVAL/d /etc/condor/config.d/*"
_DEFAULT_REPORTS = (
    "cd $(mktemp -d); qconf -sconf | sed '/^load_report_time/s/ .*/ 00:00:40/' >global; qconf -Mconf global"
)


class Run(Protocol):
    def __call__(self, *command: str, stdin: bytes = b"", far: bool = False) -> str: ...


def start_htcondor(spec: Spec, run: Run, install: Callable[[], None]) -> None:
    run(PROVISION, "config", str(spec.slots))
    if spec.default_intervals:
        run("sh", "-ec", _DEFAULT_INTERVALS)
    if spec.two_hosts:
        run(f"{GUEST_FILES_INSIDE}/separate", "/home")
        secret = secrets.token_hex().encode()
        run(PROVISION, "role", "ap", _FAR_ADDRESS, _FAR_ADDRESS, stdin=secret, far=True)
        run(PROVISION, "role", "ep", _POOL_ADDRESS, _FAR_ADDRESS, stdin=secret)
    _start_docker(run)
    install()
    if spec.vm:
        # Emulated on a busy machine, the startd's trial container fails, and the node then offers no Docker.
        run("tee", "/etc/condor/config.d/52-no-docker-trial", stdin=b"DOCKER_PERFORM_TEST = false\n")
        run("systemctl", "enable", "condor.service")
    if spec.two_hosts:
        run("sandbox-service", "start", "condor", far=True)
    run("sandbox-service", "start", "condor")


def start_gridengine(spec: Spec, run: Run, install: Callable[[], None]) -> None:
    """With two hosts, `far` runs qmaster and a second execd. The homes are shared, as Grid Engine expects."""
    hosts = ["pool", "far"] if spec.two_hosts else ["pool"]
    run(_GRIDENGINE, "join", hosts[-1])
    if spec.two_hosts:
        if spec.checkout:
            run(_GRIDENGINE, "share")
        run(f"{GUEST_FILES_INSIDE}/separate")
    run(_GRIDENGINE, "master", str(spec.slots), *hosts, far=spec.two_hosts)
    for host in hosts:
        run("sandbox-service", "start", "execd", far=host == "far")
    _start_docker(run)
    install()
    if spec.default_intervals:
        run("sh", "-ec", _DEFAULT_REPORTS)


def _start_docker(run: Run) -> None:
    run("sandbox-service", "start", "docker")
    run(PROVISION, "image")


def lacks(spec: Spec, run: Run) -> str | None:
    """Return what keeps jobs from running. Raises SandboxError until the scheduler answers."""
    if spec.gridengine:
        closed = run("sh", "-ec", "qselect >/dev/null; qselect -qs auE 2>/dev/null || :").split()
        return f"{closed[0]} is closed" if closed else None
    slot = "HasDocker =?= true" + " && DockerNetHealthy =?= true" * bool(spec.checkout)
    ready = f'MyType == "Scheduler" || (MyType == "Machine" && {slot})'
    ads = run("condor_status", "-any", "-constraint", ready, "-af", "MyType").split()
    return None if {"Scheduler", "Machine"} <= set(ads) else f"the collector lacks the schedd, or a slot with {slot}"
