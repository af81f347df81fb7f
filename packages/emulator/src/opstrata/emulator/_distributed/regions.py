"""A GPU tensor's memory, as the host reads and writes it without keeping it in use."""

import ctypes
from typing import NamedTuple

import torch

from opstrata.emulator._torch.runtime import runtime

# One type for all sizes, since ctypes keeps each type that it has made.
_Memory = ctypes.c_char * (1 << 46)


class Region(NamedTuple):
    """Elements at an address. `reach` is how many bytes they span."""

    address: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    numel: int
    reach: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Region":
        """Its elements in the order of their indices."""
        shape, strides, numel = tuple(tensor.shape), tensor.stride(), tensor.numel()
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        reach = (last + 1) * tensor.itemsize if numel else 0
        held = tensor.untyped_storage().nbytes()
        if reach and tensor.storage_offset() * tensor.itemsize + reach > held:
            raise RuntimeError(
                f"a tensor of shape {list(shape)} reaches past its storage, which has {held} bytes"
            )
        return cls(tensor.data_ptr(), tensor.dtype, shape, strides, numel, reach)

    def part(self, start: int, numel: int) -> "Region":
        """Of a dense region: some of its elements, in the order in which memory has them."""
        size = self.dtype.itemsize
        return Region(self.address + start * size, self.dtype, (numel,), (1,), numel, numel * size)

    def overlaps(self, other: "Region") -> bool:
        end = min(self.address + self.reach, other.address + other.reach)
        return max(self.address, other.address) < end

    def serial(self) -> int | None:
        """It changes when the memory is freed."""
        block = runtime().block_at(self.address)
        return None if block is None else block.serial

    def read(self) -> torch.Tensor:
        """A contiguous copy on the host."""
        return self._alias().clone(memory_format=torch.contiguous_format)

    def write(self, values: torch.Tensor) -> None:
        self._alias().copy_(values.view(self.shape))

    def _alias(self) -> torch.Tensor:
        if not self.numel:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        memory = _Memory.from_address(self.address)
        count = self.reach // self.dtype.itemsize
        flat = torch.frombuffer(memory, dtype=self.dtype, count=count)
        return flat.as_strided(self.shape, self.strides)
