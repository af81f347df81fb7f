"""Judge a call's results against the reference's."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from opstrata.bench._verify._bounds import GAIN, Output
from opstrata.bench._verify._compare import Results, is_plain, mismatch, roughly
from opstrata.bench._verify._subject import Fault, Subject
from opstrata.bench._verify._tape import Noise, Tape, unit
from opstrata.bench._verify._tensors import (
    Arguments,
    copy_of,
    is_number_type,
    map_tensors,
    tensors_of,
)
from opstrata.platforms import get_platform

# A bound only widens with more replays, so a pass is quick and only a failure pays for them all.
_REPLAYS = (0, 3, 8, 16, 32)


class Expectation:
    """What the reference makes of one call. Raises whatever the reference raises."""

    def __init__(self, subject: Subject, arguments: Arguments, max_steps: float = math.inf) -> None:
        assert subject.op is not None
        reference, copies = subject.op.reference, map_tensors(lambda _, t: copy_of(t), arguments)
        self._tape = Tape(max_steps)
        returned = self._tape.record(lambda: subject.call(reference, copies))
        self.native = subject.results(returned, copies)
        self.returned_inputs = {
            name for name, t in self.native.items() if any(t is c for c in copies.values())
        }
        self.is_random = self._tape.is_random
        self._tensors = {n: t for n, t in self.native.items() if isinstance(t, Tensor)}
        self._outputs: dict[str, Output] | None = None
        self._replays = 0
        first = [t for t in tensors_of(arguments).values() if is_number_type(t.dtype)][:1]
        dtypes = [t.dtype for t in (*first, *self._tensors.values()) if is_number_type(t.dtype)]
        self._work = max((d for d in dtypes if d.itemsize > 1), key=unit, default=torch.float32)
        gpus = [get_platform(t.device) for t in self._tensors.values() if t.is_cuda]
        self._is_hopper = any(gpu.is_cuda() and gpu.arch == (9, 0) for gpu in gpus)

    def judge(
        self,
        results: Results,
        *,
        ordinary: bool = True,
        judged: Mapping[str, Tensor] | None = None,
        poison: int | None = None,
    ) -> Fault | None:
        """`ordinary` inputs have independent rounding errors, so their statistics count too.

        `judged` masks the elements to look at. `poison` is the byte that fresh memory held.
        """
        if (fault := mismatch(results, self.native, "the reference")) or self.is_random:
            return fault
        outputs = self._exact()
        for name, native in self._tensors.items():
            got, mask = results[name], None if judged is None else judged[name]
            if name not in outputs:
                fault = roughly(name, got, native, poison, mask)
            else:
                for replays in _REPLAYS:
                    self._replay_up_to(replays)
                    if not (fault := outputs[name].judge(got, ordinary, mask, poison)):
                        break
            if fault:
                return fault
        return None

    def _exact(self) -> dict[str, Output]:
        if self._outputs is None:
            try:
                exact = self._tape.replay(list(self._tensors.values())) * self._tape.can_replay
            except Exception:  # A size that depends on the data came out otherwise.
                exact = []
            truncates = self._is_hopper and self._tape.multiplies_fp8
            self._outputs = {
                name: Output(name, native, value, self._work, truncates)
                for (name, native), value in zip(self._tensors.items(), exact, strict=False)
                if value.shape == native.shape and is_plain(native.dtype)
            }
        return self._outputs

    def _replay_up_to(self, count: int) -> None:
        outputs = list(self._exact().values())
        while self._replays < count:
            self._replays += 1
            for everywhere in (False, True)[: 1 + (self._work.itemsize == 2)]:
                noise = Noise(self._replays, GAIN, self._work, everywhere, self._is_hopper)
                try:
                    values = self._tape.replay([output.native for output in outputs], noise)
                except Exception:
                    continue
                for output, value in zip(outputs, values, strict=True):
                    if value.shape == output.native.shape:
                        output.widen(value, everywhere)
