"""Jobs that get no link of ours, and the table of universes."""

import pytest
from harness import MB, PAUSE, MiB, assert_carried, both_universes, get, put, python, write_direct

LOOPBACK = (
    f"busybox nc -l -p 7001 -e busybox head -c {20 * MB} /dev/zero &\n"
    "until busybox nc 127.0.0.1 7001 </dev/null >/dev/null; do sleep 0.1; done\n"
)
BY_REQUEST = "DOCKER_NET_MODE = TARGET.WantMode"


@pytest.mark.core
@both_universes
def test_host_mode_counts_at_the_sockets_and_leaves_loopback_out(pool, universe):
    with pool.configured(BY_REQUEST):
        script = "busybox ip address show bond1\n" + get(10 * MB) + put(5 * MB) + LOOPBACK + write_direct(10)
        job = pool.submit(script + PAUSE + get(10 * MB), universe, my_WantMode='"Host"')
        job.received(10 * MB)
        assert pool.run(get(30 * MB))["NetworkMode"] == "nat"  # a neighbour's traffic, and the node's own
        pool.sh(get(30 * MB))
        pool.kill_daemon()
        job.resume()
        ad = job.succeeded()
    assert "192.0.2.1/24" in job.output()
    assert (ad["NetworkMode"], ad["NetworkAddress"], ad["DockerNetGaps"]) == ("host", "192.0.2.1", pool.no_gaps)
    assert_carried(ad["NetworkIn"], 20 * MB)
    assert_carried(ad["NetworkOut"], 5 * MB)
    assert 10 * MiB <= ad["BlkioWriteBytes"] <= 11 * MiB


@pytest.mark.slow
def test_dockers_network_types_are_honoured_and_counted(pool):
    with (
        pool.changed("docker network create --subnet 198.19.9.0/24 site", "docker network rm site"),
        pool.configured("DOCKER_NETWORKS = site", setup=True),
    ):
        pool.wait("the network in the machine ad", lambda: "site" in pool.machine().get("DockerNetworks", ""))
        show = "busybox ip address\n"
        jobs = {
            kind: pool.submit(show + (get(5 * MB) if kind != "none" else ""), "docker", docker_network_type=kind)
            for kind in ("none", "host", "site", "nat")
        }
        ads = {kind: job.succeeded() for kind, job in jobs.items()}
    assert (ads["none"]["NetworkMode"], ads["none"]["NetworkIn"]) == ("none", 0)
    assert "eth0" not in jobs["none"].output()
    for kind, mode, address in (
        ("host", "host", "192.0.2.1/"),
        ("site", "docker", "198.19.9."),
        ("nat", "nat", "198.18."),
    ):
        assert ads[kind]["NetworkMode"] == mode and address in jobs[kind].output()
        assert_carried(ads[kind]["NetworkIn"], 5 * MB)


@pytest.mark.slow
def test_the_nodes_of_a_parallel_job_reach_each_other(pool):
    dedicated = (
        'DedicatedScheduler = "DedicatedScheduler@$(FULL_HOSTNAME)"\nSTARTD_ATTRS = $(STARTD_ATTRS) DedicatedScheduler'
    )
    with pool.configured(dedicated, setup=True):
        job = pool.submit(
            python("""
import os, socket, time
if os.environ["_CONDOR_PROCNO"] == "0":
    assert socket.create_server((socket.gethostname(), 7002)).accept()[0].recv(9) == b"hello"
else:
    while (s := socket.socket()).connect_ex((socket.gethostname(), 7002)):
        time.sleep(0.1)
    s.send(b"hello")""")
            + get(5 * MB),
            "parallel",
            machine_count=2,
            my_ParallelShutdownPolicy='"WAIT_FOR_ALL"',
        )
        ad = job.succeeded()
        pool.sh("condor_vacate -fast")  # the dedicated scheduler keeps its claims
        pool.wait("free slots", lambda: not pool.sh("condor_status -constraint DynamicSlot -af Name"))
    for record in job.records(2):
        assert record["mode"] == "host"
        assert_carried(record["network_in"], 5 * MB)
    assert ad["NetworkMode"] == "host"
