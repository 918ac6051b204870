"""What only the variants of the virtual machine can show. The `pool` fixture fails any test that meets a denial."""

import pytest
from harness import MB, PAUSE, assert_carried, get, put
from ways import wait_for_way

pytestmark = pytest.mark.platforms

UNIVERSES = ("vanilla", "docker")
FACTS = {
    "like-el": {
        "uname -r": "5.10.",
        "getenforce": "Enforcing",
        "systemctl is-active NetworkManager": "active",
        "nft list chain inet host input": "policy drop",
    },
    "like-ubuntu": {
        "uname -r": "6.1.",
        "aa-status": "docker-default",
        "systemctl is-active systemd-networkd": "active",
        "ufw status verbose": "deny (incoming), allow (outgoing), deny (routed)",
        "setpriv --reuid alice unshare --user true 2>&1 || :": "not permitted",
    },
}
STATES = {
    "like-el": "nmcli -t -f DEVICE,STATE device",
    "like-ubuntu": "networkctl --no-legend | awk '{print $2 \":\" $5}'",
}
UPHEAVALS = {
    "like-el": "systemctl restart NetworkManager; nft delete table inet host; sed 1d /etc/nftables.conf | nft -f -",
    "like-ubuntu": "systemctl restart systemd-networkd; ufw reload",
}


def test_jobs_connect_and_nothing_else_manages_their_links(pool):
    def states():
        return dict(line.split(":") for line in pool.sh(STATES[pool.kind]).splitlines())

    script = get(3 * MB) + PAUSE + get(3 * MB) + get(MB, "192.0.2.1", 5002)
    bait = pool.changed("ip link add bait0 up type veth peer name bait1; ip link set bait1 up", "ip link del bait0")
    with bait, pool.server("192.0.2.1", 5002):
        jobs = [pool.submit(script, universe, request_bandwidth=1000) for universe in UNIVERSES]
        for job in jobs:
            job.scratch()
        assert {command: said for command, said in FACTS[pool.kind].items() if said not in pool.sh(command)} == {}
        for change in (":", UPHEAVALS[pool.kind]):
            pool.sh(change)
            pool.wait("the manager to take another link", lambda: states().get("bait0", "unmanaged") != "unmanaged")
            pool.wait("its verdict", lambda: [s for n, s in states().items() if n[:3] == "cdn"] == ["unmanaged"] * 4)
        pool.wait("an open firewall", lambda: not pool.attempt("condor_docker_net doctor --probe far:5001").returncode)
        for job in jobs:
            job.resume()
        for job in jobs:
            assert_carried(job.succeeded()["NetworkIn"], 7 * MB)


def test_rates_quotas_and_classes_hold_both_ways_on_this_kernel(pool, losses):
    knobs = """
        DOCKER_NET_CLASSES = storage
        DOCKER_NET_CLASS_STORAGE = 10.20.0.0/24
        DOCKER_NET_QUOTA = TARGET.Quota
        DOCKER_NET_OWNER_LIMIT = TARGET.Owner == "bob" ? 2 : undefined"""
    now = "busybox cut -d' ' -f1 /proc/uptime\n"
    timed = now + get(3 * MB, "10.20.0.2") + now + put(3 * MB) + now
    with pool.configured(knobs):
        limited = [pool.submit(timed, "docker", request_bandwidth=2), pool.submit(timed, user="bob")]
        cut = pool.submit(f"busybox timeout 20 {get(20 * MB).strip()} || :", my_Quota=4 * MB).succeeded()
        assert cut["NetworkQuotaExceeded"] and 3.9 * MB < cut["NetworkIn"] + cut["NetworkOut"] < 4.1 * MB
        for job in limited:
            ad, (start, turn, end) = job.succeeded(), map(float, job.output().split())
            assert min(turn - start, end - turn) > 11  # 3 MB at 2 Mb/s, less the first burst
            assert_carried(ad["NetworkIn_storage"], 3 * MB)
            assert_carried(ad["NetworkOut_outside"], 3 * MB)
            assert ad["NetworkIn_storage"] + ad["NetworkIn_outside"] == ad["NetworkIn"]
    assert pool.machine()["DockerNetHealthy"]


@pytest.mark.like_ubuntu
def test_without_setuid_and_user_namespaces_jobs_still_run_counted(pool):
    with pool.configured("DISABLE_SETUID = true"):
        wait_for_way(pool, "host")
        assert_carried(pool.run(get(MB))["NetworkIn"], MB)
