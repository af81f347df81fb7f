"""The formats of all of a kernel's tensor arguments."""

from collections.abc import Iterable, Iterator, Mapping
from collections.abc import Set as AbstractSet
from typing import Any

import torch

from opstrata.signatures._formats import ScaleFormat, TensorFormat, tensor_format
from opstrata.signatures._layout import mismatch


class FormatSignature(Mapping[str, TensorFormat]):
    """A read-only, hashable mapping from role to format, in order of role.

    A role is the name of a parameter. The scale of role `a` is the argument `a_scale`.
    A signature with no roles accepts every call.

    Args:
        formats: Each role's.

    Raises:
        ValueError: If a role is no name.
        TypeError: If a format is no `TensorFormat`.
    """

    __slots__ = ("_formats",)

    def __init__(self, formats: Mapping[str, TensorFormat]) -> None:
        for role, format in formats.items():
            if not isinstance(role, str) or not role.isidentifier():
                raise ValueError(f"a role must be the name of a parameter, got {role!r}")
            if not isinstance(format, TensorFormat):
                raise TypeError(f"role {role} must be a TensorFormat, got {format!r}")
        self._formats = dict(sorted(formats.items()))

    @property
    def by_dtype(self) -> bool:
        """Whether dtypes alone decide `rejects`, so that its verdict may be cached by them."""
        return all(format.scale is None for format in self._formats.values())

    def rejects(self, arguments: Mapping[str, Any]) -> str | None:
        """Which role differs from these arguments and how, or None if all match.

        An argument that is None matches any format. Only dtypes and shapes are read.
        """
        for role, format in self._formats.items():
            if role not in arguments:
                return f"{role} is not among the arguments ({', '.join(arguments)})"
            data, scale = arguments[role], f"{role}_scale"
            if data is None:
                continue
            if reason := mismatch(format, data, arguments.get(scale), role, scale):
                return reason
        return None

    def __getitem__(self, role: str) -> TensorFormat:
        return self._formats[role]

    def __iter__(self) -> Iterator[str]:
        return iter(self._formats)

    def __len__(self) -> int:
        return len(self._formats)

    def __hash__(self) -> int:
        return hash(tuple(self._formats.items()))

    def __str__(self) -> str:
        roles = [f"{role}: {format}" for role, format in self._formats.items()]
        return ", ".join(roles) or "any format"

    def __repr__(self) -> str:
        return f"FormatSignature({self._formats!r})"


class Signatures(tuple[FormatSignature, ...]):
    """A tuple of signatures that `|` joins with any other collection of them, without repeats."""

    __slots__ = ()

    def __or__(self, other: Iterable[FormatSignature]) -> "Signatures":
        return _union(self, other)

    def __ror__(self, other: Iterable[FormatSignature]) -> "Signatures":
        return _union(other, self)


def _union(*collections: Iterable[FormatSignature]) -> Signatures:
    joined: list[FormatSignature] = []
    for collection in collections:
        is_collection = isinstance(collection, AbstractSet | tuple | list)
        if not is_collection or not all(isinstance(each, FormatSignature) for each in collection):
            raise TypeError(f"| joins sets, tuples or lists of signatures, got {collection!r}")
        # A set's order differs between processes, and tools number a kernel's formats.
        joined += sorted(collection, key=str) if isinstance(collection, AbstractSet) else collection
    return Signatures(dict.fromkeys(joined))


def format_signature(**formats: TensorFormat) -> FormatSignature:
    """A signature with one format for each role, given by keyword in any order.

    Example:
        >>> format_signature(x=TensorFormat(torch.bfloat16), weight=TensorFormat(torch.float32))
    """
    return FormatSignature(formats)


def format_signatures(
    roles: str | Iterable[str],
    format: str,
    dtypes: torch.dtype | Iterable[torch.dtype],
    *,
    scale: ScaleFormat | None = None,
) -> Signatures:
    """One signature for each dtype, in which all roles have that dtype.

    Args:
        roles: The name of a parameter, or several.
        format: As for `tensor_format`.
        dtypes: One storage dtype, or several.
        scale: As for `tensor_format`.

    Returns:
        A tuple in order of dtype name. `|` joins it with another, or with a set of signatures.

    Raises:
        ValueError: There is no role or no dtype, or the format has no such dtype or scale.
    """
    names = [roles] if isinstance(roles, str) else list(roles)
    if not names:
        raise ValueError("roles is empty; name at least one parameter")
    distinct = {dtypes} if isinstance(dtypes, torch.dtype | str) else set(dtypes)
    if not distinct:
        raise ValueError("dtypes is empty; name at least one, such as {torch.bfloat16}")
    formats = [tensor_format(format, dtype, scale=scale) for dtype in sorted(distinct, key=str)]
    return Signatures(FormatSignature(dict.fromkeys(names, each)) for each in formats)
