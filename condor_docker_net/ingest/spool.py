"""Emptying our own JOB_EPOCH_HISTORY_DIR.

A shadow may append to its job's file at any moment, and takes no lock. So a file is read and committed where it
is, and then renamed, which sends later ads to a new file. Once nobody has it open it is read and committed again,
and only then deleted. The ledger takes a run twice as once, so a crash at any point costs only the repetition.
"""

import contextlib
import errno
import fcntl
import os
import re
import signal
import stat
import time
from dataclasses import dataclass
from pathlib import Path

from ..accounting import reports
from ..accounting.accounts import Accounts
from ..accounting.reports import Report
from ..condor import epochs
from ..errors import Error
from .outcome import Outcome

SET_ASIDE = "set-aside"
EPOCH_FILE = re.compile(r"job\.runs\.[0-9]+\.-?[0-9]+\.ads(\.[0-9T]+)?")  # HTCondor rotates one of 100 MB
SETTLE_SECONDS = 0.2  # for a shadow that had looked the name up, but not yet opened the file
_TAKEN = re.compile(r"taken\.[0-9]+\.(.*)", re.S)
_UNLEASED_SECONDS = 30
_BATCH = 1000
_MAX_BYTES = 128 << 20


@dataclass(frozen=True)
class Reading:
    reports: list[Report]
    problem: str | None
    is_last: bool = False  # nothing more can be written to the file


def read(path: Path, *, one_job: bool = True) -> Reading:
    """A file that has vanished raises FileNotFoundError; other lasting trouble is the reading's problem."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            return Reading([], "it is not a plain file", is_last=True)
        with open(path, "rb") as file:
            is_last = _is_settled(file.fileno())
            text = file.read(_MAX_BYTES + 1)
    except PermissionError:
        return Reading([], "HTCondor's user may not read it", is_last=True)
    if len(text) > _MAX_BYTES:
        return Reading([], f"it is larger than {_MAX_BYTES >> 20} MiB", is_last)
    try:
        contents = epochs.parse(text, one_job=one_job)
    except Exception as error:  # whatever one job's ad does to the ClassAd library, the other jobs' must go in
        return Reading([], f"its ads cannot be read: {error!r}", is_last)
    latest, problem = {}, contents.problem
    for run in contents.runs:
        try:
            report = reports.checked(reports.AD, run)
            latest[report.key] = report
        except Error as error:
            problem = str(error)
    return Reading(list(latest.values()), problem, is_last)


def _is_settled(descriptor: int) -> bool:
    """The kernel grants a read lease only on a file that nobody has open for writing."""
    age = abs(time.time() - os.fstat(descriptor).st_ctime)  # a rename counts as a change
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease must not end us, as SIGIO would
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        if error.errno == errno.EACCES:  # not HTCondor's file, so no shadow made it
            return age >= SETTLE_SECONDS
        return age >= _UNLEASED_SECONDS  # also for file systems that have no leases
    return age >= SETTLE_SECONDS


def drain(folder: Path, ledger: Accounts) -> Outcome:
    outcome = Outcome()
    try:
        names = [name for name in os.listdir(folder) if name != SET_ASIDE and not name.startswith(".")]
        names.sort(key=lambda name: (not _TAKEN.fullmatch(name), name))  # a job's older ads first
        readings = {}
        for name in names[:_BATCH]:
            with contextlib.suppress(FileNotFoundError):  # to another ingest; or it is a link to nothing
                readings[name] = _read_ours(folder / name)
        if arrivals := [report for reading in readings.values() for report in reading.reports]:
            outcome.records = ledger.add(arrivals, own=True)
        for name, reading in readings.items():
            with contextlib.suppress(FileNotFoundError):
                _dispose(folder / name, reading, outcome)
    except OSError as error:
        raise Error(f"cannot ingest {error.filename or folder}: {error.strerror}") from None
    outcome.unfinished |= len(names) > _BATCH
    return outcome


def _first_name(path: Path) -> str:
    return taken[1] if (taken := _TAKEN.fullmatch(path.name)) else path.name


def _read_ours(path: Path) -> Reading:
    if path.is_symlink() or not EPOCH_FILE.fullmatch(_first_name(path)):
        return Reading([], "it is not one of HTCondor's epoch files", is_last=True)
    return read(path)


def _dispose(path: Path, reading: Reading, outcome: Outcome) -> None:
    name = _first_name(path)
    if name == path.name and EPOCH_FILE.fullmatch(name):
        path.rename(path.with_name(f"taken.{time.time_ns()}.{name}"))
        outcome.unfinished = True
    elif not reading.is_last:
        outcome.unfinished = True
    elif reading.problem:
        target = path.with_name(SET_ASIDE) / name
        target.parent.mkdir(exist_ok=True)
        if os.path.lexists(target):
            target = target.with_name(f"{name[:50]}.{time.time_ns()}")
        path.rename(target)
        outcome.set_aside.append(f"set aside {name} as {target}: {reading.problem}")
    else:
        path.unlink()
