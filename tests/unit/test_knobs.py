from ipaddress import ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_docker_net.settings import knobs
from condor_docker_net.values import AddressPool, Rule


@pytest.mark.parametrize(
    ("field", "spellings", "value"),
    [
        ("subnet", ["10.9.0.0/24", " 10.9.0.7 / 24\r", '"10.9.0.0/255.255.255.0"'], ip_network("10.9.0.0/24")),
        ("subnet6", ["FD00:1::/64", "fd00:0001::5/64"], ip_network("fd00:1::/64")),
        ("mode", ["host", "HOST", '"Host"', "'host' "], "host"),
        ("bandwidth", ["1000", "1,000", "1G", "1 gb/s", "1000 Mb/s", "1000mbps", "1 GBIT/S\r", "1e9 bit/s"], 1000),
        ("bandwidth", ["off", "0", "Unlimited"], 0),
        ("quota", ["1500000000", "1.5G", "1.5 gb", "1,500 MB", '"1.5e9 bytes"'], 1_500_000_000),
        ("quota", ["2 GiB", "2gi"], 2 << 30),
        ("bridge", ["br-ex", '"br-ex"'], "br-ex"),
        (
            "bridge_addresses",
            ["10.1.0.5-10.1.0.9/24 via 10.1.0.1", "10.1.0.5 - 10.1.0.9 / 255.255.255.0, Gateway 10.1.0.1"],
            AddressPool("10.1.0.5", "10.1.0.9", 24, "10.1.0.1"),
        ),
        (
            "egress",
            ["allow 10.0.0.0/8 tcp 80, 443; deny any", "ALLOW to 10.1.2.3/8 TCP ports 80 443,\r\nDeny all;"],
            (Rule(True, ("10.0.0.0/8",), ("tcp",), ((80, 80), (443, 443))), Rule(False, ("0.0.0.0/0", "::/0"))),
        ),
        ("ipv6", ["True", "yes", "ON", "1"], True),
        ("ipv6", ["Auto", ""], None),
        ("mtu", ["9000", "9,000", '"9000"'], 9000),
        ("loopback_ports", ["80,3128 3129", "3128 - 3129; 80,\r", "80, 80, 3129 3128"], (80, 3128, 3129)),
        ("update_interval", ["120", "120s", "2 min", "2M", "2 Minutes", "120.0 secs"], 120),
        ("update_interval", ["500ms", ".5"], 0.5),
        ("on_failure", ["RUN", '"run"'], "run"),
    ],
)
def test_knobs_as_people_type_them_are_the_same_as_clean(field, spellings, value):
    for text in spellings:
        settings, errors = knobs.read({f"DOCKER_NET_{field.upper()}": text})
        read = getattr(settings, field)
        assert (getattr(read, "constant", read), errors) == (value, []), text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("SUBNET", "10.9.0.0"),
        ("SUBNET", "fd00::/64"),
        ("SUBNET", "127.0.0.0/8"),
        ("SUBNET", "0.0.0.0/0"),
        ("SUBNET6", "fd00::/112"),
        ("MODE", "bridged"),
        ("MODE", "ifThenElse(a,"),
        ("MODE", 'strcat("n", "ot")'),
        ("BANDWIDTH", "100 MB/s"),
        ("BANDWIDTH", "-5"),
        ("BANDWIDTH", "fast"),
        ("QUOTA", "10 apples"),
        ("VLAN", "4095"),
        ("BRIDGE_ADDRESSES", "10.1.0.5-10.2.0.9/24"),
        ("BRIDGE_ADDRESSES", "10.1.0.1-10.1.0.9/24 via 10.1.0.1"),
        ("EGRESS", "deny 10.0.0/8"),
        ("EGRESS", "deny fe80::1%x};flush"),
        ("EGRESS", "block any"),
        ("EGRESS", "deny"),
        ("CLASSES", "site, any"),
        ("CLASS_SITE", "10.0.0.0/33"),
        ("MTU", "1G"),
        ("MTU", "100"),
        ("LOOPBACK_PORTS", "http"),
        ("LOOPBACK_PORTS", "1-65535"),
        ("LOOPBACK_PORTS", "9-3"),
        ("UPDATE_INTERVAL", "0"),
        ("UPDATE_INTERVAL", "100 Mb/s"),
        ("LEDGER", "ledger.db"),
        ("ENTER", "root"),
    ],
)
def test_a_bad_knob_is_named_with_its_value(name, text):
    settings, (error,) = knobs.read({f"DOCKER_NET_{name}": text})
    assert error.startswith(f"DOCKER_NET_{name} = {text}: expected")
    assert settings == knobs.Settings()


@given(st.sampled_from([knob.name for knob in knobs.KNOBS.values()]), st.text() | st.text("0123456789./:-, sm\"'"))
def test_any_text_is_taken_or_named(name, text):
    _, errors = knobs.read({name: text})
    assert all(error.startswith(f"{name} = ") for error in errors)


def test_a_misspelt_knob_gets_a_suggestion():
    (complaint,) = knobs.unknown({"DOCKER_NET_SUBNETS": "x", "DOCKER_NETWORKS": "y", "DOCKER_NET_MTU": "1500"})
    assert complaint.startswith("DOCKER_NET_SUBNETS ") and complaint.endswith("DOCKER_NET_SUBNET?")
