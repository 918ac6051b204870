"""Making and entering a run's namespaces without privilege."""

import ctypes
import os

from .protocol import DOCKER_SOCKET

CLONE_NEWNS = 0x00020000
CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
MS_BIND, MS_REC, MS_SLAVE = 0x1000, 0x4000, 0x80000
SYS_OPEN_TREE, SYS_MOVE_MOUNT = 428, 429  # Linux 5.2, and the same on all processors
AT_FDCWD, AT_SYMLINK_NOFOLLOW = -100, 0x100
OPEN_TREE_CLONE, MOVE_MOUNT_F_EMPTY_PATH = 1, 4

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


def join(descriptors: list[int], hosts: bytes, docker: bytes) -> None:
    """Enter a network namespace, through its user namespace if that is given too. An exec drops the capabilities."""
    network, *user = descriptors
    if user:
        setns(user[0], CLONE_NEWUSER)
    setns(network, CLONE_NEWNET)
    if not hosts and not docker:
        return
    unshare(CLONE_NEWNS)
    if not user:  # else all mounts are slaves already: the host's arrive, and ours stay here
        check(_libc.mount(None, b"/", None, ctypes.c_ulong(MS_REC | MS_SLAVE), None), "mount")
    if hosts:
        bind_mount(hosts, b"/etc/hosts")
    if docker:  # a symbolic link, which plain mount would follow to a socket that a restarted daemon replaces
        tree = _libc.syscall(SYS_OPEN_TREE, AT_FDCWD, docker, OPEN_TREE_CLONE | AT_SYMLINK_NOFOLLOW | os.O_CLOEXEC)
        # Where this fails, as when dockerd is away, DOCKER_HOST still leads there.
        _libc.syscall(SYS_MOVE_MOUNT, tree, b"", AT_FDCWD, DOCKER_SOCKET.encode(), MOVE_MOUNT_F_EMPTY_PATH)
