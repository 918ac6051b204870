"""The site's network, for bridged jobs: 198.51.100.0/24 on a second wire to the far host."""

import contextlib

FAR = "198.51.100.2"
BRIDGES = {
    "linux": ("ip link add site type bridge {options}; ip link set wire master site", "ip link del site"),
    "ovs": ("ovs-vsctl add-br site -- add-port site wire", "ovs-vsctl del-br site"),
}


@contextlib.contextmanager
def site_network(pool, kind="linux", vlan=None):
    make, remove = BRIDGES[kind]
    make = make.format(options="vlan_filtering 1" if vlan else "")
    if vlan and kind == "linux":
        make += f"; bridge vlan add dev wire vid {vlan}"
    wire = "ip link add wire up type veth peer name wire netns far"
    with pool.changed(f"{wire}; {make}; ip link set site up", f"{remove}; ip link del wire"):
        far_end = f"wire.{vlan}" if vlan else "wire"
        tagged = f"ip link add {far_end} up link wire type vlan id {vlan};" if vlan else ""
        pool.sh(f"ip link set wire up; {tagged} ip address add {FAR}/24 dev {far_end}", far=True)
        yield
