"""What the core asks of a batch scheduler. In turn the scheduler's verbs admit, start and end runs."""

from collections.abc import Mapping
from typing import Protocol

from ..settings.config import Config
from .journal import Entry
from .run import Run


class Scheduler(Protocol):
    daemons: tuple[str, ...]  # all its programs on a node, which no job may adopt

    def configuration(self) -> Config:
        """Read the node's configuration, or raise an Error. This runs in a thread."""

    def supervisor_of(self, pid: int, uid: int, parent: int) -> int | None:
        """Return the job's supervisor for which a process speaks, if any. A scheduler runs one for each job."""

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
