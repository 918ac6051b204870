"""The site does not notice the plugin."""

import pytest
from harness import (
    CONFIG_D,
    INGEST,
    LIBEXEC,
    MB,
    PAUSE,
    MiB,
    assert_carried,
    get,
    spike,
    write_direct,
)

UNIVERSES = ("vanilla", "docker")
TRACE = "/var/local/trace"


@pytest.fixture
def trace(pool):
    """A file in which the site's scripts say that they ran."""
    with pool.changed(f"install -m 666 /dev/null {TRACE}", f"rm {TRACE}"):
        yield lambda: pool.sh(f"cat {TRACE}").splitlines()


def script(pool, name, text):
    pool.write(f"/usr/local/bin/{name}", f"#!/bin/sh\n{text}\n", "755")
    return f"/usr/local/bin/{name}"


def assert_both_counted(pool, **options):
    jobs = [pool.submit(get(5 * MB) + write_direct(5), universe, **options) for universe in UNIVERSES]
    for ad in (job.succeeded() for job in jobs):
        assert_carried(ad["NetworkIn"], 5 * MB)
        assert 5 * MiB <= ad["BlkioWriteBytes"] <= 6 * MiB
    return jobs


@pytest.mark.core
def test_the_sites_wrapper_and_sudo_docker_still_run(pool, trace):
    wrapper = script(pool, "site-wrapper", f'echo "wrapper $(busybox ip -o address show eth0)" >>{TRACE}; exec "$@"')
    docker = script(pool, "site-docker", f'echo "docker $1 $(id -un)" >>{TRACE}; exec docker "$@"')
    with (
        pool.changed(f"echo 'condor,root ALL=NOPASSWD: {docker}' >/etc/sudoers.d/test", "rm /etc/sudoers.d/test"),
        pool.configured(f"USER_JOB_WRAPPER = {wrapper}\nDOCKER = sudo {docker}", name="zz-after-ours"),
    ):
        assert_both_counted(pool)
    assert {"docker create root", "docker start root"} <= set(trace())
    assert [line for line in trace() if line.startswith("wrapper") and "198.18." in line]


@pytest.mark.slow
def test_the_sites_hooks_still_run_as_htcondor_would_choose_them(pool, trace):
    def hook(name, then=""):
        return script(pool, f"hook-{name}", f'echo {name} "$@" $(grep -c ^ClusterId) >>{TRACE}; {then}')

    text = f"""
STARTER_DEFAULT_JOB_HOOK_KEYWORD = SITE
SITE_HOOK_PREPARE_JOB = {hook("prepare", '''echo 'Arguments = "changed"' ''')}
SITE_HOOK_PREPARE_JOB_ARGS = one 'two three'
SITE_HOOK_PREPARE_JOB_BEFORE_TRANSFER = {hook("before")}
SITE_HOOK_UPDATE_JOB_INFO = {hook("update")}
PICKY_HOOK_PREPARE_JOB = {hook("picky", '''echo 'HookStatusMessage = "not today"'; exit 7''')}"""
    with pool.configured(text, setup=True):
        job = pool.submit('echo "$1"\n' + get(MB), arguments="original")
        assert_carried(job.succeeded()["NetworkIn"], MB)
        assert job.output() == "changed\n"
        assert set(trace()) == {"before 1", "prepare one two three 1", "update 1"}
        held = pool.submit("true", my_HookKeyword='"picky"').held()
        assert "not today" in held["HoldReason"] and held["HoldReasonSubCode"] == 7


@pytest.mark.core
def test_the_sites_exit_hook_runs_where_htcondor_can_and_doctor_warns_where_not(pool, trace):
    hook = script(pool, "hook-exit", f'echo "$1" >>{TRACE}')
    with pool.configured(f"STARTER_JOB_HOOK_KEYWORD = SITE\nSITE_HOOK_JOB_EXIT = {hook}", setup=True):
        assert ("SITE_HOOK_JOB_EXIT" in pool.sh("condor_docker_net doctor")) == (pool.kind != "23")
        if pool.kind == "23":
            assert_carried(pool.run(get(MB))["NetworkIn"], MB)
            assert trace() == ["exit"]


