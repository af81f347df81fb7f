"""Copy, compare and describe the tensors in a call."""

import contextlib
import math
import mmap
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opstrata.harness.nesting import Arguments, leaves, map_tensors, replaced, tensors_of
from opstrata.harness.text import dtype_name

Results = Mapping[str, Any]  # By path: what a call returned, and the arguments that it writes.

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ALIGNMENT = 512  # Bytes, as CUDA's allocator gives.
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, which Python names only from 3.13.


def copies_of(arguments: Arguments, device: torch.device | str | None = None) -> dict[str, Any]:
    return map_tensors(lambda _, tensor: copy_of(tensor, device=device), arguments)


def exact_copies_of(arguments: Arguments, device: torch.device | str) -> dict[str, Any]:
    """Copies that share memory, and are misaligned, just as the tensors themselves are."""
    tensors, copies = tensors_of(arguments), {}
    by_storage: dict[torch.UntypedStorage, list[Tensor]] = {}
    for tensor in tensors.values():
        by_storage.setdefault(tensor.untyped_storage(), []).append(tensor)
    for storage, views in by_storage.items():
        starts = [int(view.storage_offset()) * view.itemsize for view in views]
        sizes = [span(view.shape, view.stride()) * view.itemsize for view in views]
        begin = min(starts) // _ALIGNMENT * _ALIGNMENT
        end = max(start + size for start, size in zip(starts, sizes, strict=True))
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        memory = whole[begin:end].to(device, copy=True).untyped_storage()
        for view, start in zip(views, starts, strict=True):
            offset = (start - begin) // view.itemsize
            empty = torch.empty(0, dtype=view.dtype, device=device)
            copies[id(view)] = empty.set_(memory, offset, view.shape, view.stride())
    return replaced(arguments, {path: copies[id(tensor)] for path, tensor in tensors.items()})


def shares_memory(arguments: Arguments) -> bool:
    """Whether any two of the tensors lie in one storage."""
    storages = [each.untyped_storage() for each in tensors_of(arguments).values() if each.numel()]
    return len(set(storages)) < len(storages)


def count_elements(arguments: Arguments) -> int:
    return sum(tensor.numel() for tensor in tensors_of(arguments).values())


def fingerprint(arguments: Arguments) -> str:
    """The same for two calls that differ only in their tensors' values and strides."""
    members = [pair for name, value in arguments.items() for pair in leaves(name, value)]
    return repr([(p, (t.dtype, t.shape) if isinstance(t, Tensor) else t) for p, t in members])


def describe(arguments: Arguments) -> str:
    """As in "x=bfloat16[4, 64] strides [80, 1], eps=1e-06"."""
    parts = []
    for name, value in arguments.items():
        holds_tensors = bool(tensors_of({name: value}))
        members = leaves(name, value) if holds_tensors else [(name, value)]
        for path, leaf in members:
            if not isinstance(leaf, Tensor):
                parts.append(f"{path}={leaf!r:.80}")
                continue
            strides = "" if leaf.is_contiguous() else f" strides {list(leaf.stride())}"
            parts.append(f"{path}={dtype_name(leaf.dtype)}{list(leaf.shape)}{strides}")
    return ", ".join(parts)


def is_number_type(dtype: torch.dtype) -> bool:
    """A signed float with one value in each element: not an exponent, and not a packed pair."""
    return dtype.is_floating_point and dtype not in (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)


def is_fp8(dtype: torch.dtype) -> bool:
    return is_number_type(dtype) and dtype.itemsize == 1


def bits(tensor: Tensor) -> Tensor:
    """A view in which NaN equals NaN, and which every indexing op supports."""
    plain = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return plain.detach().view(_INTEGERS[plain.element_size()])


def are_identical(first: Results, second: Results) -> bool:
    """Whether two calls gave the same results, bit for bit."""
    if list(first) != list(second):
        return False
    for one, other in zip(first.values(), second.values(), strict=True):
        if not isinstance(one, Tensor) or not isinstance(other, Tensor):
            if repr(one) != repr(other):
                return False
        elif one.dtype != other.dtype or not torch.equal(bits(one), bits(other)):
            return False
    return True


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage a tensor reaches over."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def distinct(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """The tensor, cut to size 1 along each dimension that these strides broadcast."""
    if 0 not in strides:
        return tensor
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)]


def copy_of(
    values: Tensor,
    like: Tensor | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """A copy with the strides of `like`, which by default is `values`."""
    strides = (values if like is None else like).stride()
    copied = values.new_empty_strided(values.shape, strides, dtype=dtype, device=device)
    distinct(copied, strides).copy_(distinct(values.detach(), strides))
    return copied


def with_nan(tensor: Tensor, where: Tensor) -> Tensor:
    """A copy with NaN at these elements. It also takes fp8, for which torch has no masked_fill."""
    return copy_of(tensor.double().masked_fill(where, math.nan), like=tensor, dtype=tensor.dtype)


def untouched_bytes(length: int) -> Tensor:
    """Zeros on the CPU, of which only the pages that are written take memory.

    Raises:
        MemoryError: If the system will not map so much.
    """
    try:
        pages = mmap.mmap(-1, length, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except (OSError, AttributeError) as error:
        raise MemoryError(f"there is no room for {length >> 30} GiB") from error
    if hasattr(mmap, "MADV_NOHUGEPAGE"):  # Or each write would take two megabytes.
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


def untouched(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A tensor of zeros in such memory."""
    memory = untouched_bytes(max(span(shape, strides), 1) * dtype.itemsize).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(memory, 0, shape, strides)


def first_index(mask: Tensor) -> tuple[int, ...]:
    """The index of the first element that is true."""
    flat, index = int(mask.reshape(-1).to(torch.uint8).argmax()), []
    for size in reversed(mask.shape):
        flat, position = divmod(flat, size)
        index.append(position)
    return tuple(reversed(index))
