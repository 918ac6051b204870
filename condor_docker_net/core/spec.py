"""What a scheduler tells the core about a run, and the phases that the run then goes through."""

from dataclasses import dataclass, field
from enum import IntEnum, auto

from ..kernel.processes import Process, is_daemon
from ..values import Job, Policy


class Phase(IntEnum):
    ADMITTED = auto()  # it has an id and an address, and nothing exists in the kernel yet
    STARTING = auto()  # its parts are being set up
    RUNNING = auto()  # the job has been let in
    STOPPING = auto()  # its processes are being killed and its link cut
    MEASURED = auto()  # its totals are final
    REPORTED = auto()  # the scheduler has them, or can no longer take them
    RELEASED = auto()  # all is cleaned up; the run is forgotten as soon as the ledger has its record


@dataclass(frozen=True)
class RunSpec:
    """One run of one job. The journal stores this, so a new field needs a default."""

    id: str  # ten random hexadecimal digits, which name the run's link, namespace and files
    names: tuple[str, ...]  # what people may call the job; messages use the first
    job: Job  # describes the run in the accounts
    uid: int
    supervisor: Process  # the scheduler's process that starts the job and outlives it
    supervisor_program: str
    started: float
    cgroup: str  # the parent cgroup, unless Docker needs another
    mode: str | None  # None for a job that runs untouched
    policy: Policy = field(default_factory=Policy)
    privileged: bool = True  # the daemon makes the namespace; otherwise the job offers one, in a user namespace
    is_container: bool = False
    can_be_held: bool = False  # the scheduler can hold the job once it is running
    must_start: bool = False  # it joins a job that is under way and would end with it, so it runs even uncounted
    services: dict[str, int] = field(default_factory=dict)  # the job's ports that are to be published, by name
    loopback_ports: tuple[int, ...] = ()  # the node's, which the admin lets jobs reach
    scheduler_ports: tuple[tuple[str, int], ...] = ()  # TCP addresses on the node's loopback, such as chirp's
    devices: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the ids assigned, by resource
    memory_limit: int | None = None  # for the job and its adopted work together, where its cgroup has no limit yet
    marker_group: int | None = None  # the extra group by which the scheduler finds the job's processes

    @property
    def is_pid_reused(self) -> bool:
        """Whether the supervisor's pid, and with it the names of our cgroups, has passed to another supervisor."""
        return not self.supervisor.is_alive and is_daemon(self.supervisor.pid, self.supervisor_program)

    @property
    def has_link(self) -> bool:
        return self.mode in ("nat", "node", "bridge")

    @property
    def has_namespace(self) -> bool:
        return self.has_link or self.mode == "none"

    @property
    def has_user_namespace(self) -> bool:
        return self.has_namespace and not self.privileged and not self.is_container

    @property
    def restrictions(self) -> list[str]:
        """The names of the limits on the job's traffic, which it must not be able to escape."""
        return ["none mode"] if self.mode == "none" else self.policy.restrictions

    @property
    def network_rules(self) -> list[str]:
        """The names of all that works only on the run's own link."""
        return self.restrictions + ["traffic classes"] * bool(self.policy.classes)
