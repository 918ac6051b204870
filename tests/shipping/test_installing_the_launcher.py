"""An upgrade from the first release, and then each way to install, with a C compiler and without."""

import contextlib
import json
import shlex

import pytest
from harness import CHECKOUT, GUEST, LIBEXEC, MB, PAUSE, assert_carried, get
from jobs import RUNNING
from shipped import (
    SHIPPED,
    VENV,
    copy_first_release,
    copy_source,
    download_dependencies,
    make_repository,
    pip,
    pip_install,
)
from sites import stock_pool
from ways import wait_for_way

pytestmark = pytest.mark.slow

JOURNAL = "/run/condor_docker_net/journal"
WHEEL = f"{SHIPPED}/wheels/condor_docker_net-*.whl"
URL = f"git+file://{SHIPPED}/repository@now"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    shipped = tmp_path_factory.mktemp("shipped")
    pip("wheel", "--no-deps", "-w", shipped / "wheels", CHECKOUT)
    copy_source(shipped / "repository")
    make_repository(shipped / "repository", "now")
    with stock_pool() as (node, _):
        download_dependencies(shipped / "wheels", node)
        node.copy(shipped, SHIPPED)
        node.sh(f"python3 -m venv {VENV}; ln -s {VENV}/bin/condor_docker_net {VENV}/bin/condor_qacct /usr/local/bin")
        pip_install(node, WHEEL)
        yield node


def install(node, what):
    pip_install(node, f"--force-reinstall --no-deps {what}")
    said = node.sh("condor_docker_net setup")
    node.wait_healthy()
    return said


def test_an_upgrade_from_the_first_release_under_running_jobs_loses_nothing(node, tmp_path):
    copy_first_release(tmp_path)
    node.copy(tmp_path, "/opt/first")
    install(node, "/opt/first")
    earlier = node.submit(get(MB))
    earlier.succeeded()

    twice = get(5 * MB) + PAUSE + get(5 * MB) + "echo done"
    restarting = get(5 * MB) + f"if test ! -e steps; then : >steps; {PAUSE} exit 85; fi; echo done"
    checkpoints = {"checkpoint_exit_code": 85, "transfer_checkpoint_files": "steps"}

    def start_jobs():
        jobs = [node.submit(twice), node.submit(restarting, **checkpoints)]
        for job in jobs:
            job.scratch()
        return jobs

    jobs = [node.submit(twice, "docker"), node.submit(restarting, "docker", **checkpoints), *start_jobs()]
    with node.configured("DOCKER_NET_ENTER = privileged", setup=True):
        jobs += start_jobs()
    for job in jobs:
        job.scratch()
        job.wait("running", lambda ad: ad["JobStatus"] == RUNNING)
    assert node.sh(f"head -c 2 {LIBEXEC}/wrapper") == "#!"
    halves = (
        f"{get(5 * MB)}: >$0.half; until test -e /tmp/upgraded; do sleep 0.2; done\n{get(5 * MB)}: >$0.done; sleep 999"
    )
    node.sh("gpasswd -a alice docker")
    with node.configured("DOCKER_NET_CONTAINERS = true"):
        adopting = node.submit(
            f"docker run -d -v /tmp:/tmp sandbox/busybox sh -ec {shlex.quote(halves)} /tmp/guest\n" + PAUSE,
            environment="PATH=/usr/bin",
        )
        adopting.scratch()
    node.sh(f"condor_docker_net track -j {adopting.id} -b -- sh -ec {shlex.quote(halves)} /tmp/tracked >/dev/null 2>&1")
    node.wait("the first halves", lambda: not node.attempt("ls /tmp/guest.half /tmp/tracked.half").returncode)
    assert {json.loads(line)["version"] for line in node.sh(f"awk 1 {JOURNAL}/*").splitlines()} == {1}

    assert "restarted the daemon" in install(node, WHEEL)
    assert "ELF" in node.sh(f"head -c 4 {LIBEXEC}/wrapper")
    for job in (jobs[2], jobs[4]):
        inside = node.sh(f"condor_ssh_to_job -auto-retry {job.id} ls /sys/class/net", user="alice")
        assert inside.split() == ["eth0", "lo"]
    for job in jobs:
        job.resume()
    for job in jobs:
        ad = job.succeeded()
        assert_carried(ad["NetworkIn"], 10 * MB)
        assert (ad["NumShadowStarts"], ad["DockerNetState"], job.output()) == (1, "final", "done\n")
        assert job.records()[0]["network_in"] == ad["NetworkIn"]
    node.sh("touch /tmp/upgraded")
    node.wait("the second halves", lambda: not node.attempt("ls /tmp/guest.done /tmp/tracked.done").returncode)
    adopting.resume()
    ad = adopting.succeeded()
    for total in (ad["NetworkIn"], ad["AdoptedNetworkIn"], adopting.records()[0]["network_in"]):
        assert_carried(total, 20 * MB)
    node.empty()
    assert node.sh("docker ps -aq") == "" and not node.attempt("pgrep -f '[s]leep 999'").stdout
    assert_carried(earlier.records()[0]["network_in"], MB)
    assert "Traceback" not in node.sh("cat /var/log/condor_docker_net/daemon.log")


@pytest.mark.parametrize("has_compiler", [True, False], ids=["compiler", "no-compiler"])
@pytest.mark.parametrize("source", [WHEEL, URL], ids=["wheel", "git"])
def test_it_installs_and_runs_jobs(node, source, has_compiler):
    is_compiled = has_compiler or source == WHEEL
    hidden = node.changed("mv /usr/bin/cc /usr/bin/cc-hidden", "mv /usr/bin/cc-hidden /usr/bin/cc")
    node.empty()
    with contextlib.nullcontext() if has_compiler else hidden:
        said = install(node, source)
        findings = json.loads(node.sh("condor_docker_net doctor --json"))
    (launcher,) = (finding for finding in findings if finding["check"] == "launcher")
    assert launcher["level"] == ("ok" if is_compiled else "warning")
    assert ("its Python twin" in launcher["text"]) == ("its Python twin" in said) == (not is_compiled)
    wait_for_way(node, "privileged" if is_compiled else "user")

    missing = node.submit("", executable="/no/such/program", transfer_executable="false")
    jobs = [node.submit(get(5 * MB) + "ls /sys/class/net", universe) for universe in ("vanilla", "docker")]
    for job in jobs:
        ad = job.succeeded()
        assert_carried(ad["NetworkIn"], 5 * MB)
        assert (ad["DockerNetState"], job.output().split()) == ("final", ["eth0", "lo"])
    assert missing.held()["HoldReasonCode"] == 6


def test_a_job_that_dodges_the_twin_is_held_and_not_silently_uncounted(node):
    """LD_PRELOAD reaches into Python: here every step of entering seems to succeed, and does nothing."""
    assert node.sh(f"head -c 2 {LIBEXEC}/wrapper") == "#!"  # as the test before has left it
    node.sh(f"cc -shared -fPIC -o dodge.so {GUEST}/dodge.c", user="alice")
    job = node.submit("sleep 60", environment="LD_PRELOAD=/home/alice/dodge.so")
    assert "did not enter its namespace" in job.held()["HoldReason"]
    assert all("did not enter its namespace" in record["gaps"] for record in job.records(3))
    assert node.machine()["DockerNetHealthy"]
