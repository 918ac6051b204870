"""HTCondor as the daemon sees it; core/scheduler.py and schedulers/__init__.py describe each method."""

import signal
from collections.abc import Mapping
from functools import partial

from ... import paths
from ...core import Core, Entry, Handle, Node, Part, Run, Verbs, health
from ...errors import Error
from ...kernel import processes
from ...kernel.system import read_or_empty, replace_file, run_program
from ...settings import config
from . import admission, conflicts, job_verbs, journal_v1, node_conf, node_verbs
from .advertiser import Advertiser
from .staging import Staging
from .starter import STARTD, STARTER, Starter

_REPORTS_AN_UPDATE = 4  # a report only waits in the starter for its next update, so a few for each are enough


class HTCondor:
    parts: tuple[type[Part], ...] = (Starter, Staging)
    stages = True
    daemons: tuple[str, ...] = ("condor_master", STARTD, STARTER)

    def __init__(self, node: Node) -> None:
        self._node, self._unwritten = node, ""

    def verbs(self, handle: Handle) -> Verbs:
        launch: Verbs = {"launch": (partial(node_verbs.launch, handle), None)}
        return admission.VERBS | job_verbs.VERBS | node_verbs.VERBS | launch

    async def attend(self, core: Core) -> None:
        await Advertiser(core).keep_current()

    def configuration(self) -> config.Config:
        found, self._unwritten = config.load_htcondors(), ""
        if not node_conf.is_stale(found):
            return found
        try:
            health.refresh_installation()
        except Error as error:
            self._unwritten = f"cannot bring {paths.NODE_CONF} up to date: {error}"
        return config.load_htcondors()

    def supervisor_of(self, pid: int, uid: int, parent: int) -> int | None:
        return parent if processes.is_daemon(parent, STARTER) else None

    def conflicts(self) -> list[str]:
        return conflicts.find(self._node.config, self._node.settings) or [*filter(None, [self._unwritten])]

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


SCHEDULER = HTCondor
