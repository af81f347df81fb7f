"""The contract between torch and a kernel. `check_contracts` and `verify` both check it here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opstrata.core._torch.dispatch import shares_storage


@dataclass(frozen=True)
class Breach:
    """One broken rule, such as "aliasing". `message` completes a sentence about the kernel."""

    rule: str
    message: str


class InputSnapshot:
    """A copy of the inputs that a call must leave alone, made before the call.

    Args:
        kept: Those inputs, by name.
        written: The inputs that the call may write. A kept one may overlap them, as in
            `add(x, y, out=x)`.
    """

    def __init__(self, kept: Mapping[str, Tensor], written: Sequence[Tensor]) -> None:
        self._kept, self._written = kept, written
        self._strides = {name: tensor.stride() for name, tensor in kept.items()}
        self._bytes = {name: _copy_of_bytes(tensor) for name, tensor in kept.items()}

    def changes(self) -> Iterator[Breach]:
        """Each input that is no longer as it was."""
        for name, tensor in self._kept.items():
            before, after = self._bytes[name], _copy_of_bytes(tensor)
            if after.shape != before.shape or tensor.stride() != self._strides[name]:
                where = "in its shape or its strides"
            elif (element := self._first_change(tensor, before, after)) is not None:
                where = f"first at {name}{element}"
            else:
                continue
            yield Breach("changed input", f"changed {name!r} without declaring it, {where}")

    def _first_change(self, tensor: Tensor, before: Tensor, after: Tensor) -> list[int] | None:
        if torch.equal(before, after):
            return None
        changed = after != before
        neighbours = [other for other in self._written if shares_storage(tensor, other)]
        if neighbours:
            declared = tensor.new_zeros(tensor.untyped_storage().nbytes(), dtype=torch.bool)
            for other in neighbours:
                _bytes_of(other, declared).fill_(True)
            changed &= ~_bytes_of(tensor, declared)
        elements = changed.any(-1).nonzero()
        return elements[0].tolist() if len(elements) else None


def aliases(output: Tensor, others: Mapping[str, Tensor]) -> Iterator[Breach]:
    """Each of these tensors with which the output shares memory."""
    for name, other in others.items():
        if output.numel() and shares_storage(output, other):
            yield Breach("aliasing", f"returned an alias of {name!r}")


def differences(real: Tensor, expected: Tensor, source: str) -> Iterator[Breach]:
    """How a result differs from what `source`, such as "its fake", says of it, strides apart."""
    if real.dtype != expected.dtype:
        yield _differs("dtype", real.dtype, source, expected.dtype)
    elif real.device != expected.device and not expected.is_meta:
        yield _differs("device", real.device, source, expected.device)
    elif not _has_shape(real, expected):
        yield _differs("shape", tuple(real.shape), source, tuple(expected.shape))


def wrong_strides(real: Tensor, fake: Tensor) -> Iterator[Breach]:
    """For a result that has its fake's shape. The stride of a size of 1 means nothing."""
    if not real.numel() or not all(isinstance(size, int) for size in fake.shape):
        return
    for size, stride, fake_stride in zip(real.shape, real.stride(), fake.stride(), strict=True):
        if size > 1 and stride != fake_stride:
            yield _differs("strides", real.stride(), "its fake", fake.stride())
            return


def _differs(what: str, found: object, source: str, expected: object) -> Breach:
    return Breach(f"wrong {what}", f"returned {what} {found} where {source} says {expected}")


def _has_shape(real: Tensor, expected: Tensor) -> bool:
    """A size that depends on the data is symbolic in a fake, and matches any."""
    if real.dim() != expected.dim():
        return False
    sizes = zip(real.shape, expected.shape, strict=True)
    return all(size == wanted for size, wanted in sizes if isinstance(wanted, int))


def _copy_of_bytes(tensor: Tensor) -> Tensor:
    """A copy in which NaN equals NaN, with one more dimension for each element's bytes."""
    values = tensor.detach().resolve_conj().resolve_neg().unsqueeze(-1)
    return values.new_empty(values.shape).copy_(values).view(torch.uint8)


def _bytes_of(tensor: Tensor, storage: Tensor) -> Tensor:
    """The part of a byte for byte stand-in for its storage that the tensor covers."""
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    return storage.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size)
