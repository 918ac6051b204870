"""Jobs as hosts on the site's network."""

import contextlib
import re

import pytest
from harness import MB, PAUSE, assert_carried, fails, get, put, python
from jobs import IDLE
from wire import BRIDGES, FAR, site_network

WHO = f"echo who | busybox nc {FAR} 5001\n"
INBOUND = {"my_InboundConnectivity": "true"}
NOISE = python("""
import socket
sender = socket.socket(type=socket.SOCK_DGRAM)
sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
for n in range(200):
    sender.sendto(bytes(1000), ("198.51.100.255", 9))
    sender.sendto(b"who has", (f"198.51.100.{200 + n % 50}", 9))""")


def test_bridged_jobs_have_their_own_addresses_and_pay_only_for_their_own_traffic(pool, losses):
    knobs = f"DOCKER_NET_BRIDGE = site\nDOCKER_NET_BRIDGE_ADDRESSES = 198.51.100.10-198.51.100.12/24 via {FAR}"
    script = WHO + "busybox nc -l -p 8080 -e echo hello &\n" + PAUSE + get(5 * MB, FAR) + put(3 * MB, FAR)
    with site_network(pool), pool.configured(knobs), pool.changed("iptables -P FORWARD DROP", ":"):
        jobs = [pool.submit(script, **INBOUND), pool.submit(script, "docker", request_bandwidth=100, **INBOUND)]
        idle = pool.submit("echo $DOCKER_NET_ADDRESS\n" + PAUSE, **INBOUND)
        for job in (*jobs, idle):
            job.scratch()
        waiting = pool.submit("true", **INBOUND)
        pool.wait("the cause", lambda: "no free address" in pool.attempt("condor_docker_net status").stderr)
        pool.sh(f"condor_rm {waiting.id}")
        assert pool.run(get(MB))["NetworkMode"] == "nat"
        pool.sh(NOISE, far=True)
        for job in jobs:
            assert pool.sh(f"busybox nc {job.journal()['link']['address']} 8080", far=True) == "hello\n"
            job.resume()
        idle.resume()
        ads = [job.succeeded() for job in (*jobs, idle)]
    assert sorted(ad["NetworkAddress"] for ad in ads) == [f"198.51.100.{n}" for n in (10, 11, 12)]
    for job, ad in zip((*jobs, idle), ads, strict=True):
        assert (ad["NetworkMode"], job.output().strip()) == ("bridge", ad["NetworkAddress"])
    for ad in ads[:2]:
        assert_carried(ad["NetworkIn"], 5 * MB)
        assert_carried(ad["NetworkOut"], 3 * MB)
    assert ads[2]["NetworkIn"] + ads[2]["NetworkOut"] < 200


@contextlib.contextmanager
def dnsmasq(pool, addresses="198.51.100.50,198.51.100.59"):
    options = f"-k -C /dev/null -p 0 -i wire -F {addresses},2m -O option:T1,3 --no-ping -K -u root"
    files = "-l /tmp/leases -8 /tmp/dnsmasq.log -x /tmp/dnsmasq.pid"
    pool.sh("rm -f /tmp/leases /tmp/dnsmasq.log")
    with pool.background(f"dnsmasq {options} {files}", far=True):
        pool.wait("dnsmasq", lambda: pool.sh("ss -Hlun 'sport = 67'", far=True))
        yield lambda event: pool.sh("cat /tmp/dnsmasq.log").count(event)


@pytest.mark.slow
def test_leases_are_taken_renewed_across_a_restart_and_released(pool):
    with site_network(pool), pool.configured("DOCKER_NET_BRIDGE = site\nDOCKER_NET_MODE = bridge"):
        with dnsmasq(pool) as count:
            jobs = [pool.submit(WHO + PAUSE + get(2 * MB, FAR), universe) for universe in ("vanilla", "docker")]
            for job in jobs:
                job.scratch()
            pool.kill_daemon()
            acks = {f"DHCPACK(wire) {job.journal()['link']['address']} ": 0 for job in jobs}
            acks = {event: count(event) for event in acks}
            pool.wait("renewals", lambda: all(count(event) > seen for event, seen in acks.items()))
            for job in jobs:
                job.resume()
            for job in jobs:
                ad = job.succeeded()
                assert job.output().strip() == ad["NetworkAddress"] and ad["NetworkAddress"].startswith("198.51.100.5")
                assert_carried(ad["NetworkIn"], 2 * MB)
            assert (count("DHCPDISCOVER"), count("DHCPRELEASE"), pool.sh("cat /tmp/leases")) == (2, 2, "")
            renumbered = pool.submit(WHO + PAUSE)
            renumbered.scratch()
        with dnsmasq(pool, "198.51.100.70,198.51.100.79"):
            renumbered.wait("a new address", lambda ad: ad.get("NetworkAddress", "").startswith("198.51.100.7"))
            assert "lease" in renumbered.records()[0]["gaps"]
            pool.empty()
        assert not re.search("cdn[a-z]{2}[0-9a-f]{10}", "\n".join(pool.inventory()))