@pytest.mark.core
def test_a_users_own_precmd_and_postcmd_run_only_where_the_site_allows_them(pool, trace):
    note = script(pool, "note", f'echo "$@" $WORD >>{TRACE}')
    own = {
        "my_PreCmd": f'"{note}"',
        "my_PreArguments": '"pre"',
        "my_PostCmd": f'"{note}"',
        "my_PostArguments": "\"'it''s post' $x\"",
        "my_PostEnvironment": '"WORD=kept"',
        "my_DockerNetPrepared": "true",
    }
    if pool.kind != "23":  # which always allows them
        assert pool.run(get(MB), **own)["DockerNetState"] == "final"
        pool.run("true", "local", **own)
        assert trace() == []
    with pool.configured("STARTER_ALLOW_JOB_PRE_AND_POST_CMD = true"):
        ad = pool.run(get(MB), **own)
    assert trace() == ["pre", "it's post $x kept"]
    assert ad["DockerNetState"] == "final" and "PostCmd runs outside" in ad["DockerNetGaps"]


def test_the_sites_base_cgroup_and_docker_arguments_are_kept(pool):
    text = "BASE_CGROUP = site/jobs\nDOCKER_EXTRA_ARGUMENTS = --cgroup-parent /site/containers --network bridge -e A=b"
    with pool.configured(text):
        jobs = [pool.submit(PAUSE + get(MB), universe) for universe in UNIVERSES]
        for job, parent in zip(jobs, ("/site/jobs/job", "/site/containers/job"), strict=True):
            job.scratch()
            assert parent in job.journal()["cgroup"]
            job.resume()
            assert_carried(job.succeeded()["NetworkIn"], MB)


def test_totals_are_exact_where_htcondor_makes_v1_cgroups(pool):
    """It does so only if it finds the hierarchy cpu,cpuacct, which most v1 machines have."""
    if pool.attempt("test -d /sys/fs/cgroup/cpu && ! test -e /sys/fs/cgroup/cpu,cpuacct").returncode:
        pytest.skip("here it does so anyway")
    before = pool.inventory()
    with pool.changed("ln -s cpu /sys/fs/cgroup/cpu,cpuacct", "rm /sys/fs/cgroup/cpu,cpuacct"):
        job = pool.submit("grep :memory: /proc/self/cgroup\n" + write_direct(10) + spike(100))
        ad = job.succeeded()
    assert "slot1_" in job.output()
    assert 10 * MiB <= ad["BlkioWriteBytes"] <= 11 * MiB and ad["MemoryPeakBytes"] >= 100 * MiB
    pool.assert_as_before(before)


@pytest.mark.vm
def test_parents_compete_for_cpu_as_their_jobs_would(pool):
    for job in [pool.submit(PAUSE, universe, request_cpus=3) for universe in UNIVERSES]:
        job.scratch()
        assert pool.sh(f"cat /sys/fs/cgroup{job.journal()['cgroup']}/cpu.weight") == "300\n"


@pytest.mark.slow
def test_static_slots_slot_users_pid_namespaces_and_long_names(pool):
    text = f"""
NUM_SLOTS_TYPE_1 = 2
SLOT_TYPE_1 = cpus=1, memory=1024
SLOT_TYPE_1_PARTITIONABLE = false
STARTD_NAME = {"n" * 60}@{"h" * 60}.example.org
STARTER_ALLOW_RUNAS_OWNER = false
SLOT1_USER = bob
SLOT2_USER = bob
USE_PID_NAMESPACES = true"""
    with pool.restarted_with(text):
        vanilla, _ = assert_both_counted(pool)
        (record,) = vanilla.records()
        assert (record["owner"], record["uid"]) == ("alice", int(pool.sh("id -u bob")))
        assert "h" * 60 in record["slot"]
        job = pool.submit("echo $$")
        job.succeeded()
        assert int(job.output()) < 10


