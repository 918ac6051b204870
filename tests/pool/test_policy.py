"""Requests, bandwidth, traffic classes, egress rules, quotas and slot ads."""

import re

import pytest
from harness import CHECKOUT, MB, PAUSE, assert_carried, get, put, python
from jobs import HELD, IDLE

UNIVERSES = ("vanilla", "docker")
NOW = "busybox cut -d' ' -f1 /proc/uptime\n"
CLASSES = """
DOCKER_NET_CLASSES = Site, storage
DOCKER_NET_CLASS_SITE = 192.0.2.0/24, 2001:db8:1::/64
DOCKER_NET_CLASS_storage = 192.0.2.3
"""


def both_ways(count, universe="vanilla"):
    """BusyBox's wc reads only about 1 Gb/s on a slow machine, so a job that has the node's own uses that."""
    download = get(count, counter="wc -c") if universe == "vanilla" else get(count)
    return NOW + download + NOW + put(count) + NOW


def rates(job, count):
    """In Mb/s, for each transfer that the job has timed."""
    times = [float(line) for line in job.output().split()]
    return [
        count * 8 / 10**6 / (end - start) for n in range(0, len(times), 3) for start, end in steps(times[n : n + 3])
    ]


def steps(times):
    return [(times[0], times[1]), (times[1], times[2])]


@pytest.fixture
def more_hosts(pool):
    """The far host is also 192.0.2.3, and 203.0.113.9 beyond the default route."""
    addresses = "for a in 192.0.2.3 203.0.113.9; do ip address {} $a/32 dev eth0; done"
    with pool.changed(addresses.format("add"), addresses.format("del"), far=True):
        yield


@pytest.mark.alone
def test_a_job_gets_the_bandwidth_it_requests_both_ways_and_an_unshaped_one_is_not_held_back(pool, losses):
    assert pool.machine()["TotalBandwidth"] == int(pool.sh("cat /sys/class/net/bond1/speed"))
    cases = [("vanilla", 10), ("docker", 10), ("docker", 100), ("vanilla", 1000)]
    sizes = [megabits * 400_000 for _, megabits in cases]
    jobs = [
        pool.submit(PAUSE + both_ways(size, universe), universe, request_bandwidth=megabits)
        for (universe, megabits), size in zip(cases, sizes, strict=True)
    ]
    free, greedy = pool.submit(PAUSE + both_ways(200 * MB)), pool.submit("true", request_bandwidth=9500)
    for job in (*jobs, free):
        job.scratch()
    assert greedy.ad()["JobStatus"] == IDLE  # the node's bandwidth is spoken for
    for job in (*jobs[:3], free):
        job.resume()
    assert "NetworkBandwidth" not in free.succeeded() and min(rates(free, 200 * MB)) > 200
    for job in jobs[:3]:  # the fastest job needs the cores to itself
        job.succeeded()
    jobs[3].resume()
    for job, (_, megabits), size in zip(jobs, cases, sizes, strict=True):
        ad = job.succeeded()
        print(megabits, rates(job, size))
        assert rates(job, size) == pytest.approx([megabits] * 2, rel=0.1)
        assert (ad["NetworkBandwidth"], ad["DockerNetGaps"]) == (megabits, "")
        assert_carried(ad["NetworkIn"], size)
        assert_carried(ad["NetworkOut"], size)
    greedy.succeeded()


@pytest.mark.slow
@pytest.mark.alone
def test_root_throttles_a_running_job_and_lifts_the_limit(pool, losses):
    job = pool.submit((PAUSE + both_ways(20 * MB)) * 2)
    job.scratch()
    for user, words, complaint in (
        ("alice", f"{job.id} 1G", "only root"),
        ("root", "999999.0 10", "no job '999999.0'"),
        ("root", f"{job.id} fast", "expected a rate"),
    ):
        done = pool.attempt(f"condor_docker_net throttle {words}", user=user)
        assert done.returncode == 1 and complaint in done.stderr
    assert "80 Mb/s" in pool.sh(f"condor_docker_net throttle {job.id} 80 Mb/s")
    pool.kill_daemon()
    job.resume()
    job.scratch()
    pool.sh(f"condor_docker_net throttle {job.cluster} off")
    job.resume()
    assert not job.succeeded().get("NetworkBandwidth")
    assert rates(job, 20 * MB)[:2] == pytest.approx([80, 80], rel=0.1) and min(rates(job, 20 * MB)[2:]) > 160


