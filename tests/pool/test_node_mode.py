"""A job in node mode is reached, and reaches others, as it would be without the plugin."""

import json

import dask_workers
import pytest
from harness import MB, assert_carried, get
from peers import REFUSED, host_serving, in_job, on_host, serving

NODE, NODE6, SECOND = "192.0.2.1", "2001:db8:1::1", "10.20.0.1"
FAR = {NODE: "192.0.2.2", NODE6: "2001:db8:1::2", SECOND: "10.20.0.2"}
EVERY_PORT = "[(kind, listen(kind, port, at)) for kind in KINDS for port, at in {}]"


@pytest.fixture(scope="module", autouse=True)
def node_mode(running_pool):
    with running_pool.configured("DOCKER_NET_DEFAULT_MODE = node", name="58-node-mode"):
        yield


@pytest.mark.core
def test_what_a_job_listens_on_is_reached_from_everywhere_at_the_first_try(pool, either_way_in):
    places = [(8888, "::"), (0, "::")]
    job, ports = serving(pool, EVERY_PORT.format(places))
    # A UDP server on all addresses answers from the one that routing picks, which for a local caller is the same.
    calls = f"{{address: [call(kind, address, port, 5000) for kind, port in {ports}] for address in {list(FAR)}}}"
    assert on_host(pool, calls, far=True) == {address: [far] * 4 for address, far in FAR.items()}
    as_local = {address: [address] * 4 for address in FAR}
    assert on_host(pool, calls) == as_local
    seen, ad = in_job(pool, calls, user="bob")
    assert (seen, ad["NetworkMode"], ad["NetworkAddress"]) == (as_local, "node", NODE)
    job.resume()
    assert job.succeeded()["DockerNetGaps"] == pool.no_gaps
    assert on_host(pool, f"call('tcp', '{NODE}', 8888)", far=True) == REFUSED


def test_a_port_is_reached_the_moment_that_it_is_open_and_only_at_its_own_address(pool):
    """The far host calls back at once, and from another port, long before the daemon's next look."""
    calling_back = """
import threading
def serve(server):
    while True:
        client = server.accept()[0]
        client.sendall(json.dumps(call(*json.loads(client.recv(999)))).encode())
        client.close()
threading.Thread(target=serve, args=(socket.create_server(("", 5050)),), daemon=True).start()"""
    ask = f"""
def called(by, kind, at, port):
    with socket.create_connection((by, 5050)) as other:
        other.sendall(json.dumps([kind, at, port]).encode())
        return json.loads(other.recv(999))
def unbound():
    client = socket.socket(type=socket.SOCK_DGRAM)
    client.sendto(b"", ("{FAR[NODE]}", 9))
    threading.Thread(target=peer._datagrams, args=(client,), daemon=True).start()
    return client.getsockname()[1]
import peer, threading"""
    asking = f"""[
        *(called(by, kind, '{NODE}', listen(kind, 0, '{NODE}')) for by in ('far', 'pool') for kind in KINDS),
        *(called('far', kind, '{NODE}', listen(kind, 0, at)) for at in ('{SECOND}', '127.0.0.1') for kind in KINDS),
        called('far', 'udp', '{NODE}', unbound()),
    ]"""
    with host_serving(pool, calling_back, far=True), host_serving(pool, calling_back):
        assert in_job(pool, asking, ask)[0] == [FAR[NODE]] * 2 + [NODE] * 2 + [REFUSED] * 4 + [FAR[NODE]]


def test_a_job_sees_the_nodes_cards_that_have_no_address(pool):
    """Such as a spare one, or a member of a bond or a bridge."""
    cards = "ip link add eno7 up type veth peer name eno8; ip link add br7 up type bridge; ip link set eno7 master br7"
    look = "for name in eno7 eno8 br7; do cat /sys/class/net/$name/address /sys/class/net/$name/mtu; done\n"
    with pool.changed(cards, "ip link delete eno7; ip link delete br7"):
        job = pool.submit(look + get(MB))
        assert (job.succeeded()["NetworkMode"], job.output()) == ("node", pool.sh(look))


@pytest.mark.parametrize(
    ("use_tempaddr", "last"), [(0, ""), (0, "preferred_lft 0"), (1, "mngtmpaddr"), (2, "mngtmpaddr")]
)
def test_of_several_addresses_in_one_network_a_job_picks_the_nodes_choice(pool, use_tempaddr, last):
    """The node prefers its newest address, but not a deprecated one, and temporary ones only if it is told to."""
    more = f"sysctl net.ipv6.conf.bond1.use_tempaddr={use_tempaddr}; ip address add 192.0.2.77/24 dev bond1\n"
    more += f"ip address add 2001:db8:1::77/64 dev bond1 nodad; ip address add 2001:db8:1::78/64 dev bond1 nodad {last}"
    undo = "for one in 192.0.2.77/24 2001:db8:1::77/64 2001:db8:1::78/64; do ip address delete $one dev bond1; done\n"
    sources = "for to in 192.0.2.2 2001:db8:1::2; do busybox ip route get $to | grep -o 'src [^ ]*'; done"
    with pool.changed(more, undo + "sysctl net.ipv6.conf.bond1.use_tempaddr=0"):
        pool.wait("the addresses", lambda: not pool.sh("ip -6 address show dev bond1 tentative"))
        job = pool.submit(sources)
        assert job.succeeded()["NetworkMode"] == "node"
        assert job.output() == pool.sh(sources) and "2001:db8:1::1\n" not in job.output()


