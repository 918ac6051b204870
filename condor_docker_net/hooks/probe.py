"""Not a hook: the daemon and `doctor` run this as an ordinary user, to learn whether the wrapper would work."""

import sys

from . import namespace


def main() -> int:
    try:
        namespace.create()
        namespace.unshare(namespace.CLONE_NEWNS)
        namespace.bind_mount(b"/etc/passwd", b"/etc/passwd")
    except OSError as error:
        print(error.strerror, file=sys.stderr)
        return 1
    return 0
