"""`condor_docker_net doctor` for Grid Engine: its own checks, and those that hold under any scheduler."""

import os
import socket
from pathlib import Path

from ...errors import Error
from .. import doctor
from ..doctor import OK, PROBLEM, WARNING, Finding, Findings
from ..files import Host
from . import qconf, setup
from .cluster import Cluster, execd_has_our_hooks

_COMMON = ("knobs", "cgroups", "network", "firewall", "policy", "hooks", "docker", "daemon")


def examine(with_probe: bool, target: tuple[str, int] | None) -> list[Finding]:
    try:
        this, cluster = setup.inspect(), setup.find_cluster(set())
    except Error as error:
        return [Finding(setup.NAME, PROBLEM, f"{error}; mend that first")]
    checks: list[doctor.Check] = [
        ("files", lambda _: doctor.stale_files(setup.plan(this, cluster)), "all that setup writes is in place"),
        ("accounts", _accounts, f"condor_qacct reads {this.settings.export_dir}"),
    ]
    if cluster:
        checks.insert(1, ("cluster", lambda _: _cluster(this, cluster), "it has our hooks, thresholds and complexes"))
        checks += [check for check in doctor.CHECKS if check[0] in _COMMON]
    found = [Finding(setup.NAME, OK, "qmaster answers"), *doctor.run_checks(this, checks)]
    return found + (doctor.probed(this, bool(cluster), target or _qmaster()) if with_probe else [])


def _cluster(this: Host, cluster: Cluster) -> Findings:
    for what, _ in cluster.to_install(this.resources["Bandwidth"]):
        yield PROBLEM, f"run condor_docker_net setup, which will {what}"
    if os.geteuid() == 0 and not execd_has_our_hooks():
        yield WARNING, "execd has not started our load sensor, so no job starts; start execd, or await its load report"


def _accounts(this: Host) -> Findings:
    if not os.path.isdir(this.settings.export_dir):
        yield WARNING, "users cannot read condor_qacct; have DOCKER_NET_EXPORT_DIR name a folder that all hosts share"


def _qmaster() -> tuple[str, int]:
    variables = {"SGE_ROOT": "/var/lib/gridengine", "SGE_CELL": "default"} | qconf.environment()  # Debian's defaults
    host = Path(variables["SGE_ROOT"], variables["SGE_CELL"], "common/act_qmaster").read_text().strip()
    return host, int(variables.get("SGE_QMASTER_PORT") or socket.getservbyname("sge_qmaster", "tcp"))
