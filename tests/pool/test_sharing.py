"""Limits for a node, an owner, a group and a class. A busy machine can only make jobs slower, so these tests check that
no limit is exceeded; shipping/test_shared_rates.py checks that each job gets its share.
"""

import functools

import pytest
from control import CLASSES, STORAGE, all_moving, greedy, rates, running
from harness import MB, PAUSE, assert_carried, fails, get, put, python
from prometheus_client.parser import text_string_to_metric_families
from wire import FAR, site_network

METRICS = "/srv/metrics"


def settles(pool, what, holds):
    """Wait until the jobs' Mb/s over three seconds are as `holds` wants."""
    pool.wait(what, lambda: print(found := rates([pool], 3)) or holds(found))


def metrics_of(pool, group):
    """The node's figures and the group's, by their name and their class or outcome."""
    text = pool.attempt(f"cat {METRICS}/*.prom").stdout
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {
        (one.name.removeprefix("condor_docker_net_"), one.labels.get("class", one.labels.get("outcome"))): one.value
        for one in samples
        if one.labels.get("group", group) == group
    }


@pytest.mark.core
def test_jobs_share_the_nodes_limit_through_a_restart_and_leave_nothing(pool, losses):
    def is_shared(limit):
        return lambda found: 0.7 * limit < sum(found.values()) < 1.03 * limit and found[one.id] > 0.35 * limit

    before = pool.inventory()
    one = pool.submit(greedy())  # it is running before there is a limit
    all_moving([pool], [one])
    assert "cdnup" not in pool.sh("ip link; nft list tables")
    with pool.configured("DOCKER_NET_NODE_LIMIT = 40 Mb/s"):
        many = pool.submit(greedy(connections=2), "docker", user="bob", count=3)
        all_moving([pool], many)
        settles(pool, "halves", is_shared(40))
        pool.kill_daemon()
        pool.sh("ip link delete cdnupToJobs")
        with pool.configured("DOCKER_NET_NODE_LIMIT = 20", name="61-lower"):
            settles(pool, "halves of the new limit", is_shared(20))
        ad = pool.run(get(2 * MB) + put(2 * MB))
        assert_carried(ad["NetworkIn"], 2 * MB)
        assert ad["DockerNetGaps"] == pool.no_gaps
        assert "for all jobs" in running(pool)[many[0].id]["NetworkThrottledBy"]
        pool.empty()
    pool.assert_as_before(before)


def test_groups_get_even_shares_before_their_owners_do(pool, losses):
    with pool.configured("DOCKER_NET_NODE_LIMIT = 40"):
        alone = pool.submit(greedy(), accounting_group="small")
        alices = pool.submit(greedy(), accounting_group="large")
        bobs = pool.submit(greedy(), user="bob", count=2, accounting_group="large")
        all_moving([pool], [alone, alices, *bobs])
        shares = {alone.id: 20, alices.id: 10, bobs[0].id: 5, bobs[1].id: 5}
        settles(pool, "the shares", lambda found: all(0.8 < found[job] / due < 1.2 for job, due in shares.items()))


def test_auto_is_just_under_the_uplinks_speed_and_the_metrics_show_limits_drops_and_refusals(pool, losses):
    knobs = f"""{CLASSES}
DOCKER_NET_NODE_LIMIT = auto
DOCKER_NET_NODE_LIMIT_STORAGE = 16
DOCKER_NET_QUOTA = 500 GB
DOCKER_NET_METRICS_DIR = {METRICS}
"""
    speed = int(pool.sh("cat /sys/class/net/$(ip route show default | awk '{print $5; exit}')/speed"))
    flood = python(f"""
import socket, time
sender = socket.socket(type=socket.SOCK_DGRAM)
sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
for _ in range(2000):
    [sender.sendto(bytes(1400), ({STORAGE!r}, 9)) for _ in range(200)]
    time.sleep(0.05)""")
    metrics = functools.partial(metrics_of, pool, "metered")
    with pool.changed(f"mkdir {METRICS}", f"rm -r {METRICS}"), pool.configured(knobs):
        old = pool.wait("the metrics", metrics)

        def has_grown(*key):
            return metrics().get(key, 0) > old.get(key, 0)

        job = pool.submit(flood, request_bandwidth=8, accounting_group="metered")
        pool.submit(PAUSE)  # without a job that may use it all, no queue is as wide as the limit
        pool.submit("true", my_OutboundConnectivity="no").held()
        pool.wait("the drops", lambda: has_grown("account_dropped_packets_total", None))
        pool.wait("the refusal", lambda: has_grown("refused_starts_total", "hold"))
        pool.wait("the job's time", lambda: metrics().get(("job_throttled_seconds_total", None)))
        new, queues = metrics(), pool.sh("tc class show dev cdnupToJobs; tc class show dev cdnupFromJobs")
        assert running(pool)[job.id]["NetworkThrottledBy"] == "its own request of 8 Mb/s"
        pool.empty()
    assert sum(" root " in line and f"ceil {speed * 95 // 100}Mbit" in line for line in queues.splitlines()) == 2
    assert [new["node_limit_bytes_per_second", name] for name in ("any", "storage")] == [0.95 * speed * 125_000, 2 * MB]
    assert (new["job_limit_bytes_per_second", None], new["job_quota_bytes", None]) == (MB, 500_000 * MB)
    assert [new[key] - old[key] for key in new if key[0] == "refused_starts_total"] == [1, 0, 0]


