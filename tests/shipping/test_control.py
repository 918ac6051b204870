"""What an admin does from the access point, and what HTCondor transfers for a job, on two hosts."""

import json
import time

import pytest
from control import CLASSES, OWN_PLUGIN, STORAGE, WEB, all_moving, greedy, rates, running, url, web_server
from harness import CONFIG_D, MB, PAUSE, assert_carried, get
from sites import accounted, set_pace, top, two_hosts

pytestmark = [pytest.mark.slow, pytest.mark.route]

THROTTLE = "condor_docker_net throttle --pool"


@pytest.fixture(scope="module")
def running_hosts(request):
    with two_hosts(request) as (ep, ap), web_server(ep):
        ep.write(f"{CONFIG_D}/60-classes", CLASSES)
        set_pace(request, ep, ap)
        ep.reconfig()
        for host in (ep, ap):  # the starter executes it by the path that the job gives
            host.write("/home/alice/own_plugin", OWN_PLUGIN, mode="755", user="alice")
        yield ep, ap


def own(count, host="192.0.2.2"):
    return {"transfer_plugins": "own=/home/alice/own_plugin", "transfer_input_files": f"own://{host}/{count}"}


def uploads(ap, job, begin, end, size):
    """The job's connections to the storage that whois finds for that time, and that ended with so many bytes sent."""
    begin, end = (time.strftime("%F %T", time.gmtime(when)) for when in (begin, end))
    ask = f"condor_docker_net whois --pool -b '{begin}' -e '{end}' --to {STORAGE}:{WEB} --json"
    rows = (row for row in json.loads(ap.attempt(ask).stdout or "[]") if row["ClusterId"] == job.cluster)
    return [row for row in rows if row["Until"] and (row["BytesOut"] or 0) > size]


def test_staging_is_counted_live_and_in_all_accounts(hosts, losses):
    ep, ap = hosts
    assert "staging" not in ep.sh("condor_docker_net doctor")  # its rules are not the site's
    ap.sh(f"head -c {4 * MB} /dev/zero >/home/alice/input", user="alice")
    files = {"transfer_input_files": f"{url(30 * MB)}, {url(5 * MB, STORAGE)}, /home/alice/input"}
    files |= {"transfer_output_files": "result", "transfer_output_remaps": f'"result = {url(0, STORAGE)}"'}
    slowly = "tc qdisc add dev eth0 root tbf rate 8mbit burst 70k limit 1m", "tc qdisc delete dev eth0 root"
    with ep.configured("DOCKER_NET_EGRESS = deny 192.0.2.2 tcp 5003\nDOCKER_NET_QUOTA = 3 MB"):
        with ap.changed(*slowly):
            job = ap.submit(f"head -c {7 * MB} /dev/zero >result\n" + get(MB), **files)
            (row,) = ap.wait("top", lambda: [row for row in top(ap) if row.get("NetworkStagedInRate", 0) > 200_000])
            assert row["Owner"] == "alice" and row["NetworkIn"] is None
            assert "STAGED/s" in ap.sh("condor_docker_net top --pool --once")
            assert job.wait("its staging", lambda ad: ad.get("NetworkStagedIn", 0) > MB)["NetworkStagedIn"] < 39 * MB
            ep.kill_daemon()
        users = ap.submit("true", **own(6 * MB))
        ad = job.succeeded()
        assert 6 * MB < users.succeeded()["NetworkStagedIn"] < 6.4 * MB
    (run,) = accounted(ap, job)
    assert_carried(ad["NetworkIn"], MB)
    assert "staging" not in ad["DockerNetGaps"] and 39 * MB < ad["NetworkStagedIn"] <= run["NetworkStagedIn"] < 41 * MB
    assert 5 * MB < run["NetworkStagedIn_storage"] < 5.4 * MB and 7 * MB < run["NetworkStagedOut_storage"] < 7.4 * MB
    assert run["NetworkStagedIn_storage"] + run["NetworkStagedIn_outside"] == run["NetworkStagedIn"]
    # The starter's last update may go before our last sample, and one of HTCondor 23 hears no sample.
    assert (
        ad.get("NetworkStagedOut") is None if ep.kind == "23" else 0 < ad["NetworkStagedOut"] <= run["NetworkStagedOut"]
    )
    by_class = {row["Class"]: row for row in json.loads(ap.sh("condor_qacct --by class --json"))}
    assert by_class["storage"]["StagedOutBytes"] >= run["NetworkStagedOut_storage"]
    (record,) = ep.ledger(f"cluster = {job.cluster}")
    (upload,) = ap.wait("the closed upload", lambda: uploads(ap, job, record["started"], time.time(), 7 * MB))
    assert int(record["ended"]) <= upload["From"] <= upload["Until"] + 1
    assert "staging" not in ep.wait(
        "the end", lambda: not ep.sh("ls /run/condor_docker_net/journal") and ep.sh("find /sys/fs/cgroup -type d")
    )


