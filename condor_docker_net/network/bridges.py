"""Makes a job's link a port of the site's Linux or Open vSwitch bridge."""

import socket
import threading
from dataclasses import dataclass
from pathlib import Path

from ..errors import Error
from . import ovs
from .branches import Branch
from .links import IFB_PREFIX, Link, netlink_to

BRIDGE_VLAN_INFO_PVID, BRIDGE_VLAN_INFO_UNTAGGED = 0x2, 0x4
_NET = Path("/sys/class/net")
_OF_A_BRIDGE = ("vlan_default_pvid", "stp_state", "forward_delay")  # the last in hundredths of a second
_branching = threading.Lock()
_LONGEST_STP_SECONDS = 60


@dataclass(frozen=True)
class Bridge:
    is_ovs: bool
    mtu: int
    default_vlan: int
    stp_seconds: float = 0  # that a new port waits, at most, before it forwards


def all_names() -> tuple[str, ...]:
    """Return the names of the node's Linux bridges."""
    return tuple(sorted(path.parent.name for path in _NET.glob("*/bridge")))


def is_private(name: str) -> bool:
    """Return whether a Linux bridge reaches no network card, not even through a bond, a VLAN or our branch."""
    ports = (_NET / port.name for port in (_NET / name).glob("brif/*"))
    return not name.startswith(IFB_PREFIX) and not any(
        (port / "device").exists() or any(port.glob("lower_*")) for port in ports
    )


def inspect(name: str, vlan: int | None) -> Bridge:
    """Return a bridge's properties. Raise an Error if it is missing, is no bridge, or would ignore the VLAN."""
    try:
        index = socket.if_nametoindex(name)
    except OSError:
        raise Error(f"DOCKER_NET_BRIDGE names {name}, but there is no such interface; make the bridge") from None
    with netlink_to(f"look at the bridge {name}") as netlink:
        (link,) = netlink.link("get", index=index)
    kind = link.get(("linkinfo", "kind"))
    if kind not in ("bridge", "openvswitch"):
        raise Error(f"DOCKER_NET_BRIDGE names {name}, which is not a Linux or Open vSwitch bridge")
    if kind == "openvswitch":
        return Bridge(True, link.get("mtu"), 0, _LONGEST_STP_SECONDS * ovs.runs_spanning_tree(name))
    if vlan and not link.get(("linkinfo", "data", "br_vlan_filtering")):
        raise Error(f"the bridge {name} would ignore VLAN {vlan}; turn its vlan_filtering on")
    vlan, stp, delay = (link.get(("linkinfo", "data", f"br_{key}")) or 0 for key in _OF_A_BRIDGE)
    return Bridge(False, link.get("mtu"), vlan, 2 * delay / 100 if stp else 0)


def ensure_branch(link: Link, bridge: Bridge) -> Branch:
    """Return the branch for a link whose bridge runs spanning tree. Its port may not be forwarding yet."""
    assert link.bridge
    with _branching:
        (branch := Branch.of(link.bridge, link.vlan, link.mtu)).make(link.mtu)
        if not branch.is_attached:
            _add_port(branch.port, link.bridge, link.vlan, bridge)
    return branch


def attach(link: Link, branch: Branch | None) -> None:
    assert link.bridge
    if branch:
        _enslave(link.name, branch.bridge, None, 0)
    else:
        _add_port(link.name, link.bridge, link.vlan, inspect(link.bridge, link.vlan))


def _add_port(port: str, name: str, vlan: int | None, bridge: Bridge) -> None:
    if bridge.is_ovs:
        ovs.add_port(name, port, vlan)
    else:
        _enslave(port, name, vlan, bridge.default_vlan)


def _enslave(port: str, bridge: str, vlan: int | None, default_vlan: int) -> None:
    with netlink_to(f"put {port} on the bridge {bridge}") as netlink:
        index = socket.if_nametoindex(port)
        netlink.link("set", index=index, master=socket.if_nametoindex(bridge))
        if vlan:  # bridge vlan add dev PORT vid N pvid untagged
            if default_vlan:
                netlink.vlan_filter("del", index=index, vlan_info={"vid": default_vlan})
            flags = BRIDGE_VLAN_INFO_PVID | BRIDGE_VLAN_INFO_UNTAGGED
            netlink.vlan_filter("add", index=index, vlan_info={"vid": vlan, "flags": flags})
