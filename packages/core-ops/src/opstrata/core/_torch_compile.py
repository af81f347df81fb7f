"""Every private name of torch's compiler that this package uses, with the reason for it.

Importing the compiler takes seconds, so nothing here does that before it is called.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from opstrata.core._torch import find, shares_storage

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


def traced_local(context: Any, name: str) -> Any:
    """In a `comptime` callback: a local variable, with fake tensors and symbolic numbers in it."""
    return torch.fx.node.map_aggregate(
        context.get_local(name).as_proxy(),
        lambda each: each.node.meta["example_value"] if isinstance(each, torch.fx.Proxy) else each,
    )


def call_fake(fake: Callable[[], Any]) -> Any:
    """While Dynamo traces: run a function on its fake tensors, and add nothing to its graph."""
    from torch._dispatch.python import enable_python_dispatcher

    with find("_guards.TracingContext").get().fake_mode, enable_python_dispatcher():
        return fake()


def example_of(number: Any) -> float | None:
    """The value with which a symbolic number is being traced. Asking adds no guard."""
    if number is None:
        return None
    return float(number.node.hint if isinstance(number, torch.SymFloat | torch.SymInt) else number)


def depends_on_floats(result: Any) -> bool:
    """Whether a symbolic float is part of any size, stride or number of a fake's result."""
    from torch.fx.experimental.symbolic_shapes import free_symbols
    from torch.utils._sympy.symbol import SymT, symbol_is_type

    return any(symbol_is_type(symbol, SymT.FLOAT) for symbol in free_symbols(result))


def guard_offsets_that_graphs_keep(mutated: Tensor) -> list[int]:
    """While Dynamo traces: recompile if an input that this tensor is a view of starts elsewhere.

    Dynamo has no such guard. Inductor needs it only for inputs that overlap, which it merges at
    fixed distances, and the aot_eager backend for any view. Returns the offsets that it guards.
    """
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import TensorProperty, TensorPropertySource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    graph: Any = InstructionTranslator.current_tx().output
    inputs = [
        each
        for each in graph.graphargs
        if isinstance(each.fake_tensor, Tensor) and shares_storage(each.fake_tensor, mutated)
    ]
    is_view = all(each.fake_tensor is not mutated for each in inputs)
    if is_view and "aot_eager" in str(getattr(graph.compiler_fn, "_compiler_name", "")):
        kept = inputs
    else:
        examples = [each.example for each in inputs]
        overlapping = find("_C._dynamo.guards.compute_overlapping_tensors")(examples, False)
        kept = [inputs[index] for index in overlapping]
    for each in kept:
        offset = TensorPropertySource(each.source, TensorProperty.STORAGE_OFFSET)
        install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))
    return [each.example.storage_offset() for each in kept]


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """There is no public way to say this. `mark_dynamic` would raise if the body fixes the size."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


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
    """Teach Inductor where a view starts. It takes `sym_storage_offset` for 0, and before torch
    2.13 it adds an input's own offset to that of an `as_strided` view a second time."""
    from torch._inductor.lowering import lowerings
    from torch._inductor.virtualized import V

    def expression(number: Any) -> Any:
        return number.node.expr if isinstance(number, torch.SymInt) else number

    def storage_offset(_: object) -> Any:
        return expression(V.graph.current_node.meta["val"])

    def as_strided(x: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
        source: Any = V.graph.current_node.args[0]
        if storage_offset is not None and source.op == "placeholder":
            storage_offset -= expression(source.meta["val"].storage_offset())
        return own_as_strided(x, size, stride, storage_offset)

    aten = torch.ops.aten
    own_as_strided = lowerings[aten.as_strided.default]
    lowerings[aten.sym_storage_offset.default] = storage_offset
    if torch.__version__ < "2.13" and "input_storage" not in inspect.getsource(own_as_strided):
        lowerings[aten.as_strided.default] = as_strided
