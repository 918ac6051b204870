"""The plain data types that the packages pass to each other."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Usage:
    """What a run used, from the job's point of view. None means not measured, which is not 0."""

    network_in: int | None = None
    network_out: int | None = None
    packets_in: int | None = None
    packets_out: int | None = None
    read_bytes: int | None = None
    write_bytes: int | None = None
    reads: int | None = None
    writes: int | None = None
    memory_peak: int | None = None
    memory_peak_anon: int | None = None

    def __add__(self, other: "Usage") -> "Usage":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Usage(*[b if a is None else a if b is None else a + b for a, b in pairs])

    def __or__(self, other: "Usage") -> "Usage":
        """Return the larger of each figure. New readings are merged this way, so that totals never fall."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Usage(*[b if a is None or (b is not None and b > a) else a for a, b in pairs])


NO_TRAFFIC = Usage(network_in=0, network_out=0, packets_in=0, packets_out=0)


VANILLA_UNIVERSE, VM_UNIVERSE = 5, 13  # HTCondor's numbers; Docker and container jobs are vanilla


@dataclass(frozen=True)
class Job:
    """What the ads say about a run."""

    global_id: str
    cluster: int
    proc: int
    run_number: int
    owner: str = ""
    accounting_group: str = ""
    name: str = ""
    universe: int = VANILLA_UNIVERSE
    slot: str = ""
    cpus: int = 1

    def __str__(self) -> str:
        return f"{self.cluster}.{self.proc}"


OUTSIDE = "outside"  # the traffic class of all that is in no other


@dataclass(frozen=True)
class Rule:
    """An egress rule. Empty `protocols` or `ports` match all."""

    allow: bool
    networks: tuple[str, ...]
    protocols: tuple[str, ...] = ()
    ports: tuple[tuple[int, int], ...] = ()
    text: str = field(default="", compare=False)  # as the admin wrote it


DENY_ALL = Rule(False, ("0.0.0.0/0", "::/0"), text="deny any")


@dataclass(frozen=True)
class Throttle:
    """A limit that an access point's admin has put on a job."""

    name: str  # unique in the pool
    subject: str  # whose jobs it is for, in words
    rate: float  # Mb/s each way
    traffic_class: str = ""  # none: all traffic
    is_total: bool = False  # the rate is for all its jobs in the pool together
    until: float | None = None


@dataclass(frozen=True)
class AddressPool:
    first: str
    last: str
    prefix: int
    gateway: str | None


@dataclass(frozen=True)
class Policy:
    """What was decided for a run's network, beyond its mode."""

    bandwidth: float = 0  # Mb/s each way; 0 is no limit
    quota: int = 0  # bytes in plus out; 0 is no limit
    hold_at_quota: bool = False
    egress: tuple[Rule, ...] = ()
    classes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    bridge: str | None = None
    vlan: int | None = None
    pool: AddressPool | None = None  # a bridged job without one uses DHCP
    containers: bool = False  # whether the containers that the job starts are charged to it
    container_init: bool = True  # whether they get Docker's init, if the scheduler needs that to see them
    inbound: bool = True  # in node mode, whether others may reach the ports that the job listens on
    requested: float = 0  # Mb/s, as the job was matched
    lowered: float = 0  # a smaller request that the job has made since
    may_borrow: bool = False  # its request is no ceiling
    owner_limit: float = 0  # Mb/s for its owner's jobs on this node together
    group_limit: float = 0
    under_node_limit: bool = False  # the knobs have the rates, since a change holds for running jobs too
    class_rates: dict[str, float] = field(default_factory=dict)
    class_quotas: dict[str, int] = field(default_factory=dict)
    places: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the classes that its limits tell apart
    throttles: tuple[Throttle, ...] = ()
    seat: int = 0  # its number in the node's shared queues, if it has come to need them
    lanes: tuple[str, ...] = ()  # the classes that have a queue of their own there
    polices_staging: bool = False
    unenforced: "Policy | None" = None  # under DOCKER_NET_ENFORCE = false, what would have been decided
    refusal: str = ""  # or how the job would then have been kept from starting
    has_detour: bool = False  # the kernel has no egress hook; see network/detour.py

    @property
    def ceiling(self) -> float:
        """The lowest limit on all traffic of this job alone, or 0."""
        own = (each.rate for each in self.throttles if not each.is_total and not each.traffic_class)
        return min(filter(None, (self.bandwidth, 0 if self.may_borrow else self.lowered, *own)), default=0)

    @property
    def guarantee(self) -> float:
        return min(self.requested, self.lowered or self.requested)

    @property
    def needs_seat(self) -> bool:
        """Whether it has a rate limit that a plain queue on its own link cannot keep."""
        common = self.under_node_limit or self.owner_limit or self.group_limit
        return bool(common or self.class_rates or any(each.is_total or each.traffic_class for each in self.throttles))

    @property
    def restrictions(self) -> list[str]:
        rates, quotas = self.ceiling or self.needs_seat, self.quota or self.class_quotas
        named = {"bandwidth limit": rates, "quota": quotas, "egress rules": self.egress}
        return [name for name, value in named.items() if value]


@dataclass(frozen=True)
class Record:
    """A run as it is reported: in the job ad, in `status` and in the ledger."""

    run_id: str
    job: Job
    uid: int
    started: float
    ended: float | None = None
    mode: str | None = None
    address: str | None = None
    usage: Usage = field(default_factory=Usage)
    gaps: str = ""
    details: dict[str, int | float | str] = field(default_factory=dict)  # attributes that only some runs have
    series: list[list[int]] = field(default_factory=list)  # see accounting/series.py
