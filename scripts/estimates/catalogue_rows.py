"""Estimate the catalogue's ops, a copy of their bytes, and their peers, on the current GPU.

It runs under the emulator with vLLM's preset, and writes a line of JSON for each case.
"""

import argparse
import json
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import peers
import torch

from opstrata import kernels
from opstrata.emulator import EmulatedGpu, current_gpu
from opstrata.signatures import get_input_generator

TOKENS = (1, 64, 512, 8192)
SEQUENCES = (1, 64, 512)  # For the ops that take one row of logits for each.
HEADS = {"query_heads": 32, "kv_heads": 8, "head_size": 128}
CACHE = {"kv_heads": 8, "head_size": 128}
MIXTURE = {"experts": 128, "top_k": 8}

# Llama-3.1-8B's sizes and Qwen3-30B-A3B's mixture. Each op has its token counts and other sizes.
CASES: dict[str, list[tuple[tuple[int, ...], dict[str, int]]]] = {
    "rms_norm": [(TOKENS, {"hidden": 4096})],
    "fused_add_rms_norm": [(TOKENS, {"hidden": 4096})],
    "silu_and_mul": [(TOKENS, {"intermediate": 14336})],
    "gelu_and_mul": [(TOKENS, {"intermediate": 14336})],
    "rope": [(TOKENS, HEADS | {"max_position": 8192})],
    "quantize_fp8": [(TOKENS, {"hidden": 4096, "group_size": 128})],
    "write_kv_cache": [(TOKENS, CACHE)],
    "write_fp8_kv_cache": [(TOKENS, CACHE)],
    "softmax": [(SEQUENCES, {"vocab": 128256})],
    "apply_penalties": [(SEQUENCES, {"vocab": 128256})],
    "get_token_bin_counts_and_mask": [(SEQUENCES, {"vocab": 128256})],
    "sample": [(SEQUENCES, {"vocab": 128256})],
    "paged_attention": [(SEQUENCES, HEADS | {"context": 2048})],
    "varlen_attention": [((512, 8192), HEADS), ((1, 64), HEADS | {"context": 4096})],
    "scaled_mm": [(TOKENS, {"hidden": 4096, "intermediate": 14336})],
    "route_experts": [(TOKENS, MIXTURE)],
    "fused_moe": [(TOKENS, MIXTURE | {"hidden": 2048, "expert_width": 768})],
}
NEED_FP8 = ("quantize_fp8", "write_fp8_kv_cache", "scaled_mm")


def made(gpu: EmulatedGpu, name: str, make: Callable[[], Any]) -> Any:
    """Inside an estimate large tensors of floats cost nothing. Only sampling needs their values."""
    if name == "sample":
        return make()
    results = []
    gpu.estimate(lambda: results.append(make()))
    return results[0]


def copy_of(size: int) -> Callable[[], object]:
    """A call that reads and writes so many bytes in all."""
    return torch.empty(max(size // 2, 1), dtype=torch.uint8, device="cuda").clone


def estimate_peer(gpu: EmulatedGpu, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Only its Triton kernels count, and a copy in place of each CUDA kernel that it needs."""
    cost = gpu.estimate(made(gpu, name, lambda: getattr(peers, name)(**arguments)))
    us = sum(step.us for step in cost.steps if step.lines)
    if name == "fused_moe":
        copies = list(map(copy_of, peers.cuda_bytes_of_fused_moe(**arguments)))
        us += gpu.estimate(lambda: [copy() for copy in copies]).us
    return {"peer": us, "peer_text": str(cost)}


def estimate_case(gpu: EmulatedGpu, name: str, shape: dict[str, int]) -> dict[str, Any]:
    op = getattr(kernels, name)
    inputs = get_input_generator("opstrata", name, torch.bfloat16, {}, device="cuda")
    arguments = made(gpu, name, lambda: inputs.generate(**shape))
    if name == "gelu_and_mul":
        arguments["approximate"] = "tanh"  # Liger has only that form.
    least = inputs.cost(op.bind(**arguments)).bytes
    with op.use("triton"):
        own = gpu.estimate(lambda: op(**arguments))
    row = {"op": name, **shape, "least": least, "us": own.us, "bound": own.bound, "text": str(own)}
    row |= {"bytes": own.bytes, "copy": gpu.estimate(copy_of(least)).us}
    return row | estimate_peer(gpu, name, arguments) if hasattr(peers, name) else row


def shapes(gpu: EmulatedGpu, names: list[str]) -> Iterator[tuple[str, dict[str, int]]]:
    for name in names or CASES:
        if name not in NEED_FP8 or "fp8" in gpu.platform.features:
            for counts, sizes in CASES[name]:
                yield from ((name, {"tokens": tokens, **sizes}) for tokens in counts)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("ops", nargs="*")
    options, gpu = parser.parse_args(), current_gpu()
    assert gpu is not None
    warnings.simplefilter("ignore")
    with options.results.open("w") as results:
        for name, shape in shapes(gpu, options.ops):
            row = estimate_case(gpu, name, shape)
            print(json.dumps(row), file=results, flush=True)


if __name__ == "__main__":
    main()
