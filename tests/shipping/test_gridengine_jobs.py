"""Grid Engine's own tools tell the truth about a job with containers, and its job control reaches them."""

import json
import re
import shlex

import pytest
from grid import BURN, DOCKER, cluster
from harness import MB, PAUSE, MiB, assert_carried, get, put, spike, write_direct

pytestmark = [pytest.mark.gridengine, pytest.mark.slow]
TICKING = "sh -c 'while :; do echo >>/out/$0; sleep 0.2; done'"
COMPOSE = {"services": {"work": {"image": "sandbox/busybox", "command": "sleep 999", "pull_policy": "never"}}}
# Root's containers: one detached, one of Compose, and one that has left Grid Engine's group.
LASTING = (
    "docker run -d sandbox/busybox sleep 999\n"
    f"echo '{json.dumps(COMPOSE)}' >compose.yaml; docker compose up -d\n"
    "docker run -d sandbox/busybox su -c 'sleep 999' root\n"
)


@pytest.fixture(scope="module")
def running_grid(request):
    with cluster(request) as grid:
        yield grid


def contained(script, options=""):
    return f"docker run --rm {options} sandbox/busybox sh -ec {shlex.quote(script)}\n"


def without_group(script):
    """execd does not see these processes."""
    return contained(f"su -c {shlex.quote(script)} root")


@pytest.mark.core
def test_qacct_has_the_job_with_its_containers_once_and_the_share_tree_is_charged(grid):
    tree = "id=0\nname=Root\ntype=0\nshares=1\nchildnodes=1\nid=1\nname=default\ntype=0\nshares=1\nchildnodes=NONE\n"
    grid.sh("cat >/tmp/tree; qconf -Astree /tmp/tree", stdin=tree.encode())
    work = f"{BURN.format(3)}\n{spike(200)}cd /out; {write_direct(20)}{get(5 * MB)}{put(2 * MB)}times >inner"
    job = grid.qsub(f"{BURN.format(2)}\n{get(3 * MB)}{contained(work, '-v $PWD:/out')}times >times")
    bill, (run,) = job.succeeded(), job.runs()
    own, inner = (
        sum(60 * int(m) + float(s) for m, s in re.findall(r"(\d+)m ?([\d.]+)s", grid.sh(f"cat {job.folder}/{name}")))
        for name in ("times", "inner")
    )
    assert own > 1 and run["AdoptedCpuSeconds"] >= inner > 2
    parts = run["RemoteUserCpu"] + run["RemoteSysCpu"] + run["AdoptedCpuSeconds"]
    assert bill["cpu"] == pytest.approx(parts, abs=0.05)
    # The shepherd and the Docker proxy take a little, and far more in the emulator.
    assert 0 <= bill["cpu"] - own - run["AdoptedCpuSeconds"] < (20 if grid.is_vm else own)
    assert 200 * MiB < 1024 * bill["ru_maxrss"] < 300 * MiB
    assert 20 * MiB <= 512 * bill["ru_oublock"] < 22 * MiB
    assert (bill["ru_msgrcv"], bill["ru_msgsnd"]) == (run["NetworkIn"], run["NetworkOut"])
    assert_carried(run["NetworkIn"], 8 * MB)
    assert_carried(run["NetworkOut"], 2 * MB)
    assert (run["Owner"], run["ExitCode"], run["Machine"], run["NetworkMode"]) == ("alice", 0, "pool", "node")

    def charged():
        monitor = "SGE_ROOT=/var/lib/gridengine /usr/lib/gridengine/sge_share_mon -c 1 -x -n"
        return float(re.search(r"\bcpu=([\d.]+)", grid.attempt(monitor).stdout + " cpu=0")[1])

    grid.wait("the share tree", lambda: charged() >= 0.95 * bill["cpu"])


@pytest.mark.core
def test_qstat_shows_a_containers_use_live(grid):
    job = grid.qsub(contained(f"{BURN.format(3)}; dd if=/dev/zero bs=200M count=1 | sleep 999"))

    def usage():
        shown = re.search(r"cpu=\d+:\d+:(\d+).*maxvmem=([\d.]+)([MG])", grid.sh(f"qstat -j {job.number}"))
        return shown and int(shown[1]) >= 2 and (shown[3] == "G" or float(shown[2]) >= 200)

    grid.wait("its use", usage)


