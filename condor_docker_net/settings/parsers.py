"""Parses knob values as people type them. Each parser raises a ValueError that says what it expected."""

import contextlib
import re
from collections.abc import Callable
from decimal import Decimal
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import TypeVar

from ..values import OUTSIDE, AddressPool, Rule

MAX_LOOPBACK_PORTS = 32
MAX_CLASSES = 8
MAX_NETWORKS = 256  # in one class, or one rule
MAX_RULES = 64
_SECONDS = {"": 1, "s": 1, "sec": 1, "second": 1, "ms": 0.001, "m": 60, "min": 60, "minute": 60}
_DAYS = {"": 1, "d": 1, "day": 1, "w": 7, "wk": 7, "week": 7, "mo": 31, "month": 31, "y": 366, "yr": 366, "year": 366}
_LONG_UNITS = ("d", "day", "w", "week")
_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "million": 10**6}
_MAX_COUNT = 10**9
_POWERS = "kmgtp"
NOTHING = ("none", "off", "unlimited")

T = TypeVar("T")


def bare(text: str) -> str:
    return text.strip().strip("\"'").strip()


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s,;]+", re.sub(r"\s*([-/])\s*", r"\1", bare(text)))


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if (word := bare(text).lower()) not in choices:
            raise ValueError(f"expected {', '.join(choices[:-1])} or {choices[-1]}")
        return word

    return parse


def or_auto(parse: Callable[[str], T]) -> Callable[[str], T | None]:
    return lambda text: None if bare(text).lower() == "auto" else parse(text)


def boolean(text: str) -> bool:
    word = bare(text).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("expected true or false")
    return word in ("true", "yes", "on", "1")


def integer(text: str, low: int, high: int, what: str) -> int:
    digits = bare(text)
    if not re.fullmatch(r"[0-9]{1,9}", digits) or not low <= int(digits) <= high:
        raise ValueError(f"expected {what} from {low} to {high}")
    return int(digits)


def mtu(text: str) -> int:
    return integer(text.replace(",", ""), 1280, 65535, "auto or a number of bytes")


def vlan(text: str) -> int:
    return integer(text, 1, 4094, "a VLAN id")


def duration(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+) *([a-z]*)", bare(text).lower())
    factor = match and (_SECONDS.get(match[2]) or _SECONDS.get(match[2].removesuffix("s")))
    if not match or not factor or not 0.5 <= float(match[1]) * factor <= 3600:
        raise ValueError("expected a time from 0.5 s to 60 min, such as 15, 15s or 2 min")
    return float(match[1]) * factor


def period(text: str) -> float:
    """Return the seconds in a text like "2h", "90 min" or "1 day 12 hours"."""
    units = _SECONDS | dict.fromkeys(("h", "hr", "hour"), 3600) | {unit: 86400 * _DAYS[unit] for unit in _LONG_UNITS}
    part = r"([0-9]{1,9}(?:\.[0-9]+)?) *([a-z]+)[ ,]*"
    parts = re.findall(part, plain) if re.fullmatch(f"(?:{part})+", plain := bare(text).lower()) else []
    seconds = [float(number) * (units.get(unit) or units.get(unit.removesuffix("s"), 0)) for number, unit in parts]
    if not seconds or not all(seconds) or not 1 <= sum(seconds) <= 366 * 86400:
        raise ValueError("expected a time with its unit, from 1 s to a year, such as 90 min, 2h or 3 days")
    return sum(seconds)


def _amount(text: str) -> tuple[float, str] | None:
    plain = re.sub(r"(?<=[0-9])[,_ ](?=[0-9]{3}\b)", "", bare(text).lower())
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,2})?) *([a-z]*)", plain)
    return (float(match[1]), match[2]) if match else None


