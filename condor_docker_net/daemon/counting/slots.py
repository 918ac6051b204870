"""What the cron job shows in the machine ads, as lines of ClassAd text."""

from collections.abc import Mapping

from ...condor import ads, attributes
from ..node import Node
from ..run import Run


def _lines(values: Mapping[str, attributes.Value]) -> str:
    return "".join(f"{name} = {ads.expression(value)}\n" for name, value in values.items())


def _sampled(node: Node) -> list[Run]:
    return [run for run in node.by_starter.values() if run.ended is None and run.sampled]


def sums(node: Node) -> str:
    rates = [run.rates for run in _sampled(node) if run.rates]
    ways = [sum(rate[direction] for rate in rates) for direction in (0, 1)]
    return _lines({"Total" + name: value for name, value in zip(attributes.RATES, (*ways, sum(ways)), strict=True)})


def of_jobs(node: Node) -> dict[str, str]:
    """By slot. The startd keeps an attribute until it is overwritten, so a slot whose job has gone gets blanks."""
    shown = dict.fromkeys(node.used_slots, _lines(dict.fromkeys(entry.name for entry in attributes.SLOT)))
    for run in _sampled(node):
        node.used_slots.add(run.job.slot)
        if not run.slot_ad or run.slot_ad[0] != run.sampled:
            run.slot_ad = run.sampled, _lines(attributes.for_slot_ad(run.job, run.usage, run.rates, run.sampled))
        shown[run.job.slot] = run.slot_ad[1]
    return shown
