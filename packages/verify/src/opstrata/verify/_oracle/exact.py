"""Judge a call's results against a float64 replay of the reference."""

import functools
import math

import torch
from torch import Tensor

from opstrata.harness.nesting import Arguments, tensors_of
from opstrata.harness.tensors import Results, are_identical, copies_of, is_number_type
from opstrata.verify._findings import Fault
from opstrata.verify._oracle import aten
from opstrata.verify._oracle.bounds import FloatBounds, IntegerBounds
from opstrata.verify._oracle.compare import Criteria, holds_values, is_plain, mismatch, roughly
from opstrata.verify._oracle.noise import Precision, RoundingNoise, unit
from opstrata.verify._oracle.replay import replay
from opstrata.verify._oracle.tape import Tape
from opstrata.verify._subject import Subject

# A bound only widens with more replays, so a pass is quick and only a failure pays for them all.
_REPLAYS = (0, 3, 8, 16, 32)
_LONG_TAPE = 300  # Steps. A reference that loops so often gets fewer replays.


class ExactExpectation:
    """What the reference makes of one call. Making one raises whatever the reference raises.

    Attributes:
        native: The reference's own results.
        arguments: The copies that it was given, which a result may alias.
        random_results: The names of those that depend on random numbers, and are not judged here.
        is_random: Whether there are any.
    """

    def __init__(self, subject: Subject, arguments: Arguments, max_steps: float = math.inf) -> None:
        self.arguments = copies_of(arguments)
        self._tape = Tape(max_steps)
        self.native = self._tape.record(lambda: subject.run_reference(self.arguments))
        self._tensors = {n: t for n, t in tensors_of(self.native).items() if t.numel()}
        self.random_results = [n for n, t in self._tensors.items() if self._tape.is_random(t)]
        if self._tape.draws and not self.random_results:
            if differs_next_time(subject, arguments, self.native):
                self.random_results = list(self._tensors)
        self.is_random = bool(self.random_results)
        self._tensors = {n: t for n, t in self._tensors.items() if n not in self.random_results}
        self._narrow = _narrow_dtype(arguments, self.native)
        self._bounds: dict[Precision, _Bounds] = {}

    @property
    def has_values(self) -> bool:
        """Whether `judge` has any value to compare."""
        written = {n: t for n, t in self._tensors.items() if not self._tape.is_unwritten(t)}
        others = {n: v for n, v in self.native.items() if not isinstance(v, Tensor)}
        return holds_values(written | others)

    def judge(self, results: Results, criteria: Criteria) -> Fault | None:
        """The first fault in the results. Of random ones, only shapes and dtypes are judged."""
        fault = mismatch(results, self.native, "the reference")
        if fault is not None:
            return fault
        precision = Precision(self._narrow, criteria.allows_tf32)
        if precision not in self._bounds:
            self._bounds[precision] = _Bounds(self._tape, self._tensors, self._exact, precision)
        for name, native in self._tensors.items():
            if name in self._exact:
                fault = self._bounds[precision].judge(name, results[name], criteria)
            else:
                fault = roughly(name, results[name], native, criteria)
            if fault is not None:
                return fault
        return None

    @functools.cached_property
    def _exact(self) -> dict[str, Tensor]:
        """The results that can be replayed, in float64."""
        tensors = self._tensors.values()
        if not self._tape.can_replay or any(map(self._tape.is_written_through_another, tensors)):
            return {}
        try:
            values = replay(self._tape, list(self._tensors.values()))
        except Exception:  # A size that depends on the data came out otherwise.
            return {}
        return {
            name: value
            for (name, native), value in zip(self._tensors.items(), values, strict=True)
            if value.shape == native.shape and is_plain(native.dtype)
        }


def differs_next_time(subject: Subject, arguments: Arguments, results: Results) -> bool:
    """Whether the reference gives other results when it runs again."""
    return not are_identical(subject.reference_results(arguments), results)


class _Bounds:
    """The bounds of each result, which widen as they are needed."""

    def __init__(
        self, tape: Tape, native: dict[str, Tensor], exact: dict[str, Tensor], precision: Precision
    ) -> None:
        self._tape, self._precision = tape, precision
        self._replays = 0
        truncates = precision.has_tf32 or any(step.multiplies_fp8 for step in tape.steps)
        has_dots = any(step.name in aten.DOTS for step in tape.steps)
        may_use_tensor_cores = has_dots or precision.narrow.itemsize == 2
        self._outputs: dict[str, FloatBounds | IntegerBounds] = {}
        for name, value in exact.items():
            own = native[name]
            if value.is_floating_point():
                # Tensor cores cut their sums toward zero, which shows in a float32 result.
                is_cut = truncates or (may_use_tensor_cores and own.dtype == torch.float32)
                self._outputs[name] = FloatBounds(name, own, value, precision.narrow, is_cut)
            else:
                self._outputs[name] = IntegerBounds(name, own, value)

    def judge(self, name: str, got: Tensor, criteria: Criteria) -> Fault | None:
        """Add noisy replays until the result passes, or there are no more to add."""
        fault = None
        counts = _REPLAYS if len(self._tape.steps) < _LONG_TAPE else _REPLAYS[:3]
        for count in counts:
            while self._replays < count:
                self._replays += 1
                self._widen(everywhere=False)
                if self._precision.narrow.itemsize == 2:
                    self._widen(everywhere=True)
            fault = self._outputs[name].judge(got, criteria)
            if fault is None:
                break
        return fault

    def _widen(self, everywhere: bool) -> None:
        outputs = list(self._outputs.values())
        noise = RoundingNoise(self._replays, self._precision, everywhere)
        try:
            values = replay(self._tape, [output.native for output in outputs], noise)
        except Exception:  # The noise moved a size that depends on the data.
            return
        for output, value in zip(outputs, values, strict=True):
            if value.shape == output.native.shape:
                output.widen(value, everywhere)


def _narrow_dtype(arguments: Arguments, results: Results) -> torch.dtype:
    """The least precise of the first float input and the results, fp8 apart."""
    inputs = [tensor.dtype for tensor in tensors_of(arguments).values()]
    first = [dtype for dtype in inputs if is_number_type(dtype)][:1]
    dtypes = [*first, *(tensor.dtype for tensor in tensors_of(results).values())]
    floats = [dtype for dtype in dtypes if is_number_type(dtype) and dtype.itemsize > 1]
    return max(floats, key=unit, default=torch.float32)
