"""`condor_docker_net setup` for Grid Engine: safe to repeat, and under running jobs."""

import contextlib
import os
import shutil
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from ... import paths
from ...errors import Error
from ...kernel.system import PATH
from ...schedulers.gridengine import scheduler
from ...schedulers.gridengine.hooks import sensor, site
from ...settings import knobs
from ...wire import client
from .. import deployment, files, host, node_drain, output_rules
from ..files import File, Host
from . import qconf
from .cluster import Cluster, execd_has_our_hooks, nudge_execd

NAME = "gridengine"
_PROGRAMS = {"shepherd": "schedulers.gridengine.hooks.wrapper", "load-sensor": "schedulers.gridengine.hooks.sensor"}
_DEBIANS_PROGRAMS = "/usr/lib/gridengine"


def inspect(*, need_resources: bool = True) -> Host:
    found = scheduler.configuration()
    settings, errors = knobs.read(found.site)
    if need_resources and (obstacles := errors + scheduler.unsupported(settings)):
        raise Error("\n".join(obstacles))
    return host.describe(found, paths.CONFIG_DIR, "qconf", need_resources=need_resources)


def find_cluster(roles: set[str]) -> Cluster | None:
    """Return the cluster's configuration for this host, if it is to be treated as an execution host."""
    if roles and "ep" not in roles:
        return None
    if name := qconf.show("-se", socket.gethostname()).get("hostname"):
        return Cluster(name)
    if roles:
        raise Error(f"{socket.gethostname()} is no execution host; start its execd first")
    return None


def plan(this: Host, cluster: Cluster | None) -> list[File]:
    """Return the files to write, or raise an Error that names what stands in the way."""
    marker = File(paths.SCHEDULER, NAME + "\n")
    if not cluster:
        return [marker]
    if not cluster.shepherd_cmd and qconf.items((cluster.shared | cluster.own).get("pag_cmd")):
        raise Error("pag_cmd is set, and any shepherd_cmd turns it off; have a shepherd_cmd of your own run it")
    shepherd = shutil.which(
        cluster.shepherd_cmd or "sge_shepherd", path=f"{this.scheduler_bin}:{PATH}:{_DEBIANS_PROGRAMS}"
    )
    if not shepherd:
        raise Error(f"{cluster.shepherd_cmd or 'sge_shepherd'} is not a program on this host")
    known = site.Site(
        host=cluster.host,
        shepherd=[shepherd] if cluster.shepherd_cmd else [shepherd, "-bg"],
        environment=qconf.environment(),
        daemon=[] if this.has_systemd else [this.program, "daemon", "--log", str(paths.LOG)],
        runs_on_failure=this.settings.runs_without_daemon,
    )
    return [marker, File(Path(site.PATH), known.encode()), *files.of_node(this, _PROGRAMS)]


def preview(roles: set[str]) -> Iterator[str]:
    this, cluster = inspect(), find_cluster(roles)
    yield from deployment.preview(plan(this, cluster))
    yield from (f"would {what}" for what, _ in cluster.to_install(this.resources["Bandwidth"])) if cluster else ()


def pending(roles: set[str]) -> Iterator[str]:
    """Yield what `apply` would do, and change nothing."""
    return _pending(inspect(), find_cluster(roles))


def _pending(this: Host, cluster: Cluster | None) -> Iterator[str]:
    yield from deployment.pending_files(plan(this, cluster))
    yield from (f"make {folder}" for folder in _missing_folders(this, cluster))
    if cluster:
        yield from deployment.pending_for_daemon(this)
        if not this.has_systemd and not deployment.running_version():
            yield "start the daemon"
        yield from (what for what, _ in cluster.to_install(this.resources["Bandwidth"]))


def _missing_folders(this: Host, cluster: Cluster | None) -> list[Path]:
    """On a submit host the default folder of exports lets its users read this host's accounts."""
    has_readers = cluster and this.settings.export_dir == paths.LOCAL_EXPORTS and cluster.host in qconf.names("-ss")
    return [folder for folder in (paths.CONFIG_DIR, *[paths.LOCAL_EXPORTS] * bool(has_readers)) if not folder.exists()]


def apply(roles: set[str]) -> Iterator[str]:
    """Yield a line for each thing done."""
    this, cluster = inspect(), find_cluster(roles)
    planned = plan(this, cluster)
    if os.geteuid() != 0:
        raise Error("setup must run as root; --dry-run shows what it would do")
    os.umask(0o022)
    yield from _change(this, cluster, planned) if any(_pending(this, cluster)) else [deployment.NOTHING_TO_DO]
    if not cluster:
        yield f"this host runs no jobs; condor_qacct reads their records in {this.settings.export_dir}"
        return
    yield from (f"warning: {text}" for text in output_rules.warnings(this.config))
    client.command("reload")  # it would notice a new knob only in a moment
    if not this.settings.enable:
        yield knobs.DISABLED
    elif not (problems := client.command("health").arguments[0].decode()):
        yield "the node is healthy; it takes jobs once execd has reported that"
    elif this.settings.on_failure == "run":
        yield f"jobs run uncounted here: {problems}"
    else:
        raise Error(f"all is installed, but this node takes no jobs: {problems}")


def _change(this: Host, cluster: Cluster | None, planned: list[File]) -> Iterator[str]:
    """execd learns of our hooks last, when they and the daemon are there."""
    for folder in _missing_folders(this, cluster):
        folder.mkdir(parents=True)
    changed, before = deployment.changes(planned)
    yield from deployment.write(changed)
    if not cluster:
        return
    yield from deployment.finish_hooks(this, changed, before)
    yield from deployment.start_daemon(this, changed)
    yield from _run_daemon(restart=bool(before.get(files.RELEASE)))
    for what, change in cluster.to_install(this.resources["Bandwidth"]):
        change()
        yield f"qconf: {what}"
    if not execd_has_our_hooks():
        nudge_execd()


def refresh() -> Iterator[str]:
    """Offer the bandwidth that the knobs now give, unless a removal has begun. The daemon runs this."""
    if (cluster := find_cluster(set())) and cluster.own.get("shepherd_cmd") == site.WRAPPER:
        for what, change in cluster.to_offer(inspect().resources["Bandwidth"]):
            change()
            yield f"qconf: {what}"


def _run_daemon(*, restart: bool) -> Iterator[str]:
    """Return when a daemon with this code and this configuration answers."""
    words = site.load().daemon
    if words and restart:  # execd may be down, and then nobody else would start its successor
        with contextlib.suppress(client.Unreachable):
            client.ask(b"restart")
            yield "restarted the daemon"
            time.sleep(0.2)  # for it to stop
    else:
        yield from deployment.renew_daemon(restart=restart)

    def answers() -> bool:
        if words:
            sensor.revive(words)
        return bool(node_drain.wait(lambda: bool(deployment.running_version()), 10))

    if not node_drain.wait(answers, deployment.RESTART_SECONDS):
        raise Error(f"the daemon has not started; see {paths.LOG if words else 'its log'}")