def test_whois_follows_a_long_upload_to_its_end_and_no_further(hosts, losses):
    ep, ap = hosts
    files = {"transfer_output_files": "result", "transfer_output_remaps": f'"result = {url(0, STORAGE)}"'}
    with ep.configured("DOCKER_NET_STAGING = police\nDOCKER_NET_BANDWIDTH = 4"):
        job = ap.submit(f"head -c {8 * MB} /dev/zero >result", **files)
        job.succeeded()
    accounted(ap, job)
    ended = ep.ledger(f"cluster = {job.cluster}")[0]["ended"]
    (upload,) = ap.wait("the upload", lambda: uploads(ap, job, ended + 10, time.time(), 8 * MB))
    assert upload["Until"] > ended + 12 and not uploads(ap, job, upload["Until"] + 5, upload["Until"] + 10, 0)


def test_under_police_url_transfers_obey_rules_quota_and_rate(hosts, losses):
    ep, ap = hosts
    knobs = """DOCKER_NET_STAGING = police
DOCKER_NET_EGRESS = allow storage; deny any
DOCKER_NET_QUOTA = TARGET.Quota ?: "3 MB"
DOCKER_NET_BANDWIDTH = 5"""
    ap.sh(f"head -c {20 * MB} /dev/zero >/home/alice/input", user="alice")
    with ep.configured(knobs):
        before = ep.inventory()
        denied = [ap.submit("true", transfer_input_files=url(100 * MB)), ap.submit("true", **own(100 * MB))]
        large = ap.submit("true", **own(100 * MB, STORAGE))
        slow = ap.submit("true", my_Quota=10 * MB, **own(6 * MB, STORAGE))
        spent = ap.submit(f"({get(2 * MB, STORAGE)}) >/dev/null 2>&1 &\n{PAUSE}", **own(2 * MB, STORAGE))
        plain = ap.submit("true", transfer_input_files="/home/alice/input")
        assert plain.succeeded()["NetworkStagedIn"] > 20 * MB  # from the access point, which no rule concerns
        slow.succeeded()
        assert slow.ended()["TransferInFinished"] - slow.ended()["TransferInStarted"] >= 7
        ap.wait("the quota", lambda: "the job has used its network quota" in spent.log())
        where = f"192.0.2.2 tcp port {WEB} (deny any)"
        # Only a starter can write to the job's log, and HTCondor 23's ends with a plugin that gives up at once.
        for job in denied[:1] if ep.kind == "23" else denied:
            ap.wait(f"the refusal of {job.id}", lambda job=job: f"refused a file transfer: {where}" in job.log())
        if ep.kind == "23":
            ap.wait("the refusal in the ad", lambda: denied[1].ad().get("NetworkFirstDenied") == where)
            ap.wait("the quota in the ad", lambda: "quota" in large.ad().get("NetworkQuotaUsed", ""))
        codes = [job.held()["HoldReasonSubCode"] for job in (denied[1], large)]  # curl goes on trying for minutes
        assert ep.kind == "23" or codes == [110, 102]  # which does not start a job again, but holds it itself
        ap.sh("condor_rm -all")
        for job in denied:
            run = accounted(ap, job)[0]
            assert run["NetworkStagedIn"] < MB and run["NetworkStagedDeniedPackets"] >= 1
        run = accounted(ap, large)[0]
        assert 2.8 * MB < run["NetworkStagedIn"] < 4 * MB and run["NetworkQuotaExceeded"]
        ep.assert_as_before(before)


