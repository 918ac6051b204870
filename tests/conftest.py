"""Which tests run, in which order, and on which pool."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")
pytest.register_assert_rewrite("control", "dask_workers", "harness", "headers", "jobs", "peers", "ways")

PLATFORMS = ("like-el", "like-ubuntu")
TESTS = Path(__file__).parent
POOL_NAME = "DOCKER_NET_SANDBOX_NAME"
# With -n, each worker's pool has this name and the worker's number.
WORKER_POOLS = f"{os.environ.get(POOL_NAME) or 'test'}-{os.getpid()}-"


def pytest_addoption(parser):
    pools = ("25", "23", "vm", *PLATFORMS)
    parser.addoption("--pool", choices=pools, default="25", help="the sandbox that pool tests run on")
    parser.addoption("--mode", choices=("nat", "node"), default="nat", help="DOCKER_NET_DEFAULT_MODE in tests/pool")
    parser.addoption("--soak-jobs", type=int, default=24, help="jobs in the fault run")
    parser.addoption("--soak-seed", type=int, default=1, help="seed of the fault run")
    parser.addoption("--rates", action="store_true", help="also the tests that measure shared rates for minutes")
    parser.addoption("--vagrant", action="store_true", help="also the test that boots the Vagrantfile's hosts")
    parser.addoption("--real-time", action="store_true", help="default intervals in outages, and a cut of an hour")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["pool_name"] = WORKER_POOLS + node.gateway.id


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        os.environ[POOL_NAME] = config.workerinput["pool_name"]


def pytest_unconfigure(config):
    """A worker that was interrupted, or crashed, has left its pool up."""
    if config.pluginmanager.has_plugin("dsession") and os.geteuid() == 0:
        subprocess.run([sys.executable, TESTS.parent / "sandbox/pool", "down", "--prefix", WORKER_POOLS], check=True)


def pytest_itemcollected(item):
    if item.path.is_relative_to(TESTS / "unit"):
        item.add_marker("unit")
    # One worker takes all of a file's tests that share a costly fixture, or that tell one story, in their order.
    shared = any(definitions[-1].scope == "module" for definitions in item._fixtureinfo.name2fixturedefs.values())
    if (shared or item.path.is_relative_to(TESTS / "shipping")) and not item.config.getoption("--real-time"):
        item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_collection_modifyitems(config, items):
    kind = config.getoption("--pool")
    unfit = {"25": ["vm"], "23": ["vm", "gridengine"], "vm": []}.get(kind, ["gridengine"])
    unfit += [name.replace("-", "_") for name in PLATFORMS if name != kind] + ["platforms"] * (kind not in PLATFORMS)
    unfit += [name for name in ("rates", "vagrant") if not config.getoption(f"--{name}")]
    elsewhere = [item for item in items if any(map(item.get_closest_marker, unfit))]
    config.hook.pytest_deselected(items=elsewhere)
    items[:] = [item for item in items if item not in elsewhere]
    # The shipping tests are the longest, and would leave all other workers waiting at the end.
    items.sort(key=lambda item: (_is_alone(item), not item.path.is_relative_to(TESTS / "shipping")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test that is marked `alone` runs while all other workers rest."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if _is_alone(item) else fcntl.LOCK_SH)
        return (yield)


def _is_alone(item):
    return item.get_closest_marker("alone") is not None
