"""What it costs to have many jobs running."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import psutil

from . import pool
from .pool import FAR, PEERS, PORT, Jobs, ratio, sh, tell

CROWD = 250
BATCH = 50
INTERVAL = 15  # the default DOCKER_NET_UPDATE_INTERVAL, which the peers get too
WINDOWS = 3
CYCLE = 5  # intervals from one report to the starter to the next
ROUNDS = 5
SETTLED_SECONDS = 8 * INTERVAL  # until then a job's memory is sampled more often
# Its totals change in each interval, so nothing can be skipped.
TRICKLE = f"while :; do echo get 100 | busybox nc {FAR} {PORT}; sleep {INTERVAL - 1}; done >/dev/null"
_PING_PONG = f"""
import socket, statistics, time
connection, times = socket.create_connection(({FAR!r}, {PORT})), []
connection.sendall(b"echo\\n")
for _ in range(3000):
    began = time.perf_counter()
    connection.send(b"x"), connection.recv(1)
    times.append(time.perf_counter() - began)
print(1e6 * statistics.median(times))
"""
_SHORT_CONNECTIONS = f"""
import socket, time
began = time.perf_counter()
for _ in range(20_000):
    with socket.create_connection(({FAR!r}, {PORT})) as connection:
        connection.sendall(b"echo\\n.")
        connection.recv(1)
print(time.perf_counter() - began)
"""


def speeds(places: dict[str, str], label: str) -> dict[str, float]:
    """The same two programs, started in each place's namespace, on one core and with the far end on the other."""
    seen: dict[tuple[str, str], list[float]] = defaultdict(list)
    sh("for pid in $(ip netns pids far); do taskset -ap 2 $pid; done")
    for _ in range(ROUNDS):
        for name, namespace in places.items():
            there = f"nsenter --net={namespace} taskset 1"
            report = json.loads(sh(f"{there} iperf3 -c {FAR} -t 1 -J"))
            seen["Gb/s", name].append(report["end"]["sum_received"]["bits_per_second"] / 1e9)
            seen["us round trip", name].append(float(sh(f"{there} {sys.executable} -", _PING_PONG)))
    sh("for pid in $(ip netns pids far); do taskset -ap ffff $pid; done")
    return {f"{unit} {name}": tell(f"TCP {label}: {name}", seen[unit, name], unit) for unit, name in sorted(seen)}


def share_of_core(
    processes: Callable[[], Sequence[psutil.Process]], each: Callable[[], float] = float, windows: int = WINDOWS
) -> list[float]:
    """In per cent. `each` does what is due once an interval, and returns the CPU time of programs that ended."""
    shares = []
    for _ in range(windows):
        watched, began = processes(), time.monotonic()
        before = pool.cpu_seconds(watched)
        extra = each()
        time.sleep(max(began + INTERVAL - time.monotonic(), 0))
        shares.append(100 * (pool.cpu_seconds(watched) - before + extra) / (time.monotonic() - began))
    return shares


def _named(*prefixes: str) -> list[psutil.Process]:
    return [process for process in psutil.process_iter(["name"]) if process.info["name"].startswith(prefixes)]


