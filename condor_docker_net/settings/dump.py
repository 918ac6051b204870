"""Prints HTCondor's configuration as JSON, with and without our drop-ins.

This is a process of its own because the bindings exit on a syntax error in any configuration file.
"""

import json
import os
import sys

from ..wire.protocol import SITE_VIEW


def main() -> None:
    os.environ[SITE_VIEW] = "true"
    import htcondor2

    site = dict(htcondor2.param.items())
    del os.environ[SITE_VIEW]
    htcondor2.reload_config()
    json.dump([site, dict(htcondor2.param.items())], sys.stdout, default=str)


if __name__ == "__main__":
    main()
