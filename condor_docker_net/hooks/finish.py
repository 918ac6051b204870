"""PostCmd: has the final totals read, and keeps the starter waiting until they are on their way."""

import sys

from . import client, process

_PATIENCE_SECONDS = 20
_TIMEOUT_SECONDS = 120


def main() -> int:
    try:
        client.ask(b"finish", patience=_PATIENCE_SECONDS, timeout=_TIMEOUT_SECONDS)
    except client.Unreachable as error:
        # The counters outlive the job: the daemon reads them for the ledger when it is back.
        process.complain(str(error))
    if sys.argv[1:]:  # the job's own PostCmd
        process.become([process.to_bytes(word) for word in sys.argv[1:]], process.original_environment())
    return 0
