"""What a process needs to enter a run: its namespaces, and the mounts and variables that all parts give the job."""

import os

from ... import paths
from ...network import namespaces
from ...wire import protocol
from .. import NodeNetwork, Run
from .devices import Devices
from .link import Link
from .namespace import Namespace
from .ports import Ports


def descriptors(run: Run, uid: int) -> list[int]:
    """Open the run's network namespace, and the user namespace that owns it if this user needs that to enter."""
    network = os.open(run.part(Namespace).path, os.O_RDONLY)
    return [network, namespaces.owner(network)] if run.spec.has_user_namespace and uid != 0 else [network]


def surroundings(run: Run) -> list[bytes]:
    """Return the mounts and variables, as launcher/entry_steps.py reads them."""
    hosts, granted = run.part(Link).hosts_file, run.part(Devices).record
    mounts = [(protocol.WRITABLE, str(hosts), "/etc/hosts")] if hosts.exists() else []
    for mount in (*granted.nodes, *granted.mounts) if not run.spec.is_container else ():
        mounts.append((protocol.READ_ONLY if mount.read_only else protocol.WRITABLE, mount.source, mount.target))
    variables = _addresses(run) | granted.environment
    if run.spec.policy.containers:
        # A link, as a restarted daemon has a new socket. Should dockerd's be missing, DOCKER_HOST still leads to ours.
        mounts.append((protocol.IF_POSSIBLE, str(paths.PROXY_LINK), protocol.DOCKER_SOCKET))
        variables["DOCKER_HOST"] = f"unix://{paths.PROXY_SOCKET}"
    words = [*(word for mount in mounts for word in mount), "", *map("=".join, variables.items())]
    return [os.fsencode(word) for word in words]


def _addresses(run: Run) -> dict[str, str]:
    """Return the variables that tell a job where it can be reached. Only a job that asked to be gets any."""
    published, is_bridged = run.part(Ports).published, run.spec.mode == "bridge"
    if not published and not is_bridged:
        return {}
    address = run.record().address
    values = {"ADDRESS": address, "HOST": address if is_bridged else run.node.shared(NodeNetwork).uplink.address}
    values |= {f"PORT_{name}": str(port) for name, port in published.items()}
    return {f"DOCKER_NET_{name}": value for name, value in values.items() if value}
