"""Picks single lines out of the ads that HTCondor hands to hooks, without the ClassAd library."""

import re

_UNIVERSES_WITHOUT_A_SLOT = (b"7", b"9", b"12")  # scheduler, grid, local


def raw_value(ad: bytes, name: bytes) -> bytes | None:
    """Return an attribute's unparsed value, or None. Of two lines for one name, the later wins."""
    prefix = b"\n" + name.lower() + b" = "
    if (found := (b"\n" + ad.lower()).rfind(prefix)) < 0:
        return None
    return ad[found + len(prefix) - 1 :].partition(b"\n")[0].strip()


def plain_string(ad: bytes, name: bytes) -> bytes | None:
    """Return an attribute's value if it is a string literal without escapes, and otherwise None."""
    match = re.fullmatch(rb'"([^"\\]*)"', raw_value(ad, name) or b"")
    return match[1] if match else None


def passes_through(ad: bytes) -> bool:
    return raw_value(ad, b"JobUniverse") in _UNIVERSES_WITHOUT_A_SLOT


def has_sandbox(ad: bytes) -> bool:
    """Return whether the job uses file transfer, in which case the starter has made its scratch directory the Iwd."""
    return raw_value(ad, b"OrigIwd") not in (None, raw_value(ad, b"Iwd"))


def quote(text: str) -> str:
    """Return a string literal that reads the same in old and new ClassAd syntax, replacing what would not."""
    plain = (letter if letter.isprintable() else " " for letter in text)
    return '"' + "".join(plain).replace("\\", "/").replace('"', "'") + '"'
