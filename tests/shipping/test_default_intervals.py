"""The main path at a real site's pace. Every other pool updates its ads every few seconds."""

import json
import re

import pytest
from harness import CONFIG_D, MB, MiB, assert_carried, get, put, spike, write_direct
from sites import own_pool

pytestmark = pytest.mark.slow

PACE = "INTERVAL|CYCLE_DELAY|BACKOFF"
DEFAULTS = {"UPDATE_INTERVAL": 300, "NEGOTIATOR_INTERVAL": 60}


@pytest.fixture
def hosts():
    with own_pool("--two-hosts") as (ep, ap):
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
    for job in jobs:
        ad = job.wait("its end", lambda ad: ad.get("CompletionDate"))
        assert (ad["ExitCode"], ad["DockerNetState"], ad["DockerNetGaps"]) == (0, "final", "")
        assert ad["GlobalJobId"].startswith("far#") and ad["LastRemoteHost"].endswith("@pool")
        assert_carried(ad["NetworkIn"], 20 * MB)
        assert_carried(ad["NetworkOut"], 5 * MB)
        assert 20 * MiB <= ad["BlkioWriteBytes"] <= 21 * MiB
        assert 100 * MiB <= ad["MemoryPeakBytes"] <= 140 * MiB

        def accounted(job=job):
            return json.loads(ap.attempt(f"condor_qacct -j {job.id} --json").stdout or "[]")

        ap.sh(f"condor_rm {job.id}")
        totals = ("NetworkIn", "NetworkOut", "BlkioWriteBytes", "MemoryPeakBytes", "DockerNetState")
        for copy in (job.ended(), *ap.wait("the access point's ledger", accounted)):
            assert [copy[name] for name in totals] == [ad[name] for name in totals]
        (record,) = ep.wait("the node's ledger", lambda job=job: ep.ledger(f"cluster = {job.cluster}"))
        assert (record["network_in"], record["network_out"]) == (ad["NetworkIn"], ad["NetworkOut"])
