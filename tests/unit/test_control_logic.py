"""Fair shares, mistyped policies, throttles and explanations, without a pool."""

import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_docker_net.access_point import orders, throttle_desk
from condor_docker_net.access_point.throttle_desk import Book, Change
from condor_docker_net.cli import explain
from condor_docker_net.errors import BadPolicy, BadRequest, Error
from condor_docker_net.network import fair_shares, matches
from condor_docker_net.network.fair_shares import LEAST, UNLIMITED, Cap, Lane, Load
from condor_docker_net.schedulers.htcondor import pool_ads, throttles
from condor_docker_net.schedulers.htcondor.throttles import Common, NodeOrders, Rule
from condor_docker_net.settings import ads, knobs, parsers, policy

SLOT = ads.parse(b'Name = "slot1@node"\nCpus = 4\n')


def named(**values):
    return {f"DOCKER_NET_{name}": text for name, text in values.items()}


def decide(ad="", **values):
    settings, errors = knobs.read(named(**values))
    assert not errors
    return policy.decide(settings, SLOT, ads.parse(ad.replace("; ", "\n").encode()))


def loads(demands, use=1000):
    return {lane: Load(min(rate, use), rate == UNLIMITED) for lane, rate in demands.items()}


def test_a_lane_that_wants_more_has_room_that_others_cannot_borrow_and_a_trickle_takes_none():
    def ceiling_of_other(load, request=0):
        one, other = (Lane("", name, name, "") for name in "ab")
        found = fair_shares.plan({one: load, other: Load(90, True)}, {"a": request}, [Cap("", 100, [one, other])], ())
        return round(found.tree[fair_shares.path(other, ())].ceiling)

    assert [ceiling_of_other(Load(use, True)) for use in (0.01, 10, 40)] == [100, 80, 50]
    assert [ceiling_of_other(Load(use)) for use in (0.01, 10, 40)] == [100, 90, 60]
    assert [ceiling_of_other(Load(use), request=70) for use in (0.01, 10, 40)] == [100, 80, 30]


def shares(limit, demands, guarantees=()):
    lanes = {Lane(*name.split("/"), ""): demand for name, demand in demands.items()}
    found = fair_shares.plan(loads(lanes), dict(guarantees), [Cap("node", limit, list(lanes))], ())
    return [round(share, 1) for share in found.shares.values()]


def test_the_rest_is_shared_by_group_then_owner_then_job():
    hungry = dict.fromkeys(("cms/ann/1", "cms/bob/2", "cms/bob/3", "bio/eve/4"), UNLIMITED)
    assert shares(80, hungry) == [20, 10, 10, 40]
    assert shares(80, hungry | {"cms/bob/2": 2}) == [20, 2, 18, 40]
    assert shares(80, hungry | {"bio/eve/4": 0}) == [40, 20, 20, 0]
    assert shares(80, hungry, {"3": 40}) == [10, 5, 45, 20]
    assert shares(80, hungry | {"cms/bob/3": 0}, {"3": 40}) == [20, 20, 0, 40]
    assert shares(80, hungry, {"1": 60, "4": 60}) == [40, 0, 0, 40]


LANES = st.builds(
    lambda run, kind: Lane("ab"[run % 2], "xyz"[run % 3], str(run), kind),
    st.integers(0, 7),
    st.sampled_from(["", "site"]),
)
RATES = st.floats(0.1, 1000)


@given(st.dictionaries(LANES, RATES | st.sampled_from([LEAST, UNLIMITED]), min_size=1), st.data())
def test_whatever_the_jobs_do_next_the_tree_keeps_every_cap(demands, data):
    """In HTB a leaf always has its own rate, and beyond that what all ceilings above it allow."""
    lanes = st.lists(st.sampled_from(sorted(demands)), unique=True)
    caps = data.draw(st.lists(st.builds(Cap, st.just("cap"), RATES, lanes), max_size=5))
    guarantees = data.draw(st.dictionaries(st.sampled_from("01234567"), RATES))
    on_top = data.draw(st.sampled_from([(), ("site",)]))
    tree = fair_shares.plan(loads(demands), guarantees, caps, on_top).tree
    for cap in caps:
        leaves = {fair_shares.path(lane, on_top) for lane in cap.lanes}

        def borrowed(node, leaves=leaves):
            below = [path for path in tree if path[:-1] == node and path]
            return min(tree[node].ceiling, sum(map(borrowed, below)) if below else UNLIMITED * (node in leaves))

        slack = 1e-6 + LEAST * len(leaves)
        assert sum(tree[leaf].own for leaf in leaves) <= cap.rate + slack
        assert guarantees or borrowed(()) <= cap.rate + slack


def test_a_total_is_divided_by_jobs_and_by_demand():
    assert orders.parts_of(100, {"a": 3, "b": 1}, {}) == {"a": 75, "b": 25}
    assert orders.parts_of(100, {"a": 3, "b": 1}, {"a": 10}) == {"a": 11, "b": 89}
    assert orders.parts_of(100, {"a": 1, "b": 1}, {"a": 0}) == {"a": 5, "b": 95}


