"""The route through the collector while hosts are cut off, restarted or restored, refuse it, or lie."""

import json
import re

import pytest
from harness import CONFIG_D, HELD, MB, PAUSE, assert_carried, get
from sites import accounted, on_node, top, two_hosts

pytestmark = [pytest.mark.slow, pytest.mark.route]

PYTHON = "/opt/condor_docker_net/bin/python"
AP_LEDGER = "/var/lib/condor_qacct/ledger.sqlite"
# Slow enough that totals go through the collector, and quick enough that we see the shadow write.
PACE = "STARTER_UPDATE_INTERVAL = 12\nSHADOW_QUEUE_UPDATE_INTERVAL = 20\nDOCKER_NET_UPDATE_INTERVAL = 3\n"
# By user and not by host: HTCondor 23.9.6 lets the node in on an entry for the other host's address.
ONLY_STARTDS = """COLLECTOR.ALLOW_DAEMON = bob@*
COLLECTOR.ALLOW_ADVERTISE_STARTD = condor@*
COLLECTOR.ALLOW_ADVERTISE_MASTER = condor@*"""
FORGE = """
import sys
from condor_docker_net.accounting import reports
from condor_docker_net.accounting.offers import Offer
from condor_docker_net.schedulers.htcondor import collector, pool_ads
row = dict(__import__("json").loads(sys.argv[1]), Slot="slot1@liar", NetworkIn=10**15, Editable=True)
run = dict(row, RemoteHost="slot1@liar", JobCurrentStartDate=1, CompletionDate=2 * 10**9)
offer = Offer(0, [(1, reports.checked(reports.NODE, run, "forged"))], [])
collector.advertise(pool_ads.of_node("liar", [row], {"far": offer}, {}))
collector.advertise(pool_ads.of_node("garbled", [], {}, {}) | {"Jobs": "AAAA"})
"""


@pytest.fixture(scope="module")
def running_hosts(request):
    with two_hosts(request) as (ep, ap):
        for host in (ap, ep):
            host.write(f"{CONFIG_D}/60-pace", PACE)
            host.sh("condor_reconfig")
        yield ep, ap


def withdrawal(*machines):
    """A program that takes these nodes' ads out of the collector."""
    lines = (f"withdraw('DockerNetNode', {machine!r})" for machine in machines)
    return "\n".join(["from condor_docker_net.schedulers.htcondor.collector import withdraw", *lines]).encode()


def pool_warnings(host):
    findings = json.loads(host.attempt("condor_docker_net doctor --json").stdout)
    return " ".join(each["text"] for each in findings if each["check"] == "pool" and each["level"] != "ok")


