"""Stands in for a starter hook of the site's, since our keyword replaces all four."""

import os
import sys

from . import process
from .site import Site


def command(site: Site, kind: bytes, job_ad: bytes) -> list[bytes]:
    """The site's hook of this kind for this job, with its configured arguments; empty if it has none."""
    knob = site.hook(kind, job_ad)
    if not knob:
        return []
    words = site.knob(knob + b"_ARGS") if kind.startswith(b"PREPARE_JOB") else b""
    return [site.knob(knob), *split_arguments(words)]


def split_arguments(text: bytes) -> list[bytes]:
    """HTCondor's argument syntax: single quotes group, and doubled inside a group they stand for one."""
    import re

    words = re.findall(rb"(?:'[^']*'|[^\s'])+", text)
    return [re.sub(rb"'((?:[^']|'')*)'", lambda group: group[1].replace(b"''", b"'"), word) for word in words]


def main(kind: bytes) -> int:
    job_ad = sys.stdin.buffer.read()
    argv = command(Site(), kind, job_ad)
    if argv:
        replay = os.memfd_create("job ad")
        os.write(replay, job_ad)
        os.lseek(replay, 0, os.SEEK_SET)
        os.dup2(replay, 0)
        process.become([*argv, *map(os.fsencode, sys.argv[1:])], process.original_environment())
    return 0
