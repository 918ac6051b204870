"""Wraps the bpf system call, for which Python has no library that works without a compiler."""

import ctypes
import platform
import struct

from .syscalls import libc

SYS_BPF = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}
BPF_PROG_ATTACH = 8
BPF_F_ALLOW_MULTI = 2
_ATTRIBUTES_BYTES = 128


def call(command: int, layout: str, *fields: int) -> int:
    """Make the system call. `layout` is the `struct` format of the command's part of union bpf_attr."""
    buffer = ctypes.create_string_buffer(struct.pack("=" + layout, *fields), _ATTRIBUTES_BYTES)
    return libc("syscall", SYS_BPF.get(platform.machine(), -1), command, buffer, len(buffer), doing="bpf")


def attach(cgroup: int, program: int, kind: int) -> None:
    call(BPF_PROG_ATTACH, "4I", cgroup, program, kind, BPF_F_ALLOW_MULTI)