@pytest.mark.core
def test_classes_add_up_and_egress_rules_hold_through_a_flush(pool, more_hosts):
    rules = "DOCKER_NET_EGRESS = deny 192.0.2.2 udp; allow site tcp 5001; allow 203.0.113.0/24 port 5000-5002; deny any"
    moves = get(3 * MB) + get(5 * MB, "192.0.2.3") + put(2 * MB, "192.0.2.3") + put(4 * MB, "203.0.113.9")
    denied = "if echo who | busybox nc -w 30 192.0.2.1 9618; then exit 1; fi\n"  # the collector listens there
    with pool.configured(CLASSES + rules):
        before = pool.inventory()
        jobs = [pool.submit(denied + moves, universe) for universe in UNIVERSES]
        flushed = pool.submit(denied + moves + PAUSE + denied + moves)
        ads = [job.succeeded() for job in jobs]
        flushed.wait("its upload", lambda ad: (ad.get("NetworkOut") or 0) > 6 * MB)
        link = flushed.journal()["link"]["name"]
        pool.sh(f"nft delete table netdev {link}")
        pool.wait("the table", lambda: link in pool.sh("nft list tables"))
        flushed.resume()
        ads.append(flushed.succeeded())
    for ad, times in zip(ads, (1, 1, 2), strict=True):
        for name, payload in (("In_site", 3), ("In_storage", 5), ("Out_storage", 2), ("Out_outside", 4)):
            assert_carried(ad["Network" + name], times * payload * MB)
        for total in ("NetworkIn", "NetworkOut"):
            assert sum(ad[f"{total}_{name}"] for name in ("site", "storage", "outside")) == ad[total]
        assert ad["NetworkDeniedPackets"] == times and ("flushed" in ad["DockerNetGaps"]) == (times == 2)
    assert f'"NetworkIn_storage": {ads[0]["NetworkIn_storage"]}' in jobs[0].records()[0]["details"]
    pool.assert_as_before(before)


FLOOD = python("""
import socket
sender = socket.socket(type=socket.SOCK_DGRAM)
for _ in range(300_000):
    sender.sendto(bytes(100), ("192.0.2.2", 5009))""")


def test_a_quota_cuts_a_job_off_or_holds_it(pool):
    def is_final(ad):
        return ad["DockerNetState"] == "final"

    def at_far_host():
        return sum(map(int, pool.sh("cat /sys/class/net/eth0/statistics/[rt]x_bytes", far=True).split()))

    with pool.configured("DOCKER_NET_QUOTA = 20 MB\nDOCKER_NET_QUOTA_ACTION = TARGET.AtQuota"):
        start = at_far_host()
        cut = pool.submit(FLOOD + "echo survived").succeeded()
        assert 19 * MB < at_far_host() - start < 21 * MB
        hold = {"my_AtQuota": '"hold"'}
        jobs = [
            pool.submit(move(500 * MB) + ": >result", universe, transfer_output_files="result", **hold)
            for universe in UNIVERSES
            for move in (get, put)
        ]
        modest = pool.submit(get(10 * MB) + put(9 * MB), **hold)
        escaping = pool.submit("true", "docker", docker_network_type="host")
        held = [job.held() and job.wait("its totals", is_final, held_is_fine=True) for job in jobs]
        assert modest.succeeded()["NetworkQuotaExceeded"] is False
        assert "DockerNetworkType" in escaping.held()["HoldReason"] and escaping.ad()["HoldReasonSubCode"] == 107
    for ad in (cut, *held):
        print(ad["NetworkIn"] + ad["NetworkOut"])
        assert 19 * MB < ad["NetworkIn"] + ad["NetworkOut"] < 21 * MB
        assert (ad["NetworkQuotaExceeded"], ad["DockerNetState"]) == (True, "final")
    assert all("network quota of 20,000,000 bytes" in ad["HoldReason"] for ad in held)
    pool.sh(f"condor_release {jobs[0].id}")
    assert jobs[0].wait("its next run", lambda ad: ad["DockerNetRun"] == 2, held_is_fine=True)
    assert jobs[0].succeeded().get("NetworkQuotaExceeded") is None


@pytest.mark.slow
def test_the_manuals_periodic_hold_spares_a_new_run_and_a_finished_job(pool):
    (recipe,) = re.findall(r"```\n(SYSTEM_PERIODIC_HOLD_NAMES.*?)```", (CHECKOUT / "docs/policy.md").read_text(), re.S)
    first_run = "busybox grep -qx 'NumShadowStarts = 1' .job.ad"
    with pool.configured(recipe.replace("50e9", "5e6") + "STARTER_INITIAL_UPDATE_INTERVAL = 6", setup=True):
        job = pool.submit(f"if {first_run}; then\n{put(6 * MB)}fi\n{PAUSE}")
        assert pool.run(put(6 * MB))["NetworkOut"] > 5e6
        assert "sent" in job.held()["HoldReason"]
        pool.sh(f"condor_release {job.id}")
        job.wait("the new run's totals", lambda ad: ad["DockerNetRun"] == 2)
        job.resume()
        assert job.succeeded()["NumShadowStarts"] == 2


