"""Counts a job's traffic at the sockets of its cgroup, for jobs that have no interface of their own.

Two eBPF programs add each IP packet to a map. The cgroup keeps the programs alive and they keep the map, so
all of it outlives the daemon and ends with the cgroup. The programs are a dozen instructions, written out
here because the alternatives need a compiler on every node.
"""

import ctypes
import os
import struct
from pathlib import Path

from ..errors import explained
from ..kernel import bpf
from ..kernel.bpf import BPF_PSEUDO_MAP_VALUE, instruction
from ..kernel.system import closing, opened
from ..values import Usage

BPF_MAP_LOOKUP_ELEM = 1
BPF_MAP_GET_FD_BY_ID, BPF_OBJ_GET_INFO_BY_FD = 14, 15
BPF_PROG_TYPE_CGROUP_SKB, BPF_PROG_TYPE_CGROUP_SOCK = 8, 9
BPF_CGROUP_INET_INGRESS, BPF_CGROUP_INET_EGRESS, BPF_CGROUP_INET_SOCK_CREATE = 0, 1, 2
BPF_FUNC_GET_CURRENT_UID_GID = 15

_SKB_LEN, _SKB_IFINDEX = 0, 40  # offsets in struct __sk_buff
_SOCK_MARK = 16  # in struct bpf_sock
_LOOPBACK_INDEX = 1
_COUNTERS = struct.Struct("=4Q")  # bytes in, bytes out, packets in, packets out


def _program(map_fd: int, direction: int) -> bytes:
    return b"".join(
        [
            instruction(0xB7, 0, value=1),  # r0 = 1: let the packet pass
            instruction(0x61, 2, 1, _SKB_IFINDEX),  # r2 = skb->ifindex
            instruction(0x15, 2, offset=5, value=_LOOPBACK_INDEX),  # if r2 == loopback: goto exit
            instruction(0x61, 2, 1, _SKB_LEN),  # r2 = skb->len
            instruction(0x18, 3, BPF_PSEUDO_MAP_VALUE, value=map_fd),  # r3 = &counters[direction],
            instruction(0, value=8 * direction),  # which takes two slots
            instruction(0xDB, 3, 2),  # lock *r3 += r2
            instruction(0xDB, 3, 0, offset=16),  # lock *(r3 + 16) += 1
            instruction(0x95),  # exit
        ]
    )


def attach(cgroup: Path) -> int:
    """Start counting in a v2 cgroup and all below it. Return the id of the map that holds the counters."""
    with (
        explained(f"cannot count at the sockets of {cgroup}"),
        closing(bpf.new_array(_COUNTERS.size)) as counters,
        opened(cgroup, os.O_RDONLY | os.O_DIRECTORY) as target,
    ):
        for direction in (BPF_CGROUP_INET_INGRESS, BPF_CGROUP_INET_EGRESS):
            with closing(bpf.load(BPF_PROG_TYPE_CGROUP_SKB, _program(counters, direction), direction)) as fd:
                bpf.attach(target, fd, direction)
        info = (ctypes.c_uint32 * 2)()  # struct bpf_map_info begins with the type and the id
        bpf.call(BPF_OBJ_GET_INFO_BY_FD, "2IQ", counters, ctypes.sizeof(info), ctypes.addressof(info))
        return int(info[1])


def mark(cgroup: Path, roots: int, others: int) -> None:
    """Give each socket that is opened in a v2 cgroup one of two marks, by the real uid of its process."""
    program = [
        instruction(0xBF, 6, 1),  # r6 = the socket
        instruction(0x85, value=BPF_FUNC_GET_CURRENT_UID_GID),
        instruction(0x67, 0, value=32),  # r0 <<= 32, which leaves the uid
        instruction(0xB7, 2, value=roots),
        instruction(0x15, 0, offset=1),  # if r0 == 0: skip one
        instruction(0xB7, 2, value=others),
        instruction(0x63, 6, 2, _SOCK_MARK),  # its mark = r2
        instruction(0xB7, 0, value=1),  # r0 = 1: let the call go on
        instruction(0x95),
    ]
    with (
        explained(f"cannot mark the sockets of {cgroup}"),
        opened(cgroup, os.O_RDONLY | os.O_DIRECTORY) as target,
        closing(bpf.load(BPF_PROG_TYPE_CGROUP_SOCK, b"".join(program), BPF_CGROUP_INET_SOCK_CREATE)) as fd,
    ):
        bpf.attach(target, fd, BPF_CGROUP_INET_SOCK_CREATE)


def traffic(map_id: int) -> Usage | None:
    key, value = ctypes.c_uint32(0), ctypes.create_string_buffer(_COUNTERS.size)
    try:
        with closing(bpf.call(BPF_MAP_GET_FD_BY_ID, "I", map_id)) as counters:
            bpf.call(BPF_MAP_LOOKUP_ELEM, "I4x2Q", counters, ctypes.addressof(key), ctypes.addressof(value))
    except OSError:
        return None
    return Usage(*_COUNTERS.unpack(value.raw))
