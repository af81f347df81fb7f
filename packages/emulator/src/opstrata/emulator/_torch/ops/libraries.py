"""Keep torch from the libraries that are not emulated: cuDNN and MIOpen."""

from typing import Any

import torch

from opstrata.emulator._base.patching import Patch
from opstrata.emulator._torch.cuda import while_emulating
from opstrata.emulator._torch.ops.rules import body


@body("_use_cudnn_ctc_loss _use_miopen_ctc_loss")
def _never(*arguments: Any) -> bool:
    return False


def patches() -> list[Patch]:
    return [while_emulating(torch.backends.cudnn, "is_acceptable", _never)]
