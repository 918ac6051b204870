"""Restarts an idle startd, which reads its resources only as it starts."""

from collections.abc import Callable

from ..errors import Error
from ..kernel.processes import daemons
from ..kernel.system import run_program
from ..schedulers.htcondor.collector import Ad
from ..settings.config import Config
from . import live_daemons, node_drain

RESTARTED = "restarted the idle startd, so that it offers its new resources"


def if_due(config: Config, is_due: Callable[[Ad], object]) -> str:
    """Restart the startd if `is_due` holds for its ad. Return a line for the admin, or nothing if all stays as it is.

    With jobs running, a restart would drain the node, so that is left to the admin. After a reconfig the startd probes
    its starter and Docker, and answers nobody meanwhile, so we keep trying.
    """
    outcome = ""

    def is_settled() -> bool:
        nonlocal outcome
        try:
            outcome = _try(config, is_due)
        except Error as error:
            command = " ".join(live_daemons.RESTART)
            outcome = f"warning: the startd may not offer our resources until you run `{command}` ({error})"
            return False
        return True

    node_drain.wait(is_settled)
    return outcome


def _try(config: Config, is_due: Callable[[Ad], object]) -> str:
    if not _is_idle():
        return ""
    if not (ad := live_daemons.startds_ad(config)):
        raise Error("it does not show its ad")
    if not is_due(ad) or not _is_idle():  # a job may have begun while we asked
        return ""
    run_program(*live_daemons.RESTART)
    return RESTARTED


def _is_idle() -> bool:
    return bool(daemons("condor_startd")) and not node_drain.jobs()
