"""Which devices are offline: those that their plugins find unhealthy, and those that jobs keep failing to get."""

import asyncio
import time
from collections.abc import Iterable

from ...devices import Device, plugin_process
from ...errors import Error
from ...kernel import children
from .. import Node
from .duties import DutyBook

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 10, 600


class DeviceHealth:
    def __init__(self, node: Node) -> None:
        self.changed = asyncio.Event()
        self._node = node
        self._unhealthy: dict[str, dict[str, str]] = {}  # why, by resource and device
        self._failures: dict[tuple[str, str], tuple[int, float, str]] = {}  # in a row, offline until, and why

    def offline(self) -> dict[str, dict[str, str]]:
        """Return why each offline device is, by resource and id."""
        found = {resource: dict(reasons) for resource, reasons in self._unhealthy.items() if reasons}
        for (resource, device), (_, until, reason) in self._failures.items():
            if until > time.monotonic():
                found.setdefault(resource, {}).setdefault(device, reason)
        return found

    def note_allocation(self, resource: str, devices: Iterable[str], failure: str | None) -> bool:
        """Note how an allocation went. Returns True if a device has failed again, and so goes offline for a while."""
        is_broken = False
        for key in ((resource, device) for device in devices):
            count = self._failures.pop(key, (0,))[0]
            if failure:
                pause = count and min(_FIRST_PAUSE_SECONDS << count - 1, _LONGEST_PAUSE_SECONDS)
                self._failures[key] = count + 1, time.monotonic() + pause, f"it cannot be allocated: {failure}"
                is_broken |= bool(count)
        if is_broken:
            self.changed.set()
        return is_broken

    async def ask_plugins(self) -> None:
        resources = self._node.settings.devices
        found = await asyncio.gather(*(self._ask(name, words) for name, words in resources.items()))
        self._unhealthy = dict(zip(resources, found, strict=True))

    async def _ask(self, resource: str, words: tuple[str, ...]) -> dict[str, str]:
        """Return why each offered device is unhealthy. One that a job has may be out of its plugin's sight."""
        node, book = self._node, self._node.shared(DutyBook)
        offered, lent = node.config.offered(resource), book.lent(resource)
        question = plugin_process.Question("list", resource, words)
        try:
            ending = await children.run(plugin_process.COMMAND, question.encode(), {}, node.settings.hook_timeout)
            listed = plugin_process.decode(ending.output_of(f"the plugin {words[0]}"), list[Device])
        except Error as error:
            return dict.fromkeys(offered, str(error))
        reasons = dict.fromkeys(set(offered) - lent - book.lent(resource), "its plugin no longer lists it")
        reasons |= {device.id: "" if device.healthy else device.reason[:200] or "unhealthy" for device in listed}
        return {name: reasons[name] for name in offered if reasons.get(name)}
