"""Finds how block devices are stacked, so that I/O through several layers is counted once."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..kernel.system import read_small
from ..values import Usage
from .stats import NO_IO

_SYS = Path("/sys")


def disks() -> dict[str, str]:
    """Map each whole disk's MAJ:MIN to its diskseq, which changes when another disk takes over the number."""
    folders = (f"{_SYS}/block/{name}" for name in os.listdir(f"{_SYS}/block"))
    numbered = ((read_small(f"{disk}/dev"), read_small(f"{disk}/diskseq")) for disk in folders)
    return {number.strip(): sequence or "" for number, sequence in numbered if number}


def below(device: str, sys: Path = _SYS) -> list[str]:
    """Return the whole disks that a device passes its I/O on to, at any depth."""
    found: list[str] = []
    waiting = [device]
    while waiting:
        for lower in _directly_below(sys / "dev/block" / waiting.pop(), sys):
            disk = lower.resolve().parent if (lower / "partition").exists() else lower
            number = (read_small(disk / "dev") or "").strip()
            if number and number != device and number not in found:
                found.append(number)
                waiting.append(number)
    return found


def _directly_below(node: Path, sys: Path) -> list[Path]:
    try:
        if backing_file := read_small(node / "loop/backing_file"):
            # A deleted backing file, as HTCondor's own are, still shows the directory that it was in.
            number = os.stat(os.path.dirname(backing_file)).st_dev
            return [sys / f"dev/block/{os.major(number)}:{os.minor(number)}"]
        return list((node / "slaves").iterdir())
    except (OSError, ValueError):
        return []


def count_once(io: Mapping[str, Usage], stacks: Mapping[str, Sequence[str]]) -> Usage:
    """Sum the I/O of all devices, counting for each only what it carried beyond the devices stacked on it.

    So a mirror's copies and the layers of LVM count once, and direct use of a disk that also carries a
    volume is not lost. Whether the kernel charges the lower layers at all makes no difference.
    """
    own: dict[str, dict[str, int]] = {}
    for device in sorted(io, key=lambda name: -len(stacks.get(name, ()))):  # upper devices first
        above = [figures for upper, figures in own.items() if device in stacks.get(upper, ())]
        own[device] = {
            key: max(0, value - sum(figures.get(key, 0) for figures in above))
            for key, value in vars(io[device]).items()
            if value is not None
        }
    return sum((Usage(**figures) for figures in own.values()), NO_IO)
