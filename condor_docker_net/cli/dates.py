"""Parses times as people type them. Each is a span: `2026-03` is that month, and `14:30` that minute of today."""

import contextlib
import re
import warnings
from dataclasses import dataclass
from datetime import datetime, timedelta

EXAMPLES = "2026-03-01, '2026-03-01 14:30', 'March 2026', yesterday, 'last month', '2 hours ago' or 202603011430"
_UNITS = ("year", "month", "day", "hour", "minute", "second")
_SECONDS = {
    **dict.fromkeys(("s", "sec", "second"), 1),
    **dict.fromkeys(("m", "min", "minute"), 60),
    **dict.fromkeys(("h", "hr", "hour"), 3600),
    **dict.fromkeys(("d", "day"), 86400),
    **dict.fromkeys(("w", "week"), 7 * 86400),
}
_YEARS = range(1970, 3000)


@dataclass(frozen=True)
class Span:
    begin: float
    end: float  # the first moment after it
    is_days: bool = False  # it has no time of day


def parse(text: str, now: datetime | None = None) -> Span:
    """Return the span that a text names, in local time unless it has a zone. Raise a ValueError with examples."""
    now = now or datetime.now()
    words = " ".join(text.strip("\"' \t\r\n").split())
    try:
        if span := _relative(words.lower(), now) or _digits(words, now) or _written(words, now):
            return span
    except _Ambiguous:
        raise
    except (ValueError, ArithmeticError, OSError):
        pass
    raise ValueError(f"{text!r} is not a time; try {EXAMPLES}")


class _Ambiguous(ValueError):
    pass


def _add_months(moment: datetime, months: int) -> datetime:
    from dateutil.relativedelta import relativedelta

    return moment + relativedelta(months=months)


def _span(begin: datetime, unit: str) -> Span:
    if begin.year not in _YEARS:
        raise ValueError
    if unit in ("year", "month"):
        end = _add_months(begin, 12 if unit == "year" else 1)
    else:
        end = begin + timedelta(**{unit + "s": 1})
    return Span(begin.timestamp(), end.timestamp(), unit in ("year", "month", "week", "day"))


def _moment(seconds: float) -> Span:
    return Span(seconds, seconds + 1)


def _relative(text: str, now: datetime) -> Span | None:
    today = now.replace(hour=0, minute=0, second=0, microsecond=0)
    if text == "now":
        return _moment(now.timestamp())
    if match := re.fullmatch(r"(today|yesterday)(?:,? (?:at )?(.+))?", text):
        day = today - timedelta(days=match[1] == "yesterday")
        return _written(f"{day:%Y-%m-%d} {match[2].upper()}", now) if match[2] else _span(day, "day")
    if match := re.fullmatch(r"(this|last)[ _-](week|month|year)", text):
        back, unit = int(match[1] == "last"), match[2]
        if unit == "week":
            return _span(today - timedelta(days=today.weekday() + 7 * back), unit)
        first = today.replace(day=1, month=1 if unit == "year" else today.month)
        return _span(_add_months(first, -back * (12 if unit == "year" else 1)), unit)
    if match := re.fullmatch(r"-?([0-9]+(?:\.[0-9]+)?|an? ) ?([a-z]+?)s?(?: ago)?", text):
        number = 1 if match[1].startswith("a") else float(match[1])
        if match[2] in _SECONDS:
            return _moment(now.timestamp() - number * _SECONDS[match[2]])
        if match[2] in ("month", "year"):
            return _moment(_add_months(now, -round(number * (12 if match[2] == "year" else 1))).timestamp())
    return None


def _digits(text: str, now: datetime) -> Span | None:
    """Parse a time in digits: seconds since 1970, a year, 20260301, or Grid Engine's [[CC]YY]MMDDhhmm[.SS]."""
    if not (match := re.fullmatch(r"(@)?([0-9]+)(\.[0-9]+)?", text)):
        return None
    digits, tail = match[2], match[3] or ""
    readings = [_moment(float(digits + tail))] if match[1] or len(digits) in (9, 10) else []
    stamps = {
        4: [(digits + "01010000", "year")],
        6: [(digits + "010000", "month")],
        8: [(digits + "0000", "day"), (f"{now.year}{digits}", "minute")],
        10: [(f"{now.year // 100}{digits}", "minute")],
        12: [(digits, "minute")],
        14: [(digits, "second")],
    }
    for stamp, unit in [] if match[1] or len(tail) not in (0, 3) else stamps.get(len(digits), []):
        with contextlib.suppress(ValueError):
            month, day, hour, minute = (int(stamp[index : index + 2]) for index in (4, 6, 8, 10))
            moment = datetime(int(stamp[:4]), month, day, hour, minute, int(stamp[12:] or tail[1:] or 0))
            readings.append(_span(moment, "second" if tail else unit))
    if not readings or min(span.begin for span in readings) > datetime(_YEARS.stop, 1, 1).timestamp():
        raise ValueError
    # Ten digits can be both a Unix time and YYMMDDhhmm. The two are years apart, so take the one nearer to now.
    return min(readings, key=lambda span: abs(span.begin - now.timestamp()))


def _written(text: str, now: datetime) -> Span | None:
    from dateutil import parser

    text = re.sub(r"^\[?(\d+/[A-Za-z]{3}/\d{4}):(.*?)\]?$", r"\1 \2", text)  # as web servers log it
    text = re.sub(r"(?i)\b(?:UTC|GMT) ?(?=[+-]\d)", "", text)  # dateutil takes UTC+2 for two hours behind
    dotted = re.match(r"\d\d?\.\d\d?\.", text) is not None
    if (pair := re.match(r"(\d\d?)[/-](\d\d?)\b", text)) and len({int(pair[1]), int(pair[2])} & set(range(13))) == 2:
        raise _Ambiguous(f"{text!r} may be day first or month first; write it as YEAR-MONTH-DAY")
    # Parse with two different defaults: the fields that differ are not in the text. Both years have a 29 February.
    defaults = datetime(2000, 1, 1), datetime(2004, 3, 2, 1, 1, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", parser.UnknownTimezoneWarning)
        try:
            one, other = (parser.parse(text, default=default, dayfirst=dotted) for default in defaults)
        except parser.UnknownTimezoneWarning:
            raise _Ambiguous(f"the time zone of {text!r} is not known here; give an offset, like +01:00") from None
    given = [unit for unit in _UNITS if getattr(one, unit) == getattr(other, unit)]
    if not given or given != list(_UNITS[_UNITS.index(given[0]) : _UNITS.index(given[-1]) + 1]):
        return None
    moment = one.replace(**{unit: getattr(now, unit) for unit in _UNITS[: _UNITS.index(given[0])]}, microsecond=0)
    if given[0] == "month" and moment.date() > now.date():
        moment = moment.replace(year=now.year - 1)  # "December", in January
    return _span(moment, given[-1])


def shown(seconds: float | None) -> str:
    return "-" if seconds is None else f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"
