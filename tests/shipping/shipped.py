"""Making what a site installs with pip, and installing it on a pool that reaches no index."""

import platform
import shutil
import subprocess
import sys
import tomllib

import pytest
from harness import CHECKOUT

VENV = "/opt/venv"  # which both hosts see
SHIPPED = "/opt/shipped"
FIRST_RELEASE = "a48a97c"


def built(suffix):
    found = list((CHECKOUT / "dist").glob(f"*.{suffix}"))
    assert len(found) == 1, "run make packages"
    return found[0]


def prepare_dnf(node, folder):
    """Return the command for dnf. An empty package stands for those that our RPM needs, which here are Debian's."""
    needs = subprocess.check_output(["rpm", "-qp", "--requires", built("rpm")], text=True).replace(">=", "=")
    provides = "".join(f"Provides: {need}\n" for need in needs.splitlines() if not need.startswith("rpmlib"))
    head = "Name: system\nVersion: 1\nRelease: 1\nSummary: -\nLicense: -\nBuildArch: noarch\n"
    (spec := folder / "system.spec").write_text(f"{head}{provides}%description\n%files\n")
    subprocess.run(["rpmbuild", "--quiet", "-bb", f"--define=_topdir {folder}", spec], check=True)
    node.copy(next(folder.glob("RPMS/*/*.rpm")), "/srv", name="system.rpm")
    # Debian's policy has no domain for rpm's scriptlets.
    node.sh("mkdir -p /etc/rpm /etc/dnf/vars; echo '%__transaction_selinux %{nil}' >/etc/rpm/macros.site")
    dnf = "dnf --assumeyes --nogpgcheck --releasever=9 --disablerepo='*' --setopt=clean_requirements_on_remove=0"
    node.sh(f"echo 9 >/etc/dnf/vars/releasever; ln -s python3 /usr/bin/python3.12; {dnf} install /srv/system.rpm")
    return dnf


def pip(*words, **options):
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *words]
    subprocess.run(command, check=True, **options)


def download_dependencies(folder, host):
    """For the pool's Python, all that the wheel in `folder` and its build declare."""
    python = host.sh("python3 -c 'import platform; print(platform.python_version())'").strip()
    builders = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["build-system"]["requires"]
    tags = ("manylinux2014", "manylinux_2_17", "manylinux_2_28", "manylinux_2_34")
    platforms = [f"--platform={tag}_{platform.machine()}" for tag in tags]
    target = "--only-binary=:all:", f"--python-version={python}", *platforms
    pip("download", "-d", folder, *target, *folder.glob("*.whl"), *builders)


def copy_source(folder):
    shutil.copytree(CHECKOUT / "condor_docker_net", folder / "condor_docker_net", ignore=lambda *_: ["__pycache__"])
    (folder / "packaging").mkdir()
    for name in ("pyproject.toml", "README.md", "packaging/wheel_hook.py"):
        shutil.copy(CHECKOUT / name, folder / name)


def copy_first_release(folder):
    archive = subprocess.run(["git", "-C", CHECKOUT, "archive", FIRST_RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)


def make_repository(folder, tag):
    """Of the files in `folder`, with a git beside it, since the pool has none."""
    for words in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", tag], ["tag", tag]):
        subprocess.run(["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=", *words], check=True)
    (programs := folder.with_name("bin")).mkdir()
    shutil.copy(shutil.which("git"), programs)
    (programs / "git-upload-pack").symlink_to("git")


def pip_install(host, what, venv=VENV):
    offline = f"PATH={SHIPPED}/bin:$PATH PIP_NO_INDEX=1 PIP_FIND_LINKS={SHIPPED}/wheels"
    host.sh(f"{offline} {venv}/bin/pip install -q --no-compile --no-cache-dir {what}")
