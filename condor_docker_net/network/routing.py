"""Builds the rtnetlink requests that connect a job. Each docstring is the equivalent `ip` command."""

import socket
import struct
from ipaddress import IPv4Network, IPv6Network, ip_address

from .netlink import Request, attribute

RTM_NEWLINK, RTM_DELLINK, RTM_SETLINK, RTM_NEWADDR, RTM_NEWROUTE, RTM_NEWNEIGH = 16, 17, 19, 20, 24, 28
NLM_F_EXCL, NLM_F_CREATE, NLM_F_APPEND = 0x200, 0x400, 0x800
IFLA_ADDRESS, IFLA_IFNAME, IFLA_MTU, IFLA_TXQLEN, IFLA_LINKINFO, IFLA_IFALIAS = 1, 3, 4, 13, 18, 20
IFLA_GROUP, IFLA_NET_NS_FD, IFLA_NUM_TX_QUEUES, IFLA_NUM_RX_QUEUES = 27, 28, 31, 32
IFLA_INFO_KIND, IFLA_INFO_DATA, VETH_INFO_PEER = 1, 2, 1
IFA_ADDRESS, IFA_LOCAL, IFA_CACHEINFO, IFA_FLAGS, IFA_F_NODAD, IFA_F_NOPREFIXROUTE = 1, 2, 6, 8, 0x02, 0x200
RTA_DST, RTA_OIF, RTA_GATEWAY, RTA_PRIORITY, RTA_PREFSRC = 1, 4, 5, 6, 7
IFLA_LINK, IFLA_MASTER, RTNH_F_ONLINK = 5, 10, 4
NDA_DST, NDA_LLADDR, NUD_PERMANENT = 1, 2, 0x80
IFF_UP, IFF_NOARP = 0x1, 0x80
RT_TABLE_MAIN, RTPROT_STATIC, RTN_UNICAST = 254, 4, 1
RT_SCOPE_UNIVERSE, RT_SCOPE_LINK = 0, 253
_NEW = NLM_F_CREATE | NLM_F_EXCL


def _link(name: str | None, *attributes: bytes, up: bool | None = None) -> bytes:
    header = struct.pack("=8xII", IFF_UP * bool(up), IFF_UP * (up is not None))
    return b"".join([header, attribute(IFLA_IFNAME, name) if name else b"", *attributes])


def _mac(text: str) -> bytes:
    return bytes.fromhex(text.replace(":", ""))


def _family(address: str) -> int:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def add_veth(name: str, mac: str, peer: str, peer_mac: str, mtu: int, namespace: int | None) -> Request:
    """ip link add NAME type veth peer name PEER netns NAMESPACE"""
    # By default the kernel allocates a queue for each core, and then uses only one.
    both = attribute(IFLA_MTU, mtu) + attribute(IFLA_NUM_TX_QUEUES, 1) + attribute(IFLA_NUM_RX_QUEUES, 1)
    place = b"" if namespace is None else attribute(IFLA_NET_NS_FD, namespace)
    other = attribute(VETH_INFO_PEER, _link(peer, attribute(IFLA_ADDRESS, _mac(peer_mac)), both, place))
    kind = attribute(IFLA_LINKINFO, attribute(IFLA_INFO_KIND, "veth") + attribute(IFLA_INFO_DATA, other))
    return RTM_NEWLINK, _NEW, _link(name, attribute(IFLA_ADDRESS, _mac(mac)), both, kind)


def add_ifb(name: str, mtu: int, mac: str | None = None) -> Request:
    """ip link add NAME txqueuelen 1000 [address MAC] type ifb; its address cannot be changed later."""
    address = attribute(IFLA_ADDRESS, _mac(mac)) if mac else b""
    kind = attribute(IFLA_LINKINFO, attribute(IFLA_INFO_KIND, "ifb"))
    return RTM_NEWLINK, _NEW, _link(name, attribute(IFLA_MTU, mtu), attribute(IFLA_TXQLEN, 1000), address, kind)


def add_macvlan(name: str, mac: str, mtu: int, parent: int) -> Request:
    """ip link add NAME link PARENT address MAC type macvlan"""
    kind = attribute(IFLA_LINKINFO, attribute(IFLA_INFO_KIND, "macvlan"))
    settings = attribute(IFLA_LINK, parent), attribute(IFLA_ADDRESS, _mac(mac)), attribute(IFLA_MTU, mtu)
    return RTM_NEWLINK, _NEW, _link(name, *settings, kind)


def set_state(name: str, *, up: bool, alias: str = "") -> Request:
    """ip link set NAME up alias ALIAS"""
    return RTM_SETLINK, 0, _link(name, attribute(IFLA_IFALIAS, alias) if alias else b"", up=up)


