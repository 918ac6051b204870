"""Every kind of job on a cluster of two hosts, with the policy, the admin's tools and the node's health."""

import json
import re

import pytest
from control import greedy, rates
from grid import DOCKER, KNOBS, cluster
from harness import GUEST, MB, PAUSE, assert_carried, fails, get

pytestmark = [pytest.mark.gridengine, pytest.mark.slow]
HOOKS = "/etc/condor_docker_net/hooks"


@pytest.fixture(scope="module")
def running_grid(request):
    with cluster(request, "--two-hosts") as grid:
        yield grid


def hook(grid, stage, script):
    path = f"{HOOKS}/{stage}.d/50-test"
    text = f"#!/bin/sh\n{script}\n".encode()
    return grid.changed(f"mkdir -p {HOOKS}/{stage}.d; cat >{path}; chmod +x {path}", f"rm {path}", stdin=text)


def test_each_array_task_and_each_rerun_has_its_own_record(grid):
    array = grid.qsub(
        "case $SGE_TASK_ID in\n" + "".join(f"{n}) {get(n * MB)};;\n" for n in (1, 2, 3)) + "esac", "-t 1-3"
    )
    again = grid.qsub(f"{get(MB)}test $RESTARTED != 0 || exit 99")
    moved = grid.qsub(
        f"{get(MB)}docker run -d sandbox/busybox sleep 999\ntest $RESTARTED = 0 || exit 0\n{PAUSE}", "-r y"
    )
    grid.sh(f"qmod -rj {moved.paused().number}")
    for bill in array.billed(3):
        assert_carried(bill["ru_msgrcv"], int(bill["taskid"]) * MB)
    assert sorted(run["ProcId"] for run in array.runs(3)) == [1, 2, 3]
    for job in (again, moved):
        assert [run["DockerNetRun"] for run in job.runs(2)] == [1, 2]
        for run in job.runs(2):
            assert_carried(run["NetworkIn"], MB)


