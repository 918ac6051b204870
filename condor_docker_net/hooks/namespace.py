"""Making and entering a run's namespaces without privilege."""

import ctypes
import os

from .protocol import IF_POSSIBLE, READ_ONLY

CLONE_NEWNS = 0x00020000
CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
MS_BIND, MS_REC, MS_SLAVE = 0x1000, 0x4000, 0x80000
SYS_OPEN_TREE, SYS_MOVE_MOUNT, SYS_MOUNT_SETATTR = 428, 429, 442  # Linux 5.12, and the same on all processors
AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH, AT_RECURSIVE = -100, 0x100, 0x1000, 0x8000
OPEN_TREE_CLONE = MOUNT_ATTR_RDONLY = 1
MOVE_MOUNT_F_EMPTY_PATH, MOVE_MOUNT_T_SYMLINKS = 0x4, 0x10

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


def join(descriptors: list[int], mounts: list[list[bytes]]) -> None:
    """Enter a network namespace, through its user namespace if that is given too. An exec drops the capabilities."""
    network, *user = descriptors
    if user:
        setns(user[0], CLONE_NEWUSER)
    setns(network, CLONE_NEWNET)
    if not mounts:
        return
    unshare(CLONE_NEWNS)
    if not user:  # else all mounts are slaves already: the host's arrive, and ours stay here
        check(_libc.mount(None, b"/", None, ctypes.c_ulong(MS_REC | MS_SLAVE), None), "mount")
    for kind, source, target in mounts:
        try:
            _attach(source, target, read_only=kind == READ_ONLY.encode())
        except OSError:
            if kind != IF_POSSIBLE.encode():
                raise


def _attach(source: bytes, target: bytes, *, read_only: bool) -> None:
    """A bind mount that is read-only from its first moment, and whose source may be a symbolic link."""
    operation = f"mount {os.fsdecode(source)}"
    flags = OPEN_TREE_CLONE | AT_RECURSIVE | AT_SYMLINK_NOFOLLOW | os.O_CLOEXEC
    check(tree := _libc.syscall(SYS_OPEN_TREE, AT_FDCWD, source, flags), operation)
    if read_only:
        change = (ctypes.c_uint64 * 4)(MOUNT_ATTR_RDONLY)
        size = ctypes.c_size_t(ctypes.sizeof(change))
        check(_libc.syscall(SYS_MOUNT_SETATTR, tree, b"", AT_EMPTY_PATH | AT_RECURSIVE, change, size), operation)
    flags = MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_SYMLINKS
    check(_libc.syscall(SYS_MOVE_MOUNT, tree, b"", AT_FDCWD, target, flags), operation)
