"""Turns IP forwarding on and off without changing anything else about the node."""

import json
from pathlib import Path

from ..kernel.system import replace_file
from ..paths import CLOSED_INTERFACES
from . import bridges, sysctls
from .links import run_id_of

_SYSCTL = Path("/proc/sys/net")
_NOT_UPLINKS = ("docker", "br-")


def _noted() -> dict[str, list[str]]:
    """Return, for each family that we turned on, the interfaces that did not forward then, and those that did."""
    noted: dict[str, list[str]] = json.loads(CLOSED_INTERFACES.read_text()) if CLOSED_INTERFACES.exists() else {}
    return noted


def ensure(family: str) -> None:
    """Turn on forwarding for "ipv4" or "ipv6"."""
    closed, conf = _noted(), _SYSCTL / family / "conf"
    if (conf / "all/forwarding").read_text().strip() == "0":
        interfaces = [path for path in conf.iterdir() if not run_id_of(path.name)]
        closed[family] = sorted(
            path.name
            for path in interfaces
            if path.name not in ("all", "default", "lo")
            and not path.name.startswith(_NOT_UPLINKS)
            and (path / "forwarding").read_text().strip() == "0"
        )
        others = {path.name for path in interfaces} - {"all", "default", "lo", *closed[family]}
        closed[f"{family} routing"] = sorted(others)
        replace_file(CLOSED_INTERFACES, json.dumps(closed).encode(), 0o600)
        for path in interfaces if family == "ipv6" else ():
            # A forwarding node drops its advertised default route unless accept_ra is 2.
            if (path / "accept_ra").read_text().strip() == "1":
                sysctls.change(str(path / "accept_ra"), "2")
        (conf / "all/forwarding").write_text("1")


def routing() -> tuple[tuple[str, tuple[str, ...]], ...]:
    """Return each family in which we turned forwarding on, with the interfaces that may route.

    Those are the ones that forwarded before, and later bridges for containers or virtual machines. The firewall keeps
    all others closed to each other, or the node would become a router between its networks.
    """
    closed, private = _noted(), set(filter(bridges.is_private, bridges.all_names()))
    return tuple(
        (family, tuple(sorted(private.difference(closed[family]).union(closed.get(f"{family} routing", ())))))
        for family in ("ipv4", "ipv6")
        if family in closed
    )


def restore(family: str) -> list[str]:
    """Turn forwarding off if we turned it on, unless a newer interface such as docker0 may need it. Return those."""
    closed = _noted()
    if family not in closed:
        return []
    conf = _SYSCTL / family / "conf"
    others = {path.name for path in conf.iterdir()} - {"all", "default", "lo", *closed[family]}
    if family == "ipv6":  # those with an address of global scope
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        others &= {row[5] for row in rows if row[3] == "00"}
    if not others:
        (conf / "all/forwarding").write_text("0")
        sysctls.restore(f"{conf}/*/accept_ra")
    return sorted(others)
