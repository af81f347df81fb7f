"""See in an `@op`'s reference what a compiler must know: random draws, and writes to arguments."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opstrata.core._schema.results import is_apart, tensors_in
from opstrata.core._schema.schema import Spec
from opstrata.core._torch import tracing
from opstrata.core._torch.handles import OpOverload

_RANDOM = torch.Tag.nondeterministic_seeded
_MOST_STEPS = 1000  # A reference may loop over its tokens.


def heed_effects(overload: OpOverload, spec: Spec, arguments: Mapping[str, Any]) -> None:
    """Tag the op if its reference draws. Raises ValueError for a write that it does not declare."""
    effects, inputs = _Effects(), {}
    # On fakes of their own, so that the reference adds no guard and no node to the graph. What it
    # makes itself is real, in case it keeps that. Where it needs an argument's values, it stops.
    with contextlib.suppress(Exception), tracing.without_modes(), torch.no_grad():
        with tracing.strict_fake_mode():
            kinds = (Tensor, torch.SymInt, torch.SymFloat)
            inputs = tracing.tree_map_only(kinds, _stand_in, dict(arguments))
        with effects, torch.random.fork_rng(devices=[]):
            spec.schema.apply(spec.function, inputs)
    if effects.draws and _RANDOM not in overload.tags:
        overload.tags.append(_RANDOM)
    for name in inputs.keys() - spec.schema.mutated:
        if not all(is_apart(each, *effects.written) for each in tensors_in([inputs[name]])):
            raise ValueError(
                f"the reference of {overload.name()} writes to {name!r}, and compiled code would "
                f"lose that write; add {name!r} to mutates_args, or write to a copy"
            )


def _stand_in(value: Any) -> Any:
    """Like the value, with a number for each symbol, and sharing memory with nothing."""
    if not isinstance(value, Tensor):
        example = tracing.example_of(value)
        return 2 if example is None else example
    shape, strides = (list(map(_stand_in, each)) for each in (value.shape, value.stride()))
    return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)


class _Effects(tracing.TorchDispatchMode):
    """Notes what the ops in its block do beside computing their results."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.draws, self._steps = False, 0
        self.written: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise RuntimeError("that is enough of this reference")
        self.written += tensors_in(tracing.written_by(func, args, kwargs or {}))
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self.draws |= _RANDOM in func.tags  # Another `@op` gets its tag only in this call.
