import json
import runpy
import subprocess
import sys
from pathlib import Path

import classad2
import pytest

from condor_docker_net import attributes
from condor_docker_net.cli import main
from condor_docker_net.install import dropins, network_probe, pool_check
from condor_docker_net.network import forwarding
from condor_docker_net.schedulers.htcondor import pool_ads
from condor_docker_net.schedulers.htcondor.hooks.site import Site
from condor_docker_net.settings import ads, knobs
from condor_docker_net.settings.config import Config

PROGRAM = Path(sys.executable).with_name("condor_docker_net")


def site_with(opt_in):
    return Site([b"DOCKER_NET_OPT_IN", opt_in.encode()])


@pytest.mark.parametrize("text", ["", "true", "True", '"yes"', "on", "1", "false", "off", "0", "maybe"])
def test_the_hooks_read_the_trial_knob_as_the_daemon_does(text):
    assert site_with(text).is_trial() == knobs.read({"DOCKER_NET_OPT_IN": text})[0].opt_in


@pytest.mark.parametrize("trial", [True, False])
@pytest.mark.parametrize(
    ("wish", "opts_in"), [(None, False), ("false", False), ("undefined", False), ("true", True), ('"yes"', True)]
)
def test_an_unhealthy_node_matches_just_the_jobs_that_its_hooks_leave_out(trial, wish, opts_in):
    text = dropins.execute_point().replace("\\\n", "").replace("$(START)", "true")
    (start,) = (line.removeprefix("START = ") for line in text.splitlines() if line.startswith("START = "))
    job = (f"WantDockerNet = {wish}\n" * bool(wish) + "ClusterId = 1\n").encode()
    slot = classad2.ClassAd({"DockerNetAcceptsJobs": False, "DockerNetOptIn": trial})
    assert ads.evaluate(start, slot, ads.parse(job)) == (trial and not opts_in)
    assert site_with(str(trial)).leaves_out(job) == (trial and not opts_in)


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("cm.example.org", ("cm.example.org", 9618)),
        ("cm1:9619?sock=collector, cm2", ("cm1", 9619)),
        ("<192.0.2.7:9620?alias=cm>", ("192.0.2.7", 9620)),
        ("[2001:db8::1]:9621", ("2001:db8::1", 9621)),
        ("", None),
    ],
)
def test_the_probe_finds_the_collector(text, target):
    assert network_probe._collector(Config({"COLLECTOR_HOST": text})) == target


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["doctor", "--probe", "host"], "expected HOST:PORT"),
        (["doctor", "--probe", "host:99999"], "expected HOST:PORT"),
        (["setup", "--check", "--remove"], "--remove goes only with --dry-run"),
        (["setup", "--dry-run", "--timeout", "5"], "--timeout needs --remove"),
        (["setup", "--dry-run", "--remove", "--timeout", "soon"], "soon"),
    ],
)
def test_bad_options_are_usage_errors(words, complaint):
    done = subprocess.run([PROGRAM, *words], capture_output=True, text=True, env={"PATH": "/none"})
    assert done.returncode == 2 and complaint in done.stderr


@pytest.mark.parametrize(
    ("closed", "interfaces", "needy", "after"),
    [
        ({}, ["eth0"], [], "1"),
        ({"ipv4": ["eth0"]}, ["eth0"], [], "0"),
        ({"ipv4": ["eth0"]}, ["eth0", "docker0"], ["docker0"], "1"),
    ],
)
def test_forwarding_goes_off_if_we_turned_it_on_and_nobody_needs_it(
    tmp_path, monkeypatch, closed, interfaces, needy, after
):
    for name in ("all", "default", "lo", *interfaces):
        (tmp_path / "ipv4/conf" / name).mkdir(parents=True)
    (switch := tmp_path / "ipv4/conf/all/forwarding").write_text("1")
    (tmp_path / "closed").write_text(json.dumps(closed))
    monkeypatch.setattr(forwarding, "_SYSCTL", tmp_path)
    monkeypatch.setattr(forwarding, "CLOSED_INTERFACES", tmp_path / "closed")
    assert (forwarding.restore("ipv4"), switch.read_text()) == (needy, after)


