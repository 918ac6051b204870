"""How fast condor_qacct answers from a ledger of a million runs, and how fast that ledger is fed.

The runs are made up, from a seed, and go in through the code that ingest uses. The commands are the installed
ones, timed from start to exit. Exits 1 if an answer is wrong, or a query with a goal misses it.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from pathlib import Path

from condor_docker_net.access_point import spool
from condor_docker_net.accounting import reports, series
from condor_docker_net.accounting.accounts import Accounts

QACCT = str(Path(sys.executable).with_name("condor_qacct"))
EPOCH_FILE = Path(__file__).parents[1] / "tests/unit/formats/epochs-25/job.runs.1.0.ads"
YEAR = datetime(2025, 1, 1).timestamp(), datetime(2026, 1, 1).timestamp()
MARCH = datetime(2025, 3, 1).timestamp(), datetime(2025, 4, 1).timestamp()
OWNERS, GROUPS, HOSTS, JOBS_IN_A_CLUSTER = 300, 20, 1000, 10
NODE_RECORD_EVERY = 20
MEMORY_GOAL_MB = 200
REPEATS = 5

# A child's peak memory starts from its parent's, so the parent must be a small process, and not this one.
_TIMER = """
import os, sys, time
began = time.perf_counter()
usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - began, usage[2].ru_maxrss, usage[1], file=sys.stderr)
"""


def _ended(number: int, count: int) -> int:
    return int(YEAR[0] + (YEAR[1] - YEAR[0]) * number / count)


def _received(number: int) -> int:
    return number * 2654435761 % 10**10


def made_up(count: int) -> Iterator[reports.Report]:
    chance = random.Random(1)
    points = [[0] * series.WIDTH]
    while len(points) < series.MAX_POINTS:
        points.append([total + chance.randrange(10**7) for total in points[-1]])
    for number in range(count):
        cluster, proc = divmod(number, JOBS_IN_A_CLUSTER)
        ended, wall, owner = _ended(number, count), chance.randrange(20_000), cluster * 7919 % OWNERS
        run = {
            "GlobalJobId": f"submit.example.org#{cluster + 1}.{proc}#{ended - 30_000}",
            "ClusterId": cluster + 1,
            "ProcId": proc,
            "DockerNetRun": 1,
            "Owner": f"user{owner}",
            "AcctGroup": f"group{owner % GROUPS}",
            "JobBatchName": f"analysis-{cluster + 1}",
            "RemoteHost": f"slot1_{proc + 1}@node{chance.randrange(HOSTS)}.example.org",
            "QDate": ended - 30_000,
            reports.START: ended - wall,
            reports.END: ended,
            "RemoteUserCpu": wall * 0.9,
            "RemoteSysCpu": wall * 0.05,
            "NetworkMode": "nat",
            "NetworkAddress": f"198.18.{number >> 8 & 15}.{number & 255}",
            "DockerNetState": "final",
            "DockerNetGaps": "",
            "JobUniverse": 5,
            "CpusProvisioned": 1,
            "MemoryProvisioned": 2048,
            "ExitCode": 0,
            **{name: chance.getrandbits(31) for name, kind in reports.MEASURED.items() if kind is int},
            **{name: chance.getrandbits(24) for name in ("StagedInBytes", "StagedOutBytes", "ResidentSetSize")},
            "NetworkIn": _received(number),
            "NetworkPeakInRate": chance.getrandbits(27),
            "NetworkPeakOutRate": chance.getrandbits(24),
        }
        yield reports.Report(reports.AD, run)
        if number % NODE_RECORD_EVERY == 0:
            yield reports.Report(reports.NODE, run, f"{number:010x}", points)


def build(path: Path, count: int) -> None:
    began, arrivals = time.perf_counter(), made_up(count)
    while batch := list(islice(arrivals, 20_000)):
        Accounts(path).add(batch, own=True)
    print(f"built in {time.perf_counter() - began:.0f} s")


def measure(path: Path, *arguments: str) -> tuple[float, float, str]:
    """The median of the seconds, the most megabytes, and the output."""
    times, peak = [], 0
    for _ in range(REPEATS):
        command = [sys.executable, "-ISc", _TIMER, QACCT, "-f", str(path), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        seconds, kibibytes, status = done.stderr.split()[-3:]
        if int(status):
            sys.exit(done.stderr)
        times.append(float(seconds))
        peak = max(peak, int(kibibytes))
    return statistics.median(times), peak * 1024 / 1e6, done.stdout


def queries(path: Path, count: int) -> bool:
    cluster = count // JOBS_IN_A_CLUSTER // 2
    of_cluster = range((cluster - 1) * JOBS_IN_A_CLUSTER, cluster * JOBS_IN_A_CLUSTER)
    of_march = [number for number in range(count) if MARCH[0] <= _ended(number, count) < MARCH[1]]
    march = "-b", "2025-03", "-e", "2025-03"
    all_well = True
    for arguments, numbers, goal in (
        (("-j", f"{cluster}.3"), of_cluster[3:4], 0.3),
        (("-j", f"analysis-{cluster}"), of_cluster, 0.3),
        (("-j", f"*sis-{cluster}"), of_cluster, None),
        (march, of_march, 2),
        (("-g", *march), of_march, 2),
        (("-o", "-h", *march), of_march, None),
        ((), range(count), None),
        (("-g",), range(count), None),
    ):
        seconds, megabytes, output = measure(path, *arguments, "--json")
        right = sum(row["NetworkIn"] for row in json.loads(output)) == sum(map(_received, numbers))
        met = seconds < (goal or float("inf")) and megabytes < MEMORY_GOAL_MB
        verdict = "WRONG ANSWER" if not right else "MISSED" if not met else f"goal {goal} s" if goal else ""
        command = " ".join(["condor_qacct", *arguments])
        print(f"{command:44} {len(numbers):9,} runs {seconds:6.2f} s {megabytes:4.0f} MB  {verdict}")
        all_well &= right and met
    return all_well


def ingest(path: Path, folder: Path, count: int = 2000) -> None:
    """Real epoch files under new job numbers, into the full ledger, through both readings and their deletion."""
    folder.mkdir()
    text, first = EPOCH_FILE.read_text(), 10**9
    for cluster in range(first, first + count):
        (folder / f"job.runs.{cluster}.0.ads").write_text(text.replace("ClusterId=1 ", f"ClusterId={cluster} "))
    began, records = time.perf_counter(), 0
    while any(folder.iterdir()):
        records += spool.drain(folder, Accounts(path)).records
    print(f"ingest: {records} epoch files at {records / (time.perf_counter() - began):.0f} a second")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, metavar="FILE", help="keep the ledger here, and use it if it is there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        path = options.keep or Path(folder, "ledger.sqlite")
        if not path.exists():
            build(path, options.runs)
        print(f"{options.runs:,} runs over a year: {path.stat().st_size / 1e6:.0f} MB on disk")
        all_well = queries(path, options.runs)
        if not options.keep:
            ingest(path, Path(folder, "epochs"))
    return int(not all_well)


if __name__ == "__main__":
    sys.exit(main())
