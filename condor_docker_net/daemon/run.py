"""One run of one job, from the prepare hook until its starter has gone."""

import asyncio
import logging
from dataclasses import dataclass, field
from pathlib import Path

from .. import paths
from ..condor.chirp import Endpoint
from ..network import links
from ..network.relay import Relays
from ..values import Job, Record, Usage

log = logging.getLogger(__name__)

_MAX_GAPS = 16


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
    fallback: bool = True
    chirp: Endpoint | None = None
    services: dict[str, int] = field(default_factory=dict)
    loopback_ports: list[int] = field(default_factory=list)

    is_container: bool = False
    connected: bool = False  # the job's process, or its container, has been let in
    gave_up: bool = False  # it could not be connected
    link: links.Link | None = None
    link_ready: bool = False
    host_address: str | None = None
    socket_map: int | None = None
    slice: str | None = None
    endpoint: str | None = None  # Docker's name for the link
    container_namespace: str | None = None
    host_ports: dict[str, int] = field(default_factory=dict)

    usage: Usage = field(default_factory=Usage)
    earlier_links: Usage = field(default_factory=Usage)
    device_io: dict[str, Usage] = field(default_factory=dict)
    device_stacks: dict[str, list[str]] = field(default_factory=dict)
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
        self.relays = Relays()
        self.starter_pidfd: int | None = None
        self.sampler: asyncio.Task[None] | None = None
        self.strays: set[int] = set()

    def __str__(self) -> str:
        return f"job {self.job}"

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
        return min(100 * self.job.cpus, 10_000)  # HTCondor's own scale, and the kernel's limit

    def add_gap(self, gap: str) -> None:
        if gap not in self.gaps and len(self.gaps) < _MAX_GAPS:
            log.info("%s: %s", self, gap)
            self.gaps.append(gap)

    def record(self) -> Record:
        address = self.link.address if self.link and self.link_ready else self.host_address
        gaps = "; ".join(self.gaps)
        return Record(self.id, self.job, self.uid, self.started, self.ended, self.mode, address, self.usage, gaps)
