"""Who sees how much of a known download."""

import json
import subprocess
from pathlib import Path

import docker

from . import pool
from .pool import FAR, PEERS, PORT, Jobs

PAYLOAD = 50_000_000


def _get(count: int) -> str:
    return f"busybox nc {FAR} {PORT} -e /bin/sh -c 'echo get {count}; exec busybox cat >/dev/null'"


SHAPES = {
    "short": _get(PAYLOAD),
    "late": f"sleep 12; {_get(PAYLOAD)}",
    "steady": f"for n in 1 2 3 4 5 6 7 8 9 10; do sleep 1.2; {_get(PAYLOAD // 10)}; done",
}


def _docker_stats(script: str) -> float | None:
    """The most that its stream, of one sample a second, ever shows."""
    api = docker.APIClient()
    container = api.create_container("sandbox/busybox", ["sh", "-c", script])
    api.start(container)
    seen = []
    for sample in api.stats(container, decode=True):
        if "networks" in sample:
            seen.append(sample["networks"]["eth0"]["rx_bytes"])
        elif not api.inspect_container(container)["State"]["Running"]:
            break
    api.remove_container(container)
    return max(seen, default=None)


def _prmon(script: str) -> float | None:
    """At one sample a second, and at its best: it counts the whole host, and nothing else is running."""
    command = [f"{PEERS}/prmon/bin/prmon", "-i", "1", "-n", "eth0", "-j", "/tmp/prmon.json", "--", "sh", "-c", script]
    Path("/tmp/prmon.json").unlink(missing_ok=True)
    subprocess.run(command, cwd="/tmp", capture_output=True, check=True)
    summary = Path("/tmp/prmon.json")
    return json.loads(summary.read_text()).get("Max", {}).get("rx_bytes") if summary.exists() else None


def compare() -> None:
    rows: dict[str, list[float | None]] = {}
    for arm, attribute, unit in (("ours", "NetworkIn", 1), ("stock", "NetworkInputMb", 10**6)):
        with pool.arm(arm):
            kinds = {"vanilla": False, "Docker": True}
            jobs = {kind: [Jobs(script, docker=kinds[kind]) for script in SHAPES.values()] for kind in kinds}
            for kind, group in jobs.items():
                values = (job.ad().get(attribute) for job in group)
                rows[f"{arm}, {kind} job"] = [None if value is None else value * unit for value in values]
            pool.settle()
    rows["docker stats"] = [_docker_stats(script) for script in SHAPES.values()]
    rows["prmon"] = [_prmon(script) for script in SHAPES.values()]
    print(f"  {'per cent of a 50 MB download':30}" + "".join(f"{shape:>10}" for shape in SHAPES))
    for name, row in rows.items():
        print(f"  {name:30}" + "".join(f"{'none' if v is None else f'{100 * v / PAYLOAD:.2f}':>10}" for v in row))
