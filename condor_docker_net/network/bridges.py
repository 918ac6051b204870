"""Makes a job's link a port of the site's Linux or Open vSwitch bridge."""

import socket
from dataclasses import dataclass
from pathlib import Path

from ..errors import Error
from ..kernel.system import run_program
from .links import Link, netlink_to

BRIDGE_VLAN_INFO_PVID, BRIDGE_VLAN_INFO_UNTAGGED = 0x2, 0x4
_NET = Path("/sys/class/net")
_OVS = ("ovs-vsctl", "--timeout=20")


@dataclass(frozen=True)
class Bridge:
    is_ovs: bool
    mtu: int
    default_vlan: int


def all_names() -> tuple[str, ...]:
    """Return the names of the node's Linux bridges."""
    return tuple(sorted(path.parent.name for path in _NET.glob("*/bridge")))


def is_private(name: str) -> bool:
    """Return whether a Linux bridge reaches no network card, not even through a bond or a VLAN."""
    ports = (_NET / port.name for port in (_NET / name).glob("brif/*"))
    return not any((port / "device").exists() or any(port.glob("lower_*")) for port in ports)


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
        return Bridge(True, link.get("mtu"), 0)
    if vlan and not link.get(("linkinfo", "data", "br_vlan_filtering")):
        raise Error(f"the bridge {name} would ignore VLAN {vlan}; turn its vlan_filtering on")
    return Bridge(False, link.get("mtu"), link.get(("linkinfo", "data", "br_vlan_default_pvid")) or 0)


def attach(link: Link) -> None:
    assert link.bridge
    bridge = inspect(link.bridge, link.vlan)
    if bridge.is_ovs:
        # Open vSwitch forgets a transient port at the next boot.
        settings = ["other_config:transient=true", *([f"tag={link.vlan}"] if link.vlan else [])]
        run_program(*_OVS, "--if-exists", "del-port", link.name, "--", "add-port", link.bridge, link.name, *settings)
        return
    with netlink_to(f"put {link.name} on the bridge {link.bridge}") as netlink:
        index = socket.if_nametoindex(link.name)
        netlink.link("set", index=index, master=socket.if_nametoindex(link.bridge))
        if link.vlan:  # bridge vlan add dev LINK vid N pvid untagged
            if bridge.default_vlan:
                netlink.vlan_filter("del", index=index, vlan_info={"vid": bridge.default_vlan})
            flags = BRIDGE_VLAN_INFO_PVID | BRIDGE_VLAN_INFO_UNTAGGED
            netlink.vlan_filter("add", index=index, vlan_info={"vid": link.vlan, "flags": flags})


def detach(link: Link) -> None:
    """Delete the link's Open vSwitch port, if it has one. A Linux bridge drops a port with its interface."""
    if link.on_ovs:
        run_program(*_OVS, "--if-exists", "del-port", link.name)
