"""One package for each batch scheduler. Its module `scheduler` has a class `SCHEDULER`, which is a `Plugin`."""

import importlib
from typing import TYPE_CHECKING, Protocol

from ..settings import config

if TYPE_CHECKING:  # the commands that only read a pool's ads must start quickly
    from ..core import Core, Handle, Node, Part, Scheduler, Verbs

    class Plugin(Scheduler, Protocol):
        """What the daemon needs of a scheduler, beyond what the core does."""

        parts: tuple[type[Part], ...]  # its own, which follow the core's
        stages: bool  # whether it transfers files for its jobs

        def verbs(self, handle: Handle) -> Verbs:
            """Return the verbs of its hooks."""

        async def attend(self, core: Core) -> None:
            """Do, for as long as the daemon runs, what the scheduler needs done unasked."""


def load(node: "Node") -> "Plugin":
    """Return the scheduler for which this host is set up."""
    plugin: Plugin = importlib.import_module(f".{config.scheduler()}.scheduler", __name__).SCHEDULER(node)
    return plugin
