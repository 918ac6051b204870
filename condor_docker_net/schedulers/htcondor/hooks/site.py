"""Reads the site's own settings, which our drop-in hides from the starter."""

import subprocess
from collections.abc import Sequence

from ....wire import protocol
from . import ad

_NO = (b"false", b"no", b"off", b"0")


class Site:
    """Looks up knobs in the daemon's copy of the configuration, or without one through condor_config_val."""

    def __init__(self, known: Sequence[bytes] | None) -> None:
        """`known` alternates names and values."""
        self._known = None if known is None else dict(zip(known[::2], known[1::2], strict=True))

    def knob(self, name: bytes) -> bytes:
        return _ask_htcondor(name) if self._known is None else self._known.get(name.upper(), b"")

    def _word(self, ours: bytes) -> bytes:
        return self.knob(b"DOCKER_NET_" + ours).strip(b"\"' \r").lower()

    def runs_on_failure(self) -> bool:
        return self._word(b"ON_FAILURE") == b"run"

    def polices_staging(self) -> bool:
        return self._word(b"STAGING") == b"police" and self._word(b"ENFORCE") not in _NO

    def is_trial(self) -> bool:
        return self._word(b"OPT_IN") in (b"true", b"yes", b"on", b"1")

    def is_disabled(self) -> bool:
        return self._word(b"ENABLE") in _NO

    def leaves_out(self, job_ad: bytes) -> bool:
        """Return whether this job is to run without us. That needs no daemon, so it runs even if that is down."""
        wish = ad.raw_value(job_ad, protocol.OPT_IN.encode()) or b"undefined"
        return (wish.lower() in (b"undefined", b"false") and self.is_trial()) or self.is_disabled()

    def leaves_some_out(self) -> bool:
        return self.is_trial() or self.is_disabled()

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
