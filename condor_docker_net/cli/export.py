"""`condor_docker_net export`."""

import argparse
import json
import os
import sys
from typing import Any

from ..accounting import adstash, exports, gridengine, sources
from ..accounting.queries import Query, Selection
from ..condor import lookup, places
from ..errors import Error
from . import qacct
from .options import complain, period


def run(options: argparse.Namespace) -> int:
    if options.format == "gridengine":
        return _export_gridengine(options)
    if options.begin or options.end or options.days:
        options.usage_error("-b, -e and -d need --format gridengine")
    if options.format == "adstash":
        return _export_adstash(options)
    target = options.target or lookup.path("DOCKER_NET_EXPORT_DIR", places.LOCAL_EXPORTS)
    if not target.is_dir():
        raise Error(f"{target} is not a folder; make or mount it, or name another")
    own = ("DOCKER_NET_LEDGER", places.NODE_LEDGER), ("DOCKER_NET_AP_LEDGER", places.AP_LEDGER)
    paths = [options.file] if options.file else [path for knob in own if os.path.exists(path := lookup.path(*knob))]
    if not paths:
        raise Error("this host has no ledger that you may read; run this as root, or name one with -f")
    done = []
    for path in paths:
        if not (source := sources.open_ledger(path)):
            raise Error(f"{path} is not a ledger")
        folder, count = exports.export(source, target)
        done.append({"ledger": str(path), "folder": str(folder), "records": count})
        if not options.json:
            print(f"wrote {count} new records of {path} to {folder}")
    if options.json:
        print(json.dumps(done, indent=2))
    return 0


def _export_adstash(options: argparse.Namespace) -> int:
    from ..condor import config, knobs

    classes = knobs.read(config.load().site)[0].class_networks if config.is_installed() else {}
    text = json.dumps(adstash.field_properties(classes), indent=2) + "\n"
    options.target.write_text(text) if options.target else sys.stdout.write(text)
    return 0


def _export_gridengine(options: argparse.Namespace) -> int:
    try:
        begin, end = period(options)
    except ValueError as error:
        options.usage_error(str(error))
    if options.json:
        options.usage_error("--json needs --format native")
    target = options.target / "accounting" if options.target and options.target.is_dir() else options.target
    source = options.file or qacct.default_source()
    if target and target.exists() and target.samefile(source):
        raise Error(f"{target} is the ledger itself; name another file")

    def write(file: Any) -> None:
        with sources.opened(source, None, lambda message: complain(options, message)) as database:
            file.write(gridengine.HEADER.encode())
            for one in Query(database, Selection(begin=begin, end=end)).runs():
                file.write(gridengine.line(one).encode())

    try:
        if not target or str(target) == "-":
            write(sys.stdout.buffer)
            sys.stdout.buffer.flush()
        elif target.exists() and not target.is_file():  # a pipe or a device must not be replaced
            with open(target, "wb") as file:
                write(file)
        else:
            with exports.replacing(target.resolve()) as file:
                write(file)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        raise Error(f"cannot write {target or 'the output'}: {error.strerror}") from None
    return 0
