"""Opens either kind of ledger, a shared folder or a single export as one kind of database to query."""

import pwd
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ..errors import Error, cause_of, explained
from . import accounts, exports, ledger, reports
from .reports import Report

Warn = Callable[[str], None]


def open_ledger(path: Path) -> ledger.Ledger | accounts.Accounts | None:
    """Return the ledger at a path, or None for a folder or for a file that is no ledger."""
    with explained(f"cannot read {path}"):
        if path.is_dir():
            return None
        if accounts.FORMAT.holds(path):
            return accounts.Accounts(path)
        return ledger.Ledger(path) if ledger.FORMAT.holds(path) else None


@contextmanager
def opened(path: Path, cluster: int | None, warn: Warn) -> Iterator[sqlite3.Connection]:
    """Yield an access point's ledger. Other sources are merged into a temporary one, of only `cluster` if given."""
    source = open_ledger(path)
    if isinstance(source, accounts.Accounts):
        with accounts.FORMAT.reading(path) as database:
            yield database
        return
    arrivals = map(reports.of_record, source.ended(cluster)) if source else _exported(path, warn)
    try:
        with closing(sqlite3.connect("")) as database:  # on disk once it outgrows the cache, and gone when closed
            accounts.FORMAT.migrate(database)
            accounts.take_in(database, (one for one in arrivals if cluster in (None, one.run["ClusterId"])))
            yield database
    except sqlite3.Error as error:
        raise Error(f"cannot merge the records of {path} in a temporary file: {error}; see TMPDIR") from None


def _exported(path: Path, warn: Warn) -> Iterator[Report]:
    if path.is_dir():
        folders = [entry for entry in exports.visible(path) if entry.is_dir(follow_symlinks=False)]
        owners = {0, path.stat().st_uid}
        with suppress(KeyError):
            owners.add(pwd.getpwnam("condor").pw_uid)
        for entry in folders:
            if reason := exports.distrust(entry, owners):
                warn(f"left out {entry.path}: {reason}")
            else:
                yield from _of_folder(Path(entry.path), owners, warn)
        yield from _of_folder(path, owners, warn)
        return
    try:
        yield from exports.read(path)
    except exports.Damaged as error:
        raise Error(f"{path} is neither a ledger nor a whole export: {error}") from None


def _of_folder(folder: Path, owners: set[int], warn: Warn) -> Iterator[Report]:
    done: set[str] = set()
    # A file that vanishes was merged into a larger one, which the next listing includes.
    while entries := [entry for entry in exports.visible(folder) if entry.name not in done]:
        for entry in entries:
            done.add(entry.name)
            try:
                if entry.is_dir(follow_symlinks=False):
                    continue
                if reason := exports.distrust(entry, owners):
                    raise exports.Damaged(reason)
                yield from exports.read(Path(entry.path))
            except FileNotFoundError:
                continue
            except (exports.Damaged, OSError) as error:
                warn(f"left out {entry.path}: {cause_of(error)}")
