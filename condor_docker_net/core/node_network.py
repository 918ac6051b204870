"""The node's side of all jobs' networks: its uplink, the firewall, and the way in which jobs enter a namespace."""

import asyncio
import math
import time
from ipaddress import IPv4Network, IPv6Network

from .. import paths
from ..docker import engine
from ..errors import Error
from ..logs import log
from ..network import (
    bridges,
    connection_limits,
    detour,
    firewall,
    forwarding,
    hostnames,
    iptables,
    nftables,
    probe,
    site_chains,
    staging_rules,
    uplink,
)
from ..settings import policy
from ..settings.config import Config
from ..settings.knobs import Settings
from .node import Node


def find_way_in(config: Config, settings: Settings) -> tuple[probe.WayIn, str | None]:
    """Try the ways in. Returns the one that DOCKER_NET_ENTER comes to, and why no job could run here, if so."""
    way = probe.choose(settings.enter, setuid_disabled=config.is_true("DISABLE_SETUID"))
    return way, way.problem or policy.serves_no_job(settings, way.docker_has_namespaces, way.reason)


class NodeNetwork:
    def __init__(self, node: Node) -> None:
        self.uplink, self.firewall, self.way_in = uplink.Uplink(), firewall.Firewall(), probe.WayIn()
        self.published: dict[str, list[tuple[int, str, int]]] = {}  # by run id, as in firewall.Plan
        self.bridges: set[str] = set()  # those that jobs have used
        self.last_address: dict[str | None, str] = {}  # the latest that was given out, by bridge; None for NAT
        self.named: tuple[str, ...] = ()  # the addresses to which the node's name resolves
        self.jobs_call_as_node = False  # as in firewall.Plan; a scheduler may need it
        self.stages = False  # whether the scheduler transfers files for its jobs, which we can count
        self.needs_detour = False
        self.has_stale_connections = True  # of runs that have been released
        self._node, self._limits = node, nftables.KeptTable(connection_limits.TABLE)
        self._staging = nftables.KeptTable(staging_rules.TABLE)
        self._firewall_lock = asyncio.Lock()  # an older plan must not be applied after a newer one
        self._docker_lock = asyncio.Lock()  # or two first jobs would each make our Docker network
        self._forbidden: set[str] = set()  # the kinds of namespace that were, at the last probe
        self._probed = 0.0
        self._routed: list[IPv4Network | IPv6Network] = []  # the subnets that the firewall has

    @property
    def gives_ipv6(self) -> bool:
        return self.uplink.gives_ipv6(self._node.settings.ipv6)

    @property
    def subnet6(self) -> IPv6Network:
        return self.uplink.subnet6(self._node.settings.subnet6)

    @property
    def subnets(self) -> list[IPv4Network | IPv6Network]:
        """Where the jobs' addresses come from, for each IP version that is in use."""
        return [self._node.settings.subnet, *[self.subnet6] * (self.gives_ipv6 or paths.IPV6_WORN.exists())]

    @property
    def own_addresses(self) -> tuple[str, ...]:
        """The node's address in each IP version: the one that its name has, or else the uplink's."""
        found = (*filter(None, [self.uplink.address]), *self.named)
        return tuple({":" in address: address for address in found}.values())

    @property
    def abilities(self) -> policy.Abilities:
        way, warnings = self.way_in, self._node.warnings
        namespaces = way.name != probe.HOST, way.docker_has_namespaces
        return policy.Abilities("bridge" not in warnings, *namespaces, docker="podman" not in warnings)

    async def survey(self) -> None:
        """Look at the node's routes again, and adapt the firewall to them."""
        settings = self._node.settings
        self.uplink = await asyncio.to_thread(uplink.survey)
        self._node.problems.set("subnet", "; ".join(self.uplink.clashes(settings.subnet, settings.subnet6)))
        self.named = await asyncio.to_thread(hostnames.own_addresses, self._node.config.site.get("FULL_HOSTNAME", ""))
        await self.ensure_firewall()

    async def probe(self, unless_within: float = 0) -> None:
        """Try the ways in, unless that was done so many seconds ago and no sysctl has changed what is forbidden."""
        node, settings, forbidden = self._node, self._node.settings, probe.forbidden()
        if forbidden == self._forbidden and time.monotonic() - self._probed < unless_within:
            return
        self._probed = time.monotonic()
        way, problem = await asyncio.to_thread(find_way_in, node.config, settings)
        if settings is node.settings:  # otherwise a reload has overtaken us
            if (way.name, way.reason) != (self.way_in.name, self.way_in.reason):
                log.info("the way in is %s: %s", way.name, way.reason)
            self.way_in, self._forbidden = way, forbidden
            node.problems.set("namespaces", problem)

    async def look_for_better_way(self) -> None:
        is_second_best = self._node.settings.enter == "auto" and self.way_in.name != probe.PRIVILEGED
        await self.probe(unless_within=1 if "namespaces" in self._node.problems else 30 if is_second_best else math.inf)

    async def wear_ipv6(self) -> None:
        """Route IPv6 from now on, for jobs in node mode. They have it even where the node has no default route."""
        paths.IPV6_WORN.touch()
        if self.subnet6 not in self._routed:
            await self.ensure_firewall()

    async def look_at_docker(self) -> None:
        command = self._node.config.site.get("DOCKER", "")
        is_podman = bool(command) and await asyncio.to_thread(engine.is_podman, command)
        self._node.warnings.set("podman", engine.PODMAN if is_podman else None)

    async def ensure_docker_network(self) -> None:
        async with self._docker_lock:
            await asyncio.to_thread(engine.ensure_network)

    async def ensure_firewall(self) -> None:
        """Put NAT, forwarding and the published ports in place. A failure closes the node."""
        node = self._node
        async with self._firewall_lock:
            subnets, limit = self.subnets, node.settings.max_connections
            published = tuple(entry for entries in self.published.values() for entry in entries)
            # A subnet that overlaps the site's is never used, and must not be walled off.
            ours = () if "subnet" in node.problems else tuple(map(str, subnets))

            def apply() -> None:
                for subnet in subnets:
                    forwarding.ensure(f"ipv{subnet.version}")
                routing = forwarding.routing()
                bridged = bridges.all_names() if routing else ()
                plan = firewall.Plan(ours, routing, published, bridged, self.own_addresses, self.jobs_call_as_node)
                if self.firewall.ensure(plan):
                    log.info("firewall rules applied")
                self.needs_detour = detour.is_needed()
                for subnet in subnets:
                    iptables.ensure("iptables" if subnet.version == 4 else "ip6tables", bool(self.bridges))

            def apply_limits() -> None:
                most = connection_limits.default_limit() if limit is None else limit
                self._limits.ensure(connection_limits.render(most))

            def apply_staging() -> None:
                if self.stages and node.settings.staging != "off":
                    self._staging.ensure(staging_rules.frame())

            try:
                await asyncio.to_thread(apply)
            except (Error, OSError) as error:
                node.problems.set("firewall", f"cannot set up NAT for jobs: {error}")
                return
            node.problems.set("firewall", None)
            self._routed = subnets
            for topic, step, loss in (
                ("chains", site_chains.ensure, "the site's own nftables chains may drop jobs' packets"),
                ("limits", apply_limits, "jobs' connections have no limit, and the node's timeouts"),
                ("staging", apply_staging, "whois does not know the jobs' file transfers"),
            ):
                try:
                    await asyncio.to_thread(step)
                except (Error, OSError) as error:
                    node.warnings.set(topic, f"{loss}: {error}")
                else:
                    node.warnings.set(topic, None)
