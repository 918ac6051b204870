"""The warning about a site's output rules.

`firewalls/` has what iptables 1.8.13 and nft 1.1.7 printed, for rules of our own and those of Docker 28.5, ufw 0.36.2
and firewalld 2.5.2. The listings of the last two are cut down to the chains for outgoing packets.
"""

from ipaddress import ip_address, ip_network
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_docker_net.errors import Error
from condor_docker_net.install import doctor, output_rules
from condor_docker_net.network import output_chains
from condor_docker_net.settings import knobs, parsers
from condor_docker_net.settings.config import Config

CAPTURED = {path.name: path.read_text() for path in Path(__file__).with_name("firewalls").iterdir()}
LINE = "DOCKER_NET_EGRESS = "


@pytest.fixture
def node(monkeypatch):
    """Return the warning on a node that has only the given programs. Each prints a captured file or a text."""

    def warnings(programs, **site):
        def run(program, *arguments):
            if isinstance(result := programs[program], Error):
                raise result
            if program == "nft":
                return (
                    CAPTURED.get(f"{result}.json", result)
                    if "--json" in arguments
                    else CAPTURED.get(f"{result}.nft", "")
                )
            return CAPTURED.get(result, result)

        monkeypatch.setattr(output_chains, "run_program", run)
        monkeypatch.setattr(output_chains.shutil, "which", lambda program, path: program in programs)
        return output_rules.warnings(Config(site=site))

    return warnings


def ufw(name):
    return {"iptables-nft-save": f"{name}.iptables", "ip6tables-nft-save": f"{name}.ip6tables", "nft": "ufw"}


def saved(*rules, policy="ACCEPT", table="filter"):
    return "\n".join([f"*{table}", f":OUTPUT {policy} [0:0]", ":a - [0:0]", ":b - [0:0]", *rules, "COMMIT\n"])


def named(told, label):
    return [text.removeprefix(f"{label}: ") for text in told if text.startswith(f"{label}: ")]


def line(told):
    assert told[-1].startswith(LINE)
    value = told[-1].removeprefix(LINE)
    assert knobs.read({"DOCKER_NET_EGRESS": value})[1] == []
    return value


@pytest.mark.parametrize("programs", [{}, {"iptables-nft-save": "docker.iptables"}, ufw("ufw"), {"nft": "firewalld"}])
def test_stock_firewalls_and_missing_programs_cause_no_warning(node, programs):
    assert node(programs) == []


def test_a_port_that_docker_publishes_causes_no_warning(node):
    published = "-A DOCKER ! -i docker0 -p tcp -m tcp --dport 80 -j DNAT --to-destination 172.17.0.2:80"
    text = CAPTURED["docker.iptables"].replace("-A DOCKER -i docker0 -j RETURN", published)
    assert published in text and node({"iptables-nft-save": text}) == []


def test_jumps_and_returns_keep_their_order(node):
    told = node({"iptables-nft-save": "site.iptables"})
    assert line(told) == (
        "deny 10.5.0.0/16 tcp port 25, 6660-6669; allow 10.5.0.0/16; allow 10.0.0.53/32 udp port 53; "
        "deny 10.0.0.0/8; deny 0.0.0.0/0 tcp port 25, 6660-6669"
    )
    assert len(named(told, "restricts")) == 2 and not named(told, "cannot be translated")


def test_the_legacy_back_end_is_read_too(node):
    told = node({"iptables-nft-save": "docker.iptables", "iptables-legacy-save": "legacy.iptables"})
    assert named(told, "restricts")[0].startswith("iptables-legacy -A OUTPUT -p udp")
    assert line(told) == "deny 10.0.0.4/30, 10.0.0.8/31 udp port 1-1023"


def test_ufw_that_denies_by_default_is_translated_for_both_families(node):
    told = node(ufw("ufw-deny"))
    assert named(told, "restricts")[1:] == ["iptables -P OUTPUT DROP", "ip6tables -P OUTPUT DROP"]
    assert line(told) == (
        "allow any tcp port 53; allow any udp port 53; deny 10.0.0.0/8; allow any tcp port 80, 443; deny any"
    )


def test_a_firewalld_policy_is_translated_although_each_zone_jumps_to_it(node):
    told = node({"nft": "firewalld-policy"})
    assert named(told, "restricts")[0] == "nft inet firewalld filter_OUT_policy_out_deny: tcp dport 25 reject"
    assert line(told) == "deny any tcp port 25; deny 10.0.0.0/8" and not named(told, "cannot be translated")


def test_a_packet_must_pass_every_nftables_chain_that_is_awake(node):
    told = node({"nft": "native"})
    assert line(told) == (
        "allow 10.5.0.0/16; deny 10.0.0.0/8; deny 0.0.0.0/0 tcp port 8080; allow any tcp udp port 53; "
        "deny 2001:db8::/32 tcp port 443; allow any tcp port 443, 8000-8999; deny any"
    )
    assert named(told, "cannot be translated") == [
        "nft inet site out: ip daddr @blocked drop",
        "nft inet site out: meta skuid 0 accept",
    ]


