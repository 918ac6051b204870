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
_CLOCK_ERROR = 300  # seconds by which the clock that a time was read from may be ahead
_CLOCK = r"\d\d?(?::\d\d){0,2}(?: ?[ap]m)?"
_CLOCKS = re.compile(
    rf"(?P<day>.*[ T])??(?=[^ ]*:|.*[ap]m)(?P<first>{_CLOCK})(?P<dash> ?(?:-|\u2013|\.\.) ?| to | until )"
    rf"(?P<last>{_CLOCK})(?: ?(?P<zone>UTC|GMT|Z| [+-]\d\d:?\d\d))?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Span:
    begin: float
    end: float  # the first moment after it
    is_whole: bool = False  # it is a range or has no time of day, so that a period up to it includes it


def parse(text: str, now: datetime | None = None) -> Span:
    """Return the span that a text names, in local time unless it has a zone. Raise a ValueError with examples."""
    now = now or datetime.now()
    words = " ".join(text.strip("\"' \t\r\n").split())
    try:
        if span := _range(words, now) or _single(words, now):
            return span
    except _Ambiguous:
        raise
    except (ValueError, ArithmeticError, OSError):
        pass
    raise ValueError(f"{text!r} is not a time; try {EXAMPLES}")


def parse_past(text: str, now: datetime | None = None) -> Span:
    """Parse the time of something that has happened. A time of day that has not come yet is yesterday's."""
    now = now or datetime.now()
    span = parse(text, now)
    if span.begin > now.timestamp() + _CLOCK_ERROR and "day" not in text.lower():
        return parse(text, now - timedelta(days=1))
    return span


class _Ambiguous(ValueError):
    pass


def _single(text: str, now: datetime) -> Span | None:
    return _relative(text.lower(), now) or _digits(text, now) or _written(text, now)


def _range(text: str, now: datetime) -> Span | None:
    """Parse two times of day, such as 01:00-02:00, or two times around `to` or `..`. It ends as the second begins."""
    if match := _CLOCKS.fullmatch(text):
        day, first, dash, last = match["day"] or "", match["first"], match["dash"], match["last"]
        if _is_offset(text, day, first, dash, last):
            return None
        if not re.search(r":|[ap]m", first, re.I):  # as in 1-2pm
            first += last[-2:] if last[-1] in "mM" else ":00"
        last += ":00" * last.isdecimal()
        one, other = (_single(f"{day}{clock} {match['zone'] or ''}".strip(), now) for clock in (first, last))
        if not one or not other:
            return None
        begin, end = (datetime.fromtimestamp(span.begin) for span in (one, other))
        if end < begin:  # it crosses midnight: the last one, unless the day is given
            begin, end = (begin, end + timedelta(days=1)) if day else (begin - timedelta(days=1), end)
        return Span(begin.timestamp(), end.timestamp(), is_whole=True)
    if len(parts := re.split(r"(?i) ?\.\. ?| (?:to|until|-|\u2013) (?!\d{4}$)", text)) != 2:
        return None
    if not (one := _single(parts[0], now)) or not (other := _single(parts[1], now)):
        raise ValueError
    if (stop := other.end if other.is_whole else other.begin) <= one.begin:
        raise _Ambiguous(f"{text!r} ends before it begins")
    return Span(one.begin, stop, is_whole=True)


def _is_offset(text: str, day: str, first: str, dash: str, last: str) -> bool:
    """Return whether the second of two times of day is really an offset from UTC. Raises if it could be either."""
    offset = re.fullmatch(r"(0\d|1[0-2])(:[03]0)?", last)
    if not offset or dash not in ("-", " -") or ":" not in first:
        return False
    if dash == " -" or day.endswith("T"):
        return True
    if not re.search(r"\d", day):
        return False
    if first.count(":") == 2 or first.zfill(5) >= f"{offset[1]}{offset[2] or ':00'}":
        return True
    raise _Ambiguous(
        f"{text!r} may be a range or a time with an offset; write '{first} to {last}' or '{first} -{last}'"
    )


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
