"""The one table of what we put into ads."""

from collections.abc import Callable
from dataclasses import dataclass

from ..values import Record, Usage

Value = int | float | str | None

# An access point without our drop-in accepts only names that begin like this.
FALLBACK_PREFIX = "Chirp"
ACCESS_POINT_MARK = "DockerNetAccessPoint"
HOLD_REASON = "DockerNetHoldReason"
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

CUMULATIVE = {_CUMULATIVE + total.name: total for total in TOTALS if total.cumulative}
PER_RUN_NAMES = (*(total.name for total in TOTALS), *(fact.name for fact in FACTS), HOLD_REASON)
ALL_NAMES = (*PER_RUN_NAMES, *CUMULATIVE, *(mirror.name for mirror in MIRRORS))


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
    return {**mirrors, **copies, **values}
