"""What the daemon knows: its configuration, its runs, and what is wrong."""

import asyncio
import logging
from collections import Counter
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any
from weakref import WeakValueDictionary

from ..cgroups import naming, slices
from ..cgroups.layout import Layout, cgroups_of
from ..cgroups.parent import Parent
from ..condor.config import Config
from ..condor.knobs import Settings
from ..errors import Error
from ..network import namespaces
from ..network.firewall import Firewall
from ..network.uplink import Uplink
from .counting.holders import Holders
from .extensions.duties import Duties
from .run import Run

log = logging.getLogger(__name__)
_path = lru_cache(maxsize=4096)(PurePosixPath)  # making one, and its text, is dearer than reading a cgroup's file


class Findings:
    """What is wrong, by topic. Each change is logged once."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def set(self, topic: str, text: str | None) -> None:
        if text and text != self._texts.get(topic):
            log.error("%s", text)
            self._texts[topic] = text
        elif not text and (old := self._texts.pop(topic, None)):
            log.info("no longer: %s", old)

    def set_for(self, seconds: float, topic: str, text: str) -> None:
        """For what only the next job can show to be mended."""
        self.set(topic, text)
        if timer := self._timers.get(topic):
            timer.cancel()
        self._timers[topic] = asyncio.get_running_loop().call_later(seconds, self.set, topic, None)

    def __contains__(self, topic: str) -> bool:
        return topic in self._texts

    def texts(self) -> list[str]:
        return list(self._texts.values())


class Node:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.config = Config()
        self.settings = Settings()
        self.uplink = Uplink()
        self.firewall = Firewall()
        self.problems = Findings()  # these keep new jobs away
        self.warnings = Findings()

        self.runs: dict[str, Run] = {}
        self.by_starter: dict[int, Run] = {}  # only while the starter lives
        self.by_endpoint: dict[str, Run] = {}
        self.unreadable: set[str] = set()  # ids of runs whose journal we cannot read, and so leave alone
        self.by_cgroup: WeakValueDictionary[str, Run] = WeakValueDictionary()
        self.namespaces: WeakValueDictionary[tuple[int, int], Run] = WeakValueDictionary()
        self.duties: dict[str, Duties] = {}  # by run id
        self.unclaimed: set[str] = set()  # those whose runs ended with the last boot
        self.offline: dict[str, dict[str, str]] = {}  # by resource and device: why
        self.addresses: set[str] = set()
        self.holders = Holders()
        self.last_address: str | None = None
        self.last_bridged_address: str | None = None
        self.bridges: set[str] = set()  # that jobs have used
        self.used_slots: set[str] = set()
        self.cgroup_bases: set[PurePosixPath] = set()
        self.endings = 0
        self.probed = 0.0
        self.ended_totals: Counter[str] = Counter()  # for the metrics

        self.config_lock = asyncio.Lock()  # a job that starts after condor_reconfig waits for the new settings
        self.firewall_lock = asyncio.Lock()  # an older plan must not be applied after a newer one
        self.ledger_lock = asyncio.Lock()  # nor an open run be written after its final record
        self.docker_lock = asyncio.Lock()  # two first jobs would each make our Docker network
        self.adoption_lock = asyncio.Lock()  # two jobs would each find the same process free
        self.cleaners = ThreadPoolExecutor(32, "cleaner")  # deleting takes long; starting jobs have other threads
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def wants_ipv6(self) -> bool:
        return self.uplink.gives_ipv6(self.settings.ipv6)

    @property
    def bridge_works(self) -> bool:
        return "bridge" not in self.warnings

    def lent(self, resource: str) -> set[str]:
        loans = (loan for owed in self.duties.values() for loan in owed.loans)
        return {device for loan in loans if loan.asked and loan.resource == resource for device in loan.devices}

    def find(self, job: str) -> Run:
        """The running job that a person means by 12.0, 12 or a GlobalJobId."""
        name = job.strip()
        running = (run for run in self.runs.values() if run.ended is None)
        found = [
            run for run in running if name in (str(run.job), str(run.job.cluster), run.job.global_id, run.job.slot)
        ]
        if not found:
            raise Error(f"no job {name[:100]!r} is running on this node; see condor_docker_net status")
        if found[1:]:
            choices = ", ".join(f"{run.job.global_id} on {run.job.slot}" for run in found[:4])
            raise Error(f"{name} could mean {choices}; give the GlobalJobId or the slot")
        return found[0]

    def parent(self, run: Run) -> Parent:
        return Parent(self.layout, _path(run.cgroup))

    def adopted(self, run: Run) -> Parent:
        return Parent(self.layout, PurePosixPath(run.cgroup, naming.ADOPTED))

    def annexes(self, run: Run) -> list[Parent]:
        """Cgroups of the run's that are not below its parent."""
        return [Parent(self.layout, slices.path(run.adopted.slice))] if run.adopted.slice else []

    def run_of(self, pid: int) -> Run | None:
        """The run that a process is charged to."""
        cgroup = cgroups_of(pid)[self.layout.key("memory")]
        around = (self.by_cgroup.get(str(path)) for path in (cgroup, *cgroup.parents))
        return next((run for run in around if run and not run.cleaned), None)

    def note_cgroups(self, run: Run) -> None:
        self.by_cgroup.update({str(cgroup.path): run for cgroup in (self.parent(run), *self.annexes(run))})

    def note_namespace(self, run: Run) -> None:
        if namespaces.is_pinned(run.namespace):
            self.namespaces[namespaces.identity(run.namespace)] = run

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background step failed", exc_info=error)
