"""The one table of knobs."""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import Any

from ..values import AddressPool, Rule
from . import amounts, places, spelling
from .per_job import PerJob, per_job

PREFIX = "DOCKER_NET_"
CLASS_PREFIX = PREFIX + "CLASS_"
DEVICE_PREFIX = PREFIX + "DEVICE_"
_RESERVED_RESOURCES = ("CPU", "CPUS", "DISK", "SWAP", "MEM", "MEMORY", "RAM", "GPUS", "BANDWIDTH", "NAMES")
MODES = ("nat", "none", "host", "bridge")


@dataclass(frozen=True)
class Knob:
    name: str
    default: str
    parse: Callable[[str], Any]
    help: str


def _knob(default: str, parse: Callable[[str], Any], help: str) -> Any:
    return field(default=parse(default), metadata={"default": default, "parse": parse, "help": help})


def _policy(default: str, parse: Callable[[str], Any], help: str) -> Any:
    return _knob(default, per_job(parse), f"by job: {help}")


@dataclass(frozen=True)
class Settings:
    """Each field but the first two is the knob DOCKER_NET_<FIELD>."""

    class_networks: dict[str, tuple[str, ...]] = field(default_factory=dict)
    devices: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by resource: the plugin and its arguments

    mode: PerJob[str] = _policy("", spelling.one_of(*MODES), "nat, none, host or bridge; undefined: as the job asks")
    bridge: PerJob[str] = _policy("", spelling.interface, "the Linux or Open vSwitch bridge for bridge mode")
    bridge_addresses: PerJob[AddressPool | None] = _policy(
        "dhcp", spelling.address_pool, "dhcp, or this node's own range, as FIRST-LAST/LENGTH via GATEWAY"
    )
    vlan: PerJob[int] = _policy("", spelling.vlan, "a bridged job's VLAN")
    inbound: PerJob[bool] = _policy("true", spelling.boolean, "whether a job may have ports published")
    bandwidth: PerJob[float] = _policy("", spelling.rate, "a job's rate each way; undefined: what it requests")
    default_bandwidth: PerJob[float] = _policy("", spelling.rate, "the rate of a job that requests none")
    node_bandwidth: float | None = _knob(
        "auto", spelling.or_auto(spelling.rate), "what the node's jobs can request in all; auto: the uplink's speed"
    )
    classes: PerJob[tuple[str, ...]] = _policy(
        "", spelling.class_names, f"traffic classes, each with its networks in {CLASS_PREFIX}<NAME>"
    )
    egress: PerJob[tuple[Rule, ...]] = _policy("", spelling.rules, "rules for where a job may send")
    quota: PerJob[int] = _policy("", spelling.size, "the bytes that a run may receive and send in all")
    quota_action: PerJob[str] = _policy(
        "cut", spelling.one_of("cut", "hold"), "a job that has used its quota is cut off and runs on, or is held"
    )
    containers: PerJob[bool] = _policy(
        "false", spelling.boolean, "whether containers that a vanilla job starts are charged to it, and end with it"
    )
    hook_dir: Path = _knob("/etc/condor_docker_net/hooks", spelling.absolute_path, "where start.d and finish.d are")
    hook_timeout: float = _knob("30 s", spelling.duration, "time for each hook, and each call of a device plugin")
    subnet: IPv4Network = _knob(
        "198.18.0.0/20", spelling.subnet(4, 30), "where jobs' addresses come from; it must overlap no route"
    )
    ipv6: bool | None = _knob(
        "auto",
        spelling.or_auto(spelling.boolean),
        "whether jobs get IPv6; auto: when the node has an IPv6 default route",
    )
    subnet6: IPv6Network = _knob("fd63:646e:6574::/64", spelling.subnet(6, 96), "where jobs' IPv6 addresses come from")
    mtu: int | None = _knob(
        "auto", spelling.or_auto(spelling.mtu), "MTU of a job's interface; auto: the default route's"
    )
    loopback_ports: tuple[int, ...] = _knob(
        "",
        spelling.ports,
        f"TCP and UDP ports on the node's loopback that jobs may reach; {spelling.MAX_LOOPBACK_PORTS} at most",
    )
    enter: str = _knob(
        "user",
        spelling.one_of("user", "privileged"),
        "how a vanilla job enters its namespace: user (through a user namespace) or privileged",
    )
    on_failure: str = _knob(
        "idle",
        spelling.one_of("idle", "run"),
        "a job that cannot be counted goes back to idle, or is run with the gap named",
    )
    opt_in: bool = _knob(
        "false", spelling.boolean, "for a trial: take only jobs with +WantDockerNet = true, and leave the others alone"
    )
    update_interval: float = _knob("15 s", spelling.duration, "time between samples of a job's totals")
    ledger: Path = _knob(str(places.NODE_LEDGER), spelling.absolute_path, "the node's ledger, on a local disk")
    ap_ledger: Path = _knob(
        str(places.AP_LEDGER),
        spelling.absolute_path,
        "the access point's ledger, in a folder of its own on a local disk",
    )
    export_dir: Path = _knob(
        str(places.LOCAL_EXPORTS),
        spelling.absolute_path,
        "the shared folder through which ledgers pass their records on",
    )
    retention: float | None = _knob(
        "forever", amounts.retention, "how long ledgers, exports and whois keep a run, such as 90 days or 2 years"
    )
    metrics_dir: Path = _knob(
        str(places.METRICS), spelling.absolute_path, "node_exporter's textfile folder; the default is used if it exists"
    )
    whois_connections: int = _knob("1,000,000", amounts.count, "how many connections whois keeps; 0 logs none")


