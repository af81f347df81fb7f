"""Judge calls that are too large to replay in float64, and kernels that have no reference."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from opstrata.harness.nesting import Arguments, map_tensors, replaced, tensors_of
from opstrata.harness.tensors import Results, bits, copy_of, count_elements, is_fp8
from opstrata.verify._findings import Fault
from opstrata.verify._oracle.compare import (
    LEAST_ROUGH_ERROR,
    Criteria,
    holds_values,
    mismatch,
    rough_excess,
    roughly,
)
from opstrata.verify._oracle.exact import ExactExpectation, differs_next_time
from opstrata.verify._oracle.noise import GAIN, HOPPER_FP8_ERROR, TF32_ERROR
from opstrata.verify._subject import Subject

MOST_REPLAYED = 2**20  # Elements in a call's arguments.
_MOST_IN_A_SAMPLE = 2**23
_CHUNK = 2**18


class RoughExpectation:
    """What is right for a call that has no float64 replay.

    Each element is compared with `native`, to a few roundings of its row's largest.

    If there is a reference and the rows prove independent, the end rows and the worst ones are then
    judged exactly, as a small call. The attributes are those of `ExactExpectation`.
    """

    def __init__(
        self, subject: Subject, arguments: Arguments, native: Results, is_random: bool = False
    ) -> None:
        self.arguments, self.native, self.is_random = arguments, native, is_random
        self._subject = subject
        self._tensors = {n: t for n, t in tensors_of(native).items() if t.numel()}
        self.random_results = list(self._tensors) if is_random else []

    @property
    def has_values(self) -> bool:
        return not self.is_random and holds_values(self.native)

    def judge(self, results: Results, criteria: Criteria) -> Fault | None:
        source = "the plain layout" if self._subject.reference is None else "the reference"
        fault = mismatch(results, self.native, source)
        if fault is not None or self.is_random:
            return fault
        least_error = self._least_error(criteria)
        worst = {
            name: _worst_in_rows(results[name], native, least_error)
            for name, native in self._tensors.items()
        }
        if self._subject.reference is not None and len(set(map(len, worst.values()))) == 1:
            excess = torch.stack(list(worst.values())).amax(0)
            picked = excess.topk(min(6, len(excess))).indices.tolist()
            rows = torch.tensor(sorted({0, len(excess) - 1, *picked}), device=excess.device)
            if (sample := self._sample(rows, len(excess))) is not None:
                return self._judge_rows(sample, rows, results, criteria)
        for name, excess in worst.items():
            if excess.max() > 1:
                fault = roughly(name, results[name], self._tensors[name], criteria, least_error)
                if fault is not None:
                    return fault
        return None

    def _least_error(self, criteria: Criteria) -> float:
        if criteria.allows_tf32:
            return GAIN * TF32_ERROR
        if sum(is_fp8(tensor.dtype) for tensor in tensors_of(self.arguments).values()) > 1:
            return GAIN * HOPPER_FP8_ERROR
        return LEAST_ROUGH_ERROR

    def _judge_rows(
        self, sample: ExactExpectation, rows: Tensor, results: Results, criteria: Criteria
    ) -> Fault | None:
        taken = replaced(results, {name: _rows(results[name], rows) for name in self._tensors})
        if criteria.judged is not None:
            judged = {name: _rows(criteria.judged[name], rows) for name in self._tensors}
            criteria = replace(criteria, judged=judged)
        fault = sample.judge(taken, criteria)
        if fault is None:
            return None
        element = fault.element
        if element is not None and element[1]:
            name, (row, *rest) = element
            element = name, (int(rows[row]), *rest)
        message = f"among rows {rows.tolist()}, {fault.message}"
        return replace(fault, message=message, element=element)

    def _sample(self, rows: Tensor, count: int) -> ExactExpectation | None:
        """The call of these rows alone, if it gives what they have in the whole call."""
        for arguments in self._guesses(rows, count):
            try:
                sample = ExactExpectation(self._subject, arguments)
            except Exception:  # A wrong guess.
                continue
            if all(agree(sample.native[n], _rows(t, rows)) for n, t in self._tensors.items()):
                return sample
        return None

    def _guesses(self, rows: Tensor, count: int) -> Iterator[Arguments]:
        """Each takes another set of arguments to have one row for each row of the results."""
        tensors = {p: t for p, t in tensors_of(self.arguments).items() if t.shape[:1] == (count,)}
        matrices = [path for path, tensor in tensors.items() if tensor.ndim > 1]
        for paths in dict.fromkeys(map(tuple, (tensors, matrices, matrices[:1]))):
            guess = replaced(self.arguments, {path: _rows(tensors[path], rows) for path in paths})
            if paths and count_elements(guess) <= _MOST_IN_A_SAMPLE:
                yield guess


Expectation = ExactExpectation | RoughExpectation


def expect(subject: Subject, arguments: Arguments, max_steps: float = math.inf) -> Expectation:
    """What the reference makes of a call. Raises whatever it raises."""
    if count_elements(arguments) <= MOST_REPLAYED:
        return ExactExpectation(subject, arguments, max_steps)
    own = map_tensors(lambda path, t: copy_of(t) if subject.writes(path) else t, arguments)
    before = torch.get_rng_state()
    with torch.no_grad():
        native = subject.run_reference(own)
    draws = not torch.equal(before, torch.get_rng_state())
    is_random = subject.is_tagged_random or (
        draws and differs_next_time(subject, arguments, native)
    )
    return RoughExpectation(subject, arguments, native, is_random)


def agree(first: Tensor, second: Tensor) -> bool:
    """Whether two results are the same but for rounding."""
    if first.shape != second.shape:
        return False
    return not first.numel() or bool((rough_excess(first, second)[0] <= 1).all())


def _worst_in_rows(got: Tensor, native: Tensor, least_error: float) -> Tensor:
    """The largest excess in each row. In chunks, so that the temporaries stay small."""
    got, native = torch.atleast_1d(got), torch.atleast_1d(native)
    step = len(got) if got.ndim == 1 else max(1, _CHUNK // got[0].numel())
    if got.device.type != "cpu":
        step *= 64
    worst = []
    for got_chunk, native_chunk in zip(got.split(step), native.split(step), strict=True):
        excess, _ = rough_excess(got_chunk, native_chunk, least_error)
        worst.append(excess.reshape(len(excess), -1).amax(1).float())
    return torch.cat(worst)


def _rows(tensor: Tensor, rows: Tensor) -> Tensor:
    if not tensor.ndim:
        return tensor
    return bits(tensor)[rows].view(tensor.dtype) if tensor.itemsize == 1 else tensor[rows]