def _docker_stats() -> float:
    child = subprocess.Popen(["docker", "stats", "--no-stream"], stdout=subprocess.DEVNULL)
    usage = os.wait4(child.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime


def modes() -> None:
    """Throughput in each mode, and then a full node in node mode in which one job makes many connections."""
    places = {"the host": "/proc/1/ns/net"}
    for name in ("nat", "node mode"):
        with pool.arm(name):
            Jobs("sleep 3600").started()
        (places[name],) = set(sh("ls /run/condor_docker_net/netns/*").split()) - set(places.values())
    speeds(places, "alone")
    with pool.arm("node mode"):
        Jobs("exec busybox nc -ll -p 0 -e true", CROWD - 1).started()
    time.sleep(INTERVAL)
    tell(f"the daemon with {CROWD} jobs that listen", share_of_core(lambda: [pool.daemon()]), "% of a core")
    for name, namespace in places.items():
        seconds = float(sh(f"nsenter --net={namespace} {sys.executable} -", _SHORT_CONNECTIONS))
        print(f"  {'20,000 short connections to one server among them: ' + name:62} {seconds:.1f} s")
    gaps = {job["DockerNetGaps"] for job in json.loads(sh("condor_docker_net status --json"))}
    print(f"  their gaps: {sorted(gaps)}")
    pool.settle()


def watching() -> None:
    Jobs("sleep 3600").started()
    (namespace,) = sh("ls /run/condor_docker_net/netns/*").split()
    container = sh("docker inspect -f '{{.State.Pid}}' $(docker run -d --name peer sandbox/busybox sleep 3600)")
    places = {"the host": "/proc/1/ns/net", "Docker's bridge": f"/proc/{container.strip()}/ns/net", "ours": namespace}
    alone = speeds(places, "alone")
    Jobs(TRICKLE, CROWD - 1).started()
    began = time.monotonic()
    crowded = speeds(places, f"among {CROWD} jobs")
    sh("docker rm -f peer")
    for label, seen in (("alone", alone), ("in the crowd", crowded)):
        ratio(f"time for a byte {label}, beside Docker's bridge", seen["Gb/s Docker's bridge"] / seen["Gb/s ours"], 1)
        ratio(f"round trip {label}, likewise", seen["us round trip ours"] / seen["us round trip Docker's bridge"], 1)
        ratio(f"time for a byte {label}, beside the host", seen["Gb/s the host"] / seen["Gb/s ours"], 1 / 0.9)
    for what, key, power in (("time for a byte", "Gb/s", -1), ("round trip", "us round trip", 1)):
        alone_, crowded_ = (seen[f"{key} ours"] / seen[f"{key} the host"] for seen in (alone, crowded))
        ratio(f"{what} over the host's, in the crowd beside alone", (crowded_ / alone_) ** power, 1.05)

    pids = sh("pgrep -u alice -P $(pgrep -d, -x condor_starter)").split()
    command = [f"{PEERS}/prmon/bin/prmon", "-i", str(INTERVAL), "-p"]
    prmons = [subprocess.Popen([*command, pid], cwd=tempfile.mkdtemp(), stdout=subprocess.DEVNULL) for pid in pids]
    time.sleep(5)
    prmon = tell(f"prmon on {len(prmons)} jobs", share_of_core(lambda: _named("prmon")), "% of a core")
    for child in prmons:
        child.kill()
        child.wait()
    time.sleep(max(began + SETTLED_SECONDS - time.monotonic(), 0))
    children = pool.children_seconds(pool.daemon())
    shares = share_of_core(lambda: [pool.daemon()], windows=CYCLE)
    tell(f"the daemon with {CROWD} jobs", shares, "% of a core")
    ours = statistics.mean(shares) + 100 * (pool.children_seconds(pool.daemon()) - children) / (CYCLE * INTERVAL)
    print(f"  {'its mean, with the programs that it ran':62} {ours:.2f} % of a core")
    print(f"  {'its resident memory':62} {pool.daemon().memory_info().rss / 1e6:.0f} MB; the goal is 70")
    ratio("beside 1 % of a core", ours, 0.5)
    pool.settle()

    sh(f"seq {CROWD} | xargs -P4 -I% docker run -d --name peer% sandbox/busybox sleep 3600")
    engine = share_of_core(lambda: _named("dockerd", "containerd"), _docker_stats)
    stats = tell(f"docker stats on {CROWD} containers, with dockerd and shims", engine, "% of a core")
    sh("docker ps -q | xargs -P4 -n20 docker rm -f")
    ratio("the daemon beside the cheaper of those", ours / min(prmon, stats), 0.2)


def scale() -> None:
    """The same 50 short jobs, among ever more that are running. They stay: a startd chokes on so many removals."""
    # What sampling costs is for `watching` to say. Here it would drown the batch, which a full startd lets in slowly.
    (pool.CONFIG / "61-scale").write_text("DOCKER_NET_UPDATE_INTERVAL = 60 min\n")
    daemon, running, first = pool.new_daemon(), 0, None

    def idle() -> float:
        return share_of_core(lambda: [daemon], windows=1)[0] / 100

    Jobs("", BATCH).span()
    for crowd in (0, CROWD, pool.SLOTS - BATCH):
        if crowd:
            Jobs("exec sleep 3600", crowd - running).started()
            running = crowd
            time.sleep(2 * INTERVAL)  # young jobs are sampled more often
        share, before, began = idle(), pool.cpu_seconds([daemon]), time.monotonic()
        Jobs("sleep 5", BATCH).span()
        spent, seconds = pool.cpu_seconds([daemon]) - before, time.monotonic() - began
        spent -= seconds * statistics.mean([share, idle()])
        memory = daemon.memory_info().rss
        first = first or memory
        each = f", {(memory - first) / crowd / 1000:.0f} kB more for each" if crowd else ""
        cost = f"{1000 * spent / BATCH:.1f} ms of the daemon's CPU for one more"
        print(f"  among {crowd:4} jobs: {cost}; {memory / 1e6:.0f} MB{each}")
