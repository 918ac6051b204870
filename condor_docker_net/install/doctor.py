"""`condor_docker_net doctor`: each check says what is wrong, and how to mend it."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from .. import __version__, admin_hooks
from ..cgroups import layout
from ..core import find_way_in
from ..docker import engine
from ..errors import Error
from ..kernel.processes import daemons
from ..kernel.system import PATH
from ..network import bridges, links, probe, site_chains, uplink
from ..schedulers.htcondor import conflicts
from ..settings import knobs
from ..wire import client
from . import (
    accounts,
    deployment,
    dropins,
    files,
    host,
    live_daemons,
    network_probe,
    node_drain,
    output_rules,
    pool_route,
)
from .files import Host

OK, WARNING, PROBLEM = "ok", "warning", "problem"
_EXIT_HOOK_BROKEN_SINCE = (25, 4)
_STARTD_SECONDS = 20
_COSTS = {
    probe.PRIVILEGED: "",
    probe.USER: "; jobs cannot use setuid programs, and see other users and groups as nobody",
    probe.HOST: "; jobs share the node's network, and one whose policy needs an interface does not match",
}

Findings = Iterator[tuple[str, str]]
Check = tuple[str, Callable[[Host], Findings], str]  # its name, itself, and what to say if it finds nothing


@dataclass(frozen=True)
class Finding:
    check: str
    level: str
    text: str


def examine(with_probe: bool, target: tuple[str, int] | None) -> list[Finding]:
    try:
        this = host.inspect(need_htcondor=True)
    except Error as error:
        return [Finding("htcondor", PROBLEM, f"{error}; mend that first")]
    found = [Finding("htcondor", OK, "HTCondor " + ".".join(map(str, this.config.version)))]
    is_ep = (this.config_directory / dropins.EP_NAME).exists() or "ep" in host.roles(this.config)
    is_ap = (this.config_directory / dropins.AP_NAME).exists()
    found += run_checks(
        this, ((*CHECKS, _STARTD_CHECK) if is_ep else CHECKS[:1]) + (_LEDGER_CHECK,) * is_ap + (_POOL_CHECK,)
    )
    return found + (probed(this, is_ep, target) if with_probe else [])


def run_checks(this: Host, checks: Iterable[Check]) -> list[Finding]:
    found: list[Finding] = []
    for name, check, all_well in checks:
        try:
            results = list(check(this))
        except (Error, OSError) as error:
            results = [(PROBLEM, str(error))]
        told = {finding.text for finding in found}
        found += [Finding(name, *result) for result in results or [(OK, all_well)] if result[1] not in told]
    return found


def probed(this: Host, is_ep: bool, target: tuple[str, int] | None) -> list[Finding]:
    if not is_ep:
        return [Finding("probe", PROBLEM, "this host runs no jobs; probe an execute point")]
    levels = {True: OK, None: WARNING, False: PROBLEM}
    return [Finding("probe", levels[worked], text) for worked, text in network_probe.run(this.config, target)]


def _files(this: Host) -> Findings:
    if (this.config_directory / dropins.REMOVAL_NAME).exists():
        yield PROBLEM, "a removal has begun, so no job starts here; finish it with setup --remove, or run setup"
    yield from stale_files(files.of_roles(this, host.roles(this.config)))


def stale_files(planned: list[files.File]) -> Findings:
    if stale := [str(file.path) for file in planned if not deployment.is_current(file)]:
        others = f" and {len(stale) - 1} more files are" if stale[1:] else " is"
        yield PROBLEM, f"{stale[-1]}{others} missing or out of date; run condor_docker_net setup"


def _knobs(this: Host) -> Findings:
    yield from ((PROBLEM, text) for text in knobs.read(this.config.site)[1])
    yield from ((WARNING, text) for text in knobs.doubts(this.config.site))
    if not this.settings.enable:
        yield WARNING, knobs.DISABLED
    elif not this.settings.enforce:
        yield WARNING, "DOCKER_NET_ENFORCE is false, so the policy limits no job; see DockerNetWouldHave in their ads"


def _site(this: Host) -> Findings:
    yield from ((PROBLEM, text) for text in conflicts.find(this.config, this.settings))
    if this.config.version >= _EXIT_HOOK_BROKEN_SINCE:
        for name in this.config.site_hooks("JOB_EXIT"):
            yield WARNING, f"{name}: since HTCondor 25.4 an exit hook can make jobs rerun forever; remove it"


def _cgroups(this: Host) -> Findings:
    found = layout.detect()
    if not found.is_v2:
        yield (WARNING, "cgroup v1 does not charge buffered writes to the job; boot with cgroup v2 to count them")
        if layout.UNIFIED not in found.mounts:
            yield WARNING, "jobs in host mode get no network totals without cgroup v2; boot with it"
        return
    root = found.mounts[layout.UNIFIED]
    for name in sorted({"io", "memory"} - set((root / "cgroup.controllers").read_text().split())):
        yield (PROBLEM, f"the cgroup controller {name} is off; remove cgroup_disable from the kernel's command line")
    if not any(root.glob("*/memory.peak")):
        yield (WARNING, "this kernel has no memory.peak, so MemoryPeakBytes stays undefined; it came in Linux 5.19")


def _launcher(this: Host) -> Findings:
    if loss := files.compiled_launcher()[1]:
        yield WARNING, loss


def _namespaces(this: Host) -> Findings:
    way, problem = find_way_in(this.config, this.settings)
    if problem:
        yield PROBLEM, problem
        return
    chosen = way.name in (probe.PRIVILEGED, this.settings.enter)
    yield OK if chosen else WARNING, f"the way in is {way.name}: {way.reason}{_COSTS[way.name]}"


def _network(this: Host) -> Findings:
    yield from ((PROBLEM, text) for text in host.network_problems(this.settings))
    if shutil.which("nft", path=PATH) and os.geteuid() == 0:
        remedy = (
            f'start the daemon, or add `iifname "{links.PREFIX}*" accept`, and for forwarding the same with oifname'
        )
        for chain in site_chains.closed():
            yield PROBLEM, f"the nftables chain {chain} drops jobs' packets, and has not been opened; {remedy}"


def _firewall(this: Host) -> Findings:
    if os.geteuid() != 0:
        yield OK, "not checked, since only root can read the site's rules for outgoing traffic"
        return
    yield from ((WARNING, text) for text in output_rules.warnings(this.config))


def _policy(this: Host) -> Findings:
    if not shutil.which("tc", path=PATH):
        yield PROBLEM, "tc is not installed, so no job can be held to its bandwidth; install iproute2 or iproute-tc"
    settings, found = this.settings, uplink.survey()
    guessed = ["NODE_BANDWIDTH"] * (settings.node_bandwidth is None and settings.node_limit == 0)
    guessed += ["NODE_LIMIT"] * (None in (settings.node_limit, *settings.class_node_limits.values()))
    for knob in guessed * (not found.speed):
        assumed = f"{uplink.ASSUMED_MEGABITS} Mb/s"
        yield WARNING, f"the uplink does not tell its speed, so {assumed} is assumed; set DOCKER_NET_{knob}"
    if 0 < (limit := found.limit(settings.node_limit)) < (settings.node_bandwidth or 0):
        yield WARNING, f"DOCKER_NET_NODE_BANDWIDTH lets jobs request more than the {limit:g} Mb/s that they share"
    if this.settings.bridge.constant:
        bridges.inspect(this.settings.bridge.constant, this.settings.vlan.constant)


def _hooks(this: Host) -> Findings:
    yield from ((PROBLEM, text) for text in admin_hooks.problems(this.settings.hook_dir))
    for path in sorted(this.settings.hook_dir.glob("*.d/*")):
        if path.is_file() and not os.access(path, os.X_OK):
            yield WARNING, f"{path} is not executable, and so is not run; chmod +x it or move it away"


def _docker(this: Host) -> Findings:
    if not shutil.which((this.config.site.get("DOCKER", "").split() or ["/nonexistent"])[-1], path=PATH):
        yield OK, "not installed; vanilla jobs do not need it"
        return
    if engine.is_podman(this.config.site["DOCKER"]):
        yield WARNING, engine.PODMAN
        return
    try:
        yield OK, f"dockerd answers, and uses the {engine.cgroup_driver()} cgroup driver"
    except Error as error:
        yield WARNING, f"{error}; start dockerd if this node is to run Docker jobs"


def _daemon(this: Host) -> Findings:
    remedy = f"systemctl start {files.SERVICE}" if this.has_systemd else "start the scheduler, which runs it"
    report = json.loads(client.command("status", remedy=remedy).text)
    if report["version"] != __version__:
        yield (WARNING, f"the daemon is version {report['version']}, not {__version__}; run condor_docker_net setup")
    yield from ((PROBLEM, text) for text in report["problems"])
    yield from ((WARNING, text) for text in report["warnings"])


def _startd(this: Host) -> Findings:
    """Look at the ad by which jobs are matched. It follows the daemon's health within seconds."""
    ad: dict[str, object] = {}

    def agrees() -> bool:
        ad.clear()
        ad.update(live_daemons.startds_ad(this.config))
        accepts = ad.get(conflicts.ACCEPTS_JOBS.upper())
        return accepts is True or (accepts is False and not _is_healthy())

    restart = f"`{' '.join(live_daemons.RESTART)}`, which waits for running jobs"
    if not daemons("condor_startd"):
        yield WARNING, "the startd is not running, so this node takes no jobs; start HTCondor"
    elif not node_drain.wait(agrees, _STARTD_SECONDS) and ad:
        said = f"still says {old!r}" if (old := ad.get("DOCKERNETPROBLEMS")) else "has no word from our cron job"
        yield (
            PROBLEM,
            f"jobs are not matched by our health: the startd's ad {said}; try condor_reconfig, then {restart}",
        )
    elif not ad:
        yield WARNING, "the startd does not show its ad; see its log, and its ALLOW_READ"
    elif ad.get(conflicts.ACCEPTS_JOBS.upper()) is False:
        yield WARNING, "its ad says that this node takes no jobs, until the daemon is healthy"
    if names := live_daemons.other_resources(this.config, ad):
        yield WARNING, f"the startd offers the new {', '.join(names)} only after {restart}"


