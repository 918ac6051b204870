"""What a run's parent cgroup is called. The drop-in's BASE_CGROUP tells the starter the same."""

import re
from pathlib import PurePosixPath

from .layout import UNIFIED, Layout, cgroups_of

LEAF = "job{}"  # with the starter's pid
ADOPTED = "adopted"  # below a run's parent
OWN_BASE = "condor_docker_net"  # for sites that turn HTCondor's cgroups off


def base(layout: Layout, site_base: str, starter: int) -> PurePosixPath:
    """On v2 HTCondor works beside its own cgroup, and on v1 from the root."""
    top = cgroups_of(starter)[UNIFIED].parent if layout.is_v2 else PurePosixPath("/")
    return top / (site_base.strip("/") or OWN_BASE)


def starter_of(leaf: str) -> int | None:
    match = re.fullmatch(LEAF.format("([0-9]+)"), leaf)
    return int(match[1]) if match else None
