"""`condor_docker_net setup --remove` for Grid Engine. The node stays open: new jobs start as on stock at once."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from ... import paths
from ...errors import Error
from ...schedulers.gridengine.hooks import sensor, site
from ...wire import client
from .. import deployment, node_drain, removal
from ..files import Host
from . import qconf, setup
from .cluster import SAVED, Cluster, execd_has_our_hooks, nudge_execd


def _paths(this: Host, roles: set[str]) -> list[Path]:
    is_node = paths.LIBEXEC.exists() or SAVED.exists()
    if is_node and roles == {"ap"}:
        return []
    return [path for path in (*removal.common_paths(this), SAVED, paths.SCHEDULER) if os.path.lexists(path)]


def _cluster(doomed: list[Path]) -> Cluster | None:
    return setup.find_cluster(set()) if SAVED in doomed and qconf.is_installed() else None


def preview(roles: set[str]) -> Iterator[str]:
    doomed = _paths(setup.inspect(need_resources=False), roles)
    if cluster := _cluster(doomed):
        yield from (f"would {what}" for what, _ in (*cluster.to_unhook(), *cluster.to_clear()))
    yield from map(str, doomed)


def apply(roles: set[str], timeout: float | None) -> Iterator[str]:
    if os.geteuid() != 0:
        raise Error("setup --remove must run as root; --dry-run shows what it would do")
    this = setup.inspect(need_resources=False)
    if not (doomed := _paths(this, roles)):
        yield "nothing to remove"
    elif doomed == [paths.SCHEDULER]:
        yield from removal.delete(paths.SCHEDULER)
    else:
        try:
            yield from _from_node(this, doomed, timeout)
        except (Error, OSError, KeyboardInterrupt) as error:
            raise removal.unfinished(error) from None
        if this.settings.ledger.exists():
            yield f"kept the ledger in {this.settings.ledger.parent}"


def _from_node(this: Host, doomed: list[Path], timeout: float | None) -> Iterator[str]:
    cluster = _cluster(doomed)
    for what, change in cluster.to_unhook() if cluster else ():
        change()
        yield f"qconf: {what}"
    # Until execd has the new configuration, a missing wrapper would put the queue into an error state.
    if execd_has_our_hooks():
        nudge_execd()
    if not node_drain.wait(lambda: not execd_has_our_hooks(), 600):
        raise Error("execd has not read its new configuration; see its messages file")
    if count := _jobs():
        yield f"waiting for the running jobs: {count}"
        if not node_drain.wait(lambda: not _jobs(), timeout):
            raise Error(f"jobs are still running after {timeout:g} s: {_jobs()}")
    node_drain.settle()
    yield from removal.while_daemon_runs(this)
    for what, change in cluster.to_clear() if cluster else ():
        try:
            change()
            yield f"qconf: {what}"
        except Error as error:  # the site uses it too
            yield f"did not {what}: {error}"
    if not this.has_systemd:
        with contextlib.suppress(client.Unreachable):
            client.ask(b"restart")  # which nobody follows up any more
    removal.await_daemons_end(this)
    yield from removal.clear_node(this, doomed)


def _jobs() -> int:
    """Count the runs under way. Now that the sensor has gone, it is we who keep the daemon running for them."""
    if not any(paths.JOURNAL.glob("*.json")):
        return 0
    if words := site.load().daemon:
        sensor.revive(words)
    node_drain.wait(lambda: bool(deployment.running_version()))
    return len(json.loads(client.command("status").text)["jobs"])