def test_a_job_uses_the_nodes_interfaces_by_name(pool):
    devices = {"bond1": NODE, "ib0": SECOND}
    with host_serving(pool, "[listen(kind, 5051) for kind in KINDS]", far=True):
        wires = {device: FAR[address] for device, address in devices.items()}
        calls = f"{{name: [call(kind, to, 5051, 9, name) for kind in KINDS] for name, to in {wires}.items()}}"
        assert in_job(pool, calls)[0] == {device: [address] * 2 for device, address in devices.items()}


def test_traffic_between_two_jobs_is_counted_and_logged_for_both(pool):
    began = pool.sh("date +%s").strip()
    server, port = serving(pool, "listen('tcp')")
    client, seen = serving(pool, f"call('tcp', socket.gethostname(), {port}, {20 * MB})", user="bob")
    assert (seen, on_host(pool, f"call('tcp', '{NODE}', {port})", far=True)) == (NODE, FAR[NODE])
    pool.resume_peers(client, server)
    for ad in (client.succeeded(), server.succeeded()):
        assert_carried(ad["NetworkIn"], 20 * MB)
        assert_carried(ad["NetworkOut"], 20 * MB)

    def logged():
        found = json.loads(pool.attempt(f"condor_docker_net whois -b @{began} --summary --json").stdout)
        return {row["ClusterId"]: row["Connections"] for row in found}

    pool.wait("whois", lambda: logged().items() >= {server.cluster: 2, client.cluster: 1}.items())
    rows = json.loads(pool.sh(f"condor_docker_net whois -b @{began} --address {NODE}:{port} --json"))
    assert {(row["ClusterId"], row["RemoteAddress"]) for row in rows} >= {(server.cluster, FAR[NODE])}


@pytest.mark.core
def test_it_opens_nothing_that_the_nodes_firewall_closes(pool):
    rules = """table inet site { chain in { type filter hook input priority 1000; policy accept;
        ct state established,related accept; ct state invalid drop; iif lo accept
        iifname ib0 th dport 7001 accept; th dport { 7001, 7002 } reject with icmpx port-unreachable; }; }"""
    calls = f"[[call(kind, at, port) for kind in KINDS for port in (7001, 7002)] for at in {[NODE, SECOND, NODE6]}]"
    with pool.changed(f"nft '{rules}'", "nft delete table inet site"):
        serving(pool, EVERY_PORT.format([(7001, "::"), (7002, "::")]))
        local = [[address] * 4 for address in (NODE, SECOND, NODE6)]
        assert on_host(pool, calls) == in_job(pool, calls)[0] == local
        assert on_host(pool, calls, far=True) == [[REFUSED] * 4, [FAR[SECOND], REFUSED] * 2, [REFUSED] * 4]


def test_a_job_takes_no_port_from_the_node_or_another_job(pool):
    """Whoever has the port answers. A socket that only listens would leave the caller waiting."""
    mute = "[(keep := [socket.create_server(('', port)) for port in (7003, 7004)]), 0][1]"
    calls = f"[call('tcp', '{NODE}', port) for port in (7003, 7004)]"
    with host_serving(pool, "listen('tcp', 7003)"):
        first, _ = serving(pool, "listen('tcp', 7004)")
        assert on_host(pool, calls, far=True) == [FAR[NODE]] * 2
        second, _ = serving(pool, mute, user="bob")
        gaps = second.wait("its gaps", lambda ad: ad.get("DockerNetGaps", "").count("only the job") == 2)
        assert "port 7003, since the node has" in gaps["DockerNetGaps"]
        assert "port 7004, since another job has" in gaps["DockerNetGaps"]
        pool.kill_daemon()
        assert on_host(pool, calls, far=True) == [FAR[NODE]] * 2
        assert on_host(pool, calls) == [NODE] * 2
    first.resume()
    assert first.succeeded()["DockerNetGaps"] == ""


def test_free_ports_never_clash_and_do_not_run_out(pool):
    jobs = [serving(pool, "[listen(kind) for kind in KINDS for _ in range(50)]") for _ in range(3)]
    blocks = [sorted(ports) for _, ports in jobs]
    assert all(ports == list(range(ports[0], ports[0] + 100)) for ports in blocks)
    assert len({port for ports in blocks for port in ports}) == 300
    many = f"""
for _ in range(20_000):
    socket.create_connection(("{FAR[NODE]}", 5052), source_address=("", 0) if _ % 4 == 0 else None).close()
ports = [listen("tcp") for _ in range(300)]"""
    sink = (
        "import threading\ns = socket.create_server(('', 5052), backlog=4096)\ndef serve():\n  while True: s.accept()"
    )
    with host_serving(pool, sink + "\nthreading.Thread(target=serve).start()", far=True):
        count, ad = in_job(pool, "len(set(ports))", many)
    assert (count, "NetworkRefusedConnections" in ad) == (300, False)


