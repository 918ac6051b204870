"""DOCKER_NET_ENTER = auto takes the best way that works, and says which."""

import json

import pytest
from harness import LIBEXEC, MB, assert_carried, get
from ways import assert_waiting, sysctl, user_namespaces, wait_for_way, way_in


def verdict(pool):
    findings = json.loads(pool.attempt("condor_docker_net doctor --json").stdout)
    return next((f["level"], f["text"]) for f in findings if f["check"] == "namespaces")


@pytest.mark.core
def test_by_default_there_is_no_user_namespace(pool):
    assert "capability" in wait_for_way(pool, "privileged")["DockerNetEnterReason"]
    assert verdict(pool) == ("ok", "the way in is privileged: the launcher has its capability")
    job = pool.submit("readlink /proc/self/ns/user; grep -E 'Cap(Prm|Eff|Amb|Inh)' /proc/self/status | cut -f2 | uniq")
    job.succeeded()
    assert job.output().split() == [pool.sh("readlink /proc/self/ns/user").strip(), "0" * 16]


@pytest.mark.core
def test_without_setuid_it_is_a_user_namespace(pool):
    with user_namespaces(pool), pool.configured("DISABLE_SETUID = true"):
        assert wait_for_way(pool, "user")["DockerNetEnterReason"] == "DISABLE_SETUID is true"
        level, text = verdict(pool)
        assert level == "warning" and "the way in is user: DISABLE_SETUID" in text
        assert_carried(pool.run(get(MB))["NetworkIn"], MB)


def test_so_it_is_where_htcondor_runs_without_new_privileges(pool):
    start = "sandbox-service stop condor; {} sandbox-service start condor"
    with pool.changed(start.format("setpriv --no-new-privs"), start.format("")):
        assert "NoNewPrivileges" in wait_for_way(pool, "user")["DockerNetEnterReason"]
        assert "NoNewPrivileges" in verdict(pool)[1]  # which itself has them
        assert pool.run(get(MB))["NumShadowStarts"] == 1
    pool.up()
    wait_for_way(pool, "privileged")


def test_a_launcher_that_loses_its_capability_costs_a_job_one_round(pool):
    with pool.changed(f"chown root {LIBEXEC}/enter", "condor_docker_net setup"):  # which clears it
        ad = pool.run(get(MB))
        assert_carried(ad["NetworkIn"], MB)
        assert ad["NumShadowStarts"] == 2 and "NumHolds" not in ad
        assert "gets no capability" in wait_for_way(pool, "user")["DockerNetEnterReason"]
    wait_for_way(pool, "privileged")


def test_nothing_holds_a_capability_where_the_admin_chose_user(pool):
    with pool.configured("DOCKER_NET_ENTER = user", setup=True):
        assert "enter" not in pool.sh(f"ls {LIBEXEC}").split()
        assert verdict(pool)[0] == "ok"
        assert_carried(pool.run(get(MB))["NetworkIn"], MB)


def test_the_daemon_does_not_remove_that_file_while_setup_is_at_work(pool):
    """When the admin goes back to `auto`, `setup` writes the file before the daemon has the new knob."""
    lock, stray = "/run/condor_docker_net/setup.lock", "/run/condor_docker_net/hosts/stray"

    def is_there_after_a_sweep():
        pool.sh(f"touch {stray}")
        pool.kill_daemon()  # its successor begins with one
        pool.wait("the sweep", lambda: pool.attempt(f"test -e {stray}").returncode)
        return "enter" in pool.sh(f"ls {LIBEXEC}").split()

    with way_in(pool, "user"):
        with pool.background(f"flock --no-fork {lock} sleep 999"):
            pool.wait("the lock", lambda: pool.attempt(f"flock --nonblock {lock} true").returncode)
            pool.sh(f"cp {LIBEXEC}/wrapper {LIBEXEC}/enter")
            assert is_there_after_a_sweep()
        pool.sh(f"flock {lock} true")
        pool.wait("the file to go", lambda: not is_there_after_a_sweep())
    wait_for_way(pool, "privileged")


@pytest.mark.core
def test_without_namespaces_jobs_run_on_the_nodes_network_unless_they_need_an_interface(pool):
    with way_in(pool, "host"):
        reason = pool.machine()["DockerNetEnterReason"]
        assert verdict(pool)[0] == "warning" and reason in verdict(pool)[1]
        needy = [pool.submit("true", my_OutboundConnectivity="false"), pool.submit("true", request_bandwidth=5)]
        vanilla, docker = (pool.submit(get(5 * MB), universe) for universe in ("vanilla", "docker"))
        ad = vanilla.succeeded()
        assert ad["NetworkMode"] == "host" and f"counted at its sockets: {reason}" in ad["DockerNetGaps"]
        assert_carried(ad["NetworkIn"], 5 * MB)
        # Docker makes its own, unless the kernel forbids it.
        assert docker.succeeded()["NetworkMode"] == ("host" if pool.is_vm else "nat")
        assert_waiting(pool, *needy)
        assert not any(job.ad().get("NumShadowStarts") for job in needy)
    assert [job.succeeded()["NetworkMode"] for job in needy] == ["none", "nat"]


@pytest.mark.vm  # the limit is not confined to the native sandbox
@pytest.mark.parametrize(
    ("kind", "knob"),
    [("net", "ENTER = privileged"), ("net", "ENTER = user"), ("user", "ENTER = user"), ("net", "QUOTA = 1 GB")],
)
def test_a_node_that_can_take_no_jobs_says_so_everywhere(pool, kind, knob):
    name = f"user.max_{kind}_namespaces"
    with pool.configured(f"DOCKER_NET_{knob}"), sysctl(pool, name, 0):
        pool.wait_problem(name)
        for command in ("doctor", "setup"):
            done = pool.attempt(f"condor_docker_net {command}")
            assert done.returncode == 1 and name in done.stdout + done.stderr
        assert_waiting(pool, job := pool.submit(get(MB)))
    pool.sh("condor_docker_net setup")
    assert_carried(job.succeeded()["NetworkIn"], MB)


def test_setup_fails_on_a_node_that_can_take_no_jobs(pool):
    with pool.configured("DOCKER_NET_SUBNET = 192.0.2.0/25"):
        done = pool.attempt("condor_docker_net setup")
        assert done.returncode == 1 and "takes no jobs" in done.stderr and "overlaps" in done.stderr
        with pool.daemon_down(wait_healthy=False):
            done = pool.attempt("condor_docker_net setup")
            assert done.returncode == 1 and "overlaps" in done.stderr
