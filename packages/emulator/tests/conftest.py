import os

import pytest
import torch

from opstrata.emulator import KernelFault, emulate

# Triton 3.9 warns unless this is said, and fusing is what every supported release does by default.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


@pytest.fixture
def gpu():
    """An H100 for the length of the test, with random numbers that are the same on each run."""
    with emulate("h100", devices=2) as emulated:
        torch.manual_seed(0)
        yield emulated


@pytest.fixture
def fault_of(gpu):
    """Makes a call that must fault, and gives the fault."""

    def call(function, *args, **kwargs):
        with pytest.raises(KernelFault) as caught:
            function(*args, **kwargs)
        gpu.faults.clear()
        return caught.value

    return call
