"""Which run has which NAT address, for the connection log."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import ip_address

from ...values import Job
from ..run import Run

_LINGER_SECONDS = 10


@dataclass
class Holder:
    run_id: str
    job: Job
    started: float
    connections: int = 0


def _addresses(run: Run) -> list[bytes]:
    texts = (run.link.address, run.link.address6) if run.link and run.mode == "nat" else ()
    return [ip_address(text).packed for text in texts if text]


class Holders:
    def __init__(self) -> None:
        self.by_address: dict[bytes, Holder] = {}
        self.before_reuse: Callable[[], object] = lambda: None  # the last moment to read an old holder's events

    def add(self, run: Run) -> None:
        addresses = _addresses(run)
        if not self.by_address.keys().isdisjoint(addresses):
            self.before_reuse()
        self.by_address |= dict.fromkeys(addresses, Holder(run.id, run.job, run.started))

    def retire(self, run: Run) -> None:
        """It is remembered a little longer, since its last events may still be queued."""
        for address in _addresses(run):
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._forget, address, run.id)

    def _forget(self, address: bytes, run_id: str) -> None:
        if (holder := self.by_address.get(address)) and holder.run_id == run_id:
            del self.by_address[address]
