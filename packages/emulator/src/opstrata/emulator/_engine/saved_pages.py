"""What one launch did to each byte of the tensors that it wrote. See checks/saved_pages.h."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from opstrata.emulator._engine import binding

_READ_FIRST, _PADDING, _WRITER_SHIFT = 1, 2, 2


class Writer(NamedTuple):
    """A view, and the first instruction to write through it."""

    view: int
    instruction: int


@dataclass(frozen=True)
class SavedPage:
    """A stretch of memory. Its tensors, and its masks, have an element for each byte."""

    address: int
    before: torch.Tensor
    after: torch.Tensor
    marks: torch.Tensor
    writers: list[Writer]

    def was_read_first(self) -> torch.Tensor:
        """Before the launch had written it."""
        return self.marks & _READ_FIRST != 0

    def was_written(self) -> torch.Tensor:
        return self.marks >= 1 << _WRITER_SHIFT

    def is_written_padding(self) -> torch.Tensor:
        return self.marks & _PADDING != 0

    def was_written_by(self, writer: Writer) -> torch.Tensor:
        """Within that view."""
        number = self.writers.index(writer) + 1
        return (self.marks | _READ_FIRST) == (number << _WRITER_SHIFT | _READ_FIRST)


@contextmanager
def without_modes() -> Iterator[None]:
    """The user's modes, and so a default device, must not see the emulator's own tensors."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def bytes_at(address: int, size: int) -> torch.Tensor:
    """That very memory, and not a copy."""
    return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)


def saved_pages(launch: int) -> list[SavedPage]:
    pages = []

    def add_page(address: int, size: int, before: int, marks: int, fields: Any, count: int) -> None:
        old, new, marked = (bytes_at(each, size).clone() for each in (before, address, marks))
        writers = [Writer(fields[2 * i], fields[2 * i + 1]) for i in range(count)]
        pages.append(SavedPage(address, old, new, marked, writers))

    with without_modes():
        binding.machine().visit_saved_pages(launch, binding.PageVisitor(add_page))
    return pages
