"""What all runs share: the configuration, the node's findings, the journal and the supervised tasks."""

import asyncio
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar, cast

from ..cgroups.layout import Layout
from ..settings.config import Config
from ..settings.knobs import Settings
from .failed_starts import FailedStarts
from .findings import Findings
from .journal import Journal
from .tasks import Tasks

T = TypeVar("T")


class Node:
    def __init__(self, layout: Layout, journal: Path) -> None:
        self.config, self.settings = Config(), Settings()  # empty until the configuration has been read
        self.config_lock = asyncio.Lock()  # held while it is read, so that a new job gets the new settings
        self.problems = Findings()  # these keep new jobs away
        self.warnings = Findings()
        self.tasks = Tasks(self.warnings)
        self.journal = Journal(journal)
        self.failed_starts = FailedStarts()
        self.layout = layout
        self.cgroup_bases: set[PurePosixPath] = set()  # where parent cgroups have been made, for the sweep
        self._shared: dict[object, Any] = {}

    def shared(self, kind: Callable[["Node"], T]) -> T:
        """Return the node's one instance of a class. Parts keep there what is common to all their runs."""
        if kind not in self._shared:
            self._shared[kind] = kind(self)
        return cast(T, self._shared[kind])