def set_group(name: str, group: int) -> Request:
    """ip link set NAME group GROUP"""
    return RTM_SETLINK, 0, _link(name, attribute(IFLA_GROUP, group))


def delete_group(group: int) -> Request:
    """ip link delete group GROUP"""
    return RTM_DELLINK, 0, _link(None, attribute(IFLA_GROUP, group))


def add_address(index: int, address: str, prefix: int, peer: str | None = None, with_route: bool = True) -> Request:
    """ip address add ADDRESS/PREFIX nodad [noprefixroute], or ADDRESS peer PEER/PREFIX scope link"""
    scope = RT_SCOPE_LINK if peer else RT_SCOPE_UNIVERSE
    flags = IFA_F_NODAD * (":" in address) | IFA_F_NOPREFIXROUTE * (not with_route)
    header = struct.pack("=BBxBI", _family(address), prefix, scope, index) + attribute(IFA_FLAGS, flags)
    local, remote = ip_address(address).packed, ip_address(peer or address).packed
    return RTM_NEWADDR, _NEW, header + attribute(IFA_LOCAL, local) + attribute(IFA_ADDRESS, remote)


def deprecated(address: Request) -> Request:
    """ip address add ... valid_lft forever preferred_lft 0"""
    kind, flags, body = address
    return kind, flags, body + attribute(IFA_CACHEINFO, struct.pack("=Ii8x", 0, -1))


def add_host_route(index: int, host: str) -> Request:
    """ip route add HOST dev INDEX"""
    packed = ip_address(host).packed
    return _route(index, _family(host), 8 * len(packed), RT_SCOPE_LINK, attribute(RTA_DST, packed))


def prefer_source(index: int, host: str, source: str) -> Request:
    """ip route prepend HOST dev INDEX src SOURCE"""
    kind, _, body = add_host_route(index, host)
    return kind, NLM_F_CREATE, body + attribute(RTA_PREFSRC, ip_address(source).packed)


def add_default_route(index: int, gateway: str) -> Request:
    """ip route add default via GATEWAY dev INDEX"""
    return _route(index, _family(gateway), 0, RT_SCOPE_UNIVERSE, attribute(RTA_GATEWAY, ip_address(gateway).packed))


def add_route(index: int, network: IPv4Network | IPv6Network, gateway: str, source: str | None, metric: int) -> Request:
    """ip route append NETWORK via GATEWAY dev INDEX onlink src SOURCE metric METRIC"""
    kinds = RT_TABLE_MAIN, RTPROT_STATIC, RT_SCOPE_UNIVERSE, RTN_UNICAST, RTNH_F_ONLINK * (network.version == 4)
    body = struct.pack("=BB2xBBBBI", _family(gateway), network.prefixlen, *kinds) + attribute(RTA_OIF, index)
    body += attribute(RTA_DST, network.network_address.packed) + attribute(RTA_GATEWAY, ip_address(gateway).packed)
    body += attribute(RTA_PRIORITY, metric) + (attribute(RTA_PREFSRC, ip_address(source).packed) if source else b"")
    return RTM_NEWROUTE, NLM_F_CREATE | NLM_F_APPEND, body


def _route(index: int, family: int, length: int, scope: int, way: bytes) -> Request:
    header = struct.pack("=BB2xBBBB4x", family, length, RT_TABLE_MAIN, RTPROT_STATIC, scope, RTN_UNICAST)
    return RTM_NEWROUTE, _NEW, header + way + attribute(RTA_OIF, index)


def add_neighbour(index: int, address: str, mac: str) -> Request:
    """ip neighbour add ADDRESS lladdr MAC dev INDEX (fixed: it needs no ARP, and escapes the node-wide limit)"""
    header = struct.pack("=B3xiH2x", _family(address), index, NUD_PERMANENT)
    entry = attribute(NDA_DST, ip_address(address).packed) + attribute(NDA_LLADDR, _mac(mac))
    return RTM_NEWNEIGH, _NEW, header + entry


def add_silent_bridge(name: str, mtu: int) -> Request:
    """ip link add NAME mtu MTU arp off type bridge"""
    kind = attribute(IFLA_LINKINFO, attribute(IFLA_INFO_KIND, "bridge"))
    header = struct.pack("=8xII", IFF_NOARP, IFF_NOARP)
    return RTM_NEWLINK, _NEW, header + attribute(IFLA_IFNAME, name) + attribute(IFLA_MTU, mtu) + kind


def set_master(name: str, master: int) -> Request:
    """ip link set NAME master MASTER"""
    return RTM_SETLINK, 0, _link(name, attribute(IFLA_MASTER, master))
