"""Ingests the shared folder and a site's epoch folder. Files stay, and are reread if their size or time changes."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from .. import __version__
from ..accounting import exports, reports
from ..accounting.accounts import Accounts
from ..accounting.reports import Report
from ..errors import explained
from . import spool
from .spool import Outcome

_BATCH = 5000
_TRUST_SECONDS = 300

# Returns a file's reports and its problem, if any; or None if the file may still be being written.
Reader = Callable[[os.DirEntry[str]], tuple[list[Report], str | None] | None]


def _shown(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def _stamp(entry: os.DirEntry[str], *, failed: bool) -> str:
    """Return a text that changes when a file does. For a failed file, a chmod, chown or upgrade changes it too."""
    status = entry.stat(follow_symlinks=False)
    return f"{status.st_size} {status.st_mtime_ns}" + f" {status.st_ctime_ns} {__version__}" * failed


def _catch_up(
    folder: Path, entries: Sequence[os.DirEntry[str]], reader: Reader, ledger: Accounts, since: float, own: bool
) -> Outcome:
    outcome, place = Outcome(), _shown(str(folder))
    seen = ledger.files(place)
    arrivals: list[Report] = []
    notes: dict[str, tuple[str, str | None]] = {}

    def commit() -> None:
        outcome.records += ledger.add(arrivals, own=own, folder=place, files=notes)
        arrivals.clear()
        notes.clear()

    for entry in entries:
        name = _shown(entry.name)
        stamp, problem = seen.get(name, ("", None))
        try:
            if stamp == _stamp(entry, failed=bool(problem)):
                continue
            result = reader(entry)
        except FileNotFoundError:  # an export has merged it into a larger file
            result = None
        if result is None:
            outcome.unfinished = True
            continue
        found, problem = result
        arrivals += (report for report in found if report.run[reports.END] >= since)
        notes[name] = _stamp(entry, failed=bool(problem)), problem
        if problem:
            outcome.set_aside.append(f"set aside {place}/{name}: {problem}")
        if len(arrivals) >= _BATCH:
            commit()
    if notes:
        commit()
    if gone := seen.keys() - {_shown(entry.name) for entry in entries}:
        ledger.forget_files(place, gone)
    return outcome


def read_epochs(folder: Path, ledger: Accounts, since: float) -> Outcome:
    def reader(entry: os.DirEntry[str]) -> tuple[list[Report], str | None] | None:
        reading = spool.read(Path(entry.path))
        return None if reading.problem and not reading.is_last else (reading.reports, reading.problem)

    with explained("cannot ingest", folder):
        entries = [entry for entry in exports.visible(folder) if spool.EPOCH_FILE.fullmatch(entry.name)]
        return _catch_up(folder, entries, reader, ledger, since, own=True)


class Shared:
    """Imports other ledgers' exports from the shared folder, skipping subfolders whose mtime has not changed."""

    def __init__(self, folder: Path, ledger: Accounts) -> None:
        self._folder, self._ledger = folder, ledger
        self._read: dict[str, tuple[int, float, float]] = {}  # by subfolder: mtime, first and last scan at it

    def read(self, since: float) -> Outcome:
        with explained("cannot import from", self._folder):
            return self._read_all(since)

    def _read_all(self, since: float) -> Outcome:
        owners = {0, self._folder.stat().st_uid, self._ledger.path.stat().st_uid}

        def reader(entry: os.DirEntry[str]) -> tuple[list[Report], str | None]:
            try:
                reason = exports.distrust(entry, owners)
                return ([], reason) if reason else (exports.read(Path(entry.path)), None)
            except exports.Damaged as error:
                return [], str(error)
            except (PermissionError, IsADirectoryError) as error:
                return [], f"it cannot be read: {error.strerror}"

        ours = self._ledger.extent()[0]
        entries = [entry for entry in exports.visible(self._folder) if not entry.name.endswith(ours)]
        ledgers = [entry for entry in entries if _is_ledgers(entry, owners)]
        strays = sorted(set(entries) - set(ledgers), key=lambda entry: entry.name)
        total = _catch_up(self._folder, strays, reader, self._ledger, since, own=False)
        for entry in ledgers:
            now, changed = time.monotonic(), entry.stat().st_mtime_ns
            known, first, last = self._read.get(entry.name, (None, now, now))
            # An mtime may be as coarse as a second, so trust it only after a scan made well after it first appeared.
            if changed == known and last - first > 2 and now - last < _TRUST_SECONDS:
                continue
            folder = Path(entry.path)
            outcome = _catch_up(folder, exports.visible(folder), reader, self._ledger, since, own=False)
            self._read[entry.name] = changed, first if changed == known else now, now
            total.records += outcome.records
            total.set_aside += outcome.set_aside
            total.unfinished |= outcome.unfinished
        return total


def _is_ledgers(entry: os.DirEntry[str], owners: set[int]) -> bool:
    is_folder = entry.is_dir(follow_symlinks=False)
    return is_folder and not exports.distrust(entry, owners) and os.access(entry.path, os.R_OK | os.X_OK)
