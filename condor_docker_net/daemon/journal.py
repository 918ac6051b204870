"""What a restarted daemon needs to know about each run.

The journal is in /run. Like the links and cgroups that it describes it ends with a reboot, and a full disk
does not touch it.
"""

import dataclasses
import json
from pathlib import Path

from .. import paths
from ..errors import Error
from ..structure import rebuild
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
        run: Run = rebuild(Run, document["run"])
        return run
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Error(f"it is damaged ({error!r})") from None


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
