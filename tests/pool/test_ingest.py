"""The access point's ledger while its ingest is killed, its disk is full, and its folders hold rubbish."""

import json
import shlex
from pathlib import Path

import pytest
from harness import CONFIG_D, INGEST, MB, PAUSE, assert_carried, get
from test_qacct import qacct, settled

pytestmark = pytest.mark.faults

SAMPLE = (Path(__file__).parents[1] / "unit/formats/epochs-25/job.runs.1.0.ads").read_text()
COPIES = """
import os, sys
text, folder, owner = sys.stdin.read(), sys.argv[1], sys.argv[2]
for cluster in range(10**6, 10**6 + int(sys.argv[3])):
    with open(f"{folder}/job.runs.{cluster}.0.ads", "w") as file:
        file.write(text.replace("ClusterId=1 ", f"ClusterId={cluster} ").replace('"alice"', f'"{owner}"'))
"""


@pytest.fixture
def epochs(pool):
    return pool.sh("condor_config_val JOB_EPOCH_HISTORY_DIR").strip()


def told(pool):
    return pool.sh("cat $(condor_config_val LOCK)/DockerNetIngestProblems")


def waiting(pool, epochs):
    return int(pool.sh(f"ls {epochs} | grep -c job.runs || :"))


def test_killing_the_ingest_loses_and_doubles_nothing(pool, epochs):
    count, owner = 3000, f"killed{pool.sh('date +%s').strip()}"
    pool.sh(shlex.join(["python3", "-c", COPIES, epochs, owner, str(count)]), stdin=SAMPLE.encode(), user="condor")
    for left in (count, count * 2 // 3):
        pool.wait("some progress", lambda left=left: waiting(pool, epochs) < left)
        pool.sh(f"kill -9 {pool.wait('the ingest', lambda: pool.attempt(f'pgrep -u condor -of {INGEST!r}').stdout)}")
    pool.wait("an empty folder", lambda: not waiting(pool, epochs))
    (total,) = qacct(pool, f"-o {owner}")
    assert (total["Runs"], total["NetworkIn"]) == (count, count * 5006080)


def test_a_full_disk_delays_ingest_and_export_and_a_torn_file_is_named(pool, epochs):
    mount = "mkdir -p /mnt/small; mount -t tmpfs -o size=16m,mode=755,uid=$(id -u condor) small /mnt/small"
    knobs = "DOCKER_NET_AP_LEDGER = /mnt/small/ledger\nDOCKER_NET_EXPORT_DIR = /mnt/small/shared"
    with (
        pool.changed(f"{mount}; install -d -o condor /mnt/small/shared", "umount -l /mnt/small"),
        pool.configured(knobs, setup=True),
    ):
        job = pool.submit(get(2 * MB) + PAUSE)
        job.scratch()
        pool.wait("both exports", lambda: len(pool.sh("ls /mnt/small/shared").split()) == 2)
        pool.attempt("cat /dev/zero >/mnt/small/filler")
        job.resume()
        history = job.succeeded()
        pool.wait("the ingest to say so", lambda: "/mnt/small/ledger" in told(pool))
        assert "/mnt/small/ledger" in pool.attempt("condor_docker_net doctor").stdout
        pool.wait("the node to say so", lambda: "No space left" in pool.attempt("condor_docker_net status").stderr)
        assert "EPOCH" in pool.sh(f"cat {epochs}/*job.runs.{job.id}.ads")
        assert "not found" in pool.attempt(f"condor_qacct -j {job.id}", user="bob").stderr
        pool.sh("rm /mnt/small/filler")
        (run,) = settled(pool, job)
        assert run["NetworkIn"] == history["NetworkIn"]
        pool.wait("the ad's export", lambda: qacct(pool, f"-f /mnt/small/shared -j {job.id}") == [run])

        pool.write(f"{epochs}/job.runs.999999.0.ads", SAMPLE[:-200], user="condor")
        pool.write(f"{epochs}/notes.txt", "not an ad\n")
        torn = pool.sh("cd /mnt/small/shared/*-ep-*; head -c 99 $(ls | head -1) >../torn.jsonl.gz; cd ..; pwd").strip()
        names = ("job.runs.999999.0.ads", "notes.txt", f"{torn}/torn.jsonl.gz")
        log = "cat $(condor_config_val LOG)/DockerNetIngestLog"
        pool.wait("the log", lambda: all(f"set aside {name}" in pool.sh(log) for name in names))
        assert pool.sh(f"cat {epochs}/set-aside/job.runs.999999.0.ads") == SAMPLE[:-200]
        findings = json.loads(pool.attempt("condor_docker_net doctor --json").stdout)
        assert sum("set aside" in finding["text"] for finding in findings) == 2
        pool.sh(f"rm -r {epochs}/set-aside")


def test_a_run_that_outlives_the_schedd_is_one_run(pool):
    """HTCondor counts the shadow that reconnects in NumShadowStarts."""
    job = pool.submit(get(2 * MB) + PAUSE + get(3 * MB))
    job.received(2 * MB)
    pool.sh("kill -9 $(pgrep -x condor_schedd) $(pgrep -x condor_shadow)")
    pool.sh("condor_on -schedd")
    reconnected = "condor_q -allusers -af NumJobReconnects"
    pool.wait("the reconnection", lambda: pool.attempt(reconnected).stdout.strip() == "1")
    job.resume()
    assert job.succeeded()["NumShadowStarts"] == 2
    (run,) = settled(pool, job)
    assert_carried(run["NetworkIn"], 5 * MB)
    assert (run["DockerNetRun"], run["ExitCode"]) == (1, 0)


def test_final_totals_that_went_to_a_dying_shadow_reach_the_next(pool):
    """The starter sends each delayed update once, whether or not the shadow lives to store it."""
    pool.write("/tmp/post.sh", "touch ended; while [ ! -e go ]; do sleep 0.2; done")
    options = {"should_transfer_files": "no", "my_PostCmd": '"/bin/sh"', "my_PostArguments": '"/tmp/post.sh"'}
    quiet = "STARTER_INITIAL_UPDATE_INTERVAL = 300\nSTARTER_UPDATE_INTERVAL = 300"
    with pool.configured(f"{quiet}\nSTARTER_ALLOW_JOB_PRE_AND_POST_CMD = true"):
        job = pool.submit(get(5 * MB), **options)
        pool.wait("the job's own PostCmd", lambda: not pool.attempt(f"test -e {job.folder}/ended").returncode)
        with pool.changed(
            "pkill -STOP -x condor_shadow", "kill -9 $(pgrep -x condor_schedd) $(pgrep -x condor_shadow)"
        ):
            pool.sh(f"touch {job.folder}/go")
            pool.wait("the last update", lambda: pool.sh("ss -Htnp | awk '/condor_shadow/ && $2 > 500'"))
            pool.sh("sleep 3")  # condor_master would take 10 s to start a schedd again
        pool.sh("condor_on -schedd")
        pool.wait("the schedd", lambda: not pool.attempt("condor_q").returncode)
        ad = job.succeeded()
    assert (ad.get("DockerNetState"), ad["NumJobReconnects"]) == ("final", 1)
    assert_carried(ad["NetworkIn"], 5 * MB)


def test_setup_starts_the_ingest_on_a_running_host_and_spares_the_sites_own_epoch_files(pool):
    pool.sh(f"rm {CONFIG_D}/99-condor_docker_net-ap.conf; condor_reconfig; install -d -o condor /tmp/theirs")
    pool.wait("the ingest to stop", lambda: pool.attempt(f"pgrep -f '{INGEST}'").returncode)
    with pool.configured("JOB_EPOCH_HISTORY_DIR = /tmp/theirs", setup=True):
        job = pool.submit(get(MB))
        (run,) = settled(pool, job)
        assert run["ExitCode"] == 0 and "*** EPOCH" in pool.sh(f"cat /tmp/theirs/job.runs.{job.id}.ads")
