"""Makes OpenSSH work in a user namespace, where every id but the job's own reads as the kernel's overflow id."""

import contextlib
import glob
import os
import re
import shlex
import stat

from ..kernel.syscalls import DATA_ONLY
from ..kernel.system import read_or_empty
from ..wire import protocol
from ..wire.steps import Step, optional, step

_CONFIGURATION = "/etc/ssh/ssh_config"
_MAX_FILES = 64


def for_client() -> list[Step]:
    """Return steps that cover ssh's included files with the job's own copies. ssh refuses those of `nobody`."""
    return _cover(included_files(_CONFIGURATION))


def for_server() -> list[Step]:
    """Return steps that give the group tty the overflow gid, so that sshd does not try to chown the terminal."""
    overflow = read_or_empty("/proc/sys/kernel/overflowgid").strip()
    others = [line for line in read_or_empty("/etc/group").splitlines() if not line.startswith(b"tty:")]
    return _cover({"/etc/group": b"".join(line + b"\n" for line in [*others, b"tty:x:%s:" % overflow])})


def included_files(configuration: str) -> dict[str, bytes]:
    """Map the path of each world-readable file that an ssh configuration includes, at any depth, to its content."""
    found: dict[str, bytes] = {}
    unread = [read_or_empty(configuration)]
    while unread and len(found) < _MAX_FILES:
        for pattern in _includes(os.fsdecode(unread.pop())):
            for path in map(os.path.realpath, sorted(glob.glob(os.path.join(os.path.dirname(configuration), pattern)))):
                if path not in found and os.path.isfile(path) and os.stat(path).st_mode & stat.S_IROTH:
                    found[path] = read_or_empty(path).replace(b"\0", b"")
                    unread.append(found[path])
    return found


def _includes(text: str) -> list[str]:
    patterns = []
    for line in re.findall(r"(?im)^[ \t]*include[ \t=]+(.*)", text):
        with contextlib.suppress(ValueError):  # ssh will complain of the quotes itself
            patterns += shlex.split(line, comments=True)
    return patterns


def _cover(files: dict[str, bytes]) -> list[Step]:
    if not files:
        return []
    steps = [step("mount", "tmpfs", protocol.STAGE, DATA_ONLY)]
    for number, (path, content) in enumerate(files.items()):
        copy = f"{protocol.STAGE}/{number}"
        steps += [step("write", copy, content), step("attach", copy, path, 1)]
    return optional(*steps, step("unmount", protocol.STAGE))
