"""`condor_docker_net setup`: safe to repeat, and under running jobs."""

import contextlib
import os
from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path

from .. import admin_hooks, paths
from ..core import find_way_in
from ..errors import Error
from ..kernel.system import replace_file, run_program
from ..schedulers.htcondor import conflicts, node_conf
from ..settings import knobs
from ..settings.config import Config
from ..wire import client
from . import (
    accounts,
    deployment,
    dropins,
    files,
    host,
    live_daemons,
    neighbours,
    node_drain,
    output_rules,
    startd_restart,
)
from .files import File, Host

_NO_MODE = (
    "DOCKER_NET_DEFAULT_MODE is not set, so vanilla jobs are behind NAT, where nobody can connect to them; "
    "set it to node if jobs such as Dask's must be reached at the node's address, or to nat to keep them isolated"
)
_SETTLING_SECONDS = 20  # for a daemon to do what it was told, so that a second run finds nothing to do


def plan(this: Host, roles: set[str]) -> list[File]:
    """The files to write; raises an Error that names whatever stands in the way."""
    if "ep" in roles and (obstacles := knobs.read(this.config.site)[1] + conflicts.in_site(this.config)):
        raise Error("\n".join(obstacles))
    return files.of_roles(this, roles)


def preview(this: Host, roles: set[str]) -> Iterator[str]:
    return deployment.preview(plan(this, roles))


def pending(this: Host, roles: set[str]) -> Iterator[str]:
    """Yield what `apply` would do, and change nothing."""
    planned = plan(this, roles)
    yield from deployment.pending_files(planned)
    if "ap" in roles:
        yield from (f"make {folder}" for folder in accounts.missing_folders(this.config))
    if "ep" in roles:
        yield from (f"delete {path}" for path in _unused(planned))
        if (this.config_directory / dropins.REMOVAL_NAME).exists():
            yield "call off the removal"
        yield from deployment.pending_for_daemon(this)
        if not node_drain.jobs() and _other_resources(this.config):
            yield "restart the idle startd"
    if behind := live_daemons.behind(roles):
        yield f"run condor_reconfig, for the {' and the '.join(behind)}"


def apply(this: Host, roles: set[str]) -> Iterator[str]:
    """Yields a line for each thing done."""
    planned = plan(this, roles)
    if os.geteuid() != 0:
        raise Error("setup must run as root; --dry-run shows what it would write")
    os.umask(0o022)
    with deployment.turn(wait=True) if "ep" in roles else contextlib.nullcontext():
        made = list(accounts.make_folders(this.config)) if "ap" in roles else []
        yield from made
        if made or any(pending(this, roles)):
            after = yield from _change(this, roles, planned)
        else:
            after = _verify(this.config) if "ep" in roles else this.config
            yield deployment.NOTHING_TO_DO
    if "ep" in roles:
        if names := _other_resources(after):
            command = " ".join(live_daemons.RESTART)
            yield f"the startd offers the new {', '.join(names)} after its next start; `{command}` waits for its jobs"
        yield from (f"warning: {text}" for text in output_rules.warnings(after))
        if not any(after.site.get(name) for name in ("DOCKER_NET_MODE", "DOCKER_NET_DEFAULT_MODE")):
            yield _NO_MODE
        yield _check_node(after)


def _change(this: Host, roles: set[str], planned: list[File]) -> Generator[str, None, Config]:
    """Also return the configuration as it then is."""
    changed, before = deployment.changes(planned)
    yield from deployment.write(changed)
    after = this.config
    if "ep" in roles:
        after = _verify_or_undo(this, before)
        yield from deployment.finish_hooks(this, changed, before)
        yield from deployment.start_daemon(this, changed)
        if (removal := this.config_directory / dropins.REMOVAL_NAME).exists():
            removal.unlink()
            yield "called off the removal"
    yield _reconfigure(roles)
    if "ep" in roles:
        # Only now does condor_master know which program to start.
        moved = this.config.effective.get(dropins.MASTER_DAEMON) != after.effective.get(dropins.MASTER_DAEMON)
        moved |= any(file.path.name == files.SERVICE for file in changed)
        was_here = before.get(files.RELEASE, b"") is not None
        for path in _unused(planned):  # before the daemon looks for its way in
            path.unlink()
        yield from deployment.renew_daemon(restart=was_here and (moved or files.RELEASE in before))
        new_devices = _has_other_devices(this.config, after)
        if outcome := startd_restart.if_due(after, lambda ad: new_devices or live_daemons.other_resources(after, ad)):
            yield outcome
        if outcome == startd_restart.RESTARTED:
            node_drain.wait(lambda: _offers_all(after), _SETTLING_SECONDS)
    return after


