"""Sends delayed chirp updates, which the starter keeps and adds to its next update to the shadow."""

import contextlib
import socket
from collections.abc import Mapping

from ....kernel.system import read_or_empty
from ....wire import protocol
from . import ad


def send(host: str, port: int, cookie: str, expressions: Mapping[str, str], timeout: float | None) -> list[str]:
    """Send the attributes to the starter, and return the names that it refused."""
    lines = [f"cookie {cookie}\n", *(line(name, text) for name, text in expressions.items())]
    with socket.create_connection((host, port), timeout) as connection:
        connection.sendall("".join(lines).encode())
        # The starter answers line by line, with a digit or more. Wake us only when all could be there.
        received = connection.recv(2 * len(lines), socket.MSG_WAITALL)
        while received.count(b"\n") < len(lines) and (more := connection.recv(4096)):
            received += more
    answers = [answer.strip() for answer in received.split(b"\n")[:-1]]
    if len(answers) != len(lines) or answers[0] != b"0":
        raise ConnectionError("the starter ended the chirp session")
    return [name for name, answer in zip(expressions, answers[1:], strict=True) if answer != b"0"]


def line(name: str, expression: str) -> str:
    word = expression.replace("\\", "\\\\").replace(" ", "\\ ")
    return f"set_job_attr_delayed {name} {word}\n"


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