KNOBS = {entry.name: Knob(PREFIX + entry.name.upper(), **entry.metadata) for entry in fields(Settings)[2:]}


def read(config: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """The settings, with the default in place of each bad knob, and what is wrong with those."""
    errors = []

    def take(knobs: Mapping[str, Knob]) -> dict[str, Any]:
        values = {}
        for key, knob in knobs.items():
            if text := config.get(knob.name, "").strip():
                try:
                    values[key] = knob.parse(text)
                except ValueError as error:
                    errors.append(f"{knob.name} = {text[:200]}: {error}; mend it and run condor_reconfig")
        return values

    def family(prefix: str, parse: Callable[[str], Any]) -> dict[str, Any]:
        names = (name for name in sorted(config) if re.fullmatch(prefix + r"\w+", name))
        return take({name.removeprefix(prefix): Knob(name, "", parse, "") for name in names})

    classes = {name.lower(): networks for name, networks in family(CLASS_PREFIX, spelling.networks).items()}
    devices = family(DEVICE_PREFIX, spelling.command)
    for name in sorted(devices):
        if name in _RESERVED_RESOURCES or not re.fullmatch(r"[A-Z]\w+", name):
            errors.append(f"{DEVICE_PREFIX}{name} = {' '.join(devices.pop(name))}: expected another name")
    settings = Settings(classes, devices, **take(KNOBS))
    for key, used in (("classes", settings.classes.constant), ("egress", class_names(settings.egress.constant))):
        for name in sorted(set(used or ()) - classes.keys()):
            errors.append(f"{KNOBS[key].name} = {config[KNOBS[key].name].strip()[:200]}: {undefined_class(name)}")
    return settings, errors


def class_names(rules: tuple[Rule, ...] | None) -> list[str]:
    return [place for rule in rules or () for place in rule.networks if place.isidentifier()]


def undefined_class(name: str) -> str:
    return f"expected {CLASS_PREFIX}{name[:50].upper()} to list the networks of {name[:50]!r}"


def unknown(config: Mapping[str, str]) -> list[str]:
    """A complaint for each name that looks like one of ours but is not."""
    names = [knob.name for knob in KNOBS.values()]
    complaints = []
    for name in sorted(config):
        if name.startswith(PREFIX) and not name.startswith((CLASS_PREFIX, DEVICE_PREFIX)) and name not in names:
            near = difflib.get_close_matches(name, names, n=1, cutoff=0.85)
            remedy = f"did you mean {near[0]}?" if near else "remove it"
            complaints.append(f"{name} is not a knob of this version and has no effect; {remedy}")
    return complaints
