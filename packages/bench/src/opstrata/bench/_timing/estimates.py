"""Estimate the calls that are timed on a GPU, on an emulated one of the same kind."""

from collections.abc import Mapping
from typing import TypeVar

import torch

from opstrata.bench._timing.interleaved import Contender
from opstrata.emulator import Cost
from opstrata.emulator.internal import estimating, has_estimates
from opstrata.harness.calls.case import TimedCase
from opstrata.platforms import get_platform
from opstrata.verify.internal import HAS_TRITON, can_emulate

Key = TypeVar("Key")

_GPU = torch.device("cuda", 0)


def estimate_contenders(
    case: TimedCase, contenders: Mapping[Key, Contender], device: torch.device
) -> dict[Key, Cost]:
    """Leaves out each that the emulator cannot run, as it cannot a CUDA extension."""
    platform = get_platform(device)
    if not (contenders and has_estimates(platform) and HAS_TRITON and can_emulate()):
        return {}
    costs = {}
    with estimating(platform) as gpu:
        for key, contender in contenders.items():
            try:
                arguments = gpu.made(lambda: case.arguments(_GPU))
                with contender.context():
                    costs[key] = gpu.estimate(contender.bind(arguments))
            except Exception:  # No measured time is lost for want of an estimate.
                continue
    return costs
