"""The cgroups of a run's adopted work: making one, and retiring it when that work is over."""

import asyncio
import contextlib
import os
import signal
import time
from pathlib import PurePosixPath

from ...cgroups import moving, naming, slices
from ...cgroups.layout import UNIFIED
from ...cgroups.parent import Parent
from ...errors import Error
from ...network import socket_counters
from .. import journal, processes
from ..counting import meter
from ..node import Node
from ..run import Run
from .adoption import Adoption

MAX_ADOPTIONS = 256  # at a time, for each run


def cgroup_of(node: Node, adoption: Adoption) -> Parent:
    return Parent(node.layout, PurePosixPath(adoption.cgroup))


def place_of(node: Node, run: Run, adoption: Adoption) -> moving.Place:
    """On v1 a parent forgets the block I/O of a child that is removed, so there all adoptions share one cgroup."""
    place = dict.fromkeys(moving.counting_keys(node.layout), adoption.cgroup)
    return place | ({"blkio": str(node.adopted(run).path)} if "blkio" in place else {})


async def begin(node: Node, run: Run, by: int, *, as_slice: bool = False) -> Adoption:
    """The caller holds the run's lock."""
    if run.ended is not None or not run.connected:
        raise Error(f"{run} has {'not started yet' if run.ended is None else 'ended'}")
    adopted, parent = run.adopted, node.parent(run)
    if len(adopted.current) >= MAX_ADOPTIONS:
        raise Error(f"{run} has {MAX_ADOPTIONS} adopted processes and containers, which is the limit")
    adopted.count += 1
    adoption = Adoption(str(node.adopted(run).path / str(adopted.count)), by, time.time())
    if as_slice:
        adopted.slice = slices.name(None, run.id)
        adoption.slice = slices.name(None, f"{run.id}-{adopted.count}")
        adoption.cgroup = str(slices.path(adoption.slice))
        node.note_cgroups(run)
    adoption.inside = bool(run.socket_map) and not as_slice  # the run's own programs count all below its parent
    adopted.current.append(adoption)
    journal.save(run)
    limit = parent.share_memory_limit(but=naming.ADOPTED)
    if adopted.slice and adoption.slice:
        node.cgroup_bases.add(slices.path(adopted.slice).parent)
        await asyncio.to_thread(slices.start, adopted.slice, run.cpu_weight, limit)
        await asyncio.to_thread(slices.start, adoption.slice, run.cpu_weight)
    if not (as_slice and node.layout.is_v2):
        cgroup_of(node, adoption).make(*moving.counting_keys(node.layout))
        parent.set_cpu_weight(run.cpu_weight)
    return adoption


def count_at_sockets(node: Node, run: Run, adoption: Adoption) -> None:
    try:
        if UNIFIED not in node.layout.mounts:
            raise Error("cgroup v2 is not mounted")
        cgroup = cgroup_of(node, adoption)
        cgroup.directory(UNIFIED).mkdir(parents=True, exist_ok=True)
        adoption.socket_map = socket_counters.attach(cgroup.directory(UNIFIED))
    except Error as error:
        run.add_gap(f"adopted work outside the job's namespace has no network totals: {error}")


def name_unapplied(run: Run) -> None:
    """For work that keeps a network of its own."""
    if run.has_namespace and (unapplied := run.network_rules):
        run.add_gap(f"not applied to adopted work outside the job's namespace: {', '.join(unapplied)}")


async def retire(node: Node, run: Run, adoption: Adoption) -> None:
    """What it used stays charged: the cgroups above keep theirs, and we keep its traffic."""
    meter.read_all(node, run)
    drop_anchor(adoption)
    if adoption.slice:
        await asyncio.to_thread(slices.stop, adoption.slice)
    else:
        with contextlib.suppress(Error):  # then it goes with the run's own
            cgroup_of(node, adoption).remove()
    adopted = run.adopted
    adopted.current.remove(adoption)
    if adoption.inside:
        adopted.past_inside += adoption.traffic
    else:
        adopted.past_outside += adoption.traffic
    journal.save(run)


def drop_anchor(adoption: Adoption) -> None:
    if adoption.anchor and processes.birth(adoption.anchor[0]) == adoption.anchor[1]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(adoption.anchor[0], signal.SIGKILL)
    adoption.anchor = ()
