"""What top and whois make of the nodes' ads and of their connection logs' copies."""

import os
import sqlite3
from dataclasses import replace
from ipaddress import ip_address

import pytest
from test_pool_route import row
from test_whois_logic import connection

from condor_docker_net import paths
from condor_docker_net.accounting import connections, log_copy, whois
from condor_docker_net.accounting.connections import Count, Log, Question
from condor_docker_net.accounting.ledger import Ledger
from condor_docker_net.accounting.targets import Place
from condor_docker_net.cli import options, top_cells, watch
from condor_docker_net.schedulers.htcondor import pool_ads, pool_view
from condor_docker_net.values import Job, Record


def node(name, heard, *rows):
    figures = {"Period": 15, "Sent": 5000, "OtherInRate": 7, "OtherOutRate": 0}  # its clock is off
    jobs = [each | {"Slot": f"slot{each['ClusterId']}@{name}", "DockerNetSampleTime": 4998} for each in rows]
    return pool_ads.of_node(name, jobs, {}, figures) | {"LastHeardFrom": heard}


def watching(by=(), only=None):
    site = {"NetworkIn_site": 30, "NetworkInRate_site": 3, "NetworkIn_outside": 70, "NetworkInRate_outside": 7}
    one = row(1, Owner="alice", AcctGroup="Physics", NetworkIn=100, NetworkInRate=10, NetworkBandwidth=2.5, **site)
    two = row(2, Owner="bob", AcctGroup="physics", NetworkIn=200, NetworkInRate=20)
    ads = [node("n1", 995, one, two, row(4, NetworkIn="many")), node("n2", 700, row(3, Owner="bob", NetworkInRate=99))]
    view, watcher = pool_view.of_nodes([*ads, node("n3", 700)], now=1000), watch.Watcher("", by, only)
    watcher.take(view.jobs, view.notes, view.nodes)
    return watcher


def figures(watcher, *names):
    return [tuple(one.ad.get(name) for name in names) for one in watcher.rows("rate")]


def test_top_has_ages_limits_the_nodes_own_traffic_and_silent_nodes():
    assert figures(watching(), "DockerNetJob", "Machine", "NetworkInRate", "Age", "Silent") == [
        ("2.0", "n1", 20, 7, False),
        ("1.0", "n1", 10, 7, False),
        (None, "n1", 7, 5, False),
        ("4.0", "n1", None, 7, False),
        ("3.0", "n2", None, 302, True),
        (None, "n2", None, 300, True),
        (None, "n3", None, 300, True),
    ]
    lines = [" ".join(line.split()) for line in top_cells.listing(watching(), "rate").splitlines()]
    assert "4 jobs in 30 B/s" in lines[0] and lines[1].startswith("n2 and 1 more nodes are silent")
    assert lines[4].endswith("2.5 Mb/s 7 s") and lines[5].startswith("(no job) - n1 7 B")
    assert lines[-1] == "(silent) - n3 silent silent - - - - 5 min"


@pytest.mark.parametrize(("notes", "is_idle"), [([], True), (["only slot ads tell of n1"], False)])
def test_top_calls_a_pool_idle_only_if_it_knows_all_of_it(notes, is_idle):
    (watcher := watch.Watcher("")).take([], notes)
    assert ("no jobs are running" in top_cells.listing(watcher, "rate")) == is_idle


def test_top_sums_and_narrows():
    assert figures(watching(["AcctGroup"]), "AcctGroup", "Jobs", "NetworkIn", "NetworkInRate")[:2] == [
        ("Physics", 2, 300, 30),
        (None, 0, None, 7),
    ]
    assert figures(watching(only="site"), "DockerNetJob", "NetworkIn", "NetworkInRate")[0] == ("1.0", 30, 3)
    assert figures(watching(["Machine"], "outside"), "Machine", "NetworkIn", "NetworkInRate")[0] == ("n1", 270, 27)
    assert "no running job has the traffic class wan" in top_cells.listing(watching(["Owner"], "wan"), "rate")


@pytest.mark.parametrize(
    ("text", "is_found"),
    [
        *(
            (text, True)
            for text in ("192.0.2.2", " 192.0.2.9/24:443", "[::ffff:192.0.2.2]:443", "Site", "site:443/tcp")
        ),
        *((text, False) for text in ("192.0.2.1", "192.0.2.2:80", "2001:db8::/32:443", "outside", "localhost")),
    ],
)
def test_the_other_end_as_people_name_it(tmp_path, text, is_found):
    (log := Log(tmp_path / "log")).write([connection("a", 5, 100)], [], 100, 100, 0)
    place = Place(*options.place_option(text))
    assert bool(log.find(Question(0, 200, to=place.target({"site": ["192.0.2.0/25"]})))[0]) == is_found
    assert place.was_found


def test_the_copy_answers_as_the_log_does_while_that_grows_ends_and_is_trimmed(tmp_path, monkeypatch):
    for module in (connections, log_copy):
        monkeypatch.setattr(module, "BLOCK", 4)
    ledger, folder = Ledger(tmp_path / "ledger"), tmp_path / "copy"
    log = Log(paths.connections(ledger.path))
    ledger.write([], 0)

    def ask(begin, end):
        question = Question(begin, end, ip_address("192.0.2.2").packed)
        log_copy.update(folder, os.getuid(), log, ledger, {})
        blocks = log_copy.read_index((folder / log_copy.INDEX).read_bytes()).covering(question)
        found = [one for n in blocks for one in log_copy.matches((folder / f"connections.{n}").read_bytes(), question)]
        assert found == whois.ask(ledger.path, question).matches
        return blocks, [(each["Owner"], each["Connections"], each["BytesIn"]) for each in whois.summary(found)]

    first = [connection("a", port, 100 + port) for port in range(6)]
    log.write([*first, *(connection("b", port, 200 + port) for port in range(6))], [], 0, 100, 0)
    assert ask(150, 160) == ([0, 1], [("a", 6, None)])
    log.write([Count("a", first[0].ends, (500, 5)), replace(first[1], forgotten=120, counts=(30, 3))], [], 0, 100, 0)
    assert ask(0, 300) == ([0, 1, 2, 3], [("a", 6, 530), ("b", 6, None)])
    ledger.write([Record("a", Job("g", 1, 0, 1), 0, 100, 140)], 0)
    assert ask(150, 160) == ([1], [])
    log.write([], [], 0, 7, 0)
    assert ask(0, 300) == ([1, 2, 3], [("b", 6, None), ("a", 1, None)])
    assert {path.name: path.stat().st_mode & 0o777 for path in folder.glob("*.[01]")} == {"connections.1": 0o400}
    with pytest.raises(ValueError, match="torn"):
        log_copy.matches((folder / "connections.1").read_bytes()[:-9], Question(0, 1))


def test_a_connection_log_of_version_1_opens_whole(tmp_path, request):
    database = sqlite3.connect(tmp_path / "log")
    database.executescript((request.path.parent / "formats/connections-1.sql").read_text())
    database.close()
    log = Log(tmp_path / "log")
    assert log.find(Question(0, 300, port=5))[0] == [connection("a", 5, 100, 150), connection("b", 5, 200)]
    log.write([connection("b", 5, 0, 250)], [], 250, 100, 0)
    assert [one.forgotten for one in log.find(Question(0, 300))[0]] == [150, 250]
