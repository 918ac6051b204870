"""Inspects the host that is to be set up."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from .. import paths
from ..devices import Device, plugin_process
from ..errors import Error
from ..kernel.system import PATH, run_program
from ..network import uplink
from ..settings import config, knobs
from ..settings.config import Config
from . import neighbours
from .files import PACKAGED_UNIT_DIRECTORY, SERVICE, Host

_USUAL_DIRECTORY = Path("/etc/condor/config.d")
_NOBODY = 65534


def inspect(*, need_htcondor: bool, need_resources: bool = True) -> Host:
    configuration = config.load_htcondors() if need_htcondor or config.is_installed() else Config()
    directories = configuration.words("LOCAL_CONFIG_DIR")
    if need_htcondor and not directories:
        raise Error(f"LOCAL_CONFIG_DIR is not set, so HTCondor reads no drop-ins; set it to {_USUAL_DIRECTORY}")
    directory = Path(directories[-1]) if directories else _USUAL_DIRECTORY
    return describe(configuration, directory, "condor_config_val", need_resources=need_resources)


def describe(configuration: Config, directory: Path, command: str, *, need_resources: bool) -> Host:
    """`command` is one of the scheduler's, beside which the daemon finds the others."""
    program, unit = _program(), PACKAGED_UNIT_DIRECTORY / SERVICE
    return Host(
        config=configuration,
        config_directory=directory,
        program=str(program),
        python=_python(),
        scheduler_bin=os.path.dirname(shutil.which(command, path=PATH) or "/usr/bin/"),
        has_systemd=Path("/run/systemd/system").is_dir(),
        has_packaged_units=unit.exists() and f"ExecStart={program} " in unit.read_text(),
        neighbours=neighbours.present(),
        resources=_resources(configuration) if need_resources else {},
    )


def _resources(configuration: Config) -> dict[str, str]:
    settings = knobs.read(configuration.site)[0]
    megabits = settings.node_bandwidth
    if megabits is None:
        wire = uplink.survey()
        megabits = wire.limit((settings.unenforced or settings).node_limit) or wire.speed or uplink.ASSUMED_MEGABITS
    resources = {"Bandwidth": str(int(megabits))}
    for name, words in settings.devices.items():
        try:
            question = plugin_process.Question("list", name, words).encode().decode()
            answer = run_program(*plugin_process.COMMAND, stdin=question, timeout=settings.hook_timeout)
            found = plugin_process.decode(answer, list[Device])
        except Error as error:
            cause = str(error).removeprefix(f"{sys.executable} ").removeprefix("failed: ")
            raise Error(f"cannot list the devices of {knobs.DEVICE_PREFIX}{name}: {cause}") from None
        # A plugin may not see a device that a job holds, so keep the known ones while any run has duties.
        known = configuration.offered(name) if any(paths.DUTIES.glob("*.json")) else []
        resources[name.capitalize()] = ", ".join(dict.fromkeys([*known, *(device.id for device in found)])) or "0"
    return resources


def network_problems(settings: knobs.Settings) -> Iterator[str]:
    """Yield what would keep jobs off the network, as far as that shows without the daemon."""
    yield from uplink.survey().clashes(settings.subnet, settings.subnet6)
    if not shutil.which("nft", path=PATH):
        yield "nft is not installed; install the nftables package"


def roles(configuration: Config) -> set[str]:
    """Return the host's roles, "ep" and "ap", according to DAEMON_LIST; both if it has neither startd nor schedd."""
    daemons = {name.upper() for name in configuration.words("DAEMON_LIST")}
    return {role for role, daemon in (("ep", "STARTD"), ("ap", "SCHEDD")) if daemon in daemons} or {"ep", "ap"}


def _program() -> Path:
    beside_python = Path(sys.executable).with_name("condor_docker_net")
    return beside_python if beside_python.exists() else Path(sys.argv[0]).resolve()


def _python() -> str:
    """Return a Python 3.11+ that any user can run, for the hooks. The system's is preferred: it outlives our own."""
    check = "import ctypes, sys; sys.exit(sys.version_info < (3, 11))"
    user = _NOBODY if os.geteuid() == 0 else None
    for python in ("/usr/bin/python3", os.path.realpath(sys.executable)):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            subprocess.run([python, "-ISc", check], cwd="/", check=True, capture_output=True, user=user)
            return python
    raise Error(f"ordinary users cannot run {sys.executable}; install with a Python 3.11 or newer that they can")
