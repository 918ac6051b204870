"""When the node cannot count, it says why, and no job suffers or runs uncounted."""

import contextlib
import json

import pytest
from harness import CONFIG_D, LIBEXEC, MB, PAUSE, assert_carried, get
from ways import assert_waiting

from condor_docker_net.install.dropins import REMOVAL, REMOVAL_NAME


@pytest.mark.core
@pytest.mark.smoke
def test_doctor_is_content_and_setup_is_safe_to_repeat(pool):
    findings = json.loads(pool.sh("condor_docker_net doctor --json"))
    assert {"files", "knobs", "cgroups", "namespaces", "network", "docker", "daemon"} <= {f["check"] for f in findings}
    assert all(f["level"] == "ok" or pool.is_known(f["text"]) for f in findings), findings
    assert pool.machine()["DockerNetVersion"] == pool.sh("condor_docker_net --version").split()[1]
    job = pool.submit(get(MB) + PAUSE + get(MB))
    job.scratch()
    assert "wrote" not in pool.sh("condor_docker_net setup")
    job.resume()
    assert_carried(job.succeeded()["NetworkIn"], 2 * MB)


def test_doctor_names_a_damaged_installation_and_setup_mends_it(pool):
    with pool.changed(f"rm {LIBEXEC}/finish", "condor_docker_net setup"):
        done = pool.attempt("condor_docker_net doctor")
        assert done.returncode == 1 and f"{LIBEXEC}/finish" in done.stdout and "setup" in done.stdout
    pool.sh("condor_docker_net doctor")


def test_a_bad_knob_is_named_everywhere_and_jobs_wait(pool):
    with pool.configured("DOCKER_NET_SUBNET = 10.300.0.0/16"):
        pool.wait_problem("DOCKER_NET_SUBNET")
        for command in ("doctor", "setup", "setup --dry-run"):
            done = pool.attempt(f"condor_docker_net {command}")
            assert done.returncode == 1 and "DOCKER_NET_SUBNET = 10.300.0.0/16" in done.stdout + done.stderr
        job = pool.submit(get(MB))
        assert_waiting(pool, job)
    assert_carried(job.succeeded()["NetworkIn"], MB)


def test_condor_reconfig_applies_knobs_as_people_type_them(pool):
    text = "docker_net_subnet =  10.77.0.9 / 24 \r\nDocker_Net_Mtu = 1,400\r\nDOCKER_NET_SUBNETT = 1\r"
    with pool.changed(f"printf '{text}\n' >/etc/condor/config.d/61-typed", "rm /etc/condor/config.d/61-typed"):
        pool.sh("condor_reconfig")
        pool.wait(
            "the daemon's warning", lambda: "mean DOCKER_NET_SUBNET?" in pool.attempt("condor_docker_net status").stderr
        )
        job = pool.submit("ip link show eth0")
        assert job.succeeded()["NetworkAddress"].startswith("10.77.0.") and "mtu 1400" in job.output()
    pool.reconfig()


def test_a_syntax_error_in_the_configuration_does_not_stop_the_daemon(pool):
    daemon = pool.daemon_pid()
    with pool.changed("echo 'what is this' >/etc/condor/config.d/61-bad", "rm /etc/condor/config.d/61-bad"):
        pool.sh(f"kill -HUP {daemon}")
        pool.wait("the complaint", lambda: "61-bad" in pool.attempt("condor_docker_net status").stderr)
    pool.reconfig()
    pool.wait_healthy()
    assert pool.daemon_pid() == daemon


@pytest.mark.core
def test_with_the_daemon_down_jobs_wait_and_local_ones_run(pool):
    with pool.daemon_down():
        pool.wait_problem("does not answer")
        jobs = [pool.submit(get(MB), universe) for universe in ("vanilla", "docker")]
        for universe in ("local", "scheduler"):
            assert "NetworkIn" not in pool.run(get(MB), universe, should_transfer_files=None)
        assert_waiting(pool, *jobs)
        assert "does not answer" in pool.attempt("condor_docker_net doctor").stdout
    for job in jobs:
        assert_carried(job.succeeded()["NetworkIn"], MB)


