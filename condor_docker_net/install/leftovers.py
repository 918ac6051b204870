"""What the daemon leaves in the kernel when it stops. Each step is safe to repeat."""

import contextlib
import json
import os
import shutil
import socket
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from .. import paths
from ..cgroups import layout, naming
from ..network import firewall, forwarding, iptables, links, namespaces
from ..system import PATH, run_program
from .files import Host

_PREFIXES = (links.PREFIX, links.IFB_PREFIX)


def remove_links(this: Host) -> Iterator[str]:
    for _, name in socket.if_nameindex():
        if links.run_id_of(name):
            links.delete(name)
            yield f"deleted the interface {name}"
    namespaces.remove_pinboard(paths.NAMESPACES)


def remove_rules(this: Host) -> Iterator[str]:
    """Forwarding goes first, as it is our table that keeps the node from being a router."""
    for family, program in (("ipv4", "iptables"), ("ipv6", "ip6tables")):
        if needy := forwarding.restore(family):
            yield (
                f"left {family} forwarding on, as {', '.join(needy[:4])} may need it; "
                "reboot, or see to it that the node does not route between its networks"
            )
        iptables.remove(program)
    if shutil.which("nft", path=PATH):
        entries = json.loads(run_program("nft", "--json", "list", "tables"))["nftables"]
        for table in (entry["table"] for entry in entries if "table" in entry):
            if table["name"] == firewall.TABLE or table["name"].startswith(_PREFIXES):
                run_program("nft", "delete", "table", table["family"], table["name"])
                yield f"deleted the nftables table {table['name']}"


def remove_cgroups(this: Host) -> Iterator[str]:
    """The parents of jobs that were not counted, which the daemon sweeps up only now and then."""
    if this.has_systemd:
        run_program("systemctl", "stop", "*-condor_docker_net.slice", timeout=300)
    base = Path(this.config.site.get("BASE_CGROUP", "")).name
    for mount in set(layout.detect().mounts.values()):
        for folder, _, _ in os.walk(mount, topdown=False):
            parts = Path(folder).relative_to(mount).parts
            if naming.OWN_BASE in parts or any(
                above == base and naming.starter_of(name) for above, name in pairwise(parts)
            ):
                try:
                    with contextlib.suppress(FileNotFoundError):
                        os.rmdir(folder)
                except OSError as error:
                    yield f"left the cgroup {folder}: {error.strerror}"
