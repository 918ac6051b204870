"""Asks this host's running HTCondor daemons what they have and offer, which may differ from what the files say."""

import contextlib
import json
import re
from pathlib import Path

from ..errors import Error
from ..kernel.processes import daemons
from ..kernel.system import run_program
from ..schedulers.htcondor import collector
from ..schedulers.htcondor.collector import Ad
from ..settings.config import Config

RESTART = ("condor_restart", "-peaceful", "-startd")
_OF_ROLE = {"ep": "startd", "ap": "schedd"}
_BUILT_IN = {"CPUS", "MEMORY", "DISK", "SWAP", "GPUS"}
_SECONDS = 30


def behind(roles: set[str]) -> list[str]:
    """Return the roles' daemons that are running, and have not read the configuration as it is now."""

    def is_behind(name: str) -> bool:
        try:
            return _settings(f"-{name}") != _settings("-subsystem", name)
        except Error:
            return True

    return [name for role, name in _OF_ROLE.items() if role in roles and daemons(f"condor_{name}") and is_behind(name)]


def _settings(*whose: str) -> set[tuple[str, ...]]:
    text = run_program("condor_config_val", *whose, "-summary", timeout=_SECONDS)
    from_files = (part for part in text.split("\n# from ")[1:] if not part.startswith("<"))
    return {tuple(line.split()) for part in from_files for line in part.splitlines()[1:] if line.strip("# ")}


def startds_ad(config: Config) -> Ad:
    """Return the ad of the first slot, from the startd itself; or an empty one if that does not answer."""
    with contextlib.suppress(Error, OSError, ValueError, IndexError):
        address = Path(config.effective.get("STARTD_ADDRESS_FILE", "")).read_text().split()[0]
        question = "-direct", address, "-constraint", collector.ONE_SLOT, "-json"
        ad: Ad = json.loads(run_program("condor_status", *question, timeout=_SECONDS), strict=False)[0]
        return {name.upper(): value for name, value in ad.items()}
    return {}


def other_resources(config: Config, ad: Ad, *, amounts: bool = True) -> list[str]:
    """Return the machine resources that the startd would offer differently after a restart."""
    if not ad:
        return []
    offered = set(ad.get("MACHINERESOURCES", "").upper().split()) - _BUILT_IN
    known = {re.sub("^MACHINE_RESOURCE_(INVENTORY_)?", "", name) for name in config.effective}
    found = offered - known
    for name in config.effective.keys() - config.site.keys():
        if (resource := name.removeprefix("MACHINE_RESOURCE_")) != name:
            text = config.effective[name]
            amount = int(text) if text.isdecimal() else len(config.offered(resource))
            if (amount and resource not in offered) or (amounts and ad.get(f"DETECTED{resource}", 0) != amount):
                found.add(resource)
    return sorted(name.capitalize() for name in found)
