"""What is owed to the admin's hooks and device plugins for a run.

This is on disk, unlike the journal, because a switch port or an FPGA must be given back after a power cut too.
"""

import asyncio
import contextlib
import json
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cattrs import BaseValidationError

from ... import admin_hooks, paths
from ...devices import Launch, Runtime
from ...errors import CannotServe, Error, explained
from ...kernel import children
from ...kernel.processes import Process
from ...kernel.system import replace_file
from ...logs import log
from ...values import Job
from .. import CONVERTER, Node, Part

VERSION = 1
NEW, UNDER_WAY, DONE = "new", "under way", "done"
_BOOT = Path("/proc/sys/kernel/random/boot_id")


@dataclass
class Loan:
    resource: str
    words: tuple[str, ...]  # the plugin and its arguments
    devices: tuple[str, ...]
    asked: bool = False  # `allocate` was called, and `release` has not ended


@dataclass
class Duties:
    run_id: str
    uid: int
    job: Job
    started: float
    ad: str
    hook_directory: str
    seconds: float  # for each hook, and each call of a plugin
    loans: list[Loan]
    runtime: Runtime = Runtime.VANILLA
    allocation: str = NEW
    docker_volumes: list[str] = field(default_factory=list)
    start_hooks: str = NEW
    environment: dict[str, str] = field(default_factory=dict)  # the hooks'
    finished_hooks: list[str] = field(default_factory=list)
    child: tuple[int, ...] = ()  # the pid and birth of the hook or plugin that is running
    boot: str = ""  # in which that child was born

    @property
    def launch(self) -> Launch:
        return Launch(self.run_id, self.uid, self.runtime, self.job, self.ad)

    @property
    def path(self) -> Path:
        return paths.DUTIES / f"{self.run_id}.json"

    async def save(self) -> None:
        def write(content: str) -> None:
            paths.DUTIES.parent.mkdir(mode=0o700, exist_ok=True)
            paths.DUTIES.mkdir(mode=0o700, exist_ok=True)
            replace_file(self.path, content.encode(), 0o600, durably=True)

        with explained(f"cannot write {self.path}"):
            await asyncio.to_thread(write, CONVERTER.dumps({"version": VERSION, "duties": self}))

    async def try_to_save(self) -> None:
        """Save, where a failure only means that a crash could make a hook or plugin run twice."""
        try:
            await self.save()
        except Error as error:
            log.warning("%s", error)

    async def run(
        self, argv: Sequence[str], stdin: bytes, environment: Mapping[str, str], unless: asyncio.Event | None = None
    ) -> children.Exit:
        """Run a hook or a plugin, and note its pid so that the next daemon can kill it."""

        async def note(pid: int) -> None:
            self.child, self.boot = tuple(Process.of(pid)), _BOOT.read_text()
            await self.try_to_save()

        return await children.run(argv, stdin, environment, self.seconds, note, unless)


def load() -> tuple[list[Duties], list[str]]:
    """Return the duties on disk, and a complaint for each file that cannot be read."""
    found, complaints = [], []
    for path in paths.DUTIES.glob("*.json"):
        try:
            document = json.loads(path.read_bytes())
            if document["version"] != VERSION:
                raise ValueError(f"version {document['version']}")
            found.append(CONVERTER.structure(document["duties"], Duties))
        except (ValueError, LookupError, TypeError, BaseValidationError, OSError) as error:
            complaints.append(f"cannot read {path} ({error!r}); undo that run's hooks and devices, and remove it")
    return found, complaints


class DutyBook(dict[str, Duties]):
    """The duties of all runs, by run id. Reading them kills any child that an earlier daemon was waiting for."""

    def __init__(self, node: Node) -> None:
        found, complaints = load()
        node.warnings.set("duties", "; ".join(complaints))
        for duties in found:
            self[duties.run_id] = duties
            if duties.child and duties.boot == _BOOT.read_text() and Process(*duties.child).is_alive:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(duties.child[0], signal.SIGKILL)

    def lent(self, resource: str) -> set[str]:
        loans = (loan for duties in self.values() for loan in duties.loans)
        return {device for loan in loans if loan.asked and loan.resource == resource for device in loan.devices}

    async def close(self, run_id: str) -> None:
        """Delete a run's duties, unless it still has a device."""
        if (duties := self.get(run_id)) and not any(loan.asked for loan in duties.loans):
            await asyncio.to_thread(duties.path.unlink, missing_ok=True)
            del self[run_id]


class DutyFile(Part):
    """Writes and deletes a run's duties. Most runs have none, and pay nothing for them."""

    name = "duties"

    @property
    def duties(self) -> Duties | None:
        return self.node.shared(DutyBook).get(self.run.id)

    async def admit(self, description: str) -> None:
        spec, settings, stages = self.run.spec, self.node.settings, (admin_hooks.START, admin_hooks.FINISH)
        loans = [Loan(resource, settings.devices[resource], ids) for resource, ids in spec.devices.items()]
        has_hooks = await asyncio.to_thread(any, (admin_hooks.listed(settings.hook_dir, stage) for stage in stages))
        if loans or has_hooks:
            hooks = str(settings.hook_dir), settings.hook_timeout
            duties = Duties(spec.id, spec.uid, spec.job, spec.started, description, *hooks, loans)
            self.node.shared(DutyBook)[spec.id] = duties
            try:
                await duties.save()
            except Error as error:
                raise CannotServe(str(error)) from None

    async def release(self) -> None:
        await self.node.shared(DutyBook).close(self.run.id)
