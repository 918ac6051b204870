"""One fault stays one fault: it costs no other job, no other sink and no later sample anything."""

import contextlib
import json
import shlex

import pytest
from harness import CONFIG_D, LEDGER, MB, PAUSE, assert_carried, get, put

pytestmark = pytest.mark.faults

IMAGE = "sandbox/busybox"
JOURNAL = "/run/condor_docker_net/journal"
WITH_DOCKER = {"environment": "PATH=/usr/bin"}


@pytest.fixture
def containers(pool):
    member = pool.changed("gpasswd -a alice docker", "gpasswd -d alice docker")
    with member, pool.configured("DOCKER_NET_CONTAINERS = true"):
        before = pool.inventory()
        yield
        pool.empty()
        pool.assert_as_before(before)
        assert pool.sh("docker ps -aq") == ""


def warnings(pool):
    findings = json.loads(pool.attempt("condor_docker_net doctor --json").stdout)
    return [finding["text"] for finding in findings if (finding["check"], finding["level"]) == ("daemon", "warning")]


@contextlib.contextmanager
def daemon_log(pool):
    """Yields a function that returns what the daemon has logged since."""
    command = "journalctl -u condor_docker_net -o cat" if pool.is_vm else "cat /var/log/condor_docker_net/daemon.log"
    seen = len(pool.sh(command))
    yield lambda: pool.sh(command)[seen:]


@pytest.fixture
def twelve_slots(pool):
    with pool.restarted_with("NUM_CPUS = 12"):
        yield


def test_ten_jobs_with_containers_end_together_and_no_other_job_waits(pool, twelve_slots, containers):
    """While dockerd is stopped, all ten are stuck in their teardown, with more threads than a fixed pool had."""
    jobs = pool.submit(f"docker run -d {IMAGE} sleep 999\n{get(MB)}{PAUSE}", count=10, **WITH_DOCKER)
    pauses = " ".join(f"{job.scratch()}/paused" for job in jobs)
    with daemon_log(pool) as news:
        with pool.changed("pkill -STOP -x dockerd", "pkill -CONT -x dockerd"):
            pool.sh(f"rm {pauses}")
            pool.wait("their teardown", lambda: pool.sh(f"grep -l STOPPING {JOURNAL}/* | wc -l") == "10\n")
            assert_carried(pool.run(get(MB), user="bob")["NetworkIn"], MB)
            assert pool.sh(f"grep -l STOPPING {JOURNAL}/* | wc -l") == "10\n"
        for job in jobs:
            ad = job.succeeded()
            assert_carried(ad["NetworkIn"], MB)
            assert ad["DockerNetState"] == "final"
        pool.empty()
        assert "ERROR" not in news()  # as a call to dockerd that has timed out would be


def test_one_job_runs_twenty_containers_at_once(pool, containers):
    one = f"docker run --rm {IMAGE} sh -ec {shlex.quote(get(MB) + 'echo done')}"
    with daemon_log(pool) as news:
        job = pool.submit(f"for n in $(seq 20); do {one} & done; wait", request_memory=2048, **WITH_DOCKER)
        ad = job.succeeded()
        assert job.output() == "done\n" * 20 and "ERROR" not in news(), str(job)
    assert_carried(ad["AdoptedNetworkIn"], 20 * MB)


def test_a_user_in_hundreds_of_groups_can_use_docker(pool, containers):
    add = "for n in $(seq 300); do echo many$n:x:$((20000 + n)):alice; done >>/etc/group"
    with pool.changed(add, "sed -i '/^many[0-9]*:/d' /etc/group"):
        job = pool.submit(f"id -G | wc -w; docker run --rm {IMAGE} echo ran", **WITH_DOCKER)
        job.succeeded()
    count, said = job.output().split()
    assert int(count) > 300 and said == "ran"


def test_no_ad_waits_for_a_locked_ledger_and_the_records_follow(pool):
    hold = f"import sqlite3, time; d = sqlite3.connect('{LEDGER}'); d.execute('BEGIN IMMEDIATE'); time.sleep(600)"
    with pool.background(f"python3 -c {shlex.quote(hold)}"):
        jobs = pool.submit(get(MB), count=30)
        for job in jobs:
            ad = job.succeeded()
            assert_carried(ad["NetworkIn"], MB)
            assert ad["DockerNetState"] == "final"
        assert any("database is locked" in text for text in warnings(pool))
        assert len(pool.ledger(f"cluster = {jobs[0].cluster}")) < 30
    for job in jobs:
        assert_carried(job.records()[0]["network_in"], MB)
    pool.wait("the warning to go", lambda: not warnings(pool))