def test_totals_never_fall_and_only_a_jobs_own_node_speaks_for_it(hosts, request):
    ep, ap = hosts
    job = ap.submit(f"for i in $(seq 200); do {get(MB // 10)} sleep 0.5; done\n" + PAUSE)
    job.received(MB // 10)
    (row,) = top(ap)
    request.addfinalizer(lambda: ep.sh(f"{PYTHON} -", stdin=withdrawal("liar", "garbled")))
    ep.sh(f"{PYTHON} - '{json.dumps(row)}'", stdin=FORGE.encode())
    ap.wait("the complaint", lambda: "'garbled' is ignored" in pool_warnings(ap))
    shown = []

    def have_both_written():
        shown.append(ad := job.ad())
        shadows, ours = ({ad.get(name) for ad in shown} - {None} for name in ("CumulativeNetworkIn", "NetworkIn"))
        return len(shadows) >= 2 and len(ours) >= 3 and ad

    assert ap.wait("the shadow's updates and our edits", have_both_written)["NetworkIn"] < 21 * MB
    totals = [ad["NetworkIn"] for ad in shown]
    assert totals == sorted(totals)

    ap.sh(f"condor_vacate_job {job.id}")
    again = job.wait("its next run", lambda ad: ad["DockerNetRun"] == 2 and ad.get("NetworkIn"))
    (first,) = accounted(ap, job, "ad+node")
    assert totals[-1] <= first["NetworkIn"] < 21 * MB and again["NetworkIn"] < first["NetworkIn"]
    ap.wait("the refusal", lambda: "refused liar's record" in ap.sh("cat /var/log/condor/DockerNetIngestLog"))
    ep.sh(f"{PYTHON} -", stdin=withdrawal("liar", "garbled"))
    assert ap.sh("condor_status -subsystem DockerNetNode -af Name").split() == ["pool"]


def test_a_record_arrives_once_after_a_cut_restarts_and_a_restored_ledger(hosts):
    ep, ap = hosts
    backup = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).backup(sqlite3.connect(sys.argv[2]))"
    ap.sh(f"python3 -c '{backup}' {AP_LEDGER} /tmp/backup", user="condor")
    job = ap.submit(get(2 * MB) + PAUSE + get(3 * MB))
    job.received(2 * MB)
    rule = "INPUT -s 192.0.2.1 -p tcp ! --dport 5001 -j REJECT --reject-with tcp-reset"
    with ap.changed(f"iptables -I {rule}", f"iptables -D {rule}"):
        table = ap.wait("silence", lambda: "pool is silent" in (text := ap.sh("condor_docker_net top --pool")) and text)
        assert re.search(rf"{job.id} +alice +pool +silent", table) and "no jobs are running" not in table
        on_node(ep, job).resume()
        (record,) = on_node(ep, job).records()
        ep.kill_daemon()
        ap.sh("condor_restart -collector; pkill -9 -u condor -f 'bin/condor_docker_net [i]ngest'")
        ap.sh(f"condor_hold {job.id}")
        assert job.held()["NetworkIn"] < 3 * MB
    ad = job.wait("its record", lambda ad: ad["DockerNetState"] == "final", held_is_fine=True)
    assert (ad["JobStatus"], ad["DockerNetState"], ad["NetworkIn"]) == (HELD, "final", record["network_in"])
    assert_carried(ad["NetworkIn"], 5 * MB)
    assert [run["NetworkIn"] for run in accounted(ap, job)] == [ad["NetworkIn"]]
    ap.wait("the acknowledgement", lambda: "Records_" not in ap.sh("condor_status -subsystem DockerNetNode -long"))

    ap.sh(f"python3 -c '{backup}' /tmp/backup {AP_LEDGER}", user="condor")
    (run,) = ap.wait("the record again", lambda: (runs := accounted(ap, job))[0]["DockerNetSource"] == "node" and runs)
    assert run["NetworkIn"] == ad["NetworkIn"]
    ap.sh(f"condor_qacct -j {job.id} --plot /tmp/again.svg")
    ap.attempt("pkill -9 -x condor_shadow")  # which has not noticed the cut, and would wait for its keep-alive


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        (ONLY_STARTDS, "ALLOW_DAEMON"),
        ("DOCKER_NET_EDIT_RATE = 0", "DOCKER_NET_EDIT_RATE"),
    ],
    ids=["collector", "access point"],
)
def test_where_the_route_is_closed_totals_take_htcondors_and_doctor_says_why(hosts, setting, named):
    ep, ap = hosts
    with ap.changed(
        f"printf '%s\\n' '{setting}' >{CONFIG_D}/61-closed; condor_reconfig",
        f"rm {CONFIG_D}/61-closed; condor_reconfig",
    ):
        ep.wait("doctor", lambda: named in pool_warnings(ep))
        ep.kill_daemon()  # or it would be patient for five minutes
        job = ap.submit(get(2 * MB) + PAUSE)
        assert job.received(2 * MB)["CumulativeNetworkIn"] >= 2 * MB  # which only the shadow writes
        if setting == ONLY_STARTDS:  # as if the collector had never let the node's ad in
            ap.sh(f"{PYTHON} -", stdin=withdrawal("pool"), user="bob")
        ep.sh("condor_reconfig -startd")  # or it would send its slot ads in five minutes
        row = ap.wait("top", lambda: next((row for row in top(ap) if (row["NetworkIn"] or 0) >= 2 * MB), None))
        assert (row["DockerNetJob"], row["Owner"], row["Silent"]) == (job.id, "alice", False)
        on_node(ep, job).resume()
        assert job.succeeded()["DockerNetState"] == "final"
    ep.wait("doctor", lambda: not pool_warnings(ep))
    accounted(ap, job, "ad+node")


def test_a_slot_that_is_named_after_another_host_keeps_htcondors_route(hosts):
    ep, ap = hosts
    restart = "sandbox-service stop condor; sandbox-service start condor"
    rename = f"echo 'STARTD_NAME = one@elsewhere' >{CONFIG_D}/61-name"
    with ep.changed(f"{rename}; {restart}", f"rm {CONFIG_D}/61-name; {restart}"):
        job = ap.submit(get(2 * MB) + PAUSE)
        ad = job.wait("the shadow's update", lambda ad: ad.get("CumulativeNetworkIn", 0) >= 2 * MB)
        assert ad["RemoteHost"].endswith("@elsewhere") and ad["NetworkIn"] == ad["CumulativeNetworkIn"]
        assert [row["DockerNetJob"] for row in top(ap)] == [job.id]
        on_node(ep, job).resume()
        assert job.succeeded()["DockerNetState"] == "final"
