"""What it costs to start and end jobs, and our commands."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import psutil

from . import pool
from .pool import PEERS, Jobs, ratio, sh, tell

ROUNDS = 15
LONG_ROUNDS = 3
_MACHINE = "the machine"
_NAMESPACE = "/run/netns/peer"
_CNI = {
    "cniVersion": "1.0.0",
    "name": "peer",
    "type": "bridge",
    "bridge": "cni0",
    "isGateway": True,
    "ipMasq": True,
    "ipam": {"type": "host-local", "subnet": "10.88.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]},
}
_NETAVARK = {
    "container_id": "a" * 64,
    "container_name": "peer",
    "networks": {"peer": {"interface_name": "eth0", "static_ips": ["10.89.0.2"]}},
    "network_info": {
        "peer": {
            **dict.fromkeys(("dns_enabled", "internal", "ipv6_enabled"), False),
            "name": "peer",
            "id": "b" * 64,
            "driver": "bridge",
            "network_interface": "netavark0",
            "subnets": [{"subnet": "10.89.0.0/24", "gateway": "10.89.0.1"}],
        }
    },
}


def _timed(argv: list[str], stdin: object, **variables: str) -> tuple[float, str]:
    environment = {"PATH": "/usr/sbin:/usr/bin", **variables}
    began = time.perf_counter()
    done = subprocess.run(argv, input=json.dumps(stdin), env=environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise SystemExit(f"{argv[0]} failed: {done.stdout}")
    return 1000 * (time.perf_counter() - began), done.stdout


def _cni() -> tuple[float, float]:
    place = {"CNI_CONTAINERID": "peer", "CNI_NETNS": _NAMESPACE, "CNI_IFNAME": "eth0", "CNI_PATH": str(PEERS)}
    up, result = _timed([f"{PEERS}/bridge"], _CNI, CNI_COMMAND="ADD", **place)
    return up, _timed([f"{PEERS}/bridge"], _CNI | {"prevResult": json.loads(result)}, CNI_COMMAND="DEL", **place)[0]


def _netavark() -> tuple[float, float]:
    command = [f"{PEERS}/netavark", "--config", "/run/netavark"]
    up, down = (_timed([*command, verb, _NAMESPACE], _NETAVARK)[0] for verb in ("setup", "teardown"))
    return up, down


def _starter_life() -> float:
    """Of the last starter, in ms, from its first line in the log to its last."""
    log = max(Path("/var/log/condor").glob("StarterLog.slot*"), key=lambda path: path.stat().st_mtime)
    pool.wait("the starter's end", lambda: "EXITING WITH STATUS" in log.read_text()[-200:], every=0.05)
    stamps = re.findall(r"(?m)^(\S+ \S+) .*(?:STARTING UP|EXITING WITH STATUS)", log.read_text())[-2:]
    first, last = (datetime.strptime(stamp, "%m/%d/%y %H:%M:%S.%f") for stamp in stamps)
    return 1000 * (last - first).total_seconds()


def path() -> None:
    """All that we add to a job's path is what its starter lives longer."""
    seen: dict[str, list[float]] = defaultdict(list)
    peers: dict[str, Callable[[], tuple[float, float]]] = {"CNI bridge": _cni, "netavark": _netavark}
    sh("mkdir -p /run/netavark")
    for _ in range(ROUNDS + 1):
        for arm in ("stock", "ours", "node mode"):
            with pool.arm(arm):
                Jobs("").span()
                seen[arm].append(_starter_life())
                pool.settle()
        for name, peer in peers.items():
            sh("ip netns add peer")
            up, down = peer()
            sh("ip netns delete peer")
            seen[name].append(up)
            seen[name + " and teardown"].append(up + down)
    log = Path("/var/log/condor_docker_net/daemon.log").read_text()
    connecting = [
        sum(map(float, re.findall(r"(?:namespace|link|ports|listeners) ([0-9.]+)", times)))
        for times in re.findall(r"is set up, in ms: (.*namespace.*)", log)[-2 * ROUNDS :]
    ]
    seen["connect"], seen["connect in node mode"] = connecting[::2], connecting[1::2]
    warm = {name: values[-ROUNDS:] for name, values in seen.items()}
    ours = tell("connecting one namespace, in the daemon", warm["connect"], "ms")
    tell("the same in node mode, for the node's only job", warm["connect in node mode"], "ms")
    setups = {name: tell(f"{name}, with NAT", warm[name], "ms") for name in peers}
    faster = min(setups, key=lambda name: setups[name])
    ratio(f"connecting, beside {faster}", ours / setups[faster], 0.15)
    _tell_steps(log)
    stock = tell("a starter's life for an empty job: stock", warm["stock"], "ms")
    added = tell("the same: ours", warm["ours"], "ms") - stock
    tell("the same: ours in node mode", warm["node mode"], "ms")
    both = tell(f"{faster}, set-up and teardown", warm[faster + " and teardown"], "ms")
    ratio(f"the {added:.0f} ms that we add, beside that", added / both, 0.2)