@pytest.mark.faults
def test_without_a_dhcp_server_a_bridged_job_stays_idle_and_the_cause_is_named(pool):
    with site_network(pool), pool.configured("DOCKER_NET_BRIDGE = site"):
        job = pool.submit("echo ran", **INBOUND)
        pool.wait("the cause", lambda: "no DHCP server answered" in pool.attempt("condor_docker_net status").stderr)
        job.wait("the queue", lambda ad: ad["JobStatus"] == IDLE)
        assert pool.run("true")["NetworkMode"] == "nat"
        assert job.records()[0]["network_in"] is None
        pool.empty()


@pytest.mark.vm
@pytest.mark.parametrize("kind", BRIDGES)
def test_a_job_on_the_vlan_that_it_requests(pool, kind):
    knobs = (
        "DOCKER_NET_BRIDGE = site\nDOCKER_NET_VLAN = TARGET.RequestedVLAN\n"
        "DOCKER_NET_BRIDGE_ADDRESSES = 198.51.100.10-198.51.100.19/24\nDOCKER_NET_QUOTA = 1G"
    )
    pool.sh("systemctl start openvswitch-switch" if kind == "ovs" else ":")
    with site_network(pool, kind, vlan=7), pool.configured(knobs):
        jobs = [pool.submit(WHO + get(2 * MB, FAR), universe, my_RequestedVLAN=7) for universe in ("vanilla", "docker")]
        elsewhere = pool.submit(fails(f"busybox nc -w 5 {FAR} 5001"), my_RequestedVLAN=8)
        for job in jobs:
            ad = job.succeeded()
            assert (ad["NetworkVLAN"], ad["NetworkAddress"]) == (7, job.output().strip())
            assert_carried(ad["NetworkIn"], 2 * MB)
        assert elsewhere.succeeded()["NetworkIn"] == 0
        pool.empty()
        assert pool.sh("ovs-vsctl list-ports site" if kind == "ovs" else "ls /sys/class/net/site/brif") == "wire\n"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linux", pytest.param("ovs", marks=pytest.mark.vm)])
def test_under_spanning_tree_jobs_get_their_leases_and_the_site_sees_one_port(pool, kind):
    """With the default forward delay, so that a new port forwards only after 30 s."""
    stp = {"linux": "ip link set site type bridge stp_state 1", "ovs": "ovs-vsctl set bridge site rstp_enable=true"}
    pool.sh("systemctl start openvswitch-switch" if kind == "ovs" else ":")
    with site_network(pool, kind), pool.configured("DOCKER_NET_BRIDGE = site"), dnsmasq(pool):
        pool.sh(stp[kind])
        if kind == "ovs":
            pool.wait("the wire", lambda: "Forwarding" in pool.sh("ovs-vsctl get port wire rstp_status"))
        jobs = [pool.submit(WHO + get(MB, FAR) + PAUSE, universe, **INBOUND) for universe in ("docker", "vanilla")]
        for job in jobs:
            job.scratch()
        if kind == "ovs":
            assert len(pool.sh("ovs-vsctl list-ports site").split()) == 2
        else:
            assert len(pool.sh("ls /sys/class/net/site/brif").split()) == 2
            answers = pool.attempt("busybox arping -b -c 1 -w 2 -I wire 192.0.2.1", far=True).stdout
            assert answers.count("reply from") == 1  # from the site's bridge, and none from our branch
        for job in jobs:
            job.resume()
        for job in jobs:
            ad = job.succeeded()
            assert (ad["NetworkAddress"], ad["NumShadowStarts"]) == (job.output().strip(), 1)
            assert_carried(ad["NetworkIn"], MB)
    pool.wait("our branch to go with the bridge", lambda: "cdn" not in pool.sh("ip -br link"))


@pytest.mark.vm
def test_open_vswitch_with_classic_spanning_tree_is_named_and_gets_no_port(pool):
    pool.sh("systemctl start openvswitch-switch")
    with site_network(pool, "ovs"), pool.configured("DOCKER_NET_BRIDGE = site"):
        pool.sh("ovs-vsctl set bridge site stp_enable=true")
        pool.submit("true", **INBOUND)
        pool.wait("the cause", lambda: "use rstp_enable" in pool.attempt("condor_docker_net status").stderr)
        assert pool.sh("ovs-vsctl list-ports site") == "wire\n"
        pool.empty()
