"""The shapes at which an op is checked and timed."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from opstrata.signatures._table import OpTable

_standard: OpTable[list[dict[str, Any]]] = OpTable("shapes")
_benchmark: OpTable[list[dict[str, Any]]] = OpTable("benchmark shapes")


def set_standard_shapes(op_family: str, op_mode: str, shapes: Iterable[Mapping[str, Any]]) -> None:
    """Set the small shapes that an op is checked at.

    Args:
        op_family: The op's namespace, such as "opstrata".
        op_mode: The op's name within it.
        shapes: Each holds the keywords of its generator's `generate`.
    """
    _standard[op_family, op_mode] = _copied(shapes)


def get_standard_shapes(op_family: str, op_mode: str) -> list[dict[str, Any]]:
    """A copy of an op's standard shapes.

    Args:
        op_family: The op's namespace, such as "opstrata".
        op_mode: The op's name within it.

    Raises:
        KeyError: If it has none. It lists the ops that have some.
    """
    return _copied(_standard[op_family, op_mode])


def set_benchmark_shapes(op_family: str, op_mode: str, shapes: Iterable[Mapping[str, Any]]) -> None:
    """Set the shapes that an op is timed at.

    Args:
        op_family: The op's namespace, such as "opstrata".
        op_mode: The op's name within it.
        shapes: Each holds the keywords of its generator's `generate`.
    """
    _benchmark[op_family, op_mode] = _copied(shapes)


def get_benchmark_shapes(op_family: str, op_mode: str) -> list[dict[str, Any]]:
    """A copy of an op's benchmark shapes, or of its standard ones if it has none.

    Args:
        op_family: The op's namespace, such as "opstrata".
        op_mode: The op's name within it.

    Raises:
        KeyError: If it has neither.
    """
    table = _benchmark if (op_family, op_mode) in _benchmark else _standard
    return _copied(table[op_family, op_mode])


def _copied(shapes: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    listed = list(shapes)
    if isinstance(shapes, Mapping) or not all(isinstance(shape, Mapping) for shape in listed):
        raise TypeError(f"shapes must be a list of dicts such as [{{'tokens': 1}}], got {shapes!r}")
    return [copy.deepcopy(dict(shape)) for shape in listed]
