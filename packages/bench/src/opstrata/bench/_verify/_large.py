"""Judge calls that are too large to replay in float64, and overloads with no reference."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from opstrata.bench._verify._compare import Results, mismatch, rough_excess, roughly
from opstrata.bench._verify._subject import Fault, Subject
from opstrata.bench._verify._tensors import (
    Arguments,
    bits,
    copy_of,
    count_elements,
    map_tensors,
    parameter_of,
    tensors_of,
)
from opstrata.bench._verify._verdict import Expectation

LARGE = 2**20
_MAX_SAMPLE = 2**23
_CHUNK = 2**18


class RoughExpectation:
    """Compares each element with the reference's own result, to a few roundings of its row.

    If the rows prove independent, the ends and the worst of them are then judged as a small call.
    """

    def __init__(self, subject: Subject, arguments: Arguments, run: Callable[[Arguments], Any]):
        self._subject, self._arguments = subject, arguments
        own = map_tensors(
            lambda path, t: (
                copy_of(t) if not subject.op or parameter_of(path) in subject.mutated else t
            ),
            arguments,
        )
        with torch.no_grad():
            self.native = subject.results(run(own), own)
        self.returned_inputs = {
            name for name, t in self.native.items() if any(t is c for c in own.values())
        }
        self.is_random = torch.Tag.nondeterministic_seeded in subject.overload.tags

    def judge(
        self,
        results: Results,
        *,
        ordinary: bool = True,
        judged: Mapping[str, Tensor] | None = None,
        poison: int | None = None,
    ) -> Fault | None:
        if (fault := mismatch(results, self.native, "the reference")) or self.is_random:
            return fault
        natives = {n: t for n, t in self.native.items() if isinstance(t, Tensor) and t.numel()}
        worst = {name: _worst_in_rows(results[name], native) for name, native in natives.items()}
        suspects = [name for name, excess in worst.items() if excess.max() > 1]
        if self._subject.op and len({len(excess) for excess in worst.values()}) == 1:
            excess = torch.stack(list(worst.values())).amax(0)
            picked = excess.topk(min(6, len(excess))).indices.tolist()
            rows = torch.tensor(sorted({0, len(excess) - 1, *picked}), device=excess.device)
            for sample in self._samples(rows, len(excess)):
                if all(_agree(sample.native[name], _rows(t, rows)) for name, t in natives.items()):
                    taken = {n: _rows(t, rows) if n in natives else t for n, t in results.items()}
                    if fault := sample.judge(taken, ordinary=ordinary, poison=poison):
                        return Fault(fault.kind, f"among rows {rows.tolist()}, {fault.message}")
                    return None
        for name in suspects:
            mask = None if judged is None else judged[name]
            if fault := roughly(name, results[name], natives[name], poison, mask):
                return fault
        return None

    def _samples(self, rows: Tensor, count: int) -> Iterator[Expectation]:
        """Guesses at which arguments have one row for each row of the results."""
        tensors = {p: t for p, t in tensors_of(self._arguments).items() if t.shape[:1] == (count,)}
        matrices = [path for path, tensor in tensors.items() if tensor.ndim > 1]
        for paths in dict.fromkeys(map(tuple, (tensors, matrices, matrices[:1]))):
            sample = map_tensors(
                lambda path, t, paths=paths: _rows(t, rows) if path in paths else t,  # type: ignore[misc]
                self._arguments,
            )
            if paths and count_elements(sample) <= _MAX_SAMPLE:
                try:
                    yield Expectation(self._subject, sample)
                except Exception:  # A wrong guess.
                    continue


def expect(
    subject: Subject, arguments: Arguments, max_steps: float = float("inf")
) -> Expectation | RoughExpectation:
    assert subject.op is not None
    reference = subject.op.reference
    if count_elements(arguments) <= LARGE:
        return Expectation(subject, arguments, max_steps)
    return RoughExpectation(subject, arguments, lambda own: subject.call(reference, own))


def _worst_in_rows(got: Tensor, native: Tensor) -> Tensor:
    """In chunks, so that the temporaries stay small."""
    got, native = (t if t.ndim else t[None] for t in (got, native))
    step = len(got) if got.ndim == 1 else max(1, _CHUNK // got[0].numel())
    if got.device.type != "cpu":
        step *= 64
    excesses = (
        rough_excess(a, b)[0] for a, b in zip(got.split(step), native.split(step), strict=True)
    )
    return torch.cat([excess.reshape(len(excess), -1).amax(1).float() for excess in excesses])


def _rows(tensor: Tensor, rows: Tensor) -> Tensor:
    if not tensor.ndim:
        return tensor
    return bits(tensor)[rows].view(tensor.dtype) if tensor.itemsize == 1 else tensor[rows]


def _agree(small: Tensor, large: Tensor) -> bool:
    return small.shape == large.shape and bool((rough_excess(small, large)[0] <= 1).all())
