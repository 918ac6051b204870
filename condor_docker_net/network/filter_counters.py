"""Reads the counters of a job's nftables table over netlink, because running `nft` for each sample is too slow."""

import struct
from collections.abc import Mapping

from ..values import OUTSIDE, Policy
from . import filters, netlink, nftables

NFT_MSG_GETOBJ = 19
NFT_OBJECT_COUNTER = 1
NFTA_OBJ_TABLE, NFTA_OBJ_NAME, NFTA_OBJ_TYPE, NFTA_OBJ_DATA = 1, 2, 3, 4
NFTA_COUNTER_BYTES, NFTA_COUNTER_PACKETS = 1, 2
_NFGENMSG = struct.Struct("B3x")
ETHERNET_HEADER = 14
PACKETS = ".packets"


def read(table: str, policy: Policy) -> dict[str, int]:
    """Map each counter's name to its bytes with Ethernet headers, and name + PACKETS to its packets; {} if no table."""
    counts = {}
    for name, (size, packets) in named(nftables.NFPROTO_NETDEV, table).items():
        counts[name] = size + packets * ETHERNET_HEADER * filters.lacks_header(name, policy)
        counts[name + PACKETS] = packets
    return counts


def named(family: int, table: str) -> dict[str, tuple[int, int]]:
    """Map NAME to the bytes and packets of each counter in the table that is called n_NAME."""
    question = _NFGENMSG.pack(family) + netlink.attribute(NFTA_OBJ_TABLE, table)
    answers = netlink.dump(netlink.NETLINK_NETFILTER, nftables.SUBSYSTEM | NFT_MSG_GETOBJ, question)
    return {name[2:]: counts for name, counts in (_parse(body) for _, body in answers) if name.startswith("n_")}


def single(family: int, table: str, name: str) -> tuple[int, int]:
    """Return the bytes and packets of the counter n_NAME. Raises FileNotFoundError if there is none."""
    question = _NFGENMSG.pack(family) + netlink.attribute(NFTA_OBJ_TABLE, table)
    question += netlink.attribute(NFTA_OBJ_NAME, f"n_{name}")
    question += netlink.attribute(NFTA_OBJ_TYPE, NFT_OBJECT_COUNTER.to_bytes(4))
    return _parse(netlink.get(netlink.NETLINK_NETFILTER, nftables.SUBSYSTEM | NFT_MSG_GETOBJ, question))[1]


def _parse(body: bytes) -> tuple[str, tuple[int, int]]:
    fields = netlink.attributes(body[_NFGENMSG.size :])
    data = netlink.attributes(fields[NFTA_OBJ_DATA])
    size, packets = (int.from_bytes(data.get(key, b"")) for key in (NFTA_COUNTER_BYTES, NFTA_COUNTER_PACKETS))
    return netlink.text(fields[NFTA_OBJ_NAME]), (size, packets)


def by_class(counts: Mapping[str, int], direction: str, policy: Policy, total: int) -> dict[str, int]:
    """Divide the interface's total among the traffic classes, in proportion to their counters.

    Normally the counters agree with the interface to the byte. They differ by what the shaper dropped behind them,
    or what passed while the table was away; that is spread over the classes by their size.
    """
    seen = max(counts.get(direction, 0), sum(counts.get(f"{direction}_{name}", 0) for name in policy.classes), 1)
    shares = {name: counts.get(f"{direction}_{name}", 0) * total // seen for name in policy.classes}
    return shares | {OUTSIDE: total - sum(shares.values())} if shares else {}
