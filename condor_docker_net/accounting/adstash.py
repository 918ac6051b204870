"""Our attributes' types, for condor_adstash. It makes lower-case strings of attributes that it does not know."""

from collections.abc import Iterable

from ..condor import attributes

_TEXT_UNIT = "string"


def field_properties(others: Iterable[str] = ()) -> dict[str, dict[str, object]]:
    """What ADSTASH_CUSTOM_FIELD_PROPERTIES names. It knows HTCondor's own attributes, which ours mirror."""
    texts = {fact.name for fact in attributes.FACTS if fact.unit == _TEXT_UNIT} | {attributes.HOLD_REASON}
    mirrors = {mirror.name for mirror in attributes.MIRRORS}
    names = [name for name in (*attributes.ALL_NAMES, *others) if name not in mirrors and "*" not in name]
    return {name: {"type": "keyword" if name in texts else "double" if "Seconds" in name else "long"} for name in names}
