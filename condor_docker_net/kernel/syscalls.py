"""Wraps the system calls for namespaces and mounts, which Python 3.11 lacks."""

import ctypes
import errno
import os
import sys

CLONE_NEWNS = 0x00020000
CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC, MS_SLAVE = 1, 0x20, 0x1000, 0x4000, 0x80000
DATA_ONLY = 0xE  # nosuid, nodev and noexec
READ_ONLY_DATA = DATA_ONLY | MS_RDONLY
SYS_OPEN_TREE, SYS_MOVE_MOUNT, SYS_MOUNT_SETATTR = 428, 429, 442  # the same on all processors; the last is Linux 5.12
AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH, AT_RECURSIVE = -100, 0x100, 0x1000, 0x8000
OPEN_TREE_CLONE = MOUNT_ATTR_RDONLY = 1
MOVE_MOUNT_F_EMPTY_PATH, MOVE_MOUNT_T_SYMLINKS = 0x4, 0x10

_LIBC = ctypes.CDLL(None, use_errno=True)


def libc(name: str, *arguments: object, doing: str = "") -> int:
    """Call a function of the C library, and raise its error."""
    function = getattr(_LIBC, name)
    result: int = function(*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{doing or name}: {os.strerror(number)}")
    return result


def create() -> None:
    """Move into new user and network namespaces in which only our own ids exist.

    Nobody may ever write a wider map on the caller's behalf: it would make them root over those ids.
    """
    uid, gid = os.getuid(), os.getgid()
    libc("unshare", CLONE_NEWUSER | CLONE_NEWNET)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        with open(f"/proc/self/{name}", "wb", buffering=0) as file:
            file.write(text.encode())


def attach(source: bytes, target: bytes, *, read_only: bool) -> None:
    """Bind-mount `source`, which may be a symbolic link.

    Without mount_setattr only one mount can be made read-only, so the mounts below `source` are then left out.
    """
    operation = f"mount {os.fsdecode(source)}"
    is_late = read_only and not _has_mount_setattr()
    flags = OPEN_TREE_CLONE | AT_RECURSIVE * (not is_late) | AT_SYMLINK_NOFOLLOW | os.O_CLOEXEC
    tree = libc("syscall", SYS_OPEN_TREE, AT_FDCWD, source, flags, doing=operation)
    if read_only and not is_late:
        change = MOUNT_ATTR_RDONLY.to_bytes(8, sys.byteorder) + bytes(24)  # struct mount_attr
        flags = AT_EMPTY_PATH | AT_RECURSIVE
        libc("syscall", SYS_MOUNT_SETATTR, tree, b"", flags, change, len(change), doing=operation)
    flags = MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_SYMLINKS
    libc("syscall", SYS_MOVE_MOUNT, tree, b"", AT_FDCWD, target, flags, doing=operation)
    if is_late:
        flags = MS_REMOUNT | MS_BIND | MS_RDONLY | os.fstatvfs(tree).f_flag & DATA_ONLY
        libc("mount", None, b"/proc/self/fd/%d" % tree, None, flags, None, doing=operation)


def _has_mount_setattr() -> bool:
    try:
        libc("syscall", SYS_MOUNT_SETATTR, -1, None, 0, None, 0)
    except OSError as error:
        return error.errno != errno.ENOSYS
    return True
