"""Keep a float that changes from call to call, such as a temperature, from recompiling for ever.

A graph holds each float that it passes to a custom op as a constant. So once a function has been
recompiled for a new value, the op's calls in it go to a twin op, which takes each float as a tensor
on the CPU and passes the call on.

A float may decide a result's shape or dtype. So the op's fake first runs on the symbolic floats,
which makes Dynamo guard on whatever the fake asks of them. Within those guards, one example of each
float stands for all of its values, and the twin's fake is given those examples.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opstrata.core import _autograd, _torch_compile
from opstrata.core._spec import Function, Spec

_NAMESPACE = "opstrata_floats"


@dataclass
class _History:
    """The floats that one function has passed to the op, over its numbered compilations."""

    first_compilation: int
    compilation: int
    changed_in: int | None = None
    passed_as_tensors_in: int | None = None
    values: list[list[float | None]] = field(default_factory=list)


class ChangingFloats:
    """Watches the floats with which one op is traced.

    Args:
        name: The op's.
        spec: Its spec.
        call: Calls it.
        define_twin: Defines the twin under this name, or gives it this new spec.
    """

    def __init__(
        self, name: str, spec: Spec, call: Function, define_twin: Callable[[str, Spec], None]
    ) -> None:
        self._name, self._spec, self._call, self._define_twin = name, spec, call, define_twin
        self._floats = [parameter.name for parameter in spec.schema.floats]
        self._twin = re.sub(r"\W", "_", name)
        self._histories: dict[int, _History] = {}  # By the number of Dynamo's frame.
        self._examples: tuple[float | None, ...] | None = None

    def names(self) -> dict[str, Function]:
        """The functions that the op's generated `call` runs under Dynamo."""
        twin, namespace = self._twin, getattr(torch.ops, _NAMESPACE)
        parameters = self._spec.schema.parameters
        positions = tuple(at for at, each in enumerate(parameters) if each.name in self._floats)

        def floats_change() -> bool:
            return self._is_changing_here()

        def find_examples(context: Any) -> None:
            self._examples = self._examples_for(_torch_compile.traced_local(context, "values"))

        def examples() -> tuple[float | None, ...] | None:
            return self._examples

        def can_pass_as_tensors(values: tuple[Any, ...]) -> bool:
            torch._dynamo.comptime.comptime(find_examples)
            return examples() is not None

        def pass_as_tensors(values: tuple[Any, ...]) -> Any:
            arguments = list(values)
            for position in positions:
                if arguments[position] is not None:
                    # Dynamo follows a float into a product, and not into torch.tensor().
                    one = torch.ones((), dtype=torch.float64, device="cpu")
                    arguments[position] = one * arguments[position]
            return getattr(namespace, twin).default(*arguments, *(examples() or ()))

        _torch_compile.constant_under_dynamo(examples)
        return {
            "floats_change": _torch_compile.constant_under_dynamo(floats_change),
            "can_pass_as_tensors": can_pass_as_tensors,
            "pass_as_tensors": pass_as_tensors,
        }

    def note(self, arguments: Mapping[str, Any]) -> None:
        """Called from the op's fake."""
        history = self._history() if self._floats and _torch_compile.dynamo_is_tracing() else None
        values = [arguments[name] for name in self._floats]
        if history is None or values in history.values:
            return
        if history.changed_in is None and history.compilation > history.first_compilation:
            history.changed_in = history.compilation
        history.values.append(values)

    def _examples_for(self, values: Sequence[Any]) -> tuple[float | None, ...] | None:
        """A value of each float in this traced call, or None if the twin cannot stand in."""
        spec = self._spec
        arguments = dict(zip(spec.schema.signature.parameters, values, strict=True))
        floats = [arguments[name] for name in self._floats]
        if not any(isinstance(each, torch.SymFloat) for each in floats):
            return None
        if _autograd.needs_grad(values):
            return None
        try:
            examples = tuple(map(_torch_compile.example_of, floats))
            result = _torch_compile.call_fake(
                lambda: spec.schema.apply(spec.fake or _nothing, arguments)
            )
        except Exception:  # The op's own call will say why.
            return None
        if spec.schema.results and spec.fake is None:
            return None
        return None if _torch_compile.depends_on_floats(result) else examples

    def _history(self) -> _History | None:
        """That of the function which Dynamo is compiling."""
        frame = _torch_compile.compiling_frame()
        if frame is None:
            return None
        number, compilation = frame
        history = self._histories.get(number)
        if history is None or compilation < history.compilation:  # A reset numbers them anew.
            history = self._histories[number] = _History(compilation, compilation)
        history.compilation = compilation
        return history

    def _is_changing_here(self) -> bool:
        """Dynamo may start a compilation again, and must then get the same answer."""
        history = self._history()
        if history is None or history.changed_in in (None, history.compilation):
            return False
        if history.passed_as_tensors_in != history.compilation:
            history.passed_as_tensors_in = history.compilation
            _torch_compile.forget_specialized_floats()
        name = f"{_NAMESPACE}::{self._twin}"
        self._define_twin(name, self._twin_spec())
        config = _torch_compile.inductor_config()
        split_at = config.custom_should_partition_ops
        if self._name in split_at and name not in split_at:
            config.custom_should_partition_ops = [*split_at, name]
        return True

    def _twin_spec(self) -> Spec:
        spec = self._spec
        names = [parameter.name for parameter in spec.schema.parameters]

        def body(*args: Any) -> Any:
            arguments = dict(zip(names, args, strict=False))
            for name in self._floats:
                if arguments[name] is not None:
                    arguments[name] = arguments[name].item()
            return spec.schema.apply(self._call, arguments)

        def fake(*args: Any) -> Any:
            arguments = dict(zip(names, args, strict=False))
            arguments.update(zip(self._floats, args[len(names) :], strict=True))
            return spec.schema.apply(spec.fake or _nothing, arguments)

        # A CUDA graph would keep the value that it was captured with.
        tags = (*spec.tags, torch.Tag.cudagraph_unsafe)
        schema = spec.schema.with_floats_as_tensors()
        return replace(
            spec,
            function=body,
            schema=schema,
            fake=fake,
            selects=False,
            dispatch_key=None,
            tags=tags,
            is_internal=True,
        )


def _nothing(*args: Any, **kwargs: Any) -> None:
    """The fake of an in-place op that has none."""
