"""The sglang preset's bodies. scripts/engines/run_sglang.py checks it with the engine itself."""

import importlib
import os

import pytest
import torch

from opstrata.emulator import Unsupported, emulate
from opstrata.emulator._session.presets.sglang import run_activation


@pytest.fixture
def gpu():
    with emulate("h100", preset="sglang") as emulated:
        yield emulated


@pytest.fixture
def sgl_kernel(gpu):
    return importlib.import_module("sgl_kernel")


def integers(count):
    return torch.zeros(count, dtype=torch.int32, device="cuda")


def test_choices_are_sorted_by_expert_and_padded_to_blocks_in_a_graph(sgl_kernel):
    chosen, graph = integers(6).view(3, 2), torch.cuda.CUDAGraph()
    slots, block_experts, used = integers(12), integers(6), integers(1)
    with torch.cuda.graph(graph):
        sgl_kernel.moe_align_block_size(chosen, 4, 2, slots, block_experts, used, integers(5), True)

    chosen.copy_(torch.tensor([[2, 0], [2, -1], [0, 2]]))
    graph.replay()
    assert slots.tolist() == [3, 6, 1, 4, 0, 2, 5, 6, 6, 6, 6, 6]
    assert (block_experts[:4].tolist(), used.item()) == ([-1, 0, 2, 2], 8)


def test_experts_results_are_summed_in_float32_and_scaled(sgl_kernel):
    results = torch.tensor([[[2048], [1], [1]]], dtype=torch.float16, device="cuda")
    total = results.new_empty(1, 1)
    sgl_kernel.moe_sum_reduce(results, total, 0.5)
    assert total.item() == 1025


@pytest.mark.parametrize(("name", "at_one"), [("silu", 0.731059), ("gelu", 0.841345)])
def test_an_activation_gates_the_second_half_with_the_first(gpu, name, at_one):
    out = torch.empty(1, 2, device="cuda")
    run_activation(name, torch.tensor([[1.0, 0.0, 2.0, 3.0]], device="cuda"), out)
    assert out[0].tolist() == pytest.approx([2 * at_one, 0], abs=1e-5)


def test_what_a_body_does_not_implement_is_unsupported(sgl_kernel):
    with pytest.raises(Unsupported, match="every row"):
        run_activation("silu", torch.ones(1, 2, device="cuda"), None, integers(1))
    with pytest.raises(Unsupported, match="ignore_invalid_expert"):
        sgl_kernel.moe_align_block_size(*[None] * 7, True, True)
    with pytest.raises(Unsupported, match="CUDA extension"):
        sgl_kernel.rmsnorm()


@pytest.mark.parametrize(("name", "has_it"), [("a100", False), ("h100", True)])
def test_dependent_launch_follows_the_gpu(name, has_it):
    with emulate(name, preset="sglang"):
        assert importlib.import_module("sgl_kernel.utils").is_arch_support_pdl() == has_it


def test_sglangs_cache_is_not_a_real_gpus(monkeypatch, tmp_path):
    monkeypatch.setenv("SGLANG_CACHE_DIR", str(tmp_path))
    with emulate(preset="sglang"):
        assert os.environ["SGLANG_CACHE_DIR"] != str(tmp_path)
