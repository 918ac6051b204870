"""What we ask of dockerd."""

import contextlib
from collections.abc import Iterator
from typing import Any

import docker

from ..errors import Error
from ..hooks.protocol import DOCKER_NETWORK

_TIMEOUT_SECONDS = 60


@contextlib.contextmanager
def _engine(operation: str) -> Iterator[Any]:
    try:
        with docker.APIClient(version="auto", timeout=_TIMEOUT_SECONDS) as api:
            yield api
    except (docker.errors.DockerException, OSError) as error:
        raise Error(f"cannot {operation}: {error}") from None


def cgroup_driver() -> str:
    with _engine("ask dockerd for its cgroup driver") as api:
        return str(api.info()["CgroupDriver"])


def ensure_network() -> None:
    """Not remembered between jobs, because `docker network prune` removes the network whenever it is idle."""
    with _engine(f"make the Docker network {DOCKER_NETWORK}") as api:
        try:
            driver = api.inspect_network(DOCKER_NETWORK)["Driver"]
        except docker.errors.NotFound:
            # With the null address manager the driver chooses addresses, so they can be /32.
            api.create_network(DOCKER_NETWORK, driver=DOCKER_NETWORK, ipam=docker.types.IPAMConfig("null"))
            return
    if driver != DOCKER_NETWORK:
        raise Error(f"the Docker network {DOCKER_NETWORK} has the driver {driver}; remove that network")
