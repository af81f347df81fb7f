"""Estimate rows of Liger's table, with the release of Liger that is on the path.

It reads the rows from standard input, and writes each with its estimate, both as lines of JSON.
"""

import json
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import liger_calls
import torch
import triton

from opstrata.emulator import EmulatedGpu, emulate

TUNED_AT_TOKENS = 8192  # Liger's script warms its mixture up there, and keeps those configs.


def sizes_of(row: dict[str, Any]) -> dict[str, Any]:
    sizes = json.loads(row["extra_benchmark_config_str"])
    sizes |= {row["x_name"]: int(row["x_value"]), "provider": row["kernel_provider"]}
    if "dtype" in sizes:
        sizes["dtype"] = getattr(torch, sizes["dtype"].removeprefix("torch."))
    return sizes


def timed_call(
    gpu: EmulatedGpu, kernel: str, mode: str, sizes: dict[str, Any]
) -> Callable[[], Any]:
    """All that comes before it is done in estimates too, where large tensors cost nothing."""
    made: list[Any] = []
    gpu.estimate(lambda: made.append(getattr(liger_calls, kernel)(sizes)))
    benchmark: liger_calls.Benchmark = made[0]
    if mode == "forward":
        return benchmark.forward
    gpu.estimate(lambda: made.append(benchmark.forward()))
    gpu.estimate(lambda: benchmark.backward(made[1]))  # Later gradients are added to these.
    for tensor in benchmark.fresh:
        tensor.grad = None
    if mode == "backward" and not benchmark.repeats_forward:
        return lambda: benchmark.backward(made[1])
    return lambda: (benchmark.backward_of_full or benchmark.backward)(benchmark.forward())


def tune_mixture(gpu: EmulatedGpu, sizes: dict[str, Any]) -> None:
    from liger_kernel.ops import fused_moe_kernels

    tuners = [
        each
        for each in vars(fused_moe_kernels).values()
        if isinstance(each, triton.runtime.Autotuner) and len(each.configs) > 1
    ]
    if tuners:
        tuned_at = sizes | {"T": TUNED_AT_TOKENS, "E": 128}
        gpu.estimate(lambda: liger_calls.fused_moe(tuned_at).forward().sum().backward())
    for tuner in tuners:
        tuner.configs = [tuner.best_config]


def main() -> None:
    warnings.simplefilter("ignore")
    for row in map(json.loads, sys.stdin):
        kernel, sizes = row["kernel_name"], sizes_of(row)
        with emulate(row["gpu"]) as gpu:
            torch.manual_seed(0)  # A mixture's routing and an embedding's ids decide their work.
            if kernel == "fused_moe":
                tune_mixture(gpu, sizes)
            started = sum(os.times()[:4])
            cost = gpu.estimate(timed_call(gpu, kernel, row["kernel_operation_mode"], sizes))
        figures = {"estimate": cost.us, "seconds": sum(os.times()[:4]) - started, "text": str(cost)}
        print(json.dumps(row | figures), flush=True)


if __name__ == "__main__":
    main()
