"""Whatever stops a start, a job goes round only a few times."""

import pytest
from harness import LIBEXEC, MB, assert_carried, get
from jobs import IDLE

HOOKS = "/etc/condor_docker_net/hooks/start.d"


def refusing_hook(pool, condition):
    script = f"#!/bin/sh\\nif {condition}; then echo not today >&2; exit 1; fi\\n"
    return pool.changed(f"mkdir -p {HOOKS}; printf '{script}' >{HOOKS}/no; chmod 755 {HOOKS}/no", f"rm {HOOKS}/no")


@pytest.mark.core
def test_a_job_whose_own_start_keeps_failing_is_held_with_the_cause(pool):
    """With this attribute the prepare hook cannot know the program, so only the wrapper's exec finds it missing."""
    options = {"executable": "/no/such/program", "transfer_executable": "false"}
    job = pool.submit("", my_PreserveRelativeExecutable="true", **options)
    ad = job.held()
    assert "3 times in a row" in ad["HoldReason"] and "/no/such/program" in ad["HoldReason"]
    assert (ad["HoldReasonCode"], ad["NumShadowStarts"], ad["DockerNetFailedStarts"]) == (19, 4, 3)
    assert pool.machine()["DockerNetHealthy"]
    pool.sh(f"condor_qedit {job.id} Cmd '\"/bin/true\"'; condor_release {job.id}", user="alice")
    assert job.succeeded().get("DockerNetFailedStarts") is None


@pytest.mark.parametrize("mode", ["nat", "host"])
def test_a_job_that_makes_the_launcher_fail_does_not_close_the_node(pool, mode):
    with pool.configured(f"DOCKER_NET_MODE = {mode}"):
        ad = pool.submit(f"exec {LIBEXEC}/enter -1 /bin/true").held()
        assert "3 times in a row" in ad["HoldReason"] and pool.machine()["DockerNetHealthy"]


def test_failures_on_other_nodes_count_too(pool):
    job = pool.submit("true", my_DockerNetRun=0, my_DockerNetFailedStarts=3, my_DockerNetGaps='"it failed there"')
    assert "3 times in a row: it failed there" in job.held()["HoldReason"]
    assert job.ad()["HoldReasonSubCode"] == 104


def test_a_job_that_a_hook_refuses_while_others_start_is_held(pool):
    with refusing_hook(pool, "grep -q ^Unwelcome"):
        job = pool.submit("true", my_Unwelcome="true")
        ad = pool.wait("the hold", lambda: pool.run("true", user="bob") and (ad := job.ad()).get("HoldReason") and ad)
    assert "not today" in ad["HoldReason"]


@pytest.mark.faults
@pytest.mark.parametrize("cause", ["hook", "wrapper"])
def test_when_every_start_fails_the_node_closes_for_ever_longer_and_no_job_is_held(pool, cause):
    pool.write("/usr/local/bin/site-wrapper", "#!/no/such/shell\n", "755")
    broken = pool.configured("USER_JOB_WRAPPER = /usr/local/bin/site-wrapper")
    with refusing_hook(pool, "true") if cause == "hook" else broken:
        job = pool.submit(get(MB))
        pool.wait_problem("3 starts in a row failed, so no job starts for 10 s")
        pool.wait_problem("4 starts in a row failed, so no job starts for 20 s")
        assert ("not today" if cause == "hook" else "site-wrapper") in pool.machine()["DockerNetProblems"]
        assert job.wait("idle", lambda ad: ad["JobStatus"] == IDLE)["NumShadowStarts"] < 8
    pool.reconfig()
    ad = job.succeeded()
    assert_carried(ad["NetworkIn"], MB)
    assert "NumHolds" not in ad
