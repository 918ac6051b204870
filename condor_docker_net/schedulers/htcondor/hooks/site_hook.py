"""Runs the site's own starter hooks, because our hook keyword replaces all four kinds."""

import re

from ....wire import protocol
from ....wire.steps import Step, complain, step
from .launch import Launch
from .site import Site


def role_of(kind: str) -> str:
    return "site-" + kind.lower().replace("_", "-")


def command(site: Site, kind: bytes, job_ad: bytes) -> list[bytes]:
    """Return the command line of the site's hook of this kind for this job, or [] if there is none."""
    knob = site.hook(kind, job_ad)
    if not knob:
        return []
    words = site.knob(knob + b"_ARGS") if kind.startswith(b"PREPARE_JOB") else b""
    return [site.knob(knob), *split_arguments(words)]


def split_arguments(text: bytes) -> list[bytes]:
    """Split arguments in HTCondor's syntax: single quotes group, and two inside a group stand for one."""
    words = re.findall(rb"(?:'[^']*'|[^\s'])+", text)
    return [re.sub(rb"'((?:[^']|'')*)'", lambda group: group[1].replace(b"''", b"'"), word) for word in words]


async def plan(launch: Launch) -> list[Step]:
    if launch["stage"] == b"failed":
        return [complain(launch.failure), step("exit", 1)]
    if "stdin" not in launch:
        return [step("read", "stdin")]
    kind = next(kind for kind in protocol.SITE_HOOKS if role_of(kind).encode() == launch["role"])
    if argv := command(launch.site, kind.encode(), launch["stdin"]):
        return [step("input", launch["stdin"]), step("exec", *argv)]
    return [step("exit", 0)]
