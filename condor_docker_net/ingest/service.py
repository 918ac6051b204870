"""`condor_docker_net ingest`: one round by hand, or all the time under condor_master."""

import contextlib
import logging
import logging.handlers
import os
import pwd
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..accounting import exports
from ..accounting.accounts import Accounts
from ..condor import config as configuration
from ..condor import knobs, places
from ..condor.config import Config
from ..errors import Error
from ..system import replace_file
from . import folders, spool
from .outcome import Outcome

log = logging.getLogger(__name__)

LOG_NAME = "DockerNetIngestLog"
_KNOBS = ("DOCKER_NET_AP_LEDGER", "DOCKER_NET_EXPORT_DIR", "DOCKER_NET_RETENTION")
_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_PAUSE_SECONDS = 1
_RETRY_SECONDS = 3
_PRUNE_SECONDS = 600
_LOG_BYTES = 1 << 20


@dataclass(frozen=True)
class Plan:
    ledger: Path
    spool: Path
    epochs: Path | None
    owns_epochs: bool  # else the site set JOB_EPOCH_HISTORY_DIR for ends of its own, and its files stay
    shared: Path
    retention: float | None


def plan(config: Config) -> Plan:
    settings, errors = knobs.read({name: config.site.get(name, "") for name in _KNOBS})
    if errors:
        raise Error("\n".join(errors))
    epochs = Path(text) if (text := config.effective.get("JOB_EPOCH_HISTORY_DIR")) else None
    spool_folder = _folder(config, "SPOOL")
    owned = epochs == spool_folder / places.EPOCHS
    return Plan(settings.ap_ledger, spool_folder, epochs, owned, settings.export_dir, settings.retention)


def _folder(config: Config, knob: str) -> Path:
    if not (text := config.effective.get(knob)):
        raise Error(f"{knob} is not set in HTCondor's configuration")
    return Path(text)


def problems_file(config: Config) -> Path:
    """For doctor. LOCK is in memory on most hosts, so this works while the disks are full."""
    return _folder(config, "LOCK") / "DockerNetIngestProblems"


def _become_owner(folder: Path) -> None:
    """Job ads are users' text and need no root to read, and HTCondor's user could not change what root had made."""
    if os.geteuid() == 0 and (status := folder.stat()).st_uid:
        try:
            os.initgroups(pwd.getpwuid(status.st_uid).pw_name, status.st_gid)
        except KeyError:  # CONDOR_IDS need not have a name
            os.setgroups([])
        os.setgid(status.st_gid)
        os.setuid(status.st_uid)


class Ingest:
    """The steps. Each raises an Error, and loses nothing by it."""

    def __init__(self, this: Plan) -> None:
        self._plan = this
        self._ledger = Accounts(this.ledger)
        self._shared = folders.Shared(this.shared, self._ledger)
        self._exported: tuple[str, range] | None = None
        self._is_open = False

    def _since(self) -> float:
        return time.time() - self._plan.retention if self._plan.retention else 0

    def _open(self) -> Accounts:
        """Writing makes a new ledger, and upgrades an old one."""
        if not self._is_open or not self._ledger.path.exists():
            if not self._ledger.path.parent.exists():
                raise Error(f"there is no folder for the ledger {self._ledger.path}; run condor_docker_net setup")
            self._ledger.add([])
            self._is_open = True
        return self._ledger

    def epochs(self) -> Outcome:
        ledger, folder = self._open(), self._plan.epochs
        if not folder:
            raise Error("cannot ingest: JOB_EPOCH_HISTORY_DIR is not set; run condor_docker_net setup")
        if self._plan.owns_epochs:
            return spool.drain(folder, ledger)
        return folders.read_epochs(folder, ledger, self._since())

    def imports(self) -> Outcome:
        self._open()
        if self._plan.shared == places.LOCAL_EXPORTS and not self._plan.shared.exists():
            return Outcome()
        return self._shared.read(self._since())

    def export(self) -> Outcome:
        if self._plan.shared != places.LOCAL_EXPORTS and (extent := self._open().extent()) != self._exported:
            exports.export(self._ledger, self._plan.shared)
            self._exported = extent
        return Outcome()

    def prune(self) -> Outcome:
        return Outcome(unfinished=bool(self._plan.retention and self._open().prune(self._since())))


