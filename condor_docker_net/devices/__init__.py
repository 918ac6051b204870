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
    id: str  # a letter, followed by letters, digits and _ . - :
    healthy: bool = True
    reason: str = ""  # why it is not healthy


@dataclass(frozen=True)
class Launch:
    """The run that devices are allocated to. Trust only `id`, `uid` and `runtime`; the job's owner wrote the rest."""

    id: str
    uid: int
    runtime: Runtime
    job: Job
    ad: str  # in HTCondor's long form


@dataclass(frozen=True)
class DeviceNode:
    """A device file for the job. The job gets its own copy, so the original can stay accessible to root alone."""

    path: str
    target: str | None = None  # where the job sees it, if elsewhere


@dataclass(frozen=True)
class Mount:
    source: str
    target: str
    read_only: bool = True


@dataclass(frozen=True)
class Volume:
    """Storage that is made at launch and removed at release. Without a driver, an empty directory of the job's user."""

    target: str
    driver: str | None = None  # one of Docker's, and so only for Docker jobs
    options: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Interface:
    """A network interface that is lent to the job with its addresses. Its traffic counts in the job's totals."""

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
        """Take the resource and the arguments from the knob DOCKER_NET_DEVICE_<RESOURCE> = PLUGIN ARGUMENT..."""
        self.resource = resource
        self.arguments = arguments

    @abstractmethod
    def list_devices(self) -> Sequence[Device]:
        """Return all devices, including those in use. A device that drops out of the list goes offline."""

    @abstractmethod
    def allocate(self, devices: Sequence[str], launch: Launch) -> Allocation:
        """Return what the job gets for the ids that HTCondor assigned. Called once a run, just before it starts."""

    def release(self, devices: Sequence[str], launch: Launch) -> None:  # noqa: B027 - most have nothing to undo
        """Undo `allocate`, even one that failed. Called once, or again if a crash interrupted the call."""
