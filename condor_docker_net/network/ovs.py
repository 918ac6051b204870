"""Adds, deletes and asks about ports of Open vSwitch, through `ovs-vsctl`."""

import os

from ..errors import Error
from ..kernel.system import run_program


def _vsctl(*words: str) -> str:
    return run_program("ovs-vsctl", "--timeout=20", *words)


def has(port: str) -> bool:
    return os.path.realpath(f"/sys/class/net/{port}/master").endswith("/ovs-system")


def add_port(bridge: str, port: str, vlan: int | None) -> None:
    """Add a port, in place of any of that name. It is transient, so Open vSwitch forgets it at the next boot."""
    settings = ["other_config:transient=true", *[f"tag={vlan}"] * bool(vlan)]
    _vsctl("--if-exists", "del-port", port, "--", "add-port", bridge, port, *settings)


def delete_port(port: str) -> None:
    """Delete a port, if it exists. Unlike a Linux bridge's, it would outlast its interface."""
    _vsctl("--if-exists", "del-port", port)


def runs_spanning_tree(bridge: str) -> bool:
    """Return whether a bridge runs rapid spanning tree. Raise an Error for the classic kind, which we cannot join.

    There a new port can take another's number, and the uplink then stops for 30 s. One that stays out of the tree
    gets no broadcasts, and so neither DHCP nor ARP.
    """
    parent = _vsctl("br-to-parent", bridge).strip()  # it may stand for one VLAN of another
    is_classic, is_rapid = (
        word == "true" for word in _vsctl("get", "bridge", parent, "stp_enable", "rstp_enable").split()
    )
    if is_classic:
        raise Error(
            f"the bridge {parent} has stp_enable, so a job's port could stop its uplink; use rstp_enable instead"
        )
    return is_rapid


def forwards(port: str) -> bool:
    return "rstp_port_state=Forwarding" in _vsctl("get", "port", port, "rstp_status")
