"""What one config of an autotuner wrote, and putting memory back for the next."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from opstrata.emulator._base.building import POISON
from opstrata.emulator._engine.address_space import View
from opstrata.emulator._engine.kernel import Kernel, WrittenPage
from opstrata.emulator._lowering.program import Effect


@dataclass(frozen=True)
class Output:
    """A tensor that a trial wrote.

    Attributes:
        is_updated: Whether the kernel reads it too.
        holds_signals: Whether it is a lock, a counter or a flag.
        pages: By address.
    """

    view: View
    element: str
    is_updated: bool
    holds_signals: bool
    pages: dict[int, WrittenPage] = field(default_factory=dict)


class Trial:
    """One run of one config.

    Attributes:
        inputs: Each tensor that it only read, with its element.
        outputs: By the tensor's name and address.
    """

    def __init__(self) -> None:
        self.kernel: Kernel | None = None
        self.inputs: list[tuple[View, str]] = []
        self.outputs: dict[tuple[str | None, int], Output] = {}
        self._storages: object = None

    def add_launch(
        self,
        kernel: Kernel,
        arguments: Sequence[int | View],
        views: Sequence[View],
        pages: Sequence[WrittenPage],
        storages: object,
    ) -> None:
        """`views` are those that the pages name, and `storages` keeps their memory."""
        self.kernel, self._storages = kernel, storages
        read, signals = [], []
        for number, view in enumerate(arguments):
            if isinstance(view, int) or (use := kernel.uses.get(number)) is None:
                continue
            if use.holds_signals:
                signals.append(view)
            if any(each.effect != Effect.STORE for each in use.instructions):
                read.append(view)
            if not use.is_written:
                self.inputs += [(view, each) for each in {i.element for i in use.instructions}]
        for page in pages:
            view = views[page.view]
            key = view.name, view.tensor.address
            if key not in self.outputs:
                is_updated = view not in arguments or any(_overlap(view, each) for each in read)
                element = kernel.instructions[page.instruction].element
                self.outputs[key] = Output(view, element, is_updated, view in signals)
            self.outputs[key].pages[page.address] = page

    def undo(self) -> None:
        """Put back what it overwrote, unless a hook has been there since.

        What it updates stays updated, as on a GPU, which is what shows a missing `restore_value`.
        """
        updated = self._pages(only_updated=True)
        for address, page in self._pages().items():
            if ctypes.string_at(address, len(page.after)) == page.after:
                contents = _unwritten_again(page) if address in updated else page.before
                ctypes.memmove(address, contents, len(contents))

    def follows_on_from(self, earlier: "Trial") -> bool:
        """Whether it started from that one's updates, so that their results cannot be compared."""
        own = self._pages(only_updated=True)
        for address, page in earlier._pages(only_updated=True).items():
            if address in own and page.before != own[address].before == _unwritten_again(page):
                return True
        return False

    def _pages(self, only_updated: bool = False) -> dict[int, WrittenPage]:
        outputs = [each for each in self.outputs.values() if each.is_updated or not only_updated]
        return {address: page for each in outputs for address, page in each.pages.items()}


def as_tensor(contents: bytes | bytearray, dtype: torch.dtype) -> torch.Tensor:
    """Its whole elements, on the host."""
    return torch.frombuffer(bytearray(contents), dtype=dtype, count=len(contents) // dtype.itemsize)


def _unwritten_again(page: WrittenPage) -> bytes:
    """Its bytes after the launch, but with the poison that it had before."""
    if POISON.to_bytes(2, "little") not in page.before:
        return page.after
    before, after = as_tensor(page.before, torch.int16), as_tensor(page.after, torch.int16)
    is_poison = before == POISON
    is_poison &= is_poison.roll(1) | is_poison.roll(-1)  # One alone may be half of a number.
    result = torch.where(is_poison, before, after)
    return ctypes.string_at(result.data_ptr(), result.nbytes) + page.after[result.nbytes :]


def _overlap(one: View, other: View) -> bool:
    begin, end = one.tensor.hull
    other_begin, other_end = other.tensor.hull
    return begin < other_end and other_begin < end
