"""Gets a job whose program cannot be executed held as it would be on stock HTCondor.

HTCondor holds it with code 6 if its own exec fails, but behind a wrapper that never happens. So the prepare hook tries
the program. If that fails it makes the program the job's PreCmd, which the starter executes without the wrapper.
"""

import errno
import os

from . import ad
from .site import Site

# Errors that the starter's own attempt will meet again.
LASTING = {errno.ENOENT, errno.EACCES, errno.ENOEXEC, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ELIBBAD}

# With any of these, something else runs first, or the program is looked for in another place or at another time.
KNOBS = ("USER_JOB_WRAPPER", "SINGULARITY_JOB", "USE_DEFAULT_CONTAINER", "STARTER_REMOTE_CMD")
_ATTRIBUTES = (
    *("WantDocker", "WantContainer", "SingularityImage", "RequestedChroot", "WantParrot", "InteractiveJob"),
    *("PreserveRelativeExecutable", "DeferralTime", "PreCmd", "ToolDaemonCmd"),
)
_VANILLA, _LOCAL = b"5", b"12"


def path(site: Site, job_ad: bytes) -> bytes | None:
    """Return the path that the wrapper will execute for the job, or None if that is not certain."""
    command, directory = ad.plain_string(job_ad, b"Cmd"), ad.plain_string(job_ad, b"Iwd")
    if not command or not directory or ad.raw_value(job_ad, b"JobUniverse") not in (_VANILLA, _LOCAL):
        return None
    settings = [*(site.knob(name.encode()) for name in KNOBS), *(ad.raw_value(job_ad, n.encode()) for n in _ATTRIBUTES)]
    if any(value and value.lower() not in (b"false", b"undefined") for value in settings):
        return None
    if ad.has_sandbox(job_ad) and (ad.raw_value(job_ad, b"TransferExecutable") or b"").lower() != b"false":
        command = os.path.basename(command)
    return os.path.join(directory, command)


def as_precmd(program: bytes) -> bytes:
    return b'PreCmd = "%s"\nPostCmd = undefined\nDockerNetPrepared = true\n' % program


def complaint(program: bytes, number: int) -> str:
    """Return the hold reason for a failed exec, worded as HTCondor words it."""
    return f"Failed to execute '{program[:500].decode(errors='replace')}': (errno={number}: '{os.strerror(number)}')"
