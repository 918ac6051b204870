"""Finding out, before a job does, whether it could enter a namespace here."""

import os
import subprocess
from pathlib import Path

from .. import paths

_NOBODY = 65534
_USE_HELPER = "or set DOCKER_NET_ENTER = privileged and run condor_docker_net setup"


def exhausted_limit(enter: str) -> str | None:
    """Cheap enough to ask at every job."""
    for kind in ("net", "user") if enter == "user" else ("net",):
        limit = Path(f"/proc/sys/user/max_{kind}_namespaces")
        if limit.exists() and limit.read_text().strip() == "0":
            remedy = "raise it" if kind == "net" else f"raise it, {_USE_HELPER}"
            return f"jobs can have no namespace: the sysctl user.max_{kind}_namespaces is 0; {remedy}"
    return None


def try_entering(enter: str) -> str | None:
    """Do what a job's wrapper does, as an ordinary user. Returns what went wrong."""
    if exhausted_limit(enter):
        return None  # that says it better
    program = paths.ENTER_HELPER if enter == "privileged" else paths.LIBEXEC / "probe"
    ordinary = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
    try:
        done = subprocess.run([program], cwd="/", env={}, capture_output=True, text=True, timeout=60, **ordinary)  # type: ignore[call-overload]
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"cannot run {program}: {getattr(error, 'strerror', None) or error}; run condor_docker_net setup"
    if not done.returncode:
        return None
    if enter == "privileged":
        return f"{program} gets no capability; run condor_docker_net setup, and check that it is not on a nosuid mount"
    return f"users cannot make namespaces here ({done.stderr.strip()[-200:]}); allow user namespaces, {_USE_HELPER}"
