"""Reads and changes the cluster's configuration, through Grid Engine's `qconf`."""

import json
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from ...errors import Error
from ...kernel.system import PATH, read_or_empty, run_program
from ...schedulers.gridengine.hooks import site

NONE = "NONE"
_VARIABLES = ("SGE_ROOT", "SGE_CELL", "SGE_QMASTER_PORT", "SGE_EXECD_PORT")


@cache
def environment() -> dict[str, str]:
    """Return the variables of the cluster's settings.sh: the caller's, or else those of the last `setup`."""
    earlier: dict[str, str] = json.loads(read_or_empty(site.PATH) or "{}").get("environment", {})
    found = earlier | {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)}
    if qconf := shutil.which("qconf", path=PATH):
        found["PATH"] = f"{os.path.dirname(qconf)}:/usr/bin:/bin"
    return found


def is_installed() -> bool:
    return "PATH" in environment()


def run(*words: str) -> str:
    if not is_installed():
        raise Error("Grid Engine is not installed: qconf is not on the PATH; read in the cluster's settings.sh")
    try:
        return run_program("env", "SGE_SINGLE_LINE=1", *map("=".join, environment().items()), "qconf", *words)
    except Error as error:
        raise Error(f"qconf {shlex.join(words)} {str(error).removeprefix('env ')}") from None


def _unless_missing(*words: str) -> str:
    try:
        return run(*words)
    except Error as error:
        if not re.search(r"not defined|no [\w ]+ defined|is not an execution host", str(error)):
            raise
        return ""


def names(option: str) -> list[str]:
    return _unless_missing(option).split()


def show(*words: str) -> dict[str, str]:
    """Return an object's attributes; none if it does not exist."""
    lines = (line.split(maxsplit=1) for line in _unless_missing(*words).splitlines() if not line.startswith("#"))
    return {line[0]: line[1].strip() for line in lines if line[1:]}


def store(option: str, name: str, attributes: Mapping[str, str]) -> None:
    """Add or replace an object. For a configuration, `name` says whose it is."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, name)).write_text("".join(f"{key} {value}\n" for key, value in attributes.items()))
        run(option, str(file))


def items(text: str | None) -> list[str]:
    return [item for item in re.split(r"[,\s]+", text or "") if item and item.upper() != NONE]
