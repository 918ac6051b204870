"""What is known about the pool that is up. It is saved before each step that `down` would have to undo."""

import json
import os
import select
import signal
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .cache import CACHE
from .machine import SandboxError

CHECKOUT = Path(__file__).resolve().parents[2]
GUEST_FILES = CHECKOUT / "sandbox/guest"
GUEST_FILES_INSIDE = "/opt/sandbox"

NAME = os.environ.get("DOCKER_NET_SANDBOX_NAME", "")
"""Which of the machine's pools this command is about. The default pool's name is empty."""
FOLDER = CACHE / (f"pool-{NAME}" if NAME else "pool")
"""Holds all that the pool writes."""
CONSOLE = FOLDER / "console.log"
_FILE = FOLDER / "state.json"


def names() -> list[str]:
    """Of all pools that are up, or that have left something to take down."""
    return sorted(folder.name.partition("-")[2] for pattern in ("pool", "pool-*") for folder in CACHE.glob(pattern))


@dataclass(frozen=True)
class Spec:
    """Two pools are the same if these are equal."""

    condor: int
    vm: bool
    slots: int
    checkout: str | None
    """Where the plugin comes from; None in a stock pool."""
    two_hosts: bool = False
    """Whether `far` is the access point and central manager."""
    default_intervals: bool = False
    """Whether ads are updated as seldom as in a real pool."""
    gridengine: bool = False
    """Whether it runs Grid Engine instead of HTCondor."""
    platform: str | None = None
    """The variant of the virtual machine, if any."""


@dataclass(frozen=True)
class Process:
    """A process that can't be mistaken for a later one with its pid."""

    pid: int
    birth: str | None

    @classmethod
    def of(cls, pid: int) -> "Process":
        try:
            # The fields after the name, which may itself hold spaces and brackets.
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        except (FileNotFoundError, ProcessLookupError):
            return cls(pid, None)
        run_state, start_time = fields[0], fields[19]
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return cls(pid, None if run_state == "Z" else f"{boot}+{start_time}")

    def alive(self) -> bool:
        return self.birth is not None and Process.of(self.pid) == self

    def kill(self) -> None:
        """Return once it has gone."""
        with suppress(ProcessLookupError):
            pidfd = os.pidfd_open(self.pid)
            try:
                if self.alive():
                    signal.pidfd_send_signal(pidfd, signal.SIGKILL)
                    if not select.select([pidfd], [], [], 120)[0]:
                        raise SandboxError(f"cannot stop the pool: process {self.pid} outlasts SIGKILL")
            finally:
                os.close(pidfd)


@dataclass
class State:
    spec: Spec
    leader: Process | None = None
    """The native pool's init, or QEMU."""
    cgroups: list[str] = field(default_factory=list)
    provisioned: bool = False

    def alive(self) -> bool:
        return self.leader is not None and self.leader.alive()

    def save(self) -> None:
        draft = _FILE.with_suffix(".new")
        draft.write_text(json.dumps(asdict(self)))
        draft.rename(_FILE)

    @classmethod
    def load(cls) -> "State | None":
        try:
            saved = json.loads(_FILE.read_text())
        except FileNotFoundError:
            return None
        leader = Process(**saved["leader"]) if saved["leader"] else None
        return cls(Spec(**saved["spec"]), leader, saved["cgroups"], saved["provisioned"])
