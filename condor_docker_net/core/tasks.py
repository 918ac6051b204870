"""Supervises the daemon's background tasks, so that none can die unnoticed."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from ..errors import Error
from ..logs import log
from .findings import RECENT_SECONDS, Findings

RESTART_SECONDS = 2

Work = Callable[[], Awaitable[object]]


async def wait_up_to(seconds: float | None, event: asyncio.Event) -> bool:
    """Wait for an event, and return whether it came in time."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


class Tasks:
    def __init__(self, warnings: Findings) -> None:
        self.failures = 0
        self._warnings = warnings
        self._running: set[asyncio.Task[None]] = set()  # the event loop keeps only weak references

    def report(self, name: str, error: BaseException) -> None:
        """Log a failure that nobody waits for, count it, and show it as a warning for a while."""
        self.failures += 1
        if not isinstance(error, Error | OSError):
            log.error("unexpected error in %s", name, exc_info=error)
        self._warnings.set_for(RECENT_SECONDS, f"task {name}", f"{name} failed recently: {error!r}; see the log")

    def spawn(self, name: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a coroutine once, and report it if it raises."""

        def ended(task: asyncio.Task[None]) -> None:
            self._running.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self.report(name, error)

        task = asyncio.create_task(work, name=name)
        self._running.add(task)
        task.add_done_callback(ended)
        return task

    def keep(self, name: str, work: Work, pause: Callable[[], float] | float | None = None) -> asyncio.Task[None]:
        """Run `work`, and again whenever it raises. With `pause`, also that many seconds after each time it returns."""

        async def repeat() -> None:
            while True:
                try:
                    await work()
                except Exception as error:
                    self.report(name, error)
                    await asyncio.sleep(RESTART_SECONDS)
                else:
                    if pause is None:
                        return
                    await asyncio.sleep(pause() if callable(pause) else pause)

        return self.spawn(name, repeat())