@pytest.mark.core
def test_a_malformed_request_holds_only_its_job_and_one_we_cannot_serve_waits(pool):
    malformed = {
        "RequestBandwidth": {"request_bandwidth": '"fast"'},
        "Bandwidth": {"request_bandwidth": "-5"},
        "RequestedVLAN": {"my_RequestedVLAN": '"1; flush ruleset"'},
        "RequestedVLAN = 5000": {"my_RequestedVLAN": 5000},
        "InboundConnectivity": {"my_InboundConnectivity": '"yes"'},
        "web_ContainerPort": {"my_ContainerServiceNames": '"web"'},
        "TARGET.WantMode": {"my_WantMode": '"x\\"; y"'},
    }
    with pool.configured("DOCKER_NET_MODE = TARGET.WantMode"):
        unserved = pool.submit("true", my_RequestedVLAN=10)
        jobs = {name: pool.submit("true", **commands) for name, commands in malformed.items()}
        assert pool.run("true", request_bandwidth=2.5)["NetworkBandwidth"] == 3
        for name, job in jobs.items():
            assert name in job.wait("the hold", lambda ad: ad["JobStatus"] == HELD)["HoldReason"]
        assert [job.ad()["HoldReasonSubCode"] for job in jobs.values()] == [108, 108, 109, 109, 101, 101, 101]
        assert "NumShadowStarts" not in unserved.ad()
        assert "DockerNetHealthy" in pool.sh(f"condor_q {unserved.id} -af:r Requirements")


def test_a_job_without_connectivity_has_only_its_loopback(pool, either_way_in):
    script = "busybox ip -o link\nif busybox nc -w 5 192.0.2.2 5001; then exit 1; fi\n"
    jobs = [pool.submit(script, universe, my_OutboundConnectivity="false") for universe in UNIVERSES]
    for job in jobs:
        ad = job.succeeded()
        assert (ad["NetworkMode"], ad["NetworkIn"], ad["NetworkOut"]) == ("none", 0, 0)
        assert "LOOPBACK,UP" in job.output() and "eth0" not in job.output()


def test_a_vanilla_job_serves_the_far_host_on_a_published_port(pool, either_way_in):
    serve = 'busybox nc -l -p 8080 -e echo "$DOCKER_NET_HOST $DOCKER_NET_PORT_web $DOCKER_NET_ADDRESS" &\n'
    with pool.configured("DOCKER_NET_EGRESS = deny any"):
        job = pool.submit(serve + PAUSE, my_ContainerServiceNames='"web"', my_web_ContainerPort=8080)
        ad = job.wait("the port", lambda ad: ad.get("web_HostPort"))
    answer = pool.sh(f"busybox nc 192.0.2.1 {ad['web_HostPort']}", far=True)
    assert answer.split() == ["192.0.2.1", str(ad["web_HostPort"]), ad["NetworkAddress"]]


@pytest.mark.core
def test_one_query_ranks_the_slots_by_traffic_and_nothing_stale_stays(pool, losses):
    def ranking():
        query = "condor_status -constraint 'NetworkRate > 0' -sort NetworkRate -af DockerNetJob NetworkInRate"
        return {job: int(rate) for job, rate in map(str.split, pool.sh(query).splitlines())}

    def settled():
        rows = ranking()
        return list(rows) == [slow.id, fast.id] and rows == pytest.approx({fast.id: 2.5e6, slow.id: 0.5e6}, rel=0.2)

    slow, fast = (pool.submit(get(2000 * MB), request_bandwidth=megabits) for megabits in (4, 20))
    pool.wait("both rates", settled)
    pool.wait("the sum", lambda: pool.machine()["TotalNetworkInRate"] == pytest.approx(3e6, rel=0.2))
    assert pool.sh(f"cat /sys/class/net/{fast.journal()['link']['name']}/ifalias") == f"job {fast.id}\n"
    stamps = pool.sh("condor_status -constraint 'NetworkIn > 0' -af 'time() - DockerNetSampleTime'").split()
    assert len(stamps) == 2 and all(0 <= int(age) < pool.patience for age in stamps)
    pool.empty()
    stale = "condor_status -constraint 'NetworkIn =!= undefined || TotalNetworkRate =!= 0' -af Name"
    pool.wait("clean slots", lambda: not pool.sh(stale))
