"""Grid Engine as the daemon sees it; core/scheduler.py and schedulers/__init__.py describe each method."""

import asyncio
import contextlib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ... import paths
from ...cgroups.layout import OWN_BASE
from ...core import Core, Entry, Handle, Node, NodeNetwork, Part, Run, Verbs, Verdict, health
from ...errors import Error, explained
from ...kernel.system import read_small, replace_file
from ...settings import config, knobs
from . import verbs
from .hooks import site
from .shepherd import KILL, Shepherd

# Grid Engine's own commands, in a job or calling to one, know a host by its address. So jobs wear the node's.
DEFAULTS = {"DOCKER_NET_CONTAINERS": "true", "DOCKER_NET_DEFAULT_MODE": "node"}
_WATCH_SECONDS, _RETRY_SECONDS = 2, 30


def configuration() -> config.Config:
    found = config.load_standalone()
    return replace(found, site=found.site | {name: found.site.get(name) or value for name, value in DEFAULTS.items()})


def unsupported(settings: knobs.Settings) -> list[str]:
    names = [*(knobs.DEVICE_PREFIX + name for name in settings.devices), *["DOCKER_NET_OPT_IN"] * settings.opt_in]
    return [f"{name} works only under HTCondor; remove it" for name in names]


class GridEngine:
    parts: tuple[type[Part], ...] = (Shepherd,)
    stages = False
    daemons: tuple[str, ...] = ("sge_qmaster", "sge_execd", "sge_shepherd")

    def __init__(self, node: Node) -> None:
        self._node, self._stamps = node, _stamps()
        node.cgroup_bases.add(PurePosixPath("/", OWN_BASE))
        node.shared(NodeNetwork).jobs_call_as_node = True  # qmaster and qrsh refuse an address that has no name

    def verbs(self, handle: Handle) -> Verbs:
        return verbs.VERBS

    async def attend(self, core: Core) -> None:
        """Read the knobs again when their files change, since Grid Engine has no command for that."""
        offered = None  # the knobs may have changed while no daemon ran
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if await asyncio.to_thread(_stamps) != self._stamps:
                await health.reload(core)
            if offered != (wanted := self._bandwidth_knobs()) and "configuration" not in self._node.problems:
                try:
                    await asyncio.to_thread(health.refresh_installation)
                    offered = wanted
                    self._node.warnings.set("bandwidth", None)
                except Error as error:
                    self._node.warnings.set("bandwidth", f"cannot yet offer the bandwidth that the knobs give: {error}")
                    await asyncio.sleep(_RETRY_SECONDS)

    def _bandwidth_knobs(self) -> list[str | None]:
        return [self._node.config.site.get(knobs.PREFIX + name) for name in ("NODE_BANDWIDTH", "NODE_LIMIT")]

    def configuration(self) -> config.Config:
        self._stamps, found = _stamps(), configuration()
        with explained("cannot tell the hooks of the knobs in", site.PATH):
            known = site.load()
            if (wanted := knobs.read(found.site)[0].runs_without_daemon) != known.runs_on_failure:
                replace_file(Path(site.PATH), known._replace(runs_on_failure=wanted).encode(), 0o644)
        return found

    def supervisor_of(self, pid: int, uid: int, parent: int) -> int | None:
        """The wrapper and its child ask as root, and have one name until the child becomes the shepherd."""
        wrappers = (each for each in (parent, pid) if read_small(f"/proc/{each}/comm") == site.WRAPPER_NAME + "\n")
        return next(wrappers, None) if uid == 0 else None

    def conflicts(self) -> list[str]:
        return unsupported(self._node.settings)

    def report_seconds(self) -> float:
        return 60  # nothing is reported, but that is also how often the parts inspect the job

    async def publish(self, run: Run) -> None:
        """execd samples a running job itself, and the wrapper fetches the final totals. So only a hold is left."""
        if run.state.failure and run.state.failure.verdict is Verdict.HOLD:
            self.requeue(run)

    def requeue(self, run: Run) -> None:
        """Kill the job. Its wrapper learns why when it ends the run; one that is still starting knows already."""
        if run.state.failure and not run.state.failure.at_start and not run.is_over:
            run.spec.supervisor.send(KILL)

    def withdraw(self, offline: Mapping[str, Mapping[str, str]]) -> None:
        """There is nothing to withdraw, as `unsupported` refuses all devices."""

    def upgrade(self, entry: Entry) -> Entry:
        raise Error("it has version 1, which only HTCondor's jobs have")


def _stamps() -> set[tuple[str, int, int]]:
    stamps = set()
    for path in paths.CONFIG_DIR.glob("*"):
        with contextlib.suppress(OSError):
            stamps.add((path.name, (status := os.stat(path)).st_ctime_ns, status.st_size))
    return stamps


SCHEDULER = GridEngine
