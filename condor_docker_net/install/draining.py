"""Closing an execute point, and waiting until nothing on it needs us.

Our drop-in must stay until then: starters that read the configuration again would lose their final totals.
"""

import contextlib
import time
from collections.abc import Callable, Iterator

import psutil

from .. import paths, status
from ..errors import Error
from ..system import replace_file, run_program
from . import dropins
from .files import Host

_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 180  # for what a daemon does within moments, unless something is wrong


def running(name: str) -> list[psutil.Process]:
    """The node's own HTCondor daemons of this name: a user's, as in a glidein, are not root's."""
    found = psutil.process_iter(["name", "uids", "status"])
    return [
        process
        for process in found
        if process.info["name"] == name and 0 in process.info["uids"] and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def ingests() -> list[psutil.Process]:
    """Those that condor_master runs for the access point's ledger."""
    masters = {process.pid for process in running("condor_master")}
    children = (process for process in psutil.process_iter(["ppid", "cmdline"]) if process.info["ppid"] in masters)
    return [process for process in children if (process.info["cmdline"] or [])[-2:] == ["ingest", "--follow"]]


def wait(is_done: Callable[[], bool], seconds: float | None = _PATIENCE_SECONDS) -> bool:
    began = time.monotonic()
    while not is_done():
        waited = time.monotonic() - began
        if seconds is not None and waited > seconds:
            return False
        time.sleep(_POLL_SECONDS if waited < 60 else 20 * _POLL_SECONDS)
    return True


def reconfigure() -> None:
    if running("condor_master"):
        run_program("condor_reconfig")


def drain(this: Host, timeout: float | None) -> Iterator[str]:
    replace_file(this.config_directory / dropins.REMOVAL_NAME, dropins.REMOVAL.encode(), 0o644)
    reconfigure()
    if not wait(_is_closed):
        raise Error(f"the startd has not read {dropins.REMOVAL_NAME}; see its log")
    yield "closed the node to new jobs"
    if count := jobs():
        yield f"waiting for the running jobs: {count}"
        if not wait(lambda: not jobs(), timeout):
            raise Error(f"jobs are still running after {timeout:g} s: {jobs()}")
    if not wait(lambda: not _unsettled() or not _daemon_may_come()) or _unsettled():
        report = status.fetch(f"start it, so that it records and cleans up {_unsettled()} ended runs")
        causes = "; ".join(report["problems"] + report["warnings"]) or "see its log"
        raise Error(f"the daemon has yet to record or clean up {_unsettled()} ended runs: {causes}")


def _is_closed() -> bool:
    with contextlib.suppress(Error):
        return not running("condor_startd") or "true" in run_program("condor_config_val", "-startd", dropins.REMOVING)
    return False


def jobs() -> int:
    """Counted or not, each has our hooks. Those of the local universe are the schedd's, and have done with them."""
    startds = {process.pid for process in running("condor_startd")}
    count = 0
    for starter in running("condor_starter"):
        with contextlib.suppress(psutil.NoSuchProcess):
            # After a reconfig the startd runs a starter just to ask what it can do.
            count += starter.ppid() in startds and "-classad" not in starter.cmdline()
    return count


def _unsettled() -> int:
    """Runs whose totals are not in the ledger yet, or whose devices and hooks are still owed something."""
    return len({path.stem for folder in (paths.JOURNAL, paths.DUTIES) for path in folder.glob("*.json")})


def _daemon_may_come() -> bool:
    with contextlib.suppress(Error):
        return bool(running("condor_master") or status.ask("health"))
    return False
