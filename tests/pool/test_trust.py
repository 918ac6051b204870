"""No user and no job can act on another's run, or steer root."""

import pytest
from harness import GUEST, LIBEXEC, MB, PAUSE, assert_carried, both_universes, fails, get, python

ASK = f"python3 {GUEST}/ask.py"
CONNECT = """
import socket
def connect():
    s = socket.socket(socket.AF_UNIX)
    s.connect("/run/condor_docker_net/daemon.sock")
    return s
"""


def test_outsiders_cannot_touch_a_run(pool):
    job = pool.submit(get(MB) + PAUSE + get(MB))
    job.scratch()
    requests = [
        "finish",
        "join",
        "offer",
        "restart",
        "reload",
        "failed why",
        "enter job",
        "docker-start",
        "prepare a b c",
    ]
    for user in ("alice", "bob"):
        replies = pool.sh("\n".join(f"{ASK} {request}" for request in requests), user=user).splitlines()
        assert [reply.split()[0] for reply in replies] == ["refused"] * 6 + ["pass"] * 3
    for private in ("/run/condor_docker_net/journal", "/run/condor_docker_net/netns", "/var/lib/condor_docker_net"):
        assert "Permission denied" in pool.attempt(f"ls {private}", user="alice").stderr
    job.resume()
    ad = job.succeeded()
    assert_carried(ad["NetworkIn"], 2 * MB)
    assert (ad["DockerNetGaps"], ad["NumShadowStarts"]) == ("", 1)


@pytest.mark.parametrize("mode", ["nat", "host"])
def test_a_job_cannot_freeze_its_own_totals(pool, mode):
    """After its exec the job is the starter's child, just as PostCmd is."""
    body = f"""
import os, runpy, sys
sys.argv = ["ask.py", "finish"]
runpy.run_path("{GUEST}/ask.py")
sys.stdout.flush()
os.execv("/bin/sh", ["sh", "-c", {get(5 * MB)!r}])"""
    with pool.configured(f"DOCKER_NET_MODE = {mode}"):
        job = pool.submit("exec " + python(body))
        assert_carried(job.succeeded()["NetworkIn"], 5 * MB)
    assert job.output().split()[0] == "refused"


def test_a_local_universe_job_cannot_register_a_run(pool):
    job = pool.submit(f"exec {ASK} prepare 'ClusterId = 1' '' ''", "local", should_transfer_files=None)
    job.succeeded()
    assert job.output().split() == ["pass"]


def test_root_does_not_connect_where_the_chirp_file_says(pool):
    """A site hook that runs as the user stands in for anything of the user's that could rewrite the file."""
    pool.write("/usr/local/bin/redirect", '#!/bin/sh\necho 127.0.0.1 7003 x >"$_CONDOR_CHIRP_CONFIG"\n', "755")
    with (
        pool.background("busybox nc -ll -p 7003 -e busybox touch /run/was-called"),
        pool.configured("STARTER_JOB_HOOK_KEYWORD = SITE\nSITE_HOOK_PREPARE_JOB = /usr/local/bin/redirect"),
    ):
        job = pool.submit(fails("busybox nc 127.0.0.1 7003 </dev/null") + get(MB))
        job.succeeded()
        assert pool.attempt("test -e /run/was-called").returncode
        pool.sh("busybox nc 127.0.0.1 7003 </dev/null; rm /run/was-called")  # a call would have shown
    assert "does not name its starter" in job.records()[0]["gaps"]


@both_universes
@pytest.mark.slow
def test_nobody_but_the_node_reaches_a_job(pool, universe):
    target = pool.submit("busybox nc -ll -p 7000 -e busybox echo hello &\n" + PAUSE, universe)
    target.scratch()
    address = pool.status()[0]["NetworkAddress"]
    call = f"busybox nc -w 1 {address} 7000 </dev/null"
    assert pool.sh(call) == "hello\n"
    for neighbour in [pool.submit(fails(call), kind, user="bob") for kind in ("vanilla", "docker")]:
        neighbour.succeeded()
    with pool.changed(f"ip route add {address} via 192.0.2.1", f"ip route del {address}", far=True):
        assert pool.attempt(call, far=True).returncode


def test_a_job_cannot_send_from_another_address(pool):
    """Its owner can reconfigure the inner end, so the test does too."""
    job = pool.submit(PAUSE)
    job.scratch()
    run = job.journal()
    inside = f"nsenter --net=/run/condor_docker_net/netns/{run['id']} "
    pool.sh(inside + "ip address add 198.18.15.200/32 dev eth0")
    counter = (
        "add chain ip seen in { type filter hook prerouting priority -200; }; add rule ip seen in udp dport 9 counter"
    )
    with pool.changed(f"nft 'add table ip seen; {counter}'", "nft delete table ip seen"):
        for source, packets in (("198.18.15.200", 0), (run["link"]["address"], 1)):
            send = (
                f"import socket; s = socket.socket(type=2); s.bind(('{source}', 0)); s.sendto(b'x', ('192.0.2.2', 9))"
            )
            pool.sh(inside + python(send))
            assert f"packets {packets} " in pool.sh("nft list table ip seen")


