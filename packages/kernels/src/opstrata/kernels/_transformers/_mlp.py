"""Recognise a gated MLP, and compute its activation with `silu_and_mul` or `gelu_and_mul`."""

import inspect
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from opstrata.core import Op
from opstrata.kernels._activation import gelu_and_mul, silu_and_mul
from opstrata.kernels._transformers._probing import (
    agrees,
    call_forward,
    random_tensors,
    stand_in,
    trace,
)
from opstrata.kernels._transformers._replacement import (
    DTYPES,
    Forward,
    NotReplaceableError,
    Replacement,
)

_ACTIVATIONS: tuple[tuple[Op[..., Any], tuple[str, ...]], ...] = (
    (silu_and_mul, ()),
    (gelu_and_mul, ("none",)),
    (gelu_and_mul, ("tanh",)),
)
_NOT_GATED = "it is not a projection of a gated activation of projections"


def projections(module: nn.Module) -> dict[str, Any]:
    """The children that map features to features: linear layers, adapted and quantised ones too."""
    children = module._modules.items()
    return {name: child for name, child in children if hasattr(child, "out_features")}


def is_candidate(module: nn.Module) -> bool:
    """Whether it takes one input, and has a gate and up projection, or one for both, and a down."""
    if len(projections(module)) not in (2, 3) or module._parameters or module._buffers:
        return False
    return len(inspect.signature(type(module).forward).parameters) == 2


def sizes(module: nn.Module) -> tuple[tuple[str, int], ...]:
    """The sizes that probing the module depends on."""
    return tuple((name, child.out_features) for name, child in projections(module).items())


def recognise(module: nn.Module, stock: Any) -> Replacement:
    """Find the op that is this module's activation. Raises NotReplaceableError."""
    copy, widths = stand_in(module, stock), dict(sizes(module))
    for name, child in module._modules.items():
        if child is not None and name not in widths:  # So that no global hook sees the probes.
            copy._modules[name] = partial(call_forward, stand_in(child, type(child)))
    *inner, down = _projections_in_order(copy, list(widths))

    def code(*projected: Tensor) -> Any:
        for name, value in zip(inner, projected, strict=True):
            copy._modules[name] = lambda _, value=value: value
        copy._modules[down] = lambda activated: activated
        return call_forward(copy, projected[0])

    projected = random_tensors(*((2, 2, widths[name]) for name in inner))
    if len({each.shape for each in projected}) != 1 or sum(widths[name] for name in inner) % 2:
        raise NotReplaceableError(_NOT_GATED)
    for (op, options), gate_first in itertools.product(_ACTIVATIONS, (True, False)):
        reference = partial(_reference, op, options, gate_first)
        if all(agrees(code, reference, *(each.to(d) for each in projected)) for d in DTYPES):
            forward = _forward(stock, op, options, inner, down, gate_first)
            return Replacement(op, options, forward, sum(widths[name] for name in inner))
    raise NotReplaceableError("it does not compute what silu_and_mul or gelu_and_mul does")


def _projections_in_order(copy: Any, names: Sequence[str]) -> list[str]:
    """Those of the input in the order of their calls, and then the one that gives the result."""

    def record(name: str, x: fx.Proxy) -> fx.Proxy:
        return x.tracer.create_proxy("call_module", name, (x,), {})

    for name in names:
        copy._modules[name] = partial(record, name)
    first, *nodes, last = trace(partial(call_forward, copy), inputs=1).nodes
    calls = [node for node in nodes if node.op == "call_module"]
    order = [str(node.target) for node in calls]
    if sorted(order) != sorted(names) or last.args[0] is not calls[-1]:
        raise NotReplaceableError(_NOT_GATED)
    if list(first.users) != calls[:-1]:
        raise NotReplaceableError(_NOT_GATED)
    return order


def _side_by_side(projected: Sequence[Tensor], gate_first: bool) -> Tensor:
    if len(projected) == 1:
        return projected[0]
    first, second = projected
    return torch.cat([first, second] if gate_first else [second, first], -1)


def _reference(op: Any, options: tuple[str, ...], gate_first: bool, *projected: Tensor) -> Any:
    return op.reference(_side_by_side(projected, gate_first), *options)


def _forward(
    stock: Any, op: Any, options: tuple[str, ...], inner: Sequence[str], down: str, gate_first: bool
) -> Forward:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:
            return stock.forward(self, *args, **kwargs)
        layers = self._modules
        both = _side_by_side([layers[name](args[0]) for name in inner], gate_first)
        if both.dim() == 3:
            return layers[down](op(both, *options))
        # A CPU's kernel is compiled for one number of dimensions.
        leading, width = both.shape[:-1], both.shape[-1]
        activated = op(both.reshape(1, -1, width), *options)
        return layers[down](activated.view(*leading, width // 2))

    return forward
