"""Installing the .deb as Puppet would, in any order, and with our Ansible role."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
from itertools import permutations
from pathlib import Path

import pytest
from harness import CHECKOUT, CONFIG_D, MB, SANDBOX, assert_carried, get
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


def test_the_ansible_role_sets_two_hosts_up_and_its_second_run_changes_nothing(tmp_path):
    def play(*options, **knobs):
        variables = {"condor_docker_net_package_file": str(built("deb")), "condor_docker_net_knobs": knobs}
        (tmp_path / "play.yml").write_text(
            json.dumps([{"hosts": "all", "roles": ["condor_docker_net"], "vars": variables}])
        )
        settings = {
            "ROLES_PATH": CHECKOUT / "ansible/roles",
            "SSH_EXECUTABLE": ssh,
            "SSH_TRANSFER_METHOD": "piped",
            "PIPELINING": 1,
            "PYTHON_INTERPRETER": "/usr/bin/python3",
            "HOME": tmp_path,
            "FORKS": 1,  # the hosts share their /usr
        }
        environment = os.environ | {f"ANSIBLE_{name}": str(value) for name, value in settings.items()}
        command = [Path(sys.executable).with_name("ansible-playbook"), "-i", "ep,ap", tmp_path / "play.yml", *options]
        done = subprocess.run(
            command, env=environment | {"LC_ALL": "C.UTF-8"}, input="", capture_output=True, text=True
        )
        print(done.stdout, done.stderr)
        return done.returncode, [int(count) for count in re.findall(r" changed=(\d+)", done.stdout)]

    enter = shlex.join(map(str, [*SANDBOX, "exec"]))
    (ssh := tmp_path / "ssh").write_text(
        f'#!/bin/sh\nshift $(($# - 2))\n[ "$1" = ep ] || far=--far\nexec {enter} $far -- sh -c "$2"\n'
    )
    ssh.chmod(0o755)
    knobs = {"DOCKER_NET_EGRESS": ["deny 10.20.0.2", "allow any"], "DOCKER_NET_ENFORCE": True, "DOCKER_NET_QUOTA": "1G"}
    with stock_pool("--two-hosts") as (ep, ap):
        ep.sh("cp -a /var/lib/dpkg /var/lib/apt /var/far/var/lib")
        status, changes = play(**knobs)
        assert status == 0 and len(changes) == 2 and all(changes)
        assert play(**knobs) == play("--check", **knobs) == (0, [0, 0])
        ad = ap.run(get(2 * MB))
        assert_carried(ad["NetworkIn"], 2 * MB)
        assert (ad["NetworkQuotaBytes"], ad["NetworkDeniedPackets"]) == (10**9, 0)
        assert play(DOCKER_NET_ENABLE=False) == (0, [2, 2])
        ep.wait("the switch", lambda: ap.machine().get("DockerNetEnabled") is False)
        assert play("--limit", "ep", DOCKER_NET_QUOTA="plenty")[0] != 0