@pytest.mark.core
@pytest.mark.parametrize("ending", ["exit", "qdel", "h_rt"])
def test_containers_end_with_the_job(grid, ending):
    job = grid.qsub(LASTING + PAUSE, f"-l h_rt={grid.patience // 3}" * (ending == "h_rt")).paused()
    assert len(grid.sh("docker ps -q").split()) == 3
    grid.sh({"exit": f"rm {job.folder}/paused", "qdel": f"qdel {job.number}", "h_rt": ""}[ending])
    (bill,) = job.billed()
    assert not grid.sh("docker ps -aq")
    assert bill["exit_status"] == (0 if ending == "exit" else 137)
    assert job.runs()[0]["ExitSignal"] == (None if ending == "exit" else 9)


@pytest.mark.core
def test_limits_count_containers_that_execd_cannot_see(grid):
    seconds = 30 if grid.is_vm else 3
    burner = grid.qsub(without_group("while :; do :; done"), f"-l h_cpu={seconds}")
    # h_vmem also limits the address space of Docker's client, which has more threads on a busy machine.
    hog = "export MALLOC_ARENA_MAX=1\n" + without_group("dd if=/dev/zero of=/dev/null bs={}M count=1")
    over = [grid.qsub(hog.format(1600), "-l h_vmem=1500M"), grid.qsub(hog.format(400), "-l h_rss=200M")]
    within = grid.qsub(hog.format(300), "-l h_rss=200M -pe smp 2")
    plain = grid.qsub(spike(400), "-l h_rss=200M")  # on stock, h_rss does nothing on Linux
    (bill,) = burner.billed()
    assert bill["exit_status"] == 137 and bill["cpu"] > seconds
    assert "limit of CPU time" in burner.runs()[0]["DockerNetGaps"]
    assert [job.billed()[0]["exit_status"] for job in over] == [137, 137]
    within.succeeded(), plain.succeeded()


@pytest.mark.core
def test_suspend_and_resume_reach_containers_and_a_suspended_job_can_be_deleted(grid):
    starts = "".join(f"docker run -d -v $PWD:/out sandbox/busybox {TICKING} {name}\n" for name in ("one", "two"))
    job = grid.qsub(f"{starts}until test -s one -a -s two; do sleep 1; done\n{PAUSE}").paused()

    def ticking():
        script = f"cd {job.folder}; wc -c <one; wc -c <two; sleep 2; wc -c <one; wc -c <two"
        one, two, *later = grid.sh(script).split()
        return [one != later[0], two != later[1]]

    for command, expected in (("-sj", False), ("-usj", True), ("-sj", False)):
        grid.sh(f"qmod {command} {job.number}")
        grid.wait(f"qmod {command}", lambda expected=expected: ticking() == [expected] * 2)
        grid.kill_daemon()
    grid.sh(f"qdel {job.number}")
    job.billed()
    assert not grid.sh("docker ps -aq")


def test_who_may_use_docker_does_not_change_and_init_is_the_users_choice(grid):
    first = "cat /proc/1/comm"
    job = grid.qsub(f"{DOCKER} {first}\n{contained(first, '--init=false')}")
    denied = grid.qsub("docker ps 2>&1 | grep -i 'permission denied'", user="bob")
    job.succeeded(), denied.succeeded()
    assert job.output().split() == ["docker-init", "cat"]
    with grid.knobs('DOCKER_NET_CONTAINER_INIT = TARGET.JobName != "s6"'):
        job = grid.qsub(f"{DOCKER} {first}", "-N s6")
        job.succeeded()
    assert job.output() == "cat\n"


@pytest.mark.faults
@pytest.mark.parametrize("victim", ["daemon", "execd", "wrapper"])
def test_a_killed_process_costs_no_record_and_leaves_no_container(grid, victim):
    job = grid.qsub(f"{contained(get(2 * MB))}{LASTING}{PAUSE}{contained(get(MB))}").paused()
    if victim == "daemon":
        grid.kill_daemon()
    elif victim == "execd":
        grid.sh("pkill -9 -x sge_execd; sandbox-service stop execd; sandbox-service start execd")
    grid.sh("pkill -9 -x sge_shepherd-dn" if victim == "wrapper" else f"rm {job.folder}/paused")
    (bill,), (run,) = job.billed(), job.runs()
    assert_carried(run["NetworkIn"], (2 if victim == "wrapper" else 3) * MB)
    assert victim == "wrapper" or (bill["failed"], bill["ru_msgrcv"]) == (0, run["NetworkIn"])
    assert not grid.sh("docker ps -aq; pgrep -u alice -f 'job_script[s]' || :")
