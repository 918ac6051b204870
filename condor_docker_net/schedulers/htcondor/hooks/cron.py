"""The startd cron job: shows the daemon's health and each job's traffic, and passes condor_reconfig on to it."""

import contextlib
import os
import signal
import subprocess
import sys
import time

from ....kernel.system import read_or_empty
from ....wire import client, protocol
from . import ad
from .site import Site, run_tool

_POLL_SECONDS = 1
_TIMEOUT_SECONDS = 20
# For each ad that we print, the startd tries every ad on every slot. This many tries a second cost it little.
_TRIES = 40_000
_SLOTS_A_POLL = 20
# While we are turned off. A job that needs the plugin requires DockerNetHealthy, or has opted in.
_AS_STOCK = f"""\
DockerNetHealthy = undefined
DockerNetAcceptsJobs = true
DockerNetServes = TARGET.{protocol.OPT_IN} =!= true
"""


class Board:
    """What the startd has been told. It keeps each attribute until that is overwritten."""

    def __init__(self) -> None:
        self.health = self.sums = ""
        self.slots: dict[str, str] = {}  # the longest unchanged comes first
        self.turns = 0  # that jobs have had since the sums
        self.behind = False  # some jobs are waiting for theirs
        self.credit = 0.0  # ads that we may print without need

    def earn(self, slots: int) -> None:
        """Once for each poll."""
        self.credit = min(self.credit, 1) + _TRIES / max(slots, len(self.slots), 1) ** 2

    def node(self, health: str, sums: str, again: bool) -> str:
        sums = sums or _cleared(self.sums)
        urgent = again or health != self.health
        # Where turns are scarce, the sums take one in ten.
        if not urgent and (sums == self.sums or self.credit < (1 if self.turns >= 10 or not self.behind else 2)):
            return ""
        self.health, self.sums, self.credit, self.turns = health, sums, max(self.credit - 1, 0), 0
        return health + sums + _end("", urgent)

    def jobs(self, slots: dict[str, str]) -> str:
        """A job that has gone is cleared at once. Running jobs take turns."""
        order = [*sorted(slots.keys() - self.slots.keys()), *self.slots]
        wanted = {name: slots.get(name) or _cleared(self.slots[name]) for name in order}
        changed = [name for name in order if wanted[name] != self.slots.get(name)]
        gone = [name for name in changed if _job(self.slots.get(name, "")) not in ("", _job(wanted[name]))]
        turns = [name for name in changed if name not in gone][: int(self.credit)]
        self.credit, self.turns = self.credit - len(turns), self.turns + len(turns)
        self.behind = len(gone + turns) < len(changed)
        parts = []
        for name in gone + turns:
            self.slots.pop(name, None)
            self.slots[name] = wanted[name]
            parts.append(f"SlotName = {ad.quote(name)}\n{wanted[name]}{_end(name.partition('@')[0], name in gone)}")
        return "".join(parts)


class Figures:
    """The daemon's work for these grows with the jobs, and few can be shown in a poll. So a large node asks seldom."""

    def __init__(self) -> None:
        self.sums, self.endings, self.polls = "", "", 0
        self.jobs: dict[str, str] = {}

    def refresh(self, endings: str) -> None:
        """Once for each poll. `endings` changes when a job ends, and is empty while the daemon is away."""
        self.polls += 1
        if endings == self.endings and self.polls < len(self.jobs) / _SLOTS_A_POLL:
            return
        texts = [""]
        with contextlib.suppress(client.Unreachable):
            if endings and (reply := client.ask(b"slots", timeout=_TIMEOUT_SECONDS)).word == protocol.OK:
                texts = [argument.decode() for argument in reply.arguments]
        self.sums, self.endings, self.polls = texts[0], endings, 0
        self.jobs = dict(zip(texts[1::2], texts[2::2], strict=True))


def _job(lines: str) -> str:
    """The first line names the job."""
    return lines.partition("\n")[0].partition(" = ")[2].removesuffix("undefined")


def _cleared(lines: str) -> str:
    return "".join(f"{line.partition(' ')[0]} = undefined\n" for line in lines.splitlines())


def _end(tag: str, urgent: bool) -> str:
    """An urgent ad goes to the collector now, instead of at the next UPDATE_INTERVAL."""
    return f"- {tag} update:{str(urgent).lower()}\n"


def _gates() -> str:
    """Our ads override a slot's Requirements. Each fits one usual form, so that a draining slot keeps its `false`."""
    forms = "START", "START && (WithinResourceLimits)", "START && WithinResourceLimits"
    return f"DockerNetRequirements = unparse(Requirements)\n{_end('gate', False)}" + "".join(
        f'SlotMergeConstraint = TARGET.DockerNetRequirements == "{form}"\n'
        f"Requirements = {form} && {protocol.GATE}\n{_end(f'gate{number}', False)}"
        for number, form in enumerate(forms)
    )


def main() -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    print(_gates(), end="", flush=True)  # at once, as the daemon may keep us waiting
    startd = os.getppid()
    board, figures = Board(), Figures()
    reconfigured = True  # a restarted startd has read its configuration too
    runs_on_failure = is_trial = is_disabled = False
    release = read_or_empty(protocol.RELEASE)
    while os.getppid() == startd and read_or_empty(protocol.RELEASE) == release:  # else the startd runs the new one
        problems, version, offers, endings = _ask(reconfigured)
        figures.refresh(endings)
        if reconfigured:
            site = Site(None)
            runs_on_failure, is_trial, is_disabled = site.runs_on_failure(), site.is_trial(), site.is_disabled()
        health = f"DockerNetOptIn = {is_trial}\nDockerNetEnabled = {not is_disabled}\n"
        health += _health(problems, version, runs_on_failure) + _AS_STOCK * is_disabled + offers
        has_changed = health != board.health
        board.earn(len(figures.jobs))
        sys.stdout.write(board.node(health, figures.sums, reconfigured) + board.jobs(figures.jobs))
        sys.stdout.flush()
        if has_changed:
            _update_collector()
        reconfigured = signal.sigtimedwait({signal.SIGHUP}, _POLL_SECONDS) is not None
    return 0


def _update_collector() -> None:
    """Make the startd send its slot ads now. If it refuses, they go at its next UPDATE_INTERVAL.

    From HTCondor 23.7 on, `update:true` sends only the startd's own ad. 24.0.21, 25.0.11 and 25.11 mend that.
    """
    update = f"DockerNetHealthTime = {int(time.time())}\n\n".encode()
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        run_tool([b"condor_update_machine_ad"], update, timeout=_TIMEOUT_SECONDS)


def _ask(reconfigured: bool) -> list[str]:
    try:
        if reconfigured:
            client.ask(b"reload", timeout=_TIMEOUT_SECONDS)
        reply = client.ask(b"machine", timeout=_TIMEOUT_SECONDS)
        if reply.word == protocol.OK:
            return [argument.decode() for argument in reply.arguments]
        problem = reply.text
    except client.Unreachable as error:
        problem = str(error)
    return [problem, "", "", ""]


def _health(problems: str, version: str, runs_on_failure: bool) -> str:
    return (
        f"DockerNetHealthy = {not problems}\n"
        f"DockerNetProblems = {ad.quote(problems[:2000])}\n"
        f"DockerNetAcceptsJobs = {runs_on_failure or not problems}\n"
        f"DockerNetVersion = {ad.quote(version) if version else 'undefined'}\n"
    )
