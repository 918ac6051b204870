"""Keeps node.conf current: the part of our configuration that depends on the host and on the site's knobs.

The drop-in is the same on all nodes, and includes that file. So the daemon can follow a change of a knob, or finish an
installation, without touching a file that configuration management owns.
"""

import hashlib
import re

from ... import paths
from ...settings import knobs
from ...settings.config import Config
from ...wire.protocol import SITE_HOOKS

MADE_FOR = "CONDOR_DOCKER_NET_MADE_FOR"  # the digest in node.conf; the drop-in of an earlier release does not set it
# This file exists during a refresh, so that the next daemon finishes one that was cut short.
UNFINISHED = paths.RELOAD_DUE / "HTCondor"
_INPUTS = re.compile(
    rf"DOCKER_NET_(ENTER|NODE_BANDWIDTH|NODE_LIMIT|DEVICE_\w+)|MACHINE_RESOURCE_\w+|\w+_HOOK_({'|'.join(SITE_HOOKS)})"
)


def digest(config: Config) -> str:
    """Return a digest of the knobs on which the files that `setup` writes depend."""
    return hashlib.sha256(repr(sorted(config.matching(_INPUTS).items())).encode()).hexdigest()[:16]


def is_stale(config: Config) -> bool:
    if (made_for := config.effective.get(MADE_FOR)) is None:
        return False
    return (made_for != digest(config) or UNFINISHED.exists()) and not knobs.read(config.site)[1]
