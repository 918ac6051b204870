"""What an admin sees of jobs as they run and afterwards: top, the Prometheus metrics, and whois."""

import json
import re
import time

import debian
import pytest
from harness import GUEST, MB, PAUSE, assert_carried, get, python, sandbox
from prometheus_client.parser import text_string_to_metric_families

METRICS = "/var/lib/prometheus/node-exporter"
PORTS = 5002
SOURCE_PORT = 40123


def call(host):
    """Shell text that prints how the far host sees a connection from a fixed port."""
    connection = f"socket.create_connection(({host!r}, {PORTS}), source_address=('', {SOURCE_PORT}))"
    return python(f"import socket\nprint({connection}.recv(100).decode(), end='')")


def whois(pool, options):
    return json.loads(pool.attempt(f"condor_docker_net whois {options} --json").stdout)


@pytest.fixture
def far_ports(pool):
    with pool.background(f"python3 {GUEST}/ports.py {PORTS}", far=True):
        pool.wait("the server", lambda: pool.sh(f"ss -Hltn 'sport = {PORTS}'", far=True))
        yield


def test_top_ranks_jobs_by_rate_and_their_metrics_go_when_they_end(pool, tmp_path):
    exporter = debian.unpack("prometheus-node-exporter", tmp_path) / "usr/bin/prometheus-node-exporter"
    with exporter.open("rb") as program:
        sandbox("exec", "--", "sh", "-c", "cat >/tmp/exporter; chmod +x /tmp/exporter", stdin=program, check=True)

    def scrape():
        text = pool.attempt("busybox wget -qO- http://127.0.0.1:9100/metrics").stdout
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return {(one.name.removeprefix("condor_docker_net_"), one.labels.get("job_id")): one for one in samples}

    def top(options):
        """The rows, once only the busy job receives. At first only the quiet one may have a rate, from its download."""
        rows = json.loads(pool.sh(f"condor_docker_net top {options} --json", user="bob"))
        rates = {row["DockerNetJob"]: row["NetworkInRate"] for row in rows}
        return rows if rates.get(busy.id) and rates.get(quiet.id) == 0 else None

    quiet = pool.submit(get(20 * MB) + PAUSE, my_AcctGroup='"a\\"b"')
    busy = pool.submit(f"while :; do {get(MB // 4)} sleep 0.2; done", "docker", user="bob")
    options = f"--collector.disable-defaults --collector.textfile --collector.textfile.directory={METRICS}"
    with (
        # The daemon writes there for as long as the folder has that name.
        pool.changed(f"mkdir -p {METRICS}", f"mv {METRICS} {METRICS}.old; rm -r {METRICS}.old"),
        pool.background(f"/tmp/exporter --web.listen-address=127.0.0.1:9100 {options}", user="bob"),
    ):
        quiet.received(20 * MB)
        for options in ("", "--pool"):
            rows = pool.wait(f"top {options}", lambda options=options: top(options))
            assert [(row["DockerNetJob"], row["Owner"]) for row in rows] == [(busy.id, "bob"), (quiet.id, "alice")]
            assert_carried(rows[1]["NetworkIn"], 20 * MB)
        screen = pool.sh(f"python3 {GUEST}/terminal.py 80 █ sq condor_docker_net top -d 0.3", user="bob")
        assert re.search(rf"{busy.id} +bob .*█.*\n.*{quiet.id} +alice .*20\.\d MB", screen)
        assert "\x1b[?1049l" in screen  # the terminal is put back

        received = "job_network_receive_bytes_total", quiet.id
        samples = pool.wait("the job's series", lambda: received in (found := scrape()) and found)
        assert_carried(samples[received].value, 20 * MB)
        assert samples[received].labels["group"] == 'a"b'
        gauges = ("node_textfile_scrape_error", "healthy", "running_jobs")
        assert [samples[name, None].value for name in gauges] == [0, 1, 2]
        pool.empty()
        pool.wait("no series of jobs", lambda: not any(job for _, job in scrape()))
        after = scrape()
        for name, least in (("ended_runs_total", 2), ("network_receive_bytes_total", 0)):
            assert after[name, None].value >= samples[name, None].value + least


