"""Joins the work that several threads ask for at once, for a program whose every call has a large fixed cost."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

_Call = tuple[str, Future[None]]


class Batcher:
    """Gives texts to `action` one call at a time. `action` must carry out all of a text, or raise and do none of it."""

    def __init__(self, action: Callable[[str], None], most: int) -> None:
        self._action, self._most = action, most
        self._waiting: deque[_Call] = deque()
        self._turn = threading.Lock()

    def run(self, text: str) -> None:
        """Return when the text has been carried out. Only its own failure is raised."""
        self._waiting.append((text, outcome := Future[None]()))
        with self._turn:
            while not outcome.done():
                self._carry_out([self._waiting.popleft() for _ in range(min(len(self._waiting), self._most))])
        outcome.result()

    def _carry_out(self, calls: list[_Call]) -> None:
        try:
            self._action("\n".join(text for text, _ in calls))
        except Exception as error:
            if len(calls) == 1:
                calls[0][1].set_exception(error)
            else:
                for call in calls:
                    self._carry_out([call])
        else:
            for _, outcome in calls:
                outcome.set_result(None)
