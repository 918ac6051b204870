"""Tables for people."""

from collections.abc import Mapping, Sequence
from typing import Any

_TEXTS = {"OWNER": "Owner", "SLOT": "Slot", "MODE": "NetworkMode", "ADDRESS": "NetworkAddress"}
_SIZES = {
    "NET IN": "NetworkIn",
    "NET OUT": "NetworkOut",
    "READ": "BlkioReadBytes",
    "WRITTEN": "BlkioWriteBytes",
    "PEAK MEM": "MemoryPeakBytes",
}


def size(count: int | None) -> str:
    if count is None:
        return "-"
    value = float(count)
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if value < 999.95:
            return f"{count} B" if unit == "B" else f"{value:.1f} {unit}"
        value /= 1000
    return f"{value:.1f} PB"


def _text(value: str | None) -> str:
    """Ads are their owners' text, and must not drive the admin's terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in value or "-")


def of_jobs(jobs: Sequence[Mapping[str, Any]]) -> str:
    if not jobs:
        return "no jobs are running"
    rows = [["JOB", *_TEXTS, *_SIZES]]
    notes = []
    for job in sorted(jobs, key=lambda job: (job["ClusterId"], job["ProcId"])):
        name = f"{job['ClusterId']}.{job['ProcId']}"
        rows.append(
            [
                name,
                *(_text(job[key]) for key in _TEXTS.values()),
                *(size(job[key]) for key in _SIZES.values()),
            ]
        )
        if job["DockerNetGaps"]:
            notes.append(f"{name}: {_text(job['DockerNetGaps'])}")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = "<" * (1 + len(_TEXTS)) + ">" * len(_SIZES)
    lines = ["  ".join(map("{:{}{}}".format, row, aligns, widths)) for row in rows]
    return "\n".join([*lines, *notes])
