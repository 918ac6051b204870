"""`setup`, `setup --remove` and `doctor` on a host of a Grid Engine cluster."""

from collections.abc import Iterator

from ... import paths
from ...errors import Error
from ...settings import config
from . import qconf, removal, setup
from .checks import examine as examine
from .setup import pending as pending
from .setup import refresh as refresh


def is_meant(chosen: str | None) -> bool:
    """Return whether this is the scheduler to work on. `chosen` is the one that the admin has named, if any."""
    is_set_up = config.scheduler() == setup.NAME
    if is_set_up and chosen == config.HTCONDOR:
        raise Error("this host is set up for Grid Engine; run condor_docker_net setup --remove first")
    if chosen:
        return chosen == setup.NAME
    return is_set_up or (qconf.is_installed() and not config.is_installed())


def run(roles: set[str], *, remove: bool, dry_run: bool, timeout: float | None) -> Iterator[str]:
    if config.scheduler() != setup.NAME and paths.LIBEXEC.exists():
        raise Error("this host is set up for HTCondor; run condor_docker_net setup --scheduler htcondor --remove first")
    if remove:
        return removal.preview(roles) if dry_run else removal.apply(roles, timeout)
    return setup.preview(roles) if dry_run else setup.apply(roles)
