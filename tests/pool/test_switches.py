"""What an admin changes on a working node: DOCKER_NET_ENABLE, DOCKER_NET_ENFORCE, and any knob without `setup`."""

import json

import pytest
from harness import CONFIG_D, LIBEXEC, MB, PAUSE, WHO, assert_carried, fails, get, put
from ways import assert_waiting

from condor_docker_net.schedulers.htcondor.endings import IN_A_ROW

UNIVERSES = ("vanilla", "docker")
LOOK = "busybox ip -o -4 address\n"
STAMPS = f"find /etc/condor /etc/systemd {LIBEXEC} -type f -printf '%p %C@\\n'; grep -c . /var/log/condor/MasterLog"


def finding(pool, check):
    findings = json.loads(pool.attempt("condor_docker_net doctor --json").stdout)
    return " ".join(f"{each['level']}: {each['text']}" for each in findings if each["check"] == check)


def reconfigured(pool, text):
    """With nothing but what an admin does."""
    path = f"{CONFIG_D}/60-switch"
    return pool.changed(f"cat >{path} <<'END'\n{text}\nEND\ncondor_reconfig", f"rm {path}; condor_reconfig")


@pytest.mark.core
@pytest.mark.slow
def test_turned_off_the_node_runs_new_jobs_as_stock_and_ends_old_ones_with_totals(pool):
    old = [pool.submit(get(MB) + PAUSE + get(MB), universe) for universe in UNIVERSES]
    for job in old:
        job.scratch()
    with reconfigured(pool, "DOCKER_NET_ENABLE = False\nDOCKER_NET_MODE = none"):
        pool.wait("the switch", lambda: pool.machine().get("DockerNetEnabled") is False)
        new = [pool.submit(LOOK + get(MB), universe) for universe in UNIVERSES]
        isolated = pool.submit(fails(WHO), my_OutboundConnectivity="false")
        for job, address in zip(new, ("192.0.2.1/", "172.17."), strict=True):
            assert not {"NetworkIn", "DockerNetState"} & job.succeeded().keys() and address in job.output()
        for job in old:
            job.resume()
        for ad in (job.succeeded() for job in old):
            assert_carried(ad["NetworkIn"], 2 * MB)
            assert (ad["DockerNetState"], ad["NumShadowStarts"]) == ("final", 1)
        assert "DOCKER_NET_ENABLE is false" in finding(pool, "knobs")
        with pool.daemon_down(wait_healthy=False):
            pool.wait_problem("does not answer")
            assert pool.run(get(MB))["NumShadowStarts"] == 1
        assert_waiting(pool, isolated)
    assert isolated.succeeded()["NetworkMode"] == "none"


POLICY = """
DOCKER_NET_ENFORCE = no
DOCKER_NET_CLASS_STORAGE = 10.20.0.0/24
DOCKER_NET_MODE = TARGET.Kind =?= "sealed" ? "none" : undefined
DOCKER_NET_EGRESS = deny storage tcp 5001
DOCKER_NET_QUOTA = 50 MB
DOCKER_NET_QUOTA_STORAGE = 2 MB
DOCKER_NET_QUOTA_ACTION = hold
DOCKER_NET_BANDWIDTH = TARGET.Kind =?= "slow" ? 0.1 : undefined
DOCKER_NET_OWNER_LIMIT = TARGET.Owner == "bob" ? 0.1 : undefined
DOCKER_NET_INBOUND = false
"""


def test_a_policy_that_is_not_enforced_limits_nothing_and_is_recorded(pool):
    with pool.configured(POLICY):
        jobs = {
            "": pool.submit(get(MB)),
            "held the job at 50,000,000 bytes (DOCKER_NET_QUOTA)": pool.submit(get(30 * MB) + put(30 * MB), "docker"),
            "refused 10.20.0.2 tcp port 5001 (deny storage tcp 5001); "
            "held the job at 2,000,000 bytes (DOCKER_NET_QUOTA_STORAGE)": pool.submit(get(3 * MB, "10.20.0.2")),
            "refused 192.0.2.2 tcp port 5001 (none mode)": pool.submit(get(MB), my_Kind='"sealed"'),
            "kept the job away: this node does not offer the job InboundConnectivity": pool.submit(
                get(MB), my_InboundConnectivity="true"
            ),
        }
        slowed = {
            "to 0.1 (DOCKER_NET_BANDWIDTH)": pool.submit(get(40 * MB), my_Kind='"slow"'),  # which would take an hour
            "to 0.1 (DOCKER_NET_OWNER_LIMIT)": pool.submit(get(40 * MB), user="bob"),
            "to 1 (its own request)": pool.submit(get(40 * MB), request_bandwidth=1),
        }
        isolated = pool.submit(fails(WHO), my_OutboundConnectivity="false")
        assert [job.succeeded()["DockerNetWouldHave"] for job in jobs.values()] == list(jobs)
        for ending, job in slowed.items():
            ad = job.succeeded()
            assert ad["DockerNetWouldHave"].startswith("slowed ") and ad["DockerNetWouldHave"].endswith(ending)
            assert_carried(ad["NetworkIn"], 40 * MB)
            assert "NetworkBandwidth" not in ad and "Network:" not in job.log()
            assert json.loads(job.records()[0]["details"])["DockerNetWouldHave"] == ad["DockerNetWouldHave"]
        assert isolated.succeeded()["NetworkMode"] == "none"
        assert "DOCKER_NET_ENFORCE is false" in finding(pool, "knobs")
    assert "DockerNetWouldHave" not in pool.run(get(MB))