def test_what_cannot_be_translated_is_named_and_left_out(node):
    told = node({"iptables-nft-save": "odd.iptables"})
    doubts = named(told, "cannot be translated")
    parts = ("--uid-owner 0", "--uid-owner 1000", "--match-set", "! -d", "/0.0.0.255", "-p icmp", "-o ib0", "REDIRECT")
    assert [sum(part in doubt for doubt in doubts) for part in parts] == [1] * len(doubts)
    assert line(told) == "deny 0.0.0.0/0 tcp port 25" and "leaves out" in told[-2]


def test_no_line_is_printed_if_nothing_can_be_translated(node):
    told = node({"iptables-nft-save": saved("-A OUTPUT -m owner --uid-owner 1000 -j DROP")})
    assert told[-1].startswith("no restriction can be translated; write DOCKER_NET_EGRESS")


@pytest.mark.parametrize("count", [65, 400])
def test_the_warning_stays_short_for_more_rules_than_the_knob_takes(node, count):
    rules = (f"-A OUTPUT -p tcp --dport {port + 1} -m comment --comment {'x' * 250} -j DROP" for port in range(count))
    told = node({"iptables-nft-save": saved(*rules)})
    assert f"restricts: {count - 10} more" in told and "too many" in told[-1] and len("".join(told)) < 3000


@pytest.mark.parametrize(
    ("site", "warns"),
    [
        ({"DOCKER_NET_EGRESS": "allow any"}, False),
        ({"DOCKER_NET_EGRESS": " "}, True),
        ({"DOCKER_NET_MODE": "host"}, False),
        ({"DOCKER_NET_MODE": '"none"'}, False),
        ({"DOCKER_NET_MODE": "bridge"}, True),
        ({"DOCKER_NET_MODE": 'TARGET.Owner == "bob" ? "host" : undefined'}, True),
    ],
)
def test_the_warning_ends_with_egress_rules_or_where_no_job_is_forwarded(node, site, warns):
    assert bool(node({"iptables-nft-save": "site.iptables"}, **site)) == warns


@pytest.mark.parametrize("result", [Error("nft failed: Operation not permitted"), "{", '{"nftables": [{"rule": {}}]}'])
def test_a_firewall_that_cannot_be_read_is_reported(node, result):
    (text,) = node({"nft": result})
    assert text.startswith("cannot check the site's rules for outgoing traffic: nft")


def test_doctor_tells_a_user_that_it_has_not_looked(monkeypatch):
    monkeypatch.setattr(doctor.os, "geteuid", lambda: 1000)
    ((level, text),) = doctor._firewall(None)
    assert level == doctor.OK and "only root" in text


def chains_with(*targets):
    places = st.sampled_from(["0.0.0.0/0", "10.0.0.0/8", "10.5.0.0/16", "192.0.2.0/24"])
    services = st.sampled_from([None, ("tcp", 1, 65535), ("tcp", 25, 25), ("tcp", 20, 80), ("udp", 25, 53)])
    return st.lists(
        st.tuples(places, services, st.sampled_from(["-j ACCEPT", "-j DROP", "-j RETURN", *targets])), max_size=3
    )


TABLES = st.fixed_dictionaries(
    {"OUTPUT": chains_with("-j a", "-g a", "-j b"), "a": chains_with("-j b", "-g b"), "b": chains_with()}
)


def walk(table, chain, address, protocol, port):
    """Return a packet's verdict as netfilter finds it, or None if the packet returns from the chain."""
    for place, service, target in table[chain]:
        if address in ip_network(place) and (
            not service or (protocol == service[0] and service[1] <= port <= service[2])
        ):
            how, name = target.split()
            if name not in table:
                return None if name == "RETURN" else name
            if (verdict := walk(table, name, address, protocol, port)) or how == "-g":
                return verdict
    return None


@given(st.lists(st.tuples(TABLES, st.sampled_from(["ACCEPT", "DROP"])), min_size=1, max_size=2))
def test_the_line_decides_every_packet_as_the_sites_tables_do(tables):
    def option(service):
        return "-p {} --dport {}:{}".format(*service) if service else ""

    text = ""
    for table, policy in tables:
        rules = (f"-A {chain} -d {a} {option(b)} {c}" for chain in table for a, b, c in table[chain])
        text += saved(*rules, policy=policy)
    told = list(output_rules.explain(list(output_chains.from_iptables(text, "iptables", 4))))
    egress = parsers.rules(line(told)) if told else ()
    addresses = map(ip_address, ("10.0.0.1", "10.5.0.1", "192.0.2.2", "203.0.113.1"))
    for address, protocol, port in product(addresses, ("tcp", "udp", "sctp"), (20, 25, 53, 443)):
        verdicts = (
            rule.allow
            for rule in egress
            if any(address in ip_network(place) for place in rule.networks)
            and protocol in (rule.protocols or [protocol])
            and any(low <= port <= high for low, high in rule.ports or [(port, port)])
        )
        passes = all((walk(table, "OUTPUT", address, protocol, port) or policy) == "ACCEPT" for table, policy in tables)
        assert next(verdicts, True) == passes
