"""How far a total may lie above its payload: by its packets' headers, and by no share of the payload."""

import json
import math
import re

SMALLEST = 20  # IPv4 alone, as on a fragment that is counted at a socket
LARGEST = 14 + 40 + 32  # Ethernet, IPv6, and TCP with timestamps
ON_THE_WIRE = 14 + 20 + 32  # the same with IPv4
SEGMENT = 1500 - 20 - 32
# Handshakes, the request's line, ARP, and the few segments that TCP repeats when an answer is late.
CHATTER = 8 * 1514
# In a long transfer one such segment can be as large as offloading makes them.
LONG, OFFLOADED = 10**7, 1 << 16

_IN_AN_AD = re.compile(r"(?P<prefix>Chirp|)(?P<adopted>Adopted)?Network(?P<way>In|Out)(?P<traffic_class>_\w+)?")
_IN_A_RECORD = re.compile(r"network_(?P<way>in|out)")


class Total(int):
    """Bytes, and the count of packets that stood beside them in an ad or a record."""

    packets: int
    is_part: bool
    """Only some of those packets are its own."""


def loads(text):
    """Ads or records from JSON, with each network total as a Total."""
    return json.loads(text, object_hook=_with_packets)


def _with_packets(record):
    # A live ad can have its bytes from one sample and its packets from another.
    if record.get("DockerNetState", record.get("ChirpDockerNetState", "final")) != "final":
        return record
    for name, value in record.items():
        if found := _IN_AN_AD.fullmatch(name):
            packets = record.get(f"{found['prefix']}NetworkPackets{found['way']}")
            is_part = bool(found["adopted"] or found["traffic_class"])
        elif found := _IN_A_RECORD.fullmatch(name):
            packets, is_part = record.get(f"packets_{found['way']}"), False
        if found and type(value) is int and packets is not None:
            record[name] = total = Total(value)
            total.packets, total.is_part = packets, is_part
    return record


def assert_carried(measured, payload):
    """A Total has one set of headers for each of its packets. Any other figure has at most one for each MTU."""
    if isinstance(measured, Total):
        least, most = (1 if measured.is_part else measured.packets) * SMALLEST, measured.packets * LARGEST
    else:
        least, most = SMALLEST, math.ceil(payload / SEGMENT) * ON_THE_WIRE
    assert least <= measured - payload <= most + CHATTER + OFFLOADED * (payload >= LONG)
