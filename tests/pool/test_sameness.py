"""A job observes what it would on stock HTCondor, but for the table in docs/sameness.md."""

import json
import re
from fnmatch import fnmatchcase

import pytest
from harness import CHECKOUT, GUEST
from ways import stock_starters, way_in

pytestmark = pytest.mark.core


def documented(way):
    """For each of the table's rows that holds for this way in, the patterns of what differs."""
    rows = [line.split("|")[1:3] for line in (CHECKOUT / "docs/sameness.md").read_text().splitlines() if "| `" in line]
    return [re.findall("`(.*?)`", patterns) for patterns, ways in rows if way in ways or "all" in ways]


def observe(pool, neighbour):
    namespaces = ",".join(pool.sh(f"readlink /proc/{neighbour}/ns/*").split())
    job = pool.submit(
        "",
        executable="/usr/bin/busybox",
        transfer_executable="false",
        arguments=f"\"sh -c 'python3 {GUEST}/observe.py; exit'\"",
        environment=f'"NEIGHBOUR={neighbour} NEIGHBOUR_NAMESPACES={namespaces} PATH=/usr/bin"',
    )
    ad = job.succeeded()
    # What differs between any two jobs.
    text = re.sub(r"dir_\d+|slot1_\d+|(?<=home/alice/)job\d+", "", job.output())
    return ad, {name: value for name, value in json.loads(text).items() if not name.endswith("STARTER_PID")}


@pytest.mark.parametrize("way", ["privileged", "user", "host", "node"])
def test_all_that_differs_is_in_the_table_and_all_in_the_table_differs(pool, way):
    """Node mode is tried with the default way in."""
    mode = "node" if way == "node" else "nat"
    pool.empty()
    with (
        pool.background("sleep 3600", user="alice") as neighbour,
        pool.configured(f"DOCKER_NET_DEFAULT_MODE = {mode}"),
        way_in(pool, "privileged" if way == "node" else way),
    ):
        if way == "node":  # the first such job changes the node's own sysctls, for stock jobs too
            pool.run("true")
            pool.empty()
        with stock_starters(pool):
            stock_ad, stock = observe(pool, neighbour)
        pool.empty()
        ad, ours = observe(pool, neighbour)
    assert "NetworkMode" not in stock_ad and ad["NetworkMode"] == ("host" if way == "host" else mode)
    assert len(stock) > 300

    differences = {
        name if name in ours else f"missing {name}": (stock.get(name), ours.get(name))
        for name in stock.keys() | ours.keys()
        if stock.get(name) != ours.get(name)
    }
    names = sorted(differences)
    rows = documented(way)
    unlisted = [name for name in names if not any(fnmatchcase(name, pattern) for row in rows for pattern in row)]
    assert {name: differences[name] for name in unlisted} == {}
    assert [row for row in rows if not any(fnmatchcase(name, pattern) for name in names for pattern in row)] == []