def test_a_free_port_is_never_one_that_the_job_has_taken_by_number(pool):
    take = """
first = int(open("/proc/sys/net/ipv4/ip_local_reserved_ports").read().split("-")[0])
taken = [listen(kind, first + offset, at) for kind, offset, at in [("tcp", 0, "::"), ("tcp", 99, "0.0.0.0")]]
free = [listen("tcp") for _ in range(100)]"""
    (first, taken, free), _ = in_job(pool, "[first, taken, free]", take)
    assert sorted(port for port in taken + free if first <= port < first + 100) == list(range(first, first + 100))


def test_a_free_port_is_never_one_that_we_relay_into_the_job(pool):
    """As we do chirp's, which is ephemeral. Here every block that the node does not reserve has such a port."""
    first, last = map(int, pool.sh("sysctl -n net.ipv4.ip_local_port_range").split())
    ports = [str(port) for port in range(first, last, 100)]
    reserve = "sysctl net.ipv4.ip_local_reserved_ports="
    relayed = pool.configured(f"DOCKER_NET_LOOPBACK_PORTS = {' '.join(ports[:8])}")
    with relayed, pool.changed(reserve + ",".join(ports[8:]), reserve + "' '"):
        assert in_job(pool, "len({listen('tcp') for _ in range(100)})")[0] == 100


@pytest.mark.faults
def test_known_ports_outlast_the_daemon_and_a_flushed_firewall_and_leave_nothing_behind(pool):
    pool.wait("the last job's table to go", lambda: "_ports" not in pool.sh("nft list tables"))
    job, port = serving(pool, "listen('tcp')")
    calls = f"[call('tcp', '{NODE}', port) for port in ({port}, 7005)]"
    assert on_host(pool, calls, far=True) == [FAR[NODE], REFUSED]
    with pool.daemon_down():
        assert on_host(pool, calls, far=True) == [FAR[NODE], REFUSED]
    pool.sh("nft delete table ip condor_docker_net_ports; nft delete table ip6 condor_docker_net_ports")
    pool.wait("the rules", lambda: on_host(pool, calls, far=True) == [FAR[NODE], REFUSED])
    job.resume()
    job.succeeded()
    pool.wait("its table to go", lambda: "_ports" not in pool.sh("nft list tables"))


def test_who_gets_node_mode_and_may_be_reached(pool):
    with pool.configured('DOCKER_NET_DEFAULT_MODE = nat\nDOCKER_NET_INBOUND = TARGET.Owner == "alice"'):
        asking, plain = (pool.submit("", my_InboundConnectivity=wish) for wish in ("true", None))
        assert [job.succeeded()["NetworkMode"] for job in (asking, plain)] == ["node", "nat"]
    with pool.configured("DOCKER_NET_MODE = node\nDOCKER_NET_INBOUND = false"):
        docker = pool.submit("", "docker")
        _, port = serving(pool, "listen('tcp')")
        assert on_host(pool, f"call('tcp', '{NODE}', {port})", far=True) == REFUSED
        assert docker.succeeded()["NetworkMode"] == "nat"


@pytest.mark.vm
def test_under_firewalld_jobs_are_reached_at_open_ports_only_and_dask_runs(pool, tmp_path):
    """Its default zone rejects what is not listed, and it checks the source addresses of IPv6 strictly."""
    ports = [f"--add-port {span}/{kind}" for span in ("1024-7001", "8888-65535") for kind in ("tcp", "udp")]
    with pool.changed("systemctl start firewalld", "systemctl stop firewalld"):
        pool.wait("firewalld", lambda: pool.attempt("firewall-cmd --state").returncode == 0)
        pool.sh(f"firewall-cmd {' '.join(ports)}")
        serving(pool, "[listen(kind, 7002) for kind in KINDS]")
        calls = f"[call(kind, at, 7002) for kind in KINDS for at in {[NODE, NODE6]}]"
        assert set(on_host(pool, calls, far=True)) <= {"OSError", "PermissionError"}  # no route, or prohibited
        assert on_host(pool, calls) == in_job(pool, calls)[0] == [NODE, NODE6] * 2
        pool.empty()
        test_what_a_job_listens_on_is_reached_from_everywhere_at_the_first_try(pool, "privileged")
        test_a_port_is_reached_the_moment_that_it_is_open_and_only_at_its_own_address(pool)
        test_a_job_uses_the_nodes_interfaces_by_name(pool)
        dask_workers.install(pool, tmp_path)
        dask_workers.assert_they_work_together(pool, pool)
