"""What a round of ingest did."""

from dataclasses import dataclass, field


@dataclass
class Outcome:
    records: int = 0  # those that were news to the ledger
    set_aside: list[str] = field(default_factory=list)  # a sentence for each file
    unfinished: bool = False  # another round has more to do
