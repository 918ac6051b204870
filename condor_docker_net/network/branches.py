"""Bridges of our own, which stand between jobs and a site's bridge that runs spanning tree.

There a new port forwards only after twice the forward delay, usually 30 s, and begins that wait again whenever its
carrier drops, as it does when Docker takes the job's end. Each new port also makes every switch of the site forget its
addresses early. A branch has one port on the site's bridge, which waits once. It cannot make a loop, and so needs no
spanning tree itself: a job's table lets it send only from its own address.
"""

import errno
import hashlib
import os
import re
import socket
from dataclasses import dataclass

from ..errors import explained
from ..kernel.system import read_small, try_write
from . import links, ovs, routing, sysctls

BR_STATE_FORWARDING = "3"


@dataclass(frozen=True)
class Branch:
    key: str  # begins with a letter that no run's id has

    @classmethod
    def of(cls, bridge: str, vlan: int | None, mtu: int) -> "Branch":
        return cls("x" + hashlib.sha256(f"{bridge} {vlan} {mtu}".encode()).hexdigest()[:9])

    @property
    def bridge(self) -> str:
        return links.IFB_PREFIX + self.key

    @property
    def port(self) -> str:
        """The end of its veth pair that is on the site's bridge. The firewall takes it for a job's."""
        return links.PREFIX + self.key

    @property
    def is_attached(self) -> bool:
        return os.path.exists(f"/sys/class/net/{self.port}/master")

    def forwards(self) -> bool:
        if ovs.has(self.port):
            return ovs.forwards(self.port)
        return (read_small(f"/sys/class/net/{self.port}/brport/state") or "").strip() == BR_STATE_FORWARDING

    def make(self, mtu: int) -> None:
        """Make what is missing. The node itself gets no traffic from the branch, nor answers on it."""
        inner = links.PEER_PREFIX + self.key
        with explained(f"cannot make the bridge {self.bridge}"):
            pair = routing.add_veth(self.port, links.PORT_MAC, inner, links.PORT_MAC, mtu, None)
            links.change(routing.add_silent_bridge(self.bridge, mtu), pair, tolerated=errno.EEXIST)
            try_write(f"{sysctls.ROOT}/ipv4/conf/{self.bridge}/rp_filter", "1")
            for name in (self.bridge, self.port, inner):
                links.silence_ipv6(name, enabled=False)
            raised = (routing.set_state(name, up=True) for name in (self.bridge, self.port, inner))
            links.change(routing.set_master(inner, socket.if_nametoindex(self.bridge)), *raised)

    def delete(self) -> None:
        if ovs.has(self.port):
            ovs.delete_port(self.port)
        links.delete(self.port, self.bridge)


def existing() -> set[Branch]:
    pattern = f"(?:{links.PREFIX}|{links.IFB_PREFIX})(x[0-9a-f]{{9}})"
    return {Branch(match[1]) for _, name in socket.if_nameindex() if (match := re.fullmatch(pattern, name))}