def test_owners_groups_and_classes_have_limits_of_their_own(pool, losses):
    knobs = f"""{CLASSES}
DOCKER_NET_OWNER_LIMIT = TARGET.Owner == "bob" ? 12 : undefined
DOCKER_NET_GROUP_LIMIT = TARGET.AcctGroup =?= "guests" ? "8 Mb/s" : off
DOCKER_NET_BANDWIDTH_STORAGE = TARGET.WantStorage
DOCKER_NET_NODE_LIMIT_OUTSIDE = 40
"""
    with pool.configured(knobs):
        bobs = pool.submit(greedy(STORAGE), user="bob", count=2)
        guests = pool.submit(greedy(STORAGE), count=2, accounting_group="guests")
        stored, outside = pool.submit(greedy(STORAGE), my_WantStorage=60), pool.submit(greedy(), count=2)
        all_moving([pool], [*bobs, *guests, stored, *outside])
        limits = [(bobs, 12), (guests, 8), ([stored], 60), (outside, 40)]

        def holds(found):
            return all(0.7 * limit < sum(found[job.id] for job in jobs) < 1.05 * limit for jobs, limit in limits)

        settles(pool, "all four limits", holds)
        assert "DOCKER_NET" not in pool.sh("condor_docker_net doctor | grep knobs")


def test_a_request_is_a_ceiling_unless_the_job_may_borrow(pool, losses):
    with pool.configured("DOCKER_NET_NODE_LIMIT = 60\nDOCKER_NET_BORROW = TARGET.Borrows =?= true"):
        kept, borrowing = (pool.submit(greedy(), request_bandwidth=10, my_Borrows=flag) for flag in ("false", "true"))
        all_moving([pool], [kept, borrowing])
        settles(pool, "10 and 50", lambda found: 7 < found[kept.id] < 10.5 and 35 < found[borrowing.id] < 52)


@pytest.mark.core
def test_the_owner_learns_of_rules_quotas_and_limits_and_the_admin_of_their_sums(pool, losses):
    knobs = f"""{CLASSES}
DOCKER_NET_EGRESS = allow outside tcp 5001; deny outside
DOCKER_NET_QUOTA_OUTSIDE = 3 MB
DOCKER_NET_QUOTA_ACTION = TARGET.AtQuota =?= 1 ? hold : cut
DOCKER_NET_METRICS_DIR = {METRICS}
DOCKER_NET_METRICS_BY_JOB = false
"""

    metrics = functools.partial(metrics_of, pool, "told")
    script = fails("busybox nc -w 20 192.0.2.2 25 </dev/null") + f"({get(50 * MB)}) >/dev/null 2>&1 &\n"
    with pool.changed(f"mkdir {METRICS}", f"rm -r {METRICS}"), pool.configured(knobs):
        old = pool.wait("the metrics", metrics)
        job = pool.submit(script + PAUSE + get(8 * MB, STORAGE), request_bandwidth=10, accounting_group="told")
        held = pool.submit(get(50 * MB), my_AtQuota=1)
        pool.wait("the quota", lambda: "quota" in job.log())
        job.resume()
        ad = job.succeeded()
        assert (held.held()["HoldReasonSubCode"], "QUOTA_OUTSIDE" in held.ad()["HoldReason"]) == (102, True)
        job.records()
        pool.empty()
        pool.wait("the sums", lambda: metrics().get(("account_receive_bytes_total", "storage"), 0) >= 8 * MB)
        pool.sh(f"rm {METRICS}/*.prom; pkill -STOP -of 'bin/condor_docker_net [d]aemon'")
        pool.kill_daemon()
        new = pool.wait("the metrics", metrics)
    assert 2 * MB < ad["NetworkIn_outside"] + ad["NetworkOut_outside"] < 3.2 * MB
    assert (ad["NetworkQuotaExceeded"], ad["NetworkDeniedPackets"]) == (True, 1)
    assert 4 < ad["NetworkThrottledSeconds"] <= ad["RemoteWallClockTime"] + 1 and 5 < ad["BandwidthUsage"] < 12
    assert job.log().count("refused 192.0.2.2 tcp port 25 (deny outside)") == 1
    assert job.log().count("network quota of 3,000,000 bytes (DOCKER_NET_QUOTA_OUTSIDE)") == 1
    (row,) = (line.split() for line in job.log().partition("Job terminated")[2].splitlines() if "Bandwidth" in line)
    assert (float(row[-3]), row[-2]) == (pytest.approx(ad["BandwidthUsage"], abs=0.5), "10")
    told = " ".join(
        pool.wait("the run", lambda: pool.attempt(f"condor_qacct -j {job.id} --explain", user="alice").stdout).split()
    )
    for words in (
        "through its own request of 10 Mb/s",
        "192.0.2.2 tcp port 25",
        "request_bandwidth = 20",
        "request_memory = 100",
    ):
        assert words in told
    grown = {key: value - old.get(key, 0) for key, value in new.items()}
    assert grown["account_receive_bytes_total", "storage"] == ad["NetworkIn_storage"]
    assert (grown["account_denied_packets_total", None], grown["account_quota_exceeded_runs_total", None]) == (1, 1)
    assert grown["account_throttled_seconds_total", None] == pytest.approx(ad["NetworkThrottledSeconds"])
    assert not [name for name, _ in new if name.startswith("job_")]


