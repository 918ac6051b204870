"""What `setup` has found out about the cluster, for the hooks and the daemon."""

import json
from typing import NamedTuple

from ....wire.protocol import LIBEXEC

PATH = f"{LIBEXEC}/gridengine.json"
WRAPPER, SENSOR = f"{LIBEXEC}/shepherd", f"{LIBEXEC}/load-sensor"
# execd knows its shepherds by the start of their name, which has at most 15 letters.
WRAPPER_NAME = "sge_shepherd-dn"
DOWN = "docker_net_down"  # the load value, which is 1 while the node must take no jobs
SENSOR_LOCK = "/run/condor_docker_net/load-sensor.lock"


class Site(NamedTuple):
    host: str  # as qmaster knows it
    shepherd: list[str]  # the words that execd would run without us
    environment: dict[str, str]  # what the cluster's commands need to find qmaster
    daemon: list[str]  # the words that start it; none where systemd does
    runs_on_failure: bool  # jobs do not wait for the daemon, which keeps this in line with the knobs

    def encode(self) -> bytes:
        return json.dumps(self._asdict(), indent=1, sort_keys=True).encode() + b"\n"


def load() -> Site:
    with open(PATH, "rb") as file:
        return Site(**{name: value for name, value in json.load(file).items() if name in Site._fields})
