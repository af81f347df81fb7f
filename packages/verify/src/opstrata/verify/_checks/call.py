"""Make one watched call of a kernel, and check what every kernel owes its caller."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opstrata.core.internal import breaches
from opstrata.harness.nesting import Arguments, replaced, tensors_of
from opstrata.harness.tensors import Results, distinct, exact_copies_of
from opstrata.verify import _emulator, _torch
from opstrata.verify._checks.errors import spell_place
from opstrata.verify._checks.poison import POISONS, Poisoning
from opstrata.verify._checks.target import Target
from opstrata.verify._findings import Failed, Fault, Kind, NotRun, TooLarge
from opstrata.verify._inputs.layouts import Placed, place
from opstrata.verify._lending import on_device
from opstrata.verify._oracle.compare import as_fault
from opstrata.verify._subject import Subject

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Outcome:
    """What one call gave.

    Attributes:
        results: As the kernel left them, on its device.
        on_host: The same values on the CPU, where they are judged.
        fresh: Knows which tensors the kernel allocated with `torch.empty`.
        runs: Its emulated launches.
    """

    results: Results
    on_host: Results
    fresh: Poisoning
    runs: list[_emulator.KernelRun]

    def store_of(self, name: str, index: tuple[int, ...]) -> tuple[str, str] | None:
        """The kernel and the source line that last wrote this element, if Triton's did."""
        tensor = self.results[name]
        if not self.runs or len(index) != tensor.ndim:
            return None
        offset = sum(at * stride for at, stride in zip(index, tensor.stride(), strict=True))
        address = tensor.data_ptr() + offset * tensor.element_size()
        for run in reversed(self.runs):
            if (instruction := run.stores.last_to_write(address)) is not None:
                line = run.kernel.source_line(instruction)
                return run.kernel.name, spell_place(line.file, line.line)
        return None


class KernelCall:
    """One call of the kernel, with its tensors laid out on the device between guard bands.

    It keeps those tensors, so that a second run has the same addresses.

    Args:
        target: The kernel.
        values: The arguments, on the CPU.
        layouts: The layout of each tensor that does not keep its own, by path.
        poison: Any number. It picks the byte that fresh memory holds.
        config: Any number. It picks the config of an autotuner.
        keeps_sharing: Have the tensors share memory as `values` do, with no guard bands.
    """

    def __init__(
        self,
        target: Target,
        values: Arguments,
        layouts: Mapping[str, str],
        poison: int = 0,
        config: int = 0,
        keeps_sharing: bool = False,
    ) -> None:
        self._target = target
        self.poison = POISONS[poison % len(POISONS)]
        self._config = config
        self._placed = {}
        exact_copies = functools.cache(lambda device: tensors_of(exact_copies_of(values, device)))
        for path, tensor in tensors_of(values).items():
            device = _CPU if path in target.host_paths else target.device
            if keeps_sharing:
                self._placed[path] = Placed(exact_copies(device)[path], None, 0)
                continue
            try:
                self._placed[path] = place(tensor, layouts.get(path), self.poison, device)
            except MemoryError as error:
                raise NotRun(f"offsets past 2^31: {error}") from None
        self.arguments = self._with_placed_tensors(values)

    def refill(self, values: Arguments) -> None:
        """New contents and options, in the same tensors."""
        for path, tensor in tensors_of(values).items():
            own = self._placed[path].tensor
            _torch.rewrite_unnoticed(distinct(own, own.stride()), distinct(tensor, own.stride()))
        self.arguments = self._with_placed_tensors(values)

    def _with_placed_tensors(self, values: Arguments) -> dict[str, Any]:
        arguments = replaced(values, {path: each.tensor for path, each in self._placed.items()})
        return on_device(arguments, self._target.device)

    def run(self, budget: float, undefined_is_nan: bool = True) -> Outcome:
        """Call the kernel. A masked load with no `other=` gives NaN, or else zero.

        Raises:
            Failed: If the kernel raised, or wrote where it must not.
            NotRun: If this machine cannot run it, or not within the emulator's `budget`.
        """
        target = self._target
        fresh = Poisoning(self.poison, guards=not (target.has_launched and target.is_emulated))
        snapshot = snapshot_of(target.subject, self.arguments)
        surroundings = target.surroundings(
            self.arguments,
            budget=budget,
            config=self._config,
            has_nan_for_undefined=undefined_is_nan,
            keeps_runs=True,
        )
        try:
            with torch.no_grad(), surroundings, fresh:
                returned = target.run(self.arguments)
            if target.device.type != "cpu":
                torch.accelerator.synchronize(target.device)
        except _emulator.OverBudget:
            raise TooLarge from None
        except Exception as error:
            raise target.explained(error) from error
        for breach in snapshot.changes():
            raise Failed(as_fault(breach))
        for fault in self._stray_writes(fresh):
            raise Failed(fault)
        results = target.subject.results(returned, self.arguments)
        runs = [] if target.session is None else target.session.runs
        return Outcome(results, on_host(results), fresh, runs)

    def _stray_writes(self, fresh: Poisoning) -> Iterator[Fault]:
        for path, placed in self._placed.items():
            if placed.is_reshaped():
                yield Fault(Kind.CHANGED_INPUT, f"it changed the shape or the strides of {path}")
            if not placed.guard_is_intact():
                yield Fault(Kind.OUT_OF_BOUNDS, f"it wrote to memory around {path}")
        for placed in fresh.guarded:
            if not placed.guard_is_intact():
                what = f"its new tensor of shape {list(placed.tensor.shape)}"
                yield Fault(Kind.OUT_OF_BOUNDS, f"it wrote to memory around {what}")


def snapshot_of(subject: Subject, arguments: Arguments) -> breaches.InputSnapshot:
    tensors = tensors_of(arguments)
    kept = {path: tensor for path, tensor in tensors.items() if not subject.writes(path)}
    return breaches.InputSnapshot(
        kept, [tensor for path, tensor in tensors.items() if path not in kept]
    )


def on_host(results: Results) -> Results:
    """The results themselves if they are on the CPU, and else dense copies there."""
    return replaced(results, {path: _on_host(t) for path, t in tensors_of(results).items()})


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu() if tensor.requires_grad or not tensor.is_cpu else tensor
