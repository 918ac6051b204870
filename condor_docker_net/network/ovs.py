"""Adds, deletes and asks about ports of Open vSwitch, through `ovs-vsctl`."""

import os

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
    parent = _vsctl("br-to-parent", bridge).strip()  # it may stand for one VLAN of another
    return "true" in _vsctl("get", "bridge", parent, "stp_enable", "rstp_enable").split()


def forwards(port: str) -> bool:
    """Return whether spanning tree, of either kind, lets the port forward."""
    return "state=forwarding" in _vsctl("get", "port", port, "status", "rstp_status").lower()
