"""Every private name of torch's compiler that this package uses, with the reason for it.

Importing the compiler takes seconds, so nothing here does that before it is called.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from opstrata.core._torch import find

F = TypeVar("F", bound=Callable[..., Any])


def constant_under_dynamo(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def tracing_context() -> object | None:
    """The compilation that this thread is in, if any."""
    current = find("_guards.TracingContext.try_get")
    return None if current is None else current()


def dynamo_is_tracing() -> bool:
    """Whether a fake was called by Dynamo, which runs even when the disk cache will hit."""
    current = find("_dynamo.utils.get_current_node")
    return current is not None and current() is not None


def compiling_frame() -> tuple[int, int] | None:
    """The number of the function that Dynamo is compiling, and how often it has done so before."""
    current = find("_guards.CompileContext.current_compile_id")
    found = None if current is None else current()
    frame, count = getattr(found, "frame_id", None), getattr(found, "frame_compile_id", None)
    return None if frame is None or count is None else (frame, count)


def forget_specialized_floats() -> None:
    """Dynamo goes on making a constant of each float that an earlier compilation had to."""
    clear = find("_dynamo.symbolic_convert.TensorifyState.clear")
    if clear is not None:
        clear()


@cache
def inductor_config() -> Any:
    """Holds the list of ops to partition at, and a free-form entry of the disk caches' key."""
    import torch._inductor.config

    return torch._inductor.config


def fake_mode() -> Any:
    """Runs a fake on tensors that keep their device, with room for data-dependent sizes."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True)


def functionalizing_mode() -> type:
    """The dispatch mode in which the compiler replaces a mutating op by a pure one."""
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    return FunctionalTensorMode


def traced_node(tensor: Tensor) -> torch.fx.Node | None:
    """In that mode: the graph's node for the tensor's current value, if a graph is being built."""
    from torch._subclasses.functional_tensor import FunctionalTensor
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    mode = get_proxy_mode()
    if mode is None or not isinstance(tensor, FunctionalTensor):
        return None
    slot = get_proxy_slot(tensor.from_functional(), mode.tracer, None)
    return None if slot is None else slot.proxy.node


@cache
def lower_storage_offsets() -> None:
    """Teach Inductor `sym_storage_offset`, which it otherwise evaluates as 0."""
    from torch._inductor.lowering import lowerings
    from torch._inductor.virtualized import V

    def storage_offset(_: object) -> Any:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    lowerings[torch.ops.aten.sym_storage_offset.default] = storage_offset
