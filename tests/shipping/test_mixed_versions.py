"""A pool in the middle of an upgrade: one host has the first release, which does not use the collector."""

import pytest
from harness import CHECKOUT, MB, PAUSE, assert_carried, get
from shipped import SHIPPED, VENV, copy_first_release, download_dependencies, pip, pip_install
from sites import accounted, on_node, pool_warnings, set_pace, top, two_hosts

pytestmark = pytest.mark.slow

FIRST = "/opt/first"


@pytest.fixture(scope="module")
def running_hosts(request, tmp_path_factory):
    shipped = tmp_path_factory.mktemp("shipped")
    copy_first_release(first := tmp_path_factory.mktemp("first"))
    pip("wheel", "--no-deps", "-w", shipped / "wheels", CHECKOUT)
    with two_hosts(request, "--stock") as (ep, ap):
        download_dependencies(shipped / "wheels", ep)
        ep.copy(shipped, SHIPPED)
        ep.copy(first, f"{SHIPPED}/first")
        for venv, source in ((VENV, f"{SHIPPED}/wheels/condor_docker_net-*.whl"), (FIRST, f"{SHIPPED}/first")):
            ep.sh(f"python3 -m venv {venv}")
            pip_install(ep, source, venv)
        set_pace(request, ap, ep)
        yield ep, ap


def install(host, venv):
    """As on a host that never had the plugin, since an earlier release need not open a later one's files."""
    host.sh(f"""if command -v condor_docker_net; then condor_docker_net setup --remove; fi
        rm -rf /var/lib/condor_docker_net /var/lib/condor_qacct
        ln -sf {venv}/bin/condor_docker_net {venv}/bin/condor_qacct /usr/local/bin; condor_docker_net setup""")


@pytest.mark.parametrize("behind", ["node", "access point"])
def test_totals_take_htcondors_route_and_doctor_names_the_host_that_is_behind(hosts, behind):
    ep, ap = hosts
    old, new = (ep, ap) if behind == "node" else (ap, ep)
    install(old, FIRST)
    install(new, VENV)
    ep.wait_healthy()
    job = ap.submit(get(2 * MB) + PAUSE + get(3 * MB))
    assert job.received(2 * MB)["CumulativeNetworkIn"] >= 2 * MB  # which only the shadow writes
    ep.sh("condor_reconfig -startd")  # or it would send its slot ads in five minutes
    (row,) = new.wait("top", lambda: [row for row in top(new, user="root") if (row["NetworkIn"] or 0) >= 2 * MB])
    assert (row["DockerNetJob"], row["Owner"], row["Silent"]) == (job.id, "alice", False)
    name = "pool" if behind == "node" else "far"
    new.wait("doctor", lambda: f"the {behind} {name}; it needs this release" in pool_warnings(new))
    on_node(ep, job).resume()
    ad = job.succeeded()
    assert_carried(ad["NetworkIn"], 5 * MB)
    assert ad["DockerNetState"] == "final"
    assert [run["NetworkIn"] for run in accounted(ap, job, "ad")] == [ad["NetworkIn"]]
