"""What is wrong with the node, as `doctor`, `status`, the metrics and the machine ad show it."""

import asyncio

from ..logs import log

RECENT_SECONDS = 600  # how long a fault that has passed stays a warning


class Findings(dict[str, str]):
    """One text for each topic. Each change is logged once."""

    def __init__(self) -> None:
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def set(self, topic: str, text: str | None) -> None:
        """Set a topic's text, or clear the topic if there is none."""
        if text and text != self.get(topic):
            log.error("%s", text)
            self[topic] = text
        elif not text and (old := self.pop(topic, None)):
            log.info("no longer: %s", old)

    def set_for(self, seconds: float, topic: str, text: str) -> None:
        """Set a text that clears itself, for a fault whose end no check would see."""
        self.set(topic, text)
        if timer := self._timers.get(topic):
            timer.cancel()
        self._timers[topic] = asyncio.get_running_loop().call_later(seconds, self.set, topic, None)
