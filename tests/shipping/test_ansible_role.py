"""Our Ansible role, run by the real ansible-core."""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from harness import CHECKOUT, MB, SANDBOX, assert_carried, get
from shipped import built, prepare_dnf
from sites import stock_pool

pytestmark = pytest.mark.packages


def run_role(folder, package, *options, **knobs):
    """Return the exit status, and how many things changed on each host."""
    enter = shlex.join(map(str, [*SANDBOX, "exec"]))
    (ssh := folder / "ssh").write_text(
        f'#!/bin/sh\nshift $(($# - 2))\n[ "$1" = ep ] || far=--far\nexec {enter} $far -- sh -c "$2"\n'
    )
    ssh.chmod(0o755)
    variables = {"condor_docker_net_package_file": str(package), "condor_docker_net_knobs": knobs}
    (folder / "play.yml").write_text(json.dumps([{"hosts": "all", "roles": ["condor_docker_net"], "vars": variables}]))
    settings = {
        "ROLES_PATH": CHECKOUT / "ansible/roles",
        "SSH_EXECUTABLE": ssh,
        "SSH_TRANSFER_METHOD": "piped",
        "PIPELINING": 1,
        "PYTHON_INTERPRETER": "/usr/bin/python3",
        "HOME": folder,
        "FORKS": 1,  # the hosts share their /usr
    }
    environment = os.environ | {f"ANSIBLE_{name}": str(value) for name, value in settings.items()}
    command = [Path(sys.executable).with_name("ansible-playbook"), "-i", "ep,ap", folder / "play.yml", *options]
    done = subprocess.run(command, env=environment | {"LC_ALL": "C.UTF-8"}, input="", capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done.returncode, [int(count) for count in re.findall(r" changed=(\d+)", done.stdout)]


def test_the_ansible_role_sets_two_hosts_up_and_its_second_run_changes_nothing(tmp_path):
    play = partial(run_role, tmp_path, built("deb"))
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


def assert_sets_up_once(node, play):
    status, (changes,) = play("--limit", "ep")
    assert status == 0 and changes
    assert play("--limit", "ep") == (0, [0])
    assert_carried(node.run(get(2 * MB), request_bandwidth=5000)["NetworkIn"], 2 * MB)


def test_without_a_file_it_installs_from_the_hosts_repository(tmp_path):
    content = built("deb").read_bytes()
    index = subprocess.check_output(["dpkg-deb", "--field", built("deb")], text=True)
    index += f"Filename: our.deb\nSize: {len(content)}\nSHA256: {hashlib.sha256(content).hexdigest()}\n"
    with stock_pool() as (node, _):
        node.copy(built("deb"), "/srv/repository", name="our.deb")
        node.write("/srv/repository/Packages", index)
        node.write("/etc/apt/sources.list", "deb [trusted=yes] file:/srv/repository ./\n")
        node.sh("rm -f /etc/apt/sources.list.d/*; apt-get update")
        assert_sets_up_once(node, partial(run_role, tmp_path, ""))


@pytest.mark.like_el
def test_it_installs_the_rpm_with_dnf(tmp_path):
    facts = json.dumps({"ansible_facts": {"pkg_mgr": "dnf"}})  # or Ansible would see Debian, and refuse to use dnf
    with stock_pool("--platform", "like-el") as (node, _):
        prepare_dnf(node, tmp_path)
        assert_sets_up_once(node, partial(run_role, tmp_path, built("rpm"), "--extra-vars", facts))
