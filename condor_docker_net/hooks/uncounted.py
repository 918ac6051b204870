"""Says in the job ad that a run goes uncounted, when there is no daemon to say it."""

import contextlib
import socket

from . import ad, protocol

_CHIRP_SECONDS = 20


def name_gap(chirp_config: bytes, job_ad: bytes, reason: str) -> None:
    # An earlier run's totals must not pass for this one's. `setup` lists their names.
    values = dict.fromkeys(ad.read(protocol.LIBEXEC.encode() + b"/attributes").decode().split(), "undefined")
    values["DockerNetRun"] = (ad.raw_value(job_ad, b"NumShadowStarts") or b"undefined").decode()
    values["DockerNetState"] = '"final"'
    values["DockerNetGaps"] = ad.quote(f"nothing was counted: {reason}"[:400])
    with contextlib.suppress(OSError, ValueError):
        host, port, cookie = chirp_config.decode().split()
        lines = [f"cookie {cookie}\n"]
        for name, value in values.items():
            word = value.replace(" ", "\\ ")
            lines += [f"set_job_attr_delayed {prefix}{name} {word}\n" for prefix in _prefixes(job_ad)]
        with socket.create_connection((host, int(port)), _CHIRP_SECONDS) as connection:
            connection.sendall("".join(lines).encode())
            answers = connection.makefile("rb")
            for _ in lines:
                answers.readline()


def _prefixes(job_ad: bytes) -> tuple[str, ...]:
    return ("",) if ad.raw_value(job_ad, b"DockerNetAccessPoint") else ("", "Chirp")
