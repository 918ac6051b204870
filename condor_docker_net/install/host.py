"""Looking at the host that is to be set up."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from .. import paths
from ..condor import config, knobs
from ..condor.config import Config
from ..devices import calling
from ..errors import Error
from ..network import uplink
from ..system import PATH, run_program
from .files import FIREWALLD_ZONE, PACKAGED_UNIT_DIRECTORY, SERVICE, Host

_USUAL_DIRECTORY = Path("/etc/condor/config.d")
_NOBODY = 65534
ASSUMED_MEGABITS = 1000  # of an uplink that does not tell its speed


def inspect(*, need_htcondor: bool, need_resources: bool = True) -> Host:
    configuration = config.load() if need_htcondor or config.is_installed() else Config()
    directories = configuration.words("LOCAL_CONFIG_DIR")
    if need_htcondor and not directories:
        raise Error(f"LOCAL_CONFIG_DIR is not set, so HTCondor reads no drop-ins; set it to {_USUAL_DIRECTORY}")
    return Host(
        config=configuration,
        config_directory=Path(directories[-1]) if directories else _USUAL_DIRECTORY,
        program=str(_program()),
        python=_python(),
        htcondor_bin=os.path.dirname(shutil.which("condor_config_val", path=PATH) or "/usr/bin/"),
        has_systemd=Path("/run/systemd/system").is_dir(),
        has_packaged_units=_has_packaged_units(),
        has_firewalld=FIREWALLD_ZONE.parent.is_dir(),
        resources=_resources(configuration) if need_resources else {},
    )


def _resources(configuration: Config) -> dict[str, str]:
    settings = knobs.read(configuration.site)[0]
    megabits = settings.node_bandwidth
    if megabits is None:
        megabits = uplink.survey().speed or ASSUMED_MEGABITS
    resources = {"Bandwidth": str(int(megabits))}
    for name, words in settings.devices.items():
        try:
            question = calling.Question("list", name, words).encode().decode()
            found = calling.devices_in(run_program(*calling.COMMAND, stdin=question, timeout=settings.hook_timeout))
        except Error as error:
            cause = str(error).removeprefix(f"{sys.executable} ").removeprefix("failed: ")
            raise Error(f"cannot list the devices of {knobs.DEVICE_PREFIX}{name}: {cause}") from None
        # One that a job has just now may be out of its plugin's sight.
        known = configuration.offered(name) if any(paths.DUTIES.glob("*.json")) else []
        resources[name.capitalize()] = ", ".join(dict.fromkeys([*known, *(device.id for device in found)])) or "0"
    return resources


def roles(configuration: Config) -> set[str]:
    """What the host is, by the daemons that it runs; both, if that does not tell."""
    daemons = {name.upper() for name in configuration.words("DAEMON_LIST")}
    return {role for role, daemon in (("ep", "STARTD"), ("ap", "SCHEDD")) if daemon in daemons} or {"ep", "ap"}


def _has_packaged_units() -> bool:
    unit = PACKAGED_UNIT_DIRECTORY / SERVICE
    return unit.exists() and f"ExecStart={_program()} " in unit.read_text()


def _program() -> Path:
    beside_python = Path(sys.executable).with_name("condor_docker_net")
    return beside_python if beside_python.exists() else Path(sys.argv[0]).resolve()


def _python() -> str:
    """The hooks run as the jobs' users. The system's Python is best: it stays when our environment goes."""
    check = "import ctypes, sys; sys.exit(sys.version_info < (3, 11))"
    for python in ("/usr/bin/python3", os.path.realpath(sys.executable)):
        try:
            subprocess.run(
                [python, "-ISc", check],
                cwd="/",
                check=True,
                capture_output=True,
                user=_NOBODY if os.geteuid() == 0 else None,
            )
        except (OSError, subprocess.CalledProcessError):
            continue
        return python
    raise Error(f"ordinary users cannot run {sys.executable}; install with a Python 3.11 or newer that they can")