@contextlib.contextmanager
def health_frozen(pool):
    """Stop the cron job while its last word is that the node is healthy. It may still be telling of a past problem."""
    stop, resume = (f"pkill -{name} -f '{LIBEXEC}/[c]ron'" for name in ("STOP", "CONT"))
    startd = '-direct "$(head -1 "$(condor_config_val STARTD_ADDRESS_FILE)")"'

    def is_frozen():
        if not pool.attempt(stop).returncode:
            said = [pool.attempt(f"condor_status {whom} -af DockerNetAcceptsJobs").stdout for whom in (startd, "")]
            if all({*text.split()} == {"true"} for text in said):
                return True
        pool.attempt(resume)
        return False

    try:
        pool.wait("a healthy ad that stays", is_frozen)
        yield
    finally:
        pool.attempt(resume)


@pytest.mark.faults
def test_a_job_that_matched_before_the_outage_was_known_goes_back_to_idle(pool):
    with health_frozen(pool), pool.daemon_down():
        jobs = [pool.submit(get(MB), universe) for universe in ("vanilla", "docker")]
        for job in jobs:
            pool.wait("the refusal", lambda job=job: "does not answer" in pool.sh(f"cat {job.folder}/log"))
            assert job.ad().get("NumJobStarts", 0) == 0
    for job in jobs:
        ad = job.succeeded()
        assert_carried(ad["NetworkIn"], MB)
        assert "NumHolds" not in ad


@pytest.mark.faults
def test_the_admin_may_prefer_running_jobs_uncounted(pool):
    with pool.configured("DOCKER_NET_ON_FAILURE = Run", setup=True), pool.daemon_down():
        jobs = [pool.submit(get(MB), universe) for universe in ("vanilla", "docker")]
        for ad in (job.succeeded() for job in jobs):
            assert ad.get("NetworkIn") is None and "does not answer" in ad["DockerNetGaps"]


@pytest.mark.slow
def test_a_subnet_that_overlaps_a_route_is_named(pool):
    route = "198.18.4.0/24 via 192.0.2.2"
    with pool.changed(f"ip route add {route}", f"ip route del {route}"):
        pool.wait_problem("overlaps the route to 198.18.4.0/24")
        assert "DOCKER_NET_SUBNET" in pool.attempt("condor_docker_net doctor").stdout
        assert_waiting(pool, job := pool.submit(get(MB)))
    assert_carried(job.succeeded()["NetworkIn"], MB)


@pytest.mark.slow
def test_when_addresses_run_out_jobs_take_turns(pool):
    with pool.configured("DOCKER_NET_SUBNET = 198.19.0.0/30"):
        first = pool.submit(get(MB) + PAUSE, count=2)
        for job in first:
            job.scratch()
        pool.wait_problem("has no free address")
        assert_waiting(pool, late := pool.submit(get(MB), "docker"))
        for job in first:
            job.resume()
        for job in (*first, late):
            assert_carried(job.succeeded()["NetworkIn"], MB)


@pytest.mark.faults
def test_a_job_that_loses_the_race_for_the_last_address_is_not_held(pool):
    with pool.configured("DOCKER_NET_SUBNET = 198.19.0.0/30"):
        for job in pool.submit(get(MB) + "sleep 2", count=4):
            ad = job.succeeded()
            assert_carried(ad["NetworkIn"], MB)
            assert "NumHolds" not in ad


@pytest.mark.faults
def test_a_docker_job_that_we_cannot_connect_goes_back_to_idle(pool):
    squat = (
        "docker network rm --force condor_docker_net; docker network create --subnet 198.19.9.0/24 condor_docker_net"
    )
    with pool.changed(squat, "docker network rm --force condor_docker_net"):
        job = pool.submit(get(MB), "docker")
        pool.wait_problem("remove that network")
    ad = job.succeeded()
    assert_carried(ad["NetworkIn"], MB)
    assert "NumHolds" not in ad and ad["NumShadowStarts"] > 1
    pool.sh("docker container prune -f")


@pytest.mark.parametrize(
    ("name", "text", "knob"),
    [
        ("60-test", "SLOT_TYPE_1.USER_JOB_WRAPPER = /bin/env", "SLOT_TYPE_1.USER_JOB_WRAPPER"),
        ("zz-test", "START = true", "START"),
    ],
)
def test_setup_refuses_by_name_what_it_cannot_preserve(pool, name, text, knob):
    with pool.configured(text, name=name):
        done = pool.attempt("condor_docker_net setup")
        assert done.returncode == 1 and f": {knob} " in done.stderr
        pool.wait_problem(knob)


