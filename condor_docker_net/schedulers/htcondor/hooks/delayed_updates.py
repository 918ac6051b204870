"""Sends delayed chirp updates, which the starter keeps and adds to its next update to the shadow."""

import contextlib
import socket
from collections.abc import Mapping, Sequence

from ....kernel.system import read_or_empty
from ....wire import protocol
from . import ad


def send(
    host: str, port: int, cookie: str, expressions: Mapping[str, str], timeout: float | None, notes: Sequence[str] = ()
) -> list[str]:
    """Send the attributes, and lines for the job's log, to the starter. Return the names that it refused."""
    lines = [f"cookie {cookie}\n", *(line(name, text) for name, text in expressions.items())]
    # The starter takes these only from a job with WantRemoteUpdates, and cuts them at 127 bytes.
    lines += (f"ulog {_word(''.join(filter(str.isprintable, note[:200])))}\n" for note in notes)
    with socket.create_connection((host, port), timeout) as connection:
        connection.sendall("".join(lines).encode())
        # The starter answers line by line, with a digit or more. Wake us only when all could be there.
        received = connection.recv(2 * len(lines), socket.MSG_WAITALL)
        while received.count(b"\n") < len(lines) and (more := connection.recv(4096)):
            received += more
    answers = [answer.strip() for answer in received.split(b"\n")[:-1]]
    if len(answers) != len(lines) or answers[0] != b"0":
        raise ConnectionError("the starter ended the chirp session")
    return [name for name, answer in zip(expressions, answers[1:], strict=False) if answer != b"0"]


def line(name: str, expression: str) -> str:
    return f"set_job_attr_delayed {name} {_word(expression)}\n"


def _word(text: str) -> str:
    return text.replace("\\", "\\\\").replace(" ", "\\ ")


def name_gap(chirp_config: bytes, job_ad: bytes, reason: str) -> None:
    """Tell the job ad that a run goes uncounted, when the daemon cannot do so."""
    # An earlier run's totals must not pass for this one's. `setup` lists their names.
    values = dict.fromkeys(read_or_empty(protocol.LIBEXEC + "/attributes").decode().split(), "undefined")
    values["DockerNetRun"] = (ad.raw_value(job_ad, b"NumShadowStarts") or b"undefined").decode()
    values["DockerNetState"] = '"final"'
    values["DockerNetGaps"] = ad.quote(f"nothing was counted: {reason}"[:400])
    if not ad.raw_value(job_ad, b"DockerNetAccessPoint"):
        values |= {"Chirp" + name: value for name, value in values.items()}
    with contextlib.suppress(OSError, ValueError):
        host, port, cookie = chirp_config.decode().split()
        send(host, int(port), cookie, values, timeout=20)
