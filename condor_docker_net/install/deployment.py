"""The steps of `setup` that are the same under every scheduler: writing the files, and starting the daemon."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from .. import __version__, paths
from ..errors import Error
from ..kernel.system import CAPABILITY, locking, replace_file, run_program
from ..wire import client
from . import files, neighbours, node_drain
from .files import File, Host

RESTART_SECONDS = 120
NOTHING_TO_DO = "nothing to do"


def turn(*, wait: bool) -> contextlib.AbstractContextManager[bool]:
    """Keep `setup` and the daemon from changing the same files at once. Yields whether we have our turn."""
    paths.RUNTIME.mkdir(0o755, exist_ok=True)
    return locking(paths.SETUP_LOCK, wait=wait)


def preview(planned: list[File]) -> Iterator[str]:
    for file in planned:
        yield f"==> {file.path} <==" + ("" if file.is_code else f"\n{file.content.decode()}")


def is_current(file: File) -> bool:
    try:
        if file.capability and CAPABILITY not in os.listxattr(file.path):
            return False
        return file.path.read_bytes() == file.content and file.path.stat().st_mode & 0o777 == file.mode
    except OSError:
        return False


def changes(planned: list[File]) -> tuple[list[File], dict[Path, bytes | None]]:
    """Return the files that must be written, and what each holds now."""
    changed = [file for file in planned if not is_current(file)]
    return changed, {file.path: file.path.read_bytes() if file.path.exists() else None for file in changed}


def pending_files(planned: list[File]) -> Iterator[str]:
    changed = [file for file in planned if not is_current(file)]
    yield from (f"write {file.path}" for file in changed if not file.is_code)
    if any(file.is_code for file in changed):
        yield f"install the hooks in {paths.LIBEXEC}"


def pending_for_daemon(this: Host) -> Iterator[str]:
    yield from (f"reload {each.name}" for each in neighbours.due())
    if this.has_systemd:
        if _hiding_units(this):
            yield "change over to the package's units"
        states = run_program("systemctl", "show", "--value", "-p", "ActiveState,UnitFileState", *files.UNITS).split()
        if sorted(states) != sorted(["active", "enabled"] * len(files.UNITS)):
            yield f"enable and start {files.SERVICE}"
            return  # a question would start it
    if running_version() not in (None, __version__):
        yield "restart the daemon"


def _hiding_units(this: Host) -> list[Path]:
    """Return the units from an installation with pip, which would hide the package's."""
    return [file.path for file in files.units(this.program) if this.has_packaged_units and file.path.exists()]


def write(changed: list[File]) -> Iterator[str]:
    neighbours.note_due([file.path for file in changed])
    for file in changed:
        file.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            replace_file(file.path, file.content, file.mode, capability=file.capability)
        except OSError as error:
            if not file.capability:
                raise
            yield f"cannot give {file.path} its capability: {error.strerror}"  # the daemon finds another way in
        if not file.is_code:
            yield f"wrote {file.path}"


def finish_hooks(this: Host, changed: list[File], before: dict[Path, bytes | None]) -> Iterator[str]:
    if any(file.is_code for file in changed):
        _compile(this, before.get(files.RELEASE))
        yield f"installed the hooks in {paths.LIBEXEC}"
    if loss := files.compiled_launcher()[1]:
        yield loss


def _compile(this: Host, replaced: bytes | None) -> None:
    """Also delete older releases. The one that was just replaced stays, for the hooks that are running."""
    current = files.code_folder(files.RELEASE.read_text())
    # Users cannot write the bytecode, and would compile the hooks anew for every job.
    run_program(this.python, "-Im", "compileall", "-qf", str(current))
    if replaced:
        for folder in set(files.CODE.iterdir()) - {current, files.code_folder(replaced.decode(errors="replace"))}:
            shutil.rmtree(folder)


def start_daemon(this: Host, changed: list[File]) -> Iterator[str]:
    yield from neighbours.reload_due()
    if this.has_systemd:
        if own := _hiding_units(this):
            for path in own:
                path.unlink()
            run_program("systemctl", "reenable", *files.UNITS, timeout=300)
            run_program("systemctl", "try-restart", files.SERVICE, timeout=300)
            yield "changed over to the package's units"
        elif any(file.path.parent == files.UNIT_DIRECTORY for file in changed):
            run_program("systemctl", "daemon-reload", timeout=300)
        run_program("systemctl", "enable", "--no-reload", "--now", *files.UNITS, timeout=300)


def running_version() -> str | None:
    try:
        return client.ask(b"health", timeout=RESTART_SECONDS).arguments[-1].decode()
    except client.Unreachable:
        return None


def renew_daemon(*, restart: bool) -> Iterator[str]:
    """Returns when a daemon with this code and this configuration answers."""
    if not (running := running_version()):
        return  # the scheduler will start it
    with contextlib.suppress(client.Unreachable):  # it has just died, and its successor is as good
        if running == __version__ and not restart:
            client.ask(b"reload", timeout=RESTART_SECONDS)
            return
        client.ask(b"restart")
    time.sleep(0.2)  # for it to stop
    if not node_drain.wait(lambda: running_version() == __version__, RESTART_SECONDS):
        raise Error(f"version {__version__} of the daemon has not started; jobs carry on; see its log and doctor")
    yield f"restarted the daemon, which was version {running}"
