"""Calls a device plugin in a child, to protect the daemon. It talks JSON; an error is the last line on stderr."""

import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import entry_points
from typing import TypeVar

from cattrs import BaseValidationError, structure

from ..errors import Error
from . import ENTRY_POINT_GROUP, Allocation, Device, DevicePlugin, Launch

COMMAND = (sys.executable, "-Im", __spec__.name)
MAX_DEVICES = 1024
MAX_GRANTS = 64  # of each kind, in one allocation
_ID = re.compile(r"[A-Za-z][\w.:-]{0,63}", re.ASCII)
T = TypeVar("T")


@dataclass(frozen=True)
class Question:
    verb: str  # list, allocate or release
    resource: str
    words: tuple[str, ...]  # the plugin's name and its arguments
    devices: tuple[str, ...] = ()
    launch: Launch | None = None

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()


def decode(answer: str, kind: type[T]) -> T:
    try:
        return structure(json.loads(answer), kind)
    except (ValueError, BaseValidationError):
        raise Error("the plugin's process ended without an answer") from None


def _load(question: Question) -> DevicePlugin:
    name, *arguments = question.words
    installed = entry_points(group=ENTRY_POINT_GROUP)
    for entry in installed:
        if entry.name.lower() == name.lower():
            plugin: DevicePlugin = entry.load()(question.resource, arguments)
            return plugin
    raise Error(f"there is no device plugin {name!r} in {sys.prefix}, only {', '.join(sorted(installed.names))}")


def _checked_devices(devices: Sequence[Device]) -> list[object]:
    ids = [device.id for device in devices]
    if len(set(ids)) != len(ids) or len(ids) > MAX_DEVICES:
        raise Error(f"it must list at most {MAX_DEVICES} devices, each with an id of its own")
    for name in ids:
        if not _ID.fullmatch(name):
            raise Error(f"the id {name!r} must be a letter, then letters, digits and _ . - :")
    return [asdict(device) | {"reason": device.reason or ""} for device in devices]


def _checked_allocation(allocation: Allocation) -> object:
    if any(len(part) > MAX_GRANTS for part in vars(allocation).values()):
        raise Error(f"an allocation can have {MAX_GRANTS} things of each kind")
    for name, value in allocation.environment.items():
        if not name.isidentifier() or "\0" in value:
            raise Error(f"the variable {name!r} cannot be put into an environment")
    paths = [path for node in allocation.nodes for path in (node.path, node.target or node.path)]
    paths += [path for mount in allocation.mounts for path in (mount.source, mount.target)]
    for path in (*paths, *(volume.target for volume in allocation.volumes)):
        if not re.fullmatch(r"/[^\0\n:]{1,250}", path):
            raise Error(f"{path!r} must be an absolute path, as a string of at most 250 characters without a colon")
    return asdict(allocation)


def main() -> int:
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # a plugin may print
        question = structure(json.load(sys.stdin), Question)
        try:
            plugin = _load(question)
            if not question.launch:
                json.dump(_checked_devices(plugin.list_devices()), answers)
            elif question.verb == "allocate":
                json.dump(_checked_allocation(plugin.allocate(question.devices, question.launch)), answers)
            else:
                plugin.release(question.devices, question.launch)
        except (Exception, SystemExit) as error:
            text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            print(" ".join(text.split()), file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
