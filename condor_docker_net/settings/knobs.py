"""The one table of knobs."""

import difflib
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import Any

from .. import paths
from ..values import OUTSIDE, AddressPool, Rule
from . import expressions, parsers
from .per_job import PerJob, per_job

PREFIX = "DOCKER_NET_"
CLASS_PREFIX = PREFIX + "CLASS_"
DEVICE_PREFIX = PREFIX + "DEVICE_"
_RESERVED_RESOURCES = ("CPU", "CPUS", "DISK", "SWAP", "MEM", "MEMORY", "RAM", "GPUS", "BANDWIDTH", "NAMES")
DISABLED = f"{PREFIX}ENABLE is false, so new jobs run as without the plugin"
MODES = ("nat", "node", "none", "host", "bridge")


@dataclass(frozen=True)
class Knob:
    name: str
    default: str
    parse: Callable[[str], Any]
    help: str


def _knob(default: str, parse: Callable[[str], Any], help: str) -> Any:
    return field(default=parse(default), metadata={"default": default, "parse": parse, "help": help})


def _path(default: Path | str, help: str) -> Any:
    return _knob(str(default), parsers.absolute_path, help)


def _policy(default: str, parse: Callable[[str], Any], help: str) -> Any:
    return _knob(default, per_job(parse), f"by job: {help}")