def test_sampling_and_final_totals_go_on_while_the_journals_file_system_is_full(pool):
    with pool.changed(f"mount -t tmpfs -o size=256k,mode=700 tmpfs {JOURNAL}", f"umount {JOURNAL}"):
        ending, lasting = (pool.submit(get(MB) + PAUSE + get(20 * MB) + rest) for rest in ("", PAUSE + put(MB)))
        for job in (ending, lasting):
            job.received(MB)
        pool.wait("a full file system", lambda: pool.attempt(f"cat /dev/zero >>{JOURNAL}/filler") and warnings(pool))
        assert JOURNAL in warnings(pool)[0] and "No space left" in warnings(pool)[0]
        for job in (ending, lasting):
            job.resume()
        lasting.received(21 * MB)
        ad = ending.succeeded()
        assert_carried(ad["NetworkIn"], 21 * MB)
        assert ad["DockerNetState"] == "final" and ending.records()[0]["network_in"] == ad["NetworkIn"]
        pool.sh(f"rm {JOURNAL}/filler")
        saved = f"grep -l '\"network_in\": 21[0-9]\\{{6\\}}' {JOURNAL}/{lasting.journal()['id']}.json"
        pool.wait("the journal to catch up", lambda: pool.attempt(saved).stdout)
        pool.kill_daemon()
        lasting.resume()
        assert lasting.succeeded()["NetworkOut"] > MB
        pool.empty()


def test_a_configuration_file_that_is_missing_as_the_daemon_starts_is_tried_again(pool):
    include = f"touch /etc/condor/extra; echo 'include : /etc/condor/extra' >{CONFIG_D}/61-include"
    with pool.changed(include, f"rm {CONFIG_D}/61-include /etc/condor/extra"):
        with pool.changed("rm /etc/condor/extra", "touch /etc/condor/extra"):
            pool.kill_daemon()
            assert "/etc/condor/extra" in pool.sh("condor_docker_net status 2>&1")
        pool.wait_healthy()
        assert_carried(pool.run(get(MB))["NetworkIn"], MB)


def test_hooks_get_the_sites_knobs_while_the_configuration_is_being_read(pool):
    """An included command keeps the daemon's reading, and no other, waiting for a lock."""
    script = (
        "#!/bin/sh\\ngrep -q settings.dump /proc/$PPID/cmdline || exit 0\\n: >/tmp/reading; flock /tmp/gate true\\n"
    )
    slow = f"printf '{script}' >/tmp/slow; chmod 755 /tmp/slow; echo 'include command : /tmp/slow' >{CONFIG_D}/61-slow"
    with pool.changed(slow, f"rm {CONFIG_D}/61-slow /tmp/reading"), pool.background("flock -F /tmp/gate sleep 600"):
        pool.wait("the gate", lambda: pool.attempt("flock -n /tmp/gate true").returncode)
        pool.sh(f"kill -HUP {pool.daemon_pid()}")
        pool.wait("the reading", lambda: not pool.attempt("test -e /tmp/reading").returncode)
        assert "CHIRP_DELAYED_UPDATE_PREFIX" in pool.sh("python3 /opt/tests/ask.py site")
        assert pool.attempt("pgrep -f '[f]lock /tmp/gate true'").stdout
    pool.reconfig()


def test_debug_logging_follows_its_knob(pool):
    with daemon_log(pool) as news, pool.configured("DOCKER_NET_DEBUG = true"):
        job = pool.submit("true")
        job.succeeded()
        pool.empty()
        phases = [line.split()[-1] for line in news().splitlines() if f"DEBUG job {job.id} is " in line]
    assert phases == ["STARTING", "RUNNING", "STOPPING", "MEASURED", "REPORTED", "RELEASED"]
    with daemon_log(pool) as news:
        pool.run("true")
        assert "DEBUG" not in news()
