"""Formats sizes, durations and tables for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

_TEXTS = {"OWNER": "Owner", "SLOT": "Slot", "MODE": "NetworkMode", "ADDRESS": "NetworkAddress"}
TOTALS = {"NET IN": "NetworkIn", "NET OUT": "NetworkOut", "READ": "BlkioReadBytes", "WRITTEN": "BlkioWriteBytes"}
_SIZES = TOTALS | {"PEAK MEM": "MemoryPeakBytes"}


def size(count: float | None) -> str:
    if count is None:
        return "-"
    value = float(count)
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if value < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{value:.1f} {unit}"
        value /= 1000
    return f"{value:.1f} PB"


def text(value: str | None) -> str:
    """Replace control characters with ?, so that text from a job ad cannot drive the admin's terminal."""
    if value and value.isprintable():
        return value
    return "".join(letter if letter.isprintable() else "?" for letter in value or "-")


def rate(bytes_a_second: float | None) -> str:
    return "-" if bytes_a_second is None else size(bytes_a_second) + "/s"


def duration(seconds: float | None) -> str:
    """Format seconds as DAYS+HH:MM:SS, as condor_q does."""
    if seconds is None:
        return "-"
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 1440}+{minutes // 60 % 24:02}:{minutes % 60:02}:{second:02}"


def aligned(rows: Sequence[Sequence[str]], left: int) -> str:
    """Lay rows out as a table, with the first `left` columns aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = "<" * left + ">" * (len(widths) - left)
    return "\n".join("  ".join(map("{:{}{}}".format, row, aligns, widths)).rstrip() for row in rows)


def of_jobs(jobs: Sequence[Mapping[str, Any]]) -> str:
    if not jobs:
        return "no jobs are running"
    rows = [["JOB", *_TEXTS, *_SIZES]]
    notes = []
    for job in sorted(jobs, key=lambda job: (job["ClusterId"], job["ProcId"])):
        name = f"{job['ClusterId']}.{job['ProcId']}"
        rows.append([name, *(text(job[key]) for key in _TEXTS.values()), *(size(job[key]) for key in _SIZES.values())])
        if "AdoptedCpuSeconds" in job:  # its share of the row above
            shares = (size(job.get("Adopted" + key)) for key in _SIZES.values())
            rows.append(["", "adopted:", f"{job['AdoptedCpuSeconds']:.1f} s of CPU", "", "", *shares])
        if job["DockerNetGaps"]:
            notes.append(f"{name}: {text(job['DockerNetGaps'])}")
    return "\n".join([aligned(rows, left=1 + len(_TEXTS)), *notes])