@dataclass(frozen=True)
class Settings:
    """Each field after the first six is the knob DOCKER_NET_<FIELD>."""

    class_networks: dict[str, tuple[str, ...]] = field(default_factory=dict)
    devices: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by resource: the plugin and its arguments
    class_bandwidths: dict[str, PerJob[float]] = field(default_factory=dict)
    class_node_limits: dict[str, float | None] = field(default_factory=dict)
    class_quotas: dict[str, PerJob[int]] = field(default_factory=dict)
    unenforced: "Settings | None" = None  # under DOCKER_NET_ENFORCE = false, the policy as the admin has written it

    enable: bool = _knob("true", parsers.boolean, "false: new jobs run as without the plugin; running ones carry on")
    enforce: bool = _knob("true", parsers.boolean, "false: limit no job, and only record what the policy would do")
    mode: PerJob[str] = _policy(
        "", parsers.one_of(*MODES), "nat, node, none, host or bridge; undefined: as the job asks"
    )
    default_mode: PerJob[str] = _policy(
        "nat", parsers.one_of(*MODES), "the mode of a vanilla job that asks for nothing"
    )
    bridge: PerJob[str] = _policy("", parsers.interface, "the Linux or Open vSwitch bridge for bridge mode")
    bridge_addresses: PerJob[AddressPool | None] = _policy(
        "dhcp", parsers.address_pool, "dhcp, or this node's own range, as FIRST-LAST/LENGTH via GATEWAY"
    )
    vlan: PerJob[int] = _policy("", parsers.vlan, "a bridged job's VLAN")
    inbound: PerJob[bool] = _policy(
        "true", parsers.boolean, "whether a job may have ports published, or be reached in node mode"
    )
    bandwidth: PerJob[float] = _policy(
        "", parsers.rate, "a job's rate each way; undefined: what it requests; with _<CLASS>, its rate in that class"
    )
    default_bandwidth: PerJob[float] = _policy("", parsers.rate, "the rate of a job that requests none")
    node_bandwidth: float | None = _knob(
        "auto",
        parsers.or_auto(parsers.rate),
        "what the node's jobs can request in all; auto: the node's limit, or else the uplink's speed",
    )
    node_limit: float | None = _knob(
        "off",
        parsers.or_auto(parsers.rate),
        "the rate each way that all jobs share; auto: 95 % of the uplink's speed; with _<CLASS>, in that class",
    )
    owner_limit: PerJob[float] = _policy("", parsers.rate, "the rate of its owner's jobs on this node together")
    group_limit: PerJob[float] = _policy("", parsers.rate, "the same for its accounting group")
    borrow: PerJob[bool] = _policy("false", parsers.boolean, "whether a job may go faster than it has requested")
    staging: str = _knob(
        "count",
        parsers.one_of("count", "police", "off"),
        "count what HTCondor transfers for a job; police: URL transfers also obey the job's policy; off: neither",
    )
    classes: PerJob[tuple[str, ...]] = _policy(
        "", parsers.class_names, f"traffic classes, each with its networks in {CLASS_PREFIX}<NAME>"
    )
    egress: PerJob[tuple[Rule, ...]] = _policy("", parsers.rules, "rules for where a job may send")
    quota: PerJob[int] = _policy(
        "", parsers.size, "the bytes that a run may receive and send in all; with _<CLASS>, in that class"
    )
    quota_action: PerJob[str] = _policy(
        "cut", parsers.one_of("cut", "hold"), "a job that has used its quota is cut off and runs on, or is held"
    )
    containers: PerJob[bool] = _policy(
        "false", parsers.boolean, "whether containers that a vanilla job starts are charged to it, and end with it"
    )
    container_init: PerJob[bool] = _policy(
        "true", parsers.boolean, "Grid Engine only: whether they get `--init`, without which `qstat -j` may miss them"
    )
    hook_dir: Path = _path("/etc/condor_docker_net/hooks", "where start.d and finish.d are")
    hook_timeout: float = _knob("30 s", parsers.duration, "time for each hook, and each call of a device plugin")
    subnet: IPv4Network = _knob(
        "198.18.0.0/20", parsers.subnet(4, 30), "where jobs' addresses come from; it must overlap no route"
    )
    ipv6: bool | None = _knob(
        "auto", parsers.or_auto(parsers.boolean), "whether jobs get IPv6; auto: if the node has an IPv6 default route"
    )
    subnet6: IPv6Network | None = _knob(
        "auto",
        parsers.or_auto(parsers.subnet(6, 96)),
        "where jobs' IPv6 addresses come from; "
        "auto: 2001:2:0:6364::/64 if the node has a global address, and otherwise fd63:646e:6574::/64",
    )
    max_connections: int | None = _knob(
        "auto",
        parsers.or_auto(parsers.count),
        "how many connections a job may have open; auto: a quarter of nf_conntrack_max; 0: no limit",
    )
    mtu: int | None = _knob("auto", parsers.or_auto(parsers.mtu), "MTU of a job's interface; auto: the default route's")
    loopback_ports: tuple[int, ...] = _knob(
        "",
        parsers.ports,
        f"TCP and UDP ports on the node's loopback that jobs may reach; {parsers.MAX_LOOPBACK_PORTS} at most",
    )
    enter: str = _knob(
        "auto",
        parsers.one_of("auto", "privileged", "user"),
        "how a vanilla job enters its namespace: privileged, or user (through a user namespace); "
        "auto: the first of these that works, or else the job stays on the node's network",
    )
    on_failure: str = _knob(
        "idle",
        parsers.one_of("idle", "run"),
        "a job that cannot be counted goes back to idle, or runs with the gap named",
    )
    opt_in: bool = _knob(
        "false", parsers.boolean, "for a trial: take only jobs with +WantDockerNet = true, and leave the others alone"
    )
    debug: bool = _knob("false", parsers.boolean, "whether the daemon logs every request, phase and step of a run")
    update_interval: float = _knob("15 s", parsers.duration, "time between samples of a job's totals")
    edit_rate: int = _knob(
        "40", parsers.count, "edits a second by which an access point keeps its jobs' ads current; 0 makes none"
    )
    ledger: Path = _path(paths.NODE_LEDGER, "the node's ledger, on a local disk")
    ap_ledger: Path = _path(paths.AP_LEDGER, "the access point's ledger, in a folder of its own on a local disk")
    export_dir: Path = _path(paths.LOCAL_EXPORTS, "the shared folder through which ledgers pass their records on")
    retention: float | None = _knob(
        "forever", parsers.retention, "how long ledgers, exports and whois keep a run, such as 90 days or 2 years"
    )
    metrics_dir: Path = _path(paths.METRICS, "node_exporter's textfile folder; the default is used if it exists")
    metrics_by_job: bool = _knob("true", parsers.boolean, "whether the metrics have series for each job")
    whois_connections: int = _knob("1,000,000", parsers.count, "how many connections whois keeps; 0 logs none")

    @property
    def runs_without_daemon(self) -> bool:
        return self.on_failure == "run" or not self.enable


