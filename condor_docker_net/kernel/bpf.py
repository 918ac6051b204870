"""Wraps the bpf system call, for which Python has no library that works without a compiler."""

import ctypes
import platform
import struct

from .syscalls import libc

SYS_BPF = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}
BPF_MAP_CREATE, BPF_PROG_LOAD, BPF_PROG_ATTACH = 0, 5, 8
BPF_MAP_TYPE_ARRAY = 2
BPF_PSEUDO_MAP_VALUE = 2
BPF_F_ALLOW_MULTI = 2
_ATTRIBUTES_BYTES = 128


def call(command: int, layout: str, *fields: int) -> int:
    """Make the system call. `layout` is the `struct` format of the command's part of union bpf_attr."""
    buffer = ctypes.create_string_buffer(struct.pack("=" + layout, *fields), _ATTRIBUTES_BYTES)
    return libc("syscall", SYS_BPF.get(platform.machine(), -1), command, buffer, len(buffer), doing="bpf")


def instruction(code: int, destination: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return struct.pack("<BBhi", code, source << 4 | destination, offset, value)


def new_array(size: int) -> int:
    """Return the descriptor of a new map with one value of so many bytes."""
    return call(BPF_MAP_CREATE, "4I", BPF_MAP_TYPE_ARRAY, 4, size, 1)


def load(kind: int, instructions: bytes, hook: int) -> int:
    """Return the descriptor of a program that is to be attached at `hook`."""
    code, no_licence = ctypes.create_string_buffer(instructions), ctypes.create_string_buffer(1)
    pointers = ctypes.addressof(code), ctypes.addressof(no_licence)
    return call(BPF_PROG_LOAD, "2I2Q44xI", kind, len(instructions) // 8, *pointers, hook)


def attach(cgroup: int, program: int, kind: int) -> None:
    call(BPF_PROG_ATTACH, "4I", cgroup, program, kind, BPF_F_ALLOW_MULTI)
