"""The one table of what we put into ads."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase, translate

from ..values import OUTSIDE, Job, Policy, Record, Usage

Value = int | float | str | None

# An access point without our drop-in accepts only names that begin like this.
FALLBACK_PREFIX = "Chirp"
ACCESS_POINT_MARK = "DockerNetAccessPoint"
HOLD_REASON = "DockerNetHoldReason"
RUN_START = "DockerNetRunStart"
HOST_PORT_SUFFIX = "_HostPort"
_CUMULATIVE = "Cumulative"
_MAX_TEXT = 800  # chirp refuses a value beyond 993 bytes


@dataclass(frozen=True)
class Total:
    name: str
    field: str  # of Usage
    unit: str
    help: str
    cumulative: bool = False


@dataclass(frozen=True)
class Derived:
    name: str
    unit: str
    help: str
    value: Callable[[Record], Value]


@dataclass(frozen=True)
class Described:
    name: str
    unit: str
    help: str


def _megabytes(count: int | None) -> float | None:
    return None if count is None else count / 10**6


def _kibibytes(count: int | None) -> int | None:
    return None if count is None else count // 1024


def _shortened(text: str) -> str:
    data = text.encode(errors="replace")
    return text if len(data) <= _MAX_TEXT else data[:_MAX_TEXT].decode(errors="ignore") + "..."


TOTALS = (
    Total("NetworkIn", "network_in", "bytes", "received, headers included, loopback not", cumulative=True),
    Total("NetworkOut", "network_out", "bytes", "sent, headers included, loopback not", cumulative=True),
    Total("NetworkPacketsIn", "packets_in", "packets", "received"),
    Total("NetworkPacketsOut", "packets_out", "packets", "sent"),
    Total("BlkioReadBytes", "read_bytes", "bytes", "read from block devices", cumulative=True),
    Total("BlkioWriteBytes", "write_bytes", "bytes", "written to block devices", cumulative=True),
    Total("BlkioReads", "reads", "requests", "read requests to block devices"),
    Total("BlkioWrites", "writes", "requests", "write requests to block devices"),
    Total("MemoryPeakBytes", "memory_peak", "bytes", "the kernel's high-water mark, page cache included"),
    Total(
        "MemoryPeakAnonBytes",
        "memory_peak_anon",
        "bytes",
        "sampled peak of anonymous plus shared memory: what `request_memory` must cover",
    ),
)

FACTS = (
    Derived("NetworkMode", "string", "how the job was connected", lambda r: r.mode),
    Derived("NetworkAddress", "string", "the job's address", lambda r: r.address),
    Derived("DockerNetRun", "number", "the `NumShadowStarts` of the run counted", lambda r: r.job.run_number),
    Derived(
        "DockerNetGaps",
        "string",
        "what could not be measured, and why; empty when all was",
        lambda r: _shortened(r.gaps),
    ),
    Derived(
        "DockerNetState",
        "string",
        '`"running"` or `"final"`; `"running"` on an ended run: only the ledger has the last bytes',
        lambda r: "running" if r.ended is None else "final",
    ),
)

MIRRORS = (
    Derived("NetworkInputMb", "10^6 bytes", "mirrors `NetworkIn`", lambda r: _megabytes(r.usage.network_in)),
    Derived("NetworkOutputMb", "10^6 bytes", "mirrors `NetworkOut`", lambda r: _megabytes(r.usage.network_out)),
    Derived("BlockReadKbytes", "KiB", "mirrors `BlkioReadBytes`", lambda r: _kibibytes(r.usage.read_bytes)),
    Derived("BlockWriteKbytes", "KiB", "mirrors `BlkioWriteBytes`", lambda r: _kibibytes(r.usage.write_bytes)),
)

PEAK_RATES = ("NetworkPeakInRate", "NetworkPeakOutRate")
CLASS_PREFIXES = ("NetworkIn_", "NetworkOut_")

_ADOPTED = [total for total in TOTALS if total.cumulative or total.field == "memory_peak"]

# Only some runs have these. They are in Record.details.
DETAILS = (
    Described(PEAK_RATES[0], "bytes/s", "the highest rate received, from one sample to the next"),
    Described(PEAK_RATES[1], "bytes/s", "the same for what was sent"),
    Described(CLASS_PREFIXES[0] + "*", "bytes", f"the part of `NetworkIn` from each traffic class, and `{OUTSIDE}`"),
    Described(CLASS_PREFIXES[1] + "*", "bytes", "the same for `NetworkOut`"),
    Described("NetworkBandwidth", "Mb/s", "the rate that the job is held to"),
    Described("NetworkDeniedPackets", "packets", "refused by the egress rules"),
    Described("NetworkQuotaBytes", "bytes", "the run's quota"),
    Described("NetworkQuotaExceeded", "boolean", "whether the quota has cut the job off"),
    Described("NetworkVLAN", "number", "a bridged job's VLAN"),
    Described("AdoptedCpuSeconds", "seconds", "CPU time of adopted work, which HTCondor's own figures lack"),
    *(Described("Adopted" + total.name, total.unit, f"adopted work's part of `{total.name}`") for total in _ADOPTED),
)

_SLOT_TOTALS = ("NetworkIn", "NetworkOut", "BlkioReadBytes", "BlkioWriteBytes", "MemoryPeakBytes")
RATES = ("NetworkInRate", "NetworkOutRate", "NetworkRate")
SLOT = (
    Described("DockerNetJob", "string", "the job on this slot, as `12.0`"),
    Described(RATES[0], "bytes/s", "what it received, from the sample before to the last"),
    Described(RATES[1], "bytes/s", "what it sent"),
    Described(RATES[2], "bytes/s", "both"),
    *(Described(total.name, total.unit, "as in the job ad") for total in TOTALS if total.name in _SLOT_TOTALS),
    Described("DockerNetSampleTime", "seconds since 1970", "when these were read"),
)

CUMULATIVE = {_CUMULATIVE + total.name: total for total in TOTALS if total.cumulative}
PER_RUN_NAMES = (*(entry.name for table in (TOTALS, FACTS, DETAILS) for entry in table), HOLD_REASON, RUN_START)
_DETAIL = re.compile("|".join(translate(entry.name) for entry in DETAILS), re.IGNORECASE)
ALL_NAMES = (*PER_RUN_NAMES, *CUMULATIVE, *(mirror.name for mirror in MIRRORS))


def of_policy(policy: Policy, denied: int, over_quota: bool) -> dict[str, int | float | str]:
    groups: list[tuple[object, dict[str, int | float | str]]] = [
        (policy.bandwidth, {"NetworkBandwidth": policy.bandwidth}),
        (policy.egress, {"NetworkDeniedPackets": denied}),
        (policy.quota, {"NetworkQuotaBytes": policy.quota, "NetworkQuotaExceeded": over_quota}),
        (policy.vlan, {"NetworkVLAN": policy.vlan or 0}),
    ]
    return {name: value for applies, values in groups if applies for name, value in values.items()}


def of_adopted(usage: Usage, cpu_seconds: float | None) -> dict[str, int | float | str]:
    values = {"CpuSeconds": cpu_seconds} | {total.name: getattr(usage, total.field) for total in _ADOPTED}
    return {"Adopted" + name: value for name, value in values.items() if value is not None}


def is_ours(name: str) -> bool:
    return any(fnmatchcase(name.lower().removeprefix(FALLBACK_PREFIX.lower()), ours.lower()) for ours in ALL_NAMES)


def is_detail(name: str) -> bool:
    return bool(_DETAIL.match(name))


def of_sample(rates: tuple[int, ...], time: float | None) -> dict[str, Value]:
    """What `status` and the slots show beside a run's attributes."""
    values = (*rates, sum(rates)) if rates else (None,) * len(RATES)
    return {**dict(zip(RATES, values, strict=True)), "DockerNetSampleTime": None if time is None else int(time)}


