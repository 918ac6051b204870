"""What address translation would break if it were left to the kernel's defaults, in both modes that use it."""

import contextlib

import pytest
from harness import MB, PAUSE, assert_carried, get
from peers import REFUSED, host_serving, in_job, serving
from ways import sysctl

NODE, FAR = "192.0.2.1", "192.0.2.2"
CONNTRACK = "net.netfilter.nf_conntrack"


@pytest.fixture(params=["nat", "node"])
def mode(request, pool):
    with pool.configured(f"DOCKER_NET_DEFAULT_MODE = {request.param}", name="58-node-mode"):
        yield request.param


def test_a_job_reaches_its_node_and_itself_by_the_nodes_name_and_has_its_mac_address(pool, mode, either_way_in):
    calls = f"""[
        [call('tcp', name, 3128, {5 * MB}), call('udp', name, 3128, 5000)],
        [call(kind, name, listen(kind, 0, name), 5000) for kind in KINDS],
        call('tcp', name, 3129),
        [open(path).read().strip() for path in __import__('glob').glob('/sys/class/net/*/address')],
    ]"""
    with host_serving(pool, "[listen(kind, 3128) for kind in KINDS]"):
        (node, itself, closed, macs), ad = in_job(pool, calls, "name = socket.gethostname()")
    assert node == itself == [ad["NetworkAddress"]] * 2 and closed == REFUSED
    assert pool.sh("cat /sys/class/net/bond1/address").strip() in macs
    assert_carried(ad["NetworkIn"], 5 * MB + 5000)


def test_the_nodes_name_is_the_node_to_egress_rules_and_classes(pool, mode):
    knobs = f"DOCKER_NET_EGRESS = deny here tcp 3128\nDOCKER_NET_CLASSES = here\nDOCKER_NET_CLASS_HERE = {NODE}"
    with host_serving(pool, "listen('tcp', 3128), listen('tcp', 3129)"), pool.configured(knobs):
        seen, ad = in_job(pool, f"[call('tcp', socket.gethostname(), port, {MB}) for port in (3128, 3129)]")
    assert (seen, ad["NetworkDeniedPackets"]) == ([REFUSED, ad["NetworkAddress"]], 1)
    assert ad["NetworkOut_here"] > MB and ad["NetworkIn_here"] > MB and ad["NetworkOut_outside"] < 2000


def test_answers_come_after_a_silence_that_is_longer_than_the_nodes_timeouts(pool, mode):
    late = """
import threading
def stream(server):
    while True: threading.Timer(6, server.accept()[0].sendall, [b"late"]).start()
def datagram(server):
    while True: threading.Timer(6, server.sendto, [b"late", server.recvfrom(9)[1]]).start()
(udp := socket.socket(type=socket.SOCK_DGRAM)).bind(("", 5053))
for work, server in ((stream, socket.create_server(("", 5053))), (datagram, udp)):
    threading.Thread(target=work, args=(server,)).start()"""
    waiting = f"""
socket.setdefaulttimeout(60)
clients = [socket.socket(type=KINDS[kind]) for kind in ("tcp", "tcp", "udp")]
for client in clients: client.connect(("{FAR}", 5053))
clients[1].shutdown(socket.SHUT_WR)
clients[2].send(b"?")"""
    with contextlib.ExitStack() as stack:
        for name in ("udp_timeout", *(f"tcp_timeout_{state}" for state in ("established", "fin_wait", "close_wait"))):
            stack.enter_context(sysctl(pool, f"{CONNTRACK}_{name}", 2))
        stack.enter_context(host_serving(pool, late, far=True))
        assert in_job(pool, "[client.recv(9).decode() for client in clients]", waiting)[0] == ["late"] * 3
    pool.wait("the ended job's connections to go", lambda: "dport=5053" not in pool.sh("cat /proc/net/nf_conntrack"))


def test_a_packet_that_conntrack_calls_invalid_does_not_reset_the_connection(pool):
    """Far's rule moves the acknowledgement of its first segment of data beyond all that the job has sent."""
    damage = """table ip damage { chain out { type filter hook output priority 0;
        tcp sport 5001 meta length > 1000 numgen inc mod 1000000 0 counter @th,64,32 set @th,64,32 ^ 0x40000000
    }; }"""
    with pool.changed(f"nft '{damage}'", "nft delete table ip damage", far=True):
        assert pool.run(get(MB))["NetworkIn"] > MB
        assert "counter packets 1 " in pool.sh("nft list table ip damage", far=True)


def test_a_job_cannot_fill_the_nodes_connection_table(pool, mode):
    greedy = f"[(keep := [socket.socket() for _ in range(60)]), [s.connect_ex(('{FAR}', 5001)) for s in keep]][1]"
    assert str(int(pool.sh(f"sysctl -n {CONNTRACK}_max")) // 4) in pool.sh("nft list ruleset | grep 'ct count'")
    with pool.configured("DOCKER_NET_MAX_CONNECTIONS = 50"):
        job, errors = serving(pool, greedy)
        assert errors == [0] * 50 + [111] * 10
        bystander = pool.run(f"for i in $(seq 60); do {get(1)} done", user="bob")
        job.resume()
        assert job.succeeded()["NetworkRefusedConnections"] == 10 and "NetworkRefusedConnections" not in bystander


def test_a_job_prefers_ipv6_where_the_node_does(pool, mode):
    first = "getent ahosts both | head -n 1 | cut -d ' ' -f 1"
    dual = f"""cp /etc/hosts /tmp/hosts; printf '{FAR} both\\n2001:db8:1::2 both\\n' >>/etc/hosts
        ip route add default via 2001:db8:1::2"""
    with pool.changed(dual, "cat /tmp/hosts >/etc/hosts; ip -6 route del default"):
        pool.reconfig()
        job = pool.submit(f"{first}\n{get(MB, '2001:db8:1::2')}{PAUSE}")
        job.resume()
        job.succeeded()
        assert job.output() == pool.sh(first) == "2001:db8:1::2\n"
