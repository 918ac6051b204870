"""`condor_docker_net setup`: safe to repeat, and under running jobs."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from .. import __version__, admin_hooks, paths
from ..core import find_way_in
from ..errors import Error
from ..kernel.processes import daemons
from ..kernel.system import CAPABILITY, replace_file, run_program
from ..schedulers.htcondor import conflicts
from ..settings import knobs
from ..settings.config import Config
from ..wire import client
from . import accounts, dropins, files, host, node_drain, output_rules
from .files import File, Host

_RESTART_SECONDS = 120
_NO_MODE = (
    "DOCKER_NET_DEFAULT_MODE is not set, so vanilla jobs are behind NAT, where nobody can connect to them; "
    "set it to node if jobs such as Dask's must be reached at the node's address, or to nat to keep them isolated"
)


def plan(this: Host, roles: set[str]) -> list[File]:
    """The files to write; raises an Error that names whatever stands in the way."""
    if "ep" in roles and (obstacles := knobs.read(this.config.site)[1] + conflicts.in_site(this.config)):
        raise Error("\n".join(obstacles))
    return files.of_roles(this, roles)


def preview(this: Host, roles: set[str]) -> Iterator[str]:
    for file in plan(this, roles):
        yield f"==> {file.path} <==" + ("" if file.is_code else f"\n{file.content.decode()}")


def is_current(file: File) -> bool:
    try:
        if file.capability and CAPABILITY not in os.listxattr(file.path):
            return False
        return file.path.read_bytes() == file.content and file.path.stat().st_mode & 0o777 == file.mode
    except OSError:
        return False


def apply(this: Host, roles: set[str]) -> Iterator[str]:
    """Yields a line for each thing done."""
    planned = plan(this, roles)
    if os.geteuid() != 0:
        raise Error("setup must run as root; --dry-run shows what it would write")
    os.umask(0o022)
    if "ap" in roles:
        yield from accounts.make_folders(this.config)
    changed = [file for file in planned if not is_current(file)]
    before = {file.path: file.path.read_bytes() if file.path.exists() else None for file in changed}
    for file in changed:
        file.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            replace_file(file.path, file.content, file.mode, capability=file.capability)
        except OSError as error:
            if not file.capability:
                raise
            yield f"cannot give {file.path} its capability: {error.strerror}"  # the daemon finds another way in
        if not file.is_code:
            yield f"wrote {file.path}"
    if "ep" in roles:
        after = _verify(this, before)
        if any(file.is_code for file in changed):
            _finish_hooks(this, before.get(files.RELEASE))
            yield f"installed the hooks in {paths.LIBEXEC}"
        if loss := files.compiled_launcher()[1]:
            yield loss
        yield from _start_daemon(this, changed)
        if (removal := this.config_directory / dropins.REMOVAL_NAME).exists():
            removal.unlink()
            yield "called off the removal"
    yield _reconfigure()
    if "ep" in roles:
        # Only now does condor_master know which program to start.
        moved = this.config.effective.get(dropins.MASTER_DAEMON) != after.effective.get(dropins.MASTER_DAEMON)
        moved |= any(file.path.name == files.SERVICE for file in changed)
        was_here = bool(this.config.effective.get(f"STARTD_CRON_{conflicts.CRON_JOB}_EXECUTABLE"))
        _remove_unused(planned)  # before the daemon looks for its way in
        yield from _renew_daemon(restart=was_here and (moved or files.RELEASE in before))
        if _resources(this.config) != _resources(after):
            yield from _restart_startd()
        yield from (f"warning: {text}" for text in output_rules.warnings(after))
        if not any(after.site.get(name) for name in ("DOCKER_NET_MODE", "DOCKER_NET_DEFAULT_MODE")):
            yield _NO_MODE
        yield _check_node(after)


def _remove_unused(planned: list[File]) -> None:
    """Such as the copy with the capability under DOCKER_NET_ENTER = user. A running job may yet need any."""
    if not node_drain.jobs():
        for path in set(paths.LIBEXEC.iterdir()) - {files.CODE, *(file.path for file in planned)}:
            if path.is_file():
                path.unlink()


def _check_node(config: Config) -> str:
    """Raises an Error if the node can take no jobs. Where the daemon has yet to start, we judge as it will."""
    settings = knobs.read(config.site)[0]
    way, no_way = find_way_in(config, settings)
    try:
        problems = client.ask(b"health", timeout=_RESTART_SECONDS).arguments[0].decode()
    except client.Unreachable:
        found = [no_way, *host.network_problems(settings), *admin_hooks.problems(settings.hook_dir)]
        problems = "; ".join(filter(None, found))
    if not problems:
        return f"the way in is {way.name}: {way.reason}"
    if settings.on_failure == "run":
        return f"jobs run uncounted here: {problems}"
    raise Error(f"all is installed, but this node takes no jobs: {problems}")


def _verify(this: Host, before: dict[Path, bytes | None]) -> Config:
    """Half of our settings would be worse than none: if a later file undoes some, take the drop-in back."""
    after = host.inspect(need_htcondor=True).config
    if undone := conflicts.find(after, knobs.read(after.site)[0]):
        dropin = this.config_directory / dropins.EP_NAME
        if dropin in before:
            old = before[dropin]
            dropin.unlink() if old is None else replace_file(dropin, old, 0o644)
        raise Error("\n".join(undone))
    return after


def _finish_hooks(this: Host, replaced: bytes | None) -> None:
    """The release that was just replaced stays, for the hooks that are running."""
    current = files.code_folder(files.RELEASE.read_text())
    # Users cannot write the bytecode, and would compile the hooks anew for every job.
    run_program(this.python, "-Im", "compileall", "-qf", str(current))
    if replaced:
        for folder in set(files.CODE.iterdir()) - {current, files.code_folder(replaced.decode(errors="replace"))}:
            shutil.rmtree(folder)


def _resources(config: Config) -> dict[str, str]:
    return {name: value for name, value in config.effective.items() if name.startswith("MACHINE_RESOURCE_")}


def _restart_startd() -> Iterator[str]:
    """It reads its resources only as it starts. With jobs running that would drain the node: the admin's choice."""
    command = ("condor_restart", "-peaceful", "-startd")
    if not daemons("condor_startd"):
        return
    if not node_drain.jobs():
        with contextlib.suppress(Error):
            run_program(*command)
            yield "restarted the idle startd, so that it offers its new resources"
            return
    yield f"the startd offers its new resources after its next start; `{' '.join(command)}` waits for running jobs"


