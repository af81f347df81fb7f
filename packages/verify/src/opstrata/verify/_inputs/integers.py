"""Turn a call's ordinary indices, lengths and offsets into hard ones."""

from typing import Any

import torch
from torch import Tensor

from opstrata.harness.nesting import Arguments, replaced, tensors_of
from opstrata.harness.tensors import are_identical, copy_of
from opstrata.verify._findings import Invalid
from opstrata.verify._inputs.roles import IGNORE_INDEX, LARGE_COUNT, IntegerRoles, Range, extents_of
from opstrata.verify._oracle.accidents import is_meant, watched_results
from opstrata.verify._subject import Subject

# How far each kind is from the edge of a block.
_EDGES = {"below-edges": -1, "edges": 0, "above-edges": 1}
_PADDINGS = ("padding", "all-padding")
INTEGER_KINDS = ("zero", "one", "last", *_EDGES, "repeated", *_PADDINGS)

_BLOCKS = (4096, 2048, 1024, 512, 256, 128, 64, 32, 16, 8)
_MOST_STALE_ROWS = 8


def with_hard_integers(
    subject: Subject, arguments: Arguments, roles: IntegerRoles, path: str, kind: str
) -> dict[str, Any]:
    """The call with integers of this kind in one tensor, and in those that follow from it.

    Padding is -1, or if the reference refuses that, a negative argument or torch's `ignore_index`.

    Raises:
        Invalid: If the kind does not suit the tensor, or the reference does not take it on purpose.
    """
    try:
        return _with_hard_integers(subject, arguments, roles, path, kind, padding=-1)
    except Invalid:
        if kind not in _PADDINGS:
            raise
    negative = [value for value in arguments.values() if type(value) is int and value < -1]
    return _with_hard_integers(subject, arguments, roles, path, kind, [*negative, IGNORE_INDEX][0])


def _with_hard_integers(
    subject: Subject, arguments: Arguments, roles: IntegerRoles, path: str, kind: str, padding: int
) -> dict[str, Any]:
    tensors = tensors_of(arguments)
    changed = _changed_tensors(arguments, roles, path, kind, padding)
    if all(torch.equal(tensor, tensors[each]) for each, tensor in changed.items()):
        raise Invalid(f"{kind} leaves {path} as it is")
    try:
        hard = made_consistent(replaced(arguments, changed), roles)
    except ValueError as error:
        raise Invalid(str(error)) from None
    is_padding = kind in _PADDINGS
    if not is_meant(subject, arguments, hard, may_overwrite=is_padding):
        raise Invalid(f"the reference does not take {kind} in {path} on purpose")
    if is_padding and _counts_from_the_end(subject, hard, roles.ranges[path], path):
        raise Invalid(f"the reference counts a negative index in {path} from the end")
    return hard


def _changed_tensors(
    arguments: Arguments, roles: IntegerRoles, path: str, kind: str, padding: int
) -> dict[str, Tensor]:
    tensors = tensors_of(arguments)
    if tensors[path].dtype == torch.bool and kind in ("zero", "one"):
        return {path: torch.full_like(tensors[path], kind == "one")}
    for group in roles.segments:
        if path in group.forms and kind not in _PADDINGS:
            lengths = group.lengths(tensors)
            hard = _hard_segments(lengths, kind)
            return group.written(hard if group.total else hard.minimum(lengths), tensors)
    if path not in roles.ranges:
        raise Invalid(f"{path} holds no indices, lengths or offsets that can change")
    role, tensor = roles.ranges[path], tensors[path]
    values, top = torch.atleast_1d(tensor).long(), role.top(extents_of(arguments))
    if kind in _PADDINGS:
        values = _padded(values, role, top, kind, padding)
    else:
        values = _hard_range(values, role, top, kind)
    return {path: copy_of(values.view(tensor.shape), like=tensor, dtype=tensor.dtype)}


def made_consistent(arguments: Arguments, roles: IntegerRoles) -> dict[str, Any]:
    """With lengths raised to those that they must cover, and each `max_seqlen` brought up to date.

    Raises:
        ValueError: If that cannot be done.
    """
    tensors, extents = tensors_of(arguments), extents_of(arguments)
    for low, high in roles.orders:
        lengths = roles.lengths(tensors)
        if lengths[low].shape != lengths[high].shape:
            raise ValueError(f"{low} and {high} must describe the same sequences")
        if (lengths[low] <= lengths[high]).all():
            continue
        top = roles.ranges[high].top(extents) if high in roles.ranges else None
        if top is None or lengths[low].max() > top:
            raise ValueError(f"{low} must not be longer than {high}")
        tensors[high] = lengths[high].maximum(lengths[low]).to(tensors[high].dtype)
    longest = {
        p: max(each.flatten().tolist(), default=0) for p, each in roles.lengths(tensors).items()
    }
    for name, path in roles.caps.items():
        if longest[path] > arguments[name]:
            raise ValueError(f"{path} must not be longer than {name}")
    return replaced(arguments, tensors) | {name: longest[p] for name, p in roles.maxima.items()}


def _edges(kind: str, top: int) -> list[int]:
    return [block + _EDGES[kind] for block in _BLOCKS if block + _EDGES[kind] <= top]


