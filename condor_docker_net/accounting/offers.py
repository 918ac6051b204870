"""Chooses the records that a node offers to an access point, and tells the access point how far it has got.

The access point keeps a bookmark for each node, in the transaction that stores the node's records. The node keeps
nothing: it offers whatever follows the bookmark. So either ledger may be restored from a backup, or replaced.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import Error
from . import exports, reports
from .ledger import Ledger
from .reports import Report

# Estimates of packed bytes. The newest records have room of their own, so that a backlog does not delay them.
_OLDEST_BYTES, _NEWEST_BYTES = 48_000, 16_000
_RECORD_BYTES, _POINT_BYTES = 200, 25


@dataclass(frozen=True)
class Bookmark:
    """A record in a node's ledger. The run id tells whether the number still means the same record."""

    number: int = 0
    run_id: str = ""

    def __str__(self) -> str:
        return f"{self.number}:{self.run_id}"

    @classmethod
    def parse(cls, text: object) -> "Bookmark":
        match = re.fullmatch(r"([0-9]{1,18}):([\w-]{1,64})", str(text), re.ASCII)
        return cls(int(match[1]), match[2]) if match else cls()


@dataclass(frozen=True)
class Offer:
    after: int  # `oldest` begins with the first record after this number, and leaves none out
    oldest: list[tuple[int, Report]]  # with their numbers
    newest: list[Report]  # empty unless more records wait than `oldest` has room for

    def encode(self) -> dict[str, object]:
        oldest = [[number, exports.line_of(report)] for number, report in self.oldest]
        return {"after": self.after, "oldest": oldest, "newest": list(map(exports.line_of, self.newest))}

    @classmethod
    def decode(cls, value: Any) -> "Offer":
        """Raises a ValueError unless the value is a whole offer, of a node's records only."""
        try:
            oldest = [(int(number), exports.report_of(line)) for number, line in value["oldest"]]
            offer = cls(int(value["after"]), oldest, list(map(exports.report_of, value["newest"])))
        except (LookupError, TypeError, AttributeError, OverflowError, Error) as error:
            raise ValueError(f"it is malformed: {error}") from None
        if any(report.source != reports.NODE for report in (*(report for _, report in oldest), *offer.newest)):
            raise ValueError("it has a job ad, which no node can vouch for")
        return offer

    def news(self, bookmark: Bookmark) -> list[Report]:
        """Return the records that an access point with this bookmark may lack."""
        marks = [Bookmark(number, report.run_id) for number, report in self.oldest]
        known = marks.index(bookmark) + 1 if bookmark in marks else 0
        return [report for _, report in self.oldest[known:]] + self.newest

    def advance(self, bookmark: Bookmark, deferred: set[str]) -> Bookmark:
        """Return the bookmark once the offer has been taken, except for the runs whose ids are `deferred`."""
        if self.after <= bookmark.number:  # else our ledger is a backup, and the node has yet to hear of that
            for number, report in self.oldest:
                if report.run_id in deferred:
                    break
                bookmark = Bookmark(number, report.run_id)
        return bookmark


class Offerer:
    """Makes a node's offers to one access point. `prefix` begins the global id of each of that one's jobs."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._searched = Bookmark(), Bookmark()  # none of its records is after the first and up to the second

    def offer(self, ledger: Ledger, bookmark: Bookmark) -> Offer | None:
        after = bookmark.number if _is_in(ledger, bookmark) else 0
        known, end = self._searched
        start = end.number if known == bookmark and _is_in(ledger, end) else after
        last = Bookmark(*ledger.last())
        oldest = list(_up_to(_OLDEST_BYTES, ledger.following(start, self._prefix)))
        if not oldest:
            self._searched = bookmark, last
            return None
        newest = _up_to(_NEWEST_BYTES, ledger.following(oldest[-1][0], self._prefix, newest_first=True))
        return Offer(after, oldest, [report for _, report in newest])


def _is_in(ledger: Ledger, bookmark: Bookmark) -> bool:
    return ledger.run_id(bookmark.number) == bookmark.run_id


def _up_to(room: int, records: Iterable[tuple[int, Report]]) -> Iterator[tuple[int, Report]]:
    for number, report in records:
        yield number, report
        if (room := room - _RECORD_BYTES - _POINT_BYTES * len(report.series)) <= 0:
            return
