"""Notice where a reference takes a call only by accident, and not because it means to."""

import math
import sys
from collections.abc import Hashable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opstrata.harness.nesting import Arguments, map_tensors, tensors_in
from opstrata.harness.tensors import Results, are_identical, is_number_type
from opstrata.verify import _torch
from opstrata.verify._emulator import OverBudget
from opstrata.verify._oracle import aten
from opstrata.verify._subject import Subject

_INDEXING = ("index", "index_put", "_index_put_impl")
_ACCUMULATING = ("index_add", "scatter_add", "scatter_reduce", "index_reduce", "bincount")
_SHIFTS = ("__lshift_", "__rshift_", "bitwise_left_shift", "bitwise_right_shift")
_SOFTMAXES = {"softmax", "log_softmax", "logsumexp", "scaled_dot_product_attention"}
_MOST_OPS = 50_000
_MOST_ASKED_FOR = 2**28  # Elements.


class Accidents(_torch.DispatchMode):
    """A dispatch mode that notes what one run of a reference may do by accident.

    That is to count an index from the end, to broadcast, or to write to an element twice. A run of
    very many ops, or with a huge result, raises OverBudget.

    Args:
        redirects: Send each negative element of an index tensor to row 0, and not round to the
            end. If the results stay the same, the reference drops what it picks there.

    Attributes:
        wrapped_tensors: The places in the code where an index tensor had a negative element.
        wrapped_numbers: Those where a plain index or an end of a slice was negative.
        stretched: Each operand's dimension of size 1 that was broadcast, with its place.
        matched: Each such dimension that was as large as the result's.
        overwrites: Whether one op wrote to an element twice, so that its order decides.
        accumulates: Whether an op added into elements that an index picks.
        divides_by_zero: Whether anything was divided by the plain number 0.
        cuts: Where each slice ended, and how long each part of a split was.
        shifts_too_far: Whether bits were shifted by less than none, or by more than there are.
    """

    def __init__(self, redirects: bool = False) -> None:
        super().__init__()
        self.wrapped_tensors: set[Hashable] = set()
        self.wrapped_numbers: set[Hashable] = set()
        self.stretched: set[Hashable] = set()
        self.matched: set[Hashable] = set()
        self.overwrites = False
        self.accumulates = False
        self.divides_by_zero = False
        self.cuts: set[int] = set()
        self.shifts_too_far = False
        self._redirects = redirects
        self._ops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._ops += 1
        if self._ops > _MOST_OPS:
            raise OverBudget
        name, kwargs = aten.name_of(func), kwargs or {}
        if _asked_for_size(name, args) > _MOST_ASKED_FOR:
            raise OverBudget
        if name in _INDEXING:
            args = (args[0], [self._watched(index) for index in args[1]], *args[2:])
            if name != "index":
                self._note_put(args[1], accumulates=len(args) > 3 and args[3])
        elif name in ("select", "slice"):
            if any(isinstance(each, int) and each < 0 for each in args[2:4]):
                self.wrapped_numbers.add(_place_in_reference())
            self.cuts.update(args[3:4])
        elif name == "split_with_sizes":
            self.cuts.update(args[1])
        elif name == "div" and not isinstance(args[1], Tensor):
            self.divides_by_zero |= args[1] == 0
        elif name in _SHIFTS and isinstance(args[1], Tensor):
            width = 8 * torch.result_type(*args[:2]).itemsize
            self.shifts_too_far |= bool(((args[1] < 0) | (args[1] >= width)).any())
        elif name in _ACCUMULATING:
            self.accumulates = True
        elif name in ("scatter", "index_copy") and isinstance(args[3], Tensor):
            dim = args[1] if name == "scatter" else 0
            ordered = args[2].sort(dim).values
            if ordered.ndim and (ordered.diff(dim=dim) == 0).any():
                self.overwrites = True
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and (torch.Tag.pointwise in func.tags or name == "copy"):
            self._note_broadcasts([each for each in args if isinstance(each, Tensor)], result)
        return result.zero_() if name in aten.EMPTIES else result  # So that runs can be compared.

    def _note_broadcasts(self, operands: list[Tensor], result: Tensor) -> None:
        place = _place_in_reference() if len(operands) > 1 else None
        if place is None:
            return
        for number, operand in enumerate(operands):
            for dim in range(-operand.ndim, 0):
                if operand.shape[dim] > 1:
                    self.matched.add((place, number, dim))
                elif operand.shape[dim] != result.shape[dim]:
                    self.stretched.add((place, number, dim))

    def _watched(self, index: Tensor | None) -> Tensor | None:
        if index is None or not _holds_positions(index) or not (index < 0).any():
            return index
        self.wrapped_tensors.add(_place_in_reference())
        return index.clamp(min=0) if self._redirects else index

    def _note_put(self, indices: list[Tensor | None], accumulates: bool) -> None:
        given = [index for index in indices if index is not None]
        if accumulates:
            self.accumulates = True
        elif given and all(map(_holds_positions, given)):
            targets = torch.stack([each.flatten() for each in torch.broadcast_tensors(*given)], 1)
            if len(targets) > 1 and len(targets.unique(dim=0)) < len(targets):
                self.overwrites = True