def _tell_steps(log: str) -> None:
    """Say how long each part took to start, over the jobs under NAT."""
    jobs: dict[str, Counter[str]] = defaultdict(Counter)
    for job, times in re.findall(r"(?m)^\S+ \S+ (.*) is set up, in ms: (.*)", log):
        jobs[job].update({name: float(took) for name, took in re.findall(r"(\w[\w ]*) ([0-9.]+)", times)})
    under_nat = list(jobs.values())[-2 * ROUNDS :: 2]
    medians = {name: statistics.median(job[name] for job in under_nat) for name in under_nat[-1]}
    print("  the daemon's steps under NAT, in ms:", ", ".join(f"{name} {took:.1f}" for name, took in medians.items()))


def _busy_seconds() -> dict[str, float]:
    """The CPU time of the machine, of the main daemons, and of what each has started and waited for."""
    times = psutil.cpu_times()
    seconds = {_MACHINE: times.user + times.nice + times.system + times.irq + times.softirq}
    daemons = {"our daemon": pool.daemon()}
    for name in ("condor_startd", "condor_schedd", "condor_procd", "condor_collector", "dockerd"):
        daemons[name] = psutil.Process(int(sh(f"pgrep -ox {name[:15]}")))
    for name, process in daemons.items():
        used = process.cpu_times()
        seconds[name], seconds[f"{name}'s children"] = used.user + used.system, pool.children_seconds(process)
    return seconds


def _beside_stock(what: str, goal: float, submit: Callable[[], Jobs]) -> None:
    spans: dict[str, list[float]] = {"stock": [], "ours": []}
    work: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number in range(LONG_ROUNDS):
        for arm in sorted(spans, reverse=number % 2 == 0):
            with pool.arm(arm):
                before, jobs = _busy_seconds(), submit()
                spans[arm].append(jobs.span())
                pool.settle()
                for name, seconds in _busy_seconds().items():
                    work[name][arm].append(1000 * (seconds - before[name]) / jobs.count)
    stock, ours = (tell(f"the machine's CPU time for a job: {arm}", work[_MACHINE][arm], "ms") for arm in spans)
    ratio("beside stock", ours / stock, 1.25)
    for name in sorted(work.keys() - {_MACHINE}):
        stock, ours = (statistics.median(work[name][arm]) for arm in spans)
        if max(stock, ours) >= 0.5:
            print(f"    {'of that, ' + name:60} {ours:.1f} ms; stock {stock:.1f}")
    stock, ours = (tell(f"{what}: {arm}", values, "s") for arm, values in spans.items())
    ratio("beside stock", ours / stock, goal)
    print("  the same in each round:", *(f"{one / other:.3f}" for other, one in zip(*spans.values(), strict=True)))


def stream() -> None:
    _beside_stock("64 one-second jobs on 8 slots", 1.03, lambda: Jobs("sleep 1", 64, cpus=pool.SLOTS // 8))


def docker_stream() -> None:
    _beside_stock("the same in Docker", 1.03, lambda: Jobs("sleep 1", 64, docker=True, cpus=pool.SLOTS // 8))


def burst() -> None:
    _beside_stock("150 jobs of 20 s at once", 1.08, lambda: Jobs("sleep 20", 150))


def commands() -> None:
    """Our commands from start to exit, on a node with 8 running jobs and one in its ledger."""
    done = Jobs("").ad()["ClusterId"]
    pool.wait(
        "its record", lambda: not subprocess.run(["condor_qacct", "-j", str(done)], capture_output=True).returncode
    )
    Jobs("exec sleep 3600", 8).started()
    lines = (
        "condor_q -allusers",
        f"condor_qacct -j {done}",
        "condor_docker_net status",
        "condor_docker_net top --once",
    )
    floor = f"{sys.executable} -c pass"
    seen: dict[str, list[float]] = defaultdict(list)
    for line in (*lines, floor) * ROUNDS:
        seen[line].append(_timed(line.split(), None, PATH=os.environ["PATH"])[0])
    tell("Python, doing nothing", seen[floor], "ms")
    stock, *ours = (tell(line, seen[line], "ms") for line in lines)
    for line, time_taken in zip(lines[1:], ours, strict=True):
        ratio(f"{line}, beside condor_q", time_taken / stock, 3)
    pool.settle()
