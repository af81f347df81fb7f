"""The flops of torch's matrix products, attention and convolutions, and how long they take."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from opstrata.emulator._analysis.cost.hardware import Hardware

# The tiles among which cuBLAS chooses, each with the share of the best rate that it reaches.
_TILES = {(128, 256): 1.0, (256, 128): 1.0, (128, 128): 0.95, (64, 128): 0.8, (64, 64): 0.6}
_LEAST_SPLIT = 512  # Of the inner dimension, where there are too few tiles to fill the GPU.
_ATTENTION_SHARE = 0.65  # Of the tensor cores' rate. The softmax takes the rest.
_FMA_SHARE = 0.8  # Of the plain lanes' peak.

Arguments = Mapping[str, Any]


def _flops_per_us(operand: Tensor, hardware: Hardware, allows_tf32: bool) -> float:
    peak_of_lane = 2 * hardware.multiprocessors * hardware.clock_mhz * _FMA_SHARE
    if operand.dtype == torch.float64:
        return 2 * hardware.fp64_lanes * peak_of_lane
    if operand.dtype == torch.float32 and not allows_tf32:
        return hardware.fp32_lanes * peak_of_lane
    return hardware.tensor_tflops * 1e6 * 2 / operand.itemsize


def _matmul(arguments: Arguments, hardware: Hardware) -> tuple[float, float]:
    names = next(
        pair
        for pair in (("mat1", "mat2"), ("batch1", "batch2"), ("self", "mat2"))
        if pair[0] in arguments and pair[1] in arguments
    )
    left, right = (arguments[name] for name in names)
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    batch = left.shape[0] if left.dim() == 3 else 1
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    rate = _flops_per_us(left, hardware, allows_tf32) / hardware.multiprocessors
    if any(max(each.stride()[-2:]) * each.itemsize % 16 for each in (left, right)):
        rate = min(rate, hardware.old_tensor_tflops * 1e6 / 2 / hardware.multiprocessors)
    times = []
    for (height, width), share in _TILES.items():
        tiles = batch * math.ceil(rows / height) * math.ceil(columns / width)
        splits = max(min(hardware.multiprocessors // tiles, depth // _LEAST_SPLIT), 1)
        waves = math.ceil(tiles / hardware.multiprocessors)
        times.append(waves * 2 * height * width * depth / splits / (rate * share))
    return 2 * batch * rows * columns * depth, min(times)


def _attention(products: int, tokens_axis: int) -> Callable[..., tuple[float, float]]:
    """Forward has two products for each pair of a query and a key, and backward has five."""

    def cost(arguments: Arguments, hardware: Hardware) -> tuple[float, float]:
        query, key = arguments["query"], arguments["key"]
        keys = arguments.get("max_k") or key.shape[tokens_axis]
        flops = 2.0 * products * query.numel() * keys
        if arguments.get("is_causal") or arguments.get("custom_mask_type"):
            flops /= 2
        rate = hardware.old_tensor_tflops * 1e6 * 2 / query.itemsize
        return flops, flops / (rate * _ATTENTION_SHARE)

    return cost


def _convolution(arguments: Arguments, hardware: Hardware) -> tuple[float, float]:
    """Padding is left out. Backward has a product for the input and one for the weight."""
    source, weight = arguments["input"], arguments["weight"]
    places = source.numel() / source.shape[1]
    if not arguments["transposed"]:
        places /= math.prod(arguments["stride"])
    flops = 2 * places * weight.numel() * sum(arguments.get("output_mask", [True])[:2])
    return flops, flops / (_flops_per_us(source, hardware, True) * _TILES[64, 64])


# For each family of ops: from its arguments, its flops and their microseconds.
FAMILIES: dict[str, Callable[[Arguments, Hardware], tuple[float, float]]] = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm", "addmm_activation"), _matmul),
    **dict.fromkeys(("scaled_mm", "scaled_mm_v2", "int_mm"), _matmul),
    **dict.fromkeys(("convolution", "convolution_backward"), _convolution),
}
for _kind in ("flash", "efficient", "cudnn"):
    FAMILIES[f"scaled_dot_product_{_kind}_attention"] = _attention(2, tokens_axis=-2)
    FAMILIES[f"scaled_dot_product_{_kind}_attention_backward"] = _attention(5, tokens_axis=-2)
for _kind in ("flash", "efficient"):
    FAMILIES[f"{_kind}_attention_forward"] = _attention(2, tokens_axis=-3)
    FAMILIES[f"{_kind}_attention_backward"] = _attention(5, tokens_axis=-3)
