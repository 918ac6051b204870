"""Writes ledgers' records to files in a shared folder, which any host can read without a lock.

Each ledger has a subfolder. A file holds the range of record numbers in its name, appears by an atomic rename, and
never changes. The names are the only record of what was exported, so a crash cannot leave the two out of step,
and a deleted file is written again.
"""

import contextlib
import gzip
import json
import os
import re
import socket
import stat
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import Error, explained
from ..kernel.system import SHARED_SCRATCH, replacing
from . import reports, series
from .accounts import Accounts
from .ledger import Ledger
from .reports import Report

FORMAT = "condor_docker_net export"
VERSION = 1
BLOCK = 500  # once this many records are complete, their small files are merged into one
_NAME = re.compile(r"([0-9]{12})-([0-9]{12})\.jsonl\.gz")
_SCRATCH_SECONDS = 600
_MAX_BYTES = 64 << 20  # unpacked; a full block with full series has 4 MB


class Damaged(Error):
    """An export file is corrupt or foreign, so reading it again will not help."""


def line_of(record: Report) -> dict[str, object]:
    of_node = {"run_id": record.run_id, "series": record.series} if record.source == reports.NODE else {}
    return {"source": record.source, "run": record.run, **of_node}


def encode(records: Sequence[Report]) -> bytes:
    lines: list[dict[str, object]] = [{"format": FORMAT, "version": VERSION, "records": len(records)}]
    lines += map(line_of, records)
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    return gzip.compress(text.encode(), compresslevel=6, mtime=0)


def decode(content: bytes) -> list[Report]:
    """Return all records of an export file, or raise Damaged. gzip's checksum and the count reveal truncation."""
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
        return [report_of(line) for line in lines]
    except (zlib.error, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Damaged("it is damaged, or not an export of condor_docker_net") from None
    except Error as error:
        raise Damaged(str(error)) from None


def report_of(line: Any) -> Report:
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
    """List a folder by name, without lost+found and dot files, which a writer or NFS has not finished with."""
    with os.scandir(folder) as entries:
        shown = (entry for entry in entries if not entry.name.startswith(".") and entry.name != "lost+found")
        return sorted(shown, key=lambda entry: entry.name)


def distrust(entry: os.DirEntry[str], owners: set[int]) -> str | None:
    """Return why an entry cannot be trusted, or None. This stops users from forging records in an open folder."""
    status = entry.stat(follow_symlinks=False)
    if not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode):
        return "it is neither a plain file nor a folder"
    if status.st_uid not in owners:
        return f"it belongs to uid {status.st_uid}, not to root, HTCondor or the owner of the shared folder"
    return None


def export(source: Ledger | Accounts, shared: Path) -> tuple[Path, int]:
    """Write the ledger's missing records to its subfolder. Return that folder and the number of new records."""
    name, numbers = source.extent()
    folder = shared / f"{socket.gethostname()}-{name}"
    with explained(f"cannot export to {folder}"):
        _make(folder, source.path)
        present = _listing(folder)
        # A concurrent export may have written newer records, so read the extent again before complaining.
        if present and max(piece.stop for piece in present) > source.extent()[1].stop:
            raise Error(f"{folder} has later records than {source.path}; if that is a backup, rename the folder")
        news = 0
        for piece, fresh in _missing(numbers, present):
            records = source.reports(piece)
            with replacing(folder / _name(piece), 0o644, durably=True, shared=True) as file:
                file.write(encode(records))
            present.append(piece)
            news += len(records) if piece == fresh else len(source.reports(fresh))
        for piece in _superfluous(numbers, present):
            (folder / _name(piece)).unlink(missing_ok=True)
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
    """Return the ranges of the folder's export files, and delete old temporary files that a crash left."""
    pieces = []
    for name in os.listdir(folder):
        if match := _NAME.fullmatch(name):
            pieces.append(range(int(match[1]), int(match[2]) + 1))
        elif name.startswith(SHARED_SCRATCH):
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
    """Group the ranges by block, sorted by their start and then longest first."""
    blocks = defaultdict(list)
    for piece in sorted(set(pieces), key=lambda piece: (piece.start, -piece.stop)):
        blocks[_block(piece.start)].append(piece)
    return blocks


def _missing(numbers: range, present: Sequence[range]) -> Iterator[tuple[range, range]]:
    """Yield the range of each file to write, with the part of that range that has not been exported yet."""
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
    """Yield the files to delete: those that another file covers, and those whose whole block has been pruned."""
    for block, pieces in _by_block(present).items():
        reached = 0
        for piece in pieces:
            if piece.stop <= reached or min(block.stop, numbers.stop) <= numbers.start >= piece.stop:
                yield piece
            reached = max(reached, piece.stop)
