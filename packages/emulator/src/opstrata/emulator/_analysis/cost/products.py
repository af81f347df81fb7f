"""The flops of torch's matrix products, attention and convolutions, and how long they take."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opstrata.emulator._analysis.cost.hardware import Hardware
from opstrata.emulator._base.cost import Bound

# The tiles among which cuBLAS chooses, each with the share of the best rate that it reaches.
_TILES = {(128, 256): 0.92, (256, 128): 0.92, (128, 128): 0.88, (64, 128): 0.75, (64, 64): 0.55}
_LEAST_SPLIT = 512  # Of the inner dimension, where there are too few tiles to fill the GPU.
_ATTENTION_SHARE = 0.65  # Of the tensor cores' rate. The softmax takes the rest.
_FMA_SHARE = 0.85  # Of the plain lanes' peak.

Arguments = Mapping[str, Any]


class Product(NamedTuple):
    """The arithmetic of an op, its time, and which part of the GPU does it."""

    flops: float
    us: float
    bound: Bound = Bound.TENSOR_CORES


def _flops_per_us(operand: Tensor, hardware: Hardware, allows_tf32: bool) -> tuple[float, Bound]:
    peak_of_lane = 2 * hardware.multiprocessors * hardware.clock_mhz
    if operand.is_complex():  # Each product of two is four of reals.
        return hardware.fp32_lanes * peak_of_lane * _FMA_SHARE / 4, Bound.ISSUE
    if operand.dtype == torch.float64:
        return 2 * hardware.fp64_lanes * peak_of_lane, Bound.TENSOR_CORES
    if operand.dtype == torch.float32 and not allows_tf32:
        return hardware.fp32_lanes * peak_of_lane * _FMA_SHARE, Bound.ISSUE
    return hardware.tensor_tflops * 1e6 * 2 / operand.itemsize, Bound.TENSOR_CORES


def _matmul(arguments: Arguments, hardware: Hardware) -> Product:
    names = next(
        pair
        for pair in (("mat1", "mat2"), ("batch1", "batch2"), ("self", "mat2"))
        if pair[0] in arguments and pair[1] in arguments
    )
    left, right = (arguments[name] for name in names)
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    batch = left.shape[0] if left.dim() == 3 else 1
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    rate, bound = _flops_per_us(left, hardware, allows_tf32)
    if any(max(each.stride()[-2:]) * each.itemsize % 16 for each in (left, right)):
        rate = min(rate, hardware.old_tensor_tflops * 1e6 / 2)  # No wide loads, and no TMA.
    times = []
    for (height, width), share in _TILES.items():
        tiles = batch * math.ceil(rows / height) * math.ceil(columns / width)
        splits = max(min(hardware.multiprocessors // tiles, depth // _LEAST_SPLIT), 1)
        waves = math.ceil(tiles / hardware.multiprocessors)
        flops_of_a_wave = 2 * hardware.multiprocessors * height * width * depth / splits
        times.append(waves * flops_of_a_wave / (rate * share))
    return Product(2 * batch * rows * columns * depth, min(times), bound)


def _attention(products: int, tokens_axis: int) -> Callable[..., Product]:
    """Forward has two products for each pair of a query and a key, and backward has five."""

    def cost(arguments: Arguments, hardware: Hardware) -> Product:
        query, key = arguments["query"], arguments["key"]
        keys = arguments.get("max_k") or key.shape[tokens_axis]
        flops = 2.0 * products * query.numel() * keys
        if arguments.get("is_causal") or arguments.get("custom_mask_type"):
            flops /= 2
        rate = hardware.old_tensor_tflops * 1e6 * 2 / query.itemsize
        return Product(flops, flops / (rate * _ATTENTION_SHARE))

    return cost


def _convolution(arguments: Arguments, hardware: Hardware) -> Product:
    """Backward has a product for the input and one for the weight."""
    source, weight = arguments["input"], arguments["weight"]
    narrow = (
        source if arguments["transposed"] else arguments.get("grad_output", arguments["result"])
    )
    places = narrow.numel() / narrow.shape[1]
    flops = 2 * places * weight.numel() * sum(arguments.get("output_mask", [True])[:2])
    rate, bound = _flops_per_us(source, hardware, allows_tf32=True)
    return Product(flops, flops / (rate * _TILES[64, 64]), bound)


# By an op's family. Each takes its arguments by name, and its first `result`.
FAMILIES: dict[str, Callable[[Arguments, Hardware], Product]] = {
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
