"""Reading a run's counters, and naming what they cannot tell."""

import contextlib
import time

from ...cgroups import devices
from ...cgroups.parent import Parent
from ...network import filter_counters, filters, guests, lending, links, namespaces, socket_counters
from ...values import NO_TRAFFIC, Usage
from .. import processes
from ..node import Node
from ..run import Run

_NOTICEABLE_BYTES = 1 << 20
_ENTERING_SECONDS = 10


def read_memory(node: Node, run: Run) -> None:
    """Memory in use has no counter, so this is read more often than the rest."""
    cgroups = [node.parent(run), *node.annexes(run)]
    if parts := [memory for cgroup in cgroups if (memory := cgroup.memory())]:
        anon, cache = sum(part.anon for part in parts), sum(part.page_cache for part in parts)
        run.usage |= Usage(memory_peak_anon=anon or None, memory_peak=anon + cache if parts[1:] else None)
        run.memory_now = anon
        run.page_cache_peak = max(run.page_cache_peak, cache)


def read_all(node: Node, run: Run) -> None:
    if run.connected:
        read_traffic(run)
        _read_cgroup(node, run)


def read_traffic(run: Run) -> None:
    _read_adopted_traffic(run)
    for spare in run.grant.interfaces:
        with contextlib.suppress(OSError):
            seen = run.grant.traffic.get(spare.name, Usage())
            run.grant.traffic[spare.name] = seen | (lending.used(spare, run.namespace) or Usage())
    beside = run.beside_link
    if run.link_ready:
        if traffic := links.traffic(run.link_name):
            # Read in this order, a packet that comes between is missed for now, and never charged wrongly.
            run.usage |= run.earlier_links + traffic + _read_filter(run) + beside
        else:
            run.add_gap("the job's interface was deleted: network totals end at the last sample")
    elif run.socket_map:
        run.usage |= (socket_counters.traffic(run.socket_map) or Usage()) + beside
    elif run.mode == "none":
        run.usage |= NO_TRAFFIC + beside
    for port in sorted(run.relays.used_ports.intersection(run.loopback_ports)):
        run.add_gap(f"traffic through the node's loopback port {port} is not counted")


def _read_adopted_traffic(run: Run) -> None:
    adopted = run.adopted
    if not adopted.count:
        return
    for adoption in adopted.current:
        if adoption.socket_map:
            adoption.traffic |= socket_counters.traffic(adoption.socket_map) or Usage()
    if adopted.forwarded.network_in is not None:
        with contextlib.suppress(OSError):
            adopted.forwarded |= guests.traffic(run.namespace)
    adopted.usage |= adopted.traffic


def _read_filter(run: Run) -> Usage:
    """Returns, as negative figures, what crossed the link but was refused, or was the daemon's own DHCP."""
    if not run.filtered:
        return Usage()
    counts = filter_counters.read(run.link_name, run.policy)
    run.tally |= {name: run.earlier_tally.get(name, 0) + count for name, count in counts.items()}
    if run.tally.get(filters.OVER_IN) or run.tally.get(filters.OVER_OUT):
        run.over_quota = True
        if run.policy.hold_at_quota and run.can_be_held:
            run.hold_reason = f"The job has used its network quota of {run.policy.quota:,} bytes (DOCKER_NET_QUOTA)"
        elif run.policy.hold_at_quota:
            run.add_gap("the job was cut off at its quota, not held: its access point takes no such request from us")
    directions = ((filters.ASIDE_IN,), (filters.ASIDE_OUT, filters.DENIED, filters.OVER_OUT))
    units = ("", filter_counters.PACKETS)
    return Usage(*(-sum(run.tally.get(name + unit, 0) for name in names) for unit in units for names in directions))


