"""A float that changes from call to call, such as a temperature, recompiles for ever.

A graph holds each float that it passes to a custom op as a constant (torch 2.11 to 2.16). So once
a function has been recompiled for a new value, the op's calls in it go to a twin op, which takes
each float as a tensor on the CPU and passes the call on.

A float may decide a result's shape or dtype. So the op's fake first runs on the symbolic floats,
which makes Dynamo guard on whatever the fake asks of them. Within those guards, one example of each
float stands for all of its values, and the twin's fake is given those examples.
"""

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.comptime import comptime
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import CompileContext
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._sympy.symbol import SymT, symbol_is_type

from opstrata.core._compiler.loading import on_trace as run_workarounds
from opstrata.core._compiler.traced import TracedCall, dynamo_is_tracing
from opstrata.core._schema.results import needs_grad
from opstrata.core._schema.schema import EMPTY, Parameter, Schema, Spec
from opstrata.core._torch.handles import OpOverload, define_helper, overload_named
from opstrata.core._torch.tracing import constant_under_dynamo, example_of, tracing_context

_by_op: dict[str, "ChangingFloats"] = {}


def floats_of(overload: OpOverload, spec: Spec) -> "ChangingFloats":
    name = overload.name()
    if name not in _by_op or _by_op[name].spec is not spec:
        _by_op[name] = ChangingFloats(name, spec)
    return _by_op[name]


def on_trace(call: TracedCall) -> None:
    if call.spec.schema.floats and dynamo_is_tracing():
        floats_of(call.overload, call.spec).note(call)


@dataclass
class _History:
    """The floats that one function has passed to the op, over its numbered compilations."""

    first_compilation: int
    compilation: int
    changed_in: int | None = None
    passed_as_tensors_in: int | None = None
    values: list[list[float | None]] = field(default_factory=list)


class ChangingFloats:
    """Watches the floats with which one op is traced. Dynamo traces `need_twin` and `call_twin`."""

    def __init__(self, name: str, spec: Spec) -> None:
        self.name, self.spec = name, spec
        parameters = spec.schema.parameters
        self._positions = tuple(map(parameters.index, spec.schema.floats))
        self._histories: dict[int, _History] = {}  # By the number of Dynamo's frame.
        self._latest: TracedCall | None = None
        self._examples: tuple[float | None, ...] | None = None
        self._twin: Any = None

    def need_twin(self, values: tuple[Any, ...]) -> bool:
        if not self._are_changing_here():
            return False
        name = self.name  # noqa: F841 (`_find_examples` reads it)
        comptime(_find_examples)
        return self._found_examples() is not None

    def call_twin(self, values: tuple[Any, ...]) -> Any:
        arguments = list(values)
        for position in self._positions:
            if arguments[position] is not None:
                # Dynamo follows a float into a product, and not into torch.tensor().
                one = torch.ones((), dtype=torch.float64, device="cpu")
                arguments[position] = one * arguments[position]
        return self._twin(*arguments, *(self._found_examples() or ()))

    def note(self, call: TracedCall) -> None:
        self._latest = replace(call, arguments={}, result=None)
        history = self._history()
        values = [call.arguments[each.name] for each in self.spec.schema.floats]
        if history is None or values in history.values:
            return
        if history.changed_in is None and history.compilation > history.first_compilation:
            history.changed_in = history.compilation
        history.values.append(values)

    def find_examples(self, values: Sequence[Any]) -> None:
        """A value of each float in this traced call, or None if the twin cannot stand in."""
        self._examples = None
        schema, floats = self.spec.schema, [values[position] for position in self._positions]
        if needs_grad(values) or not any(isinstance(each, torch.SymFloat) for each in floats):
            return
        arguments = dict(zip(schema.signature.parameters, values, strict=True))
        try:
            with tracing_context().fake_mode, enable_python_dispatcher():
                result = self.spec.fake and schema.apply(self.spec.fake, arguments)
        except Exception:  # The op's own call will say why.
            return
        decides_result = any(symbol_is_type(each, SymT.FLOAT) for each in free_symbols(result))
        comes_from_data = any(each is not None and example_of(each) is None for each in floats)
        if not decides_result and not comes_from_data:
            self._examples = tuple(
                None if each is None else float(example_of(each)) for each in floats
            )

    @constant_under_dynamo
    def _found_examples(self) -> tuple[float | None, ...] | None:
        return self._examples

    @constant_under_dynamo
    def _are_changing_here(self) -> bool:
        """Dynamo may start a compilation again, and must then get the same answer."""
        history = self._history()
        if history is None or history.changed_in in (None, history.compilation):
            return False
        if history.passed_as_tensors_in != history.compilation:
            history.passed_as_tensors_in = history.compilation
            TensorifyState.clear()  # Or Dynamo makes a constant of each float that it once had to.
        if self._twin is None and self._latest is not None:
            self._twin = _define_twin(self._latest)
        return True

    def _history(self) -> _History | None:
        """That of the function which Dynamo is compiling."""
        current = CompileContext.current_compile_id()
        if current is None or current.frame_id is None or current.frame_compile_id is None:
            return None
        frame, compilation = current.frame_id, current.frame_compile_id
        history = self._histories.get(frame)
        if history is None or compilation < history.compilation:  # A reset numbers them anew.
            history = self._histories[frame] = _History(compilation, compilation)
        history.compilation = compilation
        return history


