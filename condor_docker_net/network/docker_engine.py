"""What we ask of dockerd."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import docker

from ..errors import Error
from ..hooks.protocol import DOCKER_NETWORK, REACH_LABEL, RUN_LABEL

_TIMEOUT_SECONDS = 60
_PID_FILE = "/var/run/docker.pid"
_NAME = re.compile(r"/?[A-Za-z0-9][\w.-]{0,254}", re.ASCII)

# What a container reaches through one of its networks.
OPEN, SEALED, FOREIGN = "open", "sealed", "foreign"  # what its job does; nothing more; what we do not control


@contextlib.contextmanager
def _engine(operation: str) -> Iterator[Any]:
    try:
        with docker.APIClient(version=_facts()["version"], timeout=_TIMEOUT_SECONDS) as api:
            yield api
    except (docker.errors.DockerException, OSError) as error:
        raise Error(f"cannot {operation}: {error}") from None


def _facts() -> dict[str, str]:
    """Asked once for each dockerd, which starts several programs to answer."""
    try:
        return _ask_facts(os.stat(_PID_FILE).st_mtime_ns)
    except FileNotFoundError:
        return _ask_facts.__wrapped__(0)


@functools.lru_cache(maxsize=1)
def _ask_facts(dockerd_started: int) -> dict[str, str]:
    with docker.APIClient(version="auto", timeout=_TIMEOUT_SECONDS) as api:
        return {"version": api.api_version, "cgroup driver": api.info()["CgroupDriver"]}


def cgroup_driver() -> str:
    with _engine("ask dockerd for its cgroup driver"):
        return _facts()["cgroup driver"]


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


def remove_network() -> None:
    """Safe to repeat. dockerd asks the network's driver, and waits for it if the daemon is gone."""
    with _engine(f"remove the Docker network {DOCKER_NETWORK}") as api:
        for network in api.networks(filters={"driver": DOCKER_NETWORK}):
            api.remove_network(network["Id"])


def _inspect(api: Any, name: str) -> Any:
    """None if there is no such container. A name becomes part of a URL, so nothing else may pass for one."""
    try:
        return api.inspect_container(name.lstrip("/")) if _NAME.fullmatch(name) else None
    except docker.errors.NotFound:
        return None


def running_container(name: str) -> tuple[str, int]:
    """Its id and its first process."""
    with _engine(f"look for the container {name[:100]}") as api:
        found = _inspect(api, name)
    if not found or not found["State"]["Pid"]:
        raise Error(f"no container {name[:100]!r} is running")
    return found["Id"], found["State"]["Pid"]


def stopped_under(name: str) -> str | None:
    """The cgroup parent of a container that is not running."""
    with _engine(f"look for the container {name[:100]}") as api:
        found = _inspect(api, name)
    return found["HostConfig"]["CgroupParent"] if found and not found["State"]["Pid"] else None


def reach(network: str) -> str:
    if network in ("default", "none"):
        return OPEN if network == "default" else SEALED
    with _engine(f"look at the network {network[:100]}") as api:
        if network.startswith("container:"):
            other = _inspect(api, network.removeprefix("container:"))
            names = set(other["NetworkSettings"]["Networks"]) if other else {"none"}
            return SEALED if names & {DOCKER_NETWORK, "none"} else FOREIGN
        try:
            found = api.inspect_network(network) if _NAME.fullmatch(network) else None
        except docker.errors.NotFound:
            found = None
    # Docker itself refuses to start a container on a network that is not there.
    return SEALED if not found else str((found["Labels"] or {}).get(REACH_LABEL, FOREIGN))


def containers_of(run_id: str) -> dict[str, str]:
    """The containers that have a run's label, each with its cgroup parent."""
    with _engine("list the job's containers") as api:
        listed = api.containers(all=True, filters={"label": f"{RUN_LABEL}={run_id}"})
        found = filter(None, (_inspect(api, entry["Id"]) for entry in listed))
        return {entry["Id"]: entry["HostConfig"]["CgroupParent"] for entry in found}


def kill(container: str) -> None:
    """Unlike a signal, this also keeps Docker from restarting it. Safe to repeat."""
    with _engine(f"stop the container {container[:12]}") as api, contextlib.suppress(docker.errors.APIError):
        api.kill(container)


def remove(containers: Iterable[str], run_id: str) -> None:
    """And the run's networks. Safe to repeat."""
    with _engine("remove the job's containers") as api:
        for container in containers:
            try:
                api.remove_container(container, force=True, v=True)
            except docker.errors.APIError as error:
                if error.status_code == 409:  # Docker is at it, for --rm
                    with contextlib.suppress(docker.errors.NotFound):
                        api.wait(container, timeout=_TIMEOUT_SECONDS, condition="removed")
                elif error.status_code != 404:
                    raise
        for network in api.networks(filters={"label": f"{RUN_LABEL}={run_id}"}):
            with contextlib.suppress(docker.errors.APIError):  # another's container uses it
                api.remove_network(network["Id"])


def create_volume(name: str, driver: str | None, options: dict[str, str], uid: int) -> None:
    with _engine(f"make the Docker volume {name}") as api:
        volume = api.create_volume(name, driver=driver, driver_opts=options)
        if not driver and not options:  # the job does not run as root
            os.chown(volume["Mountpoint"], uid, -1)


def remove_volume(name: str) -> None:
    """Safe to repeat. A starter that was killed has left its container on it."""
    with _engine(f"remove the Docker volume {name}") as api, contextlib.suppress(docker.errors.NotFound):
        for container in api.containers(all=True, filters={"volume": name}):
            if "org.htcondorproject" in container["Labels"]:
                api.remove_container(container["Id"], force=True)
        api.remove_volume(name)
