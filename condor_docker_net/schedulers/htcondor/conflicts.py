"""Where the site's configuration and ours cannot both have their way."""

import re

from ...paths import LIBEXEC
from ...settings.config import Config
from ...settings.knobs import Settings
from ...wire.protocol import BEFORE_TRANSFER, HOOK_KEYWORD, SITE_HOOKS

CRON_JOB = HOOK_KEYWORD
ACCEPTS_JOBS = "DockerNetAcceptsJobs"
_RERUN = "run condor_docker_net setup"
_TAKEN_OVER = re.compile(
    r"SLOT_TYPE_\d+\.(BASE_CGROUP|USER_JOB_WRAPPER|DOCKER|STARTER_JOB_HOOK_KEYWORD|STARTER_ALLOW_JOB_PRE_AND_POST_CMD)"
)


def in_site(config: Config) -> list[str]:
    """What `setup` cannot preserve, and so refuses."""
    found = [
        f"{name} would bypass condor_docker_net; set the knob for all slots instead"
        for name in sorted(config.site)
        if _TAKEN_OVER.fullmatch(name)
    ]
    if config.is_true("NO_JOB_NETWORKING"):
        found.append("NO_JOB_NETWORKING leaves jobs no network to count; unset it")
    for name in ("ENABLE_CHIRP", "ENABLE_CHIRP_DELAYED"):
        if config.is_false(name):
            found.append(f"{name} is false, but totals reach the job ad through chirp; set it to true")
    return found


def find(config: Config, settings: Settings) -> list[str]:
    """Those, and what has come to differ since `setup` ran."""
    found = in_site(config)
    effective, jobs = config.effective, config.effective.get("STARTD_CRON_JOBLIST", "")
    if effective.get("STARTER_JOB_HOOK_KEYWORD") != HOOK_KEYWORD and CRON_JOB not in jobs:
        return [*found, f"HTCondor does not read our drop-in for execute points; {_RERUN}"]
    expected = {
        "USER_JOB_WRAPPER": f"{LIBEXEC}/wrapper",
        "STARTER_JOB_HOOK_KEYWORD": HOOK_KEYWORD,
        "START": ACCEPTS_JOBS,
        "STARTD_CRON_JOBLIST": CRON_JOB,
        "CHIRP_DELAYED_UPDATE_PREFIX": "DockerNetState",
    }
    if config.site.get("DOCKER"):
        expected["DOCKER"] = f"{LIBEXEC}/docker"
    if base := config.site.get("BASE_CGROUP"):
        expected["BASE_CGROUP"] = f"{base}/job"
    for name, part in expected.items():
        if part not in effective.get(name, ""):
            found.append(f"{name} is set after our drop-in and undoes it; set it in an earlier file")
    if not effective.get(f"{HOOK_KEYWORD}_HOOK_{BEFORE_TRANSFER}") and (
        settings.staging == "police" or config.site_hooks(BEFORE_TRANSFER)
    ):
        found.append(f"our drop-in is of an earlier release, and has no hook before the transfer of input; {_RERUN}")
    for kind in SITE_HOOKS:
        if config.site_hooks(kind) and not effective.get(f"{HOOK_KEYWORD}_HOOK_{kind}"):
            found.append(f"{config.site_hooks(kind)[0]} is new, and would not be run; {_RERUN}")
    if settings.enter == "privileged" and config.is_true("DISABLE_SETUID"):
        found.append("DISABLE_SETUID keeps the helper for DOCKER_NET_ENTER = privileged from working; unset one")
    return found
