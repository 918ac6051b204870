"""Declares every attribute that we put into ads, and computes their values for a run."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase, translate

from .values import OUTSIDE, Job, Policy, Record, Usage

Value = int | float | str | None

# An access point without our drop-in accepts only names that begin like this.
FALLBACK_PREFIX = "Chirp"
ACCESS_POINT_MARK = "DockerNetAccessPoint"
HOLD_REASON = "DockerNetHoldReason"
RUN_START = "DockerNetRunStart"
FAILED_STARTS = "DockerNetFailedStarts"
REFUSED_CONNECTIONS = "NetworkRefusedConnections"
HOST_PORT_SUFFIX = "_HostPort"
_MAX_TEXT = 800  # chirp refuses a value beyond 993 bytes
_ADSTASH_TYPES = {"string": "keyword", "boolean": "boolean", "Mb/s": "double", "seconds": "double"}


@dataclass(frozen=True)
class Attribute:
    name: str
    unit: str
    help: str
    field: str = ""  # of Usage, for a total and for its mirror
    cumulative: bool = False


def shortened(text: str) -> str:
    data = text.encode(errors="replace")
    return text if len(data) <= _MAX_TEXT else data[:_MAX_TEXT].decode(errors="ignore") + "..."


TOTALS = (
    Attribute("NetworkIn", "bytes", "received, with headers and without loopback", "network_in", cumulative=True),
    Attribute("NetworkOut", "bytes", "sent, with headers and without loopback", "network_out", cumulative=True),
    Attribute("NetworkPacketsIn", "packets", "received", "packets_in"),
    Attribute("NetworkPacketsOut", "packets", "sent", "packets_out"),
    Attribute("BlkioReadBytes", "bytes", "read from block devices", "read_bytes", cumulative=True),
    Attribute("BlkioWriteBytes", "bytes", "written to block devices", "write_bytes", cumulative=True),
    Attribute("BlkioReads", "requests", "read requests to block devices", "reads"),
    Attribute("BlkioWrites", "requests", "write requests to block devices", "writes"),
    Attribute("MemoryPeakBytes", "bytes", "the kernel's high-water mark, page cache included", "memory_peak"),
    Attribute(
        "MemoryPeakAnonBytes",
        "bytes",
        "sampled peak of anonymous plus shared memory: what `request_memory` must cover",
        "memory_peak_anon",
    ),
)

FACTS = (
    Attribute("NetworkMode", "string", "how the job was connected"),
    Attribute("NetworkAddress", "string", "the job's address"),
    Attribute("DockerNetRun", "number", "the `NumShadowStarts` of the run counted"),
    Attribute("DockerNetGaps", "string", "what could not be measured, and why; empty if everything was measured"),
    Attribute("DockerNetState", "string", '`"running"`, or `"final"` once the ad has the last bytes of the run'),
)

MIRRORS = (
    Attribute("NetworkInputMb", "10^6 bytes", "mirrors `NetworkIn`", "network_in"),
    Attribute("NetworkOutputMb", "10^6 bytes", "mirrors `NetworkOut`", "network_out"),
    Attribute("BlockReadKbytes", "KiB", "mirrors `BlkioReadBytes`", "read_bytes"),
    Attribute("BlockWriteKbytes", "KiB", "mirrors `BlkioWriteBytes`", "write_bytes"),
    Attribute("BlockReadBytes", "bytes", "mirrors `BlkioReadBytes`", "read_bytes"),
    Attribute("BlockWriteBytes", "bytes", "mirrors `BlkioWriteBytes`", "write_bytes"),
    Attribute("BlockReads", "requests", "mirrors `BlkioReads`", "reads"),
    Attribute("BlockWrites", "requests", "mirrors `BlkioWrites`", "writes"),
)

PEAK_RATES = ("NetworkPeakInRate", "NetworkPeakOutRate")
CLASS_PREFIXES = ("NetworkIn_", "NetworkOut_")

STAGED = ("NetworkStagedIn", "NetworkStagedOut")
THROTTLED_SECONDS, THROTTLED_BY = "NetworkThrottledSeconds", "NetworkThrottledBy"
WOULD_HAVE = "DockerNetWouldHave"
OWN_REQUEST = "its own request"  # how THROTTLED_BY then begins
FIRST_DENIED, BANDWIDTH_USAGE, HOLD_CODE = "NetworkFirstDenied", "BandwidthUsage", "DockerNetHoldCode"

_ADOPTED = [total for total in TOTALS if total.cumulative or total.field == "memory_peak"]

# Only some runs have these. They are in Record.details.
DETAILS = (
    Attribute(PEAK_RATES[0], "bytes/s", "the highest rate received, between two consecutive samples"),
    Attribute(PEAK_RATES[1], "bytes/s", "the highest rate sent, between two consecutive samples"),
    Attribute(CLASS_PREFIXES[0] + "*", "bytes", f"the part of `NetworkIn` from each traffic class, and `{OUTSIDE}`"),
    Attribute(CLASS_PREFIXES[1] + "*", "bytes", "the same for `NetworkOut`"),
    Attribute(BANDWIDTH_USAGE, "Mb/s", "the higher of those two rates, for the table of resources in the job's log"),
    Attribute(STAGED[0], "bytes", "received by HTCondor and its URL plugins for the run; not part of `NetworkIn`"),
    Attribute(STAGED[1], "bytes", "the same for what they sent"),
    Attribute(STAGED[0] + "_*", "bytes", f"the part of `{STAGED[0]}` from each traffic class"),
    Attribute(STAGED[1] + "_*", "bytes", f"the same for `{STAGED[1]}`"),
    Attribute("NetworkBandwidth", "Mb/s", "the job's own rate limit, in each direction"),
    Attribute("NetworkBandwidthRequested", "Mb/s", "its `request_bandwidth`, as it now applies"),
    Attribute(THROTTLED_SECONDS, "seconds", "how long a rate limit held its packets back, sampled each second"),
    Attribute(THROTTLED_BY, "string", "the limit that did so for longest"),
    Attribute("NetworkDeniedPackets", "packets", "refused by the egress rules"),
    Attribute(FIRST_DENIED, "string", "the first destination that they refused, and by which rule"),
    Attribute("NetworkStagedDeniedPackets", "packets", "of URL transfers, refused by the egress rules"),
    Attribute(REFUSED_CONNECTIONS, "number", "attempts beyond `DOCKER_NET_MAX_CONNECTIONS`; only if there were any"),
    Attribute("NetworkQuotaBytes", "bytes", "the run's quota"),
    Attribute("NetworkQuotaExceeded", "boolean", "whether a quota has cut the job off, from all or from one class"),
    Attribute("NetworkQuotaUsed", "string", "which quota that was"),
    Attribute(WOULD_HAVE, "string", "under `DOCKER_NET_ENFORCE = false`, what the policy would have done; or empty"),
    Attribute(HOLD_CODE, "number", "the `HoldReasonSubCode`, if we have had the job held"),
    Attribute("NetworkVLAN", "number", "a bridged job's VLAN"),
    Attribute("AdoptedCpuSeconds", "seconds", "CPU time of adopted work, which HTCondor's own figures lack"),
    *(Attribute("Adopted" + total.name, total.unit, f"adopted work's part of `{total.name}`") for total in _ADOPTED),
)

# The totals that the slot ads and the node's ad have for a running job.
LIVE_TOTALS = ("NetworkIn", "NetworkOut", "BlkioReadBytes", "BlkioWriteBytes", "MemoryPeakBytes")
EDITED = (*LIVE_TOTALS, *STAGED)  # by the access point, in a running job's ad
RATED = (*CLASS_PREFIXES, *STAGED)  # the details that have a rate begin like one of these
RATES = ("NetworkInRate", "NetworkOutRate", "NetworkRate")
SLOT = (
    Attribute("DockerNetJob", "string", "the job on this slot, as `12.0`"),
    Attribute(RATES[0], "bytes/s", "the rate received, between the last two samples"),
    Attribute(RATES[1], "bytes/s", "the rate sent, between the last two samples"),
    Attribute(RATES[2], "bytes/s", "the sum of the two rates"),
    *(Attribute(total.name, total.unit, "as in the job ad") for total in TOTALS if total.name in LIVE_TOTALS),
    Attribute("DockerNetSampleTime", "seconds since 1970", "when these figures were sampled"),
)

CUMULATIVE = {"Cumulative" + total.name: total for total in TOTALS if total.cumulative}
NOTES = (HOLD_REASON, RUN_START, FAILED_STARTS)
PER_RUN_NAMES = (*(entry.name for table in (TOTALS, FACTS, DETAILS) for entry in table), *NOTES)
_DETAIL = re.compile("|".join(translate(entry.name) for entry in DETAILS), re.IGNORECASE)
ALL_NAMES = (*PER_RUN_NAMES, *CUMULATIVE, *(mirror.name for mirror in MIRRORS))


def of_policy(policy: Policy, denied: int) -> dict[str, int | float | str]:
    groups: list[tuple[object, dict[str, int | float | str]]] = [
        (policy.ceiling, {"NetworkBandwidth": policy.ceiling}),
        (policy.guarantee, {"NetworkBandwidthRequested": policy.guarantee}),
        (policy.egress, {"NetworkDeniedPackets": denied}),
        (policy.quota, {"NetworkQuotaBytes": policy.quota}),
        (policy.quota or policy.class_quotas, {"NetworkQuotaExceeded": False}),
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


def of_job(job: Job) -> dict[str, Value]:
    """Return the names by which `status` and `top` know a job."""
    ids: dict[str, Value] = {"GlobalJobId": job.global_id, "ClusterId": job.cluster, "ProcId": job.proc}
    return ids | {"Owner": job.owner, "AcctGroup": job.accounting_group or None, "Slot": job.slot}


def rate_name(total: str) -> str:
    """Return the name for the rate of a total: NetworkInRate_site for NetworkIn_site."""
    name, mark, traffic_class = total.partition("_")
    return f"{name}Rate{mark}{traffic_class}"


def of_sample(rates: tuple[int, ...], time: float | None) -> dict[str, Value]:
    """Return the rates and the sample time, which `status` and the slot ads show beside a run's attributes."""
    values = (*rates, sum(rates)) if rates else (None,) * len(RATES)
    return {**dict(zip(RATES, values, strict=True)), "DockerNetSampleTime": None if time is None else int(time)}


