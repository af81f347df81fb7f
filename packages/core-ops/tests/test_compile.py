import pytest
import torch
from torch import Tensor
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

from opstrata.core import inline_references, op, register_custom_op


@pytest.fixture
def norm(ns):
    @op(f"{ns}::norm")
    def norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight

    @norm.kernel("opaque")
    def _(x, weight, eps=1e-6):
        norm.calls += 1
        return torch.rms_norm(x.detach(), weight.shape, weight.detach(), eps)

    norm.calls = 0
    return norm


def expected(x, weight):
    return torch.rms_norm(x, weight.shape, weight, 1e-6)


def test_one_graph_serves_every_token_count_and_runs_the_kernel(norm):
    counter, weight = CompileCounterWithBackend("inductor"), torch.randn(8)
    compiled = torch.compile(lambda x: norm(x, weight) + 1, backend=counter, fullgraph=True)
    for tokens in (5, 2, 33, 4096):
        x = torch.randn(tokens, 8)
        torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(compiled(x), expected(x, weight) + 1)
        norm(x, weight), norm(x.double(), weight.double())  # Eager calls fill the op's tables.
    assert (counter.frame_count, norm.calls) == (1, 12)


def test_an_op_can_be_compiled_by_itself(norm):
    x, weight = torch.randn(3, 8), torch.randn(8)
    compiled = torch.compile(norm, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, weight), expected(x, weight))
    assert norm.calls == 1


@pytest.mark.parametrize("strict", [True, False])
def test_export_keeps_the_op_with_a_dynamic_token_count(norm, strict):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(8))

        def forward(self, x):
            return norm(x, self.weight)

    model, shapes = Model(), [{0: torch.export.Dim("tokens")}]
    program = torch.export.export(model, (torch.randn(3, 8),), dynamic_shapes=shapes, strict=strict)
    assert norm.overload in [node.target for node in program.graph.nodes]
    x = torch.randn(7, 8)
    torch.testing.assert_close(program.module()(x), expected(x, model.weight))


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_gradients_are_the_reference_s(norm, backend):
    inputs = [torch.randn(3, 8, requires_grad=True), torch.randn(8, requires_grad=True)]
    run = torch.compile(lambda *a: norm(*a), backend=backend, fullgraph=True) if backend else norm
    with torch.no_grad():
        norm(*inputs), norm(*inputs)
    found = torch.autograd.grad(run(*inputs).square().sum(), inputs)
    torch.testing.assert_close(found, torch.autograd.grad(expected(*inputs).square().sum(), inputs))
    assert norm.explain(*inputs).selected == "reference"


def test_second_and_forward_derivatives_are_right(norm):
    inputs = [torch.randn(n, dtype=torch.double, requires_grad=True) for n in ((2, 4), (4,))]
    assert torch.autograd.gradcheck(norm, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(norm, inputs)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_registered_backward_keeps_the_kernel(norm, backend):
    norm.register_autograd(lambda ctx, grad: (grad * 7, None, None))
    x = torch.randn(3, 8, requires_grad=True)
    run = torch.compile(lambda *a: norm(*a), backend=backend, fullgraph=True) if backend else norm
    run(x, torch.ones(8)).sum().backward()
    assert (x.grad.unique().tolist(), norm.calls) == ([7], 1)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_gradients_pass_through_a_mutating_op(ns, backend):
    @op(f"{ns}::scale", mutates_args=["x"])
    def scale(x: Tensor, factor: Tensor) -> None:
        x.mul_(factor)

    def model(x, factor):
        y = x + 1
        scale(y, factor)
        return y.sum()

    inputs = [torch.tensor([value], requires_grad=True) for value in (2.0, 5.0)]
    run = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    assert [g.item() for g in torch.autograd.grad(run(*inputs), inputs)] == [5, 3]


def test_opcheck_passes(norm):
    results = torch.library.opcheck(norm.overload, (torch.randn(3, 8), torch.randn(8)))
    assert set(results.values()) == {"SUCCESS"}


def test_inlined_ops_trace_as_their_reference_and_recompile_when_that_ends(norm):
    x, weight = torch.randn(3, 8), torch.randn(8)
    compiled = torch.compile(lambda x: norm(x, weight), backend="aot_eager", fullgraph=True)
    with inline_references(norm):
        torch.testing.assert_close(compiled(x), expected(x, weight))
        assert norm.calls == 0
        norm(x, weight)
        assert norm.calls == 1
    compiled(x)
    assert norm.calls == 2


def test_fake_cuda_tensors_trace_without_a_gpu(norm):
    with torch._subclasses.FakeTensorMode():
        inputs = [torch.empty(3, 8, device="cuda"), torch.empty(8, device="cuda")]
        graph = make_fx(lambda x, weight: norm(x, weight))(*inputs).graph
    assert norm.overload in [node.target for node in graph.nodes]


def test_an_out_shape_op_takes_a_transposed_input_under_inductor(ns):
    @register_custom_op(op_name=f"{ns}::f", out_shape=0)
    def f(x: Tensor) -> Tensor:
        return x * 2

    x = torch.arange(6.0).view(2, 3).T
    assert torch.equal(torch.compile(lambda x: f(x) + 1, fullgraph=True)(x), x * 2 + 1)
    assert f(x).is_contiguous()


def test_an_op_that_returns_its_mutated_argument_cannot_corrupt_it(ns):
    @register_custom_op(op_name=f"{ns}::f", mutates_args=["x"], out_shape=0)
    def f(x: Tensor, y: Tensor) -> Tensor:
        return x.add_(y)

    def model(x, y):
        return f(x, y) * 10

    for run in (model, model, torch.compile(model, fullgraph=True)):
        x = torch.ones(4)
        assert (run(x, torch.ones(4)).tolist(), x.tolist()) == ([20] * 4, [2] * 4)


def test_a_result_that_is_a_view_of_an_input_cannot_corrupt_it(ns):
    @register_custom_op(op_name=f"{ns}::f", out_shape=0)
    def f(x: Tensor) -> Tensor:
        return x[:]

    x = torch.ones(4)
    result = torch.compile(lambda x: f(x) * 10, fullgraph=True)(x)
    assert (result.tolist(), x.tolist()) == ([10] * 4, [1] * 4)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x.half(), "returned torch.float16 where its fake says torch.float32"),
        (lambda x: x.T.contiguous().T, "stride"),
    ],
)
def test_a_breach_that_would_corrupt_compiled_code_raises_on_its_first_call(ns, body, message):
    @register_custom_op(op_name=f"{ns}::f", fake_impl=lambda x: torch.empty_like(x))
    def f(x: Tensor) -> Tensor:
        return body(x)

    with pytest.raises((RuntimeError, AssertionError), match=message) as caught:
        torch.compile(lambda x: f(x) + 1, fullgraph=True)(torch.ones(2, 3))
    assert f"{ns}" in str(caught.value)


