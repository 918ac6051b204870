"""Making typed values of JSON again."""

import dataclasses
from collections.abc import Sequence
from enum import Enum
from types import UnionType
from typing import Any, get_args, get_origin


def rebuild(kind: Any, value: Any) -> Any:
    """JSON has turned dataclasses into objects, tuples into lists, and enumerations into their values."""
    origin, arguments = get_origin(kind), get_args(kind)
    if value is None:
        return None
    if origin is UnionType:
        return rebuild(arguments[0], value)
    if origin is dict:
        return {key: rebuild(arguments[1], item) for key, item in value.items()}
    if origin in (list, tuple, Sequence):
        return (list if origin is list else tuple)(rebuild(arguments[0], item) for item in value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        kinds = {field.name: field.type for field in dataclasses.fields(kind)}
        return kind(**{name: rebuild(kinds[name], item) for name, item in value.items()})
    return kind(value) if isinstance(kind, type) and issubclass(kind, Enum) else value
