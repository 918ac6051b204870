"""A job does not notice the plugin."""

import ipaddress
import re

import pytest
from harness import MB, PAUSE, assert_carried, both_universes, get, put, python
from jobs import RUNNING
from ways import stock_starters

CHIRP = "/usr/libexec/condor/condor_chirp"


@pytest.mark.core
def test_the_process_is_byte_for_byte_as_without_the_plugin(pool, either_way_in):
    # busybox adds nothing to the environment, and HTCondor executes it directly.
    script = (
        "cat /proc/$$/cmdline /proc/$$/environ | tr '\\0' '\\n'; grep -E '^(Sig[BI]|Cap[IPEA]|NoNew|Umask|[UG]id)' "
        "/proc/self/status; cat /proc/$$/limits /proc/$PPID/comm; ls /proc/$$/fd; yes | head -1; exit 3"
    )
    pool.write("/home/alice/show.sh", script, user="alice")
    pool.sh(
        r"""cat >odd.sub <<'END'
executable = /usr/bin/busybox
transfer_executable = false
arguments = "sh /home/alice/show.sh '' 'a b' '''' ""q"" $HOME * --network=host -c"
getenv = ODD*, odd*, BASH_FUNC*, LANG, LC_ALL, PYTHON*
should_transfer_files = yes
output = odd.out
error = odd.out
log = odd.log
queue
END""",
        user="alice",
    )

    def observe():
        environment = (
            r"""ODD_EMPTY= "ODD_BYTES=$(printf 'a\377b')" odd.name=1 'BASH_FUNC_f%%=() { echo; }' LANG=C """
            "PYTHONHOME=/nowhere PYTHONINSPECT=1"
        )
        cluster = pool.sh(f"env {environment} condor_submit -terse odd.sub", user="alice").split(".")[0]
        (ad,) = pool.wait("the job", lambda: pool.ads(f"condor_history {cluster} -limit 1"))
        output = re.sub(
            r"dir_\d+|STARTER_PID=\d+|_CONDOR_ANCESTOR.*\n|slot1_\d+", "", pool.sh("cat odd.out", user="alice")
        )
        return ad, output.splitlines()

    with stock_starters(pool):
        stock_ad, stock = observe()
    ad, ours = observe()
    assert "NetworkIn" not in stock_ad and ad["NetworkMode"] == "nat"
    assert "ODD_BYTES=a\udcffb" in stock and "--network=host" in stock
    assert ours == stock and ad["ExitCode"] == stock_ad["ExitCode"] == 3


def test_a_short_job_is_exact_and_restarts_in_the_same_namespace(pool, either_way_in):
    job = pool.submit(
        get(5 * MB) + 'readlink /proc/self/ns/net >>steps; test "$(wc -l <steps)" = 2 || exit 85; uniq steps',
        checkpoint_exit_code=85,
        transfer_checkpoint_files="steps",
    )
    assert_carried(job.succeeded()["NetworkIn"], 10 * MB)
    assert len(job.output().split()) == 1 and job.output() != pool.sh("readlink /proc/self/ns/net")


def test_only_the_privileged_way_shows_real_owners_and_runs_setuid_programs(pool, either_way_in):
    with pool.changed("install -m 4755 /usr/bin/id /usr/local/bin/id-root", "rm /usr/local/bin/id-root"):
        job = pool.submit("stat -c %U /etc/passwd; /usr/local/bin/id-root -un")
        job.succeeded()
    assert job.output().split() == (["root", "root"] if either_way_in == "privileged" else ["nobody", "alice"])


@pytest.mark.parametrize("resolver", ["127.0.0.53", "127.0.0.1"])
def test_names_resolve_through_a_resolver_on_loopback(pool, either_way_in, resolver):
    link = f"echo 'nameserver {resolver}' >/run/stub.conf\n"
    link += "mv /etc/resolv.conf /root; ln -s /run/stub.conf /etc/resolv.conf"
    dnsmasq = f"dnsmasq -k -C /dev/null -R -h -z -a {resolver} --host-record=data.test,192.0.2.2 --pid-file="
    with pool.changed(link, "mv /root/resolv.conf /etc"), pool.background(dnsmasq):
        lookup = "getent ahostsv4 data.test. | head -1\n"
        vanilla = pool.submit(lookup + "export RES_OPTIONS=use-vc\n" + lookup)
        docker = pool.submit(get(MB, "data.test."), "docker")
        vanilla.succeeded()
        docker.succeeded()
        assert vanilla.output().count("192.0.2.2") == 2
        assert pool.sh("readlink /etc/resolv.conf; cat /etc/resolv.conf") == f"/run/stub.conf\nnameserver {resolver}\n"


