"""Shapes as people type them: in `--shape` flags, or as mappings."""

import itertools
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from opstrata.harness.errors import UsageError, unknown

MAX_SHAPES = 4096

Shape = dict[str, Any]
# Each key that a shape may have, with a value of the right type.
Keys = Mapping[str, Any]


def from_flags(flags: Iterable[str], keys: Keys) -> list[Shape]:
    """Every combination of the values in flags such as `tokens=1,512`."""
    values: dict[str, list[Any]] = {}
    for flag in flags:
        where, (name, equals, text) = f"--shape {flag}", flag.partition("=")
        if not equals or "=" in text:
            raise UsageError(f"{where}: write one key in each --shape, as in --shape tokens=1,512")
        if re.search(r"\d,0\d", text):
            raise UsageError(f"{where}: commas separate values; write 4096, and not 4,096")
        key = _key(name, keys, where)
        values.setdefault(key, []).extend(value_of(v, key, keys, where) for v in text.split(","))
    return combine(values)


def from_objects(objects: Any, keys: Keys, source: object) -> list[Shape]:
    """One mapping or a list of them. A value that is a list gives a shape for each member."""
    shapes: list[Shape] = []
    for number, item in enumerate(objects if isinstance(objects, list | tuple) else [objects], 1):
        where = f"{source}, shape {number}"
        if not isinstance(item, Mapping) or not item:
            raise UsageError(f'{where}: expected sizes such as {{"tokens": 1}}, got {item!r:.40}')
        values = {}
        for key, given in zip(header_of(list(item), keys, where), item.values(), strict=True):
            several = isinstance(given, list) and not isinstance(keys[key], list | tuple)
            members = given if several and given else [given]
            values[key] = [value_of(member, key, keys, where) for member in members]
        shapes += combine(values)
        check_count(len(shapes))
    return shapes


def combine(values: Mapping[str, Sequence[Any]]) -> list[Shape]:
    check_count(math.prod(map(len, values.values())))
    return [dict(zip(values, row, strict=True)) for row in itertools.product(*values.values())]


def whole_number(value: Any) -> int:
    """Raises ValueError, with the cause, for all that is not plainly a size."""
    text = unicodedata.normalize("NFKC", str(value)).strip()
    if isinstance(value, str) and re.fullmatch(r"\d{1,3}([.,' ]\d{3})+([.,]0+)?", text):
        raise ValueError(f"{text!r} is ambiguous; write one whole number with no separators")
    text = re.sub(r",(0{1,2})$", r".\1", text)  # A decimal comma.
    if re.fullmatch(r"\+?\d[\d_]{0,30}(\.\d*)?([eE][+-]?\d{1,2})?", text):
        number = Decimal(text)
        if number == number.to_integral_value():
            return int(number)
    raise ValueError(f"{value!r:.40} is not a whole number of 0 or more")


def check_count(count: int) -> None:
    if count > MAX_SHAPES:
        raise UsageError(f"that makes {count} shapes, and the limit is {MAX_SHAPES}")


def normal(name: object) -> str:
    """`Head Size`, `head-size` and `headSize` are all `head_size`."""
    text = unicodedata.normalize("NFKC", str(name)).strip("\ufeff\u200b \t")
    text = text.lstrip("# ") or text  # numpy writes its header as a comment.
    return re.sub(r"[\s-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text)).lower()


def _key(name: object, keys: Keys, where: str) -> str:
    if (exact := str(name).strip()) in keys:
        return exact
    for key in keys:
        if normal(key).replace("_", "") == normal(name).replace("_", ""):
            return key
    raise UsageError(f"{where}: {unknown('shape key', exact[:40], keys)}")


def header_of(names: Sequence[object], keys: Keys, where: str) -> list[str]:
    header = [_key(name, keys, where) for name in names]
    for key in header:
        if header.count(key) > 1:
            raise UsageError(f"{where}: {key} is given twice")
    return header


def value_of(value: Any, key: str, keys: Keys, where: str) -> Any:
    example, text = keys[key], str(value).strip()
    try:
        if not text:
            raise ValueError("the value is missing")
        if type(example) is int or (example is None and isinstance(value, str)):
            return whole_number(value)
        if not isinstance(value, str):
            return value
        if isinstance(example, bool):
            if text.lower() not in ("true", "false", "1", "0"):
                raise ValueError(f"{text!r:.40} is neither true nor false")
            return text.lower() in ("true", "1")
        return float(text) if isinstance(example, float) else text
    except ValueError as error:
        raise UsageError(f"{where}: {key}: {error}") from None
