"""The files that `setup` writes. Deciding them changes nothing, which is what --dry-run shows."""

import hashlib
import os
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from .. import __version__, paths
from ..condor import attributes
from ..condor.config import SITE_HOOKS, Config
from ..hooks import protocol
from ..network.links import PREFIX
from . import dropins

UNIT_DIRECTORY = Path("/etc/systemd/system")
PACKAGED_UNIT_DIRECTORY = Path("/usr/lib/systemd/system")
RELEASE = Path(protocol.RELEASE)
CODE = paths.LIBEXEC / "code"
SERVICE = "condor_docker_net.service"
SOCKETS = ("condor_docker_net.socket", "condor_docker_net-driver.socket")
FIREWALLD_ZONE = Path("/etc/firewalld/zones/condor_docker_net.xml")
_HOOKS = ("prepare", "wrapper", "finish", "cron", "probe", "docker-proxy")


@dataclass(frozen=True)
class File:
    path: Path
    text: str
    mode: int = 0o644
    is_code: bool = False  # too long and too dull for --dry-run to show


@dataclass(frozen=True)
class Host:
    """What the files depend on."""

    config: Config
    config_directory: Path
    program: str
    python: str  # one that every user can run
    htcondor_bin: str
    has_systemd: bool
    has_packaged_units: bool  # the .deb or the RPM has brought them, for this very program
    has_firewalld: bool
    resources: dict[str, str]  # HTCondor's machine resources


def access_point(host: Host) -> list[File]:
    return [File(host.config_directory / dropins.AP_NAME, dropins.access_point(host.program))]


def execute_point(host: Host) -> list[File]:
    """In the order of writing: the drop-in comes last, when all that it names is there."""
    files = hooks(host)
    if host.has_systemd and not host.has_packaged_units:
        files += units(host.program)
    if host.has_firewalld:
        files.append(File(FIREWALLD_ZONE, _ZONE))
    text = dropins.execute_point(host.config, None if host.has_systemd else host.program, host.resources)
    return [*files, File(host.config_directory / dropins.EP_NAME, text)]


def hooks(host: Host) -> list[File]:
    """A copy outside our Python environment, which an upgrade may replace under running jobs.

    Each release has a folder of its own, so a hook that starts during an upgrade has all of one or of the other.
    """
    package = resources.files("condor_docker_net.hooks")
    sources = [entry for entry in package.iterdir() if entry.name.endswith(".py")]
    release = _release()
    code = code_folder(release)
    files = [
        File(code / "hooks" / source.name, source.read_text(), is_code=True)
        for source in sorted(sources, key=lambda source: source.name)
    ]
    entries = [(name, name.replace("-", "_"), "") for name in _HOOKS] + [("docker-python", "docker", "")]
    entries += [(dropins.site_hook_name(kind), "site_hook", repr(kind.encode())) for kind in SITE_HOOKS]
    for name, module, argument in entries:
        script = (
            f"#!{host.python} -IS\nimport sys\nsys.path.append({str(code)!r})\n"
            f"from hooks.{module} import main\nfrom hooks.process import leave\nleave(main({argument}))\n"
        )
        files.append(File(paths.LIBEXEC / name, script, 0o755, is_code=True))
    script = (package / "docker.sh").read_text()
    script = script.replace("@SITE_DOCKER@", str(paths.SITE_DOCKER)).replace("@LIBEXEC@", str(paths.LIBEXEC))
    files.append(File(paths.LIBEXEC / "docker", script, 0o755, is_code=True))
    environment = f"PATH={host.htcondor_bin}:/usr/sbin:/usr/bin:/sbin:/bin\n"
    if root := os.environ.get("CONDOR_CONFIG"):
        environment += f"CONDOR_CONFIG={root}\n"
    names = "".join(f"{name}\n" for name in attributes.PER_RUN_NAMES if "*" not in name)
    return [
        *files,
        File(paths.LIBEXEC / "htcondor.env", environment),
        File(paths.LIBEXEC / "attributes", names),
        File(RELEASE, release),
    ]


def code_folder(release: str) -> Path:
    return CODE / release.strip().replace(" ", "-")


def _release() -> str:
    """Two commits may have the same version, and the daemon must be restarted between them all the same."""
    package = Path(__file__).parents[1]
    code = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py"))))
    return f"{__version__} {code.hexdigest()[:12]}\n"


def units(program: str) -> list[File]:
    service = f"""\
[Unit]
Description=Network namespaces and accounting for HTCondor jobs
Requires={" ".join(SOCKETS)}
After={" ".join(SOCKETS)} network.target
# So that at shutdown we are still there for the last jobs' totals.
Before=condor.service docker.service
StartLimitIntervalSec=0

# No sandboxing that makes a mount namespace: the mounts that pin jobs' namespaces must outlive the daemon.
[Service]
ExecStart={program} daemon
ExecReload=kill -HUP $MAINPID
EnvironmentFile={paths.LIBEXEC}/htcondor.env
Restart=always
RestartSec=1
LimitNOFILE=524288
OOMScoreAdjust=-500

[Install]
WantedBy=multi-user.target
"""
    listeners = (
        (f"{paths.SOCKET}\nListenStream={paths.PROXY_SOCKET}", "hooks and jobs", "0666"),
        (str(paths.DRIVER_SOCKET), "Docker network driver", "0600"),
    )
    sockets = [
        f"""\
[Unit]
Description=Socket for condor_docker_net's {purpose}
Before=condor.service docker.service

[Socket]
ListenStream={path}
SocketMode={mode}
Service={SERVICE}
TriggerLimitIntervalSec=0

[Install]
WantedBy=sockets.target
"""
        for path, purpose, mode in listeners
    ]
    return [
        File(UNIT_DIRECTORY / name, text) for name, text in zip((SERVICE, *SOCKETS), (service, *sockets), strict=True)
    ]


_ZONE = f"""\
<?xml version="1.0" encoding="utf-8"?>
<zone target="ACCEPT">
  <short>HTCondor jobs</short>
  <description>Jobs reach what they could without a namespace. condor_docker_net isolates them.</description>
  <interface name="{PREFIX}+"/>
</zone>
"""