def _is_healthy() -> bool:
    with contextlib.suppress(client.Unreachable):
        return not client.ask(b"health", timeout=_STARTD_SECONDS).arguments[0]
    return False


def _ledger(this: Host) -> Findings:
    yield from ((PROBLEM, text) for text in accounts.problems(this.config))
    yield from ((WARNING, text) for text in accounts.warnings(this.config))


def _pool(this: Host) -> Findings:
    is_ap = (this.config_directory / dropins.AP_NAME).exists()
    yield from ((WARNING, text) for text in pool_route.warnings(this.config, is_ap))


_STARTD_CHECK = ("startd", _startd, "its ad says that this node takes jobs")
_POOL_CHECK = ("pool", _pool, "totals and records reach the access points through the collector")
_LEDGER_CHECK = ("ledger", _ledger, "the access point's ledger is up to date")
CHECKS: tuple[Check, ...] = (
    ("files", _files, "all that setup writes is in place"),
    ("knobs", _knobs, "all are valid"),
    ("site", _site, "the site's settings and ours agree"),
    ("cgroups", _cgroups, "cgroup v2, with all that we read"),
    ("launcher", _launcher, "compiled, so nothing of a job's can keep it from starting"),
    ("namespaces", _namespaces, ""),
    ("network", _network, "the subnet is free, and nothing blocks forwarding"),
    ("firewall", _firewall, "no rule for outgoing traffic needs to be restated for jobs"),
    ("policy", _policy, "bandwidth can be enforced, and any bridge is there"),
    ("hooks", _hooks, "only root can change the admin's hooks"),
    ("docker", _docker, ""),
    ("daemon", _daemon, "running and healthy"),
)