@pytest.mark.core
@pytest.mark.slow
def test_check_changes_nothing_and_says_whether_setup_would(pool):
    pool.sh("condor_docker_net setup")
    before = pool.sh(STAMPS), pool.daemon_pid()
    assert pool.sh("condor_docker_net setup --check") == "nothing to do\n"
    assert pool.sh("condor_docker_net setup").startswith("nothing to do\n")
    assert (pool.sh(STAMPS), pool.daemon_pid()) == before
    for damage, told in (
        (f"rm {LIBEXEC}/finish", f"would install the hooks in {LIBEXEC}\n"),
        (f"touch {LIBEXEC}/stray", f"would delete {LIBEXEC}/stray\n"),
        (f"echo 'DOCKER_NET_MTU = 1400' >{CONFIG_D}/60-switch", "would run condor_reconfig, for the startd and"),
        (f"rm {CONFIG_D}/60-switch", "would run condor_reconfig"),
    ):
        with pool.changed(damage, "condor_docker_net setup"):
            before, done = pool.sh(STAMPS), pool.attempt("condor_docker_net setup --check")
            assert done.returncode == 3 and done.stdout.startswith(told) and pool.sh(STAMPS) == before
        pool.sh("condor_docker_net setup --check")


@pytest.mark.parametrize("mishap", ["exit 1", "kill -9 $PPID"], ids=["failed", "cut short"])
def test_setup_repeats_a_neighbours_reload_until_it_has_worked(pool, mishap):
    if pool.kind == "like-el":
        pytest.skip("a script stands in for semodule, and the test would delete the real SELinux's files")
    semodule, works = "/usr/local/bin/semodule", 'test "$1" = --list || echo "$1" >>/tmp/semodule-calls'
    made = f"/etc/selinux/config /usr/share/selinux/packages/condor_docker_net.cil {semodule} /tmp/semodule-calls"
    with pool.changed("mkdir -p /etc/selinux; touch /etc/selinux/config", f"rm -f {made}; condor_docker_net setup"):
        pool.write(semodule, f'#!/bin/sh\ntest "$1" = --list || {mishap}\n', "755")
        told = pool.attempt("condor_docker_net setup").stdout
        assert ("SELinux has not taken up our change" in told) == (mishap == "exit 1")
        pool.write(semodule, f"#!/bin/sh\n{works}\n", "755")
        done = pool.attempt("condor_docker_net setup --check")
        assert done.returncode == 3 and "would reload SELinux\n" in done.stdout
        assert "reloaded SELinux\n" in pool.sh("condor_docker_net setup")
        assert "reload SELinux" not in pool.attempt("condor_docker_net setup --check").stdout
        assert "SELinux" not in pool.sh("condor_docker_net setup")
        assert pool.sh("cat /tmp/semodule-calls") == "--install\n"


