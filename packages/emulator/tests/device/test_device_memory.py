"""The GPU's memory: how much there is, what it costs the host, and what graphs do with it."""

import re
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from opstrata.emulator import Kind
from opstrata.emulator._torch.runtime import NativeRuntime

pytestmark = pytest.mark.usefixtures("gpu")

MIB, GIB = 2**20, 2**30


def hosts_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.parametrize("make", [torch.zeros, torch.empty])
@pytest.mark.parametrize("pieces", [1, 360])
def test_nine_tenths_of_the_gpu_cost_the_host_nothing_until_they_are_written(make, pieces):
    before, (free, total) = hosts_bytes(), torch.cuda.mem_get_info()
    cache = [make(72 * GIB // pieces, dtype=torch.int8, device="cuda") for _ in range(pieces)]
    cache[-1][-3:] = 1
    assert (total, cache[-1][-3:].tolist()) == (80 * GIB, [1] * 3)
    assert free - torch.cuda.mem_get_info()[0] == pytest.approx(72 * GIB, abs=MIB)
    assert hosts_bytes() - before < 100 * MIB
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        torch.empty(9 * GIB, dtype=torch.int8, device="cuda")
    assert torch.empty(9 * GIB, dtype=torch.int8, device="cuda:1").is_cuda


def test_zeroing_a_part_of_a_large_tensor_spares_its_neighbours():
    x = torch.ones(20 * MIB, dtype=torch.int8, device="cuda")
    x[3:-5].zero_()
    assert (x[:4].tolist(), x[-6:].tolist(), x.sum().item()) == ([1, 1, 1, 0], [0, *[1] * 5], 8)
    assert x.view(torch.float16).fill_(-0.0).signbit().all()


@pytest.mark.parametrize("count", [3, 5 * MIB])
def test_new_memory_holds_nan_and_is_aligned_as_cudas_is(count):
    x = torch.empty(count, device="cuda")
    assert (x.isnan().all().item(), x.data_ptr() % 512, (x[:3] + 1).data_ptr() % 512) == (1, 0, 0)


def test_a_storage_is_made_and_resized_on_the_gpu():
    x = torch.arange(4, dtype=torch.uint8, device="cuda:1")
    storage = x.untyped_storage()
    assert (storage.clone().device, storage.resize_(2).tolist()) == (x.device, [0, 1])
    with pytest.raises(RuntimeError, match="past its storage"):
        x + 1
    assert x[:2].resize_(600)[:2].tolist() == [0, 1]
    assert x.set_().device == torch.device("cuda:1")


def test_graphs_that_share_a_pool_share_its_memory_until_they_are_gone():
    x, pool = torch.ones(MIB, device="cuda"), torch.cuda.graph_pool_handle()
    before, graphs, sums = torch.cuda.memory_reserved(), [], []
    for factor in range(8):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool):
            sums.append((x * factor).sum())
    for factor in (3, 7):
        graphs[factor].replay()
        assert sums[factor].item() == factor * MIB
    assert torch.cuda.memory_reserved() - before < 3 * x.nbytes
    del graphs, sums
    assert torch.cuda.memory_reserved() == before


@pytest.mark.parametrize(
    "move", [lambda x: x.resize_(4096), lambda x: x.untyped_storage().resize_(0)]
)
def test_a_replay_over_memory_that_has_moved_is_a_fault(fault_of, move):
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1)
    move(x)
    assert fault_of(graph.replay).kind == Kind.STALE_POINTER


@triton.jit
def gather_through(table, out, offset):
    row = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0), tl.load(row + offset))


def test_a_table_of_pointers_looks_up_only_the_tensors_that_it_names(monkeypatch, fault_of):
    rows = [torch.full((2,), float(number), device="cuda") for number in range(500)]
    table = torch.tensor([rows[number].data_ptr() for number in (400, 7, 400)], device="cuda")
    out, asked, block_at = torch.zeros(3, device="cuda"), [], NativeRuntime.block_at
    monkeypatch.setattr(NativeRuntime, "block_at", lambda *a: asked.append(a) or block_at(*a))
    gather_through[(3,)](table, out, 0)
    assert (out.tolist(), len(asked)) == ([400, 7, 400], 2 + 2)
    assert fault_of(gather_through[(3,)], table, out, 2).kind == Kind.OUT_OF_BOUNDS
