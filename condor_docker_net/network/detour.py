"""Filters what a job receives on a kernel without nftables' egress hook, which came in Linux 5.16.

tc hands each packet that is leaving for the job to the ingress hook of the job's IFB device. The job's chain for
received packets hangs there instead, marks what it lets through, and gives that back to the link.
"""

import functools

from ..errors import Error
from ..kernel.system import run_program
from . import nftables
from .links import Link

_MARK = "0x63646e05"


@functools.cache
def is_needed() -> bool:
    def takes(hook: str) -> bool:
        table = nftables.rewritten(
            "netdev", "condor_docker_net_probe", [nftables.chain("c", (), f'{hook} device "lo"')]
        )
        try:
            run_program("nft", "--check", "-f", "-", stdin=table)
        except Error:
            return False
        return True

    return not takes("egress") and takes("ingress")


def way_back(link: Link) -> str:
    """Return the end of a rule that lets a packet through to the job."""
    return f'meta mark set {_MARK} fwd to "{link.name}"'


def lay(link: Link, queue: str | None) -> None:
    """Begin the detour, or change it. `queue` is a device through which the packets are to pass afterwards."""
    onward = f"action mirred egress redirect dev {queue}" if queue else "action pass"
    egress = f"filter replace dev {link.name} egress protocol all"
    commands = (
        f"qdisc replace dev {link.name} clsact",
        f"{egress} pref 1 handle {_MARK} fw {onward}",
        f"{egress} pref 2 handle 1 basic action mirred ingress redirect dev {link.ifb}",
    )
    run_program("tc", "-batch", "-", stdin="".join(f"{line}\n" for line in commands))