def test_knobs_that_decide_our_files_need_no_setup(pool):
    def dropin():
        return pool.sh(f"stat -c %z {CONFIG_D}/99-condor_docker_net-ep.conf")

    def value(knob):
        return pool.attempt(f"condor_config_val -startd {knob}").stdout.strip()

    pool.write("/usr/local/bin/update-hook", "#!/bin/sh\ntouch /tmp/update-hook-ran\n", "755")
    knobs = "STARTER_JOB_HOOK_KEYWORD = SITE\nSITE_HOOK_UPDATE_JOB_INFO = /usr/local/bin/update-hook"
    before, has_helper = dropin(), lambda: not pool.attempt(f"test -e {LIBEXEC}/enter").returncode
    with reconfigured(pool, f"{knobs}\nDOCKER_NET_ENTER = user\nDOCKER_NET_NODE_BANDWIDTH = 123"):
        pool.wait("the new resource", lambda: value("MACHINE_RESOURCE_Bandwidth") == "123")
        pool.wait("the way in", lambda: pool.machine().get("DockerNetEnter") == "user")
        job = pool.submit(get(MB) + PAUSE)
        pool.wait("the site's hook", lambda: not pool.attempt("rm /tmp/update-hook-ran").returncode)
        job.resume()
        assert_carried(job.succeeded()["NetworkIn"], MB)
        pool.wait("the helper to go", lambda: not has_helper())
        assert finding(pool, "files").startswith("ok") and "Bandwidth only after" in finding(pool, "startd")
    pool.wait("the way in", lambda: pool.machine().get("DockerNetEnter") == "privileged")
    assert has_helper() and dropin() == before
    pool.wait("nothing to do", lambda: not pool.attempt("condor_docker_net setup --check").returncode)


@pytest.mark.slow
def test_doctor_reads_the_startds_own_ad(pool):
    assert finding(pool, "startd") == "ok: its ad says that this node takes jobs"
    stop, start = "sandbox-service stop condor", "sandbox-service start condor"
    with pool.changed(f"{stop}; chmod -x {LIBEXEC}/cron; {start}", f"chmod +x {LIBEXEC}/cron"):
        pool.wait("the startd", pool.machine)
        assert finding(pool, "daemon") == "ok: running and healthy"
        assert finding(pool, "startd").startswith("problem") and "no word from our cron job" in finding(pool, "startd")
    pool.up()  # without a reconfig or a restart
    assert_carried(pool.run(get(MB))["NetworkIn"], MB)


def test_runs_without_our_finish_step_are_named_and_their_totals_reach_the_access_point(pool):
    path = f"{CONFIG_D}/zz-no-postcmd"  # which only starters read
    with pool.changed(f"echo STARTER.STARTER_ALLOW_JOB_PRE_AND_POST_CMD = false >{path}", f"rm {path}"):
        jobs = pool.submit(get(2 * MB), count=IN_A_ROW)
        for job in jobs:
            assert job.succeeded().get("DockerNetState") != "final"

        def final_totals():
            runs = json.loads(pool.attempt(f"condor_qacct -j {jobs[0].cluster} --json", user="bob").stdout or "[]")
            final = [run["NetworkIn"] for run in runs if run.get("DockerNetState") == "final"]
            return len(final) == IN_A_ROW and final

        for total in pool.wait("the access point's ledger", final_totals):
            assert 2 * MB < total < 2.1 * MB
        assert "without our finish step" in finding(pool, "daemon")
    pool.run("true")
    assert finding(pool, "daemon") == "ok: running and healthy"


def test_doctor_lists_the_pools_odd_nodes(pool):
    def findings():
        done = pool.attempt("condor_docker_net doctor --pool --json", user="bob")
        return done.returncode, [(each["check"], each["text"]) for each in json.loads(done.stdout)]

    def twin(name, change=""):
        ad = "condor_status -subsystem DockerNetNode -long -constraint 'Name == \"pool\"'"
        return f"{ad} | sed -E '/^(Name|Machine) =/s/pool/{name}/; {change}' | condor_advertise UPDATE_AD_GENERIC -"

    def gone(name):
        lines = f'MyType = "Query"\\nTargetType = "DockerNetNode"\\nName = "{name}"\\nRequirements = Name == "{name}"'
        return f"printf '{lines}\\n' | condor_advertise INVALIDATE_ADS_GENERIC -"

    well = 0, [("pool", "1 of 1 nodes are healthy and like the others")]
    pool.wait("a quiet pool", lambda: findings() == well)
    twins = f"""{twin("a")}; {twin("b", 's/^DockerNetVersion.*/DockerNetVersion = "0.0"/')}"""
    with pool.changed(twins, f"{gone('a')}; {gone('b')}"), pool.configured("DOCKER_NET_QUOTA = 1 GB"):
        odd = ("policy", "pool: it differs from most nodes in DOCKER_NET_QUOTA")
        pool.wait("the other policy", lambda: odd in findings()[1])
        status, found = findings()
        assert status == 1 and ("silent", "a: the collector has no ad of its startd") in found
        assert [text[:15] for check, text in found if check == "version"] == ["b: it runs 0.0,"]
    with pool.daemon_down():
        pool.wait("both", lambda: [check for check, _ in findings()[1]] == ["silent", "unhealthy", "pool"])
    pool.wait("a quiet pool", lambda: findings() == well)
