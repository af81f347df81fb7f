"""Make one watched call of a kernel, and check what every kernel owes its caller."""

import re
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opstrata.bench._emulator import BuildError
from opstrata.bench._verify._compare import Results, mismatch
from opstrata.bench._verify._layouts import place
from opstrata.bench._verify._poison import POISONS, Poisoning
from opstrata.bench._verify._subject import Fault
from opstrata.bench._verify._target import Target
from opstrata.bench._verify._tensors import (
    Arguments,
    bits,
    distinct,
    first_index,
    map_tensors,
    parameter_of,
    tensors_of,
)
from opstrata.bench._verify._torch import rewrite_unnoticed, storage_id
from opstrata.emulator import KernelFault, Kind, Unsupported

# A report's name for each kind of the emulator's faults, where the two differ.
_FAULT_KINDS = {
    Kind.OFFSET_OVERFLOW: "out of bounds",
    Kind.READ_ONLY: "changed input",
    Kind.MISSING_BARRIER: "race",
    Kind.FALSE_HINT: "misaligned",
    Kind.GRID_LIMIT: "launch limit",
    Kind.ASSERTION: "error",
}
_NEEDS_GPU = re.compile(r"\b(CUDA|HIP|ROCm|GPUs?|NVIDIA|cuda|XPU)\b|'CPU' backend|[Nn]ot.* on CPU")


class Declined(Exception):
    """The case did not run, for a reason that is no fault of the kernel's."""


class Failed(Exception):
    def __init__(self, fault: Fault) -> None:
        super().__init__(str(fault))
        self.fault = fault


class Call:
    """Holds the arguments as they are laid out, so that a second run has the same addresses."""

    def __init__(
        self, target: Target, values: Arguments, layouts: Mapping[str, str], choice: int = 0
    ) -> None:
        self._target, self._choice = target, choice
        self.poison = POISONS[choice % len(POISONS)]
        self._values = tensors_of(values)
        try:
            self._placed = {
                p: place(t, layouts.get(p), self.poison) for p, t in self._values.items()
            }
        except MemoryError as error:
            raise Declined(f"offsets past 2^31: {error}") from None
        self.arguments = map_tensors(lambda path, _: self._placed[path].tensor, values)

    def refill(self, values: Arguments) -> None:
        """New contents and options, in the same tensors."""
        self._values = tensors_of(values)
        for path, placed in self._placed.items():
            strides = placed.tensor.stride()
            rewrite_unnoticed(
                distinct(placed.tensor, strides), distinct(self._values[path], strides)
            )
        self.arguments = map_tensors(lambda path, _: self._placed[path].tensor, values)

    def run(self, budget: float, undefined_is_nan: bool = True) -> dict[str, Any]:
        """The kernel's results. Raises Failed if it raised or wrote where it must not.

        A masked load with no `other=` gives NaN, or else zero.
        """
        target = self._target
        self._fresh = Poisoning(self.poison, guards=not target.emulated)
        options = {
            "budget": budget,
            "config": self._choice // len(POISONS),
            "has_nan_for_undefined": undefined_is_nan,
        }
        try:
            with torch.no_grad(), self._fresh, target.surroundings(self.arguments, **options):
                returned = target.run(self.arguments)
            if target.device.type != "cpu":
                torch.accelerator.synchronize(target.device)
        except Exception as error:
            raise explained(error, target) from error
        for fault in self._trespasses():
            raise Failed(fault)
        return target.subject.results(returned, self.arguments)

    def breaches(self, results: Results, native: Results, passed_on: set[str]) -> Iterator[Fault]:
        """Aliasing, and differences from the fake. The reference returns `passed_on` uncopied."""
        subject = self._target.subject
        inputs = tensors_of(self.arguments)
        outputs = {n: t for n, t in tensors_of(results).items() if n not in inputs and t.numel()}
        # The op copies these two kinds of result itself.
        outputs = {
            name: output
            for name, output in outputs.items()
            if subject.op is None
            or not any(
                output is tensor and (name in passed_on or parameter_of(path) in subject.mutated)
                for path, tensor in inputs.items()
            )
        }
        seen = dict(inputs)
        for name, output in outputs.items() if not subject.returns_views else ():
            for other, tensor in seen.items():
                if storage_id(output) == storage_id(tensor):
                    yield Fault(
                        "aliasing", f"{name} shares memory with {other}; return a new tensor"
                    )
            seen[name] = output
        fakes = subject.faked(self.arguments)
        if fakes is not None and (
            fault := mismatch(tensors_of(results), tensors_of(fakes), "the fake")
        ):
            yield fault
        dense = all(tensor.is_contiguous() for tensor in inputs.values())
        for name, output in outputs.items():
            fake = fakes[name] if fakes else output.new_empty(output.shape, device="meta")
            if _same_strides(output, fake) or (fakes is None and subject.op is None):
                continue
            # Plain torch code takes on its inputs' layout, and the op makes that contiguous.
            inherited = not dense or _same_strides(output, native[name])
            if not (
                subject.op and fake.is_contiguous() and inherited and not self._fresh.made(output)
            ):
                strides = f"{list(output.stride())}, and the fake has {list(fake.stride())}"
                yield Fault("wrong strides", f"{name} has strides {strides}")

    def _trespasses(self) -> Iterator[Fault]:
        for path, placed in self._placed.items():
            if placed.is_reshaped():
                yield Fault("changed input", f"it changed the shape or the strides of {path}")
            if parameter_of(path) not in self._target.subject.mutated:
                changed = bits(placed.tensor) != bits(self._values[path])
                if changed.any():
                    where = f"{path}{list(first_index(changed))}"
                    yield Fault(
                        "changed input", f"it wrote to {where}, which is not in mutates_args"
                    )
            if not placed.guard_is_intact():
                yield Fault("out of bounds", f"it wrote to memory around {path}")
        for placed in self._fresh.guarded:
            if not placed.guard_is_intact():
                shape = list(placed.tensor.shape)
                yield Fault(
                    "out of bounds", f"it wrote to memory around its new tensor of shape {shape}"
                )


