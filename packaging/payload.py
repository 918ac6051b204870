"""The files that both packages hold.

The dependencies are wheels for Python's stable ABI, so one virtual environment serves any Python from 3.11 on,
and goes on working when the distribution's Python is upgraded.
"""

import gzip
import platform
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import manuals

from condor_docker_net.install import files

CHECKOUT = Path(__file__).resolve().parents[1]
HOME = Path("/usr/lib/condor_docker_net")
DOCS = Path("/usr/share/doc/condor_docker_net")
GLIBC = 28  # the minor version that the wheels may need
_PYTHONS = range(11, 25)
_PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]


def build_wheel(folder: Path) -> Path:
    subprocess.run([*_PIP, "wheel", "--no-deps", "--wheel-dir", folder, CHECKOUT], check=True)
    (wheel,) = folder.glob("*.whl")
    if wheel.name.endswith("-any.whl"):
        raise SystemExit("cannot compile the launcher; install gcc and the static C library")
    return wheel


def stage(root: Path, wheel: Path, date: str) -> None:
    _environment(root, wheel)
    for name, target in PROJECT["scripts"].items():
        module, function = target.split(":")
        script = f"#!{HOME}/bin/python -I\nimport sys\nfrom {module} import {function}\nsys.exit({function}())\n"
        _write(root, HOME / "bin" / name, script.encode(), 0o755)
        _place(root, Path("/usr/bin", name)).symlink_to(f"../lib/{HOME.name}/bin/{name}")
    _write(root, HOME / "bin/package-step", (CHECKOUT / "packaging/package-step").read_bytes(), 0o755)
    for unit in files.units(f"{HOME}/bin/condor_docker_net"):
        _write(root, files.PACKAGED_UNIT_DIRECTORY / unit.path.name, unit.content)
    for name, text in manuals.pages(date).items():
        _write(root, Path(f"/usr/share/man/man{name[-1]}/{name}.gz"), gzip.compress(text.encode(), mtime=0))
    for pattern in ("README.md", "docs/*.md", "config.d/*.conf", "monitoring/*", "ansible/roles/*/*/*"):
        for page in CHECKOUT.glob(pattern):
            _write(root, DOCS / page.relative_to(CHECKOUT), page.read_bytes())


def use_python(root: Path, python: str) -> None:
    link = _place(root, HOME / "bin/python")
    link.unlink(missing_ok=True)
    link.symlink_to(python)


def _environment(root: Path, wheel: Path) -> None:
    packages = _place(root, HOME / "site-packages")
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, GLIBC + 1))]
    subprocess.run(
        [
            *(*_PIP, "install", "--root-user-action=ignore", "--no-compile", f"--target={packages}"),
            *("--only-binary=:all:", f"--python-version=3.{_PYTHONS[0]}"),
            *(f"--platform={tag}_{platform.machine()}" for tag in tags),
            str(wheel),
        ],
        check=True,
    )
    shutil.rmtree(packages / "bin")
    for origin in packages.glob("*.dist-info/direct_url.json"):  # names a folder of the build machine
        origin.unlink()
    for extension in packages.rglob("*.cpython-*.so"):
        module = extension.name.partition(".")[0]
        if not extension.with_name(f"{module}.py").exists() and not module.endswith("__mypyc"):
            raise SystemExit(f"cannot package {extension.relative_to(packages)}: it works with only one Python")
        extension.unlink()  # a faster twin of that source
    # The system's packages come after ours. They bring matplotlib, and the site's device plugins.
    _write(root, HOME / "pyvenv.cfg", b"home = /usr/bin\ninclude-system-site-packages = true\n")
    for minor in _PYTHONS:
        _place(root, HOME / f"lib/python3.{minor}/site-packages").symlink_to("../../site-packages")


def _place(root: Path, path: Path) -> Path:
    staged = root / path.relative_to("/")
    staged.parent.mkdir(parents=True, exist_ok=True)
    return staged


def _write(root: Path, path: Path, content: bytes, mode: int = 0o644) -> None:
    staged = _place(root, path)
    staged.write_bytes(content)
    staged.chmod(mode)
