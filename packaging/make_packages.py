"""Builds the wheel, the .deb and the RPM. Run it with `make packages`."""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import payload

from condor_docker_net import __version__

_STEP = f"{payload.HOME}/bin/package-step"
_SUMMARY = "Network namespaces and exact totals for HTCondor jobs"
_DESCRIPTION = """\
A plugin for unmodified HTCondor. Each job gets a network namespace of its own,
and its exact network, block I/O and memory totals go into its ClassAd.
Run `condor_docker_net setup` after installing.
"""
_RPM_PYTHON = "python3.12"  # EL9 has it from 9.4, beside a python3 that is too old, and it is EL10's own


def build_deb(root: Path, folder: Path, release: str, maintainer: str) -> None:
    payload.use_python(root, "/usr/bin/python3")
    description = "".join(f" {line}\n" for line in _DESCRIPTION.splitlines())
    control = f"""\
Package: condor-docker-net
Version: {__version__}-{release}
Architecture: {subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()}
Maintainer: {maintainer}
Installed-Size: {sum(path.lstat().st_size for path in root.rglob("*")) // 1024}
Depends: condor | htcondor | gridengine-client, python3 (>= 3.11),
 libc6 (>= 2.{payload.GLIBC}), libstdc++6, nftables, iproute2
Suggests: docker.io | docker-ce, python3-matplotlib
Section: net
Priority: optional
Description: {_SUMMARY}
{description}"""
    scripts = {
        # abort-remove: jobs were running, so the package stays, and the node must take jobs again.
        "postinst": f"case $1 in configure | abort-remove) {_STEP} installed ;; esac",
        "prerm": f'[ "$1" != remove ] || {_STEP} removing',
        "postrm": '[ "$1" != remove ] || [ ! -d /run/systemd/system ] || systemctl daemon-reload',
    }
    (meta := root / "DEBIAN").mkdir()
    (meta / "control").write_text(control)
    contents = sorted(str(path.relative_to(root)) for path in (root / "usr").rglob("*") if _is_plain_file(path))
    (meta / "md5sums").write_bytes(subprocess.check_output(["md5sum", *contents], cwd=root))
    for name, line in scripts.items():
        (meta / name).write_text(f"#!/bin/sh\nset -e\n{line}\n")
        (meta / name).chmod(0o755)
    subprocess.run(["dpkg-deb", "--root-owner-group", "-Zgzip", "-z6", "--build", root, folder], check=True)
    shutil.rmtree(meta)


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def build_rpm(root: Path, folder: Path, release: str, maintainer: str) -> None:
    payload.use_python(root, f"/usr/bin/{_RPM_PYTHON}")
    spec = root.with_name("condor_docker_net.spec")
    spec.write_text(f"""\
# The wheels' libraries are private, and stay as their makers built them.
%global __os_install_post %{{nil}}
%global debug_package %{{nil}}
%global _build_id_links none
%global _binary_payload w6.gzdio

Name: condor_docker_net
Version: {__version__}
Release: {release}
Summary: {_SUMMARY}
License: Unspecified
Packager: {maintainer}
AutoReqProv: no
Requires: condor, {_RPM_PYTHON}, glibc >= 2.{payload.GLIBC}, libstdc++, findutils, nftables, iproute, iproute-tc

%description
{_DESCRIPTION}
%install
cp -al '{root}/.' '%{{buildroot}}'

# Not in %%post: by now an upgrade has taken the old version's files away.
%posttrans
{_STEP} installed

%preun
# If jobs are running the package stays, and the node must take jobs again.
[ "$1" != 0 ] || {_STEP} removing || {{ {_STEP} installed; exit 1; }}

%postun
[ ! -d /run/systemd/system ] || systemctl daemon-reload

%files
%defattr(-, root, root, -)
/usr/bin/*
{payload.HOME}
/usr/lib/systemd/system/*
%doc /usr/share/man/man*/*
%doc {payload.DOCS}
""")
    macros = {"_topdir": root.with_name("rpm"), "_rpmdir": folder, "_buildhost": "localhost"}
    macros["_build_name_fmt"] = "%%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm"
    definitions = [f"--define={name} {value}" for name, value in macros.items()]
    subprocess.run(["rpmbuild", "--quiet", "-bb", *definitions, spec], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the packages go")
    parser.add_argument("--release", default="1", help="the packages' own revision (default: 1)")
    parser.add_argument("--maintainer", default=os.environ.get("DEBEMAIL") or "root <root@localhost>")
    options = parser.parse_args()
    os.umask(0o022)
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    date = time.strftime("%Y-%m-%d", time.gmtime(int(os.environ.get("SOURCE_DATE_EPOCH") or time.time())))
    with tempfile.TemporaryDirectory() as scratch:
        wheel = payload.build_wheel(Path(scratch, "wheel"))
        shutil.copy(wheel, folder)
        payload.stage(root := Path(scratch, "root"), wheel, date)
        build_deb(root, folder, options.release, options.maintainer)
        build_rpm(root, folder, options.release, options.maintainer)


if __name__ == "__main__":
    main()
