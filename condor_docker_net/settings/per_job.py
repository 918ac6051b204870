"""Knobs that can differ by job: a plain value, or a ClassAd expression over the slot and job ad that gives one."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import classad2

from . import ads, expressions, parsers

_MAX_VALUE = 1 << 16

T = TypeVar("T")


@dataclass(frozen=True)
class PerJob(Generic[T]):
    expression: str
    parse: Callable[[str], T] = field(compare=False)
    constant: T | None = None  # if it is the same for all jobs

    def known_values(self) -> list[T]:
        """Return the values that stand in the knob itself. Raise a ValueError if one is unusable."""
        if self.constant is not None:
            return [self.constant]
        outcomes = (PerJob(text, self.parse) for text in expressions.constants(self.expression))
        values = (each.value(classad2.ClassAd(), classad2.ClassAd()) for each in outcomes)
        return [value for value in values if value is not None]

    def value(self, slot: Any, ad: Any) -> T | None:
        """Return the value for a job, or None if it is undefined. Raise a ValueError that quotes an unusable one."""
        if self.constant is not None or self.expression == "undefined":
            return self.constant
        result = ads.evaluate(self.expression, slot, ad)
        if result is classad2.Value.Undefined:
            return None
        if result is classad2.Value.Error or not isinstance(result, str | int | float):
            raise ValueError("expected a string or a number, but it gives neither")
        if len(text := str(result)) > _MAX_VALUE:
            raise ValueError(f"expected at most {_MAX_VALUE} characters")
        try:
            return self.parse(text)
        except ValueError as error:
            raise ValueError(f"{error}, but it gives {text[:100]!r}") from None


def per_job(parse: Callable[[str], T]) -> Callable[[str], PerJob[T]]:
    def accepts(word: str) -> bool:
        try:
            parse(word)
        except ValueError:
            return False
        return True

    def is_own_word(word: str) -> bool:
        """A knob that takes any name has no words of its own, and there a bare word stays an attribute."""
        return accepts(word) and not accepts("anyname")

    def read(text: str) -> PerJob[T]:
        if parsers.bare(text).lower() in ("", "undefined"):
            return PerJob("undefined", parse)
        complaint = "expected a ClassAd expression"
        if not re.search(r"(?i)\b(my|target)\.", text):
            try:
                value = parse(text)
            except ValueError as error:
                complaint = str(error)
            else:
                plain = value if isinstance(value, str | int | float) else " ".join(parsers.bare(text).split())
                return PerJob(classad2.quote(plain) if isinstance(plain, str) else str(plain), parse, value)
        try:
            tree = classad2.ExprTree(text)
        except (classad2.ClassAdException, ValueError):
            raise ValueError(complaint) from None
        # To ClassAds a mistyped word or unit is an undefined attribute, and the policy would silently be none.
        if re.fullmatch(r"[\w\s./'\"-]+", text) and not re.search(r"(?i)\b(my|target)\.", text):
            raise ValueError(complaint)
        policy = PerJob(expressions.with_quotes(" ".join(str(tree).split("\n")), is_own_word), parse)
        policy.known_values()  # a bad one would fail only when a job meets it
        return policy

    return read
