"""Removes the links, firewall rules and cgroups that a stopped daemon leaves. Each step is safe to repeat."""

import json
import os
import shutil
import socket
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from .. import paths
from ..cgroups import layout, parent
from ..cgroups.layout import OWN_BASE, starter_of
from ..kernel.system import PATH, run_program
from ..network import (
    branches,
    conntrack,
    firewall,
    forwarding,
    iptables,
    links,
    namespaces,
    shared_queues,
    site_chains,
    sysctls,
)
from .files import Host

_PREFIXES = (links.PREFIX, links.IFB_PREFIX)


def remove_links(this: Host) -> Iterator[str]:
    for _, name in socket.if_nameindex():
        if links.run_id_of(name) or name in shared_queues.DEVICES:
            links.delete(name)
            yield f"deleted the interface {name}"
    for branch in branches.existing():
        branch.delete()
        yield f"deleted the bridge {branch.bridge}"
    namespaces.remove_pinboard(paths.NAMESPACES)


def remove_rules(this: Host) -> Iterator[str]:
    """Restore forwarding, then delete our rules. In the other order the node would be an open router meanwhile."""
    for family, program in (("ipv4", "iptables"), ("ipv6", "ip6tables")):
        if needy := forwarding.restore(family):
            yield (
                f"left {family} forwarding on, as {', '.join(needy[:4])} may need it; "
                "reboot, or see to it that the node does not route between its networks"
            )
        iptables.remove(program)
    conntrack.restore()
    sysctls.restore(f"{sysctls.ROOT}/ipv4/conf/lo/*")
    if shutil.which("nft", path=PATH):
        site_chains.remove()
        entries = json.loads(run_program("nft", "--json", "list", "tables"))["nftables"]
        for table in (entry["table"] for entry in entries if "table" in entry):
            if table["name"].startswith((firewall.TABLE, *_PREFIXES)):
                run_program("nft", "delete", "table", table["family"], table["name"])
                yield f"deleted the nftables table {table['name']}"


def remove_cgroups(this: Host) -> Iterator[str]:
    """Remove the remaining parent cgroups, such as uncounted jobs', which the daemon sweeps only now and then."""
    if this.has_systemd:
        run_program("systemctl", "stop", "*-condor_docker_net.slice", timeout=300)
    base = Path(this.config.site.get("BASE_CGROUP", "")).name
    for mount in set(layout.detect().mounts.values()):
        for folder, _, _ in os.walk(mount, topdown=False):
            parts = Path(folder).relative_to(mount).parts
            is_ours = OWN_BASE in parts or any(above == base and starter_of(name) for above, name in pairwise(parts))
            is_ours |= Path(folder).match(layout.STAGING.format("*"))
            if is_ours and (failure := parent.remove_one(folder)):
                yield f"left the cgroup {failure}"
