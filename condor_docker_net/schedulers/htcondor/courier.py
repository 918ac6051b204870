"""A child of the access point's service that stays root, and so can read the host's token and edit any job's ad.

It only carries: requests and answers are lines of JSON, and its parent, which is not root, unpacks what nodes send.
The bindings, which block all threads while they wait and exit on a faulty configuration, run only here.
"""

import json
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from ...errors import Error
from . import collector


class Courier:
    def __init__(self) -> None:
        command = [sys.executable, "-I", "-m", __name__]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, errand: str, *arguments: object) -> Any:
        """Return the result of one of the functions that `main` lists. Only one thread may call this."""
        assert self._child.stdin and self._child.stdout
        try:
            print(json.dumps([errand, *arguments]), file=self._child.stdin, flush=True)
            failure, result = json.loads(self._child.stdout.readline())
        except (OSError, ValueError):
            raise Error("the process that talks to the collector and the schedd has died") from None
        if failure:
            raise Error(failure)
        return result


def main() -> None:
    from . import job_queue

    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # our parent blocks those that it waits for
    errands: dict[str, Callable[..., object]] = {
        "ads": collector.query,
        "advertise": collector.advertise,
        "jobs": job_queue.query,
        "edit": job_queue.edit,
        "survey": job_queue.survey,
    }
    for line in sys.stdin:
        errand, *arguments = json.loads(line)
        try:
            answer = None, errands[errand](*arguments)
            print(json.dumps(answer), flush=True)
        except Error as error:
            print(json.dumps([str(error), None]), flush=True)


if __name__ == "__main__":
    main()
