"""Work outside a job's process tree, as the journal keeps it."""

from dataclasses import dataclass, field

from ...network.guests import Guest
from ...values import Usage


@dataclass
class Adoption:
    """One tracked process with its descendants, or one container. Each has a cgroup of its own."""

    cgroup: str
    by: int  # the uid that asked
    made: float
    pid: int | None = None  # none for a container that the job creates
    container: str | None = None  # the id of one that was running already
    slice: str | None = None
    has_started: bool = False
    origins: dict[str, dict[str, str]] = field(default_factory=dict)  # by pid: the cgroups that it came from
    anchor: tuple[int, ...] = ()  # pid and birth of a process that keeps a container's own cgroup alive
    inside: bool = False  # the run's own counters see its traffic
    socket_map: int | None = None
    traffic: Usage = field(default_factory=Usage)


@dataclass
class Adopted:
    """All of a run's."""

    current: list[Adoption] = field(default_factory=list)
    count: int = 0
    creates_containers: bool = False
    slice: str | None = None  # with Docker's systemd driver, its containers cannot be below the run's own cgroup
    guests: dict[str, Guest] = field(default_factory=dict)  # by Docker's endpoint
    forwarded: Usage = field(default_factory=Usage)  # for the guests
    past_inside: Usage = field(default_factory=Usage)  # traffic of the adoptions that are over
    past_outside: Usage = field(default_factory=Usage)
    usage: Usage = field(default_factory=Usage)
    cpu_seconds: float | None = None

    @property
    def outside(self) -> Usage:
        """Traffic that the run's own counters do not see."""
        return sum((each.traffic for each in self.current if not each.inside), self.past_outside)

    @property
    def traffic(self) -> Usage:
        inside = sum((each.traffic for each in self.current if each.inside), self.past_inside)
        return inside + self.outside + self.forwarded
