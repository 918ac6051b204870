"""Packs JSON for a trip between hosts, and unpacks what has arrived without trusting its size."""

import json
import zlib
from typing import Any

MAX_BYTES = 16 << 20  # unpacked


def pack(value: object, level: int = zlib.Z_DEFAULT_COMPRESSION) -> bytes:
    return zlib.compress(json.dumps(value, separators=(",", ":")).encode(), level)


def unpack(packed: bytes) -> Any:
    """Return what `pack` was given. Raises a ValueError if the data is damaged or too large."""
    unpacker = zlib.decompressobj()
    try:
        text = unpacker.decompress(packed, MAX_BYTES)
        if not unpacker.eof:
            raise ValueError(f"it is torn, or larger than {MAX_BYTES >> 20} MiB")
        return json.loads(text)
    except (zlib.error, RecursionError):
        raise ValueError("it is damaged") from None
