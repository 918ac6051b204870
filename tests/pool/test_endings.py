"""However a run ends, it has one exact record, and the job loses nothing."""

import hashlib

import pytest
from harness import MB, PAUSE, MiB, assert_carried, both_universes, get, put, python, spike, write_direct
from jobs import IDLE

WORK = get(20 * MB) + put(5 * MB) + write_direct(20) + spike(100)


def assert_exact(pool, ad, record):
    assert ad["DockerNetState"] == "final"
    assert_carried(ad["NetworkIn"], 20 * MB)
    assert_carried(ad["NetworkOut"], 5 * MB)
    assert 20 * MiB <= ad["BlkioWriteBytes"] <= 21 * MiB
    pool.assert_peak(ad, 100 * MiB, 140 * MiB)
    assert (record["network_in"], record["write_bytes"]) == (ad["NetworkIn"], ad["BlkioWriteBytes"])


@both_universes
def test_a_job_that_dies_of_a_signal(pool, universe):
    job = pool.submit(WORK + "kill -9 $$", universe)
    ad = job.ended()
    assert (ad["ExitBySignal"], ad["ExitSignal"]) == (True, 9)
    assert_exact(pool, ad, *job.records())


@both_universes
def test_removed_held_and_vacated_jobs(pool, universe):
    """With live updates an hour apart, only the final reading can have the totals."""
    with pool.configured("DOCKER_NET_UPDATE_INTERVAL = 60 min"):
        jobs = pool.submit(PAUSE + WORK + PAUSE, universe, count=4, requirements="NumJobStarts == 0")
        for job in jobs:
            job.resume()
        for job in jobs:
            job.scratch()
        removed, held, vacated, fast = jobs
        pool.sh(f"condor_rm {removed.id}; condor_hold {held.id}", user="alice")
        pool.sh(f"condor_vacate_job {vacated.id}; condor_vacate_job -fast {fast.id}", user="alice")
        assert_exact(pool, removed.ended(), *removed.records())
        assert_exact(pool, held.wait("final totals", is_final, held_is_fine=True), *held.records())
        for job in (vacated, fast):
            assert_exact(pool, job.wait("idle again", lambda ad: ad["JobStatus"] == IDLE), *job.records())


def is_final(ad):
    return ad.get("DockerNetState") == "final"


@both_universes
def test_exit_status_and_a_large_output_arrive_intact(pool, universe):
    job = pool.submit(get(20 * MB) + f"busybox yes 0123456 | busybox head -c {200 * MB} >big; exit 42", universe)
    ad = job.ended()
    assert (ad["ExitCode"], ad["DockerNetState"]) == (42, "final")
    assert_carried(ad["NetworkIn"], 20 * MB)
    assert ad["NetworkOut"] < MB  # HTCondor's own transfer is not the job's traffic
    digest = pool.sh(f"sha256sum {job.folder}/big; rm {job.folder}/big").split()[0]
    assert digest == hashlib.sha256(b"0123456\n" * (25 * MB)).hexdigest()


@both_universes
def test_an_evicted_job_has_this_runs_totals_and_the_sum(pool, universe):
    job = pool.submit(get(10 * MB) + write_direct(5) + PAUSE, universe)
    job.scratch()
    pool.sh(f"condor_vacate_job {job.id}")
    job.wait("a second run", lambda ad: ad.get("DockerNetRun") == 2)
    job.resume()
    ad = job.succeeded()
    first, second = job.records(2)
    assert_carried(ad["NetworkIn"], 10 * MB)
    assert (first["run_number"], second["run_number"]) == (1, 2)
    assert ad["CumulativeNetworkIn"] == first["network_in"] + second["network_in"]
    assert_carried(ad["CumulativeNetworkIn"], 20 * MB)
    assert 10 * MiB <= ad["CumulativeBlkioWriteBytes"] <= 11 * MiB


@pytest.mark.core
@both_universes
def test_restarts_from_a_checkpoint_are_one_run(pool, universe):
    job = pool.submit(
        get(10 * MB) + write_direct(5) + 'echo >>steps; test "$(busybox wc -l <steps)" = 3 || exit 85',
        universe,
        checkpoint_exit_code=85,
        transfer_checkpoint_files="steps",
    )
    ad = job.succeeded()
    assert_carried(ad["NetworkIn"], 30 * MB)
    assert 15 * MiB <= ad["BlkioWriteBytes"] <= 16 * MiB
    assert ad["CumulativeNetworkIn"] == ad["NetworkIn"] == job.records()[0]["network_in"]


@pytest.mark.parametrize("universe", ["docker", pytest.param("vanilla", marks=pytest.mark.vm)])
def test_a_job_killed_for_memory_has_an_exact_record(pool, universe):
    job = pool.submit(get(10 * MB) + "exec " + spike(1000), universe, request_memory=128)
    assert "memory" in job.held()["HoldReason"]
    (record,) = job.records()
    assert_carried(record["network_in"], 10 * MB)
    assert record["memory_peak"] >= 120 * MiB


@pytest.mark.slow
def test_a_missing_image_is_held_as_ever_and_has_a_record(pool):
    job = pool.submit("true", "docker", docker_image="localhost:1/absent")
    assert "absent" in job.held()["HoldReason"]
    (record,) = job.records()
    assert record["network_in"] is None and "did not start" in record["gaps"]


def test_what_a_job_sent_just_before_its_exit_is_delivered(pool):
    size = 1_000_001
    ad = pool.run(
        python(f"""
import os, socket
os.sched_setaffinity(0, [0])  # as harness.put does, or packets overtake and some go twice
s = socket.create_connection(("192.0.2.2", 5001))
s.sendall(b"slow {size}\\n" + bytes({size}))""")
    )
    assert_carried(ad["NetworkOut"], size)
    report = pool.wait("the far host", lambda: pool.attempt(f"cat /tmp/slow-{size} && rm /tmp/slow-{size}").stdout)
    assert int(report) == size


def test_a_hundred_jobs_leave_nothing_behind(pool):
    def descriptors():
        return int(pool.sh(f"ls /proc/{pool.daemon_pid()}/fd | wc -l"))

    pool.run("true", "docker")  # the first one makes our Docker network
    pool.run("true")  # and this one has the daemon open the node's sysctls
    pool.empty()
    before, daemon, open_before = pool.inventory(), pool.daemon_pid(), min(descriptors() for _ in range(5))
    clusters = [pool.submit(get(MB), count=70), pool.submit(get(MB), "docker", count=30)]
    pool.wait("all to end", lambda: not pool.sh("condor_q -allusers -af ClusterId"), seconds=4 * pool.patience)
    for jobs in clusters:
        ads = pool.ads(f"condor_history {jobs[0].cluster}")
        assert len(ads) == len(pool.ledger(f"cluster = {jobs[0].cluster}")) == len(jobs)
        for ad in ads:
            assert (ad["ExitCode"], ad["DockerNetState"], ad["NumShadowStarts"]) == (0, "final", 1)
            assert_carried(ad["NetworkIn"], MB)
    pool.assert_as_before(before)
    assert pool.daemon_pid() == daemon
    pool.wait(f"{open_before} descriptors, not {descriptors()}", lambda: descriptors() <= open_before)
