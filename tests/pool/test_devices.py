import contextlib

import pytest
from harness import MB, PAUSE, assert_carried, fails, get, put
from jobs import IDLE

PIP = "/opt/condor_docker_net/bin/pip"
CARDS = "/srv/cards"
KNOBS = f"""
DOCKER_NET_DEVICE_Fpga = fpga {CARDS}
DOCKER_NET_DEVICE_Tun = nodes /dev/net/tun, shared=2
DOCKER_NET_DEVICE_Nic = interfaces spare*
DOCKER_NET_MODE = TARGET.WantMode
"""
UNIVERSES = ("vanilla", "docker")


@pytest.fixture(scope="module")
def devices(running_pool):
    """The example plugin as a package of its own, and two spare wires to the far host."""
    pool = running_pool
    install = f"{PIP} install -q --no-index --no-build-isolation /opt/src/examples/fpga_plugin"
    cards = f"for c in {CARDS}/a {CARDS}/b; do mkdir -p $c/firmware; echo ok >$c/state; echo $c >$c/firmware/name; done"
    wires = """for n in 1 2; do
        ip link add spare$n type veth peer name wire$n netns far; ip address add 10.77.$n.1/24 dev spare$n
        ip -n far address add 10.77.$n.2/24 dev wire$n; ip -n far link set wire$n up
    done"""
    undo = f"{PIP} uninstall -qy fpga_plugin; rm -rf {CARDS} /opt/fpga; ip link del spare1; ip link del spare2"
    # Only an idle startd is restarted, and the starter of a removed job outlives the job's place in the queue.
    pool.wait("an idle node", lambda: pool.attempt("pgrep -x condor_starter").returncode)
    with pool.changed("\n".join([install, cards, wires]), undo), pool.configured(KNOBS, setup=True):
        pool.wait("the resources", lambda: pool.machine().get("TotalFpga") == 2)
        pool.wait_healthy()
        yield
        pool.wait("an idle node", lambda: pool.attempt("pgrep -x condor_starter").returncode)
    pool.wait("the plain node", lambda: (ad := pool.machine()).get("DockerNetHealthy") and "TotalFpga" not in ad)


@contextlib.contextmanager
def card_logs(pool):
    pool.sh(f"rm -f {CARDS}/*/log")
    logs = {}
    yield logs
    pool.empty()
    logs |= {card: pool.attempt(f"cat {CARDS}/{card}/log").stdout.splitlines() for card in "ab"}
    assert pool.sh("docker volume ls -q") == ""
    assert not pool.attempt("find /var/lib/condor_docker_net-volumes /dev/condor_docker_net -mindepth 1").stdout


@pytest.mark.core
def test_two_jobs_get_different_devices_while_a_third_waits(pool, devices, either_way_in):
    script = (
        'echo $FPGAS; cat /opt/fpga/$FPGAS/name; test -z "$(ls /opt/fpga/work)"; (cd /opt/fpga/work; : >x)\n'
        f"grep ' /opt/fpga/[ab] ro' /proc/self/mountinfo >&2\n{PAUSE}"
    )
    with card_logs(pool) as logs:
        jobs = [pool.submit(script, universe, request_fpga=1) for universe in UNIVERSES]
        for job in jobs:
            job.scratch()
        third = pool.submit(script, request_fpga=1)
        pool.run('test -z "$FPGAS"')
        assert third.ad()["JobStatus"] == IDLE
        pool.kill_daemon()
        for job in (*jobs, third):
            job.resume()
            job.succeeded()
    cards = {job: job.output().split()[0] for job in (*jobs, third)}
    assert {cards[jobs[0]], cards[jobs[1]]} == {"a", "b"}
    runtimes = dict(zip(cards, (*UNIVERSES, "vanilla"), strict=True))
    for card, log in logs.items():
        users = [job for job in cards if cards[job] == card]
        assert log == [line for job in users for line in (f"allocate {job.id} {runtimes[job]}", f"release {job.id}")]
        assert all(job.output().split()[1] == f"{CARDS}/{card}" for job in users)


