"""Frozen records from the JSON that `dataclasses.asdict` made of them, checked as they are read."""

import dataclasses
import math
import types
import typing
from functools import cache
from typing import Any, TypeVar

from opstrata.verify._errors import UsageError

T = TypeVar("T")

_hints = cache(typing.get_type_hints)


def read_record(kind: type[T], data: Any, path: object) -> T:
    """Raises UsageError, naming the file and the field. Unknown fields are ignored."""
    try:
        return _read(kind, data, "")  # type: ignore[no-any-return]
    except (ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}") from None


def _read(kind: Any, data: Any, where: str) -> Any:
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if data is None else _read(members[0], data, where)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(data, dict):
        values = {}
        for field in dataclasses.fields(kind):
            inner = f"{where}.{field.name}".lstrip(".")
            if field.name in data:
                values[field.name] = _read(_hints(kind)[field.name], data[field.name], inner)
            elif field.default is dataclasses.MISSING:
                raise ValueError(f"{inner} is missing")
        return kind(**values)
    if origin is tuple and isinstance(data, list):
        return tuple(_read(members[0], item, f"{where}[{i}]") for i, item in enumerate(data))
    if origin is dict and isinstance(data, dict):
        return {key: _read(members[1], item, f"{where}.{key}") for key, item in data.items()}
    # Every number that a record holds is a count, a size or a time.
    if kind in (int, float) and type(data) in (int, kind) and 0 <= data < math.inf:
        return kind(data)
    if kind is Any or (kind in (str, bool) and type(data) is kind):
        return data
    if origin is typing.Literal and data in members:
        return data
    raise ValueError(f"{where} cannot be {data!r:.40}")
