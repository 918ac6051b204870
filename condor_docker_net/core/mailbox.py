"""The queue through which requests reach a run's task. It serves them one at a time, so a run needs no lock."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ..errors import Error
from .tasks import wait_up_to

T = TypeVar("T")


class Ended(Error):
    """The run takes no more requests."""


class Mailbox:
    def __init__(self, owner: str) -> None:
        self.closed = asyncio.Event()
        self.is_busy = False
        self._owner = owner
        self._waiting: deque[tuple[Callable[[], Awaitable[Any]], asyncio.Future[Any]]] = deque()
        self._woken = asyncio.Event()

    def check_open(self) -> None:
        if self.closed.is_set():
            raise Ended(f"{self._owner} has ended")

    def call(self, step: Callable[[], Awaitable[T]]) -> asyncio.Future[T]:
        """Queue a step, and return the future of its result. Raises Ended if the mailbox is closed.

        A step must not wait for dockerd to act on a container of the run: dockerd may be waiting in this very queue.
        """
        self.check_open()
        self._waiting.append((step, result := asyncio.get_running_loop().create_future()))
        self.wake()
        return result

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        """Refuse all waiting and later requests at once. The one that is being served runs to its end."""
        self.closed.set()
        self.wake()
        while self._waiting:
            if not (result := self._waiting.popleft()[1]).done():
                result.set_exception(Ended(f"{self._owner} has ended"))

    async def serve_one(self, seconds: float | None) -> None:
        """Serve the next request. If there is none, return when one arrives, or after `seconds`."""
        if not self._waiting:
            await wait_up_to(seconds, self._woken)
            self._woken.clear()
            return
        (step, result), self.is_busy = self._waiting.popleft(), True
        with contextlib.suppress(asyncio.InvalidStateError):  # whoever asked has stopped waiting
            try:
                result.set_result(await step())
            except Exception as error:
                result.set_exception(error)
            finally:
                self.is_busy = False