@both_universes
def test_only_listed_loopback_ports_are_reachable(pool, universe):
    script = get(5 * MB, "127.0.0.1", 3128) + put(5 * MB, "127.0.0.1", 3128)
    for host in ("127.0.0.1", "169.254.1.1"):
        script += f"if echo who | busybox nc {host} 3129; then exit 9; fi\n"
    listed = pool.configured("DOCKER_NET_LOOPBACK_PORTS = 8080, 3128")
    with pool.server("127.0.0.1", 3128), pool.server("127.0.0.1", 3129), listed:
        ad = pool.run(script, universe)
    assert "loopback port 3128" in ad["DockerNetGaps"]


@pytest.mark.core
@pytest.mark.parametrize("universe", ["vanilla", "docker", "container"])
def test_the_jobs_own_chirp_works_beside_ours(pool, universe):
    by_hand = (
        'read host port cookie <"$_CONDOR_CHIRP_CONFIG"\n'
        'busybox nc $host $port -e /bin/sh -c "echo cookie $cookie; read x; '
        'echo set_job_attr_delayed ChirpMine 7; read x"\n'
    )
    options = {"container_image": "docker://sandbox/busybox"} if universe == "container" else {}
    script = f"{CHIRP} set_job_attr_delayed ChirpMine 7\n" if universe == "vanilla" else by_hand
    ad = pool.run(script + get(5 * MB), universe, **options)
    assert ad["ChirpMine"] == 7
    assert_carried(ad["NetworkIn"], 5 * MB)


def test_a_job_keeps_its_whole_allowance_of_chirp_attributes(pool, either_way_in):
    ad = pool.run(f"for n in $(seq 100); do {CHIRP} set_job_attr_delayed ChirpMine$n $n; done")
    assert (ad["ChirpMine100"], ad["DockerNetState"]) == (100, "final")


def test_a_job_that_turns_chirp_off_is_still_in_the_ledger(pool):
    job = pool.submit(get(MB), my_WantDelayedUpdates="false")
    assert "NetworkIn" not in job.succeeded()
    (record,) = job.records()
    assert_carried(record["network_in"], MB)
    assert "WantDelayedUpdates" in record["gaps"]


def _session_is_counted(pool, universe):
    job = pool.submit("busybox nc -ll -p 7000 -e busybox echo inside &\n" + PAUSE + "kill $!", universe)
    job.scratch()
    job.wait("running", lambda ad: ad["JobStatus"] == RUNNING)
    pool.write(
        "/home/alice/session.sh", get(5 * MB).strip() + " && busybox nc 127.0.0.1 7000 </dev/null\n", user="alice"
    )
    assert "inside" in pool.sh(f'condor_ssh_to_job -auto-retry {job.id} "$(cat session.sh)"', user="alice")
    job.resume()
    assert_carried(job.succeeded()["NetworkIn"], 5 * MB)


@pytest.mark.core
def test_an_ssh_session_shares_the_jobs_network(pool, either_way_in):
    _session_is_counted(pool, "vanilla")


@pytest.mark.slow
def test_an_ssh_session_shares_the_containers_network(pool):
    _session_is_counted(pool, "docker")


@pytest.mark.slow
def test_an_interactive_job_has_a_counted_network(pool, either_way_in):
    pool.write("/home/alice/i.sub", "should_transfer_files = yes\nqueue\n", user="alice")
    output = pool.sh("condor_submit -i i.sub", user="alice", stdin=(get(5 * MB) + "echo got $?; exit\n").encode())
    assert "got 0" in output
    cluster = re.search(r"cluster (\d+)", output)[1]
    (record,) = pool.wait("its record", lambda: pool.ledger(f"cluster = {cluster}"))
    assert_carried(record["network_in"], 5 * MB)


