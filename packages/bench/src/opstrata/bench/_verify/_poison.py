"""Give each `torch.empty` of a kernel known contents, and guard bands."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opstrata.bench._verify._layouts import Placed, allocate
from opstrata.bench._verify._torch import storage_id

# The first is NaN in each float type. The second is large, for a `max` that would drop a NaN.
POISONS = (0xFF, 0x7B)

_EMPTIES = (
    torch.empty,
    torch.empty_like,
    torch.empty_strided,
    Tensor.new_empty,
    Tensor.new_empty_strided,
)


class Poisoning(TorchFunctionMode):
    """The emulator knows the true end of an allocation only if there is no guard band."""

    def __init__(self, poison: int, *, guards: bool) -> None:
        super().__init__()
        self._poison, self._guards = poison, guards
        self._made: list[Tensor] = []
        self.guarded: list[Placed] = []

    def made(self, tensor: Tensor) -> bool:
        return any(storage_id(tensor) == storage_id(each) for each in self._made)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (
            func not in _EMPTIES
            or torch.compiler.is_compiling()
            or (kwargs or {}).get("out") is not None
        ):
            return result
        if type(result) is not Tensor or result.is_meta or not result.numel():
            return result
        if result.untyped_storage().nbytes() > max(2**28, 2 * result.nbytes):
            return result  # Its strides are far apart, and filling it would take all memory.
        if self._guards and not (kwargs or {}).get("pin_memory"):
            self.guarded.append(allocate(result, result.stride(), self._poison))
            result = self.guarded[-1].tensor.detach()
        else:
            result.new_empty(0, dtype=torch.uint8).set_(result.untyped_storage()).fill_(
                self._poison
            )
        self._made.append(result)
        return result
