"""Installing the .deb as Puppet would, in any order."""

import contextlib
from itertools import permutations

import pytest
from harness import CHECKOUT, CONFIG_D, MB, assert_carried, get
from shipped import built
from sites import accounted, stock_pool

pytestmark = pytest.mark.packages

# A service cannot be started before its package has brought it.
ORDERS = [o for o in permutations(("drop-in", "package", "service")) if o.index("package") < o.index("service")]
PROGRAM = "/usr/lib/condor_docker_net/bin/condor_docker_net"
BY_HAND = f"setsid {PROGRAM} daemon </dev/null >/tmp/daemon.log 2>&1 &"


@contextlib.contextmanager
def managed_node(is_vm=False):
    """Yield a stock node, and a function that applies the named resources to it."""
    commands = {
        "drop-in": f"cp /srv/config.d/* {CONFIG_D}; condor_reconfig",
        "package": "dpkg -i /srv/our.deb",
        "service": "systemctl enable --now condor_docker_net" if is_vm else BY_HAND,
    }

    def apply(*steps):
        for step in steps:
            node.sh(commands[step])
            if step == "drop-in":
                node.wait("the startd to read it", lambda: "DockerNetGate" in node.machine())
            if step == "service":
                node.wait("the daemon", lambda: not node.attempt("condor_docker_net status").returncode)

    with stock_pool(*["--vm"] * is_vm) as (node, _):
        node.copy(CHECKOUT / "config.d", "/srv/config.d")
        node.copy(built("deb"), "/srv", name="our.deb")
        yield node, apply


def assert_working(node):
    node.wait("the node's resources", lambda: node.machine().get("TotalBandwidth"))
    jobs = [node.submit(get(2 * MB), universe, request_bandwidth=5000) for universe in ("vanilla", "docker")]
    for job in jobs:
        assert_carried(job.succeeded()["NetworkIn"], 2 * MB)
        assert accounted(node, job)[0]["NetworkIn"] == job.ad()["NetworkIn"]
    node.sh(f"for file in /srv/config.d/*; do cmp $file {CONFIG_D}/${{file##*/}}; done; condor_docker_net doctor")
    assert node.sh("condor_docker_net setup --check") == "nothing to do\n"


@pytest.mark.parametrize("order", ORDERS, ids="+".join)
def test_a_package_a_dropin_and_a_service_in_any_order_give_a_working_node(request, order):
    with managed_node(request.config.getoption("--pool") == "vm") as (node, apply):
        apply(*order)
        assert_working(node)


STALL_SECONDS = 45
STALL = f'pkill -STOP -x condor_startd; (sleep {STALL_SECONDS}; pkill -CONT -x condor_startd) >/dev/null 2>&1 & "$@"'
# The command at which each happens, and a script that runs once in its place, with the command as its arguments.
MISHAPS = {
    # For longer than we wait for one answer, as when its probe of Docker is slow.
    "the startd is busy": ("condor_reconfig", STALL),
    "the first restart fails": ("condor_restart", "exit 1"),
    # As systemd does when configuration management restarts the service.
    "the daemon is stopped halfway": ("condor_reconfig", "kill -9 0"),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_the_startd_gets_our_resources_even_if(mishap):
    command, script = MISHAPS[mishap]
    with managed_node() as (node, apply):
        apply("package", "drop-in")
        real = node.sh(f"mkdir /srv/bin; command -v {command}").strip()
        node.write(f"/srv/bin/{command}", f'#!/bin/sh\nrm "$0"\nset -- {real} "$@"\n{script}\n', "755")
        node.sh(f"PATH=/srv/bin:$PATH {BY_HAND}")
        node.wait("the mishap", lambda: not node.sh("ls /srv/bin"))
        if "kill -9" in script:
            node.sh("flock /run/condor_docker_net/daemon.lock true")
            apply("service")
        node.wait("the restart", lambda: node.machine().get("TotalBandwidth"), seconds=node.patience + STALL_SECONDS)
        assert_working(node)
