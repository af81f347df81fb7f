"""Let the forward pass of an op with no backward work, and make its backward pass raise."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from opstrata.core._schema.results import map_tensors, tensors_in
from opstrata.core._schema.schema import Schema
from opstrata.core._torch.handles import define_helper


def without_backward(
    name: str, schema: Schema, run: Callable[[], Any], arguments: Mapping[str, Any]
) -> Any:
    sources = [tensor for tensor in tensors_in(arguments.values()) if tensor.requires_grad]

    def marked(tensor: Tensor) -> Any:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
        others = (source for source in sources if source is not tensor)
        return _Undifferentiable.apply(tensor, name, *others)  # type: ignore[no-untyped-call]

    with torch.no_grad():
        result = run()
    try:
        for tensor in tensors_in(arguments[parameter] for parameter in schema.mutated):
            marked(tensor)
    except RuntimeError as error:
        raise RuntimeError(
            f"{name} changed a tensor in place where autograd cannot allow it; call it under "
            "torch.no_grad() or torch.inference_mode()"
        ) from error
    return map_tensors(lambda tensor: marked(tensor.detach()), result)


class _Undifferentiable(torch.autograd.Function):
    """The identity, with a backward that raises and names the op that has none."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, name: str, *sources: Tensor) -> Tensor:
        ctx.name = name
        ctx.inputs = [(t.shape, t.dtype, t.device) for t in (tensor, *sources)]
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # An op and not a `raise`: torch.compile traces the backward pass of a program that may
        # never run it.
        own, *others = (
            torch.ops.opstrata_core.no_backward(grad, ctx.name, *facts) for facts in ctx.inputs
        )
        return own, None, *others


def define_no_backward() -> None:
    def refuse(grad: Tensor, name: str, *_: Any) -> Tensor:
        raise RuntimeError(
            f"{name} has no backward, so no gradient can pass through it. Give it one with "
            "torch.library.register_autograd, define it with @op, or detach its inputs"
        )

    def fake(grad: Tensor, name: str, size: Any, dtype: Any, device: Any) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    parameters = "Tensor grad, str name, SymInt[] size, ScalarType dtype, Device device"
    define_helper("opstrata_core::no_backward", f"({parameters}) -> Tensor", refuse, fake)
