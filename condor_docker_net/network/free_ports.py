"""Gives a job in `node` mode free ports that no other job gets.

Each namespace picks free ports by itself, so among many jobs some would listen on the same. A job therefore has a
block of the node's ephemeral ports. Its namespace keeps the block from its own choices, and an eBPF program on its
cgroup hands the block out, port by port, to sockets that bind to port 0. After that the kernel chooses as usual, and
so it does when the turn comes to a port that the job has taken by number.
"""

import os
import random
import socket
import struct
from collections.abc import Collection
from pathlib import Path

from ..errors import explained
from ..kernel import bpf
from ..kernel.bpf import instruction
from ..kernel.system import closing, opened, read_small
from . import namespaces, sysctls

BLOCK = 100  # the default range then has blocks for 282 jobs
_STRIDE = 37  # from one port to the next, since some programs also take the neighbours of a port that they were given
BPF_PROG_TYPE_CGROUP_SOCK_ADDR = 18
BPF_CGROUP_INET4_BIND, BPF_CGROUP_INET6_BIND = 8, 9
BPF_FUNC_GET_NETNS_COOKIE = 122
SO_NETNS_COOKIE = 71
_USER_PORT = 24  # its offset in struct bpf_sock_addr
_COUNT_BYTES = 8
_RESERVED = f"{sysctls.ROOT}/ipv4/ip_local_reserved_ports"


def ephemeral() -> range:
    first, last = map(int, (read_small(f"{sysctls.ROOT}/ipv4/ip_local_port_range") or "0 0").split())
    return range(first, last + 1)


def choose(taken: Collection[int], in_use: Collection[int]) -> int | None:
    """Return the first port of a block that is not `taken`, and has no port that is in use or reserved."""
    spans = (text.partition("-") for text in Path(_RESERVED).read_text().strip().split(",") if text)
    closed = {port for low, _, high in spans for port in range(int(low), int(high or low) + 1)}.union(in_use)
    ports = ephemeral()
    starts = [start for start in range(ports.start, ports.stop - BLOCK + 1, BLOCK) if start not in taken]
    random.shuffle(starts)  # so that a caller of an ended job's port seldom meets the next job
    return next((start for start in starts if closed.isdisjoint(range(start, start + BLOCK))), None)


def hand_out(start: int, namespace: Path, cgroup: Path) -> None:
    with explained("cannot keep the job's free ports apart from other jobs'"):
        with namespaces.inside(namespace), socket.socket(type=socket.SOCK_DGRAM) as inside:
            cookie = inside.getsockopt(socket.SOL_SOCKET, SO_NETNS_COOKIE, 8)
            reserved = Path(_RESERVED).read_text().strip()
            Path(_RESERVED).write_text(f"{reserved},{start}-{start + BLOCK - 1}".lstrip(","))
        with closing(bpf.new_array(_COUNT_BYTES + BLOCK)) as state, opened(cgroup, os.O_DIRECTORY) as target:
            for hook in (BPF_CGROUP_INET4_BIND, BPF_CGROUP_INET6_BIND):
                with closing(bpf.load(BPF_PROG_TYPE_CGROUP_SOCK_ADDR, _program(start, cookie, state), hook)) as program:
                    bpf.attach(target, program, hook)


def _program(start: int, cookie: bytes, state: int) -> bytes:
    """Return the program. Its `state` is a count of the binds to port 0, and a mark for each port that is taken."""
    low, high = struct.unpack("<ii", cookie)
    return b"".join(
        [
            instruction(0xBF, 6, 1),  # r6 = the request
            instruction(0x85, value=BPF_FUNC_GET_NETNS_COOKIE),  # r0 = the socket's namespace
            instruction(0x18, 2, value=low),  # r2 = the job's,
            instruction(0, value=high),  # which takes two slots
            instruction(0x5D, 0, 2, offset=22),  # if r0 != r2: goto exit
            instruction(0x18, 3, bpf.BPF_PSEUDO_MAP_VALUE, value=state),  # r3 = &state
            instruction(0),
            instruction(0x61, 2, 6, _USER_PORT),  # r2 = the request's port
            instruction(0x15, 2, offset=6),  # if r2 == 0: goto choose
            instruction(0xDC, 2, value=16),  # r2 = ntohs(r2)
            instruction(0x17, 2, value=start),  # r2 -= start
            instruction(0x35, 2, offset=15, value=BLOCK),  # if r2 >= BLOCK: goto exit
            instruction(0x0F, 3, 2),  # r3 += r2
            instruction(0x72, 3, offset=_COUNT_BYTES, value=1),  # mark that port
            instruction(0x05, offset=12),  # goto exit
            instruction(0xB7, 2, value=1),  # choose: r2 = 1
            instruction(0xDB, 3, 2, value=1),  # r2 = atomic_fetch_add(r3, r2)
            instruction(0x35, 2, offset=9, value=BLOCK),  # if r2 >= BLOCK: goto exit
            instruction(0x27, 2, value=_STRIDE),  # r2 *= _STRIDE
            instruction(0x97, 2, value=BLOCK),  # r2 %= BLOCK
            instruction(0x35, 2, offset=6, value=BLOCK),  # never taken, but the verifier cannot bound a remainder
            instruction(0x0F, 3, 2),  # r3 += r2
            instruction(0x71, 4, 3, _COUNT_BYTES),  # r4 = that port's mark
            instruction(0x55, 4, offset=3),  # if r4 != 0: goto exit
            instruction(0x07, 2, value=start),  # r2 += start
            instruction(0xDC, 2, value=16),  # r2 = htons(r2)
            instruction(0x63, 6, 2, _USER_PORT),  # the request's port = r2
            instruction(0xB7, 0, value=1),  # exit: r0 = 1: let the call go on
            instruction(0x95),
        ]
    )
