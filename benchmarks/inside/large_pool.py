"""What the route through the collector costs a real collector and schedd in a large pool, and how far it lags.

The nodes are simulated, with the daemon's own code for ads and offers, and authenticate with a token. The jobs are
real ads in the queue, marked as running, without shadows. Each has a steady rate, so its NetworkIn tells its age.
"""

import json
import os
import random
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import htcondor2
import psutil

from condor_docker_net.accounting.ledger import Ledger
from condor_docker_net.accounting.offers import Bookmark, Offerer
from condor_docker_net.schedulers.htcondor import collector, pool_ads
from condor_docker_net.values import Job, Record, Usage

from .pool import cpu_seconds, sh, tell, wait

NODES, JOBS_A_NODE, BUSIEST = 200, 100, 100
JOBS = NODES * JOBS_A_NODE
PERIOD, WINDOW = 15, 120  # seconds
JOB_SECONDS = 3600  # so that over five runs end each second
START = int(time.time())


def rate(proc: int) -> int:
    """Bytes a second. The busiest jobs have the lowest numbers, and so are on different nodes."""
    return 10**8 - proc if proc < BUSIEST else 10**6 - proc


def machine(proc: int) -> str:
    return f"node{proc % NODES}.example.org"


def slot(proc: int) -> str:
    return f"slot1_{proc // NODES + 1}@{machine(proc)}"


def fill_queue_and_collector() -> dict[int, str]:
    """Returns each job's GlobalJobId."""
    sh(f"cd /home/alice; runuser -u alice -- condor_submit -terse executable=/bin/true hold=true -queue {JOBS}")
    schedd = htcondor2.Schedd()
    for node in range(NODES):
        schedd.edit([f"1.{proc}" for proc in range(node, JOBS, NODES)], "RemoteHost", f'"slot1@{machine(node)}"')
    for name, value in {"JobCurrentStartDate": START, "NumShadowStarts": 1, "JobStatus": 2}.items():
        schedd.edit("true", name, str(value))
    (model,) = htcondor2.Collector().query(htcondor2.AdType.Startd, "SlotID == 1")
    for first in range(0, JOBS, 1000):
        ads = []
        for proc in range(first, first + 1000):
            ads.append(ad := type(model)(repr(model)))
            ad.update({"Name": slot(proc), "Machine": machine(proc), "DynamicSlot": proc >= NODES})
        htcondor2.Collector().advertise(ads, "UPDATE_STARTD_AD")
    return {ad["ProcId"]: ad["GlobalJobId"] for ad in schedd.query("true", ["ProcId", "GlobalJobId"])}