@pytest.mark.parametrize(("environment", "hosts", "mode"), [("mpi", "far pool", "host"), ("smp", "pool pool", "node")])
def test_a_parallel_job_starts_its_tasks_with_qrsh_and_each_is_counted_once(grid, environment, hosts, mode):
    task = f"cat >task <<'END'\nhostname\ntest $(hostname) = far || {get(MB)}END\n"
    with grid.knobs("DOCKER_NET_DEFAULT_MODE = nat"):
        script = f"{task}{get(3 * MB)}for host in {hosts}; do qrsh -inherit $host sh $PWD/task; done"
        job = grid.qsub(script, f"-pe {environment} 2 -masterq all.q@pool")
        bills = job.billed(3)
    assert job.output().split() == hosts.split()
    assert {(bill["failed"], bill["exit_status"]) for bill in bills} == {(0, 0)}
    runs = job.runs(3)
    assert {run["NetworkMode"] for run in runs} == {mode}
    assert sorted(run["NetworkIn"] for run in runs) == sorted(bill["ru_msgrcv"] for bill in bills)
    assert sorted(run["NetworkIn"] // MB for run in runs) == [hosts.count("pool") - 1, 1, 3]


@pytest.mark.parametrize(("far", "knob"), [(False, "DEFAULT_MODE"), (True, "DEFAULT_MODE"), (False, "MODE")])
def test_qrsh_and_qlogin_work_and_their_containers_end_with_them(grid, far, knob):
    def last_run():
        runs = json.loads(grid.attempt("condor_qacct -j --json").stdout or "[]")
        return max(runs, key=lambda run: run["ClusterId"], default={"ClusterId": 0})

    with grid.knobs(f"DOCKER_NET_{knob} = nat"):
        done = grid.attempt("timeout 100 qrsh 'cat; hostname; exit 3'", user="alice", far=far, stdin=b"typed\n")
        assert (done.stdout, done.returncode) == ("typed\npool\n", 3)
        for command in ("qlogin", "qrsh"):
            keys = "docker run -d sandbox/busybox sleep 999; echo $((6 * 7))th; exit\n"
            shown = grid.sh(
                f"python3 {GUEST}/terminal.py 80 '$ ' '{keys}' {command} -N {command}", user="alice", far=far
            )
            assert "42th" in shown
            grid.wait("its record", lambda command=command: last_run().get("JobBatchName") == command)
            assert last_run()["AdoptedCpuSeconds"] is not None and not grid.sh("docker ps -aq")


def test_knobs_see_the_jobs_owner_project_queue_name_and_requests(grid):
    condition = 'TARGET.Owner == "alice" && TARGET.Project =?= "physics" && TARGET.Queue == "all.q"'
    condition += ' && TARGET.JobName == "closed" && TARGET.Request_h_rt =?= 600.0 && TARGET.Request_arch =?= "lx-*"'
    grid.sh("cat >/tmp/new; qconf -Aprj /tmp/new", stdin=b"name physics\noticket 0\nfshare 0\nacl NONE\nxacl NONE\n")
    with grid.knobs(f'DOCKER_NET_EGRESS = {condition} ? "deny any tcp 5001" : ""'):
        options = "-P physics -l 'h_rt=0:10:0,arch=lx-*' -v \"ODD=$(printf '<\\1\\377&')\" -N"
        closed = grid.qsub(fails(get(1)) + fails(f"{DOCKER} {get(1)}"), f"{options} closed")
        other = grid.qsub(get(1), f"{options} other")
        closed.succeeded(), other.succeeded()
    assert [closed.runs()[0][name] for name in ("NetworkDeniedPackets", "AcctGroup")] == [2, "physics"]


def test_an_argument_cannot_pass_for_a_line_of_the_jobs_description(grid):
    def submit(text):
        return grid.sh(f"qsub -terse -b y -shell n -o /dev/null -j y true '{text}'", user="alice").strip()

    harmless, forged = submit("one\ntwo=3"), submit("one\nacct_project=theirs")
    grid.wait("the error", lambda: "a line that begins with acct_project" in grid.sh(f"qstat -j {forged}"))
    assert [(bill["failed"], bill["exit_status"]) for bill in grid.wait("it", lambda: grid.qacct(harmless))] == [(0, 0)]


def test_jobs_and_their_containers_share_the_nodes_limit_by_owner(grid):
    def are_halves():
        print(found := sorted(rates([grid], 3).values()))
        return len(found) == 3 and 12 < found[2] < 17 and 12 < found[0] + found[1] < 17 and sum(found) < 31

    with grid.knobs("DOCKER_NET_NODE_LIMIT = 30"), grid.with_losses():
        jobs = [grid.qsub(f"{DOCKER} {get(10**6 * MB)}"), *(grid.qsub(greedy(), user="bob") for _ in range(2))]
        grid.wait("the jobs", lambda: [job.state() for job in jobs] == ["r"] * 3)
        grid.wait("their links", lambda: grid.sh("nft list tables").count("netdev") == 3)
        grid.wait("halves", are_halves)


def test_turned_off_new_jobs_run_as_on_stock_and_old_ones_end_with_their_totals(grid):
    look = "readlink /proc/self/ns/net"
    old = grid.qsub(get(MB) + PAUSE + get(MB)).paused()
    with grid.knobs("DOCKER_NET_ENABLE = false"):
        (new := grid.qsub(look)).succeeded()
        assert new.output() == grid.sh(look)
        old.resume()
        old.succeeded()
        assert_carried(old.runs()[0]["NetworkIn"], 2 * MB)
        assert grid.sh("condor_docker_net setup --check") == "nothing to do\n"


def test_bandwidth_is_matched_and_shaped(grid):
    with grid.knobs("DOCKER_NET_NODE_BANDWIDTH = 50"), grid.with_losses():
        grid.wait("the new capacity", lambda: "bandwidth=50M" in grid.sh("qconf -se pool"))
        first = grid.qsub(f"{PAUSE}{DOCKER} {get(10 * MB)}", "-l bandwidth=40M").paused()
        second, small = grid.qsub("", "-l bandwidth=20M"), grid.qsub("", "-l bandwidth=5M -pe smp 2")
        small.succeeded()
        assert second.state() == "qw" and "hc:bandwidth" in grid.sh(f"qstat -j {second.number}")
        assert "rate 40Mbit" in grid.sh(
            f"tc qdisc show dev {first.live()['Interface']}; tc class show dev {first.live()['Interface']}"
        )
        first.resume()
        first.succeeded(), second.succeeded()
    grid.wait("the old capacity", lambda: not grid.attempt("condor_docker_net setup --check").returncode)
    assert grid.sh("condor_docker_net setup").startswith("nothing to do\n")
    assert [job.runs()[0]["NetworkBandwidth"] for job in (first, second, small)] == [40, 20, 10]
    assert first.runs()[0]["NetworkPeakInRate"] < 1.2 * 40 * MB / 8


def test_a_new_bandwidth_is_offered_even_if_the_daemon_never_saw_the_old_one(grid):
    edit = f"kill -STOP {grid.daemon_pid()}; echo 'DOCKER_NET_NODE_BANDWIDTH = 70' >{KNOBS}/60-test"
    with grid.changed(edit, f"rm {KNOBS}/60-test"):
        grid.kill_daemon()
        grid.wait("the new capacity", lambda: "bandwidth=70M" in grid.sh("qconf -se pool"))
    grid.wait("the old capacity", lambda: not grid.attempt("condor_docker_net setup --check").returncode)


def test_the_admins_hooks_and_tools_know_the_job(grid):
    metrics = "/var/lib/prometheus/node-exporter"
    grid.sh(f"mkdir -p {metrics}")
    began = grid.sh("date +%s").strip()
    with (
        hook(grid, "start", 'echo "Port = \\"$DOCKER_NET_JOB $DOCKER_NET_MODE\\""'),
        hook(grid, "finish", "grep -E '^(Owner|NetworkIn) ' >/tmp/finished"),
        grid.knobs("DOCKER_NET_UPDATE_INTERVAL = 1"),
        grid.background("sleep 999", user="alice") as kept,
        grid.background("sleep 999", user="alice") as tracked,
    ):
        job = grid.qsub(get(MB) + PAUSE).paused()
        track = f"condor_docker_net track -j {job.number}"
        grid.sh(f"{track} -a {kept}; {track} -a {tracked}; condor_docker_net orphan {kept}", user="alice")
        grid.sh(f"{track} -- {get(2 * MB)}", user="alice")
        top = "condor_docker_net top --json"
        grid.wait("top", lambda: json.loads(grid.sh(top, user="bob"))[0]["NetworkIn"] > 3 * MB)
        grid.wait("the metrics", lambda: re.search(rf'"{job.number}\b', grid.attempt(f"cat {metrics}/*.prom").stdout))
        whois = f"condor_docker_net whois -b @{began} --to 192.0.2.2:5001 --summary --json"
        grid.wait("whois", lambda: job.number in [row["ClusterId"] for row in json.loads(grid.attempt(whois).stdout)])
        job.resume()
        (run,) = job.runs()
        grid.wait(
            "the finish hook", lambda: f"NetworkIn = {run['NetworkIn']}" in grid.attempt("cat /tmp/finished").stdout
        )
        assert grid.sh(f"ps -o pid= -p {kept},{tracked}").split() == [kept]
    assert run["Port"] == f"{job.number}.0 node"
    assert_carried(run["NetworkIn"], 3 * MB)


def test_a_job_is_in_error_only_for_its_own_request_or_its_quota(grid):
    with hook(grid, "start", "if grep -q refused; then echo 'not on a Friday' >&2; exit 100; fi"):
        refused = grid.qsub("", "-N refused")
        grid.wait("the error", lambda: refused.state() == "Eqw")
    assert "not on a Friday" in grid.sh(f"qstat -j {refused.number}")
    grid.attempt(f"qmod -cj {refused.number}")
    assert refused.billed(2)[1]["failed"] == 0
    with grid.knobs("DOCKER_NET_QUOTA = 1 MB\nDOCKER_NET_QUOTA_ACTION = hold"):
        greedy = grid.qsub(f"{get(5 * MB).strip()} &\nsleep 999")
        grid.wait("the error", lambda: (greedy.state() or "").startswith("E"))
    assert "quota" in grid.sh(f"qstat -j {greedy.number}")


@pytest.mark.faults
def test_an_unhealthy_node_takes_no_jobs_and_reopens_by_itself(grid):
    with grid.changed(f"echo 'DOCKER_NET_MODE = nonsense' >{KNOBS}/60-test", f"rm {KNOBS}/60-test"):
        grid.wait("the alarm", lambda: not grid.is_open())
        job = grid.qsub(get(MB))
        grid.wait("the scheduler", lambda: "docker_net_down=1" in grid.sh(f"qstat -j {job.number}"))
        assert "DOCKER_NET_MODE = nonsense" in grid.attempt("condor_docker_net doctor").stdout
    assert_carried(job.succeeded()["ru_msgrcv"], MB)


@pytest.mark.faults
def test_a_start_that_fails_by_our_fault_is_tried_again_and_can_be_deleted(grid):
    """Between two load reports a job can still reach a node that has just become unhealthy."""
    with hook(grid, "start", "exit 1"):
        job = grid.qsub("")
        assert job.billed()[0]["failed"] == 1
    grid.wait("its end", lambda: not job.state())
    assert (job.billed()[-1]["failed"], job.billed()[-1]["exit_status"]) == (0, 0)
    with hook(grid, "start", "touch /tmp/started; while test -e /tmp/started; do sleep 0.2; done"):
        for disturbance in ("qdel -u alice", "pkill -9 --ns $$ --nslist uts -x sge_shepherd-dn"):
            job = grid.qsub("sleep 999")
            grid.wait("the hook", lambda: not grid.attempt("test -e /tmp/started").returncode)
            grid.sh(f"{disturbance}; sleep 1; rm /tmp/started")
            job.billed()
            assert (job.state() or "").count("E") == 0 and not grid.attempt("qselect -qs E").stdout
        grid.attempt("qdel -u alice")
    grid.sh("rm -f /tmp/started")


@pytest.mark.faults
def test_a_running_parallel_job_can_start_its_tasks_on_an_unhealthy_node(grid):
    job = grid.qsub(f"{PAUSE}qrsh -inherit pool echo done", "-pe smp 2").paused()
    with grid.knobs("DOCKER_NET_MODE = nonsense"):
        job.resume()
        assert [(bill["failed"], bill["exit_status"]) for bill in job.billed(2)] == [(0, 0)] * 2
    assert job.output() == "done\n"


def test_a_jobs_warnings_reach_it(grid):
    script = "trap 'echo {0}; {1}' {0}\n: >paused; while :; do sleep 0.2 || :; done"
    timed, noticed = (
        grid.qsub(script.format("USR1", "exit"), "-l s_rt=20"),
        grid.qsub(script.format("USR2", "exit"), "-notify"),
    )
    grid.sh(f"qdel {noticed.paused().number}")
    timed.billed(), noticed.billed()
    assert (timed.output().split()[-1], noticed.output().split()[-1]) == ("USR1", "USR2")
