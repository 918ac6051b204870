"""Jobs that a trial leaves out. We count nothing for them, but the drop-in's BASE_CGROUP holds for every starter."""

from ..cgroups import naming
from ..cgroups.parent import Parent, weight_of
from ..condor import ads
from ..errors import Error
from ..hooks import protocol
from . import processes
from .node import Node
from .processes import Peer
from .server import Reply


async def left_out(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    """Give the job's parent cgroup the share of CPU that HTCondor gives the job, and have it swept up afterwards."""
    if not peer.starter or peer.starter in node.by_starter or not processes.is_startd(peer.grandparent):
        raise Error("only the prepare hook may say that")
    if site_base := node.config.site.get("BASE_CGROUP"):
        base = naming.base(node.layout, site_base, peer.starter)
        node.cgroup_bases.add(base)
        if node.layout.is_v2:
            cpus = ads.literal(ads.parse(arguments[0]), "Cpus", int) or 1
            parent = Parent(node.layout, base / naming.LEAF.format(peer.starter))
            parent.make()
            parent.set_cpu_weight(weight_of(cpus))
    return Reply(protocol.PASS)