KNOBS = {entry.name: Knob(PREFIX + entry.name.upper(), **entry.metadata) for entry in fields(Settings)[6:]}
_BY_CLASS = ("bandwidth", "node_limit", "quota")  # in the order of their fields
_LIMITS = (
    *("inbound", "bandwidth", "default_bandwidth", "node_limit", "owner_limit", "group_limit", "egress", "quota"),
    *("class_bandwidths", "class_node_limits", "class_quotas"),
)
_OTHER_POLICY = (
    *("enforce", "mode", "default_mode", "vlan", "borrow", "staging", "classes", "quota_action", "containers"),
    *("max_connections", "loopback_ports", "on_failure", "opt_in"),
)


def _class_knobs(key: str, classes: Iterable[str]) -> dict[str, Knob]:
    """Return a knob's variant for each class. DOCKER_NET_QUOTA_ACTION is not one, even beside a class `action`."""
    variants = (name for name in (*classes, OUTSIDE) if f"{key}_{name}" not in KNOBS)
    return {name: replace(KNOBS[key], name=f"{KNOBS[key].name}_{name.upper()}") for name in variants}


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
                    errors.append(f"{knob.name} = {text[:200]}: {error}; mend it and reconfigure")
        return values

    def family(prefix: str, parse: Callable[[str], Any]) -> dict[str, Any]:
        names = (name for name in sorted(config) if re.fullmatch(prefix + r"\w+", name))
        return take({name.removeprefix(prefix): Knob(name, "", parse, "") for name in names})

    classes = {name.lower(): networks for name, networks in family(CLASS_PREFIX, parsers.networks).items()}
    devices = family(DEVICE_PREFIX, parsers.command)
    for name in sorted(devices):
        if name in _RESERVED_RESOURCES or not re.fullmatch(r"[A-Z]\w+", name):
            errors.append(f"{DEVICE_PREFIX}{name} = {' '.join(devices.pop(name))}: expected another name")
    rates, node_limits, quotas = (take(_class_knobs(key, classes)) for key in _BY_CLASS)
    settings = Settings(classes, devices, rates, node_limits, quotas, **take(KNOBS))
    for key, lists in (
        ("classes", settings.classes.known_values()),
        ("egress", map(class_names, settings.egress.known_values())),
    ):
        for name in sorted({name for names in lists for name in names} - {*classes, OUTSIDE}):
            errors.append(f"{KNOBS[key].name} = {config[KNOBS[key].name].strip()[:200]}: {undefined_class(name)}")
    return settings if settings.enforce else _lenient(settings), errors


def _lenient(strict: Settings) -> Settings:
    """Return the settings without all that restricts a job. What connects it, and what counts, stays."""

    def unless_none(mode: PerJob[str]) -> PerJob[str]:
        if mode.constant == "none":
            return PerJob("undefined", mode.parse)
        is_plain = mode.constant or mode.expression == "undefined"
        lifted = f'(toLower({mode.expression}) =?= "none" ? undefined : ({mode.expression}))'
        return mode if is_plain else PerJob(lifted, mode.parse)

    return replace(
        strict,
        **{key: getattr(Settings(), key) for key in _LIMITS},
        unenforced=strict,
        mode=unless_none(strict.mode),
        default_mode=unless_none(strict.default_mode),
        borrow=KNOBS["borrow"].parse("true"),
        staging="count" if strict.staging == "police" else strict.staging,
    )


