from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NewType, Optional

import pytest
import torch
from torch import Tensor, nn

from opstrata.core import register_custom_op

ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("annotation", "spelled", "value"),
    [
        (tuple[int, ...], "SymInt[]", (1, 2, 3)),
        (tuple[int, int], "SymInt[]", (1, 2)),
        (torch.Size, "SymInt[]", torch.Size([2, 3])),
        (Sequence[float], "float[]", [1.5]),
        (list[int] | None, "SymInt[]?", None),
        (list[Tensor] | None, "Tensor[]?", [ONE]),
        (list[Tensor] | None, "Tensor[]?", None),
        (list[Tensor | None], "Tensor?[]", [None, ONE]),
        (tuple[Tensor, ...], "Tensor[]", (ONE,)),
        (list[str], "str[]", ["a"]),
        (Literal["none", "tanh"], "str", "tanh"),
        (Literal[1, 2, None], "SymInt?", 2),
        (Annotated[Tensor, "tokens hidden"], "Tensor", ONE),
        (Optional[Annotated[int, "size"]], "SymInt?", 3),  # noqa: UP045
        (nn.Parameter, "Tensor", nn.Parameter(ONE, requires_grad=False)),
        (torch.LongTensor, "Tensor", ONE),
        (NewType("Heads", int), "SymInt", 8),
        (int | float, "Scalar", 2),
        (int | float, "Scalar", 2.5),
        (torch.dtype | None, "ScalarType?", torch.bfloat16),
        (torch.device | str, "Device", torch.device("cpu")),
    ],
)
def test_the_body_gets_what_its_annotation_says(ns, annotation, spelled, value):
    got = []

    @register_custom_op(op_name=f"{ns}::f", out_shape=0)
    def f(x: Tensor, option: annotation) -> Tensor:
        got.append(option)
        return x + 1

    overload = getattr(torch.ops, ns).f.default
    assert str(overload._schema) == f"{ns}::f(Tensor x, {spelled} option) -> Tensor"
    compiled = torch.compile(lambda x: f(x, value), backend="aot_eager", fullgraph=True)
    x = torch.zeros(1)
    assert [f(x, value), f(x, value), overload(x, value), compiled(x)] == [ONE] * 4
    assert got == [value] * 4
    assert [type(each) for each in got[:3]] == [type(value)] * 3


def test_a_result_may_be_optional(ns):
    @register_custom_op(op_name=f"{ns}::f", fake_impl=lambda x, on: (x + 0, x + 0 if on else None))
    def f(x: Tensor, on: bool) -> tuple[Tensor, Tensor | None]:
        return x + 1, x + 2 if on else None

    @register_custom_op(op_name=f"{ns}::g", fake_impl=lambda x, on: x + 0 if on else None)
    def g(x: Tensor, on: bool) -> Tensor | None:
        return x + 3 if on else None

    def both(x, on):
        return *f(x, on), g(x, on)

    for run in (both, both, torch.compile(both, backend="aot_eager", fullgraph=True)):
        assert run(ONE, True) == (2, 3, 4)
        assert run(ONE, False) == (2, None, None)


def test_defaults_of_every_kind_reach_the_body(ns):
    got = []

    @register_custom_op(op_name=f"{ns}::f", out_shape=0)
    def f(
        x: Tensor,
        limit: float = float("inf"),
        eps: float = 1,
        text: str = 'say "hi"',
        dtype: torch.dtype = torch.bfloat16,
        sizes: tuple[int, ...] = (1, 2),
        bias: Tensor = None,
    ) -> Tensor:
        got.append((limit, eps, text, dtype, sizes, bias))
        return x + 1

    # No schema can spell infinity, so only the Python callable has that default.
    f(ONE), f(ONE), getattr(torch.ops, ns).f(ONE, float("inf"))
    assert got == [(float("inf"), 1.0, 'say "hi"', torch.bfloat16, (1, 2), None)] * 3


@pytest.mark.parametrize(
    "annotation", [dict[str, int], Any, Callable, object, Tensor | int, list, nn.Module, "Unknown"]
)
def test_what_no_schema_can_express_gets_a_short_error_that_names_the_parameter(ns, annotation):
    def f(x: Tensor, option: annotation) -> Tensor: ...

    with pytest.raises(ValueError, match=f"{ns}::f: .*parameter 'option'") as caught:
        register_custom_op(f, op_name=f"{ns}::f")
    assert len(str(caught.value)) < 250


def test_missing_annotations_and_variadics_are_named(ns):
    def bare(x: Tensor, option) -> Tensor: ...
    def no_result(x: Tensor): ...
    def variadic(*xs: Tensor) -> Tensor: ...

    for function, what in [(bare, "'option'"), (no_result, "the result"), (variadic, "'xs'")]:
        with pytest.raises(ValueError, match=what):
            register_custom_op(function, op_name=f"{ns}::f")
