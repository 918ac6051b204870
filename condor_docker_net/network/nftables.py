"""Writes nftables tables through `nft`, and finds out over netlink which exist."""

from collections.abc import Iterable

from ..kernel.batches import Batcher
from ..kernel.system import run_program
from . import namespaces, netlink

SUBSYSTEM = 10 << 8  # NFNL_SUBSYS_NFTABLES
NFT_MSG_GETTABLE, NFTA_TABLE_NAME = 1, 1
NFT_MSG_GETSETELEM = 13
NFTA_SET_ELEM_LIST_TABLE, NFTA_SET_ELEM_LIST_SET, NFTA_SET_ELEM_LIST_ELEMENTS = 1, 2, 3
NFTA_LIST_ELEM, NFTA_SET_ELEM_KEY, NFTA_DATA_VALUE = 1, 1, 1
NFPROTO_INET, NFPROTO_NETDEV = 1, 5
FAMILIES = {4: "ip", 6: "ip6"}  # by IP version: the name of its tables' family, and of its header in a rule


def chain(name: str, rules: Iterable[str], hook: str = "", priority: int = 0, kind: str = "filter") -> str:
    """Return a chain in nft's syntax. With a hook it is a base chain, which accepts what its rules leave."""
    head = [f"type {kind} hook {hook} priority {priority}; policy accept;"] if hook else []
    return "\n  ".join([f"chain {name} {{", *head, *rules]) + "\n}"


def rewritten(family: str, name: str, parts: Iterable[str]) -> str:
    """Return the commands that make a table, or replace its rules. Its counters and the contents of its sets stay."""
    table = f"table {family} {name}"
    return "\n".join([table, f"flush {table}", f"{table} {{", *parts, "}\n"])


def deleted(family: str, name: str) -> str:
    """Return the commands that delete a table, if it exists."""
    return f"table {family} {name}\ndelete table {family} {name}\n"


def _nft(commands: str) -> None:
    run_program("nft", "-f", "-", stdin=commands)


# nft begins by reading all tables, and reads them again whenever another call has changed one meanwhile.
_ON_THE_NODE = Batcher(_nft, most=32)


def run(commands: str) -> None:
    """Carry out the commands atomically, in the calling thread's network namespace."""
    (_ON_THE_NODE.run if namespaces.is_thread_on_node() else _nft)(commands)


def tables() -> set[str]:
    """Return the names of the tables of all families."""
    answers = netlink.dump(netlink.NETLINK_NETFILTER, SUBSYSTEM | NFT_MSG_GETTABLE, bytes(4))
    return {netlink.text(netlink.attributes(body[4:])[NFTA_TABLE_NAME]) for _, body in answers}


def _of_set(family: int, table: str, name: str) -> bytes:
    named = netlink.attribute(NFTA_SET_ELEM_LIST_TABLE, table) + netlink.attribute(NFTA_SET_ELEM_LIST_SET, name)
    return bytes([family, 0, 0, 0]) + named


def element(family: int, table: str, name: str, key: bytes) -> bytes:
    """Return the attributes of one element of a set; nothing if there is no such element."""
    wanted = netlink.attribute(NFTA_DATA_VALUE, key)
    for kind in (NFTA_SET_ELEM_KEY, NFTA_LIST_ELEM, NFTA_SET_ELEM_LIST_ELEMENTS):
        wanted = netlink.attribute(kind | netlink.NLA_F_NESTED, wanted)
    try:
        body = netlink.get(
            netlink.NETLINK_NETFILTER, SUBSYSTEM | NFT_MSG_GETSETELEM, _of_set(family, table, name) + wanted
        )
    except FileNotFoundError:
        return b""
    return netlink.nested(body[4:], NFTA_SET_ELEM_LIST_ELEMENTS, NFTA_LIST_ELEM)


def elements(family: int, table: str, name: str) -> dict[bytes, bytes]:
    """Return the attributes of each element of a set, by its key; nothing if there is no such set."""
    question = _of_set(family, table, name)
    try:
        answers = list(netlink.dump(netlink.NETLINK_NETFILTER, SUBSYSTEM | NFT_MSG_GETSETELEM, question))
    except FileNotFoundError:
        return {}
    lists = (netlink.nested(body[4:], NFTA_SET_ELEM_LIST_ELEMENTS) for _, body in answers)
    return {
        netlink.nested(one, NFTA_SET_ELEM_KEY, NFTA_DATA_VALUE): one for each in lists for one in netlink.items(each)
    }


class KeptTable:
    """A table that is written only when its text has changed, or somebody has deleted it."""

    def __init__(self, name: str) -> None:
        self._name, self._written = name, ""

    def ensure(self, commands: str) -> None:
        if commands != self._written or self._name not in tables():
            self._written = ""
            run(commands)
            self._written = commands
