"""What an op tells a tracer of its results."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from opstrata.core._calling.caller import Caller
from opstrata.core._registry.effects import heed_effects
from opstrata.core._schema.results import map_tensors, tensors_in, unshared
from opstrata.core._torch import tracing
from opstrata.core._torch.handles import OpOverload


class Fake:
    """The fake of one op.

    Attributes:
        is_unproven: Whether it has been traced, and not yet been held against a real call.
    """

    def __init__(
        self, caller: Caller, define: Callable[[], OpOverload], describe_ops: Callable[[], str]
    ) -> None:
        self._caller, self._define, self._describe_ops = caller, define, describe_ops
        self.is_unproven = False
        self._is_traced = False

    def answer(self, arguments: Mapping[str, Any]) -> Any:
        name, spec = self._caller.name, self._caller.spec
        if spec.fake is None and spec.schema.results:
            raise RuntimeError(
                f"{name} returns a value but has no fake, so it cannot be traced. Register "
                "it with fake_impl=, or with out_shape= if its result is shaped like an argument"
            )
        self._caller.require_tensors(arguments)
        if spec.fake is None:
            return None
        # A real result is always new, so a fake that returns its input means one like it.
        answer = spec.schema.apply(spec.fake, arguments)
        return unshared(answer, arguments.values(), contiguous=False)

    def on_trace(self, arguments: Mapping[str, Any], result: Any, inlines: bool = False) -> None:
        """If this call is being compiled, do all that the graph needs in order to be right.

        A compiler that `inlines` the reference sees its effects for itself.
        """
        if tracing.tracing_context() is None:
            return
        from opstrata.core._compiler.loading import on_trace
        from opstrata.core._compiler.traced import TracedCall

        overload, spec = self._define(), self._caller.spec
        self._is_traced = True
        if result is not None and not self.is_unproven:
            self._set_unproven(True)
        if spec.selects and not inlines:
            heed_effects(overload, spec, arguments)
        on_trace(TracedCall(overload, spec, arguments, result, self._describe_ops))

    def forget_compiled_code(self) -> None:
        """After a change to the op."""
        if self._is_traced:
            from opstrata.core._compiler.loading import forget_compiled_code

            self._is_traced = False
            forget_compiled_code(self._caller.name)

    def expected(self, arguments: Mapping[str, Any]) -> Any:
        """What the fake says of a real call."""
        with tracing.fake_mode() as mode, torch.no_grad():
            fakes = {name: map_tensors(mode.from_tensor, each) for name, each in arguments.items()}
            return self._caller.spec.schema.apply(self._define(), fakes)

    def prove(self, arguments: Mapping[str, Any], run: Callable[[], Any]) -> Any:
        """Compare dtypes on the first real call after a trace. Inductor asserts only sizes."""
        result = run()
        try:
            expected = self.expected(arguments)
        except Exception:  # The fake may only suit the calls that were traced.
            expected = result
        for real, fake in zip(tensors_in([result]), tensors_in([expected]), strict=False):
            if real.dtype != fake.dtype:
                raise RuntimeError(
                    f"{self._caller.name} returned {real.dtype} where its fake says {fake.dtype}, "
                    "so compiled code would misread it; make the fake (or out_shape) and the body "
                    "agree"
                )
        self._set_unproven(False)
        return result

    def _set_unproven(self, is_unproven: bool) -> None:
        self.is_unproven = is_unproven
        self._caller.use_blocks.forget()  # The plans hold the watchers.
