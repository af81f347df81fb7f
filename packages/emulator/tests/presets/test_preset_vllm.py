"""The vllm preset's bodies. scripts/engines/run_vllm.py checks it with the engine itself."""

import pytest
import torch

from opstrata.emulator import emulate


@pytest.fixture(autouse=True)
def gpu():
    with emulate("h100", preset="vllm") as emulated:
        yield emulated


def integers(count):
    return torch.zeros(count, dtype=torch.int32, device="cuda")


def test_choices_are_sorted_by_expert_and_padded_to_blocks_in_a_graph():
    chosen, graph = integers(6).view(3, 2), torch.cuda.CUDAGraph()
    slots, block_experts, used = integers(10), integers(5), integers(1)
    with torch.cuda.graph(graph):
        torch.ops._moe_C.moe_align_block_size(chosen, 3, 2, slots, block_experts, used, None, None)

    chosen.copy_(torch.tensor([[2, 0], [2, -1], [0, 2]]))
    graph.replay()
    assert slots.tolist() == [1, 4, 0, 2, 5, 6, 6, 6, 6, 6]
    assert (block_experts.tolist(), used.item()) == ([0, 2, 2, -1, -1], 6)


def test_a_batch_with_no_tokens_fills_no_block():
    slots, block_experts, used = integers(4), integers(2), integers(1) + 1
    torch.ops._moe_C.moe_align_block_size(integers(0), 2, 2, slots, block_experts, used, None, None)
    assert (block_experts.tolist(), used.item()) == ([-1, -1], 0)


@pytest.mark.parametrize(
    ("name", "at_one"), [("silu", 0.731059), ("gelu", 0.841345), ("gelu_tanh", 0.841192)]
)
def test_an_activation_gates_the_second_half_with_the_first(name, at_one):
    out = torch.empty(1, 2, device="cuda")
    getattr(torch.ops._C, f"{name}_and_mul")(out, torch.tensor([[1.0, 0, 2, 3]], device="cuda"))
    assert out[0].tolist() == pytest.approx([2 * at_one, 0], abs=1e-5)


def test_a_weak_reference_shares_its_tensors_memory():
    x = integers(4)[1:]
    assert torch.ops._C.weak_ref_tensor(x).data_ptr() == x.data_ptr()
