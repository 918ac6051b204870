"""The configuration of this host: HTCondor's, or under another scheduler our own files in the same syntax."""

import json
import math
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache, cached_property
from pathlib import Path

from .. import paths
from ..errors import Error, explained
from ..kernel.system import PATH, read_or_empty, run_program
from ..wire.protocol import HOOK_KEYWORD

HTCONDOR = "htcondor"
_STANDALONE = "LOCAL_CONFIG_FILE =\nUSER_CONFIG_FILE =\nLOG =\nDOCKER = docker\n"
_DUMP = (sys.executable, "-I", "-m", f"{__package__}.dump")


@dataclass(frozen=True)
class Config:
    """Both views have upper-case names, and STARTER.X already in the place of X."""

    site: dict[str, str] = field(default_factory=dict)  # as it would be without our drop-ins
    effective: dict[str, str] = field(default_factory=dict)
    version: tuple[int, ...] = ()
    _matches: dict[object, dict[str, str]] = field(default_factory=dict, compare=False)

    def words(self, name: str) -> list[str]:
        return re.findall(r"[^\s,]+", self.site.get(name, ""))

    def is_true(self, name: str) -> bool:
        return bool(_constant(self.site.get(name, "")))

    def is_false(self, name: str) -> bool:
        return _constant(self.site.get(name, "")) == 0

    @cached_property
    def starter_interval(self) -> int:
        """Seconds between a starter's updates; 0 if that is no constant."""
        return _constant(self.site.get("STARTER_UPDATE_INTERVAL", "300")) or 0

    @cached_property
    def shadow_interval(self) -> int:
        """Seconds between a shadow's updates of the queue; HTCondor's default if that is no constant."""
        text = self.site.get("SHADOW.SHADOW_QUEUE_UPDATE_INTERVAL") or self.site.get("SHADOW_QUEUE_UPDATE_INTERVAL", "")
        return 900 if (seconds := _constant(text)) is None else seconds

    @property
    def schedd_name(self) -> str:
        """The name with which the local schedd's GlobalJobIds begin."""
        host = self.effective.get("FULL_HOSTNAME", "")
        name = self.effective.get("SCHEDD.SCHEDD_NAME") or self.effective.get("SCHEDD_NAME") or host
        if name.lower() in (host.lower(), self.effective.get("HOSTNAME", "").lower()):
            return host
        return name if "@" in name else f"{name}@{host}"

    def offered(self, resource: str) -> list[str]:
        """The ids of a machine resource."""
        return re.findall(r"[A-Za-z][^\s,]*", self.effective.get(f"MACHINE_RESOURCE_{resource}", ""))

    def chirp_name(self, name: str) -> str:
        """The name under which the starter takes an attribute."""
        patterns = re.findall(r"[^\s,]+", self.effective.get("CHIRP_DELAYED_UPDATE_PREFIX", "").lower())
        return name if any(fnmatchcase(name.lower(), pattern) for pattern in patterns) else "Chirp" + name

    def matching(self, pattern: re.Pattern[str]) -> dict[str, str]:
        """Return the site's knobs whose names match. The answer is kept, as every hook of every job asks."""
        if pattern not in self._matches:
            self._matches[pattern] = {name: value for name, value in self.site.items() if pattern.fullmatch(name)}
        return self._matches[pattern]

    def site_hooks(self, kind: str) -> list[str]:
        """The site's knobs that define a starter hook of this kind."""
        names = (name for name, value in self.site.items() if value and name.endswith(f"_HOOK_{kind}"))
        return sorted(name for name in names if not name.startswith(f"{HOOK_KEYWORD}_"))


def _constant(text: str) -> int | None:
    """Return what a knob for a number or a boolean comes to, such as `5 * 60`, or None if that depends on an ad."""
    if text.isdecimal() or not text:
        return int(text) if text else None
    import classad2  # which the quick commands can do without

    try:
        value = classad2.ExprTree({"t": "true", "f": "false"}.get(text.lower(), text)).eval()
    except (classad2.ClassAdException, ValueError):
        return None
    return int(value) if type(value) in (bool, int, float) and math.isfinite(value) else None


def is_installed() -> bool:
    return shutil.which("condor_version", path=PATH) is not None


def scheduler() -> str:
    """Return the name of the scheduler for which this host is set up."""
    return read_or_empty(str(paths.SCHEDULER)).decode(errors="replace").strip() or HTCONDOR


def is_standalone() -> bool:
    """Return whether the knobs are in our own files. A host that only reads the accounts needs no `setup` for that."""
    return scheduler() != HTCONDOR or (paths.CONFIG_DIR.is_dir() and not is_installed())


def exists() -> bool:
    return is_standalone() or is_installed()


def load() -> Config:
    return load_standalone() if is_standalone() else load_htcondors()


def load_standalone() -> Config:
    """HTCondor's library reads copies of our files, since it refuses the byte order mark that some editors write."""
    with tempfile.TemporaryDirectory() as folder, explained("cannot read", paths.CONFIG_DIR):
        (copies := Path(folder, "config.d")).mkdir()
        for path in filter(Path.is_file, paths.CONFIG_DIR.glob("[!.]*")):
            (copies / path.name).write_text(path.read_text("utf-8-sig", "replace"), "utf-8")
        (root := Path(folder, "root")).write_text(f"LOCAL_CONFIG_DIR = {copies}\n{_STANDALONE}")
        try:
            text = run_program("env", f"CONDOR_CONFIG={root}", *_DUMP)
        except Error as error:
            raise Error(str(error).removeprefix("env failed: ").replace(str(copies), str(paths.CONFIG_DIR))) from None
    site, effective = map(_as_starter, json.loads(text))
    return Config(site, effective)


def load_htcondors() -> Config:
    if not is_installed():
        raise Error("HTCondor is not installed: condor_version is not on the PATH")
    try:
        site, effective = json.loads(run_program(*_DUMP))
        banner = run_program("condor_version")
    except Error as error:
        cause = str(error).removeprefix(f"{sys.executable} failed: ")
        raise Error(f"cannot read HTCondor's configuration: {cause}") from None
    version = re.search(r"(\d+)\.(\d+)\.(\d+)", banner)
    if not version:
        raise Error(f"cannot tell HTCondor's version from {banner!r}")
    return Config(_as_starter(site), _as_starter(effective), tuple(map(int, version.groups())))


def look_up_path(knob: str, default: Path) -> Path:
    """Return a knob's value as a path, or the default if the knob is not set or there is no configuration.

    This is for commands that cannot wait the third of a second that `load` takes.
    """
    try:
        text = _standalone().site.get(knob, "") if is_standalone() else run_program("condor_config_val", knob)
    except Error as error:
        if "Not defined" in str(error) or "is not installed" in str(error):
            return default
        raise Error(f"cannot read {knob}: {error}") from None
    return Path(bare) if (bare := text.strip().strip("\"'").strip()) else default


_standalone = cache(load_standalone)


def _as_starter(knobs: dict[str, str]) -> dict[str, str]:
    values = {name.upper(): value.strip() for name, value in knobs.items()}
    prefix = "STARTER."
    return values | {name.removeprefix(prefix): values[name] for name in values if name.startswith(prefix)}
