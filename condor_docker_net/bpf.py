"""The bpf system call, for which Python has no library that works without a compiler."""

import contextlib
import ctypes
import os
import platform
import struct
from collections.abc import Iterator

from .hooks.namespace import libc

SYS_BPF = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}
BPF_PROG_ATTACH = 8
BPF_F_ALLOW_MULTI = 2
_ATTRIBUTES_BYTES = 128


def call(command: int, layout: str, *fields: int) -> int:
    """`layout` is that of the command's part of union bpf_attr, as for `struct`."""
    buffer = ctypes.create_string_buffer(struct.pack("=" + layout, *fields), _ATTRIBUTES_BYTES)
    return libc("syscall", SYS_BPF.get(platform.machine(), -1), command, buffer, len(buffer), doing="bpf")


def attach(cgroup: int, program: int, kind: int) -> None:
    call(BPF_PROG_ATTACH, "4I", cgroup, program, kind, BPF_F_ALLOW_MULTI)


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)