def for_slot_ad(job: Job, usage: Usage, rates: tuple[int, ...], time: float | None) -> dict[str, Value]:
    """The cron job counts on the first naming the job."""
    totals = {total.name: getattr(usage, total.field) for total in TOTALS if total.name in _SLOT_TOTALS}
    return {"DockerNetJob": str(job), **totals, **of_sample(rates, time)}


def of_run(record: Record) -> dict[str, Value]:
    """This run's attributes. DockerNetState is last, so that "final" never precedes a final figure."""
    values: dict[str, Value] = {total.name: getattr(record.usage, total.field) for total in TOTALS}
    return values | record.details | {fact.name: fact.value(record) for fact in FACTS}


def for_job_ad(record: Record, earlier: Usage, extra: dict[str, Value], fallback: bool) -> dict[str, Value]:
    """All that goes to the job ad; with `fallback`, under the Chirp names as well."""
    all_runs = earlier + record.usage
    values = extra | {name: getattr(all_runs, total.field) for name, total in CUMULATIVE.items()}
    values |= of_run(record)
    copies = {FALLBACK_PREFIX + name: value for name, value in values.items()} if fallback else {}
    # Where we have no figure, HTCondor's own is better than none.
    mirrors = {mirror.name: value for mirror in MIRRORS if (value := mirror.value(record)) is not None}
    # The mirrors come late, as an update that the starter sends after them, and before its last, takes them away again.
    state = {"DockerNetState": values.pop("DockerNetState")}
    return {**copies, **values, **mirrors, **state}