def explained(error: Exception, target: Target) -> Exception:
    """An error from a kernel, as a failure or as a limit of this machine."""
    if isinstance(error, KernelFault):
        return Failed(_reported(error))
    if isinstance(error, Unsupported | BuildError):
        return Declined(str(error))
    if any("exceeds triton maximum tensor numel" in str(cause) for cause in _causes(error)):
        return Declined("needs too large a block")
    if type(error).__module__.endswith("compiler.errors"):
        return Failed(Fault("error", compile_error_text(error)))
    text = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if target.stand_in is not None and (isinstance(error, ImportError) or _NEEDS_GPU.search(text)):
        return Declined(f"needs a real GPU ({text:.120})")
    if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in text:
        return Declined("ran out of memory")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not _is_library(f.filename)]
    place = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return Failed(Fault("error", f"{text:.300}{place}"))


def _reported(fault: KernelFault) -> Fault:
    kind = _FAULT_KINDS.get(fault.kind, fault.kind.value)
    if fault.kind == Kind.RACE and fault.accesses == ("store", "store"):
        kind = "overlapping writes"
    places = [fault.kernel]
    if fault.program is not None:
        places += [f"{Path(fault.file).name}:{fault.line}", f"program {list(fault.program)}"]
    return Fault(kind, f"{fault.message} ({', '.join(places)})")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def compile_error_text(error: BaseException) -> str:
    """Triton wraps a compile error once for each function on the way, with a page of source."""
    line = ""
    for cause in _causes(error):
        node, source = getattr(cause, "node", None), getattr(cause, "src", None)
        if source and hasattr(node, "lineno"):
            line = f", at `{source.splitlines()[node.lineno - 1].strip()}`"  # type: ignore[union-attr]
    message = getattr(cause, "error_message", None) or str(cause)
    return f"{type(cause).__name__}: {' '.join(message.split()):.400}{line}"


def _is_library(filename: str) -> bool:
    return bool(
        re.search(
            r"[/\\](torch|triton|contextlib|opstrata[/\\](bench|core|emulator))\b|^<", filename
        )
    )


def _same_strides(a: Tensor, b: Tensor) -> bool:
    pairs = zip(a.shape, a.stride(), b.stride(), strict=False)
    return all(size == 1 or mine == theirs for size, mine, theirs in pairs)