def fingerprint(settings: Settings) -> dict[str, str]:
    """Return a short hash for each knob of the policy that is not at its default, however the admin has typed it."""
    strict, defaults, values = settings.unenforced or settings, Settings(), {}
    for key in (key for key in KNOBS if key in _LIMITS or key in _OTHER_POLICY):
        if getattr(strict, key) != getattr(defaults, key):
            values[KNOBS[key].name] = getattr(strict, key)
    families = ("class_networks", "class_bandwidths", "class_node_limits", "class_quotas")
    for key, family in zip(("class", *_BY_CLASS), families, strict=True):
        values |= {f"{PREFIX}{key}_{name}".upper(): value for name, value in getattr(strict, family).items()}
    return {name: hashlib.sha256(_canonical(value).encode()).hexdigest()[:8] for name, value in values.items()}


def _canonical(value: object) -> str:
    if isinstance(value, PerJob):
        return value.expression.lower() if value.constant is None else _canonical(value.constant)
    if isinstance(value, tuple):
        return " ".join(map(_canonical, value))
    return repr(replace(value, text="") if isinstance(value, Rule) else value)


def class_names(rules: tuple[Rule, ...] | None) -> list[str]:
    return [place for rule in rules or () for place in rule.networks if place.isidentifier()]


def undefined_class(name: str) -> str:
    return f"expected {CLASS_PREFIX}{name[:50].upper()} to list the networks of {name[:50]!r}"


def doubts(config: Mapping[str, str]) -> list[str]:
    """Return a warning for each knob that is valid, but will not do what its writer seems to mean."""
    found, settings = unknown(config), read(config)[0]
    settings = settings.unenforced or settings
    for name, knob in by_job(settings):
        if knob.constant is None:
            found += (f"{name} = {knob.expression[:200]}: {text}" for text in expressions.doubts(knob.expression))
    if settings.borrow.constant and settings.node_limit == 0 and not settings.class_node_limits:
        found.append(f"{PREFIX}BORROW lifts the ceiling of a request, and only {PREFIX}NODE_LIMIT guarantees one")
    if OUTSIDE in settings.class_networks:
        found.append(f"{CLASS_PREFIX}OUTSIDE holds only in egress rules; {OUTSIDE} is all that is in no other class")
    return found


def by_job(settings: Settings) -> Iterator[tuple[str, PerJob[Any]]]:
    """Yield the name and value of each knob that can differ by job."""
    yield from ((knob.name, value) for key, knob in KNOBS.items() if isinstance(value := vars(settings)[key], PerJob))
    yield from ((f"{PREFIX}BANDWIDTH_{name.upper()}", value) for name, value in settings.class_bandwidths.items())
    yield from ((f"{PREFIX}QUOTA_{name.upper()}", value) for name, value in settings.class_quotas.items())


def unknown(config: Mapping[str, str]) -> list[str]:
    """A complaint for each name that looks like one of ours but is not."""
    classes = [name.removeprefix(CLASS_PREFIX).lower() for name in config if name.startswith(CLASS_PREFIX)]
    names = [knob.name for knob in KNOBS.values()]
    names += (knob.name for key in _BY_CLASS for knob in _class_knobs(key, classes).values())
    complaints = []
    for name in sorted(config):
        if name.removeprefix("STARTER.") in names or name.startswith((CLASS_PREFIX, DEVICE_PREFIX)):
            continue
        if name.startswith(PREFIX):
            near = difflib.get_close_matches(name, names, n=1, cutoff=0.85)
            remedy = f"did you mean {near[0]}?" if near else "remove it"
            if variant := re.fullmatch(rf"{PREFIX}(?:{'|'.join(_BY_CLASS).upper()})_(\w+)", name):
                remedy += f" For a traffic class, {CLASS_PREFIX}{variant[1]} must list its networks."
            complaints.append(f"{name} is not a knob of this version and has no effect; {remedy}")
        elif (other := re.search(r"DOCKER[_.]?NET(?:WORK)?[_.](\w+)$", name)) and PREFIX + other[1] in names:
            complaints.append(f"{name} has no effect; did you mean {PREFIX}{other[1]}?")
    return complaints