def for_slot_ad(job: Job, usage: Usage, rates: tuple[int, ...], time: float | None) -> dict[str, Value]:
    """Return a job's attributes for its slot ad. The cron job relies on DockerNetJob coming first."""
    totals = {total.name: getattr(usage, total.field) for total in TOTALS if total.name in LIVE_TOTALS}
    return {"DockerNetJob": str(job), **totals, **of_sample(rates, time)}


def of_run(record: Record) -> dict[str, Value]:
    """Return a run's attributes. DockerNetState is last, so that "final" never arrives before the final figures."""
    values: dict[str, Value] = {total.name: getattr(record.usage, total.field) for total in TOTALS}
    state = "running" if record.ended is None else "final"
    facts = record.mode, record.address, record.job.run_number, shortened(record.gaps), state
    return values | record.details | {fact.name: value for fact, value in zip(FACTS, facts, strict=True)}


def mirrors(usage: Usage) -> dict[str, Value]:
    """Return our figures under HTCondor's own names. Where we have none, HTCondor's is better than undefined."""
    values: dict[str, Value] = {}
    for mirror in MIRRORS:
        if (count := getattr(usage, mirror.field)) is not None:
            values[mirror.name] = {"KiB": count // 1024, "10^6 bytes": count / 10**6}.get(mirror.unit, count)
    return values


def for_job_ad(record: Record, earlier: Usage, extra: dict[str, Value], fallback: bool) -> dict[str, Value]:
    """Return all attributes for the job ad. With `fallback`, ours are also sent under their Chirp names."""
    all_runs = earlier + record.usage
    values = extra | {name: getattr(all_runs, total.field) for name, total in CUMULATIVE.items()}
    values |= of_run(record)
    copies = {FALLBACK_PREFIX + name: value for name, value in values.items()} if fallback else {}
    # Send the mirrors late: any update that the starter sends between them and its last one resets them.
    state = {"DockerNetState": values.pop("DockerNetState")}
    return {**copies, **values, **mirrors(record.usage), **state}


def adstash_properties(classes: Iterable[str]) -> dict[str, dict[str, str]]:
    """Return the content for ADSTASH_CUSTOM_FIELD_PROPERTIES. It omits the mirrors, which adstash already knows.

    Without it condor_adstash turns our attributes into strings with lower-case names.
    """
    units = {name: total.unit for name, total in CUMULATIVE.items()}
    units |= {total.name: total.unit for total in TOTALS}
    units |= {fact.name: fact.unit for fact in FACTS}
    units |= {detail.name.replace("*", name): detail.unit for name in (*classes, OUTSIDE) for detail in DETAILS}
    return {name: {"type": _ADSTASH_TYPES.get(unit, "long")} for name, unit in units.items()}
