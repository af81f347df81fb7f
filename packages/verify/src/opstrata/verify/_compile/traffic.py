"""Count the bytes that a call moves, by running it on the emulator."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from opstrata.emulator.internal import TARGETS
from opstrata.harness.nesting import tensors_of
from opstrata.harness.tensors import distinct
from opstrata.platforms import get_platform
from opstrata.verify import _emulator, _torch
from opstrata.verify._checks.target import Target
from opstrata.verify._compile.report import Traffic
from opstrata.verify._inputs.case import Case
from opstrata.verify._inputs.maker import CallMaker
from opstrata.verify._lending import lent_to

_MAX_ELEMENTS = 2**21
_MAX_WORK = 1_300_000_000  # In lanes.


def count_traffic(
    launcher: Target, maker: CallMaker, index: int, target: str, elements: Callable[[Case], int]
) -> Traffic | None:
    """At the shape `index`, or as near to it as can be emulated. None if nowhere near can."""
    case: Case | None = maker.standard(index)
    while case is not None:
        try:
            if elements(case) <= _MAX_ELEMENTS:
                return _count(launcher, maker, case, target)
        except _emulator.OverBudget:
            pass
        except Exception:  # `opstrata verify` is what explains a kernel that does not run.
            return None
        case = _halved(case)
    return None


def _halved(case: Case) -> Case | None:
    """Rows go first, because their width decides how a kernel reads them."""
    sizes = dict(case.sizes)
    rows = "tokens" if "tokens" in sizes else next(iter(sizes), "")
    if sizes.get(rows, 0) > 8:
        return case.resized(**{rows: max(sizes[rows] // 4, 8)})
    key = max(sizes, key=sizes.__getitem__, default=None)
    if key is None or sizes[key] <= 256:
        return None
    return case.resized(**{key: math.ceil(sizes[key] / 256) * 128})


def _count(launcher: Target, maker: CallMaker, case: Case, target: str) -> Traffic | None:
    subject, values = maker.subject, maker.make(case)
    counting = lent_to(TARGETS[target], values, budget=_MAX_WORK, counts_bytes=True)
    with torch.no_grad(), counting as (arguments, run):
        if launcher.kernel is not None and launcher.kernel.rejects(arguments, get_platform()):
            return None
        with _TorchBytes() as others:
            returned = launcher.run(arguments)
        # Beside a real GPU these tensors are emptied when the block ends.
        touched = _bytes(arguments) + _bytes(subject.results(returned, arguments))
    cost = maker.generator.cost(values)
    least = cost.bytes if cost else touched
    shape = {**maker.shapes[case.shape], **dict(case.sizes)}
    moved, requested = run.bytes_moved + others.total, run.bytes_requested + others.total
    return Traffic(moved, requested, least, shape) if least else None


def _bytes(values: Mapping[str, Any]) -> int:
    return sum(distinct(tensor, tensor.stride()).nbytes for tensor in tensors_of(values).values())


class _TorchBytes(_torch.DispatchMode):
    """What the launcher moves with torch, as in `.contiguous()` and `torch.zeros`."""

    def __init__(self) -> None:
        super().__init__()
        self.total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if not (func.is_view or "empty" in name or name == "_unsafe_view"):
            read = args
            if name.endswith("_like") or name.startswith(("new_", "zero_", "fill_", "copy_")):
                read = args[1:]  # These do not read the values of their first tensor.
            self.total += _bytes({"read": read, "written": result})
        return result
