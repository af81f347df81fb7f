"""Estimate rows of pipeweave's tables: the first product of vLLM's fused MoE, with a given config.

It runs under the emulator with vLLM's preset. It reads the rows from standard input, and writes
each with its estimate to the file that it is given, both as lines of JSON.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton.language as tl
from vllm.model_executor.layers.fused_moe.fused_moe import invoke_fused_moe_triton_kernel

from opstrata.emulator import current_gpu

SETTINGS = [*(f"BLOCK_SIZE_{axis}" for axis in "MNK"), "GROUP_SIZE_M", "num_warps", "num_stages"]


def grouped(ids: torch.Tensor, experts: int, tile: int) -> list[torch.Tensor]:
    """As vLLM sorts the choices by expert: their places, each tile's expert, and the count."""
    room = min(len(ids) + experts * (tile - 1), len(ids) * tile)
    places = torch.full((room,), len(ids))
    owners, used = torch.zeros(-(-room // tile)), 0
    for expert in range(experts):
        own = (ids == expert).nonzero().flatten()
        places[used : used + len(own)] = own
        owners[used // tile :] = expert
        used += -(-len(own) // tile) * tile
    return [each.int().cuda() for each in (places, owners, torch.tensor([used]))]


def product(row: dict[str, Any]) -> Callable[[], None]:
    tokens, experts, top_k, hidden, width = (int(row[key]) for key in ("M", "E", "topk", "H", "N"))
    config = {key: int(row[key]) for key in SETTINGS}
    # The tables do not say how tokens were routed. Their times at a few tokens are those of reading
    # as many experts as there can be, so the choices are dealt out evenly.
    ids = torch.arange(tokens * top_k) % experts
    shapes = (tokens, hidden), (experts, 2 * width, hidden), (tokens, top_k, 2 * width)
    tensors = [torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
    groups = grouped(ids, experts, config["BLOCK_SIZE_M"])
    unquantized = [False] * 5

    def call() -> None:
        tensors[0].view(-1)[:1].zero_()  # A profiler's time leaves out the start of an idle GPU.
        invoke_fused_moe_triton_kernel(
            *tensors, None, None, None, *groups, False, top_k, config, tl.bfloat16, *unquantized
        )

    return call


def main() -> None:
    gpu = current_gpu()
    assert gpu is not None
    with Path(sys.argv[1]).open("w") as results:
        for row in map(json.loads, sys.stdin):
            call, started = product(row), sum(os.times()[:4])
            step = gpu.estimate(call).steps[-1]
            figures = {"estimate": step.us, "seconds": sum(os.times()[:4]) - started}
            print(json.dumps(row | figures | {"text": str(step)}), file=results)


if __name__ == "__main__":
    main()
