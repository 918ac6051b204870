"""The devices that plugins allocate for a run, given to the job as far as its runtime can take them."""

import asyncio
import os
import shutil
import stat
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from ... import paths
from ...devices import Allocation, DeviceNode, Mount, Runtime, plugin_process
from ...docker import engine
from ...errors import CannotServe, Error
from ...logs import log
from .. import DeviceBroken, Part
from .cgroup import Cgroup
from .device_health import DeviceHealth
from .duties import DONE, UNDER_WAY, Duties, DutyBook, DutyFile, Loan
from .namespace import Namespace


class Devices(Part):
    name = "devices"
    seconds = None
    _lent_to: object = None

    @dataclass
    class Record:
        environment: dict[str, str] = field(default_factory=dict)
        nodes: list[Mount] = field(default_factory=list)
        mounts: list[Mount] = field(default_factory=list)
        volumes: dict[str, str] = field(default_factory=dict)  # Docker's, with their targets

    record: Record

    async def start(self, pid: int | None) -> None:
        await self.allocate()
        namespace = self.run.part(Namespace)
        if namespace.identity != self._lent_to:
            await namespace.lend_interfaces()
            self._lent_to = namespace.identity

    async def resume(self) -> None:
        if self.run.state.was_let_in and not self.run.spec.is_container:  # the interfaces are the job's to change now
            self._lent_to = self.run.part(Namespace).identity

    async def allocate(self) -> None:
        """Ask the plugins, once for each run. Whatever goes wrong costs this job a retry, and no other job anything."""
        duties, health = self.run.part(DutyFile).duties, self.node.shared(DeviceHealth)
        if not duties or duties.allocation == DONE:
            return
        if duties.allocation == UNDER_WAY:
            raise CannotServe("the daemon was restarted while it allocated the job's devices")
        duties.runtime = Runtime.DOCKER if self.run.spec.is_container else Runtime.VANILLA
        duties.allocation = UNDER_WAY
        for loan in duties.loans:
            what = f"cannot allocate {loan.resource} {', '.join(loan.devices)}"
            await self._wait_until_free(duties, loan, what)
            try:
                loan.asked = True
                await duties.save()
                answer = await _ask(duties, "allocate", loan, self.run.mailbox.closed)
                await self._grant(duties, plugin_process.decode(answer, Allocation))
            except (Error, OSError) as error:
                self.run.mailbox.check_open()
                is_broken = health.note_allocation(loan.resource, loan.devices, str(error))
                raise (DeviceBroken if is_broken else CannotServe)(f"{what}: {error}") from None
            health.note_allocation(loan.resource, loan.devices, None)
        self.run.save()
        duties.allocation = DONE
        await duties.save()

    async def _wait_until_free(self, duties: Duties, loan: Loan, what: str) -> None:
        """Wait for an earlier run to release the devices. The scheduler hands them on as we begin to do that."""
        deadline = time.monotonic() + 2 * duties.seconds
        while self.node.shared(DutyBook).lent(loan.resource) & set(loan.devices):
            self.run.mailbox.check_open()
            if time.monotonic() > deadline:
                raise CannotServe(f"{what}: another job still has it")
            await asyncio.sleep(0.02)
        if offline := self.node.shared(DeviceHealth).offline().get(loan.resource, {}).keys() & loan.devices:
            raise DeviceBroken(f"{what}: {min(offline)} is offline")

    async def _grant(self, duties: Duties, allocation: Allocation) -> None:
        """Make what is to be made, and note what the job is to get."""
        spec, record = self.run.spec, self.record
        record.environment |= allocation.environment
        if spec.has_link or (spec.has_namespace and not spec.is_container):
            for interface in allocation.interfaces:
                await self.run.part(Namespace).add_interface(interface.name)
        else:
            self._withhold([each.name for each in allocation.interfaces], "the job has no namespace of ours")
        if not spec.is_container and not spec.has_namespace:
            targets = [node.target or node.path for node in allocation.nodes]
            targets += [mount.target for mount in allocation.mounts] + [volume.target for volume in allocation.volumes]
            self._withhold(targets, "in host mode it has no mount namespace")
            return
        for volume in allocation.volumes:
            if spec.is_container:
                duties.docker_volumes.append(name := f"condor_docker_net-{spec.id}-{len(duties.docker_volumes)}")
                await duties.save()
                await asyncio.to_thread(engine.create_volume, name, volume.driver, volume.options, spec.uid)
                record.volumes[name] = volume.target
            elif volume.driver or volume.options:
                self._withhold([volume.target], "a volume with a driver needs Docker")
        await asyncio.wait_for(asyncio.to_thread(self._make_files, allocation), duties.seconds)

    def _withhold(self, things: list[str], cause: str) -> None:
        if things:
            self.run.add_gap(f"a device plugin's {', '.join(things)} could not be given to the job: {cause}")

    def _make_files(self, allocation: Allocation) -> None:
        """Make the job's device nodes and directories, and for a vanilla job their mount points on the node."""
        record = self.record
        record.nodes += [self._copy_node(node) for node in allocation.nodes]
        record.mounts += [replace(one, source=os.path.realpath(one.source, strict=True)) for one in allocation.mounts]
        if self.run.spec.is_container:
            return
        for volume in (each for each in allocation.volumes if not each.driver and not each.options):
            (path := self._new_path(paths.VOLUMES)).mkdir(0o700)
            os.chown(path, self.run.spec.uid, -1)
            record.mounts.append(Mount(str(path), volume.target, read_only=False))
        for mount in (*record.nodes, *record.mounts):
            if not (target := Path(mount.target)).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                target.mkdir() if Path(mount.source).is_dir() else target.touch(0o400, exist_ok=False)

    def _new_path(self, top: Path) -> Path:
        """Return a new name that the job's user can reach, in a directory that only root can change."""
        (folder := top / self.run.id).mkdir(parents=True, exist_ok=True)
        return folder / str(len(os.listdir(folder)))

    def _copy_node(self, node: DeviceNode) -> Mount:
        original, path = os.stat(node.path), self._new_path(paths.DEVICE_NODES)
        if not (stat.S_ISCHR(original.st_mode) or stat.S_ISBLK(original.st_mode)):
            raise Error(f"{node.path} is not a device node")
        os.mknod(path, stat.S_IFMT(original.st_mode) | 0o600, original.st_rdev)
        os.chown(path, self.run.spec.uid, -1)
        return Mount(str(path), node.target or node.path, read_only=False)

    def docker_options(self) -> list[str]:
        record = self.record
        return [
            *(f"--env={name}={value}" for name, value in record.environment.items()),
            *(f"--device={node.source}:{node.target}" for node in record.nodes),
            *(f"--volume={m.source}:{m.target}:{'ro' if m.read_only else 'rw'}" for m in record.mounts),
            *(f"--volume={name}:{target}" for name, target in record.volumes.items()),
        ]

    async def release(self) -> None:
        if (duties := self.run.part(DutyFile).duties) and duties.loans:
            if self.run.part(Cgroup).survivors():
                raise Error("a process that cannot be killed may still be using its devices")
            await self.run.part(Namespace).take_interfaces_back()
            await give_back(duties)


async def _ask(duties: Duties, verb: str, loan: Loan, unless: asyncio.Event | None = None) -> str:
    question = plugin_process.Question(verb, loan.resource, loan.words, loan.devices, duties.launch)
    ending = await duties.run(plugin_process.COMMAND, question.encode(), {}, unless)
    return ending.output_of(f"the plugin {loan.words[0]}")


async def give_back(duties: Duties) -> None:
    """Remove a run's volumes and device nodes, and have each plugin release what it has not released yet."""
    for name in duties.docker_volumes:
        await asyncio.to_thread(engine.remove_volume, name)
    for directory in (paths.DEVICE_NODES / duties.run_id, paths.VOLUMES / duties.run_id):
        if directory.exists():
            await asyncio.to_thread(shutil.rmtree, directory)
    for loan in [loan for loan in duties.loans if loan.asked]:
        try:
            await _ask(duties, "release", loan)
        except Error as error:
            log.error("cannot release %s %s after job %s: %s", loan.resource, loan.devices, duties.job, error)
        loan.asked = False
        await duties.try_to_save()
