"""core-ops and the catalogue under the real Inductor, on a GPU that is real or emulated."""

import re

import pytest
import torch
from torch import Tensor
from torch._inductor import utils
from torch.utils._pytree import tree_leaves, tree_map_only

from opstrata import kernels
from opstrata.core import Op, inductor_partition_rule_context, op, register_custom_op
from opstrata.signatures import get_input_generator, get_standard_shapes

pytestmark = pytest.mark.gpu

OPS = {name: each for name, each in vars(kernels).items() if isinstance(each, Op)}
calls = []


@op("compiled_on_gpu::functional")
def functional(x: Tensor) -> Tensor:
    return x * 2


@functional.kernel("counted")
def counted(x):
    calls.append(torch.cuda.is_current_stream_capturing())
    return x * 2


@register_custom_op(op_name="compiled_on_gpu::mutating", mutates_args=["x"])
def mutating(x: Tensor) -> None:
    calls.append(torch.cuda.is_current_stream_capturing())
    x.mul_(2)


def through_mutation(x):
    mutating(x)
    return x


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    calls.clear()


@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.parametrize(
    ("middle", "named"),
    [(functional, functional), (through_mutation, mutating)],
    ids=["functional", "mutating"],
)
def test_an_op_that_splits_the_graph_runs_outside_its_cuda_graphs(middle, named, splits):
    compiled = torch.compile(lambda x: middle(x + 1) + 3, fullgraph=True, mode="reduce-overhead")
    with inductor_partition_rule_context([named] if splits else []):
        _, (code,) = utils.run_and_get_code(compiled, torch.zeros(8, device="cuda"))
        for step in range(1, 5):
            torch.compiler.cudagraph_mark_step_begin()
            assert compiled(torch.full((8,), float(step), device="cuda"))[0] == 2 * step + 5
    assert len(re.findall(r"def partition_\d", code)) == (2 if splits else 1)
    # Inside a graph it runs once to warm up and once to be captured, and is then only replayed.
    assert calls == ([False] * 5 if splits else [False, True])


@pytest.mark.sampled(5)
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("name", OPS)
def test_each_op_gives_its_eager_results_between_generated_kernels(name, mode):
    each = OPS[name]
    generator = get_input_generator("opstrata", name, torch.bfloat16, {}, device="cuda")
    arguments = each.bind(**generator.generate(**get_standard_shapes("opstrata", name)[0]))

    def call(arguments):
        copies = tree_map_only(Tensor, torch.clone, arguments)
        results = [each(**copies), *(copies[key] for key in each.mutates_args)]
        return [leaf.float() * 2 for leaf in tree_leaves(results) if leaf is not None]

    expected, compiled = call(arguments), torch.compile(call, fullgraph=True, mode=mode)
    for _ in range(1 if mode == "default" else 3):
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(compiled(arguments), expected, rtol=0, atol=0, equal_nan=True)
