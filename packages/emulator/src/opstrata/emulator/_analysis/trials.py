"""What one config of an autotuner wrote, and hiding that from the next."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from opstrata.emulator._engine.address_space import View
from opstrata.emulator._engine.kernel import Kernel
from opstrata.emulator._engine.saved_pages import SavedPage, Writer, bytes_at, without_modes


@dataclass(frozen=True)
class Output:
    """A tensor that a trial wrote. `writers` says what it is called in each page, by address."""

    view: View
    element: str
    holds_signals: bool
    writers: dict[int, Writer] = field(default_factory=dict)


class Trial:
    """One run of one config.

    Attributes:
        kernel: None if it was not launched, as when it does not fit.
        inputs: Each tensor that it only read, with its element.
        outputs: By the tensor's name and address.
        pages: By address.
    """

    def __init__(self) -> None:
        self.kernel: Kernel | None = None
        self.inputs: list[tuple[View, str]] = []
        self.outputs: dict[tuple[str | None, int], Output] = {}
        self.pages: dict[int, SavedPage] = {}

    def add_launch(
        self,
        kernel: Kernel,
        arguments: Sequence[int | View],
        views: Sequence[View],
        pages: Sequence[SavedPage],
    ) -> None:
        """`views` are those that the pages name."""
        self.kernel, self.pages = kernel, {page.address: page for page in pages}
        signals = []
        for number, view in enumerate(arguments):
            if isinstance(view, int) or (use := kernel.uses.get(number)) is None:
                continue
            if use.holds_signals:
                signals.append(view)
            if not use.is_written:
                elements = {load.element for load in use.instructions}
                self.inputs += [(view, element) for element in elements]
        for page in pages:
            for writer in page.writers:
                view, store = views[writer.view], kernel.instructions[writer.instruction]
                output = Output(view, store.element, view in signals)
                output = self.outputs.setdefault((view.name, view.tensor.address), output)
                output.writers[page.address] = writer

    def had_other_inputs_than(self, other: "Trial") -> bool:
        """As happens where a kernel updates a tensor in place, and nothing restores that."""
        for address in self.pages.keys() & other.pages.keys():
            ours, theirs = self.pages[address], other.pages[address]
            both_read = ours.was_read_first() & theirs.was_read_first()
            if (both_read & (ours.before != theirs.before)).any():
                return True
        return False


class Leftovers:
    """What the trials so far have stored over bytes that they had not read.

    Each trial runs without those, or a config that leaves some out would seem right. Between trials
    memory is as on a GPU, which shows a missing `restore_value` or `reset_to_zero`.
    """

    def __init__(self) -> None:
        self._masks: dict[int, torch.Tensor] = {}
        self._originals: dict[int, torch.Tensor] = {}

    @contextmanager
    def hidden_from(self, trial: Trial) -> Iterator[None]:
        """The trial runs within the block, with its hooks."""
        with without_modes():
            left = {at: bytes_at(at, len(mask)).clone() for at, mask in self._masks.items()}
            for address, mask in self._masks.items():
                _put(address, mask, self._originals[address])
        try:
            yield
        finally:
            with without_modes():
                for address, mask in self._masks.items():
                    page = trial.pages.get(address)
                    _put(
                        address, mask if page is None else mask & ~page.was_written(), left[address]
                    )
                for page in trial.pages.values():
                    self._add(page)

    def _add(self, page: SavedPage) -> None:
        if not page.writers:
            return
        # Padding stays unwritten, or the next launch would be taken to overwrite data there.
        _put(page.address, page.is_written_padding(), page.before)
        mask, original = page.was_written() & ~page.was_read_first(), page.before
        if (known := self._masks.get(page.address)) is not None:
            mask, original = (
                mask | known,
                torch.where(known, self._originals[page.address], original),
            )
        self._masks[page.address], self._originals[page.address] = mask, original


def _put(address: int, mask: torch.Tensor, values: torch.Tensor) -> None:
    memory = bytes_at(address, len(mask))
    torch.where(mask, values, memory, out=memory)
