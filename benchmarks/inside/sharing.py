"""What a request is worth on a crowded link, and what the node's shared queues cost."""

import contextlib
import time
from collections.abc import Iterator

from . import pool
from .crowd import CROWD, INTERVAL, TRICKLE, share_of_core, speeds
from .pool import FAR, PORT, Jobs, sh, tell

LINK, LIMIT, REQUEST = 100, 95, 90  # Mb/s
RIVALS = (1, 2, 4, 8, 15)
MEGABYTES, ROUNDS = 15, 3
_GREEDY = f"exec busybox nc {FAR} {PORT} -e sh -c 'echo get {10**13}; exec cat >/dev/null'"
_TIMED = f"""exec python3 - <<'PYTHON'
import socket, time
for _ in range({ROUNDS}):
    time.sleep(3)
    began, connection = time.perf_counter(), socket.create_connection(({FAR!r}, {PORT}))
    connection.sendall(b"get {MEGABYTES * 10**6}\\n")
    while connection.recv(1 << 20):
        pass
    print(time.perf_counter() - began)
PYTHON"""


@contextlib.contextmanager
def _node_limit(rate: object) -> Iterator[None]:
    (knob := pool.CONFIG / "61-sharing").write_text(f"DOCKER_NET_NODE_LIMIT = {rate}\n")
    try:
        sh("python3 /opt/src/tests/guest/ask.py reload")
        yield
    finally:
        knob.unlink()
        sh("python3 /opt/src/tests/guest/ask.py reload")


def _transfers(request: int) -> dict[int, float]:
    """Return the Mb/s of one job's download, for each number of rivals."""
    found, running = {}, 0
    for rivals in RIVALS:
        Jobs(_GREEDY, rivals - running).started()
        running = rivals
        job = Jobs(_TIMED, more=f"output = out\nrequest_bandwidth = {request}")
        job.span()
        rates = [8 * MEGABYTES / float(line) for line in (job.folder / "out").read_text().split()]
        found[rivals] = tell(f"against {rivals} jobs, with request_bandwidth = {request}", rates, "Mb/s")
    pool.settle()
    return found


def priority() -> None:
    """The experiment of the Lark paper: one transfer against greedy jobs, without and with priority."""
    sh(f"tc -netns far qdisc add dev eth0 root tbf rate {LINK}mbit burst 100k limit 1m")
    try:
        without = _transfers(0)
        with _node_limit(LIMIT):
            preferred = _transfers(REQUEST)
    finally:
        sh("tc -netns far qdisc delete dev eth0 root")
    for rivals in RIVALS:
        ideal = REQUEST / (LINK / (rivals + 1))
        print(
            f"  against {rivals:2} jobs: {preferred[rivals] / without[rivals]:.1f} times as fast; ideally {ideal:.1f}"
        )


def cost() -> None:
    """One job's throughput among 250, before and after they all come under a limit that none reaches."""
    Jobs("sleep 3600").started()
    (namespace,) = sh("ls /run/condor_docker_net/netns/*").split()
    Jobs(TRICKLE, CROWD - 1).started()
    for label, limit in (("without sharing", "off"), ("with sharing", "200G")):
        began = time.monotonic()
        with _node_limit(limit):
            if limit != "off":
                pool.wait("the jobs' tables", lambda: sh("nft list tables").count("netdev") == CROWD)
                print(f"  all had joined the shared queues after {time.monotonic() - began:.0f} s")
            time.sleep(INTERVAL)
            speeds({"the host": "/proc/1/ns/net", "ours": namespace}, label)
            tell(
                f"the daemon with {CROWD} jobs, {label}",
                share_of_core(lambda: [pool.daemon()], windows=2),
                "% of a core",
            )
    pool.settle()