def test_a_preloaded_library_cannot_keep_a_job_out_of_its_namespace(pool, either_way_in):
    pool.sh(f"cc -shared -fPIC -o dodge.so {GUEST}/dodge.c", user="alice")
    assert_carried(pool.run(get(MB), environment="LD_PRELOAD=/home/alice/dodge.so")["NetworkIn"], MB)


def test_the_launchers_capability_does_nothing_for_an_outsider(pool):
    job = pool.submit(PAUSE)
    job.scratch()
    done = pool.attempt(f"{LIBEXEC}/enter -1 /bin/echo inside", user="alice")
    assert (done.returncode, done.stdout) == (1, "") and "only the hooks" in done.stderr
    # Under another name it is the wrapper, which lets a command that is no job's through as it is.
    shown = pool.sh(f"ln -sf {LIBEXEC}/enter wrapper; ./wrapper /bin/grep CapPrm /proc/self/status", user="alice")
    assert shown.split() == ["CapPrm:", "0" * 16]
    job.resume()
    assert job.succeeded()["NumShadowStarts"] == 1


def test_users_text_stays_text(pool):
    name = "x'); DROP TABLE runs; -- \\ $(id) `id` %s ü"
    job = pool.submit(
        get(MB), my_JobBatchName='"' + name.replace("$", "$(DOLLAR)") + '"', my_CumulativeNetworkIn='"many"'
    )
    ad = job.succeeded()
    assert job.records()[0]["name"] == name
    assert ad["CumulativeNetworkIn"] == ad["NetworkIn"]


def test_floods_are_refused_quickly_and_others_are_served(pool):
    flood = (
        CONNECT
        + """
import time
s = connect(); s.sendall((1 << 30).to_bytes(4, "big")); print(s.recv(999))
s = connect(); s.sendall(b"\\0\\0\\0\\x0399\\0"); print(s.recv(999))
held = [connect() for _ in range(20)]
print(held[-1].recv(999))
for s in held:
    s.close()
for _ in range(2000):
    with connect() as s:
        s.shutdown(socket.SHUT_WR)
        if b"requests" in (reply := s.recv(999)):
            print(reply)
            break
"""
    )
    replies = pool.sh(python(flood), user="alice").splitlines()
    causes = ("the limit is 4096", "speaks protocol 1", "too many connections", "too many requests")
    assert all(cause in reply for cause, reply in zip(causes, replies, strict=True))
    hog = (
        CONNECT
        + "import time\nheld = [connect() for _ in range(50)]\n"
        + "for _ in range(6000): connect().close(); time.sleep(0.01)"
    )
    pool.write("/home/alice/hog.py", hog, user="alice")
    with pool.background("python3 hog.py", user="alice"):
        pool.wait("the limit", lambda: "too many" in pool.attempt("condor_docker_net status", user="alice").stderr)
        ad = pool.run(get(MB))  # even the same user's job
        pool.sh("condor_docker_net status", user="bob")
    assert (ad["DockerNetState"], ad["NumShadowStarts"]) == ("final", 1)


def test_one_job_cannot_use_up_the_relays(pool):
    hog = """
import select, socket
held = [socket.create_connection(("127.0.0.1", 3128)) for _ in range(200)]
while len(closed := select.select(held, [], [], 1)[0]) < 72:
    pass
print(len(closed), flush=True)
import os, time
open("paused", "w").close()
time.sleep(300)"""
    with pool.server("127.0.0.1", 3128), pool.configured("DOCKER_NET_LOOPBACK_PORTS = 3128"):
        greedy = pool.submit(python(hog))
        assert pool.sh(f"cat {greedy.scratch()}/_condor_stdout") == "72\n"  # 128 are relayed
        pool.run(get(MB, "127.0.0.1", 3128), user="bob")


def test_the_node_does_not_become_a_router_for_its_neighbours(pool):
    second = """
ip netns add other; ip link add eth1 type veth peer name eth0 netns other
ip address add 203.0.113.1/24 dev eth1; ip link set eth1 up
ip -n other address add 203.0.113.2/24 dev eth0; ip -n other link set eth0 up
ip -n other route add default via 203.0.113.1
ip -n far route add 203.0.113.0/24 via 192.0.2.1; iptables -P FORWARD ACCEPT"""
    undo = "ip link delete eth1; ip netns delete other; ip -n far route del 203.0.113.0/24"
    call = "echo who | ip netns exec other busybox nc -w 1 192.0.2.2 5001"
    with pool.changed(second, undo):
        assert pool.sh(call) == "203.0.113.2\n"  # forwarding was on before us, and is the site's business
        pool.sh("sysctl net.ipv4.ip_forward=0")
        pool.reconfig()
        assert pool.sh("sysctl -n net.ipv4.ip_forward") == "1\n" and pool.attempt(call).returncode
        pool.sh("ip link set eth1 down; ip link set eth1 name later1; ip link set later1 up")  # as if it were new
        assert pool.attempt(call).returncode
        pool.sh("ip link set later1 down; ip link set later1 name eth1")
        assert_carried(pool.run(get(MB))["NetworkIn"], MB)
