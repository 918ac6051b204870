"""Shared code for our SQLite files: application id, migrations, durable transactions, and errors naming the file."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from ..errors import Error, explained

_MAGIC = b"SQLite format 3\0"


@dataclass(frozen=True)
class Format:
    title: str
    knob: str
    application_id: int
    # A released migration is never edited. The schema's version, in user_version, is the number applied.
    migrations: tuple[tuple[str, ...], ...]
    public: bool = False
    patience: float = 2  # seconds to wait for another writer

    @contextmanager
    def writing(self, path: Path) -> Iterator[sqlite3.Connection]:
        """Yield a connection in one durable transaction. Each reopens the path, so a moved file is not written to."""
        with explained(f"cannot write the {self.title} {path}", also=sqlite3.Error):
            self._create(path)
            with closing(sqlite3.connect(path, timeout=self.patience, isolation_level=None)) as database:
                self._check(database, path)
                # With a write-ahead log, a long query does not block writers.
                database.execute("PRAGMA journal_mode = WAL")
                database.execute("PRAGMA synchronous = FULL")
                try:
                    database.execute("BEGIN IMMEDIATE")
                    self.migrate(database)
                    yield database
                    database.execute("COMMIT")
                finally:
                    if self.public:
                        _close_leaving_log(database, path)

    @contextmanager
    def reading(self, path: Path) -> Iterator[sqlite3.Connection]:
        """Yield a read-only connection with a consistent view. It needs only permission to read the file."""
        with explained(f"cannot read the {self.title} {path}", also=sqlite3.Error):
            path.stat()
            # A copied database has no write-ahead log, and SQLite refuses to read it where it cannot create one.
            is_copy = not Path(f"{path}-wal").exists() and not os.access(path.parent, os.W_OK)
            with closing(_connect_read_only(path, "&immutable=1" * is_copy)) as database:
                database.execute("BEGIN")
                if self._check(database, path) < len(self.migrations):
                    raise Error(f"the {self.title} {path} is not ready: it is empty, or awaits an upgrade")
                yield database

    def upgrade(self, path: Path) -> None:
        """Migrate a file that an earlier release wrote. One that is current is only read."""
        try:
            with self.reading(path):
                pass
        except Error:
            with self.writing(path):
                pass

    def migrate(self, database: sqlite3.Connection) -> None:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        for number, statements in enumerate(self.migrations[version:], version + 1):
            marks = f"PRAGMA application_id = {self.application_id}", f"PRAGMA user_version = {number}"
            for statement in (*statements, *marks):
                database.execute(statement)

    def holds(self, path: Path) -> bool:
        """Return whether the file has this format. Not for a file open in this process: closing it drops our locks."""
        with open(path, "rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                return False
        with suppress(Error), self.reading(path):
            return True
        with open(path, "rb") as file:  # it may be newer or damaged, which is reported when it is opened
            return file.read(72)[68:] == self.application_id.to_bytes(4)

    def _create(self, path: Path) -> None:
        if not path.exists():
            # Whoever can read a database can also lock it, so only the one that is for users is public.
            path.parent.mkdir(mode=0o755 if self.public else 0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600)
            if self.public:
                path.chmod(0o644)

    def _check(self, database: sqlite3.Connection, path: Path) -> int:
        (application,) = database.execute("PRAGMA application_id").fetchone()
        if application != self.application_id and database.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise Error(f"{path} is another program's database; point {self.knob} elsewhere")
        version: int = database.execute("PRAGMA user_version").fetchone()[0]
        if version > (known := len(self.migrations)):
            raise Error(f"the {self.title} {path} has version {version}, and this release knows {known}; upgrade")
        return version


def _connect_read_only(path: Path, options: str = "") -> sqlite3.Connection:
    uri = f"file://{quote(bytes(path.absolute()))}?mode=ro{options}"  # `as_uri` would import a whole HTTP client
    return sqlite3.connect(uri, uri=True, isolation_level=None)


def _close_leaving_log(database: sqlite3.Connection, path: Path) -> None:
    """Close a database but keep its -wal and -shm files, which readers need and cannot create.

    SQLite deletes them when the last connection closes and can write, so a read-only connection closes last.
    """
    with suppress(sqlite3.Error):
        database.rollback()
        database.execute("PRAGMA busy_timeout = 0")
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with suppress(sqlite3.Error), closing(_connect_read_only(path)) as last:
        last.execute("PRAGMA user_version").fetchone()
        database.close()


def insert(table: str, row: dict[str, object]) -> str:
    """Return the `INTO ... VALUES ...` part of an INSERT, with a named parameter for each of the row's columns."""
    return f"INTO {table} ({', '.join(row)}) VALUES ({', '.join(':' + column for column in row)})"
