"""Which calls may skip the dispatcher: a small table of guards for each op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opstrata.core import _torch

# A guard that misses costs about a twentieth of a dispatch, so a longer table would not pay.
TABLE_SIZE = 8
# Building a guard costs several dispatches; a full table must not do so on every miss.
_MISSES_PER_EVICTION = 64

# The guard; whether no tensor requires a gradient; the kernel, if one serves every such call; a
# profile's token count with the kernels up to it and above it; and the steps that find any other.
Row = tuple[Callable[..., bool], bool, Any, Any, Any]
_EMPTY: Row = (lambda *tensors: False, False, None, None, ())


class _Absent(Tensor):
    """Stands in for None under a guard. Its type matches no real argument."""


_absent: list[Tensor] = []


def stand_ins(count: int) -> list[Tensor]:
    """One for each position, since a guard fails when it sees a tensor twice."""
    while len(_absent) < count:
        _absent.append(torch.empty(0, device="cpu").as_subclass(_Absent))
    return _absent


class Shortcut:
    def __init__(self, name: str, dispatch_key: str | None) -> None:
        self._name = name
        self._dispatch_key = dispatch_key
        self._misses = 0
        self.first = _EMPTY
        self.rest: tuple[Row, ...] = ()

    def admit(self, guarded: Sequence[Any], plan: Callable[[], Any]) -> None:
        """Add a row for a call that missed, if the dispatcher would only run the kernel for it."""
        tensors = [tensor for tensor in guarded if type(tensor) is not _Absent]
        if not tensors or any(type(t) not in (Tensor, torch.nn.Parameter) for t in tensors):
            return
        no_grads = not any(tensor.requires_grad for tensor in tensors)
        if len(set(map(id, tensors))) < len(tensors) or (torch.is_grad_enabled() and not no_grads):
            return
        if len(self.rest) >= TABLE_SIZE - 1:
            self._misses += 1
            if self._misses % _MISSES_PER_EVICTION:
                return
        for backend in {_torch.plain_backend(tensor) for tensor in tensors}:
            if backend is None:
                return
            # Either the body is not registered for this backend, or someone else's kernel is.
            if self._dispatch_key not in (None, backend):
                return
            if self._dispatch_key is None and _torch.has_kernel(self._name, backend):
                return
        steps = plan()
        limit = getattr(steps[0][0], "_opstrata_at_most", None) if steps else None
        split = None if limit is None else (limit, steps[0][1], _certain(steps[1:]))
        if self.first is not _EMPTY:
            self.rest = (self.first, *self.rest[: TABLE_SIZE - 2])
        self.first = (_torch.guard_on(guarded), no_grads, _certain(steps), split, steps)


def _certain(steps: Any) -> Any:
    return steps[0][1] if steps and steps[0][0] is None else None
