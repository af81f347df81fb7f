"""Give each `torch.empty` of a kernel known contents, and guard bands."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opstrata.verify import _torch
from opstrata.verify._inputs.layouts import Placed, allocate

# The first is NaN in each float type. The second is large, for a `max` that would drop a NaN.
POISONS = (0xFF, 0x7B)

_EMPTIES = (
    torch.empty,
    torch.empty_like,
    torch.empty_strided,
    Tensor.new_empty,
    Tensor.new_empty_strided,
)
_MOST_BYTES_OF_GAPS = 2**28


class Poisoning(TorchFunctionMode):
    """A function mode that fills each tensor from `torch.empty` with the byte `poison`.

    With `guards` each lies between guard bands, and is listed in `guarded`. The emulator does
    better without: it then knows the true end of the allocation.
    """

    def __init__(self, poison: int, *, guards: bool) -> None:
        super().__init__()
        self.guarded: list[Placed] = []
        self._poison, self._guards = poison, guards
        self._made: list[Tensor] = []

    def made(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory came from a `torch.empty` in the block."""
        return any(_torch.storage_id(tensor) == _torch.storage_id(each) for each in self._made)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _EMPTIES or torch.compiler.is_compiling() or kwargs.get("out") is not None:
            return func(*args, **kwargs)
        result = _allocated(func, args, kwargs)
        if type(result) is not Tensor or result.is_meta or not result.numel():
            return result
        if result.untyped_storage().nbytes() > max(_MOST_BYTES_OF_GAPS, 2 * result.nbytes):
            return result  # Its strides are far apart, and filling it would take all memory.
        if self._guards and not kwargs.get("pin_memory"):
            self.guarded.append(allocate(result, result.stride(), self._poison, result.device))
            result = self.guarded[-1].tensor.detach().requires_grad_(result.requires_grad)
        else:
            all_bytes = result.new_empty(0, dtype=torch.uint8).set_(result.untyped_storage())
            all_bytes.fill_(self._poison)
        self._made.append(result)
        return result


def _allocated(func: Any, args: Any, kwargs: Any) -> Any:
    """torch has no class for running out of host memory, but the meta device never does."""
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        func(*args, **{**kwargs, "device": "meta"})
        raise MemoryError from error
