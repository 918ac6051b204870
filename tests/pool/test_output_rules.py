"""A site's OUTPUT rules do not bind a job's forwarded packets, so the admin is told what to write instead."""

import json

from harness import GUEST, WHO, fails

CLOSED_PORT = 5017
RULE = f"OUTPUT -d 192.0.2.2/32 -p tcp -m tcp --dport {CLOSED_PORT} -j REJECT --reject-with tcp-reset"
KNOCK = f"echo who | busybox nc -w 30 192.0.2.2 {CLOSED_PORT}"


def warnings(pool):
    findings = json.loads(pool.attempt("condor_docker_net doctor --json").stdout)
    return [each["text"] for each in findings if each["check"] == "firewall" and each["level"] != "ok"]


def test_a_sites_output_rule_is_named_and_the_printed_line_binds_jobs_in_its_place(pool):
    with pool.background(f"python3 {GUEST}/server.py 192.0.2.2 {CLOSED_PORT}", far=True):
        pool.wait("the server", lambda: not pool.attempt(KNOCK).returncode)
        with pool.changed(f"iptables -w -A {RULE}", f"iptables -w -D {RULE}"):
            pool.sh(fails(KNOCK))
            told = warnings(pool)
            assert f"restricts: iptables -A {RULE}" in told and told[-1].startswith("DOCKER_NET_EGRESS = ")
            assert "".join(f"warning: {text}\n" for text in told) in pool.sh("condor_docker_net setup")
            with pool.configured(told[-1]):
                job = pool.submit(fails(KNOCK) + WHO)
                assert warnings(pool) == []
                assert job.succeeded()["NetworkDeniedPackets"] == 1 and job.output() == "192.0.2.1\n"
