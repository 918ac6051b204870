"""How far a total may lie above its payload: by its packets' headers, and by what TCP has sent twice."""

import collections
import json
import math
import re

SMALLEST = 20  # IPv4 alone, as on a fragment that is counted at a socket
LARGEST = 14 + 40 + 32  # Ethernet, IPv6, and TCP with timestamps
ON_THE_WIRE = 14 + 20 + 32  # the same with IPv4
SEGMENT = 1500 - 20 - 32
CHATTER = 8 * 1514  # handshakes, the request's line, and ARP
OFFLOADED = 1 << 16  # the largest segment
WITNESSES = []  # the `Repeats` of the present test is the last

_IN_AN_AD = re.compile(r"(?P<prefix>Chirp|)(?P<adopted>Adopted)?Network(?P<way>In|Out)(?P<traffic_class>_\w+)?")
_IN_A_RECORD = re.compile(r"network_(?P<way>in|out)")


class Total(int):
    """Bytes, and the count of packets that stood beside them in an ad or a record."""

    packets: int
    is_part: bool
    """Only some of those packets are its own."""


class Repeats:
    """What the kernel has seen of repeated segments. On a busy machine packets overtake, and answers are late.

    Most transfers have one end on one of the pool's two hosts, which has either sent the segment again or received it
    again. A transfer between two jobs has none, and needs `include` for both.
    """

    def __init__(self, pool):
        self._pool = pool
        self.has_losses = False
        self._before = {far: self._counters(far=far) for far in (False, True)}
        self._in_jobs = collections.Counter()

    def include(self, job):
        """Add what the namespace of a job has seen so far. Its counters end with the job."""
        self._in_jobs += self._counters(f"nsenter --net=/run/condor_docker_net/netns/{job.journal()['id']}")

    def _counters(self, enter="", far=False):
        text = self._pool.sh(f"{enter} nstat --ignore --noupdate --zeros 'Tcp*'", far=far)
        return collections.Counter({name: int(count) for name, count in re.findall(r"^(Tcp\w+) +(\d+)", text, re.M)})

    def bytes(self):
        new = sum((self._counters(far=far) - before for far, before in self._before.items()), self._in_jobs)
        # What a rate limit has dropped is sent again too, but must count only once.
        sent = new["TcpExtTCPDSACKRecvSegs" if self.has_losses else "TcpRetransSegs"]
        return sent * SEGMENT + (new["TcpExtDelayedACKLost"] + new["TcpExtTCPOFOMerge"]) * OFFLOADED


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
    repeated = WITNESSES[-1].bytes() if measured - payload > most + CHATTER and WITNESSES else 0
    assert least <= measured - payload <= most + CHATTER + repeated