def _asked_for_size(name: str, args: Any) -> float:
    """How large a result the op is told to make, which hard integers can turn into gigabytes."""
    if name in ("bincount", "repeat_interleave") and args[0].numel():
        return 0 if args[0].is_floating_point() else int(args[0].max())
    if name == "arange":
        return float(args[0] if len(args) == 1 else args[1] - args[0])
    if name.removeprefix("new_") in ("empty", "zeros", "ones", "full"):
        return math.prod(args[1] if name.startswith("new_") else args[0])
    return 0


def watched_results(
    subject: Subject, arguments: Arguments, accidents: Accidents | None = None
) -> Results | None:
    """What the reference yields, or None if it refuses the call or takes very long."""
    try:
        with accidents or Accidents():
            return subject.reference_results(arguments)
    except (Exception, OverBudget):
        return None


def is_meant(subject: Subject, usual: Arguments, hard: Arguments, may_overwrite: bool) -> bool:
    """Whether the reference takes the `hard` integers on purpose, as it does the `usual` ones."""
    before, after = Accidents(), Accidents()
    usual_results = watched_results(subject, usual, before)
    hard_results = watched_results(subject, hard, after)
    if usual_results is None or hard_results is None:
        return False
    if after.wrapped_numbers - before.wrapped_numbers:
        return False
    if after.shifts_too_far and not before.shifts_too_far:
        return False
    if after.overwrites and not before.overwrites and not may_overwrite:
        return False
    if _has_nan(hard_results) and not _has_nan(usual_results):  # Such as the mean of nothing.
        return False
    if after.wrapped_tensors and _uses_what_wraps(subject, hard, hard_results):
        return bool(before.wrapped_tensors) and _uses_what_wraps(subject, usual, usual_results)
    return True


def broadcasts_by_accident(subject: Subject, usual: Arguments, other: Arguments) -> bool:
    """Whether the other call passes only because a size of 1 is stretched, where usually two sizes
    are equal. A row of 3, cut in halves of 2 and 1, is such a call."""
    before, after = Accidents(), Accidents()
    watched_results(subject, usual, before)
    watched_results(subject, other, after)
    return bool(after.stretched & (before.matched - before.stretched))


def asks_for_rank(subject: Subject, arguments: Arguments) -> bool:
    """Whether the reference reads `ndim`, and so takes another rank on purpose if it takes one."""
    calls = _FunctionRecorder()
    with calls:
        watched_results(subject, arguments)
    return not calls.seen.isdisjoint([Tensor.dim, Tensor.ndimension, Tensor.ndim.__get__])  # type: ignore[attr-defined]


def takes_softmax(subject: Subject, arguments: Arguments) -> bool:
    """Whether the reference does, by a function of torch's or with a maximum and `exp`."""
    calls = _FunctionRecorder()
    with calls:
        watched_results(subject, arguments)
    names = {getattr(each, "__name__", "") for each in calls.seen}
    return bool(names & _SOFTMAXES or (names & {"exp", "exp2"} and names & {"max", "amax"}))


class _FunctionRecorder(TorchFunctionMode):
    """Lists the torch functions that the reference itself calls."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[Any] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("opstrata.verify"):
            self.seen.add(func)
        return func(*args, **(kwargs or {}))


def _uses_what_wraps(subject: Subject, arguments: Arguments, results: Results) -> bool:
    redirected = watched_results(subject, arguments, Accidents(redirects=True))
    if redirected is None:
        return True
    return not are_identical(map_tensors(_unsigned, redirected), map_tensors(_unsigned, results))


def _unsigned(_: str, tensor: Tensor) -> Tensor:
    """A row that is multiplied by 0 is dropped, though its zeros keep its signs."""
    return tensor.double() + 0.0 if is_number_type(tensor.dtype) else tensor


def _has_nan(results: Results) -> bool:
    floats = [tensor for tensor in tensors_in(results) if is_number_type(tensor.dtype)]
    return any(tensor.float().isnan().any() for tensor in floats)


def _holds_positions(index: Tensor) -> bool:
    return index.dtype in (torch.int32, torch.int64)


def _place_in_reference() -> Hashable:
    """The instruction of the reference's own code that is running."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module != __name__ and module.partition(".")[0] != "torch":
            if not module.startswith("opstrata.emulator"):
                return frame.f_code, frame.f_lasti
        frame = frame.f_back
    return None
