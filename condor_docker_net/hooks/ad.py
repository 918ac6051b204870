"""Picking single lines out of the ads that HTCondor hands to hooks. Real parsing is the daemon's work."""

_UNIVERSES_WITHOUT_A_SLOT = (b"7", b"9", b"12")  # scheduler, grid, local


def raw_value(ad: bytes, name: bytes) -> bytes | None:
    prefix = name.lower() + b" = "
    for line in ad.split(b"\n"):
        if line[: len(prefix)].lower() == prefix:
            return line[len(prefix) :].strip()
    return None


def passes_through(ad: bytes) -> bool:
    return raw_value(ad, b"JobUniverse") in _UNIVERSES_WITHOUT_A_SLOT


def read(path: bytes | None) -> bytes:
    """The content of a file that the starter named, or nothing if there is none."""
    try:
        with open(path or b"", "rb") as file:
            return file.read()
    except OSError:
        return b""


def quote(text: str) -> str:
    """A string literal that reads the same in old and new ClassAd syntax."""
    plain = (letter if letter.isprintable() else " " for letter in text)
    return '"' + "".join(plain).replace("\\", "/").replace('"', "'") + '"'
