"""Judge a call's results against a float64 replay of the reference."""

import functools
import math

import torch
from torch import Tensor

from opstrata.harness.tensors import (
    Arguments,
    Results,
    are_identical,
    copies_of,
    is_number_type,
    tensors_of,
)
from opstrata.verify._findings import Fault
from opstrata.verify._oracle.bounds import FloatBounds, IntegerBounds
from opstrata.verify._oracle.compare import Criteria, is_plain, mismatch, roughly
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
        is_random: Whether its results depend on random numbers, so that they cannot be compared.
    """

    def __init__(self, subject: Subject, arguments: Arguments, max_steps: float = math.inf) -> None:
        self.arguments = copies_of(arguments)
        self._tape = Tape(max_steps)
        self.native = self._tape.record(lambda: subject.run_reference(self.arguments))
        self._tensors = {n: t for n, t in tensors_of(self.native).items() if t.numel()}
        self.is_random = self._tape.draws and (
            any(map(self._tape.is_random, self._tensors.values()))
            or differs_next_time(subject, arguments, self.native)
        )
        self._narrow = _narrow_dtype(arguments, self.native)
        self._bounds: dict[Precision, _Bounds] = {}

    def judge(self, results: Results, criteria: Criteria) -> Fault | None:
        """The first fault in the results. Of random ones, only shapes and dtypes are judged."""
        fault = mismatch(results, self.native, "the reference")
        if fault is not None or self.is_random:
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
        if not self._tape.can_replay:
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
        self._outputs: dict[str, FloatBounds | IntegerBounds] = {}
        for name, value in exact.items():
            own = native[name]
            if value.is_floating_point():
                self._outputs[name] = FloatBounds(name, own, value, precision.narrow, truncates)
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
