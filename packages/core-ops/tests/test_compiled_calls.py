"""Calls that torch.compile gets wrong unless an op does something about it."""

import pytest
import torch
from torch import Tensor
from torch._inductor.utils import run_and_get_code

from opstrata.core import direct_register_custom_op, observe_calls, op, register_custom_op


@op("compiled_calls::write", mutates_args=["keys", "values"])
def write(row: Tensor, keys: Tensor, values: Tensor) -> None:
    keys[0], values[0] = row, 7 * row


@register_custom_op(op_name="compiled_calls::shift", mutates_args=["target"])
def shift(source: Tensor, target: Tensor) -> None:
    for index in range(1, len(target)):
        target[index] = source[index - 1]


VIEWS = {
    "select": lambda cache: (cache[0], cache[1]),
    "unbind": lambda cache: cache.unbind(1),
    "halves": lambda cache: cache[1].chunk(2),
    "last dimension": lambda cache: (cache[0, ..., 0, :], cache[1, ..., 1, :]),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("views", "dynamic"), [*((each, True) for each in VIEWS), ("select", False)]
)
def test_two_views_of_one_cache_are_each_written_in_place(views, dynamic):
    def step(row, cache):
        write(row, *VIEWS[views](cache))

    compiled = torch.compile(step, dynamic=dynamic, fullgraph=True)
    for pages in (3, 5):
        # A layer of a larger cache, so that it starts at an offset of its own.
        got, expected = torch.zeros(2, 3, 2, 2, pages, 4)
        for layer in (1, 2, 0):
            _, code = run_and_get_code(compiled, torch.ones(4), got[layer])
            step(torch.ones(4), expected[layer])
            assert torch.equal(got, expected)
            assert "empty_strided_cpu(" not in "".join(code)


def test_aot_eager_follows_a_cache_that_starts_elsewhere():
    compiled = torch.compile(lambda row, kv: write(row, kv[0], kv[1]), backend="aot_eager")
    pool = torch.zeros(3, 2, 2, 4)
    for layer in pool:
        compiled(torch.ones(4), layer)
    assert pool[:, :, 0, 0].tolist() == [[1, 7]] * 3


def test_inputs_that_overlap_may_move_between_calls():
    def step(row, pool, values):
        write(row, pool[0, 0], values)

    compiled, pool = torch.compile(step), torch.zeros(3, 2, 2, 4)
    for layer in range(3):
        compiled(torch.ones(4), pool, pool[layer, 1])
    assert pool[:, 1, 0, 0].tolist() == [7, 7, 7]


def shift_into_a_copys_bits(x):
    source = x + 1
    target = source.clone().view(torch.int32)
    shift(source, target)
    return target


def copy_then_shift(x):
    shift(x.clone(), x)
    return x + 0


def shift_into_a_copy(x):
    source = x + 1
    target = source.to(torch.float32, copy=True)
    shift(source, target)
    return target


def shift_from_a_product(x):
    shift((x * 1).view(-1), x[:])
    return x + 0


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "program", [copy_then_shift, shift_into_a_copys_bits, shift_into_a_copy, shift_from_a_product]
)
def test_a_copy_stays_apart_from_the_tensor_that_an_op_overwrites(program):
    got = torch.compile(program, fullgraph=True)(torch.arange(5.0))
    assert torch.equal(got, program(torch.arange(5.0)))


def test_inputs_that_are_no_copies_of_a_mutated_one_are_not_copied():
    def program(x, cache):
        shift(x * 2, x)
        shift(cache[0], cache[1])

    _, code = run_and_get_code(torch.compile(program), torch.ones(4), torch.ones(2, 4))
    assert "compiled_calls.shift" in code[0]
    assert "opstrata_core.copy" not in code[0]


