"""Steers connections for the node's addresses to the jobs in `node` mode that listen for them.

A connection's first packet passes the site's input rules as if it were for the node. If they accept it and no socket
of the node's wants it, it goes round again by loopback, and is then translated to the job's stand-in address. The
connection's later packets are simply forwarded. A job's own connections to the node take the same turn by loopback,
so the site's rules see them as they would on a node without the plugin.

A first packet for a port that the map lacks is withheld and shown to the daemon, which looks for a listener and sends
the packet on. A connection waits so for a few seconds at most, so without a daemon a refusal is merely late.
"""

import contextlib
import random
import socket
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from ipaddress import ip_address, ip_network

from ..kernel.system import read_small
from . import conntrack, netlink, nftables, own_name, sysctls
from .links import NODE_MODE_GROUP
from .nftables import chain

TABLE = "condor_docker_net_ports"
NFULNL_MSG_CONFIG = 4 << 8 | 1
NFULA_CFG_CMD, NFULA_CFG_MODE, NFULNL_CFG_CMD_BIND, NFULNL_COPY_PACKET, NFULA_PAYLOAD = 1, 2, 1, 2, 9
_LOG_GROUP = 0x6364
_AGAIN_MARK, _ANSWERED_MARK = 0x63646E03, 0x63646E04  # on its way round again: from our rules, and from the daemon
_LAST = 2**31 - 2  # the priority just before conntrack confirms a connection
_WAIT_SECONDS = 4
_MAX_WITHHELD, _PER_SECOND = 8192, 1000  # connections and packets; a port scan's further ones are refused unasked
_PIECE = 1232  # bytes of an IPv6 fragment that fits any link
_CHECKSUM_AT: dict[int, int] = {socket.IPPROTO_TCP: 16, socket.IPPROTO_UDP: 6}

Key = tuple[str, int, int]  # one of the node's addresses, a protocol and a port


def render(routes: Mapping[Key, str], subnets: Iterable[str]) -> str:
    """Return a table for each subnet's IP version. `routes` has the stand-in address for each key."""
    return "".join(_table(routes, subnet) for subnet in subnets)


def _table(routes: Mapping[Key, str], subnet: str) -> str:
    version = ip_network(subnet).version
    ip, kind, loopback = nftables.FAMILIES[version], f"ipv{version}_addr", "127.0.0.0/8" if version == 4 else "::1"
    key = f"{ip} daddr . meta l4proto . th dport"
    flow, key_type = f"{key} . {ip} saddr . th sport", f"{kind} . inet_proto . inet_service"
    flow_type, withhold = f"{key_type} . {kind} . inet_service", f"log group {_LOG_GROUP} queue-threshold 1 drop"
    for_us = ["ct state != new accept", "ct status dnat accept", "fib daddr type != local accept"]
    last = [
        *for_us,
        "meta l4proto != { tcp, udp } accept",
        "tcp flags & (syn | ack) != syn accept",
        f"{ip} daddr {loopback} accept",
        own_name.WANTED,
        f"iif != lo {key} @taken ct status & confirmed == 0 goto again",
        f"meta mark {_ANSWERED_MARK} accept",
        f"{flow} != @asked add @asked {{ {flow} }} add @waiting {{ {flow} }}",
        f"{flow} @waiting limit rate {_PER_SECOND}/second burst {_PER_SECOND} packets {withhold}",
    ]
    again = f"meta mark set {_AGAIN_MARK} dup to {loopback.replace('.0/8', '.1')} device lo drop"
    as_node = f"{ip} saddr {subnet} snat to ct original {ip} daddr"
    marked = f"meta mark {{ {_AGAIN_MARK}, {_ANSWERED_MARK} }}"
    # Translation is decided when a packet is first tracked, and only on arrival can we ask for a socket.
    sending = [f"{marked} notrack accept", f"oif lo {key} @taken meta mark set {_AGAIN_MARK} notrack"]
    # Setting the zone has an untracked packet tracked again. It must come before fragments are put together.
    arriving = ["iif != lo accept", f"{marked} ct zone set 0", f"meta mark {_AGAIN_MARK} meta mark set 0"]
    inward = ["iif != lo accept", own_name.WANTED, f"{key} @taken meta mark set 0 dnat to {key} map @ports"]
    parts = [
        f"map ports {{ type {key_type} : {kind}; }}",
        f"set taken {{ type {key_type}; }}",  # its keys, since older kernels cannot test for a key in a map
        *(
            f"set {name} {{ type {flow_type}; flags dynamic, timeout; timeout {seconds}s; size {_MAX_WITHHELD}; }}"
            for name, seconds in (("waiting", _WAIT_SECONDS), ("asked", 3 * _WAIT_SECONDS))
        ),
        chain("again", [again]),
        chain("first", [f"iifgroup != {NODE_MODE_GROUP} accept", *for_us, "goto again"], "input", -200),
        chain("last", last, "input", _LAST),
        chain("sending", sending, "output", -300),
        chain("arriving", arriving, "prerouting", -450),
        chain("inward", inward, "prerouting", -99, "nat"),
        chain("to_node", [f"iif lo {as_node}"], "input", 99, "nat"),
        chain("to_job", [f"oifgroup {NODE_MODE_GROUP} {as_node}"], "postrouting", 99, "nat"),
    ]
    ours = sorted((key, to) for key, to in routes.items() if ip_address(to).version == version)
    targets = {f"{address} . {protocol:d} . {port:d}": to for (address, protocol, port), to in ours}
    filling = f"flush map {ip} {TABLE} ports\nflush set {ip} {TABLE} taken\n"
    for name, elements in (("ports", map(" : ".join, targets.items())), ("taken", targets)) if targets else ():
        filling += f"add element {ip} {TABLE} {name} {{ {', '.join(elements)} }}\n"
    return nftables.rewritten(ip, TABLE, parts) + filling


