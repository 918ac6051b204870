"""Crashes lose nothing: links stay, totals never fall, each run has one record, and nothing leaks."""

import pytest
from harness import DAEMON, LIBEXEC, MB, PAUSE, MiB, assert_carried, both_universes, get, python, write_direct

pytestmark = pytest.mark.faults

UNIVERSES = ("vanilla", "docker")


@pytest.fixture
def tidy_pool(pool):
    """Afterwards the node must be as it was before."""
    if "condor_docker_net" not in pool.sh("docker network ls"):
        pool.run("true", "docker")
    pool.empty()
    before = pool.inventory()
    yield pool
    pool.empty()
    pool.assert_as_before(before)


def paused_jobs(pool, **options):
    jobs = [pool.submit(get(5 * MB) + write_direct(5) + PAUSE + get(5 * MB), u, **options) for u in UNIVERSES]
    for job in jobs:
        job.scratch()
    return jobs


@pytest.mark.core
@pytest.mark.smoke
def test_jobs_and_their_connections_survive_the_daemon(tidy_pool):
    pool = tidy_pool
    connected = pool.submit(
        python(f"""
import os, socket, time
s = socket.create_connection(("192.0.2.2", 5001))
open("paused", "w").close()
while os.path.exists("paused"):
    time.sleep(0.1)
s.sendall(b"get {10 * MB}\\n")
assert len(s.makefile("rb").read()) == {10 * MB}""")
        + "/usr/libexec/condor/condor_chirp set_job_attr_delayed ChirpStillWorks 1"
    )
    jobs = [*paused_jobs(pool), connected]
    connected.scratch()
    pool.kill_daemon()
    assert len({entry["NetworkAddress"] for entry in pool.status()}) == {"nat": 3, "node": 2}[pool.mode]
    for job in jobs:
        job.resume()
        assert_carried(job.succeeded()["NetworkIn"], 10 * MB)
        assert job.records()[0]["gaps"] == pool.no_gaps


def test_a_job_that_ends_while_the_daemon_is_down_keeps_its_output_and_gets_its_record(tidy_pool):
    jobs = paused_jobs(tidy_pool)
    with tidy_pool.daemon_down():
        for job in jobs:
            job.resume()
        assert [job.succeeded()["DockerNetState"] for job in jobs] == ["running"] * 2
    for job in jobs:
        (record,) = job.records()
        assert_carried(record["network_in"], 10 * MB)
        assert 5 * MiB <= record["write_bytes"] <= 6 * MiB


@pytest.mark.parametrize("step", ["create", "start", "inspect"])
def test_the_daemon_may_die_before_any_docker_command(tidy_pool, step):
    pool = tidy_pool
    text = f'#!/bin/sh\ntest "$1" != {step} || pkill -9 -of "{DAEMON}"\nexec docker "$@"\n'
    pool.write("/usr/local/bin/fatal-docker", text, "755")
    sudoers = "echo 'condor,root ALL=NOPASSWD: /usr/local/bin/fatal-docker' >/etc/sudoers.d/test"
    with pool.changed(sudoers, "rm /etc/sudoers.d/test"), pool.configured("DOCKER = sudo /usr/local/bin/fatal-docker"):
        old = pool.daemon_pid()
        ad = pool.run(get(5 * MB) + write_direct(5), "docker")
        assert pool.daemon_pid() != old
    assert_carried(ad["NetworkIn"], 5 * MB)
    assert 5 * MiB <= ad["BlkioWriteBytes"] <= 6 * MiB and ad["NumShadowStarts"] == 1


def test_a_container_that_cannot_get_our_network_goes_back_to_idle(tidy_pool):
    """As when `docker network prune` runs between the starter's create and start."""
    pool = tidy_pool
    prune = 'test "$1" != start || ! rm /var/tmp/once/x 2>&- || docker network rm condor_docker_net >&-'
    pool.write("/usr/local/bin/pruning-docker", f'#!/bin/sh\n{prune}\nexec docker "$@"\n', "755")
    pool.sh("install -d -o condor /var/tmp/once; touch /var/tmp/once/x")
    with pool.configured("DOCKER = /usr/local/bin/pruning-docker"):
        ad = pool.run(get(MB), "docker")
    assert_carried(ad["NetworkIn"], MB)
    assert ad["NumShadowStarts"] == 2 and "NumHolds" not in ad
    pool.sh("docker container prune -f")


def test_a_wrapper_waits_for_the_daemon(tidy_pool):
    pool = tidy_pool
    job = pool.submit(get(5 * MB), deferral_time="(time() + 10)", deferral_prep_time=60, deferral_window=600)
    job.journal()
    with pool.daemon_down():
        pool.wait("the wrapper", lambda: pool.attempt(f"pgrep -f '{LIBEXEC}/[w]rapper'").stdout)
    assert_carried(job.succeeded()["NetworkIn"], 5 * MB)