def assert_unmatched(pool, *jobs):
    assert_waiting(pool, *jobs)
    assert [job.ad().get("NumShadowStarts", 0) for job in jobs] == [0] * len(jobs)


def wait_for_start(pool, text):
    pool.sh("condor_reconfig")
    starts = "condor_status -constraint 'DynamicSlot =!= true' -af:r Start"
    pool.wait(f"{text} in START", lambda: {text in line for line in pool.sh(starts).splitlines()} == {True})


NOT_BOB = 'TARGET.Owner != "bob"'
ALSO_ON_23 = [pytest.mark.core, pytest.mark.slow]


@contextlib.contextmanager
def site_start(pool, name, text):
    """The site's own START, which keeps bob out."""
    try:
        with pool.configured(text.format(NOT_BOB), name=name):
            wait_for_start(pool, NOT_BOB)
            yield
    finally:
        wait_for_start(pool, "DockerNet")


@pytest.fixture
def slots(request, pool):
    """HTCondor 23 gives the two kinds different Requirements."""
    static = "SLOT_TYPE_1 = cpus=1\nSLOT_TYPE_1_PARTITIONABLE = false\nNUM_SLOTS_TYPE_1 = 2"
    with pool.restarted_with(static) if request.param == "static" else contextlib.nullcontext():
        yield


def test_no_job_matches_while_a_later_file_replaces_start(pool):
    with site_start(pool, "zz-test", "START = {}"):
        pool.wait_problem("START is set after")
        assert_unmatched(pool, job := pool.submit(get(MB)))
    assert job.succeeded()["NumShadowStarts"] == 1


@pytest.mark.parametrize(
    ("slots", "name", "text"),
    [
        pytest.param("partitionable", "60-test", "SLOT_TYPE_1_START = {}", id="type", marks=ALSO_ON_23),
        pytest.param("static", "zz-test", "SLOT_TYPE_1_START = {}", id="static", marks=ALSO_ON_23),
        pytest.param("partitionable", "60-test", "STARTD.START = {}", id="startd"),
        pytest.param("partitionable", "zz-test", "SLOT_TYPE_1_START = true\nSTARTD.SLOT_TYPE_1_START = {}", id="both"),
        pytest.param("partitionable", "zz-test", "STARTD.START = {}\nSLOT_REQUIREMENTS_CLAUSES =", id="no-clauses"),
    ],
    indirect=["slots"],
)
def test_a_slot_with_its_own_start_matches_only_jobs_that_the_node_will_take(pool, slots, name, text):
    with site_start(pool, name, text):
        unwanted = pool.submit("true", user="bob")
        unserved = pool.submit("true", my_RequestedVLAN=10)
        with pool.daemon_down():
            pool.wait_problem("does not answer")
            assert_unmatched(pool, job := pool.submit(get(MB)))
        ad = job.succeeded()
        assert_carried(ad["NetworkIn"], MB)
        assert ad["NumShadowStarts"] == 1
        assert_unmatched(pool, unwanted, unserved)
        pool.empty()


@pytest.mark.parametrize("slots", ["partitionable", "static"], indirect=True)
def test_a_removal_closes_a_slot_with_its_own_start(pool, slots):
    with site_start(pool, "zz-test", "SLOT_TYPE_1_START = {}"):
        with pool.changed("true", f"rm {CONFIG_D}/{REMOVAL_NAME}; condor_reconfig"):
            pool.write(f"{CONFIG_D}/{REMOVAL_NAME}", REMOVAL)
            pool.sh("condor_reconfig")
            pool.wait("the closed node", lambda: pool.machine().get("DockerNetRemoving"))
            assert_unmatched(pool, job := pool.submit("true"))
        assert job.succeeded()["NumShadowStarts"] == 1


def test_the_gate_does_not_open_a_drained_slot(pool):
    with site_start(pool, "zz-test", "STARTD.START = {}\nSLOT_REQUIREMENTS_CLAUSES ="):
        machine = pool.machine()["Name"]
        with pool.changed(f"condor_drain {machine}", f"condor_drain -cancel {machine}"):
            pool.wait("the draining", lambda: pool.machine()["State"] == "Drained")
            assert set(pool.sh("condor_status -af:r Requirements").split()) == {"false"}
        pool.run("true")
