"""Our attributes' types, for condor_adstash. It makes strings, under lower-case names, of those it does not know."""

from collections.abc import Iterable

from ..condor import attributes
from ..values import OUTSIDE

_TYPES = {"string": "keyword", "boolean": "boolean", "Mb/s": "double", "seconds": "double"}


def field_properties(classes: Iterable[str]) -> dict[str, dict[str, str]]:
    """What ADSTASH_CUSTOM_FIELD_PROPERTIES names. It knows HTCondor's own attributes, which ours mirror."""
    units = {name: total.unit for name, total in attributes.CUMULATIVE.items()}
    units |= {total.name: total.unit for total in attributes.TOTALS}
    units |= {fact.name: fact.unit for fact in attributes.FACTS}
    units |= {
        detail.name.replace("*", name): detail.unit for name in (*classes, OUTSIDE) for detail in attributes.DETAILS
    }
    return {name: {"type": _TYPES.get(unit, "long")} for name, unit in units.items()}