@pytest.mark.core
def test_when_the_starter_is_killed_the_ledger_has_the_totals_and_the_job_is_gone(tidy_pool):
    pool = tidy_pool
    for job in paused_jobs(pool, requirements="NumJobStarts == 0"):
        pool.sh(f"pgrep -u alice -f job.sh; kill -9 {job.journal()['starter']}")
        (record,) = job.records()
        assert_carried(record["network_in"], 5 * MB)
        assert 5 * MiB <= record["write_bytes"] <= 6 * MiB
    assert not pool.attempt("pgrep -u alice -f job.sh").stdout
    if pool.kind == "23":  # whose startd can leave a killed starter's stopped container until its next start
        pool.wait("the container to stop", lambda: not pool.sh("docker ps -q"))
        pool.sh("docker container prune -f")


def test_a_rerun_says_that_the_sums_lack_the_end_of_a_killed_run(pool):
    """Without edits, since the node's record could otherwise reach the ad before the next run, and leave no gap."""
    with pool.configured("DOCKER_NET_EDIT_RATE = 0", setup=True):
        job = pool.submit(get(MB) + PAUSE, job_lease_duration=20)
        job.received(MB)
        pool.sh(f"kill -9 {job.journal()['starter']}")
        assert "the end of run 1" in job.wait("a second run", lambda ad: ad["DockerNetRun"] == 2)["DockerNetGaps"]


def test_when_the_startd_is_killed_each_run_has_its_record(tidy_pool):
    pool = tidy_pool
    jobs = paused_jobs(pool, requirements="NumJobStarts == 0", job_lease_duration=20)
    old = pool.machine()["DaemonStartTime"]
    pool.sh("pkill -9 -x condor_startd")
    for job in jobs:
        assert_carried(job.records()[0]["network_in"], 5 * MB)
    pool.wait("a new startd", lambda: pool.machine().get("DaemonStartTime", old) != old)
    pool.forget_dead_slots()


def test_when_dockerd_is_killed_each_run_has_its_record(tidy_pool):
    pool = tidy_pool
    vanilla, docker = paused_jobs(pool, requirements="NumJobStarts == 0")
    pool.sh("pkill -9 -x dockerd; sandbox-service start docker")
    assert_carried(docker.records()[0]["network_in"], 5 * MB)
    vanilla.resume()
    assert_carried(vanilla.succeeded()["NetworkIn"], 10 * MB)
    assert_carried(pool.run(get(MB), "docker")["NetworkIn"], MB)


@both_universes
def test_a_deleted_interface_is_named_and_totals_do_not_fall(tidy_pool, universe):
    job = tidy_pool.submit(get(5 * MB) + PAUSE, universe)
    job.received(5 * MB)
    tidy_pool.sh(f"ip link delete {tidy_pool.status()[0]['Interface']}")
    job.resume()
    ad = job.succeeded()
    assert_carried(ad["NetworkIn"], 5 * MB)
    assert "interface was deleted" in ad["DockerNetGaps"]


def test_records_wait_while_the_ledgers_disk_is_full(pool):
    ledger = "/mnt/ledger.sqlite"
    with pool.changed("mount -t tmpfs -o size=1m tmpfs /mnt", "umount /mnt"):
        with pool.configured(f"DOCKER_NET_LEDGER = {ledger}"):
            pool.run(get(MB))
            pool.attempt("cat /dev/zero >/mnt/filler")
            assert_carried(pool.run(get(2 * MB))["NetworkIn"], 2 * MB)
            assert f"cannot write the ledger {ledger}" in pool.sh("condor_docker_net doctor")
            pool.kill_daemon()
            pool.sh("rm /mnt/filler")
            pool.wait("the second record", lambda: len(pool.ledger(path=ledger)) == 2)
            pool.empty()
        assert [row["network_in"] // MB for row in pool.ledger(path=ledger)] == [1, 2]
        check = f"import sqlite3; print(sqlite3.connect('{ledger}').execute('PRAGMA integrity_check').fetchall())"
        assert pool.sh(python(check)) == "[('ok',)]\n"


@pytest.mark.vm
def test_after_a_power_cut_each_run_has_a_record_of_its_last_sample(pool):
    jobs = paused_jobs(pool, requirements="NumJobStarts == 0", job_lease_duration=20)
    sampled = f"network_in >= {5 * MB}"
    pool.wait("both samples on disk", lambda: len(pool.ledger(sampled, table="open_runs")) == 2)
    pool.power_cycle()
    for job in jobs:
        (record,) = job.records()
        assert_carried(record["network_in"], 5 * MB)
        assert "node restarted" in record["gaps"]
    assert_carried(pool.run(get(MB), "docker")["NetworkIn"], MB)