def remove() -> None:
    if TABLE in nftables.tables():
        nftables.run("".join(nftables.deleted(family, TABLE) for family in nftables.FAMILIES.values()))


def let_loopback_forward() -> None:
    """Let packets that go round again pass the kernel's check of source addresses, which loopback normally skips."""
    folder = f"{sysctls.ROOT}/ipv4/conf"
    sysctls.change(f"{folder}/lo/accept_local", "1")
    if "1\n" in (read_small(f"{folder}/{name}/rp_filter") for name in ("all", "lo")):
        sysctls.change(f"{folder}/lo/rp_filter", "2")


def withheld() -> socket.socket:
    """Return a socket that receives the withheld packets; `packets` reads its messages."""
    notices = netlink.subscribe(netlink.NETLINK_NETFILTER, 0)
    body = struct.pack("!2xH", _LOG_GROUP) + netlink.attribute(NFULA_CFG_CMD, bytes([NFULNL_CFG_CMD_BIND]))
    body += netlink.attribute(NFULA_CFG_MODE, struct.pack("!IBx", 0xFFFF, NFULNL_COPY_PACKET))
    try:
        netlink.change_on(notices, [(NFULNL_MSG_CONFIG, 0, body)])
    except OSError:
        notices.close()
        raise
    netlink.enlarge(notices)
    return notices


@dataclass(frozen=True)
class Packet:
    header: bytes
    segment: bytes  # of TCP or UDP
    protocol: int
    source: conntrack.End
    destination: conntrack.End

    @property
    def port(self) -> tuple[int, int]:
        return self.protocol, self.destination.port

    def pieces(self) -> list[bytes]:
        """Return what to send. The packet may be too long for the job's link, and only IPv4 can be cut on the way."""
        header, segment = self.header, self._checked()
        if len(self.source.address) == 4:
            return [header[:6] + bytes(2) + header[8:] + segment]  # without "don't fragment"
        if len(segment) <= _PIECE:
            return [header + segment]
        identity, pieces = random.getrandbits(32), []
        for start in range(0, len(segment), _PIECE):
            data, has_more = segment[start : start + _PIECE], start + _PIECE < len(segment)
            fragment = struct.pack("!BxHI", self.protocol, start | has_more, identity) + data
            length = struct.pack("!HB", len(fragment), socket.IPPROTO_FRAGMENT)
            pieces.append(header[:4] + length + header[7:] + fragment)
        return pieces

    def _checked(self) -> bytes:
        """Return the segment with its checksum, which the kernel leaves out of one that has crossed no wire."""
        at = _CHECKSUM_AT[self.protocol]
        before, after = self.segment[:at], self.segment[at + 2 :]
        summed = self.source.address + self.destination.address + before + after + bytes(len(after) % 2)
        checksum = 0xFFFF - (int.from_bytes(summed) + self.protocol + len(self.segment)) % 0xFFFF
        return before + checksum.to_bytes(2) + after


def packets(messages: bytes) -> list[Packet]:
    found = []
    for _, body in netlink.messages(messages):
        if len(data := netlink.attributes(body[4:]).get(NFULA_PAYLOAD, b"")) < 28:
            continue
        if data[0] >> 4 == 4:
            size, protocol, source, destination = 4 * (data[0] & 15), data[9], data[12:16], data[16:20]
        else:
            size, protocol, source, destination = 40, data[6], data[8:24], data[24:40]
        if protocol in _CHECKSUM_AT and len(data) >= size + 8:
            ends = map(conntrack.End, (source, destination), struct.unpack_from("!HH", data, size))
            found.append(Packet(data[:size], data[size:], protocol, *ends))
    return found


def send_on(packet: Packet, *, to_job: bool) -> None:
    """Send a withheld packet round again. If it came from the node, conntrack knows it as untranslated."""
    if to_job:
        conntrack.forget(packet.protocol, packet.source, packet.destination)
    family = socket.AF_INET if len(packet.source.address) == 4 else socket.AF_INET6
    with socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw, contextlib.suppress(OSError):
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, _ANSWERED_MARK)
        for piece in packet.pieces():
            raw.sendto(piece, (str(ip_address(packet.destination.address)), 0))