def _find_examples(context: Any) -> None:
    """Runs inside Dynamo, where a float may be a symbol and a tensor is a fake."""
    values = torch.fx.node.map_aggregate(
        context.get_local("values").as_proxy(),
        lambda each: each.node.meta["example_value"] if isinstance(each, torch.fx.Proxy) else each,
    )
    _by_op[context.get_local("name").as_python_constant()].find_examples(values)


def _define_twin(traced: TracedCall) -> OpOverload:
    """It takes the op's arguments, and then an example of each float for its fake."""
    op, schema = traced.overload, traced.spec.schema
    twin_spec = replace(traced.spec, schema=_with_floats_as_tensors(schema))
    floats, count = [each.name for each in schema.floats], len(schema.parameters)

    def body(*args: Any) -> Any:
        arguments = schema.bind(args[:count], {})
        for each in floats:
            if arguments[each] is not None:
                arguments[each] = arguments[each].item()
        return schema.apply(op, arguments)

    def fake(*args: Any) -> Any:
        arguments = schema.bind(args[:count], {}) | dict(zip(floats, args[count:], strict=True))
        result = schema.apply(op, arguments)
        if tracing_context() is not None:
            own = twin_spec.schema.bind(args, {})
            run_workarounds(
                replace(traced, overload=twin, spec=twin_spec, arguments=own, result=result)
            )
        return result

    name = "opstrata_floats::" + re.sub(r"\W", "_", op.name())
    while overload_named(name):  # The op has been reloaded.
        name += "_"
    # A CUDA graph would keep the value that it was captured with.
    tags = (*op.tags, torch.Tag.cudagraph_unsafe)
    twin: OpOverload = define_helper(name, str(twin_spec.schema), body, fake, tags)
    return twin


def _with_floats_as_tensors(schema: Schema) -> Schema:
    """All the parameters are positional and required."""
    parameters = []
    for each in schema.parameters:
        type_ = replace(each.type, name="Tensor") if each in schema.floats else each.type
        parameters.append(replace(each, type=type_, default=EMPTY, keyword_only=False))
    for each in schema.floats:
        name = f"{each.name}_example"
        while name in schema.signature.parameters:
            name += "_"
        parameters.append(Parameter(name, each.type, EMPTY, False, False))
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(each.name, kind) for each in parameters])
    return replace(schema, signature=signature, parameters=tuple(parameters))
