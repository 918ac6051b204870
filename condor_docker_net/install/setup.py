"""`condor_docker_net setup`: safe to repeat, and under running jobs."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from .. import admin_hooks, paths
from ..core import find_way_in
from ..errors import Error
from ..kernel.processes import daemons
from ..kernel.system import replace_file, run_program
from ..schedulers.htcondor import conflicts
from ..settings import knobs
from ..settings.config import Config
from ..wire import client
from . import accounts, deployment, dropins, files, host, node_drain, output_rules
from .files import File, Host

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
    return deployment.preview(plan(this, roles))


def apply(this: Host, roles: set[str]) -> Iterator[str]:
    """Yields a line for each thing done."""
    planned = plan(this, roles)
    if os.geteuid() != 0:
        raise Error("setup must run as root; --dry-run shows what it would write")
    os.umask(0o022)
    if "ap" in roles:
        yield from accounts.make_folders(this.config)
    changed, before = deployment.changes(planned)
    yield from deployment.write(changed)
    if "ep" in roles:
        after = _verify(this, before)
        yield from deployment.finish_hooks(this, changed, before)
        yield from deployment.start_daemon(this, changed)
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
        yield from deployment.renew_daemon(restart=was_here and (moved or files.RELEASE in before))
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
        problems = client.ask(b"health", timeout=deployment.RESTART_SECONDS).arguments[0].decode()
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


def _reconfigure() -> str:
    try:
        run_program("condor_reconfig")
    except Error as error:
        return f"start HTCondor, or run condor_reconfig, to put this into effect ({error})"
    return "ran condor_reconfig"
