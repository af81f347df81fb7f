"""Keep torch from the libraries that are not emulated: cuDNN, MIOpen and NVRTC."""

from typing import Any

import torch

from opstrata.emulator._base.patching import Patch
from opstrata.emulator._torch.cuda import refusing, while_emulating
from opstrata.emulator._torch.ops.rules import body


@body("_use_cudnn_ctc_loss _use_miopen_ctc_loss")
def _never(*arguments: Any) -> bool:
    return False


def patches() -> list[Patch]:
    jiterator = refusing("torch.cuda.jiterator, which compiles CUDA C++,")
    return [
        while_emulating(torch.backends.cudnn, "is_acceptable", _never),
        while_emulating(torch._C, "_cuda_jiterator_compile_and_launch_kernel", jiterator),
    ]