def note_rates(run: Run) -> None:
    """After `read_all`. A moment counts as a whole second, so that one packet is no peak."""
    now, new, old = time.time(), run.usage, run.sampled_usage
    if new.network_in is not None and new.network_out is not None:
        seconds = max(now - (run.sampled or now), 1)
        moved = (new.network_in - (old.network_in or 0), new.network_out - (old.network_out or 0))
        run.rates = tuple(round(count / seconds) for count in moved)
        run.peak_rates = tuple(map(max, run.rates, run.peak_rates or run.rates))
    run.sampled, run.sampled_usage = now, new


def _read_cgroup(node: Node, run: Run) -> None:
    cgroups = [node.parent(run), *node.annexes(run)]
    read_memory(node, run)
    run.usage |= _peak(cgroups)
    if run.adopted.count:
        _read_adopted(node, run)
    if (io := _io(cgroups)) is None:
        return
    for device, figures in io.items():
        # The kernel forgets a device that is removed, such as a job's own volume; we keep what we saw.
        if figures.reads or figures.writes:
            run.device_io[device] = run.device_io.get(device, Usage()) | figures
            if device not in run.device_stacks:
                run.device_stacks[device] = devices.below(device)
    run.usage |= devices.count_once(run.device_io, run.device_stacks)
    # Page cache that the job did not read from a disk is, on most nodes, what it wrote.
    if not node.layout.is_v2 and run.page_cache_peak - (run.usage.read_bytes or 0) > _NOTICEABLE_BYTES:
        run.add_gap("BlkioWriteBytes may lack buffered writes, which cgroup v1 does not charge to the job")


def _read_adopted(node: Node, run: Run) -> None:
    adopted, cgroups = run.adopted, [node.adopted(run), *node.annexes(run)]
    adopted.usage |= _peak(cgroups)
    if (io := _io(cgroups)) is not None:
        stacks = {device: run.device_stacks.get(device) or devices.below(device) for device in io}
        adopted.usage |= devices.count_once(io, stacks)
    if times := [seconds for cgroup in cgroups if (seconds := cgroup.cpu_seconds()) is not None]:
        adopted.cpu_seconds = max(round(sum(times), 3), adopted.cpu_seconds or 0)


def _peak(cgroups: list[Parent]) -> Usage:
    return Usage(memory_peak=max(cgroup.memory_peak() or 0 for cgroup in cgroups) or None)


def _io(cgroups: list[Parent]) -> dict[str, Usage] | None:
    parts = [io for cgroup in cgroups if (io := cgroup.io()) is not None]
    names = {device for io in parts for device in io}
    return {name: sum((io[name] for io in parts if name in io), Usage()) for name in names} if parts else None


def look_for_strays(node: Node, run: Run) -> None:
    """A process of the job on the node's own network. Each wrapper is one, but only for a moment."""
    if run.is_container or not run.namespace_ready:
        return
    strays = set()
    for pid in node.parent(run).processes() - (node.adopted(run).processes() if run.adopted.count else set()):
        with contextlib.suppress(OSError):
            if namespaces.is_ours(pid):
                strays.add(pid)
    if any(processes.age(pid) > _ENTERING_SECONDS for pid in strays & run.strays):
        run.add_gap("a process of the job ran outside its namespace, and its traffic is not counted")
    run.strays = strays


def name_missing(run: Run) -> None:
    """At the end, each total that is undefined gets its reason."""
    if not run.connected:
        if not run.refusal and not any(gap.startswith("nothing was counted") for gap in run.gaps):
            run.add_gap("nothing was counted: the job did not start, or did not go through the job wrapper")
        return
    reasons = {
        "network_in": "the network totals could not be read",
        "write_bytes": "block I/O is not counted: the job's cgroup has no I/O controller",
        "memory_peak": "MemoryPeakBytes is unknown: the job's cgroup has no high-water mark (v2: Linux 5.19)",
        "memory_peak_anon": "MemoryPeakAnonBytes is unknown: the job ended before the first sample",
    }
    for field, reason in reasons.items():
        if getattr(run.usage, field) is None:
            run.add_gap(reason)
