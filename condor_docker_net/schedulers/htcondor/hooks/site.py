"""Reads the site's own settings, which our drop-in hides from the starter."""

import subprocess
from collections.abc import Sequence

from ....wire import protocol
from . import ad


class Site:
    """Looks up knobs in the daemon's copy of the configuration, or without one through condor_config_val."""

    def __init__(self, known: Sequence[bytes] | None) -> None:
        """`known` alternates names and values."""
        self._known = None if known is None else dict(zip(known[::2], known[1::2], strict=True))

    def knob(self, name: bytes) -> bytes:
        return _ask_htcondor(name) if self._known is None else self._known.get(name.upper(), b"")

    def runs_on_failure(self) -> bool:
        return self.knob(b"DOCKER_NET_ON_FAILURE").strip(b"\"' \r").lower() == b"run"

    def polices_staging(self) -> bool:
        return self.knob(b"DOCKER_NET_STAGING").strip(b"\"' \r").lower() == b"police"

    def is_trial(self) -> bool:
        return self.knob(b"DOCKER_NET_OPT_IN").strip(b"\"' \r").lower() in (b"true", b"yes", b"on", b"1")

    def leaves_out(self, job_ad: bytes) -> bool:
        """Return whether a trial skips this job. It needs no daemon, so such a job runs even if that is down."""
        wish = ad.raw_value(job_ad, protocol.OPT_IN.encode()) or b"undefined"
        return wish.lower() in (b"undefined", b"false") and self.is_trial()

    def hook(self, kind: bytes, job_ad: bytes) -> bytes:
        """Return the knob that names the hook that the starter would have chosen for this job, or b"" for none."""
        keyword = self.knob(b"STARTER_JOB_HOOK_KEYWORD")
        if not keyword:
            wanted = (ad.raw_value(job_ad, b"HookKeyword") or b"").strip(b'"')
            if wanted and not wanted.replace(b"_", b"").isalnum():
                return b""
            keyword = wanted or self.knob(b"STARTER_DEFAULT_JOB_HOOK_KEYWORD")
        name = keyword + b"_HOOK_" + kind
        return name if keyword and self.knob(name) else b""


def run_tool(argv: Sequence[bytes], stdin: bytes = b"", timeout: float | None = None) -> bytes:
    """Run one of HTCondor's tools, and return its output, or nothing if it fails."""
    # Not the caller's environment: in the wrapper that is the job's, and could name another configuration.
    environment = {protocol.SITE_VIEW: "true"}
    with open(protocol.LIBEXEC + "/htcondor.env") as file:
        environment.update(line.rstrip("\n").partition("=")[::2] for line in file)
    done = subprocess.run(argv, env=environment, input=stdin, capture_output=True, timeout=timeout)
    return b"" if done.returncode else done.stdout.strip()


def _ask_htcondor(name: bytes) -> bytes:
    return run_tool([b"condor_config_val", b"-subsystem", b"STARTER", name])
