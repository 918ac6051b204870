"""Each job's share of a 100 Mb/s link, on two hosts at default intervals. These need a quiet machine."""

import time

import pytest
from control import all_moving, greedy, rates, running
from harness import CONFIG_D, MB, put
from sites import two_hosts

pytestmark = [pytest.mark.slow, pytest.mark.rates]

LIMIT = 95
SETTLE, WINDOW = 4, 15
THROTTLE = "condor_docker_net throttle --pool"


@pytest.fixture(scope="module")
def running_hosts(request):
    with two_hosts(request, "--slots", "20") as (ep, ap):
        for host, interface in ((ep, "bond1"), (ap, "eth0")):
            host.sh(f"tc qdisc add dev {interface} root tbf rate 100mbit burst 100k limit 1m")
        yield ep, ap


def measured(ep, jobs, way="tx"):
    all_moving([ep], jobs, "NetworkIn" if way == "tx" else "NetworkOut")
    time.sleep(SETTLE)
    found = rates([ep], WINDOW, way)
    print({job: round(rate, 1) for job, rate in found.items()}, f"in all {sum(found.values()):.1f} Mb/s")
    return found


@pytest.mark.parametrize(("way", "script"), [("tx", greedy()), ("rx", put(10**6 * MB))], ids=["in", "out"])
def test_a_request_of_50_holds_against_15_greedy_jobs(hosts, losses, way, script):
    ep, ap = hosts
    with ep.configured(f"DOCKER_NET_NODE_LIMIT = {LIMIT}"):
        crowd, job = ap.submit(script, user="bob", count=15), ap.submit(script, request_bandwidth=50)
        found = measured(ep, [job, *crowd], way)
    assert 47 <= found[job.id] <= 50.5 and 0.93 * LIMIT < sum(found.values()) < LIMIT


def test_owners_get_halves_whatever_their_jobs_and_a_lone_job_gets_all(hosts, losses):
    ep, ap = hosts
    with ep.configured(f"DOCKER_NET_NODE_LIMIT = {LIMIT}"):
        one = ap.submit(greedy())
        assert measured(ep, [one])[one.id] >= 0.95 * LIMIT
        ten = ap.submit(greedy(connections=3), user="bob", count=10)
        for _ in ("alone", "beside a job that leaves its request idle"):
            found = measured(ep, [one, *ten])
            for share in (found[one.id], sum(found[job.id] for job in ten)):
                assert share == pytest.approx(LIMIT / 2, rel=0.1)
            idle = ap.submit("sleep 999", request_bandwidth=40, accounting_group="idle")
            ep.wait("the idle job", lambda idle=idle: running(ep).get(idle.id, {}).get("NetworkMode"))


def test_a_throttle_and_a_lowered_request_arrive_in_time(hosts, losses):
    ep, ap = hosts
    job = ap.submit(greedy(), request_bandwidth=50)
    all_moving([ep], [job])
    for command, rate, seconds in (
        (f"condor_qedit {job.id} RequestBandwidth 20", 20, 60),
        (f"{THROTTLE} {job.id} 5", 5, 30),
    ):
        began = time.monotonic()
        ap.sh(command)
        ep.wait(command, lambda rate=rate: running(ep)[job.id]["NetworkBandwidth"] == rate, seconds)
        print(f"{command}: {time.monotonic() - began:.0f} s")
        assert rates([ep], 5)[job.id] == pytest.approx(rate, rel=0.15)


def test_a_total_holds_over_two_execute_points_and_follows_the_demand(hosts, losses):
    """The access point becomes the second execute point. Each node's jobs fetch from the other host."""
    ep, ap = hosts
    ap.write(f"{CONFIG_D}/60-execute", "DAEMON_LIST = $(DAEMON_LIST) STARTD\nDOCKER =\n")
    ap.sh("mount --move /var/far/cgroup /sys/fs/cgroup; ip route add default via 192.0.2.1")
    ap.sh("condor_docker_net setup; sandbox-service stop condor; sandbox-service start condor")
    ap.wait("the service", lambda: not ap.attempt(f"{THROTTLE} --owner bob 40 --total").returncode)
    ep.sh("condor_reconfig -startd")  # or the new collector hears of it only after five minutes
    with ep.server("192.0.2.1", 5001):
        near = ap.submit(greedy(), user="bob", count=3, requirements='Machine == "pool"')
        far = ap.submit(greedy("192.0.2.1"), user="bob", requirements='Machine == "far"')
        all_moving([ep, ap], [*near, far])
        time.sleep(45)
        print(found := rates([ep, ap], 30))
        assert sum(found.values()) == pytest.approx(40, rel=0.15) and found[far.id] == pytest.approx(10, rel=0.15)
        ep.sh("pkill -STOP -u bob -f '^busybox (cat|wc)' --ns $$ --nslist uts")
        time.sleep(60)
        print(found := rates([ep, ap], 30))
        assert sum(found.values()) == pytest.approx(40, rel=0.15) and found[far.id] > 30
        ep.sh("pkill -CONT -u bob -f '^busybox (cat|wc)'")
