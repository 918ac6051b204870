"""Moves a starting container into its parent cgroup on v1, so that its block I/O totals outlive it.

There a parent's figures are a sum over its living children, so a container's vanish when Docker removes its
cgroup. The container must therefore sit in the parent itself, from before its first instruction. Nothing calls
us between runc's making the cgroup and that instruction, so we freeze the parent: runc's first process stops
as it joins, and we move it.
"""

from ..kernel.system import read_small
from .parent import Parent


def is_needed(parent: Parent) -> bool:
    return not parent.layout.is_v2 and {"blkio", "freezer"} <= parent.layout.mounts.keys()


def close(parent: Parent) -> None:
    parent.make("freezer")
    (parent.directory("freezer") / "freezer.state").write_text("FROZEN")


def is_closed(parent: Parent) -> bool:
    return is_needed(parent) and read_small(parent.file("freezer", "freezer.self_freezing")) == "1\n"


def catch(parent: Parent, keeper: Parent) -> bool:
    """Move the processes in the parent's blkio children into `keeper`. Return False if there are none yet."""
    directory = parent.directory("blkio")
    pids = [pid for file in directory.glob("*/cgroup.procs") for pid in (read_small(file) or "").split()]
    for pid in pids:
        (keeper.directory("blkio") / "cgroup.procs").write_text(pid)
    return bool(pids)


def release(parent: Parent) -> None:
    if is_closed(parent):
        (parent.directory("freezer") / "freezer.state").write_text("THAWED")
