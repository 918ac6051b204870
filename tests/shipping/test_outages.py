"""The route through the collector while hosts are cut off, restarted or restored, refuse it, or lie."""

import json
import re
import time

import pytest
from harness import CONFIG_D, MB, PAUSE, assert_carried, get
from jobs import HELD
from sites import accounted, on_node, pool_warnings, set_pace, top, two_hosts

pytestmark = [pytest.mark.slow, pytest.mark.route]

PYTHON = "/opt/condor_docker_net/bin/python"
AP_LEDGER = "/var/lib/condor_qacct/ledger.sqlite"
# By user and not by host: HTCondor 23.9.6 lets the node in on an entry for the other host's address.
ONLY_STARTDS = """COLLECTOR.ALLOW_DAEMON = bob@*
COLLECTOR.ALLOW_ADVERTISE_STARTD = condor@*
COLLECTOR.ALLOW_ADVERTISE_MASTER = condor@*"""
ONLY_USERS = """SCHEDD.ALLOW_WRITE = alice@* bob@*
SCHEDD.ALLOW_DAEMON = nobody@nowhere
SCHEDD.ALLOW_ADMINISTRATOR = nobody@nowhere"""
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
        set_pace(request, ap, ep)
        told = "condor_status -subsystem DockerNetAccessPoint -af ShadowSeconds"
        seconds = "900" if request.config.getoption("--real-time") else "20"
        ap.wait("the access point to tell its pace", lambda: ap.sh(told).strip() == seconds)
        yield ep, ap


def withdrawal(*machines):
    """A program that takes these nodes' ads out of the collector."""
    lines = (f"withdraw('DockerNetNode', {machine!r})" for machine in machines)
    return "\n".join(["from condor_docker_net.schedulers.htcondor.collector import withdraw", *lines]).encode()


def test_totals_never_fall_and_only_a_jobs_own_node_speaks_for_it(hosts, request):
    ep, ap = hosts
    rest = 10 if request.config.getoption("--real-time") else 0.5
    job = ap.submit(f"for i in $(seq 200); do {get(MB // 10)} sleep {rest}; done\n" + PAUSE)
    job.received(MB // 10)
    (row,) = top(ap)
    request.addfinalizer(lambda: ep.sh(f"{PYTHON} -", stdin=withdrawal("liar", "garbled")))
    ep.sh(lie := f"{PYTHON} - '{json.dumps(row)}'", stdin=FORGE.encode())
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
    ep.sh(lie, stdin=FORGE.encode())  # the first may be stale by now
    ap.wait("the refusal", lambda: "refused liar's record" in ap.sh("cat /var/log/condor/DockerNetIngestLog"))
    ep.sh(f"{PYTHON} -", stdin=withdrawal("liar", "garbled"))
    assert ap.sh("condor_status -subsystem DockerNetNode -af Name").split() == ["pool"]


def test_a_record_arrives_once_after_a_cut_restarts_and_a_restored_ledger(hosts, request):
    ep, ap = hosts
    backup = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).backup(sqlite3.connect(sys.argv[2]))"
    ap.sh(f"python3 -c '{backup}' {AP_LEDGER} /tmp/backup", user="condor")
    job = ap.submit(get(2 * MB) + PAUSE + get(3 * MB))
    job.received(2 * MB)

    def assert_shown_as_silent():
        table = ap.sh("condor_docker_net top --pool")
        assert re.search(rf"{job.id} +alice +pool +silent", table) and "no jobs are running" not in table

    rule = "INPUT -s 192.0.2.1 -p tcp ! --dport 5001 -j REJECT --reject-with tcp-reset"
    with ap.changed(f"iptables -I {rule}", f"iptables -D {rule}"):
        hour_later = time.monotonic() + 3600
        ap.wait("silence", lambda: "pool is silent" in ap.sh("condor_docker_net top --pool"))
        assert_shown_as_silent()
        on_node(ep, job).resume()
        (record,) = on_node(ep, job).records()
        if request.config.getoption("--real-time"):  # past the job's lease, the claim's, and the slot ads' lifetime
            time.sleep(hour_later - time.monotonic())
            assert_shown_as_silent()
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
        (ONLY_USERS, "ALLOW_WRITE"),
    ],
    ids=["collector", "access point", "schedd"],
)
def test_where_the_route_is_closed_totals_take_htcondors_and_doctor_says_why(hosts, setting, named):
    ep, ap = hosts
    with ap.changed(
        f"printf '%s\\n' '{setting}' >{CONFIG_D}/61-closed; condor_reconfig",
        f"rm {CONFIG_D}/61-closed; condor_reconfig",
    ):
        job = ap.submit(get(2 * MB) + PAUSE)  # a schedd's refusal shows only once there is a job to edit
        ep.wait("doctor", lambda: named in pool_warnings(ep))
        ep.kill_daemon()  # or it would be patient for five minutes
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
