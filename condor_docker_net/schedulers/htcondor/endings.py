"""Notices when runs keep ending without our finish step, as they would if HTCondor no longer ran a PostCmd."""

from ...core import Node

IN_A_ROW = 5  # a few are normal: the starter skips the step for a job that it holds, and so does one that is killed


class Endings:
    def __init__(self, node: Node) -> None:
        self._warnings, self._missed = node.warnings, 0

    def note(self, *, had_finish_step: bool) -> None:
        self._missed = 0 if had_finish_step else self._missed + 1
        warning = (
            f"the last {IN_A_ROW} or more runs ended without our finish step, so their final totals are in "
            "condor_qacct but not in their ads; unless their starters were killed or held them, "
            "this HTCondor does not run our PostCmd"
        )
        self._warnings.set("finish step", warning if self._missed >= IN_A_ROW else None)
