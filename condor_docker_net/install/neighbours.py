"""The files through which we tell other programs on a node about jobs' links, and how each program takes them up."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from .. import paths
from ..errors import Error
from ..kernel.system import run_program
from ..network.links import OUR_PREFIXES, PREFIX

_SECONDS = 900
_MODULE = Path("/usr/share/selinux/packages/condor_docker_net.cil")


@dataclass(frozen=True)
class Neighbour:
    name: str
    path: Path  # of our file
    text: str
    is_running: tuple[str, ...]  # a command that fails if it is not; it then reads the file when it starts
    reload: tuple[str, ...]
    unload: tuple[str, ...] = ()  # for a program that keeps a copy of the file
    sign: Path | None = None  # exists where the program is installed; by default the file's folder


ALL = (
    Neighbour(
        "firewalld",
        Path("/etc/firewalld/zones/condor_docker_net.xml"),
        f"""\
<?xml version="1.0" encoding="utf-8"?>
<zone target="ACCEPT">
  <short>HTCondor jobs</short>
  <description>Jobs reach what they could without a namespace. condor_docker_net isolates them.</description>
  <interface name="{PREFIX}+"/>
</zone>
""",
        ("firewall-cmd", "--state"),
        ("firewall-cmd", "--reload"),
    ),
    Neighbour(
        "NetworkManager",
        Path("/etc/NetworkManager/conf.d/99-condor_docker_net.conf"),
        f"""\
# These interfaces are condor_docker_net's.
[keyfile]
unmanaged-devices+={";".join(f"interface-name:{prefix}*" for prefix in OUR_PREFIXES)}
""",
        ("systemctl", "is-active", "NetworkManager.service"),
        ("nmcli", "general", "reload", "conf"),
    ),
    Neighbour(
        "systemd-networkd",
        Path("/etc/systemd/network/00-condor_docker_net.network"),
        f"""\
# These interfaces are condor_docker_net's. The first file that matches an interface decides.
[Match]
Name={" ".join(f"{prefix}*" for prefix in OUR_PREFIXES)}

[Link]
Unmanaged=yes
""",
        ("systemctl", "is-active", "systemd-networkd.service"),
        ("networkctl", "reload"),
    ),
    Neighbour(
        "SELinux",
        _MODULE,
        Path(__file__).with_name("selinux.cil").read_text(),
        ("semodule", "--list"),
        ("semodule", "--install", str(_MODULE)),
        ("semodule", "--remove", _MODULE.stem),
        Path("/etc/selinux/config"),
    ),
)


def present() -> tuple[Neighbour, ...]:
    return tuple(each for each in ALL if (each.sign or each.path.parent).exists())


def note_due(changing: Collection[Path]) -> None:
    """Call this before the files are written, so that no interruption can lose a reload."""
    for each in (each for each in ALL if each.path in changing):
        paths.RELOAD_DUE.mkdir(parents=True, exist_ok=True)
        (paths.RELOAD_DUE / each.name).touch()


def due() -> list[Neighbour]:
    """Return those that have yet to read their file."""
    return [each for each in ALL if (paths.RELOAD_DUE / each.name).exists()]


def reload_due() -> Iterator[str]:
    return reload([each.path for each in due()])


def reload(changed: Collection[Path]) -> Iterator[str]:
    """Have each running program whose file is among the paths read it, or notice that it has gone."""
    for each in (each for each in ALL if each.path in changed):
        command = each.reload if each.path.exists() else each.unload or each.reload
        try:
            if _is_running(each):
                run_program(*command, timeout=_SECONDS)
                yield f"reloaded {each.name}"
        except Error as error:
            yield f"warning: {each.name} has not taken up our change; run `{' '.join(command)}` ({error})"
        else:
            (paths.RELOAD_DUE / each.name).unlink(missing_ok=True)


def _is_running(neighbour: Neighbour) -> bool:
    try:
        run_program(*neighbour.is_running)
    except Error:
        return False
    return True