def reload_firewalld() -> Iterator[str]:
    with contextlib.suppress(Error):  # firewalld is not running, and reads the zones when it starts
        run_program("firewall-cmd", "--state")
        run_program("firewall-cmd", "--reload", timeout=300)
        yield "reloaded firewalld"


def _start_daemon(this: Host, changed: list[File]) -> Iterator[str]:
    if any(file.path == files.FIREWALLD_ZONE for file in changed):
        yield from reload_firewalld()
    if this.has_systemd:
        own = [file.path for file in files.units(this.program) if file.path.exists()]
        if this.has_packaged_units and own:  # from an installation with pip, and they would hide the package's
            for path in own:
                path.unlink()
            run_program("systemctl", "reenable", *files.SOCKETS, files.SERVICE, timeout=300)
            run_program("systemctl", "try-restart", files.SERVICE, timeout=300)
            yield "changed over to the package's units"
        elif any(file.path.parent == files.UNIT_DIRECTORY for file in changed):
            run_program("systemctl", "daemon-reload", timeout=300)
        run_program("systemctl", "enable", "--no-reload", "--now", *files.SOCKETS, files.SERVICE, timeout=300)


def _running_version() -> str | None:
    try:
        return client.ask(b"health", timeout=_RESTART_SECONDS).arguments[-1].decode()
    except client.Unreachable:
        return None


def _renew_daemon(*, restart: bool) -> Iterator[str]:
    """Returns when a daemon with this code and this configuration answers."""
    if not (running := _running_version()):
        return  # condor_master will start it
    with contextlib.suppress(client.Unreachable):  # it has just died, and its successor is as good
        if running == __version__ and not restart:
            client.ask(b"reload", timeout=_RESTART_SECONDS)
            return
        client.ask(b"restart")
    time.sleep(0.2)  # for it to stop
    if not node_drain.wait(lambda: _running_version() == __version__, _RESTART_SECONDS):
        raise Error(f"version {__version__} of the daemon has not started; jobs carry on; see its log and doctor")
    yield f"restarted the daemon, which was version {running}"


def _reconfigure() -> str:
    try:
        run_program("condor_reconfig")
    except Error as error:
        return f"start HTCondor, or run condor_reconfig, to put this into effect ({error})"
    return "ran condor_reconfig"
