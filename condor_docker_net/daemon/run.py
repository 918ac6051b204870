"""One run of one job, from the prepare hook until its starter has gone."""

import asyncio
import logging
from dataclasses import dataclass, field
from pathlib import Path

from .. import paths
from ..cgroups.parent import weight_of
from ..condor import attributes
from ..condor.chirp import Endpoint
from ..devices import Mount
from ..network import filter_counters, filters, links
from ..network.dhcp import Lease
from ..network.lending import Spare
from ..network.relay import Relays
from ..values import OUTSIDE, Job, Policy, Record, Usage
from .adopted.adoption import Adopted
from .extensions.duties import Duties

log = logging.getLogger(__name__)

_MAX_GAPS = 16


@dataclass
class Grant:
    """What device plugins have given a job."""

    environment: dict[str, str] = field(default_factory=dict)
    nodes: list[Mount] = field(default_factory=list)
    mounts: list[Mount] = field(default_factory=list)
    volumes: dict[str, str] = field(default_factory=dict)  # Docker's, with their targets
    interfaces: list[Spare] = field(default_factory=list)
    traffic: dict[str, Usage] = field(default_factory=dict)  # by interface


@dataclass
class Run:
    """The fields are the journal's format: give a new one a default, and never change an old one's meaning."""

    id: str
    job: Job
    uid: int
    starter: int
    starter_birth: int  # tells the starter from a later process with its pid
    started: float
    ad_digest: str
    mode: str | None
    privileged: bool
    cgroup: str
    earlier: Usage = field(default_factory=Usage)
    start_date: int | None = None  # unlike NumShadowStarts, this stays when a restarted schedd reconnects
    fallback: bool = True
    stale: list[str] = field(default_factory=list)  # attributes to make undefined unless this run has them
    chirp: Endpoint | None = None
    services: dict[str, int] = field(default_factory=dict)
    loopback_ports: list[int] = field(default_factory=list)
    policy: Policy = field(default_factory=Policy)

    is_container: bool = False
    connected: bool = False  # the job's process, or its container, has been let in
    gave_up: bool = False  # it could not be connected
    link: links.Link | None = None
    link_ready: bool = False
    namespace_ready: bool = False  # a vanilla job's
    filtered: bool = False  # it has a table of its own, and perhaps an IFB device
    lease: Lease | None = None
    host_address: str | None = None
    socket_map: int | None = None
    slice: str | None = None
    endpoint: str | None = None  # Docker's name for the link
    container_namespace: str | None = None
    host_ports: dict[str, int] = field(default_factory=dict)

    usage: Usage = field(default_factory=Usage)
    earlier_links: Usage = field(default_factory=Usage)
    tally: dict[str, int] = field(default_factory=dict)  # the counters of its tables
    earlier_tally: dict[str, int] = field(default_factory=dict)
    over_quota: bool = False
    sampled: float | None = None
    sampled_usage: Usage = field(default_factory=Usage)
    rates: tuple[int, ...] = ()  # in and out, in bytes a second
    peak_rates: tuple[int, ...] = ()
    device_io: dict[str, Usage] = field(default_factory=dict)
    device_stacks: dict[str, list[str]] = field(default_factory=dict)
    adopted: Adopted = field(default_factory=Adopted)
    grant: Grant = field(default_factory=Grant)
    printed: dict[str, int | float | str] = field(default_factory=dict)  # by the start hooks
    refusal: str | None = None  # a hook's or a plugin's
    page_cache_peak: int = 0
    gaps: list[str] = field(default_factory=list)
    hold_reason: str | None = None

    ended: float | None = None
    recorded: bool = False
    cleaned: bool = False
    series: list[list[int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        # Taken by each step that changes the run, so that a finish cannot overtake a half-made link.
        self.lock = asyncio.Lock()
        # Updates reach the starter one after the other, so that a late sample cannot replace the final one.
        self.chirp_lock = asyncio.Lock()
        self.ending = asyncio.Event()
        self.duties: Duties | None = None
        self.relays = Relays()
        self.starter_pidfd: int | None = None
        self.sampler: asyncio.Task[None] | None = None
        self.placing: asyncio.Task[int | None] | None = None
        self.lease_keeper: asyncio.Task[None] | None = None
        self.slot_ad: tuple[float | None, str] | None = None  # with the time of its sample
        self.memory_now = 0
        self.series_stored = 0  # the time of its last point in the ledger
        self.strays: set[int] = set()

    def __str__(self) -> str:
        return f"job {self.job}"

    @property
    def has_namespace(self) -> bool:
        return self.mode in ("nat", "bridge", "none")

    @property
    def can_be_held(self) -> bool:
        """By its access point, which needs our drop-in and our updates. A hold from here would lose the last one."""
        return bool(self.chirp) and not self.fallback

    @property
    def network_rules(self) -> list[str]:
        """What only the run's own link can provide."""
        rules = [*self.policy.restrictions, *["traffic classes"] * bool(self.policy.classes)]
        return ["none mode"] if self.mode == "none" else rules

    @property
    def link_name(self) -> str:
        return links.PREFIX + self.id

    @property
    def namespace(self) -> Path:
        return paths.NAMESPACES / self.id

    @property
    def hosts_file(self) -> Path:
        return paths.HOSTS / self.id

    @property
    def cpu_weight(self) -> int:
        return weight_of(self.job.cpus)

    def add_gap(self, gap: str) -> None:
        if gap not in self.gaps and len(self.gaps) < _MAX_GAPS:
            log.info("%s: %s", self, gap)
            self.gaps.append(gap)

    @property
    def address(self) -> str | None:
        return self.link.address if self.link and self.link_ready else self.host_address

    @property
    def published(self) -> dict[str, int]:
        """By service, the port at which others reach it."""
        return self.services if self.mode in ("bridge", "host") else self.host_ports

    @property
    def beside_link(self) -> Usage:
        """Traffic that the run's own counters do not see."""
        return sum(self.grant.traffic.values(), self.adopted.outside)

    def record(self, *, printed: bool = True) -> Record:
        details = (self.printed if printed else {}) | self._details()
        place = (self.started, self.ended, self.mode, self.address)
        return Record(self.id, self.job, self.uid, *place, self.usage, "; ".join(self.gaps), details)

    def _details(self) -> dict[str, int | float | str]:
        details: dict[str, int | float | str] = dict(zip(attributes.PEAK_RATES, self.peak_rates, strict=False))
        policy = self.policy
        if self.filtered and self.link_ready:
            denied = self.tally.get(filters.DENIED + filter_counters.PACKETS, 0)
            details |= attributes.of_policy(policy, denied, self.over_quota)
            counters, fields = (filters.ALL_IN, filters.ALL_OUT), ("network_in", "network_out")
            for counter, name, prefix in zip(counters, fields, attributes.CLASS_PREFIXES, strict=True):
                total, beside = (getattr(usage, name) or 0 for usage in (self.usage, self.beside_link))
                if shares := filter_counters.by_class(self.tally, counter, policy, total - beside):
                    shares[OUTSIDE] += beside
                details |= {prefix + name: share for name, share in shares.items()}
        if self.adopted.count:
            details |= attributes.of_adopted(self.adopted.usage, self.adopted.cpu_seconds)
        return details
