"""Runs `condor_docker_net setup --remove`. If it is interrupted, running it again continues the removal."""

import contextlib
import multiprocessing
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from .. import paths
from ..access_point import service, throttle_desk
from ..accounting import exports
from ..accounting.ledger import Ledger
from ..docker import engine
from ..errors import Error
from ..kernel.processes import daemons
from ..kernel.system import run_program
from ..schedulers.htcondor import collector, pool_ads
from ..wire import protocol
from . import dropins, files, leftovers, live_daemons, neighbours, node_drain
from .files import Host


def plan(this: Host, roles: set[str]) -> list[Path]:
    """Return the existing paths that the removal of these roles would delete."""
    ours = _node_paths(this) if "ep" in roles else []
    if "ap" in roles:
        ours += [this.config_directory / dropins.AP_NAME, *_ingest_paths(this)]
    return [path for path in ours if os.path.lexists(path)]


def _node_paths(this: Host) -> list[Path]:
    closing = this.config_directory / dropins.REMOVAL_NAME  # last, as it keeps the node closed
    return [this.config_directory / dropins.EP_NAME, *common_paths(this), closing]


def common_paths(this: Host) -> list[Path]:
    """Return a node's files under any scheduler."""
    return [
        *(files.UNIT_DIRECTORY / unit for unit in files.UNITS),
        *(each.path for each in neighbours.ALL),
        this.settings.metrics_dir / paths.METRICS_FILE,
        *(paths.LIBEXEC, paths.DRIVER_SOCKET, paths.DEVICE_NODES, paths.VOLUMES, paths.DUTIES, paths.LOG.parent),
        *(paths.WHOIS, paths.RUNTIME),
    ]


def _ingest_paths(this: Host) -> list[Path]:
    if not this.config.effective:
        return []
    logs = Path(this.config.effective.get("LOG", "/nonexistent")).glob(f"{service.LOG_NAME}*")
    findings = [service.problems_file(this.config), service.warnings_file(this.config)]
    desk = (findings[0].with_name(name) for name in (throttle_desk.KEY_FILE, throttle_desk.SOCKET))
    return [*logs, *findings, *desk, _epochs(this)]


def _epochs(this: Host) -> Path:
    return Path(this.config.effective.get("SPOOL", "/nonexistent"), paths.EPOCHS)


def apply(this: Host, roles: set[str], timeout: float | None) -> Iterator[str]:
    """Remove the roles from this host, and yield a message for each thing done."""
    if os.geteuid() != 0:
        raise Error("setup --remove must run as root; --dry-run shows what it would delete")
    os.umask(0o022)
    present = [role for role in ("ep", "ap") if role in roles and plan(this, {role})]
    try:
        if "ep" in present:
            yield from _from_execute_point(this, timeout)
        if "ap" in present:
            yield from _from_access_point(this)
    except (Error, OSError, KeyboardInterrupt) as error:
        raise unfinished(error) from None
    if not present:
        yield "nothing to remove"
    for role, ledger in (("ep", this.settings.ledger), ("ap", this.settings.ap_ledger)):
        if role in present and ledger.exists():
            yield f"kept the ledger in {ledger.parent}"


def unfinished(error: BaseException) -> Error:
    how = "run setup --remove again to go on, or setup to call the removal off"
    return Error(f"{error}\n{how}" if str(error) else f"interrupted; {how}")


def _from_execute_point(this: Host, timeout: float | None) -> Iterator[str]:
    if this.config_directory.is_dir():
        yield from node_drain.drain(this, timeout)
    yield from while_daemon_runs(this)
    yield from delete(this.config_directory / dropins.EP_NAME)
    node_drain.reconfigure()  # at which condor_master stops the daemon, if it runs it
    await_daemons_end(this)
    _withdraw(pool_ads.NODE, this.config.effective.get("FULL_HOSTNAME", ""))
    yield from clear_node(this, _node_paths(this))
    if daemons("condor_startd"):  # it is idle, and would go on offering our resources and attributes
        try:
            run_program(*live_daemons.RESTART)
            yield "restarted the startd, which takes jobs again"
        except Error as error:
            node_drain.reconfigure()
            yield f"the node takes jobs again; restart the startd to rid its ad of our attributes ({error})"


def while_daemon_runs(this: Host) -> Iterator[str]:
    """Do what must precede the daemon's end."""
    yield from _export(this)
    if os.path.exists(protocol.DOCKER_SOCKET) or Path("/var/lib/docker").exists():
        try:
            engine.remove_network()
        except Error as error:
            yield f"{error}; if `docker network ls` shows it, use `docker network rm`"


def await_daemons_end(this: Host) -> None:
    if this.has_systemd:
        folders = files.UNIT_DIRECTORY, files.PACKAGED_UNIT_DIRECTORY
        if units := [unit for unit in files.UNITS if any((folder / unit).exists() for folder in folders)]:
            run_program("systemctl", "disable", "--no-reload", "--now", *units, timeout=300)
    if not node_drain.wait(lambda: not node_drain.is_locked(paths.LOCK)):
        raise Error("the daemon is still running; stop it")


def clear_node(this: Host, doomed: list[Path]) -> Iterator[str]:
    """Remove what the stopped daemon has left in the kernel, and then the files."""
    failures = []
    for step in (leftovers.remove_links, leftovers.remove_rules, leftovers.remove_cgroups):
        try:
            yield from step(this)
        except (Error, OSError) as error:
            failures.append(str(error))
    if failures:
        raise Error("\n".join(failures))
    present = list(filter(Path.exists, doomed))
    yield from delete(*doomed)
    if this.has_systemd:
        run_program("systemctl", "daemon-reload", timeout=300)
    yield from neighbours.reload(present)


def _export(this: Host) -> Iterator[str]:
    """Export the node's last records, which the daemon may not do before it is stopped."""
    if this.settings.ledger.exists() and this.settings.export_dir.exists():
        try:
            exports.export(Ledger(this.settings.ledger), this.settings.export_dir)
        except (Error, OSError) as error:
            yield f"{error}; the records are safe in the ledger, and `condor_docker_net export` passes them on"


def _withdraw(kind: str, name: str) -> None:
    with contextlib.suppress(Error):  # the ad then expires
        collector.withdraw(kind, name)


def _from_access_point(this: Host) -> Iterator[str]:
    """Remove the drop-in, ingest the last runs and delete ingest's files. No job needs these, so we wait for none."""
    dropin = this.config_directory / dropins.AP_NAME
    ingest = service.plan(this.config) if dropin.exists() and this.config.effective else None
    yield from delete(dropin)
    node_drain.reconfigure()
    if not node_drain.wait(lambda: not node_drain.ingests()):
        raise Error("condor_master has not stopped `condor_docker_net ingest`; see its log")
    _withdraw(pool_ads.ACCESS_POINT, this.config.schedd_name)
    if ingest and ingest.ledger.parent.exists() and ingest.epochs and ingest.epochs.exists():
        # A process of its own, as it becomes HTCondor's user.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            child.submit(_ingest, ingest).result()
    doomed = _ingest_paths(this)
    if doomed and any(path.is_file() for path in _epochs(this).rglob("*")):
        doomed.remove(_epochs(this))
        yield f"kept {_epochs(this)}, whose files are not in the ledger; condor_preen will delete it"
    yield from delete(*doomed)


def _ingest(ingest: service.Plan) -> None:
    list(service.once(ingest))


def delete(*doomed: Path) -> Iterator[str]:
    for path in filter(os.path.lexists, doomed):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        yield f"deleted {path}"