def test_a_mistyped_policy_or_request_works_as_meant_or_is_named(pool):
    with pool.configured('DOCKER_NET_MODE = TARGET.Owner == "bob" ? none : undefined'):
        bobs = pool.submit("true", user="bob")
        misspelt = pool.submit("true", my_OutboundConectivity="false")
        word, fast = pool.submit("true", my_OutboundConnectivity="no"), pool.submit("true", request_bandwidth="fast")
        assert bobs.succeeded()["NetworkMode"] == "none"
        assert "did you mean OutboundConnectivity?" in misspelt.succeeded()["DockerNetGaps"]
        assert [job.held()["HoldReasonSubCode"] for job in (word, fast)] == [101, 108]
        done = pool.attempt("condor_submit executable=/bin/true request_bandwith=5 -queue 1", user="alice")
        assert "did you mean request_bandwidth?" in done.stdout + done.stderr
        done = pool.attempt("condor_submit executable=/bin/true request_bandwidth=5 hold=true -queue 1", user="alice")
        assert not done.returncode and "did you mean" not in done.stdout + done.stderr
    doubtful = 'DOCKER_NET_MODE = TARGET.Onwer == "bob" ? "none" : undefined\nDOCKERNET_QUOTA = 1 GB\n'
    with pool.configured(doubtful + "DOCKER_NET_BANDWIDTH = TARGET.Owner == bob ? 10 : 100"):
        told = " ".join(pool.sh("condor_docker_net doctor").split())
        for words in ("did you mean Owner?", "did you mean DOCKER_NET_QUOTA?", 'write "bob" for text'):
            assert words in told
    with pool.configured('DOCKER_NET_EGRESS = TARGET.Owner == "bob" ? "deny 10.0.0/8" : undefined'):
        done = pool.attempt("condor_docker_net doctor")
        assert done.returncode == 1 and "10.0.0/8" in done.stdout
        pool.wait_problem("DOCKER_NET_EGRESS")
        waiting = pool.submit("true", user="bob")
    assert waiting.succeeded().get("NumHolds", 0) == 0


@pytest.mark.slow
def test_jobs_in_node_mode_and_on_a_bridge_share_the_nodes_limit(pool, losses):
    knobs = f"""DOCKER_NET_NODE_LIMIT = 30
DOCKER_NET_MODE = TARGET.WantMode
DOCKER_NET_BRIDGE = site
DOCKER_NET_BRIDGE_ADDRESSES = 198.51.100.10-198.51.100.12/24 via {FAR}"""
    with site_network(pool), pool.configured(knobs):
        modes = {"nat": "192.0.2.2", "node": "192.0.2.2", "bridge": FAR}
        jobs = [pool.submit(greedy(host), my_WantMode=f'"{mode}"') for mode, host in modes.items()]
        all_moving([pool], jobs)
        assert [running(pool)[job.id]["NetworkMode"] for job in jobs] == list(modes)
        settles(pool, "thirds", lambda found: all(7 < found[job.id] < 12 for job in jobs) and sum(found.values()) < 31)
        pool.empty()