@pytest.mark.slow
def test_an_unhealthy_device_goes_offline_and_comes_back(pool, devices):
    with card_logs(pool) as logs:
        with pool.changed(f"echo too hot >{CARDS}/a/state", f"echo ok >{CARDS}/a/state"):
            pool.wait("the offline card", lambda: "a" in str(pool.machine().get("OfflineFpga", "")))
            assert "a is offline: too hot" in pool.attempt("condor_docker_net status").stderr
            pair = pool.submit("true", request_fpga=2)
            assert pool.run("test $FPGAS = b", request_fpga=1) and pair.ad()["JobStatus"] == IDLE
        pair.succeeded()
    assert logs["a"] == [f"allocate {pair.id} vanilla", f"release {pair.id}"]


@pytest.mark.faults
def test_a_plugin_that_raises_or_hangs_costs_its_job_a_retry(pool, devices):
    """The plugin fails to open a log that is a directory, and waits for a reader of one that is a pipe."""
    with card_logs(pool), pool.configured("DOCKER_NET_HOOK_TIMEOUT = 8", name="61-brief"):
        with pool.changed(f"mkdir {CARDS}/a/log; mkfifo {CARDS}/b/log", f"rm -r {CARDS}/*/log"):
            jobs = [pool.submit("true", universe, request_fpga=1) for universe in UNIVERSES]
            pool.run("true")
            for cause in ("IsADirectoryError", "took more than 8 s"):
                pool.wait(
                    cause, lambda cause=cause: pool.ledger(f"gaps LIKE '%{cause}%' AND cluster >= {jobs[0].cluster}")
                )
        for job in jobs:
            assert job.succeeded()["DockerNetRun"] > 1


@pytest.mark.core
def test_device_nodes_and_spare_interfaces_are_lent_counted_and_handed_back(pool, devices):
    script = (
        """
exec 3<>$DOCKER_NET_TUN
until busybox ip address show $DOCKER_NET_NIC | grep -q 'inet 10.77'; do sleep 0.1; done
far=10.77.${DOCKER_NET_NIC#spare}.2
"""
        + get(5 * MB, "$far")
        + put(3 * MB, "$far")
        + get(2 * MB)
        + PAUSE
    )
    with card_logs(pool), pool.changed("chmod 600 /dev/net/tun", "chmod 666 /dev/net/tun"):
        jobs = [pool.submit(script, universe, request_tun=1, request_nic=1) for universe in UNIVERSES]
        pool.run(fails("(exec 3<>/dev/net/tun)"))
        for job in jobs:
            job.scratch()
        assert "spare" not in pool.sh("ip link")
        for job in jobs:
            job.resume()
            ad = job.succeeded()
            assert_carried(ad["NetworkIn"], 7 * MB)
            assert_carried(ad["NetworkOut"], 3 * MB)
        on_host = pool.run("true", request_tun=1, request_nic=1, my_WantMode='"host"')
    assert all(part in on_host["DockerNetGaps"] for part in ("/dev/net/tun could not", "spare"))
    assert [pool.sh(f"ip -br address show spare{n}").split()[1:3] for n in (1, 2)] == [
        ["DOWN", f"10.77.{n}.1/24"] for n in (1, 2)
    ]


@pytest.mark.faults
def test_a_device_that_cannot_be_allocated_goes_offline_and_takes_no_job_with_it(pool, devices):
    """The plugin lists card a as healthy, but cannot open its log."""
    with card_logs(pool), pool.changed(f"mkdir {CARDS}/a/log", f"rmdir {CARDS}/a/log"):
        jobs = pool.submit("test $FPGAS = b", request_fpga=1, count=3)
        warning = "a is offline: it cannot be allocated"
        pool.wait("the warning", lambda: warning in pool.attempt("condor_docker_net status").stderr)
        pool.wait("the offline card", lambda: "a" in str(pool.machine().get("OfflineFpga", "")))
        assert all("NumHolds" not in job.succeeded() for job in jobs) and pool.machine()["DockerNetHealthy"]
    pool.run("true", request_fpga=2)


@pytest.mark.faults
def test_a_plugin_that_exits_does_not_end_the_health_checks(pool, devices):
    source = pool.sh("echo /opt/condor_docker_net/lib/python*/site-packages/fpga_plugin.py").strip()
    for call, cause in (("sys.exit()", "SystemExit"), ("os._exit(0)", "ended without an answer")):
        with pool.changed(f"echo 'import os, sys; {call}' >>{source}", f"sed -i '$d' {source}"):
            pool.wait(cause, lambda cause=cause: cause in pool.attempt("condor_docker_net status").stderr)
    pool.wait("both cards", lambda: "offline" not in pool.attempt("condor_docker_net status").stderr)
    pool.run("true", request_fpga=2)
