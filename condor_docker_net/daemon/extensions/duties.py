"""What is owed to the admin's hooks and plugins for a run.

This is on disk, unlike the journal: a switch port or an FPGA must be given back after a power cut too.
"""

import asyncio
import json
from dataclasses import dataclass, field
from pathlib import Path

from ... import paths
from ...devices import Launch, Runtime
from ...errors import Error
from ...structure import rebuild
from ...system import replace_file
from ...values import Job

VERSION = 1
NEW, UNDER_WAY, DONE = "new", "under way", "done"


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
    child: tuple[int, ...] = ()  # pid and birth of the hook or plugin that is running
    boot: str = ""  # in which that child was born

    @property
    def launch(self) -> Launch:
        return Launch(self.run_id, self.uid, self.runtime, self.job, self.ad)

    @property
    def path(self) -> Path:
        return paths.DUTIES / f"{self.run_id}.json"

    async def save(self) -> None:
        def write(content: bytes) -> None:
            paths.DUTIES.parent.mkdir(mode=0o700, exist_ok=True)
            paths.DUTIES.mkdir(mode=0o700, exist_ok=True)
            replace_file(self.path, content, 0o600, durably=True)

        try:
            await asyncio.to_thread(write, json.dumps({"version": VERSION, "duties": self}, default=vars).encode())
        except OSError as error:
            raise Error(f"cannot write {self.path}: {error.strerror}") from None


def load() -> tuple[list[Duties], list[str]]:
    """And what is wrong with those that cannot be read."""
    found, complaints = [], []
    for path in paths.DUTIES.glob("*.json"):
        try:
            document = json.loads(path.read_bytes())
            if document["version"] != VERSION:
                raise ValueError(f"version {document['version']}")
            found.append(rebuild(Duties, document["duties"]))
        except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
            complaints.append(f"cannot read {path} ({error!r}); undo that run's hooks and devices, and remove it")
    return found, complaints
