"""Runs `condor_docker_net export`, in the native, Grid Engine or adstash format."""

import argparse
import json
import os
import sys
from typing import Any

from .. import attributes, paths
from ..accounting import exports, gridengine, sources
from ..accounting.queries import Query, Selection
from ..errors import Error
from ..kernel.system import replacing
from ..settings import config
from . import qacct
from .options import complain, period


def run(options: argparse.Namespace) -> int:
    if options.format == "gridengine":
        return _export_gridengine(options)
    if options.begin or options.end or options.days:
        options.usage_error("-b, -e and -d need --format gridengine")
    if options.format == "adstash":
        return _export_adstash(options)
    target = options.target or config.look_up_path("DOCKER_NET_EXPORT_DIR", paths.LOCAL_EXPORTS)
    if not target.is_dir():
        raise Error(f"{target} is not a folder; make or mount it, or name another")
    own = map(config.look_up_path, ("DOCKER_NET_LEDGER", "DOCKER_NET_AP_LEDGER"), (paths.NODE_LEDGER, paths.AP_LEDGER))
    ledgers = [options.file] if options.file else [path for path in own if os.path.exists(path)]
    if not ledgers:
        raise Error("this host has no ledger that you may read; run this as root, or name one with -f")
    done = []
    for path in ledgers:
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
    from ..settings import knobs

    classes = knobs.read(config.load().site)[0].class_networks if config.exists() else {}
    text = json.dumps(attributes.adstash_properties(classes), indent=2) + "\n"
    options.target.write_text(text) if options.target else sys.stdout.write(text)
    return 0


def _export_gridengine(options: argparse.Namespace) -> int:
    begin, end = period(options)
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
        else:
            is_special = target.exists() and not target.is_file()  # a pipe or a device must not be replaced
            whole = replacing(target.resolve(), 0o644, durably=True, shared=True)
            with open(target, "wb") if is_special else whole as file:
                write(file)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        raise Error(f"cannot write {target or 'the output'}: {error.strerror}") from None
    return 0