@pytest.mark.core
@pytest.mark.slow
def test_a_containers_service_is_published_and_answers(pool):
    job = pool.submit(
        "busybox nc -ll -p 8080 -e busybox echo hello &\n" + PAUSE,
        "docker",
        container_service_names="web",
        web_container_port=8080,
    )
    job.scratch()
    port = job.wait("its port", lambda ad: ad.get("web_HostPort"))["web_HostPort"]

    def answers():
        places = [("192.0.2.1", True), ("192.0.2.1", False), ("127.0.0.1", False)]
        return [pool.attempt(f"busybox nc -w 5 {host} {port} </dev/null", far=far).stdout for host, far in places]

    assert answers() == ["hello\n"] * 3
    pool.kill_daemon()
    assert answers() == ["hello\n"] * 3
    job.resume()
    assert job.succeeded()["NetworkPacketsIn"] >= 12
    pool.wait("the port to close", lambda: str(port) not in pool.sh("nft list ruleset; ss -Hltn"))


def test_a_job_binds_and_connects_to_its_own_host_name(pool, either_way_in):
    hosts = pool.sh("cat /etc/hosts")
    pool.run(
        python("""
import socket
assert socket.gethostname() == "pool"
for name in (socket.gethostname(), socket.getfqdn(), socket.gethostbyname(socket.gethostname())):
    server = socket.create_server((name, 0))
    socket.create_connection((name, server.getsockname()[1]), 5)""")
        + get(MB, "far")
    )
    assert pool.sh("cat /etc/hosts") == hosts


def test_a_container_binds_and_connects_to_its_own_host_name(pool):
    pool.run(
        "busybox nc -l -p 7000 -e busybox echo me &\n"
        'for try in 1 2 3 4 5; do busybox nc "$(hostname)" 7000 </dev/null | grep me && exit; sleep 1; done; exit 1',
        "docker",
    )


@pytest.mark.parametrize("mtu", [1400, 9000])
def test_bulk_transfers_run_both_ways_whatever_the_mtu(pool, mtu):
    links = "ip link set bond1 mtu {0}; ip -n far link set eth0 mtu {0}\n"
    deaf = "nft 'add table ip deaf; add chain ip deaf out { type filter hook output priority 0; }; "
    deaf += "add rule ip deaf out icmp type destination-unreachable drop'"
    with pool.changed(links.format(mtu) + deaf, links.format(1500) + "nft delete table ip deaf"):
        script = "busybox ip link show eth0\n" + get(10 * MB) + put(10 * MB)
        for job in [pool.submit(script, universe) for universe in ("vanilla", "docker")]:
            assert_carried(job.succeeded()["NetworkOut"], 10 * MB)
            assert f"mtu {mtu}" in job.output()


@pytest.mark.core
@pytest.mark.slow
def test_ipv6_connects_at_once_and_the_node_keeps_its_advertised_route(pool):
    router = (
        "dnsmasq -k -C /dev/null -p 0 --pid-file= -l /dev/null --enable-ra --ra-param=eth0,600 -F 2001:db8:1::,ra-only"
    )
    advertised = "ip -6 route show default proto ra"
    as_booted = "sysctl net.ipv6.conf.all.forwarding=0 net.ipv6.conf.bond1.accept_ra=1"
    # The node drops the route as soon as its router answers a neighbour solicitation as a mere host.
    routing = pool.changed(*(f"sysctl net.ipv6.conf.eth0.forwarding={value}" for value in (1, 0)), far=True)
    forget = "ip -6 route flush default; ip -6 address flush dev bond1 dynamic"
    with routing, pool.changed(as_booted, forget), pool.background(router, far=True):
        pool.wait("the advertisement", lambda: pool.sh(advertised))
        pool.wait("IPv6 forwarding", lambda: pool.sh("sysctl -n net.ipv6.conf.all.forwarding") == "1\n")
        with pool.changed("ip route del default", "ip route add default via 192.0.2.2"):  # an IPv6-only site
            script = "echo who | busybox nc -w 1 2001:db8:1::2 5001\n" + get(5 * MB, "2001:db8:1::2")
            pool.run("busybox ip -6 route | grep '^fe80::1 dev eth0'", "docker")  # which Docker has before the gateway
            for job in [pool.submit(script, universe) for universe in ("vanilla", "docker")]:
                assert_carried(job.succeeded()["NetworkIn"], 5 * MB)
                assert ipaddress.ip_address(job.output().strip()) in ipaddress.ip_network("2001:db8:1::/64")
        idle = pool.run("sleep 3")
        assert idle["NetworkIn"] + idle["NetworkOut"] < 2000
        assert pool.sh(advertised)
