"""What a restarted daemon needs to know about each run.

The journal is in /run. Like the links and cgroups that it describes it ends with a reboot, and a full disk
does not touch it.
"""

import dataclasses
import json
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from .. import paths
from ..errors import Error
from ..system import replace_file
from .run import Run

VERSION = 1


def encode(run: Run) -> bytes:
    fields = {field.name: getattr(run, field.name) for field in dataclasses.fields(run)}
    return json.dumps({"version": VERSION, "run": fields}, default=vars).encode()


def decode(text: bytes) -> Run:
    try:
        document = json.loads(text)
        if document["version"] != VERSION:
            raise Error(f"it has version {document['version']}, and this release knows {VERSION}")
        run: Run = _rebuild(Run, document["run"])
        return run
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Error(f"it is damaged ({error!r})") from None


def _rebuild(kind: Any, value: Any) -> Any:
    """JSON has turned dataclasses into objects, and tuples into lists."""
    origin, arguments = get_origin(kind), get_args(kind)
    if value is None:
        return None
    if origin is UnionType:
        return _rebuild(arguments[0], value)
    if origin is dict:
        return {key: _rebuild(arguments[1], item) for key, item in value.items()}
    if origin in (list, tuple):
        return origin(_rebuild(arguments[0], item) for item in value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        kinds = {field.name: field.type for field in dataclasses.fields(kind)}
        return kind(**{name: _rebuild(kinds[name], item) for name, item in value.items()})
    return value


def _path(run: Run) -> Path:
    return paths.JOURNAL / f"{run.id}.json"


def save(run: Run) -> None:
    replace_file(_path(run), encode(run), 0o600)


def forget(run: Run) -> None:
    _path(run).unlink(missing_ok=True)


def load() -> tuple[list[Run], dict[str, str]]:
    """The runs, and by run id what is wrong with each entry that cannot be read."""
    runs, unreadable = [], {}
    for path in paths.JOURNAL.glob("*.json"):
        try:
            runs.append(decode(path.read_bytes()))
        except Error as error:
            unreadable[path.stem] = f"cannot read {path}: {error}; remove it once its job has ended"
    return runs, unreadable
