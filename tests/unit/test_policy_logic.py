from ipaddress import IPv4Address, IPv4Network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_docker_net.errors import BadRequest, CannotServe
from condor_docker_net.network import filter_counters, matches
from condor_docker_net.schedulers.htcondor.hooks.cron import Board
from condor_docker_net.settings import ads, knobs, parsers, policy
from condor_docker_net.values import Policy

SLOT = ads.parse(b'Name = "slot1@node"\nCpus = 4\n')
VLANS = {"BRIDGE": "br0", "VLAN": "member(TARGET.RequestedVLAN, {10, 20}) ? TARGET.RequestedVLAN : undefined"}


def settings(**values):
    read, errors = knobs.read({f"DOCKER_NET_{name}": text for name, text in values.items()})
    assert not errors
    return read


def starts(site, ad, node=policy.ALL_WORKS):
    return ads.evaluate("DockerNetServes", ads.parse(b"Cpus = 4\n" + policy.for_machine_ad(site, node).encode()), ad)


def job(text):
    return ads.parse(text.replace("; ", "\n").encode())


@pytest.mark.parametrize(
    ("site", "ad", "mode"),
    [
        ({}, "JobUniverse = 11", "host"),
        ({}, "JobUniverse = 5", "nat"),
        ({"MODE": 'MY.Cpus > 2 && Big ? "HOST" : "nat"'}, "Big = true", "host"),
        ({"MODE": "TARGET.Absent"}, "JobUniverse = 11", "host"),
        ({}, "OutboundConnectivity = false", "none"),
        ({}, "InboundConnectivity = true", "node"),
        ({}, "InboundConnectivity = true; WantDocker = true", None),
        ({"INBOUND": "false"}, "InboundConnectivity = true", None),
        ({"DEFAULT_MODE": "Node"}, "", "node"),
        ({"DEFAULT_MODE": "node"}, "WantDocker = true", "nat"),
        ({"DEFAULT_MODE": "node"}, "JobUniverse = 11", "host"),
        ({"DEFAULT_MODE": "node"}, "OutboundConnectivity = false", "none"),
        ({"DEFAULT_MODE": "node", "MODE": "nat"}, "", "nat"),
        ({"MODE": "node"}, "WantDocker = true", "nat"),
        ({"MODE": "node"}, "RequestedVLAN = 10", None),
        ({"BRIDGE": "br0"}, "InboundConnectivity = true", "bridge"),
        ({"BRIDGE": "br0", "MODE": "nat"}, "InboundConnectivity = true", None),
        ({"MODE": "none"}, "OutboundConnectivity = true", None),
        ({"BRIDGE": "br0"}, "RequestedVLAN = 10", None),
        (VLANS, "RequestedVLAN = 10", "bridge"),
        (VLANS, "RequestedVLAN = 11", None),
        ({"INBOUND": "no"}, 'ContainerServiceNames = "web"', None),
        ({"INBOUND": 'Owner == "bob"'}, 'ContainerServiceNames = "web"; Owner = "bob"', "nat"),
        ({"INBOUND": 'Owner == "bob"'}, 'ContainerServiceNames = "web"; Owner = "eve"', None),
    ],
)
def test_the_negotiator_and_the_daemon_judge_alike(site, ad, mode):
    assert starts(settings(**site), job(ad)) is bool(mode)
    if mode:
        assert policy.decide(settings(**site), SLOT, job(ad))[0] == mode
    else:
        with pytest.raises(CannotServe):
            policy.decide(settings(**site), SLOT, job(ad))


@pytest.mark.parametrize(
    ("site", "ad", "mode"),
    [
        ({}, "JobUniverse = 5", policy.FALLBACK),
        ({}, "RequestBandwidth = 0", policy.FALLBACK),
        ({}, "RequestBandwidth = 5", None),
        ({}, "OutboundConnectivity = false", None),
        ({}, "WantDocker = true; RequestBandwidth = 5", "nat"),
        ({"BRIDGE": "br0"}, "InboundConnectivity = true", None),
        ({"BANDWIDTH": "off"}, "RequestBandwidth = 5", policy.FALLBACK),
        ({"DEFAULT_BANDWIDTH": "10 Mb/s"}, "JobUniverse = 5", None),
        ({"MODE": "host", "QUOTA": "1 GB"}, "JobUniverse = 5", "host"),
        ({"EGRESS": "deny any"}, "JobUniverse = 5", None),
        ({"QUOTA": 'TARGET.Owner == "bob" ? "Unlimited" : "1 GB"'}, 'Owner = "bob"', policy.FALLBACK),
        ({"QUOTA": 'TARGET.Owner == "bob" ? "Unlimited" : "1 GB"'}, 'Owner = "eve"', None),
        ({"QUOTA": "TARGET.Quota"}, "JobUniverse = 5", policy.FALLBACK),
        ({"QUOTA": "TARGET.Quota"}, "Quota = 1000", None),
    ],
)
def test_without_namespaces_a_job_matches_unless_its_policy_needs_an_interface(site, ad, mode):
    node = policy.Abilities(namespaces=False)
    assert starts(settings(**site), job(ad), node) is bool(mode)
    if mode:
        assert policy.decide(settings(**site), SLOT, job(ad), node)[0] == mode
    else:
        with pytest.raises(CannotServe, match="interface"):
            policy.decide(settings(**site), SLOT, job(ad), node)


