"""Real dask-jobqueue, whose workers tell the scheduler and each other where they listen."""

import json
import platform
import subprocess
import sys

from harness import MB, sandbox

DASK = "/opt/dask"
PROGRAM = f"""
import json, os, socket
from dask_jobqueue import HTCondorCluster
from distributed import Client

cluster = HTCondorCluster(
    cores=1, memory="1GB", disk="1MB", nanny=False, death_timeout=900,
    scheduler_options={{"host": socket.gethostname(), "dashboard_address": None, "dashboard": False}},
    worker_extra_args=["--no-dashboard"], job_script_prologue=["export PYTHONPATH={DASK}"],
)
with cluster, Client(cluster) as client:
    cluster.scale(2)
    client.wait_for_workers(2, timeout=900)
    one, other = workers = sorted(client.scheduler_info()["workers"])
    data = client.submit(os.urandom, {20 * MB}, workers=[one])
    print(json.dumps([workers, client.submit(len, data, workers=[other]).result(timeout=900)]))
"""


def install(pool, folder):
    """Where both hosts see it."""
    python = pool.sh("python3 -c 'import platform; print(platform.python_version())'").strip()
    platforms = (f"--platform=manylinux{tag}_{platform.machine()}" for tag in ("2014", "_2_17", "_2_28", "_2_34"))
    target = "--target", folder, "--no-compile", "--only-binary=:all:", f"--python-version={python}", *platforms
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "install", *target, "dask-jobqueue"], check=True)
    with subprocess.Popen(["tar", "-cC", folder, "--exclude=tests", "."], stdout=subprocess.PIPE) as packer:
        unpack = f"mkdir -p {DASK}; tar -xC {DASK}; chown -R alice {DASK}"  # who then writes the bytecode
        sandbox("exec", "--", "sh", "-ec", unpack, stdin=packer.stdout, check=True)


def assert_they_work_together(ep, ap):
    """The scheduler runs on the access point, and one worker fetches 20 MB from the other."""
    began = ep.sh("date +%s")
    ap.write("/home/alice/compute.py", PROGRAM, user="alice")
    workers, length = json.loads(ap.sh(f"PYTHONPATH={DASK} python3 compute.py", user="alice"))
    assert [worker.rpartition(":")[0] for worker in workers] == ["tcp://192.0.2.1"] * 2 and length == 20 * MB
    runs = ep.wait("both records", lambda: (rows := ep.ledger(f"started >= {began}"))[1:] and rows)
    moved = sorted((run["network_in"] // (20 * MB), run["network_out"] // (20 * MB)) for run in runs)
    assert moved == [(0, 1), (1, 0)]
