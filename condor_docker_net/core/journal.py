"""The journal: one JSON file for each run, from which a restarted daemon carries on.

It is in /run, so it ends with a reboot, like the links and cgroups that it describes. An entry has the run's own state
under `run`, and each part's record under `parts`. Fields and parts that this release does not know are skipped.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from cattrs import BaseValidationError
from cattrs.preconf.json import make_converter

from ..errors import Error
from ..kernel.system import replace_file
from .spec import Phase

VERSION = 2
CONVERTER = make_converter()
CONVERTER.register_structure_hook(Phase, lambda name, _: Phase[name])
# Writing is frequent, and JSON's own encoder walks through dataclasses several times as fast as the converter does.
_ENCODER = json.JSONEncoder(
    check_circular=False,
    default=lambda value: vars(value) if hasattr(value, "__dataclass_fields__") else CONVERTER.unstructure(value),
)

Entry = dict[str, Any]
T = TypeVar("T")


def decode(text: bytes, upgrade: Callable[[Entry], Entry], build: Callable[[Entry], T]) -> T:
    """Return what `build` makes of an entry. `upgrade` turns one of version 1 into one of version 2."""
    try:
        entry = json.loads(text)
        if entry["version"] not in (1, VERSION):
            raise Error(f"it has version {entry['version']}, and this release knows 1 and {VERSION}")
        return build(upgrade(entry) if entry["version"] == 1 else entry)
    except (ValueError, LookupError, TypeError, AttributeError, BaseValidationError) as error:
        raise Error(f"it is damaged ({error!r})") from None


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.unreadable: dict[str, str] = {}  # why, by run id; whatever these runs own is left alone

    def path(self, run_id: str) -> Path:
        return self.folder / f"{run_id}.json"

    def write(self, run_id: str, state: Any, records: dict[str, object]) -> None:
        entry = {"version": VERSION, "run": vars(state) | {"phase": state.phase.name}, "parts": records}
        replace_file(self.path(run_id), _ENCODER.encode(entry).encode(), 0o600)

    def read(self, upgrade: Callable[[Entry], Entry], build: Callable[[Entry], T]) -> list[T]:
        """Decode all entries, and note those that cannot be read in `unreadable`."""
        found = []
        for path in self.folder.glob("*.json"):
            try:
                found.append(decode(path.read_bytes(), upgrade, build))
            except (Error, OSError) as error:
                self.unreadable[path.stem] = f"cannot read {path}: {error}; remove it once its job has ended"
        return found
