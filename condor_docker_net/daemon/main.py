"""Starts and stops the daemon, and wires the core, the parts and the scheduler together."""

import asyncio
import contextlib
import fcntl
import gc
import os
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from .. import __version__, paths, schedulers
from ..cgroups import layout
from ..core import Core, Node, NodeNetwork, health
from ..core.parts import PARTS
from ..docker import driver
from ..errors import Error
from ..kernel.syscalls import libc
from ..logs import log, start_logging
from ..network import namespaces
from . import docker_clients, docker_endpoints, upkeep, verbs
from .server import Server

SD_LISTEN_FDS_START = 3
M_ARENA_MAX = -8
# Threads are made as they are needed. Work must never queue for one: the busy ones may be waiting for dockerd, and
# dockerd for that very work.
_MAX_THREADS = 1 << 16


def run(log_file: Path | None) -> None:
    if os.geteuid() != 0:
        raise Error("the daemon must run as root")
    os.umask(0o022)
    os.setgroups([])  # a thread that acts for a user must have none of root's
    if log_file:
        log_file.parent.mkdir(parents=True, exist_ok=True)
    start_logging(log_file, megabytes=10)
    for directory, mode in ((paths.HOSTS, 0o755), (paths.STAGE, 0o755), (paths.JOURNAL, 0o700)):
        directory.mkdir(mode, parents=True, exist_ok=True)
    try:
        # The descriptor stays open, and the lock held, until we exit.
        fcntl.flock(os.open(paths.LOCK, os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Error("the daemon is already running") from None
    namespaces.make_pinboard(paths.NAMESPACES)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # Or each thread of a burst keeps a heap of its own; Python runs one at a time anyway.
    libc("mallopt", M_ARENA_MAX, 1)
    gc.freeze()  # what the imports have made is there for good, so upkeep's collections need not look at it
    log.info("condor_docker_net %s starts", __version__)
    inherited = _inherited_sockets()
    modes = {paths.SOCKET: 0o666, paths.DRIVER_SOCKET: 0o600, paths.PROXY_SOCKET: 0o666}
    with contextlib.suppress(FileExistsError):
        paths.PROXY_LINK.symlink_to(paths.PROXY_SOCKET)
    asyncio.run(_serve(*(inherited.get(path) or _listen(path, mode) for path, mode in modes.items())))


async def _serve(requests: socket.socket, docker: socket.socket, proxy: socket.socket) -> None:
    node, loop = Node(layout.detect(), paths.JOURNAL), asyncio.get_running_loop()
    scheduler = schedulers.load(node)
    core = Core(node, scheduler, (*PARTS, *scheduler.parts))
    node.shared(NodeNetwork).stages = scheduler.stages
    loop.set_default_executor(ThreadPoolExecutor(_MAX_THREADS))
    loop.set_exception_handler(lambda _, it: node.tasks.report("a callback", it.get("exception") or Error(it)))
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        loop.add_signal_handler(number, _stop)
    loop.add_signal_handler(signal.SIGHUP, lambda: node.tasks.spawn("reading the configuration", health.reload(core)))
    core.recover()  # first, because the firewall must keep the ports that runs have published
    await health.reload(core)
    driver.serve(docker, partial(docker_endpoints.answer, core))
    node.tasks.keep("serving Docker's clients", partial(docker_clients.serve_proxies, core, proxy))
    upkeep.start(core)
    node.tasks.keep("attending to the scheduler", partial(scheduler.attend, core))
    await Server(core, partial(verbs.Table(scheduler.verbs).handle, core)).serve(requests)


def _stop() -> None:
    """Exit at once. There is nothing to shut down: the journal is current, and jobs keep their links."""
    log.info("stopping")
    os._exit(0)


def _inherited_sockets() -> dict[Path, socket.socket]:
    """Return the sockets that systemd has opened for us, by path."""
    if os.environ.pop("LISTEN_PID", None) != str(os.getpid()):
        return {}
    numbers = range(SD_LISTEN_FDS_START, SD_LISTEN_FDS_START + int(os.environ.pop("LISTEN_FDS")))
    listeners = [socket.socket(fileno=number) for number in numbers]
    for listener in listeners:
        listener.set_inheritable(False)
    return {Path(listener.getsockname()): listener for listener in listeners}


def _listen(path: Path, mode: int) -> socket.socket:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(mode)
    listener.listen(socket.SOMAXCONN)
    return listener
