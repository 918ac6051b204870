"""The main path at a real site's pace. Every other pool updates its ads every few seconds."""

import csv
import json
import re

import dask_workers
import pytest
from harness import CONFIG_D, MB, PAUSE, MiB, assert_carried, get, put, spike, write_direct
from jobs import HELD
from sites import accounted, on_node, top, two_hosts

pytestmark = [pytest.mark.slow, pytest.mark.route]

PACE = "INTERVAL|CYCLE_DELAY|BACKOFF"
DEFAULTS = {"UPDATE_INTERVAL": 300, "NEGOTIATOR_INTERVAL": 60}
# Otherwise the schedd may tell the negotiator of a new submitter only after five minutes, even on condor_reschedule.
RECOUNT = "condor_reconfig -schedd"
TOTALS = ("NetworkIn", "NetworkOut", "BlkioWriteBytes", "MemoryPeakBytes", "DockerNetState")


@pytest.fixture(scope="module")
def running_hosts(request):
    with two_hosts(request) as (ep, ap):
        ep.write(f"{CONFIG_D}/60-classes", "DOCKER_NET_CLASSES = site\nDOCKER_NET_CLASS_SITE = 192.0.2.2\n")
        for host in (ep, ap):
            host.sh("sandbox-service stop condor")
            host.sh(f"sed -Ei '/^[A-Z_]*({PACE})/d' $(ls {CONFIG_D}/* | grep -v condor_docker_net)")
            changed = re.findall(rf"^\w*(?:{PACE})\w*", host.sh("condor_config_val -summary"), re.M)
            assert [name for name in changed if not name.startswith("MASTER_CONDOR_")] == []  # but for our daemons
            assert {name: int(host.sh(f"condor_config_val -evaluate {name}")) for name in DEFAULTS} == DEFAULTS
            host.patience = 240  # the negotiator's cycles are a minute apart
        for host in (ap, ep):
            host.sh("sandbox-service start condor")
        ep.wait_healthy()
        yield ep, ap


def test_final_totals_reach_the_ad_the_history_and_both_ledgers(hosts):
    ep, ap = hosts
    work = get(20 * MB) + put(5 * MB) + write_direct(20) + spike(100)
    jobs = [ap.submit(work, universe, leave_in_queue="JobStatus == 4") for universe in ("vanilla", "docker")]
    ap.sh(RECOUNT)
    for job in jobs:
        ad = job.wait("its end", lambda ad: ad.get("CompletionDate"))
        assert (ad["ExitCode"], ad["DockerNetState"], ad["DockerNetGaps"]) == (0, "final", "")
        assert ad["GlobalJobId"].startswith("far#") and ad["LastRemoteHost"].endswith("@pool")
        assert_carried(ad["NetworkIn"], 20 * MB)
        assert_carried(ad["NetworkOut"], 5 * MB)
        assert 20 * MiB <= ad["BlkioWriteBytes"] <= 21 * MiB
        assert 100 * MiB <= ad["MemoryPeakBytes"] <= 140 * MiB

        ap.sh(f"condor_rm {job.id}")
        for copy in (job.ended(), *accounted(ap, job, "ad+node")):
            assert [copy[name] for name in TOTALS] == [ad[name] for name in TOTALS]
        (record,) = ep.wait("the node's ledger", lambda job=job: ep.ledger(f"cluster = {job.cluster}"))
        assert (record["network_in"], record["network_out"]) == (ad["NetworkIn"], ad["NetworkOut"])
    plot = ap.sh(f"condor_qacct -j {jobs[0].id} --plot /tmp/run.svg; cat /tmp/run.svg", user="bob")
    assert "<svg" in plot
    for host in hosts:
        (finding,) = (
            each for each in json.loads(host.sh("condor_docker_net doctor --json")) if each["check"] == "pool"
        )
        assert finding["level"] == "ok", finding


