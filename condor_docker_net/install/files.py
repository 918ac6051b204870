"""Computes the files that `setup` writes. Nothing here changes the host, so --dry-run uses it too."""

import functools
import hashlib
import os
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import __version__, attributes, paths
from ..launcher import build
from ..schedulers.htcondor.hooks import roles
from ..settings import knobs
from ..settings.config import Config
from ..wire import protocol
from . import dropins
from .neighbours import Neighbour

_PACKAGE = Path(__file__).parents[1]
UNIT_DIRECTORY = Path("/etc/systemd/system")
PACKAGED_UNIT_DIRECTORY = Path("/usr/lib/systemd/system")
RELEASE = Path(protocol.RELEASE)
CODE = paths.LIBEXEC / "code"
SERVICE = "condor_docker_net.service"
SOCKETS = ("condor_docker_net.socket", "condor_docker_net-driver.socket")
UNITS = (*SOCKETS, SERVICE)
_CAP_SYS_ADMIN = 21
_VFS_CAP_REVISION_2, _VFS_CAP_FLAGS_EFFECTIVE = 0x02000000, 1
# What `setcap cap_sys_admin=ep` writes.
_SYS_ADMIN = struct.pack("<5I", _VFS_CAP_REVISION_2 | _VFS_CAP_FLAGS_EFFECTIVE, 1 << _CAP_SYS_ADMIN, 0, 0, 0)
# These run outside our Python environment, and so use only the standard library and each other.
COPIED = ("errors.py", "wire/*.py", "kernel/sys*.py", "launcher/*.py", "docker/proxy.py", "schedulers/*/hooks/*.py")
_IN_PYTHON = {"probe": "launcher.probe", "docker-proxy": "docker.proxy"}
_HTCONDORS = {"cron": "schedulers.htcondor.hooks.cron", "stand-in": "schedulers.htcondor.hooks.roles"}


@dataclass(frozen=True)
class File:
    path: Path
    text: str | bytes
    mode: int = 0o644
    is_code: bool = False  # --dry-run shows only its path
    capability: bytes = b""

    @property
    def content(self) -> bytes:
        return self.text if isinstance(self.text, bytes) else self.text.encode()


@dataclass(frozen=True)
class Host:
    """The facts about a host that the files depend on."""

    config: Config
    config_directory: Path
    program: str
    python: str  # one that every user can run
    scheduler_bin: str
    has_systemd: bool
    has_packaged_units: bool  # the .deb or the RPM has installed units for this same program
    neighbours: tuple[Neighbour, ...]
    resources: dict[str, str]  # what the node offers, by name

    @functools.cached_property
    def settings(self) -> knobs.Settings:
        return knobs.read(self.config.site)[0]


def of_roles(host: Host, wanted: set[str]) -> list[File]:
    """Return the files in the order of writing. An execute point's drop-in is last, because it names the others."""
    files = [File(host.config_directory / dropins.AP_NAME, dropins.access_point(host.program))] * ("ap" in wanted)
    if "ep" not in wanted:
        return files
    names = "".join(f"{name}\n" for name in attributes.PER_RUN_NAMES if "*" not in name)
    files.append(File(paths.LIBEXEC / "attributes", names))
    files += of_node(host, _HTCONDORS, sorted(roles.PLANS.keys() - {paths.ENTER_HELPER.name}))
    own = dropins.of_node(host.config, None if host.has_systemd else host.program, host.resources)
    return [*files, File(paths.NODE_CONF, own), File(host.config_directory / dropins.EP_NAME, dropins.execute_point())]


def of_node(host: Host, programs: Mapping[str, str], launchers: Sequence[str] = ()) -> list[File]:
    """Return what a node needs under any scheduler, with that one's programs, by module, and names for the launcher."""
    files = [File(each.path, each.text) for each in host.neighbours]
    if host.has_systemd and not host.has_packaged_units:
        files += units(host.program)
    return files + _hooks(host, {**_IN_PYTHON, **programs}, launchers)  # RELEASE is last, and says that all is there


def _hooks(host: Host, programs: Mapping[str, str], launchers: Sequence[str]) -> list[File]:
    """Return the files in LIBEXEC. They are copies, since an upgrade may replace our environment under running jobs.

    Each release has a folder of its own, so a hook that starts during an upgrade never mixes two releases.
    """
    release = _release()
    code = code_folder(release)
    sources = sorted(source for pattern in COPIED for source in _PACKAGE.glob(pattern))
    files = [File(code / source.relative_to(_PACKAGE), source.read_text(), is_code=True) for source in sources]

    def script(module: str) -> str:
        # The release's folder becomes a package, since its parts import each other relatively.
        return (
            f"#!{host.python} -IS\nimport sys\n"
            f"sys.modules['release'] = release = type(sys)('release')\nrelease.__path__ = [{str(code)!r}]\n"
            f"from release.{module} import main\nsys.exit(main())\n"
        )

    files += [File(paths.LIBEXEC / name, script(module), 0o755, is_code=True) for name, module in programs.items()]
    compiled, _ = compiled_launcher()
    if compiled and host.settings.enter != "user":
        files.append(File(paths.ENTER_HELPER, compiled, 0o755, is_code=True, capability=_SYS_ADMIN))
    for role in launchers:
        files.append(File(paths.LIBEXEC / role, compiled or script("launcher.twin"), 0o755, is_code=True))
    environment = f"PATH={host.scheduler_bin}:/usr/sbin:/usr/bin:/sbin:/bin\n"
    if root := os.environ.get("CONDOR_CONFIG"):
        environment += f"CONDOR_CONFIG={root}\n"
    return [*files, File(paths.LIBEXEC / "htcondor.env", environment), File(RELEASE, release)]


@functools.cache
def compiled_launcher() -> tuple[bytes | None, str]:
    """Return the launcher from the wheel or from this host's C compiler; or else None, and what that costs."""
    try:
        return build.BUILT.read_bytes() if build.BUILT.exists() else build.compile_launcher(), ""
    except build.CannotCompile as error:
        return None, (
            f"there is no compiled launcher ({str(error)[:300]}), so its Python twin starts the jobs: they need a "
            "user namespace, start more slowly, and fail if Python cannot start with their environment and limits; "
            "install a wheel, or gcc with the static C library, and run condor_docker_net setup"
        )


def code_folder(release: str) -> Path:
    return CODE / release.strip().replace(" ", "-")


def _release() -> str:
    """Return the version and a hash of the sources, so that new code restarts the daemon even at the same version."""
    sources = sorted(path for path in _PACKAGE.rglob("*") if path.suffix in (".py", ".c", ".h"))
    code = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    return f"{__version__} {code.hexdigest()[:12]}\n"


def units(program: str) -> list[File]:
    service = f"""\
[Unit]
Description=Network namespaces and accounting for batch jobs
Requires={" ".join(SOCKETS)}
After={" ".join(SOCKETS)} network.target
# So that at shutdown we are still there for the last jobs' totals.
Before=condor.service gridengine-exec.service docker.service
StartLimitIntervalSec=0

# No sandboxing that makes a mount namespace: the mounts that pin jobs' namespaces must outlive the daemon.
[Service]
ExecStart={program} daemon
ExecReload=kill -HUP $MAINPID
EnvironmentFile=-{paths.LIBEXEC}/htcondor.env
Restart=always
RestartSec=1
LimitNOFILE=524288
OOMScoreAdjust=-500

[Install]
WantedBy=multi-user.target
Also={" ".join(SOCKETS)}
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
    texts = zip((SERVICE, *SOCKETS), (service, *sockets), strict=True)
    return [File(UNIT_DIRECTORY / name, text) for name, text in texts]
