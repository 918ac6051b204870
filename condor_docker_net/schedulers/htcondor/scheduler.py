"""HTCondor as the core sees it; core/scheduler.py describes each method."""

import signal
from collections.abc import Mapping

from ... import paths
from ...core import Entry, Node, Run
from ...kernel.system import read_or_empty, replace_file, run_program
from . import conflicts, journal_v1
from .starter import Starter

STARTER, STARTD = "condor_starter", "condor_startd"
_REPORTS_AN_UPDATE = 4  # a report only waits in the starter for its next update, so a few for each are enough


class HTCondor:
    supervisor = STARTER
    daemons: tuple[str, ...] = ("condor_master", STARTD, STARTER)

    def __init__(self, node: Node) -> None:
        self._node = node

    def conflicts(self) -> list[str]:
        return conflicts.find(self._node.config, self._node.settings)

    def report_seconds(self) -> float:
        return self._node.config.starter_interval / _REPORTS_AN_UPDATE

    async def publish(self, run: Run) -> None:
        await run.part(Starter).publish()

    def requeue(self, run: Run) -> None:
        """Have the starter shut down fast. A container that is refused at its start goes back when Docker fails."""
        if not (run.spec.is_container and run.state.failure and run.state.failure.at_start):
            run.spec.supervisor.send(signal.SIGQUIT)

    def withdraw(self, offline: Mapping[str, Mapping[str, str]]) -> None:
        """Write a file that our drop-in includes, and have the startd read it."""
        knobs = ((f"OFFLINE_MACHINE_RESOURCE_{name}", ", ".join(ids)) for name, ids in offline.items())
        text = "".join(f"{knob} = $({knob}) {ids}\n" for knob, ids in knobs).encode()
        if text != read_or_empty(str(paths.OFFLINE)):
            replace_file(paths.OFFLINE, text, 0o644)
            run_program("condor_reconfig", "-startd")

    def upgrade(self, entry: Entry) -> Entry:
        return journal_v1.upgrade(entry["run"])
