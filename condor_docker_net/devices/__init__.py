"""The interface of device plugins. A plugin imports only from here.

Each call is made as root, in a new process and on a new instance, so a plugin keeps any state in files.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from ..values import Job

__all__ = ["Allocation", "Device", "DeviceNode", "DevicePlugin", "Interface", "Launch", "Mount", "Runtime", "Volume"]

ENTRY_POINT_GROUP = "condor_docker_net.devices"


class Runtime(StrEnum):
    VANILLA = "vanilla"
    DOCKER = "docker"


@dataclass(frozen=True)
class Device:
    id: str  # a letter, then letters, digits and _ . - :
    healthy: bool = True
    reason: str = ""  # why it is not


@dataclass(frozen=True)
class Launch:
    """The run that devices are for. All but `id`, `uid` and `runtime` is its owner's text."""

    id: str
    uid: int
    runtime: Runtime
    job: Job
    ad: str  # in HTCondor's long form


@dataclass(frozen=True)
class DeviceNode:
    """The job gets a node of its own for this device, so the node's can be root's alone."""

    path: str
    target: str | None = None  # where the job sees it, if elsewhere


@dataclass(frozen=True)
class Mount:
    source: str
    target: str
    read_only: bool = True


@dataclass(frozen=True)
class Volume:
    """Made at the launch and removed at the release. Without a driver, an empty directory of the job's user."""

    target: str
    driver: str | None = None  # one of Docker's, and so only for Docker jobs
    options: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Interface:
    """Moved into the job's namespace with its addresses, counted in the job's totals, and handed back."""

    name: str


@dataclass(frozen=True)
class Allocation:
    environment: dict[str, str] = field(default_factory=dict)
    nodes: Sequence[DeviceNode] = ()
    mounts: Sequence[Mount] = ()
    volumes: Sequence[Volume] = ()
    interfaces: Sequence[Interface] = ()


class DevicePlugin(ABC):
    def __init__(self, resource: str, arguments: Sequence[str]) -> None:
        """From the knob DOCKER_NET_DEVICE_<RESOURCE> = PLUGIN ARGUMENT..."""
        self.resource = resource
        self.arguments = arguments

    @abstractmethod
    def list_devices(self) -> Sequence[Device]:
        """All of them, also those in use. One that was listed before and is missing now goes offline."""

    @abstractmethod
    def allocate(self, devices: Sequence[str], launch: Launch) -> Allocation:
        """Called once for a run, just before the job starts, with the ids that HTCondor assigned."""

    def release(self, devices: Sequence[str], launch: Launch) -> None:  # noqa: B027 - most have nothing to undo
        """Called once after each `allocate`, also one that failed. Only a crash in mid-call repeats it."""
