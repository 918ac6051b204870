"""Limits a job's rate, at the node's end of its link.

A queue can hold back only what an interface sends. So what the job sends is led through an IFB device, which
gives it back to the link after a queue of its own.
"""

from ..kernel.system import run_program
from .links import Link

_BURST_SECONDS = 0.01
_QUEUE_SECONDS = 0.05
# The kernel's 64 kB packets pass whole, with the headers that they would have on the wire.
_MIN_BURST = 72_000
_MIN_QUEUE = 4 * _MIN_BURST


def shape(link: Link, megabits: float) -> None:
    """Set the link's rate in both directions, replacing any earlier limit. A rate of 0 lifts the limit."""
    rate = int(megabits * 10**6 / 8)
    burst = max(int(rate * _BURST_SECONDS), _MIN_BURST)
    queue = min(max(int(rate * _QUEUE_SECONDS), _MIN_QUEUE) + burst, 1 << 31)
    limited = f"tbf rate {8 * rate}bit burst {burst} limit {queue}" if rate else None
    qdiscs = {link.name: limited or "noqueue", link.ifb: limited or "pfifo"}
    run_program("tc", "-batch", "-", stdin="".join(f"qdisc replace dev {d} root {q}\n" for d, q in qdiscs.items()))
