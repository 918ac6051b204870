"""Running jobs with and without the plugin, and telling what was measured."""

import contextlib
import itertools
import json
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil

PEERS = Path("/opt/peers")
CONFIG = Path("/etc/condor/config.d")
FAR, PORT = "192.0.2.2", 5001
SLOTS = 1000
# Matchmaking stays as quick as the sandbox has it. The rest is as in a real pool.
_SETTINGS = """
UPDATE_INTERVAL = 300
STARTER_INITIAL_UPDATE_INTERVAL = 8
STARTER_UPDATE_INTERVAL = 300
SHADOW_QUEUE_UPDATE_INTERVAL = 900
PERIODIC_EXPR_INTERVAL = 60
DOCKER_NET_UPDATE_INTERVAL =
DOCKER_NET_DEFAULT_MODE = TARGET.BenchmarkMode
DEFAULT_USERLOG_FORMAT_OPTIONS = ISO_DATE SUB_SECOND
STARTER_DEBUG = D_SUB_SECOND
MAX_STARTER_LOG = 100000000
"""
_numbers = itertools.count()


def sh(script: str, stdin: str = "") -> str:
    return subprocess.run(["sh", "-ec", script], input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout


def wait(what: str, probe: Callable[[], object], seconds: float = 900, every: float = 0.5) -> None:
    deadline = time.monotonic() + seconds
    while not probe():
        if time.monotonic() > deadline:
            raise SystemExit(f"gave up waiting for {what}")
        time.sleep(every)


def prepare() -> None:
    (CONFIG / "60-benchmark").write_text(_SETTINGS)
    sh("condor_reconfig")
    for server in (f"python3 /opt/src/tests/guest/server.py :: {PORT}", "iperf3 -s"):
        sh(f"setsid ip netns exec far {server} </dev/null >/dev/null 2>&1 &")
    time.sleep(3)


@contextlib.contextmanager
def arm(name: str) -> Iterator[None]:
    """Each starter and shadow reads the configuration anew, so without our drop-ins a job runs on stock HTCondor."""
    dropins = list(CONFIG.glob("99-condor_docker_net-*")) if name == "stock" else []
    for path in dropins:
        path.rename(CONFIG / f".{path.name}")
    Jobs.mode = "node" if name == "node mode" else "nat"
    try:
        yield
    finally:
        Jobs.mode = "nat"
        for path in dropins:
            (CONFIG / f".{path.name}").rename(path)


def daemon() -> psutil.Process:
    return psutil.Process(int(sh("pgrep -of 'bin/condor_docker_net [d]aemon'")))


def new_daemon() -> psutil.Process:
    """One that has no freed memory to use again. condor_master starts it."""
    old = daemon()
    old.kill()
    old.wait()
    wait("the daemon", lambda: not subprocess.run(["condor_docker_net", "status"], capture_output=True).returncode)
    return daemon()


def cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    """With their threads, past and present, to the nanosecond."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)  # clock_getcpuclockid


def children_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.children_user + times.children_system


class Jobs:
    mode = "nat"

    def __init__(self, script: str, count: int = 1, docker: bool = False, cpus: int = 1, more: str = "") -> None:
        self.count = count
        self.folder = Path(f"/home/alice/bench{next(_numbers)}")
        self.folder.mkdir()
        (self.folder / "job.sh").write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / "job.sub").write_text(
            "executable = job.sh\nshould_transfer_files = yes\nlog = log\nrequest_memory = 128\nrequest_disk = 1024\n"
            + "universe = docker\ndocker_image = sandbox/busybox\n" * docker
            + f'+BenchmarkMode = "{self.mode}"\n'
            + f"{more}\nrequest_cpus = {cpus}\nqueue {count}\n"
        )
        submit = "chmod +x job.sh; chown -R alice .; runuser -u alice -- condor_submit -terse job.sub"
        self.cluster = int(sh(f"cd {self.folder}; {submit}").split(".")[0])

    def times(self, event: str) -> list[float]:
        text = (self.folder / "log").read_text()
        if "\n012 " in text:
            raise SystemExit(f"a job is held:\n{text[-2000:]}")
        stamps = re.findall(rf"(?m)^{event} \S+ (\S+ \S+)", text)
        return [datetime.fromisoformat(stamp).timestamp() for stamp in stamps]

    def started(self) -> "Jobs":
        wait("the jobs to start", lambda: len(self.times("001")) >= self.count)
        return self

    def span(self) -> float:
        """From the first start to the last end."""
        wait("the jobs to end", lambda: len(self.times("005")) >= self.count)
        if len(self.times("001")) != self.count:
            raise SystemExit(f"a job ran twice; see {self.folder}/log")
        return max(self.times("005")) - min(self.times("001"))

    def ad(self) -> dict[str, Any]:
        self.span()
        query = f"condor_history {self.cluster} -limit 1 -json"
        wait("the history", lambda: sh(query).strip())
        ad: dict[str, Any] = json.loads(sh(query))[0]
        return ad


def settle() -> None:
    """Until the node is whole and idle again."""
    subprocess.run(["condor_rm", "-all"], capture_output=True)
    whole = f"condor_status -constraint 'Cpus == {SLOTS}' -af Name"
    wait("an empty node", lambda: not os.listdir("/run/condor_docker_net/journal") and sh(whole), every=0.3)


def spread(values: Sequence[float], unit: str) -> str:
    return f"{statistics.median(values):.4g} {unit} ({min(values):.4g} to {max(values):.4g}, n = {len(values)})"


def tell(what: str, values: Sequence[float], unit: str) -> float:
    print(f"  {what:62} {spread(values, unit)}")
    return statistics.median(values)


def ratio(what: str, value: float, goal: float) -> None:
    print(f"  {what:62} {value:.3f} x; the goal of {goal:g} is {'met' if value <= goal else 'MISSED'}")
