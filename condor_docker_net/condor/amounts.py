"""Accounting's knob values, as people type them."""

import re

from .spelling import bare

_DAY = 86400
_DAYS = {"": 1, "d": 1, "day": 1, "w": 7, "wk": 7, "week": 7, "mo": 31, "month": 31, "y": 366, "yr": 366, "year": 366}
_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "million": 10**6}
_MAX_COUNT = 10**9


def _split(text: str) -> tuple[float, str] | None:
    plain = re.sub(r"(?<=[0-9])[,_ ](?=[0-9]{3}\b)", "", bare(text).lower())
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,2})?) *([a-z]*)", plain)
    return (float(match[1]), match[2]) if match else None


def retention(text: str) -> float | None:
    """In seconds. Months and years count as their longest, so that nothing goes early."""
    if bare(text).lower() in ("forever", "unlimited", "0"):
        return None
    number, unit = _split(text) or (0, "")
    days = number * (_DAYS.get(unit) or _DAYS.get(unit.removesuffix("s") or "s", 0))
    if days < 1:
        raise ValueError("expected forever, or at least a day, such as 90 days, 18 months or 2 years")
    return days * _DAY


def count(text: str) -> int:
    number, unit = (0, "") if bare(text).lower() in ("off", "false", "none") else _split(text) or (0, "?")
    if unit not in _FACTORS or number * _FACTORS[unit] > _MAX_COUNT:
        raise ValueError(f"expected a number up to {_MAX_COUNT:,}, such as 500000 or 2M")
    return round(number * _FACTORS[unit])
