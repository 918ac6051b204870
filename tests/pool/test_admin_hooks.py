import contextlib
import re

import pytest
from harness import CHECKOUT, MB, PAUSE, assert_carried, get

HOOKS = "/etc/condor_docker_net/hooks"
UNIVERSES = ("vanilla", "docker")
TRACE = 'mkdir -p /tmp/trace; echo "${0##*/} $DOCKER_NET_RUN" >>/tmp/trace/$DOCKER_NET_JOB\n'
# Does what the job's attribute Do says, in its first run.
OBEY = """
ad=$(cat); echo "$ad" | grep -qx 'NumShadowStarts = 1' || exit 0
case $(echo "$ad" | grep '^Do = ') in
*hold*) echo "no port for you" >&2; exit 100 ;;
*idle*) echo "the switch is away" >&2; exit 1 ;;
*hang*) exec sleep 876 ;;
esac
"""


@contextlib.contextmanager
def hooks(pool, scripts, knobs=""):
    with pool.changed(f"mkdir -p {HOOKS}/start.d {HOOKS}/finish.d", f"rm -rf {HOOKS} /tmp/trace"):
        for name, script in scripts.items():
            pool.write(f"{HOOKS}/{name}", script if script.startswith("#!") else f"#!/bin/sh -e\n{script}", "755")
        with pool.configured(knobs):
            yield
            pool.empty()
    assert pool.sh("find /var/lib/condor_docker_net -path '*/duties/*'") == ""


def trace(pool, job):
    """For each run, the hooks that it got."""
    runs = {}
    for hook, run in map(str.split, pool.sh(f"cat /tmp/trace/{job.id}").splitlines()):
        runs.setdefault(run, []).append(hook)
    return list(runs.values())


@pytest.mark.core
def test_hooks_run_in_order_with_the_ad_and_the_jobs_network(pool):
    look = """
cat >/tmp/trace/ad.$DOCKER_NET_JOB; env >/tmp/trace/env.$DOCKER_NET_JOB
ip link show $DOCKER_NET_INTERFACE >/dev/null; test -d $DOCKER_NET_CGROUP
test -z "$DOCKER_NET_NAMESPACE" || nsenter --net=$DOCKER_NET_NAMESPACE true
sleep 1; echo "HookTime = $(cut -d' ' -f1 /proc/uptime)"; echo 'SwitchPort = "a \\"7\\""'; echo 'NetworkIn = 1'
echo 'ChirpSwitchIP = 10.20.0.1'
"""
    scripts = {
        "start.d/20-look": TRACE + look,
        "start.d/10-first": TRACE,
        "start.d/30-old~": "exit 1",
        "finish.d/10-fails": TRACE + "exit 1",
        "finish.d/50-bill": (CHECKOUT / "examples/hooks/finish.d/50-bill").read_text(),
        "finish.d/90-last": TRACE + "ip link show $DOCKER_NET_INTERFACE; cat >/tmp/trace/final.$DOCKER_NET_JOB",
    }
    with hooks(pool, scripts, "CHIRP_DELAYED_UPDATE_PREFIX = $(CHIRP_DELAYED_UPDATE_PREFIX), HookTime"):
        jobs = [pool.submit("busybox cut -d' ' -f1 /proc/uptime\n" + get(2 * MB), universe) for universe in UNIVERSES]
        ads = [job.succeeded() for job in jobs]
        pool.empty()
        for job, ad, universe in zip(jobs, ads, UNIVERSES, strict=True):
            assert trace(pool, job) == [["10-first", "20-look", "10-fails", "90-last"]]
            assert ad["HookTime"] <= float(job.output()) and ad["ChirpSwitchPort"] == 'a "7"'
            assert "20-look printed 'NetworkIn = 1'" in ad["DockerNetGaps"]
            assert "ChirpSwitchIP" not in ad and "'ChirpSwitchIP = 10.20.0.1'" in ad["DockerNetGaps"]
            assert_carried(ad["NetworkIn"], 2 * MB)
            assert f"\nClusterId = {job.cluster}\n" in "\n" + pool.sh(f"cat /tmp/trace/ad.{job.id}")
            seen = dict(line.split("=", 1) for line in pool.sh(f"cat /tmp/trace/env.{job.id}").splitlines())
            assert {name for name in seen if not name.startswith("DOCKER_NET_")} == {"PATH", "LANG", "PWD"}
            assert (seen["DOCKER_NET_ADDRESS"], seen["DOCKER_NET_RUNTIME"]) == (ad["NetworkAddress"], universe)
            assert seen["DOCKER_NET_NAMESPACE"] or (universe, pool.kind) == ("docker", "23")
            assert 'DockerNetState = "final"' in pool.sh(f"cat /tmp/trace/final.{job.id}")
            bill = f",{job.id},{seen['DOCKER_NET_UID']},{ad['NetworkIn']},{ad['NetworkOut']}\n"
            assert pool.sh("cat /var/log/condor_docker_net-bills.csv").count(bill) == 1


