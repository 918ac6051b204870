"""What `make packages` has left in dist/, and the Vagrantfile. Run these with `make test-packages`."""

import gzip
import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import CHECKOUT, CONFIG_D, MB, PAUSE, PORT, assert_carried, get, sandbox
from shipped import built, prepare_dnf
from sites import stock_pool

from condor_docker_net import __version__

pytestmark = pytest.mark.packages

HOME = "usr/lib/condor_docker_net"
NEXT = f"{__version__}.post1"


def output(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def test_the_vagrantfile_is_valid(tmp_path):
    shutil.copytree(CHECKOUT / "vagrant", tmp_path / "vagrant", ignore=lambda *_: [".vagrant"])
    environment = os.environ | {"VAGRANT_HOME": str(tmp_path / "home"), "VAGRANT_CHECKPOINT_DISABLE": "1"}
    said = output("vagrant", "validate", "--ignore-provider", cwd=tmp_path / "vagrant", env=environment)
    assert all(word in said for word in ("ap:", "ep1:", "ep2:", "validated successfully"))


@pytest.mark.vagrant
def test_vagrant_up_gives_a_pool_whose_jobs_have_totals():
    ads = json.loads(sandbox("vagrant", stdout=subprocess.PIPE, check=True).stdout)
    assert sorted(bool(ad.get("DockerImage")) for ad in ads) == [False, True]
    for ad in ads:
        assert (ad["ExitCode"], ad["DockerNetState"]) == (0, "final") and "@ep" in ad["LastRemoteHost"]
        assert 5 * MB < ad["NetworkIn"] < 5.5 * MB


def test_the_rpm_unpacks_into_a_working_program_with_the_debs_files(tmp_path):
    rpm, deb = tmp_path / "rpm", tmp_path / "deb"
    output("rpm", f"--root={rpm}", "--dbpath=/db", "--install", "--nodeps", "--noscripts", built("rpm"))
    output("dpkg-deb", "--extract", built("deb"), deb)
    differences = subprocess.run(["diff", "-rq", "--no-dereference", rpm / "usr", deb / "usr"], capture_output=True)
    assert [line.split()[2] for line in differences.stdout.decode().splitlines()] == [f"{rpm}/{HOME}/bin/python"]
    assert {"condor", "python3.12", "nftables"} <= set(output("rpm", "-qp", "--requires", built("rpm")).split())
    for script in ("POSTTRANS", "PREUN", "POSTUN"):
        text = output("rpm", "-qp", f"--queryformat=%{{{script}}}", built("rpm"))
        assert "package-step" in text or "daemon-reload" in text
        output("sh", "-nc", text)
    assert (rpm / HOME / "site-packages/condor_docker_net/launcher/launcher").read_bytes().startswith(b"\x7fELF")
    assert "net setup" in gzip.decompress((rpm / "usr/share/man/man8/condor_docker_net.8.gz").read_bytes()).decode()

    python = rpm / HOME / "bin/python"
    python.unlink()
    python.symlink_to("/usr/bin/python3")  # where the environment expects its interpreter
    where = "import condor_docker_net.daemon.main, classad2, docker, rich; print(classad2.__file__)"
    assert output(python, "-Ic", where).startswith(str(rpm))
    assert "USER_JOB_WRAPPER" in output(python, "-I", rpm / "usr/bin/condor_docker_net", "setup", "--dry-run")


def _next_release(folder):
    tree = folder / "tree"
    output("dpkg-deb", "--raw-extract", built("deb"), tree)
    for name in ("DEBIAN/control", f"{HOME}/site-packages/condor_docker_net/__init__.py"):
        (tree / name).write_text((tree / name).read_text().replace(__version__, NEXT))
    output("dpkg-deb", "-Znone", "--build", tree, folder / "next.deb")
    shutil.rmtree(tree)


@pytest.mark.vm
def test_the_deb_is_installed_tried_upgraded_and_removed_under_systemd(tmp_path):
    shutil.copy(built("deb"), tmp_path / "first.deb")
    _next_release(tmp_path)
    with stock_pool("--vm") as (node, _):
        node.copy(tmp_path, "/srv/packages")
        story(node, "dpkg -i /srv/packages/{}.deb", "dpkg --purge condor-docker-net")


@pytest.mark.like_el
def test_so_is_the_rpm_by_dnf_under_selinux(tmp_path):
    shutil.copy(built("rpm"), tmp_path / "first.rpm")
    (tree := tmp_path / "build/root").mkdir(parents=True)
    output("dpkg-deb", "--extract", built("deb"), tree)
    (version := tree / HOME / "site-packages/condor_docker_net/__init__.py").write_text(
        version.read_text().replace(__version__, NEXT)
    )
    build = "import make_packages as m, pathlib, sys; m.__version__ = sys.argv[1]; "
    build += "m.build_rpm(*map(pathlib.Path, sys.argv[2:]), '1', 'nobody')"
    output(sys.executable, "-c", build, NEXT, tree, tree.parent, cwd=CHECKOUT / "packaging")
    next(tree.parent.glob("*.rpm")).rename(tmp_path / "next.rpm")
    shutil.rmtree(tree.parent)
    with stock_pool("--platform", "like-el") as (node, _):
        node.copy(tmp_path, "/srv/packages")
        dnf = prepare_dnf(node, tmp_path)
        story(node, f"{dnf} install /srv/packages/{{}}.rpm", f"{dnf} remove condor_docker_net")
        assert "condor_docker_net" not in node.sh("semodule --list")


def story(node, install, remove):
    """A trial, an upgrade under running jobs, a removal that they prevent, and one that succeeds."""
    before = node.survey()
    node.write(f"{CONFIG_D}/60-trial", "DOCKER_NET_OPT_IN = true\n")
    assert "run 'condor_docker_net setup'" in node.sh(install.format("first") + " 2>&1")
    print(node.sh("condor_docker_net setup"))
    unit = node.sh("systemctl show --value -p FragmentPath condor_docker_net.service")
    assert unit == "/usr/lib/systemd/system/condor_docker_net.service\n"
    script = get(2 * MB) + PAUSE + get(2 * MB) + "echo done"
    jobs = [node.submit(script, universe, my_WantDockerNet="true") for universe in ("vanilla", "docker")]
    left_out = node.submit(
        "cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup | grep -o '.*/job[0-9]*')/cpu.weight", request_cpus=3
    )
    for job in jobs:
        job.scratch()
    _, probed = node.probe(f"far:{PORT}")

    assert f"restarted the daemon, which was version {__version__}" in node.sh(install.format("next") + " 2>&1")
    node.wait("the new version", lambda: node.machine().get("DockerNetVersion") == NEXT)
    refused = node.attempt(f"{remove} 2>&1")
    assert refused.returncode and "jobs are still running" in refused.stdout
    assert "called off the removal" in refused.stdout
    for job in jobs:
        job.resume()
    for job in jobs:
        assert_carried(job.succeeded()["NetworkIn"], 4 * MB)
        assert job.output() == "done\n"

    node.wait("the starters to exit", lambda: node.attempt("pgrep -x condor_starter").returncode)
    print(node.sh(remove))
    node.assert_only_ledgers_are_new(before)
    assert node.attempt(f"test -e /{HOME}").returncode
    assert sorted(run["cluster"] for run in node.ledger()) == [job.cluster for job in jobs]
    assert [level for level, _ in probed] == ["ok"] * 3
    assert "NetworkIn" not in left_out.succeeded() and left_out.output() == "300\n"
