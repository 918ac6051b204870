"""Finds the admin's hooks, and refuses those that anybody but root could change."""

import os
import stat
from pathlib import Path

from .errors import Error, explained

START, FINISH = "start.d", "finish.d"
_LEFTOVERS = ("~", ".bak", ".swp", ".rpmnew", ".rpmsave", ".rpmorig", ".dpkg-old", ".dpkg-new", ".dpkg-dist")
_MAX_LINKS = 40


def listed(directory: Path, stage: str) -> list[Path]:
    """Return a stage's executable hooks, sorted by name, without dot files and backups."""
    try:
        paths = sorted((directory / stage).iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    named = (path for path in paths if not path.name.startswith(".") and not path.name.endswith(_LEFTOVERS))
    return [path for path in named if path.is_file() and os.access(path, os.X_OK)]


def problems(directory: Path) -> list[str]:
    found = []
    for hook in (*listed(directory, START), *listed(directory, FINISH)):
        try:
            check(hook)
        except Error as error:
            found.append(str(error))
    return found


def check(hook: Path) -> None:
    """Raise an Error unless only root can change the hook, its parent directories, and its symbolic links' targets."""
    waiting = [hook]
    with explained(f"the hook {hook} is refused"):
        for _ in range(_MAX_LINKS):
            if not waiting:
                return
            path = waiting.pop()
            for part in (path, *path.parents):
                status = part.lstat()
                # In a sticky directory nobody can replace root's entries, but anybody can add a hook.
                sticky = stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX and part != hook.parent
                if status.st_uid != 0 or (status.st_mode & 0o022 and not sticky and not stat.S_ISLNK(status.st_mode)):
                    raise Error(f"the hook {hook} is refused: others than root can write {part}; mend that")
                if stat.S_ISLNK(status.st_mode):
                    waiting.append(part.parent / part.readlink())
    raise Error(f"the hook {hook} is refused: it is behind too many symbolic links")