def row(proc: int, global_id: str, now: float) -> pool_ads.Row:
    received = int(rate(proc) * (now - START))
    names = {"DockerNetJob": f"1.{proc}", "GlobalJobId": global_id, "ClusterId": 1, "ProcId": proc, "Slot": slot(proc)}
    facts = {"Owner": f"user{proc % 50}", "NetworkMode": "nat", "NetworkAddress": f"198.18.0.{proc // NODES + 1}"}
    totals = {"NetworkIn": received, "NetworkOut": received // 997, "BlkioWriteBytes": received // 3}
    totals |= {"BlkioReadBytes": proc * 4096, "MemoryPeakBytes": 10**9 + proc * 4096}
    rates = {"NetworkInRate": rate(proc), "NetworkOutRate": rate(proc) // 997, "NetworkRate": rate(proc)}
    run = {"DockerNetRun": 1, "DockerNetRunStart": START, "DockerNetSampleTime": int(now), pool_ads.EDITABLE: True}
    return {**names, **facts, **totals, **rates, **run}


def be_node(number: int, global_ids: dict[int, str], folder: Path) -> None:
    name, dice = machine(number), random.Random(number)
    ledger, offerer, bookmark = Ledger(folder / name), Offerer("far#"), Bookmark()
    ledger.write([], 0)
    for turn in range(number % 4, 10**6):
        time.sleep(PERIOD - (time.time() - number * PERIOD / NODES) % PERIOD)
        now = time.time()
        if dice.random() < JOBS_A_NODE * PERIOD / JOB_SECONDS:
            job = Job(f"far#{turn + 2}.{number}#{START}", turn + 2, number, 1, "alice", slot=slot(number))
            points = [[step * 30_000, *(step * 10**7 + dice.randrange(10**7) for _ in range(5))] for step in range(120)]
            ledger.write([Record(f"{number}-{turn}", job, 0, START, now, usage=Usage(1, 1), series=points)], now)
        if not turn % 4:
            for ad in collector.query_few(pool_ads.ACCESS_POINT, pool_ads.FRESH, pool_ads.access_point_names(name)):
                bookmark = pool_ads.access_point(ad, name).bookmark
        offers = {"far": offer} if (offer := offerer.offer(ledger, bookmark)) else {}
        rows = [row(proc, global_ids[proc], now) for proc in range(number, JOBS, NODES)]
        collector.advertise(pool_ads.of_node(name, rows, offers, {"Period": PERIOD, "Sent": now}))


def shares() -> dict[str, float]:
    """Returns the percent of a core that each daemon takes over a window, with the children that it forks."""
    names = {"collector": "-x condor_collecto", "schedd": "-x condor_schedd", "ingest": "-f '[i]ngest --follow'"}
    found = {name: sh(f"pgrep -o {pattern} || :").strip() for name, pattern in names.items()}
    daemons = {name: psutil.Process(int(pid)) for name, pid in found.items() if pid}

    def used(process: psutil.Process) -> float:
        times = process.cpu_times()
        return cpu_seconds([process]) + times.children_user + times.children_system

    before = {name: used(process) for name, process in daemons.items()}
    time.sleep(WINDOW)
    return {name: 100 * (used(process) - before[name]) / WINDOW for name, process in daemons.items()}


def lags(constraint: str) -> list[float]:
    jobs, now = htcondor2.Schedd().query(constraint, ["ProcId", "NetworkIn"]), time.time()
    return [now - START - job.get("NetworkIn", 0) / rate(job["ProcId"]) for job in jobs]


def timed(command: str) -> float:
    began = time.monotonic()
    subprocess.run(command.split(), stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - began


def main() -> None:
    sh("condor_off -negotiator; condor_off -daemon CONDOR_QACCT_INGEST")
    global_ids = fill_queue_and_collector()
    time.sleep(20)
    without = shares()
    sh("condor_on -daemon CONDOR_QACCT_INGEST")
    os.environ["_CONDOR_SEC_CLIENT_AUTHENTICATION_METHODS"] = "IDTOKENS"
    folder = Path(tempfile.mkdtemp())
    for number in range(NODES):
        threading.Thread(target=be_node, args=(number, global_ids, folder), daemon=True).start()
    wait("the busiest jobs' totals", lambda: max(lags(f"ProcId < {BUSIEST}")) < 60, every=5)
    print(f"{NODES} nodes, {JOBS} running jobs, {os.cpu_count()} cores")
    for name, share in shares().items():
        print(f"  {name:62} {share:.1f} % of a core; {without.get(name, 0):.1f} % without the route")
    worst = []
    for _ in range(WINDOW // 3):
        worst.append(max(lags(f"ProcId < {BUSIEST}")))
        time.sleep(3)
    tell(f"the oldest total among the {BUSIEST} busiest jobs", worst, "s")
    turns = sum(lag < WINDOW + PERIOD / 2 for lag in lags(f"ProcId >= {BUSIEST}"))
    print(f"  {'other jobs that get their five first totals':62} {60 * turns / WINDOW:.0f} a minute")
    for options in ("", " --json", " --by owner"):
        tell(f"top --pool{options}", [timed(f"condor_docker_net top --pool{options}") for _ in range(5)], "s")
    rows = json.loads(sh("condor_docker_net top --pool --json"))
    print(f"  {'the greatest Age in top':62} {max(each['Age'] for each in rows)} s, among {len(rows)} jobs")
    (total,) = json.loads(sh("condor_qacct --json"))
    ended = sum(Ledger(folder / machine(number)).last()[0] for number in range(NODES))
    print(f"  {'records in the ledger':62} {total['Runs']} of the {ended} that the nodes have so far")


if __name__ == "__main__":
    main()
