"""What a vanilla job finds at its end of the link: the node's MAC address and name, and in node mode its addresses."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...errors import Error
from ...kernel.system import replace_file
from ...network import addresses, hostnames, links, node_view, own_name
from ...network.links import Link
from ...network.node_view import View
from .. import NodeNetwork, Run


async def survey(run: Run) -> View | None:
    """Return what a job in node mode is to see of the node, or None for any other job."""
    if run.spec.mode != "node":
        return None
    lent = {name for names in run.spec.devices.values() for name in names}
    return await asyncio.to_thread(node_view.survey, run.node.shared(NodeNetwork).uplink.name, lent)


def adapted(run: Run, link: Link, view: View | None, taken: Callable[[], set[str]]) -> Link:
    """Return a routed link with the node's MAC address, and in node mode with a stand-in for each of its addresses."""
    network, settings = run.node.shared(NodeNetwork), run.node.settings
    if not view:
        return replace(link, mac=network.uplink.mac or link.mac, node_addresses=network.own_addresses)
    wearers = view.wearers(ipv6=settings.ipv6 is not False)
    others = taken() - {each.private for each in link.stand_ins}
    stand_ins = addresses.stand_ins(wearers, link.address, others, settings.subnet, network.subnet6)
    address6 = next((each.private for each in stand_ins if ":" in each.private), None)
    name = view.interfaces[0].name
    return replace(link, address6=address6, mac=view.macs()[name], job_name=name, stand_ins=stand_ins)


async def furnish(run: Run, link: Link | None, namespace: Path, view: View | None, hosts_file: Path) -> None:
    """Set up the namespace, and write the /etc/hosts that the job is to see, if that must differ from the node's."""
    node, network = run.node, run.node.shared(NodeNetwork)
    if link and view:
        if link.address6:
            await network.wear_ipv6()
        await asyncio.to_thread(node_view.furnish, namespace, link, view)
        # A name that resolves to loopback, as Debian sets it up, would lead the job to nobody but itself.
        own = [] if network.named else [*network.own_addresses]
    else:
        await asyncio.to_thread(links.configure_inside, link, namespace)
        own = list(dict.fromkeys([link.address, *link.meant_for_node])) if link else ["127.0.0.1"]
    if own and Path("/etc/hosts").exists():
        hosts = await asyncio.to_thread(hostnames.private_hosts, own, node.config.site.get("FULL_HOSTNAME", ""))
        replace_file(hosts_file, hosts, 0o644)
    if link and link.meant_for_node:
        try:
            await asyncio.to_thread(own_name.pass_on, namespace, link)
        except Error as error:
            node.warnings.set("own name", f"jobs reach this node by its address, but not by its name: {error}")
        else:
            node.warnings.set("own name", None)
