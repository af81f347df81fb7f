"""An access outside the view that was passed, but inside its storage."""

import pytest
import torch
import triton
import triton.language as tl

from opstrata.emulator import KernelFault, Kind, emulate


@triton.jit
def copy(x, out, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + at, tl.load(x + at))


def counting(size, dtype=torch.float32):
    return torch.arange(size, device="cuda").to(dtype)


def hazards(gpu):
    return [(each.kind, each.tensor) for each in gpu.hazards]


@pytest.mark.parametrize("view", [lambda x: x[:5], lambda x: x[:1].expand(16), lambda x: x[::2]])
def test_a_load_there_is_a_hazard_and_gives_what_is_there(gpu, view):
    out = counting(16).zero_()
    copy[(1,)](view(counting(16)), out, 16)
    assert (out.tolist(), hazards(gpu)) == (list(range(16)), [(Kind.OUT_OF_BOUNDS, "x")])


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.int64], ids=str)
def test_a_store_there_is_a_hazard_only_over_what_nobody_wrote(gpu, fault_of, dtype):
    padded = torch.empty(16, dtype=dtype, device="cuda")
    copy[(1,)](counting(16, dtype), padded[:5], 16)
    assert (padded.tolist(), hazards(gpu)) == (list(range(16)), [(Kind.OUT_OF_BOUNDS, "out")])

    shared = torch.empty_like(padded)
    shared[15] = 99
    fault = fault_of(copy[(1,)], counting(16, dtype), shared[:5], 16)
    assert ("offset 15" in fault.message, shared[15].item()) == (True, 99)


def test_outside_the_storage_both_are_faults(fault_of):
    short = torch.empty(15, device="cuda")
    assert fault_of(copy[(1,)], short[:5], counting(16), 16).tensor == "x"
    assert fault_of(copy[(1,)], counting(16), short[:5], 16).tensor == "out"


@pytest.mark.parametrize("tensor", ["x", "out"])
def test_strict_stops_both_before_they_happen(tensor):
    with emulate(strict=True) as gpu:
        tensors = {"x": counting(16), "out": torch.empty(16, device="cuda")}
        with pytest.raises(KernelFault, match=f"outside {tensor}"):
            copy[(1,)](**{**tensors, tensor: tensors[tensor][:5]}, N=16)
        assert tensors["out"].isnan().all()
        gpu.faults.clear()


def test_a_graph_may_fill_its_padding_at_each_replay_and_no_more(gpu, fault_of):
    x, graphs = counting(16), [torch.cuda.CUDAGraph() for _ in range(2)]
    for graph, size in zip(graphs, (16, 15), strict=True):
        with torch.cuda.graph(graph):
            copy[(1,)](x, torch.empty(size, device="cuda")[:5], 16)
    graphs[0].replay()
    x += 1
    graphs[0].replay()
    assert hazards(gpu) == [(Kind.OUT_OF_BOUNDS, "out")]
    assert fault_of(graphs[1].replay).kind == Kind.OUT_OF_BOUNDS