@pytest.mark.parametrize(
    ("knob", "text", "field", "value"),
    [
        ("MODE", 'TARGET.Owner == "bob" ? none : undefined', None, "none"),
        ("MODE", 'ifThenElse(Owner == "bob", Host, nat)', None, "host"),
        ("MODE", "TARGET.Absent ?: (none)", None, "none"),
        ("QUOTA_ACTION", 'Owner == "eve" ? cut : Owner == "bob" ? hold : cut', "hold_at_quota", True),
        ("INBOUND", 'Owner == "bob" ? no : yes', "inbound", False),
    ],
)
def test_a_knobs_own_word_needs_no_quotes(knob, text, field, value):
    mode, limits = decide('Owner = "bob"', **{knob: text})
    assert (getattr(limits, field) if field else mode) == value
    assert knobs.doubts(named(**{knob: text})) == []


@pytest.mark.parametrize(
    ("knob", "text", "words"),
    [
        ("EGRESS", 'Owner == "bob" ? "deny 10.0.0/8" : undefined', "10.0.0/8"),
        ("EGRESS", 'ifThenElse(Owner == "bob", undefined, ("deny lab"))', "DOCKER_NET_CLASS_LAB"),
        ("MODE", 'Owner == "bob" ? "nat" : Owner == "eve" ? "nome" : undefined', "nome"),
        ("BANDWIDTH", 'TARGET.Rate ?: "10 MB/s"', "capital B"),
        ("QUOTA_OUTSIDE", 'Owner == "bob" ? -1 : 5', "number of bytes"),
        ("NODE_LIMIT_OUTSIDE", "fast", "expected a rate"),
    ],
)
def test_a_bad_value_inside_an_expression_is_an_error_of_the_knob(knob, text, words):
    (error,) = knobs.read(named(**{knob: text}))[1]
    assert error.startswith(f"DOCKER_NET_{knob} = ") and words in error


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("DOCKER_NET_MODE", 'TARGET.Owner == bob ? "none" : undefined', 'write "bob" for text'),
        ("DOCKER_NET_MODE", 'TARGET.Owner == "bob" ? nome : undefined', 'write "nome" for text'),
        ("DOCKER_NET_MODE", 'TARGET.Onwer == "bob" ? "none" : undefined', "did you mean Owner?"),
        ("DOCKER_NET_MODE", 'MY.Owner == "bob" ? "none" : undefined', "write TARGET.Owner"),
        ("DOCKER_NET_MODE", 'JOB.Owner == "bob" ? "none" : undefined', "write TARGET. for the job"),
        ("DOCKER_NET_BRIDGE", 'Owner == "bob" ? br0 : undefined', 'write "br0" for text'),
        ("DOCKER_NET_BANDWIDTH", 'TARGET.AcctGroup == "cms" ? 100 : 10', "job without AcctGroup"),
        ("DOCKER_NET_BANDWIDTH", "TARGET.Owner > 5 ? 100 : 10", "gives an error"),
        ("DOCKER_NET_BANDWIDTH_SITE", "10", "DOCKER_NET_CLASS_SITE must list"),
        ("DOCKER_NET_BORROW", "true", "NODE_LIMIT"),
        ("DOCKERNET_QUOTA", "1 GB", "did you mean DOCKER_NET_QUOTA?"),
        ("STARTD.DOCKER_NET_QUOTA", "1 GB", "did you mean DOCKER_NET_QUOTA?"),
    ],
)
def test_what_is_valid_but_hardly_meant_is_a_warning(name, text, words):
    assert knobs.read({name: text})[1] == []
    assert words in "; ".join(knobs.doubts({name: text}))


def test_the_admins_mistake_is_not_the_jobs():
    knob = {"EGRESS": 'strcat("deny ", TARGET.Owner, TARGET.More ?: "")'}
    with pytest.raises(BadPolicy):
        decide('Owner = "bob"', **knob)
    with pytest.raises(BadRequest):
        decide('Owner = "any"; More = "!"', **knob)


@pytest.mark.parametrize("line", ["OutboundConnectivity = no", "InboundConnectivity = ture", "RequestedVLAN = ten"])
def test_a_request_that_is_a_bare_word_is_malformed(line):
    with pytest.raises(BadRequest, match=line):
        decide(line)


def test_a_misspelt_request_is_named():
    ad = ads.of(dict.fromkeys(("RequestVLAN", "outbound_connectivity", "RequestBandwidth", "BandwidthUsage"), 1))
    assert sorted(text.split()[-1] for text in policy.misspelt_requests(ad)) == [
        "OutboundConnectivity?",
        "RequestedVLAN?",
    ]


@pytest.mark.parametrize(
    "text", ["10.20.0.1", "1.2.3", "5 GB", "1,000", "2026-12-30", "1/0/24", '"a" b', "eth0", "0x10"]
)
def test_a_hooks_value_is_taken_whole_or_named(text):
    values, (complaint,) = ads.read_printed(f'ChirpSwitchIP = {text}\nChirpOther = "10.20.0.1"\nChirpSum = 1 + 2', {})
    assert values == {"ChirpOther": "10.20.0.1", "ChirpSum": 3} and "text needs quotes" in complaint


