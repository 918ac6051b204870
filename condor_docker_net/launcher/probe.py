"""Tests whether user namespaces work as the wrapper needs. The daemon and `doctor` run it as an ordinary user."""

import sys

from ..kernel import syscalls


def main() -> int:
    try:
        syscalls.create()
        syscalls.libc("unshare", syscalls.CLONE_NEWNS)
        syscalls.libc("mount", b"/etc/passwd", b"/etc/passwd", None, syscalls.MS_BIND, None)
    except OSError as error:
        print(error.strerror, file=sys.stderr)
        return 1
    return 0