EDITED = """
    import os, sys, torch
    from torch import Tensor
    from torch._dynamo.utils import counters
    from opstrata.core import op, register_custom_op

    EDITED = sys.argv[1] == "edited"
    torch.compiler.config.cache_key_tag = "mine"

    def dtype():
        return getattr(torch, os.environ["DTYPE"])

    def by_fake():
        @register_custom_op(op_name="edit::fake", fake_impl=lambda x: x.new_empty(4, dtype=dtype()))
        def f(x: Tensor) -> Tensor:
            return x.to(dtype()) + 1
        return lambda x: (f(x) + 1).float()

    def by_schema():
        @register_custom_op(op_name="edit::schema", out_shape=0, mutates_args=["x"] * EDITED)
        def f(x: Tensor) -> Tensor:
            return (x.add_(1) if EDITED else x) + 1
        return lambda x: f(x) + x

    def by_selection():
        @op("edit::selection")
        def f(x: Tensor) -> Tensor:
            return x + 1
        if EDITED:
            f.kernel("other")(lambda x: x + 5)
        return lambda x: f(x) + 1

    def by_reference():
        factor = 5 if EDITED else 2
        @op("edit::reference")
        def f(x: Tensor) -> Tensor:
            return x * factor
        weight = torch.ones(4, requires_grad=True)
        return lambda x: f(weight) + x

    for make in (by_fake, by_schema, by_selection, by_reference):
        print(torch.compile(make(), fullgraph=True)(torch.ones(4))[3].item(), end=" ")
    print(torch.compiler.config.cache_key_tag, counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.exhaustive
def test_a_second_process_reuses_the_disk_cache_but_never_a_stale_graph(run_python, tmp_path):
    # A tag of this test's own keeps graphs from earlier runs out, and the C++ cache warm.
    source = EDITED.replace('"mine"', repr(str(tmp_path)))
    *first, tag, _ = run_python(source, "first", DTYPE="float32").split()
    assert (first, tag) == (["3.0", "3.0", "3.0", "3.0"], str(tmp_path))
    *again, _, hits = run_python(source, "first", DTYPE="float32").split()
    assert (again, int(hits) >= 3) == (first, True)
    assert run_python(source, "edited", DTYPE="float64").split()[:4] == ["3.0", "5.0", "7.0", "6.0"]


@pytest.mark.parametrize("gradient", [False, True])
def test_autocast_changes_no_route_s_result(ns, gradient):
    @op(f"{ns}::product")
    def product(x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight

    x, weight = torch.randn(4, 4), torch.randn(4, 4, requires_grad=gradient)
    compiled = torch.compile(lambda *a: product(*a), backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu"):
        results = [product(x, weight), product(x, weight), compiled(x, weight)]
        with inline_references(product):
            results.append(compiled(x, weight))
        assert (x @ weight).dtype == torch.bfloat16
    torch.testing.assert_close(results, [x @ weight] * 4)


def test_an_inlined_op_gets_a_float_for_an_int_as_an_eager_one_does(ns):
    @op(f"{ns}::f")
    def f(x: Tensor, a: float, *, b: float) -> tuple[Tensor, Tensor]:
        return x * a, x * b

    compiled = torch.compile(lambda x: f(x, 2, b=3), backend="aot_eager", fullgraph=True)
    with inline_references(f):
        assert [result.dtype for result in compiled(torch.arange(2))] == [torch.float32] * 2