def test_condor_q_top_and_whois_follow_running_jobs(hosts, losses):
    """The shadows write to the queue only after 15 minutes, long after this test has given up."""
    ep, ap = hosts
    began = ap.sh("date +%s").strip()
    steps = ap.submit(get(20 * MB) + PAUSE + get(30 * MB) + PAUSE, accounting_group="physics", request_bandwidth=400)
    busy = ap.submit(f"while :; do {get(MB)} sleep 1; done", "docker", user="bob")
    ap.sh(RECOUNT)
    first = steps.wait("its totals", lambda ad: ad.get("NetworkIn", 0) >= 20 * MB and ad.get("DockerNetRunStart"))
    assert (first["DockerNetState"], first["DockerNetRun"], first["NetworkMode"]) == ("running", 1, "nat")
    assert first["DockerNetRunStart"] == first["JobCurrentStartDate"]
    on_node(ep, steps).resume()
    assert_carried(steps.received(50 * MB)["NetworkIn"], 50 * MB)
    assert_carried(int(ap.sh(f"condor_q {steps.id} -af NetworkIn", user="alice")), 50 * MB)
    busy.received(busy.received(MB)["NetworkIn"] + MB)

    def ranked():
        rows = top(ap)
        return rows if [(row["DockerNetJob"], row["Age"] <= 30) for row in rows] == order else None

    order = [(busy.id, True), (steps.id, True)]
    rows = ap.wait("top", ranked)
    assert [(row["Owner"], row["NetworkBandwidth"]) for row in rows] == [("bob", None), ("alice", 400)]
    sums = {row["AcctGroup"]: row for row in top(ap, "--by group") if row["Jobs"]}
    assert (sums["physics"]["NetworkIn"], sums[None]["Jobs"]) == (rows[1]["NetworkIn"], 1)
    for key, name, counts in (("owner", "Owner", {"alice": 1, "bob": 1}), ("host", "Machine", {"pool": 2})):
        sums = [row for row in top(ap, f"--by {key}") if row["Jobs"]]
        assert {row[name]: row["Jobs"] for row in sums} == counts
        assert sum(row["NetworkIn"] for row in sums) >= rows[0]["NetworkIn"] + rows[1]["NetworkIn"]
    site, outside = ({row["DockerNetJob"]: row for row in top(ap, f"--class {name}")} for name in ("SITE", "outside"))
    assert_carried(site[steps.id]["NetworkIn"], 50 * MB)
    assert site[busy.id]["NetworkInRate"] > MB / 10 > outside[busy.id]["NetworkIn"]

    ep.write("/tmp/load.sh", f"for i in $(seq 100); do {get(10 * MB)} sleep 1; done")
    with ep.background("sh /tmp/load.sh"):

        def no_jobs():
            return next(row["NetworkInRate"] for row in top(ap, "--nodes") if not row["DockerNetJob"])

        ap.wait("the node's own traffic", lambda: no_jobs() > 3 * MB)
    assert re.search(r"\(no job\) +- +pool ", ap.sh("condor_docker_net top --pool", user="bob"))

    def summary(place):
        done = ap.attempt(f"condor_docker_net whois --pool -b @{began} --to {place} --summary --json")
        return {row["ClusterId"]: row for row in json.loads(done.stdout)}

    mine = ap.wait(
        "whois", lambda: (row := summary("far:5001").get(steps.cluster)) and row["BytesIn"] >= 50 * MB and row
    )
    assert (mine["Owner"], mine["Connections"], mine["Slot"]) == ("alice", 2, rows[1]["Slot"])
    assert mine["BytesIn"] <= rows[1]["NetworkIn"] and 0 < mine["BytesOut"] <= rows[1]["NetworkOut"]
    for place in ("192.0.2.2", "192.0.2.0/24:5001", "site"):
        assert summary(place).keys() >= {steps.cluster, busy.cluster}
    assert summary("far:9") == summary("outside") == summary("10.0.0.0/8") == {}

    def named_between(first, last):
        clock = (ap.sh(f"date -d '{hours} hours ago' +%T").strip() for hours in (first, last))
        done = ap.attempt(f"condor_docker_net whois --pool --at {'-'.join(clock)} --to far --summary --json")
        return {row["ClusterId"] for row in json.loads(done.stdout)}

    assert named_between(1, 0) >= {steps.cluster, busy.cluster} and named_between(2, 1) == set()
    coming = ap.attempt(f"condor_docker_net whois --pool --at @{int(began) + 7200} --to far --json")
    assert (coming.returncode, json.loads(coming.stdout)) == (1, []) and "has not come yet" in coming.stderr
    assert "no host of that name" in ap.attempt(f"condor_docker_net whois --pool -b @{began} --to nowhere").stderr
    refused = ap.attempt(f"condor_docker_net whois --pool -b @{began} --to far", user="bob")
    assert (refused.returncode, refused.stdout) == (1, "") and "ALLOW_ADMINISTRATOR" in refused.stderr
    assert ep.attempt("cat /var/lib/condor_docker_net-whois/connections.0", user="bob").returncode