def retention(text: str) -> float | None:
    """Return a period in seconds, or None for forever. Months have 31 days and years 366, so nothing goes early."""
    if bare(text).lower() in ("forever", "unlimited", "0"):
        return None
    number, unit = _amount(text) or (0, "")
    days = number * (_DAYS.get(unit) or _DAYS.get(unit.removesuffix("s") or "s", 0))
    if days < 1:
        raise ValueError("expected forever, or at least a day, such as 90 days, 18 months or 2 years")
    return days * 86400


def count(text: str) -> int:
    number, unit = (0, "") if bare(text).lower() in ("off", "false", "none") else _amount(text) or (0, "?")
    if unit not in _FACTORS or number * _FACTORS[unit] > _MAX_COUNT:
        raise ValueError(f"expected a number up to {_MAX_COUNT:,}, such as 500000 or 2M")
    return round(number * _FACTORS[unit])


def _quantity(text: str, units: str) -> tuple[Decimal, int, str] | None:
    """Split a text like "1.5 GB" into its number, the power of its prefix (0 without one) and its unit."""
    digits = r"[0-9]{1,3}(?:,[0-9]{3})+|[0-9]{1,20}"
    number = rf"(?:(?:{digits})(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]{{1,2}})?"
    match = re.fullmatch(rf"({number})\s*([{_POWERS}]?)({units})", bare(text), re.IGNORECASE | re.ASCII)
    if not match:
        return None
    return Decimal(match[1].replace(",", "")), ["", *_POWERS].index(match[2].lower()), match[3]


def rate(text: str) -> float:
    """Return a rate in Mb/s, or 0 for no limit."""
    if bare(text).lower() in NOTHING:
        return 0
    if quantity := _quantity(text, r"(?:b|bits?)(?:ps|\s*/\s*s(?:ec)?)?|"):
        number, power, unit = quantity
        if unit.startswith("B") and not unit.lower().startswith("bit"):
            raise ValueError("expected bits a second, as in 100 Mb/s; a capital B would mean bytes")
        value = float(number * Decimal(1000) ** (power - 2) if power or unit else number)
        if value == 0 or 0.1 <= value <= 10**6:
            return value
    raise ValueError("expected a rate from 0.1 Mb/s to 1 Tb/s, such as 100, 100 Mb/s or 1G")


def size(text: str) -> int:
    """Return a size in bytes, or 0 for no limit."""
    if bare(text).lower() in NOTHING:
        return 0
    if quantity := _quantity(text, r"i?b?|bytes?"):
        number, power, unit = quantity
        value = number * (1024 if unit.lower().startswith("i") else 1000) ** power
        if value == 0 or 1 <= value < 1 << 62:
            return int(value)
    raise ValueError("expected a number of bytes, such as 500000, 20 GB or 1.5 TiB")


def subnet(version: int, longest_prefix: int) -> Callable[[str], IPv4Network | IPv6Network]:
    def parse(text: str) -> IPv4Network | IPv6Network:
        try:
            network = ip_network(bare(text).replace(" ", ""), strict=False)
        except ValueError:
            raise ValueError(f"expected an IPv{version} network as ADDRESS/LENGTH") from None
        if network.version != version or not 8 <= network.prefixlen <= longest_prefix:
            raise ValueError(f"expected an IPv{version} network with a length from /8 to /{longest_prefix}")
        first = network.network_address
        if first.is_loopback or first.is_link_local or first.is_multicast or first.is_unspecified:
            raise ValueError("expected ordinary unicast addresses")
        return network

    return parse


def _port_range(word: str) -> tuple[int, int]:
    first, dash, last = word.partition("-")
    low = integer(first, 1, 65535, "ports")
    return low, integer(last, low, 65535, "a range that ends") if dash else low


def ports(text: str) -> tuple[int, ...]:
    found: set[int] = set()
    for low, high in map(_port_range, _words(text)):
        found.update(range(low, high + 1))
        if len(found) > MAX_LOOPBACK_PORTS:
            raise ValueError(f"expected at most {MAX_LOOPBACK_PORTS} ports")
    return tuple(sorted(found))


def absolute_path(text: str) -> Path:
    if not (path := Path(bare(text))).is_absolute():
        raise ValueError("expected an absolute path")
    return path