def test_an_administrator_throttles_jobs_from_the_access_point(hosts, losses):
    ep, ap = hosts

    def settles(what, holds):
        ep.wait(what, lambda: print(found := rates([ep], 2)) or holds(found))

    def limit(job):
        return running(ep).get(job.id, {}).get("NetworkBandwidth")

    job = ap.submit(greedy(), request_bandwidth=50, accounting_group="physics.cms")
    all_moving([ep], [job])
    for user, words, complaint in (
        ("alice", f"{job.id} 1G", "ALLOW_ADMINISTRATOR"),
        ("root", "--owner bob fast", "expected a rate"),
        ("root", "--constraint 'Owner = 1' 5", "not a ClassAd expression"),
        ("root", "--owner bob 5 --class nowhere", "no node has the traffic class"),
        ("root", "--owner bob 5 --for 2", "with its unit"),
        ("root", "--owner bob off", "no such throttle"),
    ):
        done = ap.attempt(f"{THROTTLE} {words}", user=user)
        assert done.returncode == 1 and complaint in done.stderr
    ap.sh(f"condor_qedit {job.id} RequestBandwidth 30", user="alice")
    ep.wait("the lowered request", lambda: limit(job) == 30)
    ap.sh(f"condor_qedit {job.id} RequestBandwidth 900", user="alice")
    ep.wait("what was matched", lambda: limit(job) == 50)

    ap.sh(f"{THROTTLE} --group Physics 10 Mb/s; {THROTTLE} --owner bob 6 --class storage --total")
    settles("10 Mb/s", lambda found: 7 < found[job.id] < 10.5)
    ap.wait("the job's log", lambda: "slowed by an admin's throttle of 10 Mb/s for group physics" in job.log())
    metrics = "cat /var/lib/prometheus/node-exporter/*.prom"
    ep.sh("mkdir -p /var/lib/prometheus/node-exporter")
    ep.wait("the metrics", lambda: "\ncondor_docker_net_throttled_jobs 1.0\n" in ep.attempt(metrics).stdout)
    ap.write(f"{CONFIG_D}/61-admin", "ALLOW_ADMINISTRATOR = $(ALLOW_ADMINISTRATOR) bob@*\n")
    ap.sh("sandbox-service stop condor; sandbox-service start condor")
    ep.kill_daemon()
    ap.wait(
        "the service",
        lambda: not ap.attempt(f"{THROTTLE} --constraint 'Slow =?= true' 2 --for 1h", user="bob").returncode,
    )
    listed = json.loads(ap.sh(f"{THROTTLE} --list --json", user="alice"))
    assert [(row["Rate"], row["Class"], row["Total"]) for row in listed] == [
        (10, None, False),
        (6, "storage", True),
        (2, None, False),
    ]
    assert "group physics" in ap.sh(f"{THROTTLE} --list")

    later = ap.submit(greedy(STORAGE), "docker", user="bob", count=2)
    slow = ap.submit(greedy(), my_Slow="true")
    all_moving([ep], [job, *later, slow])
    settles(
        "all three",
        lambda found: 4 < sum(found[one.id] for one in later) < 6.3 and found[slow.id] < 2.2 and found[job.id] < 10.5,
    )
    ap.sh(f"{THROTTLE} --group physics off; {THROTTLE} --owner bob off; {THROTTLE} --constraint 'Slow =?= true' off")
    ap.sh(f"{THROTTLE} {slow.id} --for 50s 4")
    ep.wait("the job's own throttle", lambda: limit(slow) == 4 and limit(job) == 50)
    ep.wait("its end", lambda: limit(slow) is None)
    assert ap.sh(f"{THROTTLE} --list") == "no throttle is in force\n"
