"""Tests how jobs can enter a namespace on this node, before a job tries."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .. import paths
from ..errors import cause_of
from ..kernel.processes import daemons
from ..kernel.system import read_small

PRIVILEGED, USER, HOST = "privileged", "user", "host"
_NOBODY = 65534
_SETUP = "run condor_docker_net setup"


@dataclass(frozen=True)
class WayIn:
    name: str = USER
    reason: str = ""
    problem: str | None = None  # why the way that the admin chose does not work
    helper_works: bool = False
    docker_has_namespaces: bool = True


def forbidden() -> set[str]:
    """Return the kinds of namespace that a sysctl forbids. This is cheap enough to call for every job."""
    return {kind for kind in ("net", "user", "mnt") if read_small(f"/proc/sys/user/max_{kind}_namespaces") == "0\n"}


def choose(setting: str, *, setuid_disabled: bool) -> WayIn:
    """Resolve DOCKER_NET_ENTER to a way in, by trying what a job's wrapper does, as an ordinary user."""
    limits = {kind: f"the sysctl user.max_{kind}_namespaces is 0" for kind in forbidden()}
    chosen = f"DOCKER_NET_ENTER = {setting}"
    if limit := limits.get("net") or limits.get("mnt"):
        if setting == "auto":
            return WayIn(HOST, limit, docker_has_namespaces="net" not in limits)
        return WayIn(setting, chosen, f"jobs can have no namespace: {limit}; raise it, or set DOCKER_NET_ENTER = auto")
    no_helper = "DISABLE_SETUID is true" if setuid_disabled else _try_helper()
    if setting == PRIVILEGED:
        return WayIn(PRIVILEGED, chosen, no_helper and f"{chosen} cannot work: {no_helper}", not no_helper)
    if setting == "auto" and not no_helper:
        return WayIn(PRIVILEGED, "the launcher has its capability", helper_works=True)
    no_users = limits.get("user")
    if not no_users and (failure := _failure(paths.LIBEXEC / "probe")) is not None:
        no_users = f"users cannot make namespaces ({failure})"
    if setting == USER:
        remedy = f"allow user namespaces, or set DOCKER_NET_ENTER = auto and {_SETUP}"
        return WayIn(USER, chosen, no_users and f"jobs can have no namespace: {no_users}; {remedy}", not no_helper)
    return WayIn(HOST, f"{no_helper}, and {no_users}") if no_users else WayIn(USER, str(no_helper))


def _try_helper() -> str | None:
    if not paths.ENTER_HELPER.exists():
        return f"{paths.ENTER_HELPER} is not installed (it needs the compiled launcher; {_SETUP})"
    if any("NoNewPrivs:\t1" in (read_small(f"/proc/{each.pid}/status") or "") for each in daemons("condor_startd")):
        return "HTCondor runs with NoNewPrivileges"  # its jobs inherit that, and our trial would not
    if _failure(paths.ENTER_HELPER) is None:
        return None
    return f"{paths.ENTER_HELPER} gets no capability (check for a nosuid mount, and {_SETUP})"


def _failure(program: Path) -> str | None:
    ordinary = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
    try:
        done = subprocess.run([program], cwd="/", env={}, capture_output=True, text=True, timeout=60, **ordinary)  # type: ignore[call-overload]
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"cannot run {program}: {cause_of(error)}"
    return str(done.stderr.strip()[-200:]) if done.returncode else None
