"""`condor_docker_net ingest`: one round by hand, or all the time as a cron job of the schedd."""

import logging
import logging.handlers
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..accounting import exports, places
from ..accounting.accounts import Accounts
from ..condor import knobs
from ..condor.config import Config
from ..errors import Error
from ..hooks import ad
from . import folders, spool
from .outcome import Outcome

log = logging.getLogger(__name__)

PROBLEMS = "DockerNetLedgerProblems"
LOG_NAME = "DockerNetIngestLog"
_KNOBS = ("DOCKER_NET_AP_LEDGER", "DOCKER_NET_EXPORT_DIR", "DOCKER_NET_RETENTION")
_PAUSE_SECONDS = 1
_RETRY_SECONDS = 3
_PRUNE_SECONDS = 600
_LOG_BYTES = 1 << 20


@dataclass(frozen=True)
class Plan:
    ledger: Path
    epochs: Path | None
    owns_epochs: bool  # else the site set JOB_EPOCH_HISTORY_DIR for ends of its own, and its files stay
    shared: Path
    retention: float | None


def plan(config: Config) -> Plan:
    settings, errors = knobs.read({name: config.site.get(name, "") for name in _KNOBS})
    if errors:
        raise Error("\n".join(errors))
    epochs = Path(text) if (text := config.effective.get("JOB_EPOCH_HISTORY_DIR")) else None
    ours = Path(config.effective.get("SPOOL", "/"), places.EPOCHS)
    return Plan(settings.ap_ledger, epochs, epochs == ours, settings.export_dir, settings.retention)


def _become_owner(this: Plan) -> None:
    """What root made here, the schedd's own ingest could not change."""
    if os.geteuid() == 0 and this.ledger.parent.exists() and (status := this.ledger.parent.stat()).st_uid:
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
            self._ledger.add([])
            self._is_open = True
        return self._ledger

    def epochs(self) -> Outcome:
        ledger, folder = self._open(), self._plan.epochs
        if not folder:
            raise Error("cannot ingest: JOB_EPOCH_HISTORY_DIR is not set; run condor_docker_net setup")
        return (
            spool.drain(folder, ledger)
            if self._plan.owns_epochs
            else folders.read_epochs(folder, ledger, self._since())
        )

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
    _become_owner(this)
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
        raise Error(f"there is no ledger at {this.ledger} yet; run condor_docker_net setup, and start the schedd")
    for path in files:
        try:
            reading = spool.read(path, one_job=False)
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from None
        problems = [f"not all of {path} could be read: {reading.problem}"] if reading.problem else []
        yield Outcome(Accounts(this.ledger).add(reading.reports, own=True), problems)


def follow(config: Config) -> None:
    """Ends at condor_reconfig, and the schedd starts it anew: with the new settings, and after an upgrade the new code.

    What is wrong goes into the schedd's ad, which works even when the log's disk is full.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    logging.raiseExceptions = False
    file = Path(config.effective.get("LOG", "."), LOG_NAME)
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
    schedd, shown = os.getppid(), None
    while os.getppid() == schedd:
        if (text := "; ".join(sorted(set(problems.copy().values())))) != shown:
            sys.stdout.write(f"{PROBLEMS} = {ad.quote(text[:2000])}\n-\n")
            sys.stdout.flush()
            shown = text
        if signal.sigtimedwait({signal.SIGHUP}, _PAUSE_SECONDS):
            break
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