def once(this: Plan, patience: float = 5) -> Iterator[Outcome]:
    """Until nothing is left to do, or for `patience` seconds beyond the last news: shadows may keep files coming."""
    _become_owner(this.spool)
    ingest = Ingest(this)
    for step in (ingest.epochs, ingest.imports, ingest.export, ingest.prune):
        deadline = time.monotonic() + patience
        while True:
            yield (outcome := step())
            deadline = time.monotonic() + patience if outcome.records else deadline
            if not outcome.unfinished or time.monotonic() > deadline:
                break
            time.sleep(spool.SETTLE_SECONDS)


def backfill(this: Plan, files: Sequence[Path]) -> Iterator[Outcome]:
    """From files such as JOB_EPOCH_HISTORY, which stay as they are."""
    if not this.ledger.exists():
        raise Error(f"there is no ledger at {this.ledger} yet; run condor_docker_net setup, and start HTCondor")
    for path in files:
        try:
            reading = spool.read(path, one_job=False)
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from None
        problems = [f"not all of {path} could be read: {reading.problem}"] if reading.problem else []
        yield Outcome(Accounts(this.ledger).add(reading.reports, own=True), problems)


def follow() -> None:
    """At condor_reconfig it starts anew: with the new settings, and after an upgrade with the new code."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    master, config = os.getppid(), configuration.load()
    _become_owner(_folder(config, "SPOOL"))
    os.umask(0o022)
    logging.raiseExceptions = False
    file = _folder(config, "LOG") / LOG_NAME
    handler = logging.handlers.RotatingFileHandler(file, "a", _LOG_BYTES, 1, delay=True, errors="replace")
    logging.basicConfig(format="%(asctime)s %(message)s", handlers=[handler])
    problems: dict[str, str] = {}
    try:
        ingest = Ingest(plan(config))
    except Error as error:
        problems["knobs"] = str(error)
        log.error("%s", error)
    else:
        # A thread each, so that a shared folder that hangs does not hold up the epochs.
        for step in (ingest.epochs, ingest.imports, ingest.export, ingest.prune):
            pause = _PRUNE_SECONDS if step == ingest.prune else _PAUSE_SECONDS
            threading.Thread(target=_repeat, args=(step, pause, problems), daemon=True).start()
    shown, received = None, None
    while not received and os.getppid() == master:
        if (text := "".join(f"{line}\n" for line in sorted(set(problems.copy().values())))) != shown:
            with contextlib.suppress(OSError):
                replace_file(problems_file(config), text.encode(errors="replace"), 0o644)
                shown = text
        received = signal.sigtimedwait(_SIGNALS, _PAUSE_SECONDS)
    if received and received.si_signo == signal.SIGHUP:
        os.execv(sys.executable, sys.orig_argv)
    os._exit(0)  # stopping is crashing


def _repeat(step: Callable[[], Outcome], pause: float, problems: dict[str, str]) -> None:
    name, took = step.__name__, 0.0
    while True:
        began = time.monotonic()
        try:
            outcome = step()
        except Exception as error:
            text = str(error) if isinstance(error, Error) else f"ingest failed: {error!r}"
            if text != problems.get(name):
                log.error("%s", text, exc_info=not isinstance(error, Error))
            problems[name] = text
            time.sleep(_RETRY_SECONDS)
            continue
        if old := problems.pop(name, None):
            log.warning("no longer: %s", old)
        for text in outcome.set_aside:
            log.warning("%s", ascii(text)[1:-1])
        # Looking through a large folder in vain may take a twentieth of our time. One slow look proves nothing.
        took, before = 0 if outcome.records else time.monotonic() - began, took
        idle = min(20 * took, 20 * before, 60)
        time.sleep(spool.SETTLE_SECONDS if outcome.unfinished else max(pause, idle))