@pytest.mark.parametrize("fake", [lambda x: (x, x), lambda x: (x.view(-1), x[:])])
def test_a_fake_that_returns_its_input_means_a_new_tensor_like_it(ns, fake):
    def multiples(x: Tensor) -> tuple[Tensor, Tensor]:
        return x * 2, x * 3

    direct_register_custom_op(f"{ns}::f", multiples, [], fake)

    def program(x):
        hidden = x + 1
        return hidden, *getattr(torch.ops, ns).f(hidden)

    got = torch.compile(program, backend="aot_eager", fullgraph=True)(torch.ones(1))
    assert [tensor.item() for tensor in got] == [2, 4, 6]


@op("compiled_calls::scaled")
def scaled(x: Tensor, temperature: float, *, shift: float | None = None) -> Tensor:
    if temperature <= 0:
        raise ValueError("the temperature must be positive")
    return x / temperature + (shift or 0)


@register_custom_op(op_name="compiled_calls::scale_in_place", mutates_args=["x"])
def scale_in_place(x: Tensor, temperature: float) -> None:
    x /= temperature


def in_place(x, temperature):
    scale_in_place(x, temperature)
    return x + 0


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(
    ("program", "backend"),
    [(scaled, "inductor"), (scaled, "eager"), (in_place, "aot_eager")],
)
def test_a_changing_float_stops_recompiling(program, backend, dynamic):
    compiled = torch.compile(
        lambda x, t: program(x, t), backend=backend, fullgraph=True, dynamic=dynamic
    )
    seen = []
    for step in range(1, 14):
        stance = "default" if step <= 3 else "fail_on_recompile"
        with torch.compiler.set_stance(stance), observe_calls(lambda name, _: seen.append(name)):
            got = compiled(torch.ones(2, dtype=torch.float64), step / 7)
        assert got.tolist() == [1 / (step / 7)] * 2
    assert len(seen) == 13


def test_floats_that_do_not_change_leave_the_ops_own_node_in_the_graph():
    graphs = []

    def program(x, first, second):
        return scaled(scaled(x, first), second)

    def backend(module, inputs):
        graphs.append([str(node.target) for node in module.graph.nodes])
        return module

    compiled = torch.compile(program, backend=backend, dynamic=True)
    for x in (torch.ones(2), torch.ones(2, 3), torch.ones(2, 3, 4)):
        compiled(x, 0.5, 0.25)
    assert [graph.count("compiled_calls.scaled.default") for graph in graphs] == [2, 2, 2]


def test_a_float_that_decides_a_shape_keeps_recompiling(ns):
    @op(f"{ns}::f")
    def head(x: Tensor, share: float) -> Tensor:
        return x[: int(len(x) * share)]

    compiled = torch.compile(lambda x, share: head(x, share).numel() + x, backend="aot_eager")
    got = [compiled(torch.zeros(8), count / 8)[0].item() for count in range(1, 7)]
    assert got == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "body", [lambda x, t: x[:2] if t > 20 else x, lambda x, t: x.double() if t > 20 else x]
)
def test_a_float_that_crosses_a_threshold_of_the_fake_recompiles(ns, body):
    @op(f"{ns}::f")
    def f(x: Tensor, t: float) -> Tensor:
        return body(x, t) * t

    def program(x, t):
        out = f(x, t)
        return out.sum() + out.numel() + out.element_size()

    compiled = torch.compile(program, backend="aot_eager", fullgraph=True)
    for t in (*(0.5 + step / 16 for step in range(10)), 21.0, 22.0, 0.25):
        assert compiled(torch.ones(4), t) == program(torch.ones(4), t)


def test_registering_the_same_function_again_keeps_compiled_code(ns):
    def double(x: Tensor) -> Tensor:
        return x * 2

    def register():
        direct_register_custom_op(f"{ns}::f", double, [], lambda x: torch.empty_like(x) + 0)
        selecting = op(f"{ns}::g")(double)
        selecting.register_fake(lambda x: x + 0)
        selecting.register_autograd(lambda context, gradient: gradient * 2)
        return selecting

    selecting = register()
    compiled = torch.compile(lambda x: getattr(torch.ops, ns).f(selecting(x)), backend="eager")
    compiled(torch.ones(1))
    assert register() is selecting
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(torch.ones(1)).item() == 4
