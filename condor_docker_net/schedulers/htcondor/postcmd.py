"""Installs our finish hook as the job's PostCmd, so that it runs after the job.

HOOK_JOB_EXIT would be the natural choice, but from HTCondor 25.4 it makes the starter exit in the middle of
output transfer. From 25.11 PostCmd needs a knob that would also let users' own PreCmd and PostCmd run on the
host, so the drop-in allows it only for ads that passed through here.
"""

from typing import Any

import classad2

from ...paths import LIBEXEC
from ...settings import ads
from ...settings.config import Config

ALLOW_KNOB = "STARTER_ALLOW_JOB_PRE_AND_POST_CMD"
PREPARED = "DockerNetPrepared"
_KNOB_SINCE = (25, 11)
_PRE_NAMES = ["Pre" + part for part in ("Cmd", "Args", "Arguments", "Env", "Environment")]
_PRE_NAMES += ["SuccessPreExit" + part for part in ("Code", "Signal", "BySignal")]
# A PostCmd that cannot be executed holds the finished job. /bin/sh is there even if we have been removed.
_SHELL = "/bin/sh"
_SCRIPT = f'test -x {LIBEXEC}/finish && exec {LIBEXEC}/finish "$@"; exec "$@"'


def site_allows(config: Config, slot: Any, ad: Any) -> bool:
    if not (policy := config.site.get(ALLOW_KNOB)):
        return config.version < _KNOB_SINCE
    try:
        return ads.evaluate(policy, slot, ad) in (True, 1)
    except classad2.ClassAdException:
        return False


def changes(ad: Any, allowed: bool) -> tuple[str, list[str]]:
    """Return the lines for the starter's job ad, and the gaps that the user's own PreCmd and PostCmd cause."""
    own = ads.literal(ad, "PostCmd", str) if allowed else None
    cleared = [] if allowed else [*_PRE_NAMES]
    if own:
        # As in the starter, a relative command is in the scratch directory.
        where = "" if own.startswith("/") else "$_CONDOR_SCRATCH_DIR/"
        script = f'command={where}$1; shift; set -- "$command" "$@"; {_SCRIPT}'
        old_style = (ads.literal(ad, "PostArgs", str) or "").split()
        theirs = ads.literal(ad, "PostArguments", str) or _arguments(*old_style)
        arguments = f"{_arguments('-c', script, 'sh', own)} {theirs} "
    else:
        cleared += [name.replace("Pre", "Post") for name in _PRE_NAMES]
        arguments = _arguments("-c", _SCRIPT)
    # Clear with undefined: HTCondor 23 would execute an empty string.
    lines = [f"{name} = undefined" for name in cleared]
    ours = classad2.ClassAd({"PostCmd": _SHELL, "PostArguments": arguments.replace("\n", " "), PREPARED: True})
    outside = [name for name in ("PreCmd", "PostCmd") if allowed and name in ad]
    gaps = [f"{name} runs outside the job's namespace and is not counted" for name in outside]
    if "PostCmd" in outside and not own:
        gaps[-1] = "PostCmd was not run: it is not a plain string"
    return "\n".join([*lines, ours.printOld()]), gaps


def _arguments(*words: str) -> str:
    return " ".join("'" + word.replace("'", "''") + "'" for word in words)
