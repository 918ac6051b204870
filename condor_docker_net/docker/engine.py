"""Our requests to dockerd's API, for networks, containers and volumes."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

import docker

from ..errors import Error, explained
from ..kernel.system import run_program
from ..wire.protocol import DOCKER_NETWORK, REACH_LABEL, RUN_LABEL

PODMAN = "DOCKER is podman, whose containers we cannot count, so no Docker job matches here; install Docker for those"
_TIMEOUT_SECONDS = 60
_PID_FILE = "/var/run/docker.pid"
_NAME = re.compile(r"/?[A-Za-z0-9][\w.-]{0,254}", re.ASCII)

# What a container can reach through a network: what its job can; only that network; or something we do not control.
OPEN, SEALED, FOREIGN = "open", "sealed", "foreign"


@contextlib.contextmanager
def _engine(operation: str) -> Iterator[Any]:
    failing = explained(f"cannot {operation}", also=docker.errors.DockerException)
    with failing, docker.APIClient(version=_facts()[0], timeout=_TIMEOUT_SECONDS) as api:
        yield api


def _facts() -> tuple[str, str]:
    """Return dockerd's API version and cgroup driver. They are cached until it restarts, because asking is slow."""
    return _ask_facts(os.stat(_PID_FILE).st_mtime if os.path.exists(_PID_FILE) else time.time())


@functools.lru_cache(maxsize=1)
def _ask_facts(dockerd_started: float) -> tuple[str, str]:
    with docker.APIClient(version="auto", timeout=_TIMEOUT_SECONDS) as api:
        return api.api_version, api.info()["CgroupDriver"]


def cgroup_driver() -> str:
    with _engine("ask dockerd for its cgroup driver"):
        return _facts()[1]


def is_podman(command: str) -> bool:
    """Return whether the site's DOCKER is podman under that name. It has no network drivers, and no dockerd."""
    with contextlib.suppress(Error):
        said = run_program(command.removeprefix("sudo ").strip(), "-v", timeout=20)
        # podman prints the name by which it was called, while Docker prints its own with a capital.
        return bool(re.search("^(podman|docker) version", said, re.M))
    return False


def new_work() -> Iterator[None]:
    """Yield at each create, start, exec or pull that is not for an HTCondor container, until dockerd stops."""
    if not os.path.exists(_PID_FILE):
        return
    with _engine("follow dockerd's events") as api:
        for event in api.events(decode=True, filters={"event": ["create", "start", "exec_create", "pull"]}):
            if "org.htcondorproject" not in event.get("Actor", {}).get("Attributes", {}):
                yield


def ensure_network() -> None:
    """Create our Docker network if it is missing. Call it for each job: `docker network prune` removes it when idle."""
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
    """Remove our Docker network, if it exists. dockerd calls our driver for that, and waits if the daemon is down."""
    with _engine(f"remove the Docker network {DOCKER_NETWORK}") as api:
        for network in api.networks(filters={"driver": DOCKER_NETWORK}):
            api.remove_network(network["Id"])


def _inspect(api: Any, name: str) -> Any:
    """Return a container's description, or None. The name is validated first, because it becomes part of a URL."""
    try:
        return api.inspect_container(name.lstrip("/")) if _NAME.fullmatch(name) else None
    except docker.errors.NotFound:
        return None


def running_container(name: str) -> tuple[str, int]:
    """Return a running container's id and the pid of its first process."""
    with _engine(f"look for the container {name[:100]}") as api:
        found = _inspect(api, name)
    if not found or not found["State"]["Pid"]:
        raise Error(f"no container {name[:100]!r} is running")
    return found["Id"], found["State"]["Pid"]


def stopped_under(name: str) -> str | None:
    """Return the cgroup parent of a container, or None if it is running or does not exist."""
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
        with contextlib.suppress(docker.errors.NotFound):
            if _NAME.fullmatch(network):
                return str((api.inspect_network(network)["Labels"] or {}).get(REACH_LABEL, FOREIGN))
    return SEALED  # Docker itself refuses to start a container on a network that is not there


def containers_of(run_id: str) -> dict[str, str]:
    """Map the id of each container that has a run's label to its cgroup parent."""
    with _engine("list the job's containers") as api:
        listed = api.containers(all=True, filters={"label": f"{RUN_LABEL}={run_id}"})
        found = filter(None, (_inspect(api, entry["Id"]) for entry in listed))
        return {entry["Id"]: entry["HostConfig"]["CgroupParent"] for entry in found}


def kill(container: str) -> None:
    """Kill a container, if it is running. Unlike a plain signal, this also keeps Docker from restarting it."""
    with _engine(f"stop the container {container[:12]}") as api:
        try:
            api.kill(container)
        except docker.errors.APIError as error:
            if error.status_code not in (404, 409):  # no such container, or it is not running
                raise


def remove(containers: Iterable[str], run_id: str) -> None:
    """Remove the containers, their anonymous volumes and the run's networks, skipping those that have gone."""
    with _engine("remove the job's containers") as api:
        for container in containers:
            try:
                api.remove_container(container, force=True, v=True)
            except docker.errors.APIError as error:
                if error.status_code == 409:  # Docker is already removing it, for --rm
                    with contextlib.suppress(docker.errors.NotFound):
                        api.wait(container, timeout=_TIMEOUT_SECONDS, condition="removed")
                elif error.status_code != 404:
                    raise
        for network in api.networks(filters={"label": f"{RUN_LABEL}={run_id}"}):
            with contextlib.suppress(docker.errors.APIError):  # somebody else's container still uses it
                api.remove_network(network["Id"])


def create_volume(name: str, driver: str | None, options: dict[str, str], uid: int) -> None:
    with _engine(f"make the Docker volume {name}") as api:
        volume = api.create_volume(name, driver=driver, driver_opts=options)
        if not driver and not options:  # the job does not run as root
            os.chown(volume["Mountpoint"], uid, -1)


def remove_volume(name: str) -> None:
    """Remove a volume, if it exists, and first any HTCondor container that a killed starter has left on it."""
    with _engine(f"remove the Docker volume {name}") as api, contextlib.suppress(docker.errors.NotFound):
        for container in api.containers(all=True, filters={"volume": name}):
            if "org.htcondorproject" in container["Labels"]:
                api.remove_container(container["Id"], force=True)
        api.remove_volume(name)
