"""`condor_docker_net ingest`."""

import argparse
import json

from ..condor import config
from ..ingest import service
from .options import complain


def run(options: argparse.Namespace) -> int:
    if options.follow:
        service.follow()
    plan = service.plan(config.load())
    records, aside = 0, []
    for outcome in service.backfill(plan, options.files) if options.files else service.once(plan):
        records += outcome.records
        aside += outcome.set_aside
        for message in outcome.set_aside:
            complain(options, message)
    print(json.dumps({"records": records, "set_aside": aside}) if options.json else f"took in {records} new records")
    return int(bool(aside and options.files))
