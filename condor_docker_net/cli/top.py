"""Runs `condor_docker_net top`."""

import argparse
import contextlib
import gc
import os
import signal
import sys

from . import top_cells, watch
from .accounts import TOP_KEYS
from .options import complain


def run(options: argparse.Namespace) -> int:
    watcher = watch.Watcher(options.pool, list(dict.fromkeys(TOP_KEYS[key] for key in options.by or ())), options.only)
    gc.set_threshold(100_000)  # a large pool's rows would set off many collections, which find nothing
    watcher.look()
    if options.json:
        from . import runs

        has_nodes = options.nodes or options.by  # a plain list stays a list of jobs, for the programs that read it
        runs.print_json(row.ad for row in watcher.rows(options.sort) if has_nodes or not row.is_node)
        complain(options, *watcher.notes * (options.pool is not None))
    elif options.once or not sys.stdout.isatty() or os.environ.get("TERM", "").lower() in ("dumb", "unknown"):
        print(top_cells.listing(watcher, options.sort))
    else:
        from . import top_screen

        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is put back
        with contextlib.suppress(KeyboardInterrupt):
            top_screen.follow(watcher, options.sort, options.interval or (2 if options.pool is None else 10))
    return 0