def _hard_segments(lengths: Tensor, kind: str) -> Tensor:
    """Other lengths with the same sum."""
    count, total = len(lengths), int(lengths.sum())
    hard, takes_the_rest = torch.zeros_like(lengths), count - 1
    if kind == "zero":  # The first is empty, and so is every other one.
        hard[1::2] = lengths[1::2]
        takes_the_rest = min(1, count - 1)
    elif kind == "repeated":  # The last ones are empty, as in a batch that is padded.
        hard[: count // 2] = lengths[: count // 2]
        takes_the_rest = 0
    elif kind == "one":
        hard[: min(count, total)] = 1
        takes_the_rest = 0
    elif kind in _EDGES:
        for index in range(count - 1):
            room = (total - int(hard.sum())) * 2 // 3
            hard[index] = next(iter(_edges(kind, room)), 1 if room else 0)
    hard[takes_the_rest] += total - hard.sum()
    return hard


def _hard_range(values: Tensor, role: Range, top: int | None, kind: str) -> Tensor:
    if role.is_count:
        top = LARGE_COUNT
    if kind == "repeated":
        return values[:1].expand(values.shape).contiguous() if role.may_repeat else values
    # With no limit known, only what lies among the given values is sure to be valid.
    if top is None:
        least, most = min(int(values.min()), 0), int(values.max())
    else:
        least, most = 0, top
    wanted = _edges(kind, most) if kind in _EDGES else [{"zero": 0, "one": 1, "last": most}[kind]]
    wanted = [value for value in wanted if least <= value <= most]
    hard = values.contiguous().clone()
    if role.may_repeat and (role.is_length or values.ndim == 1):
        places = hard.view(-1) if len(wanted) > 1 else hard.view(-1)[::2]
        if wanted:
            for index in range(min(len(places), 64)):
                places[index] = wanted[index % len(wanted)]
    else:
        for row, value in zip(range(len(hard)), wanted, strict=False):
            _swap_in(hard, row, value, role.may_repeat)
    if top is None and not (role.may_repeat and kind == "last"):
        hard = _no_larger(hard, values, role)
    return hard.sort().values if is_sorted(values) else hard


def _no_larger(hard: Tensor, values: Tensor, role: Range) -> Tensor:
    """Each element may have a limit of its own, such as the room in its row."""
    return hard.minimum(values) if role.may_repeat else values


def _swap_in(values: Tensor, row: int, value: int, may_repeat: bool) -> None:
    """Put the value first in this row, without making it occur twice where it must not."""
    first = (row, *[0] * (values.ndim - 1))
    scope = values[row] if may_repeat else values
    scope.masked_fill_(scope == value, int(values[first]))
    values[first] = value


def _padded(values: Tensor, role: Range, top: int | None, kind: str, padding: int) -> Tensor:
    """If the values have a padding of their own, that one is used."""
    if values.min() < 0:
        padding = int(values.min())
    if role.is_length or (top is None and not role.has_hidden_limit and values.min() >= 0):
        return values
    if kind == "all-padding":
        return torch.full_like(values, padding)
    if is_sorted(values):
        return values.masked_fill(torch.arange(len(values)) >= len(values) // 2, padding)
    rows = values.reshape(len(values), -1)
    is_padding = (torch.arange(rows.shape[0])[:, None] + torch.arange(rows.shape[1])) % 2 == 0
    return rows.masked_fill(is_padding, padding).view(values.shape)


def is_sorted(values: Tensor) -> bool:
    """Whether they ascend, and are too many for that to be chance."""
    return values.ndim == 1 and len(values) >= 5 and bool((values.diff() >= 0).all())


def _counts_from_the_end(subject: Subject, padded: Arguments, role: Range, path: str) -> bool:
    """As an index into a Python list does, where no torch op would show it."""
    top, tensor = role.top(extents_of(padded)), tensors_of(padded)[path]
    if top is None:
        return False
    wrapped = replaced(padded, {path: tensor.where(tensor >= 0, tensor + top + 1)})
    first, second = (watched_results(subject, each) for each in (padded, wrapped))
    return first is not None and second is not None and are_identical(first, second)


def with_stale_indices(subject: Subject, arguments: Arguments, path: str) -> Tensor | None:
    """The table with -1 at the end of its first rows, as far as the reference ignores them."""
    table, usual = tensors_of(arguments)[path], watched_results(subject, arguments)
    if table.ndim != 2 or usual is None:
        return None

    def is_ignored(row: int, start: int) -> bool:
        for filler in (-1, 0, 1):
            changed = table.clone()
            changed[row, start:] = filler
            results = watched_results(subject, replaced(arguments, {path: changed}))
            if results is None or not are_identical(results, usual):
                return False
        return True

    stale = copy_of(table)
    for row in range(min(len(table), _MOST_STALE_ROWS)):
        low, high = 0, table.shape[1]
        if not is_ignored(row, high - 1):
            continue
        while low < high:
            middle = (low + high) // 2
            if is_ignored(row, middle):
                high = middle
            else:
                low = middle + 1
        stale[row, low:] = -1
    return None if torch.equal(stale, table) else stale