@pytest.mark.slow
def test_a_refusal_or_a_time_out_costs_only_its_own_job(pool):
    before = pool.inventory()
    with hooks(pool, {"start.d/obey": TRACE + OBEY, "finish.d/end": TRACE}, "DOCKER_NET_HOOK_TIMEOUT = 8"):
        jobs = {(do, u): pool.submit("echo ran", u, my_Do=f'"{do}"') for do in ("hang", "hold") for u in UNIVERSES}
        on_host = pool.submit("echo ran", "docker", my_Do='"hold"', docker_network_type="host")
        assert "no port for you" in on_host.held()["HoldReason"]
        on_host.wait("our subcode", lambda ad: ad["HoldReasonSubCode"] == 103, held_is_fine=True)
        for universe in UNIVERSES:  # two at a time, since three failures in a row would close the node
            jobs["hang", universe].ended()
        jobs |= {("idle", u): pool.submit("echo ran", u, my_Do='"idle"') for u in UNIVERSES}
        for (do, _), job in jobs.items():
            if do == "hold":
                assert "no port for you" in job.held()["HoldReason"]
                job.wait("our subcode", lambda ad: ad["HoldReasonSubCode"] == 103, held_is_fine=True)
            else:
                assert job.succeeded()["DockerNetRun"] == 2 and job.output() == "ran\n"
                assert re.search("the switch is away|took more than 8 s", job.records(2)[0]["gaps"])
        pool.empty()
        for (do, _), job in jobs.items():
            assert trace(pool, job) == [["obey", "end"]] * (1 if do == "hold" else 2)
    assert pool.attempt("pgrep -xf 'sleep 876'").returncode
    pool.assert_as_before(before)


@pytest.mark.faults
def test_a_slow_hook_delays_no_other_job_and_a_daemon_killed_in_it_still_runs_the_finish_hooks(pool):
    once = "! grep -q '^Do = ' || test -e /tmp/trace/hung || { touch /tmp/trace/hung; exec sleep 877; }"
    scripts = {"start.d/obey": TRACE + OBEY, "finish.d/1": TRACE, "finish.d/2": TRACE + once}
    with hooks(pool, scripts, "DOCKER_NET_HOOK_TIMEOUT = 10 min"):
        jobs = [pool.submit("true", universe, my_Do='"hang"') for universe in UNIVERSES]
        pool.wait("both to hang", lambda: pool.attempt("pgrep -cxf 'sleep 876'").stdout == "2\n")
        for universe in UNIVERSES:
            pool.run("true", universe)
        pool.kill_daemon()
        for job in jobs:
            assert job.succeeded()["DockerNetRun"] == 2
        pool.kill_daemon()  # in the finish hook that hangs
        pool.empty()
        runs = sorted(run for job in jobs for run in trace(pool, job))
        assert runs == [["obey", "1", "2"]] * 3 + [["obey", "1", "2", "2"]]
        assert pool.attempt("pgrep -xf 'sleep 87[67]'").returncode


def test_a_hook_that_others_can_write_is_refused_by_name(pool):
    with hooks(pool, {"start.d/open": TRACE}):
        hook = f"{HOOKS}/start.d/open"
        for do, undo in (
            (f"chown alice {hook}", f"chown root {hook}"),
            (f"chmod g+w {HOOKS}", f"chmod g-w {HOOKS}"),
            (f"mv {hook} ~alice; ln -s ~alice/open {hook}", f"mv ~alice/open {hook}"),
        ):
            with pool.changed(do, undo):
                assert f"the hook {hook} is refused" in pool.attempt("condor_docker_net status").stderr
        with pool.changed(f"chmod o+w {hook}", f"chmod o-w {hook}"):
            pool.wait_problem(hook)
            assert hook in pool.attempt("condor_docker_net doctor").stdout


@pytest.mark.vm
def test_finish_hooks_run_after_a_power_cut(pool):
    with hooks(pool, {"finish.d/keep": "cat >/root/final"}):
        pool.submit(get(MB) + PAUSE, periodic_remove="NumShadowStarts > 1", job_lease_duration=20).received(MB)
        pool.wait("a sample in the ledger", lambda: pool.ledger("network_in > 0", table="open_runs"))
        pool.power_cycle()
        assert re.search(
            r"^NetworkIn = 1\d{6}$", pool.wait("the hook", lambda: pool.attempt("cat /root/final").stdout), re.M
        )
