import asyncio
from ipaddress import ip_address, ip_network
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_docker_net.core import parts
from condor_docker_net.docker import create_options
from condor_docker_net.errors import Error
from condor_docker_net.network import addresses, connection_limits, firewall, hostnames, iptables, site_chains
from condor_docker_net.network.links import Link

SUBNET = ip_network("10.9.0.0/29")
LINK = Link("cdnet0123456789", "10.9.0.1", None, 1500)
STARTERS = ["--cpu-shares=100", "--init", "--name", "HTCJob1", "-e", "A=--network=host", "-it", "-p", "80"]


@given(st.sets(st.integers(1, 6), max_size=5), st.integers(0, 9))
def test_an_address_is_free_and_is_not_the_last_one_if_there_is_a_choice(taken, last):
    used = {f"10.9.0.{number}" for number in taken}
    address = addresses.next_free(SUBNET, used, f"10.9.0.{last}")
    assert address not in used and ip_address(address) in SUBNET.hosts()
    assert address != f"10.9.0.{last}" or len(used) == 5


def test_a_full_subnet_is_named():
    with pytest.raises(Error, match=r"DOCKER_NET_SUBNET 10\.9\.0\.0/29 has no free address"):
        addresses.next_free(SUBNET, {str(host) for host in SUBNET.hosts()}, None)


@given(st.lists(st.sampled_from(["--network=host", "--cgroup-parent", "x", "--", "-e"]) | st.text()), st.text())
def test_the_jobs_own_words_are_never_taken_for_options(command, variable):
    request = create_options.parse([*STARTERS, "-e", variable, "image", *command])
    assert (request.networks, request.cgroup_parent) == ([], None)
    ours = ["--cgroup-parent=/p", "--network=n"]
    assert request.amended("/p", "n") == [*ours, *STARTERS, "-e", variable, "image", *command]


@given(st.lists(st.text("-=etx")))
def test_no_word_is_lost(words):
    assert create_options.parse(words).amended("/p", None)[1:] == words


def test_the_sites_clashing_options_are_found_and_replaced():
    request = create_options.parse(["--net", "bridge", "--cgroup-parent=/site", "-v/a:/b", "--rm", "image"])
    assert (request.networks, request.cgroup_parent) == ([], "/site")
    assert request.amended("/site/p", "n") == ["--cgroup-parent=/site/p", "--network=n", "-v/a:/b", "--rm", "image"]
    assert create_options.parse(["--network=host", "image"]).networks == ["host"]


def test_the_host_name_moves_to_the_jobs_address():
    hosts = "127.0.0.1 localhost Node\r\n192.0.2.1\tnode.example.org node nfs # us\n\n# x\n127.0.1.1 node\n"
    assert hostnames.rewrite_hosts(hosts, ["node.example.org", "node"], [LINK.address]) == (
        "10.9.0.1 node.example.org node\n127.0.0.1 localhost\n192.0.2.1 nfs\n"
    )


@given(st.text() | st.text("node 1.\n#\t"))
def test_the_host_name_has_one_address_whatever_the_file(text):
    lines = hostnames.rewrite_hosts(text, ["node"], [LINK.address]).splitlines()
    assert [line for line in lines if "node" in line.split()[1:]] == ["10.9.0.1 node"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("nameserver 127.0.0.53\r\noptions edns0\n", ["127.0.0.53"]),
        ("#nameserver 127.0.0.1\nnameserver\t192.0.2.2\nnameserver ::1 # local\n", ["::1"]),
        ("nameserver 192.0.2.2\nnameserver\nnameserver what\n", []),
        ("search example.org\n", ["127.0.0.1"]),
    ],
)
def test_loopback_resolvers(text, expected):
    assert hostnames.loopback_resolvers(text) == expected


@given(st.lists(st.text() | st.ip_addresses().map(str)))
def test_only_loopback_is_ever_relayed(servers):
    found = hostnames.loopback_resolvers("\n".join(f"nameserver {server}" for server in servers))
    assert all(ip_address(server).is_loopback for server in found)


def test_our_forward_rules_go_last_but_before_a_final_reject():
    listing = "-P FORWARD DROP\n-A FORWARD -j DOCKER-USER\n-A FORWARD -s 10.0.0.0/8 -j DROP\n"
    assert [command[2] for command in iptables.missing(listing)] == ["3", "3"]
    assert iptables.missing(listing + "-A FORWARD -i cdnet+ -j ACCEPT\n-A FORWARD -o cdnet+ -j ACCEPT\n") == []
    hidden = (
        "-P FORWARD ACCEPT\n-A FORWARD -j REJECT --reject-with icmp-host-prohibited\n-A FORWARD -i cdnet+ -j ACCEPT"
    )
    assert [command[2] for command in iptables.missing(hidden)] == ["1", "1"]


def test_an_odd_interface_name_is_not_rule_text():
    text = firewall.render(firewall.Plan((), (("ipv4", ("eth0", 'x" } accept')),), ()))
    assert 'iifname != "eth0" oifname != "eth0" drop' in text and 'x"' not in text


def test_the_input_chain_is_opened_only_if_it_is_closed_and_before_ufw_rejects():
    assert iptables.missing("-P INPUT ACCEPT\n-A INPUT -p tcp -j DROP\n", chain="INPUT") == []
    ufw = "".join(f"-A INPUT -j ufw6-{name}-input\n" for name in ("before", "after", "after-logging", "reject"))
    assert iptables.missing(f"-P INPUT DROP\n{ufw}", chain="INPUT") == [
        ["-I", "INPUT", "3", "-i", "cdnet+", "-j", "ACCEPT"]
    ]


def test_a_chain_that_names_jobs_links_or_accepts_the_rest_is_left_to_the_site():
    chain = {"family": "inet", "table": "site", "name": "gate", "hook": "forward", "policy": "drop"}
    named = {"match": {"op": "==", "left": {"meta": {"key": "iifname"}}, "right": "cdnet*"}}
    own, last = {"handle": 1, "expr": [named, {"drop": None}]}, {"handle": 2, "expr": [{"log": None}, {"drop": None}]}
    assert site_chains.missing(chain, [own, last]) == site_chains.missing(chain | {"policy": "accept"}, []) == []
    assert [command["insert"]["rule"]["handle"] for command in site_chains.missing(chain, [last, own])] == [2, 2]


def test_connections_are_swept_again_after_a_run_that_had_ended_but_still_held_its_address():
    network = SimpleNamespace(has_stale_connections=True, subnets=[])  # as the run's release leaves it
    (gone := asyncio.Event()).set()
    by_id = {"ended": SimpleNamespace(supervisor_gone=gone), "live": SimpleNamespace(supervisor_gone=asyncio.Event())}
    runs = SimpleNamespace(by_id=by_id, node=SimpleNamespace(shared=lambda _: network, problems={}))

    def sweeps_connections():
        return connection_limits.forget_orphans in [getattr(each, "func", None) for each in parts.Link.leftovers(runs)]

    assert sweeps_connections()
    del by_id["ended"]
    assert sweeps_connections()
    assert not sweeps_connections()
