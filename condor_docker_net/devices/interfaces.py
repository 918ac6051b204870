"""The plugin `interfaces` offers spare network interfaces by pattern, such as the SR-IOV functions `ens1f0v*`."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from . import Allocation, Device, DevicePlugin, Interface, Launch

_NET = Path("/sys/class/net")
_RTF_GATEWAY = 0x2


class Interfaces(DevicePlugin):
    def list_devices(self) -> Sequence[Device]:
        if not self.arguments:
            raise ValueError("expected the names of interfaces, or patterns for them")
        names = sorted(path.name for path in _NET.iterdir() if path.is_dir() and path.name != "lo")
        spare = (name for name in names if any(fnmatchcase(name, pattern) for pattern in self.arguments))
        return [Device(name, not (reason := _in_use(name)), reason) for name in spare]

    def allocate(self, devices: Sequence[str], launch: Launch) -> Allocation:
        for name in devices:
            if reason := _in_use(name):
                raise ValueError(f"{name}: {reason}")
        variable = {f"DOCKER_NET_{self.resource.upper()}": " ".join(devices)}
        return Allocation(variable, interfaces=[Interface(name) for name in devices])


def _in_use(name: str) -> str:
    """Return why the node needs an interface, or "". A pattern that is too wide must not take the node offline."""
    if (_NET / name / "master").exists() or any((_NET / name).glob("upper_*")):
        return "it is part of a bridge, a bond or a VLAN"
    for table, column, flags in (("route", 0, 3), ("ipv6_route", -1, -2)):
        path = Path("/proc/net", table)
        for row in map(str.split, path.read_text().splitlines() if path.exists() else ()):
            if row[column] == name and int(row[flags], 16) & _RTF_GATEWAY:
                return "the node routes through it"
    return ""
