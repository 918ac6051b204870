"""The plugin `nodes` offers device files by pattern, as in `nodes /dev/dri/renderD*` or `nodes /dev/fuse shared=8`."""

import re
from collections.abc import Sequence
from glob import glob
from pathlib import Path

from . import Allocation, Device, DeviceNode, DevicePlugin, Launch


class Nodes(DevicePlugin):
    def _paths(self) -> dict[str, str]:
        """Map each device id to its path. A device file that N jobs may share gets N ids."""
        shares, paths = 1, set[str]()
        for word in self.arguments:
            if count := re.fullmatch(r"shared=([1-9][0-9]{0,2})", word, re.IGNORECASE):
                shares = int(count[1])
            elif word.startswith("/dev/"):
                paths.update(path for path in glob(word) if Path(path).is_char_device() or Path(path).is_block_device())
            else:
                raise ValueError(f"expected patterns below /dev, and perhaps shared=N, not {word!r}")
        endings = [f".{share}" for share in range(shares)] if shares > 1 else [""]
        names = {re.sub(r"[^\w.-]", "-", path[1:], flags=re.ASCII).removeprefix("dev-"): path for path in sorted(paths)}
        return {name + ending: path for name, path in names.items() for ending in endings}

    def list_devices(self) -> Sequence[Device]:
        return [Device(name) for name in self._paths()]

    def allocate(self, devices: Sequence[str], launch: Launch) -> Allocation:
        known = self._paths()
        paths = sorted({known[name] for name in devices})
        return Allocation({f"DOCKER_NET_{self.resource.upper()}": " ".join(paths)}, [DeviceNode(p) for p in paths])
