"""What `setup` and `doctor` do for the access point's ledger."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .. import paths
from ..access_point import service, spool
from ..accounting.accounts import Accounts
from ..errors import Error
from ..kernel.system import run_program
from ..settings.config import Config, load_htcondors
from .dropins import INGEST_DAEMON

_LATE_SECONDS = 120


def missing_folders(config: Config) -> list[Path]:
    this = service.plan(config)
    local = [this.shared] if this.shared == paths.LOCAL_EXPORTS else []
    return [folder for folder in (this.spool / paths.EPOCHS, this.ledger.parent, *local) if not folder.exists()]


def make_folders(config: Config) -> Iterator[str]:
    """Create the missing ledger and epoch folders for the owner of SPOOL. Existing folders are left as they are."""
    this = service.plan(config)
    if not this.spool.is_dir():
        raise Error(f"SPOOL = {this.spool} is not a folder; make it, for HTCondor's user, and run setup again")
    owner = this.spool.stat()
    for folder in missing_folders(config):
        folder.mkdir(mode=0o755, parents=True)
        os.chown(folder, owner.st_uid, owner.st_gid)
        yield f"made {folder}"
    if (status := this.ledger.parent.stat()).st_uid != owner.st_uid and not status.st_mode & 0o020:
        raise Error(
            f"HTCondor's user cannot write to {this.ledger.parent}; "
            "give that folder to it, or have DOCKER_NET_AP_LEDGER name a file in a new one"
        )


def finish_installation() -> None:
    """Make the folders where the drop-in has come without `setup`. The schedd looks for its own only at a reconfig."""
    with suppress(Error, OSError):  # ingest will name what is wrong
        if os.geteuid() == 0 and not paths.AP_LEDGER.parent.exists() and list(make_folders(load_htcondors())):
            run_program("condor_reconfig", "-schedd")


def problems(config: Config) -> Iterator[str]:
    this = service.plan(config)
    log = Path(config.effective.get("LOG", ""), service.LOG_NAME)
    if INGEST_DAEMON not in config.effective.get("DAEMON_LIST", ""):
        yield "DAEMON_LIST is set after our drop-in and undoes it; set it in an earlier file"
    if not this.epochs or not this.epochs.is_dir():
        yield "JOB_EPOCH_HISTORY_DIR is not a folder, so no run reaches the ledger; run condor_docker_net setup"
    elif this.owns_epochs and (late := sum(map(_is_late, this.epochs.glob("*job.runs.*")))):
        yield f"{late} files wait in {this.epochs}; start HTCondor, or see {log} and the MasterLog"
    with suppress(FileNotFoundError):
        yield from service.problems_file(config).read_text().splitlines()


def _is_late(path: Path) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - path.stat().st_mtime > _LATE_SECONDS
    return False


def warnings(config: Config) -> Iterator[str]:
    this = service.plan(config)
    if this.epochs and (aside := sorted((this.epochs / spool.SET_ASIDE).glob("*"))):
        others = f" and {len(aside) - 1} more files were" if aside[1:] else " was"
        yield f"{str(aside[0])!r}{others} set aside; {service.LOG_NAME} says why; delete what you have looked at"
    if this.ledger.exists():
        for path, problem in Accounts(this.ledger).set_aside()[:10]:
            yield f"{str(path)!r} is set aside: {problem}; delete it, and its ledger will export it again"
