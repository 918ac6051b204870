"""Prints HTCondor's configuration as JSON, with and without our drop-ins.

This is a process of its own because the bindings exit on a syntax error in any configuration file.
"""

import json
import os
import sys
from typing import Any

from ..wire.protocol import SITE_VIEW

_SCRATCH = "CONDOR_DOCKER_NET_SCRATCH"


def _texts(param: Any) -> dict[str, str]:
    """Expand each knob through one that has no type. The 24.0 and 25.0 bindings exit if a number is an expression."""
    texts = {}
    for name in [*iter(param)]:
        param[_SCRATCH] = f"$({name})"
        texts[name] = param.get(_SCRATCH, "")
    del param[_SCRATCH]
    return texts


def main() -> None:
    os.environ[SITE_VIEW] = "true"
    import htcondor2

    site = _texts(htcondor2.param)
    del os.environ[SITE_VIEW]
    htcondor2.reload_config()
    json.dump([site, _texts(htcondor2.param)], sys.stdout)


if __name__ == "__main__":
    main()
