import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest


class Crashes:
    """Iterating gives step 1, 2, ...; `during` kills its work just before that many changes to files."""

    _CHANGES = frozenset({"rename", "replace", "unlink", "fsync", "mkdir", "chown", "fchmod", "close"})

    def __init__(self, folder):
        self.folder = folder

    def __iter__(self):
        self._step, self._survived = 0, False
        while not self._survived:
            self._step += 1
            yield self._step

    def during(self, work):
        if not (child := os.fork()):
            try:
                sys.setprofile(self._count)
                work()
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        self._survived = status == 0

    def _count(self, frame, event, function):
        if event == "c_call" and function.__name__ in self._CHANGES:
            self._step -= 1
            if not self._step:
                os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def crashes():
    """Its folder is in memory, where fsync is quick. A kill, unlike a power cut, cannot tell the difference."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Crashes(Path(folder))
