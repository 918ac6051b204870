import socket
import struct
from ipaddress import ip_address, ip_network

from hypothesis import given
from hypothesis import strategies as st

from condor_docker_net.core.parts.listeners import holders
from condor_docker_net.network import addresses
from condor_docker_net.network.conntrack import End
from condor_docker_net.network.steering import Packet

PORTS = st.sets(st.tuples(st.sampled_from([6, 17]), st.integers(1, 4)))


@given(PORTS, PORTS, PORTS, st.data())
def test_a_port_is_the_nodes_or_else_stays_with_its_holder_or_else_goes_to_the_oldest_job(node, old, young, data):
    before = {port: data.draw(st.sampled_from(["old", "young", "gone"])) for port in sorted(old | young)}
    result = holders({"": node, "old": old, "young": young}, before)
    assert result.keys() == node | old | young
    for port, holder in result.items():
        keeps = port in young and (before[port] == "young" or port not in old)
        assert holder == ("" if port in node else "young" if keeps else "old")


def test_stand_ins_avoid_taken_addresses_and_ipv6_ones_are_twins_of_held_ones():
    wearers = {"192.0.2.1": "a", "2001:db8::1": "a", "2001:db8::2": "a", "2001:db8::3": "b", "10.0.0.1": "b"}
    found = addresses.stand_ins(wearers, "10.9.0.1", {"10.9.0.2"}, ip_network("10.9.0.0/24"), ip_network("fd00::/64"))
    assert {each.address: (each.private, each.mac) for each in found} == {
        "192.0.2.1": ("10.9.0.1", "a"),
        "10.0.0.1": ("10.9.0.3", "b"),
        "2001:db8::1": ("fd00::a09:1", "a"),
        "2001:db8::2": ("fd00::a09:3", "a"),
        "2001:db8::3": ("fd00::a09:4", "b"),
    }
    assert addresses.ipv4_twin("fd00::a09:4") == "10.9.0.4"


@given(st.binary(max_size=4000))
def test_a_withheld_ipv6_datagram_goes_on_whole_with_a_valid_checksum_in_pieces_that_fit_any_link(payload):
    source, destination = (ip_address(text).packed for text in ("2001:db8::2", "2001:db8::1"))
    segment = struct.pack("!4H", 1, 2, 8 + len(payload), 0xBAD) + payload
    header = struct.pack("!IHBB", 6 << 28, len(segment), socket.IPPROTO_UDP, 64) + source + destination
    pieces = Packet(header, segment, socket.IPPROTO_UDP, End(source, 1), End(destination, 2)).pieces()
    assert all(len(piece) == 40 + int.from_bytes(piece[4:6]) <= 1280 for piece in pieces)
    whole = b"".join(piece[48 if piece[6] == socket.IPPROTO_FRAGMENT else 40 :] for piece in pieces)
    assert whole[8:] == payload
    summed = source + destination + struct.pack("!II", len(whole), socket.IPPROTO_UDP) + whole + bytes(len(whole) % 2)
    total = sum(word for (word,) in struct.iter_unpack("!H", summed))
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    assert total == 0xFFFF
