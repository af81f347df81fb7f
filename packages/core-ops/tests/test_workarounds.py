"""The workarounds for the compiler load late, reach no further than they must, and can fail."""

import pytest
import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch._inductor.codecache import compiled_fx_graph_hash

from opstrata.core import op, register_custom_op


@pytest.mark.exhaustive
def test_a_graph_with_no_op_of_ours_keeps_its_place_in_the_disk_cache(run_python, tmp_path):
    source = f"""
        import sys, torch
        from torch._dynamo.utils import counters
        torch.compiler.config.cache_key_tag = {str(tmp_path)!r}
        if sys.argv[1] == "beside an op":
            from opstrata.core import op

            @op("acme::fill", mutates_args=["x"])
            def fill(x: torch.Tensor, scale: float) -> None:
                x.normal_(std=scale)

            compiled = torch.compile(lambda x, s: fill(x[1], s), backend="aot_eager", dynamic=True)
            for scale in (1.0, 2.0, 3.0, 4.0):
                compiled(torch.ones(2, 3), scale)
        torch.compile(lambda x: x @ x)(torch.ones(8, 8))
        print(counters["inductor"]["fxgraph_cache_hit"])
    """
    assert [run_python(source, each) for each in ("alone", "beside an op")] == ["0", "1"]


def test_only_the_key_of_a_graph_with_an_op_follows_an_edit(ns):
    @op(f"{ns}::f")
    def f(x: Tensor) -> Tensor:
        return x + 1

    def keys():
        overload, x = f.overload, torch.ones(1)
        torch.compile(lambda x: overload(x), backend="eager")(x)
        graphs = [torch.fx.symbolic_trace(each) for each in (lambda x: overload(x), lambda x: -x)]
        return [compiled_fx_graph_hash(graph, [x], {}, [])[0] for graph in graphs]

    before = keys()
    f.register_autograd(lambda context, gradient: gradient)
    assert [old == new for old, new in zip(before, keys(), strict=True)] == [False, True]


def test_a_change_to_an_op_recompiles_only_the_functions_that_hold_it(ns):
    @op(f"{ns}::f")
    def f(x: Tensor) -> Tensor:
        return x[:1] + 1

    overload, x = f.overload, torch.zeros(2)
    holder = torch.compile(lambda x: x + overload(x).element_size(), backend="eager")
    other = torch.compile(lambda x: x * 2, backend="eager")
    assert (holder(x).tolist(), other(x).tolist()) == ([4, 4], [0, 0])

    f.kernel("wide")(lambda x: x[:1].double())
    f.register_fake(lambda x: x.new_empty(1, dtype=torch.float64))
    assert holder(x).tolist() == [8, 8]
    with torch.compiler.set_stance("fail_on_recompile"):
        other(x)


def test_a_first_call_under_dynamo_is_not_compiled_again_after_an_eager_one(ns):
    @register_custom_op(op_name=f"{ns}::f", out_shape=0)
    def f(x: Tensor, factor: float = 2.0) -> Tensor:
        return x * factor

    def program(x):
        x = f(x)
        torch._dynamo.graph_break()  # Which makes Dynamo trace all that came before it again.
        return x

    counters.clear()
    compiled = torch.compile(program, backend="eager")
    assert [call(torch.ones(1)).item() for call in (compiled, f, compiled)] == [2, 2, 2]
    assert counters["stats"]["unique_graphs"] == 1


def test_a_missing_private_name_turns_off_its_workaround_and_no_other(run_python):
    source = """
        import sys, warnings, torch
        from opstrata.core import op

        @op("acme::add", mutates_args=["x"])
        def add(x: torch.Tensor, step: float) -> None:
            x.add_(step)

        add(torch.zeros(1), 1.0)
        print([name for name in sys.modules if "core._compiler" in name])
        torch.compile(lambda x: x + 1, backend="eager")(torch.zeros(1))  # torch's own imports.
        del torch._C._dynamo.guards.compute_overlapping_tensors
        del torch._C._dynamo.eval_frame.reset_code
        x = torch.zeros(1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            compiled = torch.compile(lambda x: add(x, 2.0), backend="eager", fullgraph=True)
            compiled(x), compiled(x)
        texts = [str(each.message).split() for each in caught]
        print(x.item(), sorted(words[2] for words in texts if words[1] == "workaround"))
    """
    assert run_python(source).splitlines() == [
        "[]",
        "4.0 ['moved_inputs', 'stale_frames']",
    ]


@pytest.mark.sampled(1)
@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 refuses any such custom op")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_mutating_op_compiles_inside_a_nested_region(ns, backend):
    @op(f"{ns}::write", mutates_args=["cache"])
    def write(row: Tensor, cache: Tensor) -> None:
        cache[1] = row

    @torch.compiler.nested_compile_region
    def layer(row, cache):
        write(row, cache)
        return row + 1

    cache = torch.zeros(2, 1)
    with torch.no_grad():
        compiled = torch.compile(lambda *args: layer(*args), backend=backend, fullgraph=True)
        assert compiled(torch.ones(1), cache).item() == 2
    assert cache.tolist() == [[0], [1]]
