"""What needs a GPU, real or emulated: large sizes, CUDA graphs, far offsets and two devices."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from opstrata import kernels
from opstrata.core import Op
from opstrata.emulator import is_emulated
from opstrata.platforms import get_platform
from opstrata.signatures import get_benchmark_shapes, get_input_generator
from opstrata.verify._checks.one_call import check_call

pytestmark = pytest.mark.gpu

OPS = {name: op for name, op in vars(kernels).items() if isinstance(op, Op)}


@pytest.fixture(
    params=[(n, k) for n, op in OPS.items() for k in ("triton", "torch") if k in op.kernels],
    ids="-".join,
)
def name(request):
    """Each op in turn, with one of its GPU kernels forced."""
    name, kernel = request.param
    if reason := OPS[name].kernels[kernel].platform.rejects(get_platform("cuda")):
        pytest.skip(reason)
    if (name, kernel) == ("scaled_mm", "torch") and is_emulated() and torch.__version__ < "2.13":
        pytest.skip("before torch 2.13, the CPU that emulates the GPU has no row scales")
    with OPS[name].use(kernel):
        yield name


def llama_8b(name, tokens, seed=0, device="cuda"):
    inputs = get_input_generator("opstrata", name, torch.bfloat16, {}, device=device, seed=seed)
    shape = {**get_benchmark_shapes("opstrata", name)[0], "tokens": tokens}
    if name == "fused_moe":  # All of Qwen's would take gigabytes.
        shape |= {"experts": 6, "top_k": 2}
    return OPS[name].bind(**inputs.generate(**shape))


def outcome(name, arguments):
    found = [OPS[name](**arguments), *(arguments[key] for key in OPS[name].mutates_args)]
    return [tensor for tensor in tree_leaves(found) if tensor is not None]


def assert_same_bits(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert torch.equal(one.view(torch.uint8), other.view(torch.uint8))


@pytest.mark.sampled("rms_norm|rope")
def test_real_sizes_match_the_reference(name):
    for tokens in (1, 33 if name in ("paged_attention", "sample") else 300):
        assert check_call(OPS[name], OPS[name], llama_8b(name, tokens)) is None


@pytest.mark.sampled("rms_norm|paged|sample")
def test_a_captured_graph_follows_new_inputs(name):
    held, new = llama_8b(name, 4), llama_8b(name, 4, seed=1)
    if name == "paged_attention":  # Shorter than at capture, so that it is split differently.
        new["seq_lens"].copy_(torch.tensor([0, 1, 700, 4095]))
    outcome(name, held)  # Compiles, which a capture must not.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = outcome(name, held)
    for key, value in new.items():
        if torch.is_tensor(value):
            held[key].copy_(value)
    graph.replay()
    assert_same_bits(found, outcome(name, new))


@pytest.mark.sampled("rms_norm|fused_moe")
def test_a_kernel_runs_on_its_tensors_gpu_and_not_the_current_one(name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    arguments = llama_8b(name, 4, device="cuda:1")
    found = [tensor.clone() for tensor in outcome(name, arguments)]
    with torch.cuda.device(1):
        assert_same_bits(found, outcome(name, arguments))


@pytest.mark.sampled(0)
@pytest.mark.parametrize(
    "op", [kernels.rms_norm, kernels.silu_and_mul, kernels.softmax], ids=lambda op: op.name
)
def test_rows_past_two_to_the_31_elements_are_reached(op):
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of free GPU memory")
    # The last rows of the input lie past 2^31, and of the output too, though silu halves a row.
    rows = 2**20 + 8 if op is kernels.silu_and_mul else 2**19 + 8
    x = torch.empty(rows, 4096, dtype=torch.bfloat16, device="cuda")
    x[-8:].normal_()
    others = [x.new_ones(4096)] if op is kernels.rms_norm else []
    with op.use("triton"):
        torch.testing.assert_close(op(x, *others)[-8:], op.reference(x[-8:], *others))