def test_outside_is_what_the_jobs_classes_leave():
    site = {"CLASS_SITE": "0.0.0.0/1, ::/1", "CLASS_LAB": "128.0.0.0/2", "EGRESS": "deny outside"}
    for classes, expected in (({}, "192.0.0.0/2"), ({"CLASSES": "site, outside"}, "128.0.0.0/1")):
        limits = decide(**site, **classes)[1]
        assert matches.egress_rules(limits)[0].networks == (expected, "8000::/1")
        assert list(limits.classes) == ["site"] * len(classes)


@pytest.mark.parametrize(
    ("text", "seconds"), [("2h", 7200), ("90 Min", 5400), ("1 day, 12 hours", 129600), ("1.5h", 5400)]
)
def test_a_period_as_people_type_it(text, seconds):
    assert parsers.period(text) == seconds


@pytest.mark.parametrize(
    ("kind", "text", "ad", "is_met"),
    [
        ("group", "Physics", {"AcctGroup": "physics.cms"}, True),
        ("group", "physics", {"AccountingGroup": "PHYSICS.bob"}, True),
        ("group", "physics", {"AcctGroup": "physics2"}, False),
        ("group", "physics", {}, False),
        ("owner", 'x" || true || "', {"Owner": "bob"}, False),
        ("owner", "bob@site", {"User": "bob@site"}, True),
        ("job", "ap#12.3#1700000000", {"ClusterId": 12, "ProcId": 3}, True),
        ("job", "12", {"ClusterId": 12, "ProcId": 3}, True),
    ],
)
def test_a_choice_of_jobs(kind, text, ad, is_met):
    assert ads.evaluate(throttles.selection(kind, text)[1], ads.of(ad), ads.of(ad)) is is_met


def test_throttles_are_replaced_lifted_bounded_and_expire(tmp_path):
    rule, book = Rule(0, "owner bob", "Owner", 5), Book()
    for each in (rule, replace(rule, rate=7), replace(rule, traffic_class="site", until=time.time() - 1)):
        book = throttle_desk.changed(book, Change("", each))
    assert [(each.number, each.rate) for each in book.rules] == [(2, 7), (3, 5)]
    assert throttle_desk.changed(book, Change("", rule, lifts=True)).rules == []
    (path := tmp_path / "throttles.json").write_text(pool_ads.CONVERTER.dumps(book))
    assert throttle_desk.read(path).rules == book.rules[:1]
    with pytest.raises(Error, match="32 throttles"):
        for number in range(31):
            book = throttle_desk.changed(book, Change("", replace(rule, constraint=str(number))))
    path.write_text("{")
    with pytest.raises(Error, match="mend or remove"):
        throttle_desk.read(path)


def test_orders_reach_only_their_node_and_malformed_ones_are_an_error():
    common, own = Common([Rule(1, "job 1.0", "true", 5)], 2), NodeOrders({"1.0": [1]}, {"2.0": 3}, {1: (1, 2)})
    ad = pool_ads.of_orders(common, {"n1": own})
    assert [pool_ads.orders(ad, name) for name in ("N1", "n2")] == [(common, own), (common, NodeOrders())]
    for text in (5, pool_ads.of_limits({"rules": [1]}, ())["Wanted"]):
        with pytest.raises(ValueError):
            pool_ads.orders({"Throttles": text}, "n1")


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ({}, "No limit of the pool's held it back. It needs no request_bandwidth."),
        ({"NetworkBandwidthRequested": 500}, "With request_bandwidth = 48 it would match sooner."),
        ({"NetworkThrottledSeconds": 50, "NetworkThrottledBy": "the node's limit of 95 Mb/s for all jobs"}, "= 80."),
        ({"NetworkThrottledSeconds": 50, "NetworkThrottledBy": "an admin's throttle of 5 Mb/s"}, "would not help"),
        ({"MemoryPeakAnonBytes": 1000 << 20, "MemoryProvisioned": 8192}, "request_memory = 1200."),
        ({"MemoryPeakAnonBytes": 1000 << 20, "MemoryProvisioned": 2048}, "That request fits."),
        (
            {"MemoryPeakAnonBytes": 500 << 20, "MemoryProvisioned": 512, "VacateReason": "over its memory limit"},
            "= 1100.",
        ),
        ({"NetworkThrottledSeconds": "x", "NetworkDeniedPackets": 2, "NetworkFirstDenied": "a\033b"}, "first to a?b"),
    ],
)
def test_an_explanation_says_what_to_request(figures, words):
    run = {"ClusterId": 1, "ProcId": 0, "DockerNetRun": 1, "JobCurrentStartDate": 0, "CompletionDate": 100}
    run |= {"NetworkIn": 10**8, "NetworkOut": 0, "NetworkPeakInRate": 5 * 10**6, "NetworkThrottledSeconds": 0}
    assert words in " ".join(explain.block(run | figures).split())