@pytest.mark.slow
def test_an_access_point_without_our_dropin_gets_chirp_attributes(pool):
    """The drop-in is kept from the schedd and its shadows, and the service that edits idle jobs is off."""
    no_service = [f"condor_{verb} -daemon CONDOR_QACCT_INGEST" for verb in ("off", "on")]
    text = "JOB_TRANSFORM_NAMES =\nSHADOW.CHIRP_DELAYED_UPDATE_PREFIX = Chirp*"
    with pool.configured(text, name="zz-after-ours", setup=True), pool.changed(*no_service):
        pool.wait("the service to stop", lambda: pool.attempt(f"pgrep -f '{INGEST}'").returncode)
        job = pool.submit(get(5 * MB) + PAUSE)
        job.scratch()
        pool.sh(f"condor_vacate_job {job.id}")
        job.wait("a second run", lambda ad: ad.get("ChirpDockerNetRun") == 2)
        job.resume()
        ad = job.succeeded()
    assert "NetworkIn" not in ad and ad["ChirpDockerNetState"] == "final"
    assert_carried(ad["ChirpNetworkIn"], 5 * MB)
    assert_carried(ad["ChirpCumulativeNetworkIn"], 10 * MB)


@pytest.mark.slow
def test_jobs_connect_whenever_forward_is_set_to_drop(pool):
    restart = "sandbox-service stop docker; iptables -P FORWARD ACCEPT; sandbox-service start docker; "
    with pool.changed(restart + "iptables -P FORWARD DROP", "iptables -P FORWARD ACCEPT"):  # after us
        assert_both_counted(pool)
        with pool.daemon_down():  # before us, and with a final reject
            pool.sh("iptables -F FORWARD; iptables -A FORWARD -j REJECT")
        try:
            assert_both_counted(pool)
        finally:
            pool.sh("iptables -D FORWARD -j REJECT; " + restart)


def _survives(pool, upheaval):
    jobs = [pool.submit(get(5 * MB) + PAUSE + get(5 * MB), universe) for universe in UNIVERSES]
    for job in jobs:
        job.received(5 * MB)
    pool.sh(upheaval)
    pool.wait("our rules", lambda: not pool.attempt("nft list table inet condor_docker_net").returncode)
    for job in jobs:
        assert job.ad()["NetworkIn"] >= 5 * MB
        job.resume()
        assert_carried(job.succeeded()["NetworkIn"], 10 * MB)


def test_our_rules_come_back_after_a_flush(pool):
    with pool.changed("true", "sandbox-service stop docker; sandbox-service start docker"):  # for Docker's rules
        _survives(pool, "nft flush ruleset")


@pytest.mark.vm
def test_jobs_connect_under_firewalld_and_through_its_reload(pool):
    with pool.changed("systemctl start firewalld; firewall-cmd --state", "systemctl stop firewalld"):
        _survives(pool, "firewall-cmd --reload")


@pytest.mark.faults
def test_running_jobs_finish_with_their_output_after_a_removal(pool):
    """By hand, not with `setup --remove`. A starter keeps its DOCKER, so the hooks must stay for a Docker job."""
    jobs = [pool.submit(PAUSE + get(MB) + "echo done >result; exit 5", universe) for universe in UNIVERSES]
    for job in jobs:
        job.scratch()
    package = "$(find /opt/condor_docker_net -path '*/site-packages' -type d)/condor_docker_net"
    try:
        pool.sh(f"rm {CONFIG_D}/99-condor_docker_net-*; condor_reconfig")
        pool.wait("the startd to forget us", lambda: "DockerNet" not in str(pool.machine()["Start"]))
        pool.sh(f"mv {package} /root/package")
        vanilla, docker = jobs
        docker.resume()
        pool.wait("dockerd to give up on our driver", lambda: pool.attempt("pgrep -f 'docker [s]tart'").returncode)
        docker.ended()
        pool.sh(f"rm -r {LIBEXEC}")
        vanilla.resume()
        for job in jobs:
            assert job.ended()["ExitCode"] == 5
            assert pool.sh(f"cat {job.folder}/result") == "done\n"
    finally:
        pool.sh(f"test ! -e /root/package || mv /root/package {package}; condor_docker_net setup")
        pool.wait_healthy()
