"""Keep a float that changes from call to call, such as a temperature, from recompiling for ever.

A graph holds each float that it passes to a custom op as a constant. So once a function has been
recompiled for a new value, the op's calls in it go to a twin op, which takes each float as a tensor
on the CPU and passes the call on.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from opstrata.core import _autograd, _torch_compile
from opstrata.core._results import map_tensors
from opstrata.core._spec import Function, Spec

_NAMESPACE = "opstrata_floats"


@dataclass
class _History:
    """The floats that one function has passed to the op, over its numbered compilations."""

    first_compilation: int
    compilation: int
    changed_in: int | None = None
    passed_as_tensors_in: int | None = None
    values: list[dict[str, float]] = field(default_factory=list)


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
        self._latest: dict[str, Any] = {}

    def names(self) -> dict[str, Function]:
        """The functions that the op's generated `call` runs under Dynamo."""
        floats, twin, namespace = tuple(self._floats), self._twin, getattr(torch.ops, _NAMESPACE)

        def floats_change() -> bool:
            return self._is_changing_here()

        def can_pass_as_tensors(arguments: dict[str, Any]) -> bool:
            is_constant = torch.fx.experimental.symbolic_shapes.has_static_value
            values = [arguments[name] for name in floats if arguments[name] is not None]
            if not all(isinstance(value, int | float) for value in values):
                return False
            if all(is_constant(value) for value in values):
                return False
            return not _autograd.needs_grad(list(arguments.values()))

        def pass_as_tensors(arguments: dict[str, Any]) -> Any:
            for name in floats:
                if arguments[name] is not None:
                    # Dynamo follows a float into a product, and not into torch.tensor().
                    one = torch.ones((), dtype=torch.float64, device="cpu")
                    arguments[name] = one * arguments[name]
            return getattr(namespace, twin).default(*arguments.values())

        return {
            "floats_change": _torch_compile.constant_under_dynamo(floats_change),
            "can_pass_as_tensors": can_pass_as_tensors,
            "pass_as_tensors": pass_as_tensors,
        }

    def note(self, arguments: Mapping[str, Any], result: Any) -> None:
        """Called from the op's fake, with what that has answered."""
        history = self._history() if self._floats and _torch_compile.dynamo_is_tracing() else None
        values = {name: arguments[name] for name in self._floats if arguments[name] is not None}
        if history is None or values in history.values:
            return
        if history.changed_in is None and history.compilation > history.first_compilation:
            if self._results_ignore_floats(arguments, result):
                history.changed_in = history.compilation
        history.values.append(values)
        self._latest |= values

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

    def _results_ignore_floats(self, arguments: Mapping[str, Any], result: Any) -> bool:
        """False if a float decides a shape or a dtype, as a scale factor may."""
        spec = self._spec
        for name in self._floats:
            value = arguments[name]
            if spec.fake is None or value is None:
                continue
            for other in (value / 4, value * 4, 0.0, 1.0):
                try:
                    answer = spec.schema.apply(spec.fake, {**arguments, name: other})
                except Exception:  # The op does not take this value.
                    continue
                if _outline(answer) != _outline(result):
                    return False
        return True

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
            arguments = dict(zip(names, args, strict=True))
            for name in self._floats:
                if arguments[name] is not None:
                    arguments[name] = arguments[name].item()
            return spec.schema.apply(self._call, arguments)

        def fake(*args: Any) -> Any:
            arguments = dict(zip(names, args, strict=True))
            for name in self._floats:
                if isinstance(arguments[name], Tensor):
                    arguments[name] = self._latest.get(name, 1.0)
            return None if spec.fake is None else spec.schema.apply(spec.fake, arguments)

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


def _outline(result: Any) -> str:
    return str(map_tensors(lambda tensor: (tensor.dtype, tuple(tensor.shape)), result))
