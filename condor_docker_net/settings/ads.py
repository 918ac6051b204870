"""Parses ads, and takes values from them with care, because a job's owner controls its ad."""

import math
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import classad2

from .. import attributes

MAX_TEXT = 256
_MAX_NUMBER = 1 << 62
MAX_PRINTED = 16
_MAX_PRINTED_BYTES = 800

T = TypeVar("T", int, str)


def parse(text: bytes) -> Any:
    """Parse an ad in HTCondor's long form, skipping bad lines. Of two lines for one name, the later wins."""
    lines = [line for line in text.decode(errors="replace").replace("\0", "").split("\n") if line.strip()]
    whole = _parse("\n".join(lines))
    if whole is not None and len(whole) == len({line.partition("=")[0].strip().lower() for line in lines}):
        return whole
    # The library stops, without a word, at the first line that it cannot read.
    ad = classad2.ClassAd()
    for line in lines:
        if (part := _parse(line)) is not None:
            ad.update(part)
    return ad


def _parse(text: str) -> Any:
    try:
        return classad2.parseNext(text, classad2.ParserType.Old)  # `parseOne` would copy each attribute in Python
    except (classad2.ClassAdException, ValueError, StopIteration):
        return None


def of(values: Mapping[str, attributes.Value]) -> Any:
    return classad2.ClassAd({name: value for name, value in values.items() if value is not None})


def scalar(ad: Any, name: str) -> Any:
    """Return an attribute's value if it is a literal number, string or boolean, and otherwise None."""
    try:
        value = ad.get(name)
    except ValueError:  # an escape that is not UTF-8
        return None
    return value if type(value) in (int, float, str, bool) else None


def literal(ad: Any, name: str, kind: type[T]) -> T | None:
    value: T = scalar(ad, name)
    is_valid = type(value) is kind and (isinstance(value, str) or 0 <= value < _MAX_NUMBER)
    return value if is_valid else None


def expression(value: attributes.Value) -> str:
    """Format a value as a ClassAd literal on one line."""
    if isinstance(value, str):
        return str(classad2.quote("".join(letter if letter.isprintable() else " " for letter in value)))
    return "undefined" if value is None else repr(value)


def evaluate(expression: str, slot: Any, job: Any) -> object:
    return classad2.ExprTree(expression).eval(slot, job)


def is_name(name: str) -> bool:
    return name.isascii() and name.isidentifier() and len(name) < MAX_TEXT


def read_printed(text: str, earlier: dict[str, int | float | str]) -> tuple[dict[str, int | float | str], list[str]]:
    """Add the attributes in a hook's output to those of `earlier` hooks. Return all, and up to two complaints."""
    values, complaints = dict(earlier), []
    for line in filter(None, map(str.strip, text.removeprefix("\ufeff").splitlines())):
        name = line.partition("=")[0].strip()
        value = _plain(line.partition("=")[2]) if is_name(name) and len(line.encode()) < _MAX_PRINTED_BYTES else None
        if value is None or attributes.is_ours(name):
            complaints.append(
                f"{line[:60]!r}, which is not NAME = a plain value (text needs quotes), or has one of our names"
            )
        elif name not in values and len(values) >= MAX_PRINTED:
            complaints.append(f"more than {MAX_PRINTED} attributes")
        else:
            values[name] = value
    return values, complaints[:2]


def _plain(text: str) -> int | float | str | None:
    """Return a value only if the whole text is one. The long form's parser makes 10.2 of 10.20.0.1, and 5 of 5 GB."""
    if re.fullmatch(r"\s*\d+([-/]\d+)+", text):  # a date or a port such as 1/0/24, which ClassAds would calculate
        return None
    try:
        if not re.fullmatch(r'\s*"(?:[^"]|\\")*"', text):  # in the long form a backslash stands for itself
            classad2.ExprTree(text)
        value = classad2.parseOne(f"Value = {text}", classad2.ParserType.Old).eval("Value")
    except (classad2.ClassAdException, ValueError, KeyError, StopIteration):
        return None
    return value if type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value)) else None
