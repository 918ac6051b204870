"""Giving a job what its device plugins allocated, as far as its runtime can take it."""

import asyncio
import os
import shutil
import stat
from pathlib import Path

from ... import paths
from ...devices import Allocation, DeviceNode, Mount, Runtime, Volume
from ...errors import Error
from ...network import docker_engine, lending
from .. import journal
from ..run import Run
from .duties import Duties

_MAX_MOUNT_BYTES = 12_000  # the privileged helper's buffer has room for these


async def prepare(run: Run, duties: Duties, allocation: Allocation) -> None:
    """Make what is to be made, and note in the run what the job is to get."""
    grant, in_docker = run.grant, duties.runtime == Runtime.DOCKER
    grant.environment |= allocation.environment
    if run.has_namespace and not (in_docker and run.mode == "none"):
        grant.interfaces += [await asyncio.to_thread(lending.describe, each.name) for each in allocation.interfaces]
    else:
        _name(run, [each.name for each in allocation.interfaces], "the job has no namespace of ours")
    if not in_docker and not run.has_namespace:
        targets = [node.target or node.path for node in allocation.nodes]
        targets += [mount.target for mount in allocation.mounts] + [volume.target for volume in allocation.volumes]
        _name(run, targets, "in host mode it has no mount namespace")
        return
    grant.nodes += [_own_node(run, node) for node in allocation.nodes]
    grant.mounts += [Mount(os.path.realpath(m.source, strict=True), m.target, m.read_only) for m in allocation.mounts]
    for volume in allocation.volumes:
        if in_docker:
            duties.docker_volumes.append(name := f"condor_docker_net-{run.id}-{len(duties.docker_volumes)}")
            await duties.save()
            await asyncio.to_thread(docker_engine.create_volume, name, volume.driver, volume.options, run.uid)
            grant.volumes[name] = volume.target
        elif volume.driver or volume.options:
            _name(run, [volume.target], "a volume with a driver needs Docker")
        else:
            grant.mounts.append(_own_directory(run, volume))
    if not in_docker:
        _make_targets(run)


def _name(run: Run, parts: list[str], cause: str) -> None:
    if parts:
        run.add_gap(f"a device plugin's {', '.join(parts)} could not be given to the job: {cause}")


def _place(top: Path, run: Run) -> Path:
    """A new name that the job's user can reach, in a directory that only root can change."""
    (top / run.id).mkdir(parents=True, exist_ok=True)
    return top / run.id / str(len(os.listdir(top / run.id)))


def _own_node(run: Run, node: DeviceNode) -> Mount:
    original = os.stat(node.path)
    if not (stat.S_ISCHR(original.st_mode) or stat.S_ISBLK(original.st_mode)):
        raise Error(f"{node.path} is not a device node")
    os.mknod(path := _place(paths.DEVICE_NODES, run), stat.S_IFMT(original.st_mode) | 0o600, original.st_rdev)
    os.chown(path, run.uid, -1)
    return Mount(str(path), node.target or node.path, read_only=False)


def _own_directory(run: Run, volume: Volume) -> Mount:
    (path := _place(paths.VOLUMES, run)).mkdir(0o700)
    os.chown(path, run.uid, -1)
    return Mount(str(path), volume.target, read_only=False)


def _make_targets(run: Run) -> None:
    """A vanilla job sees the node's own files, so a mount point must exist there."""
    mounts = [*run.grant.nodes, *run.grant.mounts]
    if sum(len(os.fsencode(mount.source + mount.target)) + 8 for mount in mounts) > _MAX_MOUNT_BYTES:
        raise Error(f"the paths of a job's mounts can have {_MAX_MOUNT_BYTES} bytes in all")
    for mount in mounts:
        if not (target := Path(mount.target)).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.mkdir() if Path(mount.source).is_dir() else target.touch(0o400, exist_ok=False)


def for_docker(run: Run) -> list[str]:
    """Options for `docker create`."""
    grant = run.grant
    return [
        *(f"--env={name}={value}" for name, value in grant.environment.items()),
        *(f"--device={node.source}:{node.target}" for node in grant.nodes),
        *(f"--volume={m.source}:{m.target}:{'ro' if m.read_only else 'rw'}" for m in grant.mounts),
        *(f"--volume={name}:{target}" for name, target in grant.volumes.items()),
    ]


async def lend_interfaces(run: Run) -> None:
    """Into the run's namespace, which is pinned. Safe to repeat."""
    for spare in run.grant.interfaces:
        await asyncio.to_thread(lending.lend, spare, run.namespace)
    if run.grant.interfaces and run.network_rules:
        run.add_gap(f"not applied to the job's own interfaces: {', '.join(run.network_rules)}")
    journal.save(run)


def take_interfaces_back(run: Run) -> None:
    """Safe to repeat."""
    for spare in run.grant.interfaces:
        lending.take_back(spare, run.namespace)


async def undo(duties: Duties) -> None:
    """Safe to repeat."""
    for name in duties.docker_volumes:
        await asyncio.to_thread(docker_engine.remove_volume, name)
    for directory in (paths.DEVICE_NODES / duties.run_id, paths.VOLUMES / duties.run_id):
        if directory.exists():
            await asyncio.to_thread(shutil.rmtree, directory)
