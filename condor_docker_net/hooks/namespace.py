"""Making and entering a run's namespaces without privilege."""

import ctypes
import os

CLONE_NEWNS = 0x00020000
CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
MS_BIND = 0x1000

_libc = ctypes.CDLL(None, use_errno=True)


def check(result: int, operation: str) -> None:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{operation}: {os.strerror(number)}")


def setns(descriptor: int, kind: int) -> None:
    check(_libc.setns(descriptor, kind), "setns")


def unshare(kinds: int) -> None:
    check(_libc.unshare(kinds), "unshare")


def bind_mount(source: bytes, target: bytes) -> None:
    check(_libc.mount(source, target, None, ctypes.c_ulong(MS_BIND), None), "mount")


def unmount(target: bytes, flags: int) -> None:
    check(_libc.umount2(target, flags), "umount")


def create() -> None:
    """Move into new user and network namespaces in which only our own ids exist.

    Nobody may ever write a wider map on the caller's behalf: it would make them root over those ids.
    """
    uid, gid = os.getuid(), os.getgid()
    unshare(CLONE_NEWUSER | CLONE_NEWNET)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        with open(f"/proc/self/{name}", "wb", buffering=0) as file:
            file.write(text.encode())


def join(network: int, user: int, hosts: bytes) -> None:
    """Enter the namespaces, and see `hosts`, if given, as /etc/hosts. The next exec drops the capabilities."""
    setns(user, CLONE_NEWUSER)
    setns(network, CLONE_NEWNET)
    if hosts:
        # Under a new user namespace all mounts become slaves: the host's arrive, and ours stay here.
        unshare(CLONE_NEWNS)
        bind_mount(hosts, b"/etc/hosts")
