"""Keeps the access point's throttles, and takes changes to them from those with HTCondor's administrator right.

The right is proved by a key that only condor_fetchlog can read, so the schedd itself decides who has it. A request
and its answer are each a line of JSON on a Unix socket.
"""

import contextlib
import json
import secrets
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from cattrs import BaseValidationError

from ..errors import Error, explained
from ..kernel.system import read_or_empty, replace_file, run_program
from ..logs import log
from ..schedulers.htcondor.pool_ads import CONVERTER
from ..schedulers.htcondor.throttles import MAX_THROTTLES, Rule

SUBSYSTEM = "DOCKERNETTHROTTLE"  # condor_fetchlog fetches the file in the knob of this name and _LOG
KEY_FILE, SOCKET = "DockerNetThrottleKey", "DockerNetThrottle.sock"  # in LOCK
_KEY_SECONDS = 60
_TIMEOUT_SECONDS = 30
_MAX_THREADS = 64
_MAX_REQUEST = 1 << 14
VERSION = 1


@dataclass(frozen=True)
class Book:
    version: int = VERSION
    last_number: int = 0
    rules: list[Rule] = field(default_factory=list)


@dataclass(frozen=True)
class Change:
    key: str
    rule: Rule  # which replaces the one with its constraint and class
    lifts: bool = False  # only remove that one, or without a class all with its constraint


def book_path(ledger: Path) -> Path:
    return ledger.with_name("throttles.json")


def read(path: Path) -> Book:
    """Return the stored throttles that have not expired."""
    try:
        book = CONVERTER.loads(path.read_bytes(), Book)
    except FileNotFoundError:
        return Book()
    except (OSError, ValueError, TypeError, BaseValidationError) as error:
        raise Error(f"cannot read the throttles in {path} ({error}); mend or remove that file") from None
    if book.version != VERSION:
        raise Error(f"{path} has version {book.version}, and this release knows only {VERSION}")
    return replace(book, rules=[rule for rule in book.rules if not rule.is_over(time.time())])


def changed(book: Book, change: Change) -> Book:
    new = change.rule
    classes = (
        {rule.traffic_class for rule in book.rules} if change.lifts and not new.traffic_class else {new.traffic_class}
    )
    kept = [rule for rule in book.rules if rule.constraint != new.constraint or rule.traffic_class not in classes]
    if change.lifts:
        if kept == book.rules:
            raise Error(f"there is no such throttle for {new.subject}; see throttle --pool --list")
        return replace(book, rules=kept)
    if len(kept) >= MAX_THROTTLES:
        raise Error(f"there can be {MAX_THROTTLES} throttles at most; lift one, or join several in a --constraint")
    return Book(VERSION, book.last_number + 1, [*kept, replace(new, number=book.last_number + 1)])


class Desk:
    def __init__(self, path: Path, folder: Path) -> None:
        self.path, self.has_news = path, threading.Event()
        self._folder, self._lock = folder, threading.Lock()
        self._keys: list[str] = []  # the present one, and the one before

    def serve(self, check: Callable[[Rule], list[str]]) -> None:
        """Answer requests for ever. `check` returns warnings about a new throttle, or raises an Error."""
        desk = self

        class Handler(socketserver.StreamRequestHandler):
            timeout = _TIMEOUT_SECONDS

            def handle(self) -> None:
                with contextlib.suppress(OSError):
                    self.wfile.write(
                        json.dumps(desk._answer(self.rfile.readline(_MAX_REQUEST), check)).encode() + b"\n"
                    )

        class Server(socketserver.ThreadingUnixStreamServer):
            def verify_request(self, request: object, client_address: object) -> bool:
                return threading.active_count() < _MAX_THREADS  # any user may connect

        with explained(f"cannot take throttles on {self._folder / SOCKET}"):
            (self._folder / SOCKET).unlink(missing_ok=True)
            with Server(str(self._folder / SOCKET), Handler) as server:
                (self._folder / SOCKET).chmod(0o666)
                server.daemon_threads, server.timeout, renewed = True, _KEY_SECONDS, -float("inf")
                while True:
                    if time.monotonic() - renewed >= _KEY_SECONDS:  # so that a right that is taken away soon ends
                        self._keys, renewed = [secrets.token_hex(16), *self._keys[:1]], time.monotonic()
                        replace_file(self._folder / KEY_FILE, self._keys[0].encode(), 0o600)
                    server.handle_request()

    def _answer(self, line: bytes, check: Callable[[Rule], list[str]]) -> tuple[str | None, list[str]]:
        """Return the failure, or else the warnings."""
        try:
            change = CONVERTER.loads(line, Change)
            if not any(secrets.compare_digest(change.key.encode(errors="replace"), key.encode()) for key in self._keys):
                raise Error("the key is wrong or too old")
            warnings = [] if change.lifts else check(change.rule)
            with self._lock, explained(f"cannot write {self.path}"):
                replace_file(self.path, CONVERTER.dumps(changed(read(self.path), change)).encode(), 0o644, durably=True)
        except (Error, ValueError, TypeError, BaseValidationError) as error:
            return str(error), []
        log.info("%s: %a", "a throttle is lifted" if change.lifts else "a throttle is set", change.rule)
        self.has_news.set()
        return None, warnings


def ask(folder: Path, address_file: str, rule: Rule, *, lifts: bool) -> list[str]:
    """Have the service on this host make a change. Returns its warnings, or raises an Error."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.settimeout(_TIMEOUT_SECONDS)
            connection.connect(str(folder / SOCKET))
            key = _fetch_key(address_file)
            connection.sendall(CONVERTER.dumps(Change(key, rule, lifts)).encode() + b"\n")
            failure, warnings = json.loads(connection.makefile("rb").readline())
        except (OSError, ValueError) as error:
            raise Error(f"the access point's service does not answer ({error}); run condor_docker_net doctor") from None
    if failure:
        raise Error(failure)
    return list(warnings)


def _fetch_key(address_file: str) -> str:
    """Ask the local schedd by its address, which needs neither the collector nor DNS."""
    if not (schedd := read_or_empty(address_file).decode(errors="replace").partition("\n")[0]):
        raise Error("a throttle needs a running schedd")
    try:
        return run_program("condor_fetchlog", "-schedd", schedd, SUBSYSTEM, timeout=_TIMEOUT_SECONDS / 2).strip()
    except Error as error:
        raise Error(f"a throttle needs a running schedd, and you in its ALLOW_ADMINISTRATOR ({error})") from None