def test_a_policy_for_all_jobs_that_needs_an_interface_closes_a_node_without_namespaces():
    sites = ({}, {"QUOTA": "TARGET.Quota"}, {"QUOTA": "1 GB"}, {"MODE": "none"})
    assert [bool(policy.serves_no_job(settings(**site), False, "")) for site in sites] == [False, False, True, True]
    assert not any(policy.serves_no_job(settings(**site), True, "") for site in sites)


@pytest.mark.parametrize(
    "line",
    [
        *('RequestedVLAN = "10"', "RequestedVLAN = 5000", "RequestedVLAN = 1.5", 'InboundConnectivity = "yes"'),
        *("OutboundConnectivity = {}", "RequestBandwidth = -1", "RequestBandwidth = 1e30", "RequestBandwidth = 1/0"),
        *('Want = "x\\"; y"', "Want = {1}"),
    ],
)
def test_a_malformed_request_matches_so_that_it_is_held_by_name(line):
    site, ad = settings(MODE="TARGET.Want", **VLANS), ads.parse(line.encode())
    assert starts(site, ad) is True
    with pytest.raises(BadRequest, match=line.split()[0]):
        policy.decide(site, SLOT, ad)


@pytest.mark.parametrize(
    ("site", "ad", "megabits"),
    [
        ({}, "A = 1", 0),
        ({"DEFAULT_BANDWIDTH": "50"}, "A = 1", 50),
        ({"DEFAULT_BANDWIDTH": "50"}, "RequestBandwidth = 0", 50),
        ({"DEFAULT_BANDWIDTH": "50"}, "RequestBandwidth = 200", 200),
        ({"BANDWIDTH": "RequestBandwidth > 100 ? 100 : undefined"}, "RequestBandwidth = 200", 100),
    ],
)
def test_a_jobs_rate(site, ad, megabits):
    assert policy.decide(settings(**site), SLOT, job(ad))[1].bandwidth == megabits


def test_a_class_without_networks_is_named():
    _, errors = knobs.read({"DOCKER_NET_CLASSES": "Site", "DOCKER_NET_EGRESS": "deny lab"})
    assert ["DOCKER_NET_CLASS_SITE" in errors[0], "DOCKER_NET_CLASS_LAB" in errors[1]] == [True, True]


WORDS = [
    "allow",
    "deny",
    "any",
    "tcp",
    "udp",
    "port",
    "80",
    "1-9",
    "10.0.0.0/8",
    "::/0",
    "fe80::1%a",
    "site",
    ";",
    ",",
    "}",
    "{",
    '"',
    "#",
    "\n",
]


@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=3)))
def test_rules_hold_nothing_but_networks_names_and_ports(words):
    try:
        rules = parsers.rules("deny " + " ".join(words))
    except ValueError as error:
        assert str(error).startswith("expected")
    else:
        places = [place for rule in rules for place in rule.networks]
        assert places and all(place.isidentifier() or set(place) <= set("0123456789abcdef.:/") for place in places)


NETWORKS = st.builds(lambda n, length: IPv4Network((n, length), strict=False), st.integers(0, 255), st.integers(24, 32))


@given(st.dictionaries(st.sampled_from("abc"), st.lists(NETWORKS, max_size=4)), st.integers(0, 255))
def test_an_address_is_in_the_one_class_with_the_narrowest_network(classes, number):
    address = IPv4Address(number)
    around = [(net.num_addresses, name) for name, nets in classes.items() for net in nets if address in net]
    ranges = matches.class_ranges({name: map(str, nets) for name, nets in classes.items()}, 4)
    found = [name for name in ranges for low, high in ranges[name] if IPv4Address(low) <= address <= IPv4Address(high)]
    assert found == ([min(around, key=lambda entry: entry[0])[1]] if around else [])


@given(st.fixed_dictionaries(dict.fromkeys(("in", "in_a", "in_b"), st.integers(0, 2**60))), st.integers(0, 2**60))
def test_classes_add_up_whatever_the_counters_say(counts, total):
    shares = filter_counters.by_class(counts, "in", Policy(classes={"a": (), "b": ()}), total)
    assert sum(shares.values()) == total and min(shares.values()) >= 0


def test_many_slots_take_turns_but_an_ended_job_is_cleared_at_once():
    board = Board()
    slots = {f"slot1_{n}@node": f'DockerNetJob = "{n}.0"\nNetworkIn = 5\n' for n in range(100)}
    assert [board.earn(100) or board.jobs(slots).count("SlotName") for _ in range(26)] == [4] * 25 + [0]
    text = board.jobs({})
    assert text.count("NetworkIn = undefined\n") == text.count("update:true") == 100
