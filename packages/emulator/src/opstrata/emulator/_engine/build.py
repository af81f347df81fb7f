"""How the native machine is compiled."""

import platform
from pathlib import Path

import torch

from opstrata.emulator._base.building import NativeLibrary

_FLAGS = (
    *("-O3", "-fno-strict-aliasing"),
    "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native",
    # The lowering says where a product is fused with a sum, so the C++ compiler must not.
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
)


def built_machine() -> Path:
    features = sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True)
    return NativeLibrary("machine", Path(__file__).parent, _FLAGS, made_for=features).built()
