"""Ledgers' records as files in a shared folder, which any host can read without a lock.

Each ledger has a folder of its own there. A file holds the records whose numbers its name gives, appears whole
by a rename, and never changes. The names are the only bookmark: no crash can leave bookmark and files at odds,
and a file that is deleted is written again.
"""

import contextlib
import gzip
import json
import os
import re
import socket
import stat
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from ..errors import Error
from . import reports, series
from .reports import Report

FORMAT = "condor_docker_net export"
VERSION = 1
BLOCK = 500  # the small files of this many numbers become one
_NAME = re.compile(r"([0-9]{12})-([0-9]{12})\.jsonl\.gz")
_SCRATCH = ".writing-"
_SCRATCH_SECONDS = 600
_MAX_BYTES = 64 << 20  # unpacked; a full block with full series has 4 MB


class Source(Protocol):
    path: Path

    def extent(self) -> tuple[str, range]: ...
    def reports(self, numbers: range) -> list[Report]: ...


class Damaged(Error):
    """The file will never be readable as it is."""


def encode(records: Sequence[Report]) -> bytes:
    lines: list[dict[str, object]] = [{"format": FORMAT, "version": VERSION, "records": len(records)}]
    for record in records:
        lines.append({"source": record.source, "run": record.run})
        if record.source == reports.NODE:
            lines[-1] |= {"run_id": record.run_id, "series": record.series}
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    return gzip.compress(text.encode(), compresslevel=6, mtime=0)


def decode(content: bytes) -> list[Report]:
    """All of a file's records or none: gzip's checksum and the count show any tear."""
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 16)
    try:
        text = unpacker.decompress(content, _MAX_BYTES)
        if not unpacker.eof or unpacker.unused_data:
            raise Damaged("it is torn")
        header, *lines = (json.loads(line) for line in text.splitlines())
        if header["format"] != FORMAT:
            raise ValueError
        if header["version"] != VERSION:
            raise Damaged(f"it has version {header['version']!r}, and this release knows {VERSION}; upgrade")
        if header["records"] != len(lines):
            raise Damaged("it is torn")
        return [_report(line) for line in lines]
    except (zlib.error, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Damaged("it is damaged, or not an export of condor_docker_net") from None
    except Error as error:
        raise Damaged(str(error)) from None


def _report(line: Any) -> Report:
    if line["source"] == reports.AD:
        return reports.checked(reports.AD, line["run"])
    points = line["series"]
    shaped = all(len(point) == series.WIDTH and all(type(n) is int and n >= 0 for n in point) for point in points)
    if line["source"] != reports.NODE or not shaped or not re.fullmatch(r"[\w-]{1,64}", line["run_id"], re.ASCII):
        raise ValueError
    return reports.checked(reports.NODE, line["run"], line["run_id"], points)


def read(path: Path) -> list[Report]:
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise Damaged("it is not a plain file")
        return decode(file.read(_MAX_BYTES))


def visible(folder: Path) -> list[os.DirEntry[str]]:
    """A dot file is one that its writer, or NFS, has not finished with."""
    with os.scandir(folder) as entries:
        shown = (entry for entry in entries if not entry.name.startswith(".") and entry.name != "lost+found")
        return sorted(shown, key=lambda entry: entry.name)


def distrust(entry: os.DirEntry[str], owners: set[int]) -> str | None:
    """Why an entry cannot be a ledger's. In a folder that all may write to, a user could else forge records."""
    status = entry.stat(follow_symlinks=False)
    if not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode):
        return "it is neither a plain file nor a folder"
    if status.st_uid not in owners:
        return f"it belongs to uid {status.st_uid}, not to root, HTCondor or the owner of the shared folder"
    return None


def export(source: Source, shared: Path) -> tuple[Path, int]:
    """Bring the source's folder up to date. Returns that folder, and how many records are new there."""
    name, numbers = source.extent()
    folder = shared / f"{socket.gethostname()}-{name}"
    try:
        _make(folder, source.path)
        present = _listing(folder)
        # Another export may have overtaken us, so look again before calling the ledger old.
        if present and max(piece.stop for piece in present) > source.extent()[1].stop:
            raise Error(f"{folder} has later records than {source.path}; if that is a backup, rename the folder")
        news = 0
        for piece, fresh in _missing(numbers, present):
            records = source.reports(piece)
            _write(folder, piece, encode(records))
            present.append(piece)
            news += len(records) if piece == fresh else len(source.reports(fresh))
        for piece in _superfluous(numbers, present):
            (folder / _name(piece)).unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot export to {folder}: {error.strerror}") from None
    return folder, news


def _make(folder: Path, ledger: Path) -> None:
    try:
        folder.mkdir()
    except FileExistsError:
        if folder.is_symlink():
            raise Error(f"cannot export to {folder}: it is a symbolic link") from None
        return
    folder.chmod(0o755)
    with contextlib.suppress(PermissionError):  # so that the ledger's own service can carry on after root
        os.chown(folder, ledger.stat().st_uid, -1, follow_symlinks=False)


def _listing(folder: Path) -> list[range]:
    """Also clears away what a crash left."""
    pieces = []
    for name in os.listdir(folder):
        if match := _NAME.fullmatch(name):
            pieces.append(range(int(match[1]), int(match[2]) + 1))
        elif name.startswith(_SCRATCH):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - (folder / name).stat().st_mtime > _SCRATCH_SECONDS:
                    (folder / name).unlink()
    return pieces


def _name(piece: range) -> str:
    return f"{piece.start:012}-{piece.stop - 1:012}.jsonl.gz"


def _block(number: int) -> range:
    first = (number - 1) // BLOCK * BLOCK + 1
    return range(first, first + BLOCK)


def _by_block(pieces: Sequence[range]) -> dict[range, list[range]]:
    """Of two that begin alike, the longer comes first."""
    blocks = defaultdict(list)
    for piece in sorted(set(pieces), key=lambda piece: (piece.start, -piece.stop)):
        blocks[_block(piece.start)].append(piece)
    return blocks


def _missing(numbers: range, present: Sequence[range]) -> Iterator[tuple[range, range]]:
    """Each file to write, and the part of it that is not there yet."""
    blocks = _by_block(present)
    for first in range(_block(numbers.start).start, numbers.stop, BLOCK) if numbers else ():
        block, reached = _block(first), first
        for piece in blocks.get(block, ()):
            reached = max(reached, piece.stop) if piece.start <= reached else reached
        if block.stop <= numbers.stop:
            if block not in blocks.get(block, ()):
                yield block, range(reached, block.stop)
        elif reached < numbers.stop:
            yield range(reached, numbers.stop), range(reached, numbers.stop)


def _superfluous(numbers: range, present: Sequence[range]) -> Iterator[range]:
    """Files that another covers, and blocks of which the ledger retains nothing."""
    for block, pieces in _by_block(present).items():
        reached = 0
        for piece in pieces:
            if piece.stop <= reached or min(block.stop, numbers.stop) <= numbers.start >= piece.stop:
                yield piece
            reached = max(reached, piece.stop)


def _write(folder: Path, piece: range, content: bytes) -> None:
    with replacing(folder / _name(piece)) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Any]:
    """A binary file that takes the name, durably, only once it is whole."""
    descriptor, scratch = tempfile.mkstemp(prefix=_SCRATCH, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, 0o644)
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(scratch, path)
    except BaseException:
        os.unlink(scratch)
        raise
    directory = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
