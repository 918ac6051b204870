"""Runs `condor_docker_net ingest`: once by hand, or continuously under condor_master."""

import contextlib
import os
import pwd
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import paths
from ..accounting import exports
from ..accounting.accounts import Accounts
from ..errors import Error, explained
from ..kernel.system import replace_file
from ..logs import log, start_logging
from ..schedulers.htcondor.courier import Courier
from ..schedulers.htcondor.pool_ads import period
from ..settings import config as configuration
from ..settings import knobs
from ..settings.config import Config
from . import folders, spool, throttle_desk
from .exchange import Exchange, Terms
from .spool import Outcome

LOG_NAME = "DockerNetIngestLog"
_KNOBS = (
    "DOCKER_NET_AP_LEDGER",
    "DOCKER_NET_EXPORT_DIR",
    "DOCKER_NET_RETENTION",
    "DOCKER_NET_EDIT_RATE",
    "DOCKER_NET_UPDATE_INTERVAL",
)
_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_PAUSE_SECONDS = 1
_RETRY_SECONDS = 3
_PRUNE_SECONDS = 600


@dataclass(frozen=True)
class Plan:
    ledger: Path
    spool: Path
    epochs: Path | None
    owns_epochs: bool  # False if the site set JOB_EPOCH_HISTORY_DIR itself; we then delete nothing there
    shared: Path
    retention: float | None
    terms: Terms

    def since(self) -> float:
        """Return the time from which runs are kept."""
        return time.time() - self.retention if self.retention else 0


def plan(config: Config) -> Plan:
    settings, errors = knobs.read({name: config.site.get(name, "") for name in _KNOBS})
    if errors:
        raise Error("\n".join(errors))
    epochs = Path(text) if (text := config.effective.get("JOB_EPOCH_HISTORY_DIR")) else None
    spool_folder = _folder(config, "SPOOL")
    owned = epochs == spool_folder / paths.EPOCHS
    terms = Terms(config.schedd_name, period(settings.update_interval), settings.edit_rate, config.shadow_interval)
    return Plan(settings.ap_ledger, spool_folder, epochs, owned, settings.export_dir, settings.retention, terms)


def _folder(config: Config, knob: str) -> Path:
    if not (text := config.effective.get(knob)):
        raise Error(f"{knob} is not set in HTCondor's configuration")
    return Path(text)


def problems_file(config: Config) -> Path:
    """Return the file where ingest lists its problems for doctor. LOCK is usually in memory, safe from a full disk."""
    return _folder(config, "LOCK") / "DockerNetIngestProblems"


def warnings_file(config: Config) -> Path:
    """Return the file where ingest lists what keeps it from using the collector, or from editing job ads."""
    return _folder(config, "LOCK") / "DockerNetIngestWarnings"


def _become_owner(folder: Path) -> None:
    """Drop from root to the folder's owner. Job ads are untrusted, and HTCondor's user must own the files we make."""
    if os.geteuid() == 0 and (status := folder.stat()).st_uid:
        try:
            os.initgroups(pwd.getpwuid(status.st_uid).pw_name, status.st_gid)
        except KeyError:  # CONDOR_IDS need not have a name
            os.setgroups([])
        os.setgid(status.st_gid)
        os.setuid(status.st_uid)


class Ingest:
    """The four steps of ingest. A step that fails raises an Error and loses no record, so it can be retried."""

    def __init__(self, this: Plan) -> None:
        self._plan = this
        self._ledger = Accounts(this.ledger)
        self._shared = folders.Shared(this.shared, self._ledger)
        self._exported: tuple[str, range] | None = None
        self._is_open = False

    def _open(self) -> Accounts:
        """Return the ledger, after an empty write that creates or migrates it if necessary."""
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
        return folders.read_epochs(folder, ledger, self._plan.since())

    def imports(self) -> Outcome:
        self._open()
        if self._plan.shared == paths.LOCAL_EXPORTS and not self._plan.shared.exists():
            return Outcome()
        return self._shared.read(self._plan.since())

    def export(self) -> Outcome:
        if self._plan.shared != paths.LOCAL_EXPORTS and (extent := self._open().extent()) != self._exported:
            exports.export(self._ledger, self._plan.shared)
            self._exported = extent
        return Outcome()

    def prune(self) -> Outcome:
        return Outcome(unfinished=bool(self._plan.retention and self._open().prune(self._plan.since())))


def once(this: Plan, patience: float = 5) -> Iterator[Outcome]:
    """Run each step until it is done, or has found no new record for `patience` seconds, and yield the outcomes."""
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
    """Add the runs in files such as JOB_EPOCH_HISTORY to the ledger, leaving the files unchanged."""
    if not this.ledger.exists():
        raise Error(f"there is no ledger at {this.ledger} yet; run condor_docker_net setup, and start HTCondor")
    for path in files:
        with explained(f"cannot read {path}"):
            reading = spool.read(path, one_job=False)
        problems = [f"not all of {path} could be read: {reading.problem}"] if reading.problem else []
        yield Outcome(Accounts(this.ledger).add(reading.reports, own=True), problems)


def follow() -> None:
    """Repeat the steps until a signal comes, even condor_reconfig's: condor_master then starts us again, as root."""
    if signal.SIGHUP in signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) and os.geteuid():
        os._exit(0)  # an earlier release has executed us in its own place, after it gave up root
    master, config, courier = os.getppid(), configuration.load(), Courier()
    _become_owner(_folder(config, "SPOOL"))
    os.umask(0o022)
    start_logging(_folder(config, "LOG") / LOG_NAME, megabytes=1)
    problems: dict[str, str] = {}
    findings = {problems_file(config): problems}
    try:
        this = plan(config)
    except Error as error:
        problems["knobs"] = str(error)
        log.error("%s", error)
    else:
        desk = throttle_desk.Desk(throttle_desk.book_path(this.ledger), _folder(config, "LOCK"))
        ingest, exchange = Ingest(this), Exchange(this.terms, courier, Accounts(this.ledger), this.since, desk)
        findings[warnings_file(config)] = exchange.warnings
        # A thread each, so that a shared folder that hangs does not hold up the epochs.
        for step in (ingest.epochs, ingest.imports, ingest.export, ingest.prune):
            pause = _PRUNE_SECONDS if step == ingest.prune else _PAUSE_SECONDS
            threading.Thread(target=_repeat, args=(step, pause, problems), daemon=True).start()
        for work in (exchange.keep_current, exchange.serve_desk):
            threading.Thread(target=work, daemon=True).start()
    shown: dict[Path, str] = {}
    received = None
    while not received and os.getppid() == master and courier.is_alive:
        for path, texts in findings.items():
            if (text := "".join(f"{line}\n" for line in sorted(set(texts.copy().values())))) != shown.get(path):
                with contextlib.suppress(OSError):
                    replace_file(path, text.encode(errors="replace"), 0o644)
                    shown[path] = text
        received = signal.sigtimedwait(_SIGNALS, _PAUSE_SECONDS)
    os._exit(0)  # no clean-up is needed: every step survives a crash, and the courier ends with its input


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
        # Spend at most a twentieth of the time on scans that find nothing, but ignore a single slow scan.
        took, before = 0 if outcome.records else time.monotonic() - began, took
        idle = min(20 * took, 20 * before, 60)
        time.sleep(spool.SETTLE_SECONDS if outcome.unfinished else max(pause, idle))
