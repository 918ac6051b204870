"""Closes an execute point and waits for its jobs. Our drop-in stays meanwhile, or they could lose their totals."""

import contextlib
import fcntl
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from .. import paths
from ..errors import Error
from ..kernel.processes import daemons
from ..kernel.system import replace_file, run_program
from ..wire import client
from . import dropins
from .files import Host

_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 180  # for what a daemon does within moments, unless something is wrong


def ingests() -> list[psutil.Process]:
    """Return the `ingest --follow` processes that condor_master runs."""
    masters = {process.pid for process in daemons("condor_master")}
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


def is_locked(path: str | Path) -> bool:
    """Return whether a process holds a lock on the file. The daemon and the load sensor do while they run."""
    try:
        with contextlib.suppress(FileNotFoundError), open(path) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def reconfigure() -> None:
    if daemons("condor_master"):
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
    settle()


def settle() -> None:
    """Wait until the daemon has done with all runs that have ended."""
    if not wait(lambda: not _unsettled() or not _daemon_may_come()) or _unsettled():
        remedy = f"start it, so that it records and cleans up {_unsettled()} ended runs"
        report = json.loads(client.command("status", remedy=remedy).text)
        causes = "; ".join(report["problems"] + report["warnings"]) or "see its log"
        raise Error(f"the daemon has yet to record or clean up {_unsettled()} ended runs: {causes}")


def _is_closed() -> bool:
    with contextlib.suppress(Error):
        return not daemons("condor_startd") or "true" in run_program("condor_config_val", "-startd", dropins.REMOVING)
    return False


def jobs() -> int:
    """Count the startd's jobs; all use our hooks, counted or not. The schedd's local jobs no longer need them."""
    startds = {process.pid for process in daemons("condor_startd")}
    count = 0
    for starter in daemons("condor_starter"):
        with contextlib.suppress(psutil.NoSuchProcess):
            # After a reconfig the startd runs a starter just to ask what it can do. One that is exiting has no words.
            count += starter.ppid() in startds and bool(words := starter.cmdline()) and "-classad" not in words
    return count


def _unsettled() -> int:
    """Count the runs whose totals are not in the ledger yet, or whose finish hooks or device releases are pending."""
    return len({path.stem for folder in (paths.JOURNAL, paths.DUTIES) for path in folder.glob("*.json")})


def _daemon_may_come() -> bool:
    with contextlib.suppress(Error):
        return bool(daemons("condor_master") or client.command("health"))
    return False