def refresh(this: Host) -> Iterator[str]:
    """Write the files that follow the knobs, or on a new node all but the drop-in. The daemon runs this, and waits."""
    os.umask(0o022)
    with deployment.turn(wait=False) as is_ours:
        if not is_ours:  # `setup` is at work, and will have the configuration read again
            return
        planned = [file for file in plan(this, {"ep"}) if file.path.name != dropins.EP_NAME]
        if files.RELEASE.exists():  # other code comes only with `setup`, which restarts the daemon
            planned = [file for file in planned if file.path in (paths.NODE_CONF, paths.ENTER_HELPER)]
        changed, before = deployment.changes(planned)
        if not changed and not node_conf.UNFINISHED.exists():
            return
        paths.RELOAD_DUE.mkdir(parents=True, exist_ok=True)
        node_conf.UNFINISHED.touch()
        yield from deployment.write(changed)
        yield from deployment.finish_hooks(this, changed, before)
        yield from neighbours.reload_due()
        yield _reconfigure(set())
        after = host.inspect(need_htcondor=True, need_resources=False).config
        if outcome := startd_restart.if_due(after, partial(live_daemons.other_resources, after, amounts=False)):
            yield outcome
        node_conf.UNFINISHED.unlink()


def _unused(planned: list[File]) -> list[Path]:
    """Such as the copy with the capability under DOCKER_NET_ENTER = user. A running job may yet need any."""
    others = set(paths.LIBEXEC.glob("*")) - {file.path for file in planned}
    return [] if node_drain.jobs() else sorted(filter(Path.is_file, others))


def _check_node(config: Config) -> str:
    """Raises an Error if the node can take no jobs. Where the daemon has yet to start, we judge as it will."""
    settings = knobs.read(config.site)[0]
    if not settings.enable:
        return knobs.DISABLED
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


def _verify(config: Config) -> Config:
    if undone := conflicts.find(config, knobs.read(config.site)[0]):
        raise Error("\n".join(undone))
    return config


def _verify_or_undo(this: Host, before: dict[Path, bytes | None]) -> Config:
    """Half of our settings would be worse than none: if a later file undoes some, take the drop-in back."""
    after = host.inspect(need_htcondor=True, need_resources=False).config
    try:
        return _verify(after)
    except Error:
        if (dropin := this.config_directory / dropins.EP_NAME) in before:
            old = before[dropin]
            dropin.unlink() if old is None else replace_file(dropin, old, 0o644)
        raise


def _other_resources(config: Config) -> list[str]:
    return live_daemons.other_resources(config, live_daemons.startds_ad(config))


def _offers_all(config: Config) -> bool:
    return bool(ad := live_daemons.startds_ad(config)) and not live_daemons.other_resources(config, ad)


def _has_other_devices(before: Config, after: Config) -> bool:
    """The startd's ad tells how many devices it has, but not reliably which."""
    return any(before.offered(name) != after.offered(name) for name in knobs.read(after.site)[0].devices)


def _reconfigure(awaited: set[str]) -> str:
    try:
        run_program("condor_reconfig")
    except Error as error:
        return f"start HTCondor, or run condor_reconfig, to put this into effect ({error})"
    node_drain.wait(lambda: not live_daemons.behind(awaited), _SETTLING_SECONDS)
    return "ran condor_reconfig"
