"""Other programs on the node: the site's firewall, podman in Docker's place, and RDMA."""

import debian
import pytest
from harness import MB, PAUSE, assert_carried, get
from ways import assert_waiting

UNIVERSES = ("vanilla", "docker")
OWN = 'iifname { "lo", "bond1" } accept; ct state established accept'
RULESETS = {
    "policies": f"""
        chain in {{ type filter hook input priority 0; policy drop; {OWN}; }}
        chain gate {{ type filter hook forward priority 0; policy drop; ip daddr 10.20.0.2 reject; }}""",
    "last rules": f"""
        chain in {{ type filter hook input priority 0; {OWN}; counter drop; }}
        chain gate {{ type filter hook forward priority 0; ip daddr 10.20.0.2 reject; counter reject; }}""",
}
TO_THE_NODE = get(MB, "192.0.2.1", 5002)


@pytest.mark.parametrize("ruleset", RULESETS)
def test_jobs_pass_a_site_ruleset_that_drops_the_rest_and_obey_its_rules(pool, ruleset):
    def is_open():
        return pool.sh("nft list table inet site").count("cdnet*") == 3

    load = f"nft -f - <<'END'\ntable inet site\ndelete table inet site\ntable inet site {{{RULESETS[ruleset]}\n}}\nEND"
    with pool.server("192.0.2.1", 5002), pool.changed(load, "nft delete table inet site"):
        for _ in ("at first", "after the site has reloaded it"):
            pool.wait("our rules", is_open)
            script = get(MB) + TO_THE_NODE + "if busybox nc 10.20.0.2 5001; then exit 1; fi"
            for job in [pool.submit(script, universe) for universe in UNIVERSES]:
                assert_carried(job.succeeded()["NetworkIn"], 2 * MB)
            pool.sh(load)
        with pool.daemon_down():
            pool.sh(load)
            assert "the nftables chain site gate drops" in pool.attempt("condor_docker_net doctor").stdout


def test_jobs_reach_their_node_through_a_closed_input_chain_of_iptables(pool):
    rules = "for rule in '-i lo -j ACCEPT' '-i bond1 -j ACCEPT' '-j REJECT'; do iptables -{} INPUT $rule; done"
    undo = rules.format("D") + "; iptables -D INPUT -i cdnet+ -j ACCEPT"
    with pool.server("192.0.2.1", 5002), pool.changed(rules.format("A"), undo):
        pool.wait("our rule", lambda: "cdnet+ -j ACCEPT\n-A INPUT -j REJECT" in pool.sh("iptables -S INPUT"))
        assert_carried(pool.run(TO_THE_NODE)["NetworkIn"], MB)


def test_podman_as_docker_is_refused_by_name_and_other_jobs_run(pool, tmp_path):
    with debian.lent(pool, tmp_path, "podman-docker", "libgpgme11", "libassuan0", "libgpg-error0") as exports:
        # The package's script names /usr/bin/podman.
        pool.write("/usr/bin/podman", f'#!/bin/sh\n{exports}exec {debian.LENT}/usr/bin/podman "$@"\n', "755")
        with pool.changed("true", "rm /usr/bin/podman"), pool.configured(f"DOCKER = {debian.LENT}/usr/bin/docker"):
            pool.wait("the refusal", lambda: "WantDocker" in pool.sh("condor_status -af:r DockerNetServes"))
            assert "DOCKER is podman" in pool.sh("condor_docker_net doctor")
            docker = pool.submit(get(MB), "docker")
            assert_carried(pool.run(get(MB))["NetworkIn"], MB)
            assert_waiting(pool, docker)
            assert not docker.ad().get("NumShadowStarts")
        assert_carried(docker.succeeded()["NetworkIn"], MB)


def test_a_job_that_opens_an_rdma_device_has_a_gap(pool):
    """The device is a stand-in. libibverbs keeps one of this name open for as long as a program uses the card."""
    device = "/dev/infiniband/uverbs0"
    with pool.changed(f"mkdir /dev/infiniband; mknod -m 666 {device} c 1 3", "rm -r /dev/infiniband"):
        job, other = pool.submit(f"exec 7<>{device}\n{PAUSE}"), pool.submit(PAUSE)
        job.wait("the gap", lambda ad: "RDMA traffic is neither counted" in ad.get("DockerNetGaps", ""))
        for each in (job, other):
            each.resume()
        assert "RDMA" in job.succeeded()["DockerNetGaps"] and "RDMA" not in other.succeeded()["DockerNetGaps"]
