"""The startd cron job: shows the daemon's health in the machine ad, and passes condor_reconfig on to it."""

import os
import signal
import sys

from . import ad, client, protocol
from .site import Site

_POLL_SECONDS = 1
_TIMEOUT_SECONDS = 20


def main() -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    startd = os.getppid()
    shown = ""
    reconfigured = True  # a restarted startd has read its configuration too
    runs_on_failure = None
    while os.getppid() == startd:
        try:
            if reconfigured:
                client.ask(b"reload", timeout=_TIMEOUT_SECONDS)
            reply = client.ask(b"health", timeout=_TIMEOUT_SECONDS)
            problems, version = reply.arguments[:2] if reply.word == protocol.OK else (reply.arguments[0], b"")
        except client.Unreachable as error:
            problems, version = str(error).encode(), b""
        if reconfigured or runs_on_failure is None:
            runs_on_failure = Site().runs_on_failure()
        text = _machine_ad(problems.decode(), version.decode(), runs_on_failure)
        if text != shown or reconfigured:
            # "update:true" sends the ad to the collector now, instead of at the next UPDATE_INTERVAL.
            sys.stdout.write(text + "- update:true\n")
            sys.stdout.flush()
            shown = text
        reconfigured = signal.sigtimedwait({signal.SIGHUP}, _POLL_SECONDS) is not None
    return 0


def _machine_ad(problems: str, version: str, runs_on_failure: bool) -> str:
    return (
        f"DockerNetHealthy = {not problems}\n"
        f"DockerNetProblems = {ad.quote(problems[:2000])}\n"
        f"DockerNetAcceptsJobs = {runs_on_failure or not problems}\n"
        f"DockerNetVersion = {ad.quote(version) if version else 'undefined'}\n"
    )
