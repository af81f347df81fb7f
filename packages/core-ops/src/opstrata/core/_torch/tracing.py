"""The little that an op must know of the compiler before it is traced.

Importing the compiler takes seconds, so nothing here does that before it is called.
"""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from opstrata.core._torch.dispatch import find

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only", "without_modes"]

F = TypeVar("F", bound=Callable[..., Any])

without_modes = _disable_current_modes
_frames = find("_C._dynamo.eval_frame")
CAN_HIDE_FROM_DYNAMO = all(
    hasattr(_frames, name)
    for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
)


def hide_from_dynamo(code: CodeType) -> None:
    """`torch.compiler.disable`, with no frame around the code and without importing Dynamo."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(skip, skip))


def constant_under_dynamo(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def outside_a_trace(action: Callable[[], None]) -> None:
    """Now, or if Dynamo is tracing, once it has finished and before it makes its guards."""
    state = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    tracer: Any = getattr(state, "current_tx", None)
    if hasattr(tracer, "speculation_log"):  # Tracing again, it must not expect the same code.
        tracer.output.add_graph_finalizer(lambda graph: tracer.speculation_log.clear())
        tracer.output.add_graph_finalizer(lambda graph: action())
    else:
        action()


def forget_parameters(function: Callable[..., Any]) -> None:
    """Dynamo remembers a function's parameters even after its code is replaced."""
    functions = sys.modules.get("torch._dynamo.variables.functions")
    getattr(functions, "_spec_cache", {}).pop(function, None)


def tracing_context() -> Any:
    """The compilation that this thread is in, or None."""
    current = find("_guards.TracingContext.try_get")
    return None if current is None else current()


def example_of(value: Any) -> Any:
    """The number with which a symbol is traced, or None if data decide it. It adds no guard."""
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat) else value


def written_by(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """In a dispatch mode: the arguments whose values this call changes."""
    if torch.Tag.inplace_view in op.tags:
        return []
    parameters = op._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False), **kwargs)
    return [
        given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write
    ]


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    """There is no public way to say this. `mark_dynamic` would raise if the body fixes the size."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def inductor_config() -> Any:
    """Holds the list of ops to partition at."""
    import torch._inductor.config

    return torch._inductor.config


def fake_mode() -> FakeTensorMode:
    """Runs a fake on tensors that keep their device, with room for data-dependent sizes."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True)


def strict_fake_mode() -> FakeTensorMode:
    """Its tensors raise when asked for their address, where they would give a null pointer."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    mode._allow_unsafe_data_ptr_access = False
    return mode
