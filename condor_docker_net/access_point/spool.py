"""Moves the runs in our own JOB_EPOCH_HISTORY_DIR into the ledger, and deletes their files.

A shadow may append to its job's file at any moment, and takes no lock. So a file is read and committed where it
is, and then renamed, which sends later ads to a new file. Once nobody has it open it is read and committed again,
and only then deleted. The ledger ignores a run that it already has, so a crash at any point loses nothing.
"""

import contextlib
import errno
import fcntl
import os
import re
import signal
import stat
import time
from dataclasses import dataclass, field
from pathlib import Path

from ..accounting import reports
from ..accounting.accounts import Accounts
from ..accounting.reports import Report
from ..errors import Error, explained
from ..schedulers.htcondor import epochs

SET_ASIDE = "set-aside"
EPOCH_FILE = re.compile(r"job\.runs\.[0-9]+\.-?[0-9]+\.ads(\.[0-9T]+)?")  # HTCondor rotates one of 100 MB
SETTLE_SECONDS = 0.2  # for a shadow that had looked the name up, but not yet opened the file
_TAKEN = re.compile(r"taken\.[0-9]+\.(.*)", re.S)
_UNLEASED_SECONDS = 30
_BATCH = 1000
_MAX_BYTES = 128 << 20


@dataclass
class Outcome:
    records: int = 0  # how many records a round of ingest added to the ledger
    set_aside: list[str] = field(default_factory=list)  # a message for each file that could not be used
    unfinished: bool = False  # another round has more to do


@dataclass(frozen=True)
class Reading:
    reports: list[Report]
    problem: str | None
    is_last: bool = False  # nothing more can be written to the file


def read(path: Path, *, one_job: bool = True) -> Reading:
    """Parse an epoch file. Raise FileNotFoundError if it has gone; report a bad file in `Reading.problem`."""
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
    except Exception as error:  # one ad that breaks the ClassAd library must not keep other jobs out of the ledger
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
    """Return whether a file's writers are done: none has it open, as a read lease shows, or it has long been idle."""
    age = abs(time.time() - os.fstat(descriptor).st_ctime)  # a rename counts as a change
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease sends SIGIO, which would kill us
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        if error.errno != errno.EACCES:  # EACCES: not HTCondor's file, so no shadow made it
            return age >= _UNLEASED_SECONDS  # it is open, or the file system has no leases
    return age >= SETTLE_SECONDS


def drain(folder: Path, ledger: Accounts) -> Outcome:
    outcome = Outcome()
    with explained("cannot ingest", folder):
        names = [name for name in os.listdir(folder) if name != SET_ASIDE and not name.startswith(".")]
        names.sort(key=lambda name: (not _TAKEN.fullmatch(name), name))  # a job's older ads first
        readings = {}
        for name in names[:_BATCH]:
            with contextlib.suppress(FileNotFoundError):  # another ingest took it, or it is a dangling link
                readings[name] = _read_ours(folder / name)
        if arrivals := [report for reading in readings.values() for report in reading.reports]:
            outcome.records = ledger.add(arrivals, own=True)
        for name, reading in readings.items():
            with contextlib.suppress(FileNotFoundError):
                _dispose(folder / name, reading, outcome)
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