@pytest.mark.core
def test_whois_tells_two_jobs_apart_that_used_the_same_port(pool, far_ports):
    began = int(time.time())
    jobs = [pool.submit(call("far") + PAUSE, user=user) for user in ("alice", "bob")]
    for job in jobs:
        job.scratch()
    at = int(pool.sh("date +%s"))
    for job in jobs:
        job.resume()
    addresses = [job.succeeded()["NetworkAddress"] for job in jobs]
    seen = [job.output().split() for job in jobs]
    assert {address for address, _ in seen} == {"192.0.2.1"} and seen[0][1] != seen[1][1]

    def is_complete(port):
        """The end comes from the ledger and the bytes from a later look at conntrack, each in its own time."""
        return any(match["Until"] and match["BytesIn"] for match in whois(pool, f"--at {at} --port {port}"))

    pool.wait("the log", lambda: all(is_complete(port) for _, port in seen))
    for job, (_, port), address in zip(jobs, seen, addresses, strict=True):
        (match,) = whois(pool, f"--at {at} --port {port}")
        assert (match["ClusterId"], match["Owner"], match["JobPort"]) == (job.cluster, job.user, SOURCE_PORT)
        assert (match["RemoteAddress"], match["RemotePort"], match["Address"]) == ("192.0.2.2", PORTS, "192.0.2.1")
        assert whois(pool, f"--at {at} --address {address}") == [match]
        # The kernel still remembers the connection, but the job was not there.
        later = match["Until"] + 5
        pool.wait("a later moment", lambda later=later: int(pool.sh("date +%s")) > later)
        for moment in (began - 60, later):
            assert whois(pool, f"--at {moment} --port {port}") == []
    both = whois(pool, f"--at {at} --address 192.0.2.2:{PORTS}")
    assert {match["Owner"] for match in both} == {"alice", "bob"}
    when = pool.sh(f"date -d @{at} '+%d %b %Y %H:%M'").strip()
    assert re.search(rf"{jobs[1].id} +bob ", pool.sh(f"condor_docker_net whois --at '{when}' --port {seen[1][1]}"))
    assert pool.attempt(f"condor_docker_net whois --at {at} --port 9").returncode == 1
    refused = pool.attempt(f"condor_docker_net whois --at {at} --port {seen[0][1]}", user="alice")
    assert (refused.returncode, refused.stdout) == (1, "") and "root" in refused.stderr


@pytest.mark.faults
def test_whois_finds_a_connection_made_while_the_daemon_was_away_and_names_a_flood(pool, far_ports):
    flood = python(f"import socket\nfor _ in range(300): socket.create_connection(('far', {PORTS})).close()")
    with pool.configured("DOCKER_NET_WHOIS_CONNECTIONS = 1k\nDOCKER_NET_IPV6 = true"):
        job = pool.submit(PAUSE + call("far6") + PAUSE + flood)
        job.scratch()
        with pool.daemon_down():
            job.resume()
            address, port = pool.wait(
                "the call", lambda: pool.attempt(f"cat {job.scratch()}/_condor_stdout").stdout
            ).split()
            at = int(pool.sh("date +%s"))
        (match,) = pool.wait("the log", lambda: whois(pool, f"--at {at} --address [{address}]:{port}"))
        assert (match["ClusterId"], match["RemoteAddress"]) == (job.cluster, "2001:db8:1::2")
        job.resume()
        job.succeeded()
        ask = f"condor_docker_net whois --at {at} --slack 600 --address 192.0.2.2 --json"
        pool.wait("the gap", lambda: f"job {job.id} of alice made more connections" in pool.attempt(ask).stderr)
        assert 90 <= sum(match["ClusterId"] == job.cluster for match in json.loads(pool.sh(ask))) <= 100


def test_whois_names_the_job_that_answered_on_a_published_port(pool):
    job = pool.submit(
        "busybox nc -l -p 8080 -e echo hello &\n" + PAUSE, my_ContainerServiceNames='"web"', my_web_ContainerPort=8080
    )
    job.scratch()
    port = job.wait("the port", lambda ad: ad.get("web_HostPort"))["web_HostPort"]
    at = int(pool.sh("date +%s"))
    pool.wait("the answer", lambda: pool.attempt(f"busybox nc 192.0.2.1 {port}", far=True).stdout)
    match, *_ = pool.wait("the log", lambda: whois(pool, f"--at {at} --slack 30 --port {port}"))
    assert (match["ClusterId"], match["Direction"], match["JobPort"]) == (job.cluster, "in", 8080)
    assert match["RemoteAddress"] == "192.0.2.2"