def test_final_totals_follow_endings_after_which_htcondor_sends_none(hosts):
    ep, ap = hosts
    # Not NumShadowStarts: HTCondor 23 may give a job the claim of a held one, whose slot then refuses to start it.
    once = {"requirements": "NumJobStarts == 0", "periodic_hold": "NumJobStarts > 0 && JobStatus == 1"}
    restart = "test -e saved || { : >saved; " + get(2 * MB) + "exit 85; }\n"
    checkpoint = {"checkpoint_exit_code": 85, "transfer_checkpoint_files": "saved"}
    jobs = {
        "held": ap.submit(get(5 * MB) + write_direct(5), transfer_output_files="missing"),
        "killed": ap.submit(get(5 * MB) + write_direct(5) + PAUSE, job_lease_duration=20, **once),
        "restarted": ap.submit(restart + get(3 * MB) + write_direct(5), transfer_output_files="missing", **checkpoint),
    }
    ap.sh(RECOUNT)
    killed = on_node(ep, jobs["killed"])
    killed.scratch()
    ep.sh(f"kill -9 {killed.journal()['starter']}")
    for job in jobs.values():
        ad = job.wait("its record", lambda ad: "DockerNetSettled" in ad and ad["JobStatus"] == HELD, held_is_fine=True)
        assert_carried(ad["NetworkIn"], 5 * MB)
        assert (ad["DockerNetState"], ad["CumulativeNetworkIn"]) == ("final", ad["NetworkIn"])
        assert ad["BlockWriteBytes"] == ad["BlkioWriteBytes"] >= 5 * MiB
        assert ad["NetworkInputMb"] == pytest.approx(ad["NetworkIn"] / MB)
        *refused, run = accounted(ap, job, which=-1)
        assert all(each["NetworkIn"] is None and "did not start" in each["DockerNetGaps"] for each in refused)
        assert [run[name] for name in TOTALS] == [ad[name] for name in TOTALS]
    by_class = json.loads(ap.sh("condor_qacct --by class --json", user="bob"))
    assert [row["Class"] for row in by_class] == ["outside", "site", None]
    assert by_class[0]["NetworkIn"] + by_class[1]["NetworkIn"] == by_class[2]["NetworkIn"]
    assert by_class[1]["NetworkIn"] >= 15 * MB
    every_key = "condor_qacct -o alice --by owner,group,host,class,day,month"
    *lines, total = csv.DictReader(ap.sh(f"{every_key} --csv", user="bob").splitlines())
    assert {(line["Owner"], line["Machine"], line["Class"]) for line in lines} == {
        ("alice", "pool", name) for name in ("site", "outside")
    }
    assert all(line["Day"].startswith(line["Month"] + "-") for line in lines)
    runs = json.loads(ap.sh("condor_qacct -o alice -j --json", user="bob"))
    received = sum(run["NetworkIn"] or 0 for run in runs)
    assert sum(int(line["NetworkIn"] or 0) for line in lines) == int(total["NetworkIn"]) == received
    assert len(re.findall(r"^(alice|total) ", ap.sh(every_key, user="bob"), re.M | re.I)) == len(lines) + 1


def test_dask_runs_unchanged_in_node_mode(hosts, tmp_path):
    ep, ap = hosts
    dask_workers.install(ap, tmp_path)
    with ep.configured("DOCKER_NET_DEFAULT_MODE = node"):
        dask_workers.assert_they_work_together(ep, ap)


def test_the_collector_hears_at_once_that_a_node_closes_and_opens(hosts):
    """Both waits together are shorter than UPDATE_INTERVAL, so a periodic update cannot satisfy both."""
    ep, ap = hosts

    def shows(health):
        return lambda: ap.sh("condor_status -constraint PartitionableSlot -af DockerNetHealthy").strip() == health

    with ep.daemon_down(wait_healthy=False):
        ap.wait("the closed node", shows("false"), seconds=120)
    ap.wait("the open node", shows("true"), seconds=120)
