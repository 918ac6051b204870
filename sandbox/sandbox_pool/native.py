"""The pool in namespaces on the machine's own kernel."""

import json
import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from . import cgroups, product, rootfs
from .machine import SandboxError, ensure_programs, run
from .state import CONSOLE, FOLDER, GUEST_FILES, Process, Spec, State

PATIENCE = 120.0
"""Seconds that one step of starting may take."""

# usage: sh -c ... sh CGROUP... -- COMMAND...
_IN_CGROUPS = 'until [ "$1" = -- ]; do echo $$ >"$1/cgroup.procs"; shift; done; shift; exec "$@"'
# The first child in a new pid namespace is its init. `unshare --fork` would linger in the pool's cgroup.
_FORK_INIT = '"$@" >&2 & echo $!'


def build(spec: Spec) -> list[Path]:
    """Return the layers of the pool's root, lowest first."""
    root = rootfs.ensure_root(spec)
    return [root, product.ensure_dependencies(root)] if spec.checkout else [root]


def boot(state: State) -> None:
    ensure_programs({"unshare": "util-linux", "losetup": "mount"})
    layers = build(state.spec)

    hierarchies = cgroups.hierarchies()
    # A pool outlives this process, so a later pool could be started under the same pid.
    name = f"condor_docker_net-sandbox-{FOLDER.name}-{os.getpid()}"
    state.cgroups = [str(hierarchy.parent / name) for hierarchy in hierarchies]
    state.save()
    for hierarchy in hierarchies:
        cgroups.create(hierarchy, name)

    with CONSOLE.open("wb") as console:
        launcher = subprocess.run(
            [
                *("sh", "-ec", _IN_CGROUPS, "sh", *state.cgroups, "--"),
                *("unshare", "--mount", "--net", "--pid", "--uts", "--ipc", "--cgroup"),
                *("sh", "-c", _FORK_INIT, "sh"),
                *(str(GUEST_FILES / "native-init"), str(FOLDER), rootfs.lowerdir(layers)),
                *(f"{each.fstype}:{each.options}:{each.mountpoint}" for each in hierarchies),
            ],
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=console,
            start_new_session=True,
        )
    if launcher.returncode != 0:
        raise SandboxError("cannot make the pool's namespaces")
    init = state.leader = Process.of(int(launcher.stdout))
    state.save()

    deadline = time.monotonic() + PATIENCE
    while not os.path.exists(f"/proc/{init.pid}/root/run/sandbox/booted"):
        if not init.alive() or time.monotonic() > deadline:
            raise SandboxError("the pool's init failed")
        time.sleep(0.02)
    for cgroup in state.cgroups:
        cgroups.move_to_leaf(Path(cgroup), init.pid)


def command(state: State, inside: Sequence[str]) -> list[str]:
    """The machine's command that runs `inside` as root in the pool's cgroups and namespaces."""
    assert state.leader is not None
    return [
        *("sh", "-ec", _IN_CGROUPS, "sh", *(str(cgroups.entry(Path(each))) for each in state.cgroups), "--"),
        *("env", "--ignore-environment", "PATH=/usr/sbin:/usr/bin:/sbin:/bin"),
        *("nsenter", "--all", f"--target={state.leader.pid}", *inside),
    ]


def halt(state: State) -> None:
    """Every mount and link is in the pool's namespaces, which end with its last process."""
    loops = _loop_devices(state)
    for cgroup in state.cgroups:
        cgroups.thaw(Path(cgroup))
    if state.leader:
        state.leader.kill()
    for cgroup in state.cgroups:
        # The outer halves of `pool exec`, and an init whose pid was never saved.
        for process in [Process.of(pid) for pid in cgroups.members(Path(cgroup))]:
            process.kill()
    for device in loops:
        # One that was set to detach itself has gone with its mount.
        if _loops().get(device) == loops[device]:
            run("losetup", "--detach", device)
    for cgroup in state.cgroups:
        cgroups.remove(Path(cgroup))


def _loops() -> dict[str, tuple[str, int]]:
    """The device and inode of the file behind each loop device."""
    listing = json.loads(run("losetup", "--json", "--output", "NAME,BACK-MAJ:MIN,BACK-INO") or "{}")
    return {
        loop["name"]: (loop["back-maj:min"].strip(), int(loop["back-ino"]))
        for loop in listing.get("loopdevices", [])
        if loop["back-ino"]
    }


def _loop_devices(state: State) -> dict[str, tuple[str, int]]:
    """Loop devices belong to no namespace. The pool's are those whose file is the pool's."""
    loops = _loops() if state.leader else {}
    if not loops:
        return {}
    own_devices: set[str] = set()
    if state.leader and state.leader.alive():
        own_devices = _mounted_devices(str(state.leader.pid)) - _mounted_devices("self")
    own_files = set()
    for folder, _, names in os.walk(FOLDER / "disk"):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.lstat(os.path.join(folder, name))
                own_files.add((f"{os.major(status.st_dev)}:{os.minor(status.st_dev)}", status.st_ino))
    return {device: file for device, file in loops.items() if file[0] in own_devices or file in own_files}


def _mounted_devices(pid: str) -> set[str]:
    return {line.split()[2] for line in Path(f"/proc/{pid}/mountinfo").read_text().splitlines()}