def command(text: str) -> tuple[str, ...]:
    if not (words := re.findall(r"[^\s,\"']+", text)):
        raise ValueError("expected the name of a device plugin, and its arguments")
    return tuple(words)


def interface(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,14}", name := bare(text), re.ASCII):
        raise ValueError("expected the name of an interface")
    return name


def _network(word: str) -> str:
    with contextlib.suppress(ValueError):
        if "%" not in word:  # a scope may be any text
            return str(ip_network(word, strict=False))
    raise ValueError(f"expected an address or ADDRESS/LENGTH, not {word[:50]!r}")


def networks(text: str) -> tuple[str, ...]:
    if not 0 < len(words := _words(text)) <= MAX_NETWORKS:
        raise ValueError(f"expected 1 to {MAX_NETWORKS} networks")
    return tuple(map(_network, words))


def class_names(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(word.lower() for word in _words(text)))
    if len(set(names) - {OUTSIDE}) > MAX_CLASSES:
        raise ValueError(f"expected at most {MAX_CLASSES} classes")
    for name in names:
        if name == "any" or not re.fullmatch(r"[a-z][a-z0-9_]{0,31}", name):
            raise ValueError("expected names of letters, digits and _, other than any")
    return names


def rules(text: str) -> tuple[Rule, ...]:
    """Parse rules like `allow|deny NETWORK... [tcp|udp] [port PORT...]`. A network may be `any` or a class name."""
    start, *parts = re.split(r"(?<![^\s,;])(allow|deny)(?![^\s,;])", bare(text).lower())
    if _words(start) or len(parts) > 2 * MAX_RULES:
        raise ValueError(f"expected up to {MAX_RULES} rules that each begin with allow or deny")
    return tuple(_rule(verb == "allow", _words(rest)) for verb, rest in zip(parts[::2], parts[1::2], strict=True))


def _rule(allow: bool, words: list[str]) -> Rule:
    if not 0 < len(words) <= MAX_NETWORKS:
        raise ValueError(f"expected 1 to {MAX_NETWORKS} networks and ports after each allow or deny")
    places, protocols, ranges = [], [], []
    for word in words:
        if word in ("tcp", "udp"):
            protocols.append(word)
        elif re.fullmatch(r"[0-9-]+", word):
            ranges.append(_port_range(word))
        elif word in ("any", "all"):
            places += ["0.0.0.0/0", "::/0"]
        elif word not in ("to", "port", "ports"):
            places.append(word if word.isidentifier() else _network(word))
    if words[-1] in ("to", "port", "ports"):
        raise ValueError(f"expected more after {words[-1]!r}")
    both = ["tcp", "udp"] if ranges else []
    conditions = tuple(places or ["0.0.0.0/0", "::/0"]), tuple(sorted({*(protocols or both)})), tuple(ranges)
    return Rule(allow, *conditions, " ".join(["allow" if allow else "deny", *words])[:100])


def address_pool(text: str) -> AddressPool | None:
    """Parse `FIRST-LAST/LENGTH via GATEWAY`, or return None for `dhcp`."""
    words = [word for word in _words(text.lower()) if word not in ("via", "gateway")]
    if words == ["dhcp"]:
        return None
    with contextlib.suppress(ValueError):
        span, *gateways = words
        addresses, length = span.split("/")
        first, _, last = addresses.partition("-")
        network = IPv4Interface(f"{first}/{length}").network
        low, high = IPv4Address(first), IPv4Address(last or first)
        gateway = IPv4Address(" ".join(gateways)) if gateways else None
        inside = network[0] < low <= high < network[-1]
        if inside and (gateway is None or (gateway in network and not low <= gateway <= high)):
            return AddressPool(str(low), str(high), network.prefixlen, str(gateway) if gateway else None)
    raise ValueError("expected dhcp, or FIRST-LAST/LENGTH via GATEWAY, in one network, the gateway outside the range")
