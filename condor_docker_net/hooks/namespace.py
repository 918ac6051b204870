"""Making and entering a run's namespaces without privilege."""

import _ctypes
import posix
import sys

from . import process
from .protocol import IF_POSSIBLE, READ_ONLY

CLONE_NEWNS = 0x00020000
CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
MS_BIND, MS_REC, MS_SLAVE = 0x1000, 0x4000, 0x80000
SYS_OPEN_TREE, SYS_MOVE_MOUNT, SYS_MOUNT_SETATTR = 428, 429, 442  # Linux 5.12, and the same on all processors
AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH, AT_RECURSIVE = -100, 0x100, 0x1000, 0x8000
OPEN_TREE_CLONE = MOUNT_ATTR_RDONLY = 1
MOVE_MOUNT_F_EMPTY_PATH, MOVE_MOUNT_T_SYMLINKS = 0x4, 0x10


# `ctypes` would cost each job half as much again as Python's start. This is all of it that we need.
class _Long(_ctypes._SimpleCData):  # type: ignore[type-arg]
    _type_ = "l"


class _Int(_ctypes._SimpleCData):  # type: ignore[type-arg]
    _type_ = "i"


class _Function(_ctypes.CFuncPtr):
    _flags_ = _ctypes.FUNCFLAG_CDECL | _ctypes.FUNCFLAG_USE_ERRNO
    _restype_ = _Int


_LIBC = _ctypes.dlopen(None)  # type: ignore[arg-type]


def libc(name: str, *arguments: object, doing: str = "") -> int:
    """Call a function of the C library, and raise its error."""
    function = _Function(_ctypes.dlsym(_LIBC, name))
    result: int = function(*(_Long(value) if isinstance(value, int) else value for value in arguments))
    if result < 0:
        number = _ctypes.get_errno()
        raise OSError(number, f"{doing or name}: {posix.strerror(number)}")
    return result


def setns(descriptor: int, kind: int) -> None:
    libc("setns", descriptor, kind)


def unshare(kinds: int) -> None:
    libc("unshare", kinds)


def bind_mount(source: bytes, target: bytes) -> None:
    libc("mount", source, target, None, MS_BIND, None)


def unmount(target: bytes, flags: int) -> None:
    libc("umount2", target, flags)


def create() -> None:
    """Move into new user and network namespaces in which only our own ids exist.

    Nobody may ever write a wider map on the caller's behalf: it would make them root over those ids.
    """
    uid, gid = posix.getuid(), posix.getgid()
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
        libc("mount", None, b"/", None, MS_REC | MS_SLAVE, None)
    for kind, source, target in mounts:
        try:
            _attach(source, target, read_only=kind == READ_ONLY.encode())
        except OSError:
            if kind != IF_POSSIBLE.encode():
                raise


def _attach(source: bytes, target: bytes, *, read_only: bool) -> None:
    """A bind mount that is read-only from its first moment, and whose source may be a symbolic link."""
    operation = f"mount {process.to_text(source)}"
    flags = OPEN_TREE_CLONE | AT_RECURSIVE | AT_SYMLINK_NOFOLLOW | posix.O_CLOEXEC
    tree = libc("syscall", SYS_OPEN_TREE, AT_FDCWD, source, flags, doing=operation)
    if read_only:
        change = MOUNT_ATTR_RDONLY.to_bytes(8, sys.byteorder) + bytes(24)  # struct mount_attr
        flags = AT_EMPTY_PATH | AT_RECURSIVE
        libc("syscall", SYS_MOUNT_SETATTR, tree, b"", flags, change, len(change), doing=operation)
    flags = MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_SYMLINKS
    libc("syscall", SYS_MOVE_MOUNT, tree, b"", AT_FDCWD, target, flags, doing=operation)
