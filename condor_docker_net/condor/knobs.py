"""The one table of knobs, and their reading as people type them."""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Any, TypeVar

import classad2

from ..accounting import places
from . import amounts

PREFIX = "DOCKER_NET_"
MODES = ("nat", "host")
MAX_LOOPBACK_PORTS = 32
_SECONDS = {"": 1, "s": 1, "sec": 1, "second": 1, "ms": 0.001, "m": 60, "min": 60, "minute": 60}

T = TypeVar("T")


def _bare(text: str) -> str:
    return text.strip("\"'").strip()


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if (word := _bare(text).lower()) not in choices:
            raise ValueError(f"expected {' or '.join(choices)}")
        return word

    return parse


def _or_auto(parse: Callable[[str], T]) -> Callable[[str], T | None]:
    return lambda text: None if _bare(text).lower() == "auto" else parse(text)


def _boolean(text: str) -> bool:
    word = _bare(text).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("expected true, false or auto")
    return word in ("true", "yes", "on", "1")


def _integer(text: str, low: int, high: int, what: str) -> int:
    digits = _bare(text)
    if not re.fullmatch(r"[0-9]{1,9}", digits) or not low <= int(digits) <= high:
        raise ValueError(f"expected {what} from {low} to {high}")
    return int(digits)


def _mtu(text: str) -> int:
    return _integer(text.replace(",", ""), 1280, 65535, "auto or a number of bytes")


def _duration(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+) *([a-z]*)", _bare(text).lower())
    factor = match and (_SECONDS.get(match[2]) or _SECONDS.get(match[2].removesuffix("s")))
    if not match or not factor or not 0.5 <= float(match[1]) * factor <= 3600:
        raise ValueError("expected a time from 0.5 s to 60 min, such as 15, 15s or 2 min")
    return float(match[1]) * factor


def _subnet(version: int, longest_prefix: int) -> Callable[[str], IPv4Network | IPv6Network]:
    def parse(text: str) -> IPv4Network | IPv6Network:
        try:
            network = ip_network(_bare(text).replace(" ", ""), strict=False)
        except ValueError:
            raise ValueError(f"expected an IPv{version} network as ADDRESS/LENGTH") from None
        if network.version != version or not 8 <= network.prefixlen <= longest_prefix:
            raise ValueError(f"expected an IPv{version} network with a length from /8 to /{longest_prefix}")
        first = network.network_address
        if first.is_loopback or first.is_link_local or first.is_multicast or first.is_unspecified:
            raise ValueError("expected ordinary unicast addresses")
        return network

    return parse


def _ports(text: str) -> tuple[int, ...]:
    ports: set[int] = set()
    for item in re.findall(r"[^\s,;]+", re.sub(r"\s*-\s*", "-", _bare(text))):
        first, dash, last = item.partition("-")
        low = _integer(first, 1, 65535, "ports")
        ports.update(range(low, _integer(last, low, 65535, "a range that ends") + 1) if dash else [low])
        if len(ports) > MAX_LOOPBACK_PORTS:
            raise ValueError(f"expected at most {MAX_LOOPBACK_PORTS} ports")
    return tuple(sorted(ports))


def _absolute_path(text: str) -> Path:
    if not (path := Path(_bare(text))).is_absolute():
        raise ValueError("expected an absolute path")
    return path


def _mode_policy(text: str) -> str:
    """A bare word would be an undefined attribute to ClassAds; people mean the mode."""
    if re.fullmatch(r"[\"']?\s*\w+\s*[\"']?", text):
        return f'"{_one_of(*MODES)(text)}"'
    try:
        classad2.ExprTree(text)
    except classad2.ClassAdException:
        raise ValueError(f"expected {' or '.join(MODES)}, or a ClassAd expression") from None
    return text


@dataclass(frozen=True)
class Knob:
    name: str
    default: str
    parse: Callable[[str], Any]
    help: str


def _knob(default: str, parse: Callable[[str], Any], help: str) -> Any:
    return field(default=parse(default), metadata={"default": default, "parse": parse, "help": help})


@dataclass(frozen=True)
class Settings:
    """Each field is the knob DOCKER_NET_<FIELD>."""

    mode: str = _knob(
        'ifThenElse(TARGET.JobUniverse == 11, "host", "nat")',
        _mode_policy,
        "nat or host, or a ClassAd expression over the slot and job ad that gives one of them",
    )
    subnet: IPv4Network = _knob(  # noqa: RUF009
        "198.18.0.0/20", _subnet(4, 30), "where jobs' addresses come from; it must overlap no route"
    )
    ipv6: bool | None = _knob(
        "auto", _or_auto(_boolean), "whether jobs get IPv6; auto: when the node has an IPv6 default route"
    )
    subnet6: IPv6Network = _knob(  # noqa: RUF009
        "fd63:646e:6574::/64", _subnet(6, 96), "where jobs' IPv6 addresses come from"
    )
    mtu: int | None = _knob("auto", _or_auto(_mtu), "MTU of a job's interface; auto: the default route's")
    loopback_ports: tuple[int, ...] = _knob(
        "",
        _ports,
        f"TCP and UDP ports on the node's loopback that jobs may reach; {MAX_LOOPBACK_PORTS} at most",
    )
    enter: str = _knob(
        "user",
        _one_of("user", "privileged"),
        "how a vanilla job enters its namespace: user (through a user namespace) or privileged",
    )
    on_failure: str = _knob(
        "idle",
        _one_of("idle", "run"),
        "a job that cannot be counted goes back to idle, or is run with the gap named",
    )
    update_interval: float = _knob("15 s", _duration, "time between live updates of a job's totals")
    ledger: Path = _knob(  # noqa: RUF009
        "/var/lib/condor_docker_net/ledger.sqlite", _absolute_path, "the node's ledger, on a local disk"
    )
    ap_ledger: Path = _knob(  # noqa: RUF009
        str(places.AP_LEDGER), _absolute_path, "the access point's ledger, in a folder of its own on a local disk"
    )
    export_dir: Path = _knob(  # noqa: RUF009
        str(places.LOCAL_EXPORTS), _absolute_path, "the shared folder through which ledgers pass their records on"
    )
    retention: float | None = _knob(
        "forever", amounts.retention, "how long ledgers, exports and whois keep a run, such as 90 days or 2 years"
    )
    metrics_dir: Path = _knob(  # noqa: RUF009
        str(places.METRICS), _absolute_path, "node_exporter's textfile folder; the default is used if it exists"
    )
    whois_connections: int = _knob("1,000,000", amounts.count, "how many connections whois keeps; 0 logs none")


KNOBS = {entry.name: Knob(PREFIX + entry.name.upper(), **entry.metadata) for entry in fields(Settings)}


def read(config: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """The settings, with the default in place of each bad knob, and what is wrong with those."""
    values, errors = {}, []
    for key, knob in KNOBS.items():
        if text := config.get(knob.name, "").strip():
            try:
                values[key] = knob.parse(text)
            except ValueError as error:
                errors.append(f"{knob.name} = {text[:200]}: {error}; mend it and run condor_reconfig")
    return Settings(**values), errors


def unknown(config: Mapping[str, str]) -> list[str]:
    """A complaint for each name that looks like one of ours but is not."""
    names = [knob.name for knob in KNOBS.values()]
    complaints = []
    for name in sorted(config):
        if name.startswith(PREFIX) and name not in names:
            near = difflib.get_close_matches(name, names, n=1, cutoff=0.85)
            remedy = f"did you mean {near[0]}?" if near else "remove it"
            complaints.append(f"{name} is not a knob of this version and has no effect; {remedy}")
    return complaints
