"""What the core asks of a batch scheduler. In turn the scheduler's verbs admit, start and end runs."""

from collections.abc import Mapping
from typing import Protocol

from .journal import Entry
from .run import Run


class Scheduler(Protocol):
    supervisor: str  # the program of which it runs one for each job
    daemons: tuple[str, ...]  # all its programs on a node, which no job may adopt

    def conflicts(self) -> list[str]:
        """Return where the configuration that has just been read keeps us from counting jobs."""

    def report_seconds(self) -> float:
        """Return the longest useful pause between two reports on a running job."""

    async def publish(self, run: Run) -> None:
        """Pass a run's figures on to the scheduler's account of the job, with any hold. Raises OSError if it cannot."""

    def requeue(self, run: Run) -> None:
        """Send a job back to the queue."""

    def withdraw(self, offline: Mapping[str, Mapping[str, str]]) -> None:
        """Stop offering these devices, by resource and id, and offer all others. This runs in a thread."""

    def upgrade(self, entry: Entry) -> Entry:
        """Turn a journal entry of version 1 into one of version 2."""