def test_the_man_pages_have_every_verb_knob_and_attribute():
    pages = runpy.run_path(str(Path(__file__).parents[2] / "packaging/manuals.py"))["pages"]("2000-01-01")
    verbs = main.parser()._subparsers._group_actions[0].choices
    expected = {
        "condor_docker_net.8": [*(f"condor_docker_net {verb}" for verb in verbs), r"\-\-remove", r"\-\-probe"],
        "condor_qacct.1": [r"\-\-owner"],
        "condor_docker_net-knobs.5": [knob.name for knob in knobs.KNOBS.values()],
        "condor_docker_net-attributes.7": set(attributes.ALL_NAMES) - set(attributes.NOTES),
    }
    assert {name: [word for word in expected[name] if word not in text] for name, text in pages.items()} == {
        name: [] for name in expected
    }


@pytest.mark.parametrize("text", ["", "true", "False", '"no"', "off", "0", "1", "maybe"])
def test_the_hooks_read_the_two_switches_as_the_daemon_does(text):
    config = {"DOCKER_NET_ENABLE": text, "DOCKER_NET_ENFORCE": text, "DOCKER_NET_STAGING": "police"}
    site, settings = Site([word.encode() for pair in config.items() for word in pair]), knobs.read(config)[0]
    assert site.leaves_out(b"WantDockerNet = true\n") == (not settings.enable)
    assert site.polices_staging() == (settings.staging == "police")


def node(name, knobs_text=None, *, version="1", heard=1000, **health):
    fingerprint = knobs.fingerprint(knobs.read({f"DOCKER_NET_{k}": v for k, v in (knobs_text or {}).items()})[0])
    own = {"Name": name, "LastHeardFrom": heard, "Period": 15, "DockerNetVersion": version}
    slot = {"Machine": name.upper(), "LastHeardFrom": 900, "DaemonStartTime": 0, "DockerNetGate": False}
    return slot | (health or {"DockerNetHealthy": True}), own | pool_ads.of_policy(fingerprint)


def test_the_pools_odd_nodes_are_named_and_the_same_policy_typed_otherwise_is_not_odd():
    usual = {"QUOTA": "5 GB", "EGRESS": "deny any tcp 25", "MODE": 'TARGET.Owner == "a" ? "none" : undefined'}
    typed = {"QUOTA": "5000MB", "EGRESS": "Deny  any TCP 25", "MODE": 'target.owner=="a"?none:undefined'}
    nodes = [
        node("a", usual),
        node("b", typed | {"BRIDGE": "br7", "ENFORCE": "yes"}),
        node("c", usual | {"ENFORCE": "false", "CLASS_SITE": "10.0.0.0/8"}),
        node("d", usual, version="0.9", heard=900),
        node("e", usual, DockerNetHealthy=False, DockerNetProblems="no \x1b[2J room"),
        node("f", usual, DockerNetEnabled=False),
        node("g", usual, Cpus=1),
    ]
    slots, own = zip(*nodes, strict=True)
    found = pool_check.compare([*slots, {"Machine": "h"}, node("i")[0]], own, 1010)
    assert [(each.check, each.level, each.text) for each in found] == [
        ("policy", "warning", "c: it differs from most nodes in DOCKER_NET_CLASS_SITE, DOCKER_NET_ENFORCE"),
        ("silent", "problem", "d: its daemon was last heard 110 s ago"),
        ("version", "warning", "d: it runs 0.9, and most nodes 1"),
        ("unhealthy", "problem", "e: no \\x1b[2J room"),
        ("off", "warning", "f: DOCKER_NET_ENABLE is false"),
        ("unhealthy", "problem", "g: its startd has no word from our cron job, and so takes no jobs"),
        ("off", "warning", "h: it runs jobs without the plugin"),
        ("silent", "problem", "i: the collector has no ad of its daemon"),
        ("pool", "ok", "2 of 9 nodes are healthy and like the others"),
    ]
