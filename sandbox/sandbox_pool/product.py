"""The plugin as the pool gets it: its dependencies in a cached layer, and the checkout as an archive."""

import io
import os
import platform
import shutil
import sys
import tarfile
import tempfile
import tomllib
from importlib.util import find_spec
from pathlib import Path

from . import cache, rootfs
from .machine import install, run
from .state import CHECKOUT, GUEST_FILES

_NOT_SOURCE = {".git", ".venv", ".vagrant", ".hypothesis", "__pycache__", "dist"}
_GLIBC_MINORS = range(17, 42)  # From manylinux2014 to trixie, the oldest root.


def ensure_dependencies(root: Path) -> Path:
    """Return a layer for `root` with a virtual environment in which the checkout installs offline."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    plot = project["project"]["optional-dependencies"]["plot"]
    requirements = sorted({*project["project"]["dependencies"], *plot, *project["build-system"]["requires"]})
    provision = GUEST_FILES / "provision"

    def build(layer: Path) -> None:
        with tempfile.TemporaryDirectory(dir=cache.CACHE) as folder:
            _download(requirements, root, Path(folder))
            shutil.copy(provision, folder)
            rootfs.build_layer(
                *(layer, [root], Path(folder)),
                *("/mnt/provision", "venv", "--no-index", "--find-links=/mnt", *requirements),
            )

    return cache.ensure("dependencies", [root.name, provision.read_text(), *requirements], build)


def archive() -> bytes:
    """The working tree as a tar file, with what is not committed yet."""

    def source_only(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        name = os.path.basename(member.name)
        if name in _NOT_SOURCE or (name.startswith(".") and name.endswith("_cache")):
            return None
        return None if CHECKOUT / member.name == cache.CACHE else member

    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        tar.add(CHECKOUT, arcname=".", filter=source_only)
    return buffer.getvalue()


def _download(requirements: list[str], root: Path, folder: Path) -> None:
    """The machine's pip fetches the wheels, since only that knows the way to an index."""
    python = (root / "usr/bin/python3").readlink().name.removeprefix("python")
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    run(
        *(_python_with_pip(), "-m", "pip", "download", "--quiet", f"--dest={folder}"),
        *("--only-binary=:all:", f"--python-version={python}"),
        *(f"--platform={tag}_{platform.machine()}" for tag in platforms),
        *requirements,
    )


def _python_with_pip() -> Path:
    if find_spec("pip"):
        return Path(sys.executable)

    def build(venv: Path) -> None:
        if not find_spec("ensurepip"):
            install("python3-venv")
        run(sys.executable, "-m", "venv", venv)

    return cache.ensure("pip", [sys.executable, sys.version], build) / "bin/python"
