"""Look for 32-bit offsets that wrap, and grids over the limit, in calls that really are so large.

Memory that is never touched is free, and the emulator runs only a few programs of each launch, so
this takes milliseconds. The values are then meaningless, so a fault counts only if they cannot have
caused it.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opstrata.emulator import KernelFault
from opstrata.emulator import Kind as EmulatorKind
from opstrata.harness.errors import in_a_line
from opstrata.harness.nesting import Arguments, replaced, tensors_of
from opstrata.harness.tensors import Results, copy_of, describe, untouched
from opstrata.verify import _emulator
from opstrata.verify._checks.call import KernelCall, Outcome
from opstrata.verify._checks.errors import from_kernel_fault
from opstrata.verify._checks.huge_tensors import MOST_COMPUTED, skipping_huge_work
from opstrata.verify._checks.target import usual_gpu
from opstrata.verify._checks.trial import Trial
from opstrata.verify._findings import Failed, Invalid, NotRun
from opstrata.verify._inputs.case import Case
from opstrata.verify._inputs.example import tiled
from opstrata.verify._inputs.layouts import INT32_RANGE, dense_strides, order_of
from opstrata.verify._inputs.roles import IntegerRoles, extents_of
from opstrata.verify._inputs.segments import Extent, Form
from opstrata.verify._lending import lent_to
from opstrata.verify._triton import is_compile_error, is_out_of_resources

_WELL_PAST = 1.25 * INT32_RANGE
_WELL_BELOW = 0.75 * INT32_RANGE
# A tensor that is this many times smaller than the largest, such as its scales, stays below 2^31.
_SMALLER = 16
_PAST_GRID_LIMIT = 65_536
_LARGEST_SIZE = 2**33
_SAMPLE_SIZES = (128, 32, 16, 4)  # Sizes that are rounded up to blocks grow in step from these.
_MOST_IN_A_SAMPLE = 600_000
_BUDGET = 400_000_000
# A program may wait for, or assert what it expects of, others that did not run.
_CAUSED_BY_SAMPLING = (EmulatorKind.HANG, EmulatorKind.ASSERTION)
_NOT_FOLLOWED = "could not be followed to its end at a real size"


class _Refused(NotRun):
    """The launcher raised for a huge call."""


def check_overflow(trial: Trial, case: Case, call: KernelCall, outcome: Outcome) -> None:
    growth = _Growth(trial, case)
    steps = growth.steps_to_overflow()
    _look_for_faults(trial, growth, steps, growth.steps_below_overflow(steps), is_past_int32=True)


def check_grid(trial: Trial, case: Case, call: KernelCall, outcome: Outcome) -> None:
    """CUDA takes at most 65,535 programs on the second and the third axis."""
    growth = _Growth(trial, case)
    steps = growth.steps_to(_PAST_GRID_LIMIT)
    _look_for_faults(trial, growth, steps, steps // 4, is_past_int32=False)


def _look_for_faults(
    trial: Trial, growth: "_Growth", steps: int, fewer_steps: int, is_past_int32: bool
) -> None:
    """A call of `fewer_steps` has the same stand-ins. If it passes, they are not to blame."""
    try:
        found = _fault_in(trial, growth.call(steps, MOST_COMPUTED), MOST_COMPUTED)
    except _Refused:
        growth.has_offsets_from_zero = True
        found = _fault_in(trial, growth.call(steps, MOST_COMPUTED), MOST_COMPUTED)
    if found is None:
        return
    trial.observed.arguments = describe(growth.call(steps, MOST_COMPUTED))
    fault, may_follow_from_values = found
    if fault.kind == EmulatorKind.OFFSET_OVERFLOW:
        raise Failed(replace(from_kernel_fault(fault), is_past_int32=True))
    most_computed = MOST_COMPUTED * fewer_steps // steps
    if _fault_in(trial, growth.call(max(fewer_steps, 1), most_computed), most_computed) is None:
        raise Failed(replace(from_kernel_fault(fault), is_past_int32=is_past_int32))
    if fault.kind == EmulatorKind.GRID_LIMIT or not may_follow_from_values:
        raise Failed(from_kernel_fault(fault))
    raise NotRun(_NOT_FOLLOWED)


def _fault_in(
    trial: Trial, values: Arguments, most_computed: int
) -> tuple[KernelFault, bool] | None:
    """The fault in a sample of the call's programs, and whether its values may be the cause."""
    target, session = trial.target, None
    platform = target.platform if target.platform.kind != "cpu" else usual_gpu()
    sampling = lent_to(platform, values, budget=_BUDGET, samples_grids=True, keeps_runs=True)
    try:
        with torch.no_grad(), sampling as (arguments, session), skipping_huge_work(most_computed):
            if not trial.maker.assumptions.admit(arguments):
                raise Invalid("it is outside what was assumed")
            if target.kernel is not None and (reason := target.kernel.rejects(arguments, platform)):
                raise NotRun(reason)
            target.run(arguments)
    except (Invalid, NotRun):
        raise
    except _emulator.OverBudget:
        raise NotRun(_NOT_FOLLOWED) from None
    except KernelFault as fault:
        if fault.kind in _CAUSED_BY_SAMPLING:
            raise NotRun(_NOT_FOLLOWED) from None
        runs = [] if session is None else session.runs
        return fault, not runs or runs[-1].kernel.takes_integer_tensors
    except Exception as error:
        # Most errors may come from the zeros that stand in for its values. These cannot.
        if isinstance(error, NameError) or is_compile_error(error) or is_out_of_resources(error):
            raise target.explained(error) from None
        raise _Refused(f"{_NOT_FOLLOWED} ({in_a_line(error):.120})") from None
    return None


class _Growth:
    """How a call grows with one size, from two small calls.

    Attributes:
        has_offsets_from_zero: Whether the first segment takes all the growth. Otherwise every
            segment moves to the far end, which is less work but not quite a valid call.
    """

    def __init__(self, trial: Trial, case: Case) -> None:
        assert case.along is not None
        self.has_offsets_from_zero = False
        if not trial.target.has_launched:
            raise Invalid("it launches no Triton kernel")
        per_unit = trial.observed.elements / max(case.size(case.along), 1)
        sizes = [size for size in _SAMPLE_SIZES if 2 * size * per_unit <= _MOST_IN_A_SAMPLE]
        for step in (*sizes, case.size(case.along)):
            cases = [case.resized(**{case.along: n * step}) for n in (1, 2)]
            try:
                calls = [_with_results(trial, each) for each in cases]
            except (Failed, Invalid, NotRun):
                continue
            self._step = step
            self._arguments, self._roles = calls[0][0], trial.maker.roles(cases[0])
            # The results go under the empty name, which no parameter can have.
            self._first, self._second = (
                extents_of({**arguments, "": dict(results)}) for arguments, results in calls
            )
            if self._first.keys() == self._second.keys():
                return
        raise Invalid(f"{case.along} cannot grow")

    def _extents(self, steps: int) -> dict[Extent, int]:
        """At so many times the first call's size."""
        first, second = self._first, self._second
        return {e: first[e] + max(second[e] - first[e], 0) * (steps - 1) for e in first}

    def _elements(self, steps: int) -> dict[str, int]:
        counts: dict[str, int] = {}
        for (path, dim), size in self._extents(steps).items():
            if dim is not None:
                counts[path] = counts.get(path, 1) * size
        return counts

    def steps_to(self, size: int) -> int:
        return math.ceil(size / self._step)

    def steps_to_overflow(self) -> int:
        small, large = self._elements(1), self._elements(2**10)
        growing = {path: count for path, count in large.items() if count > small[path]}
        if not growing:
            raise Invalid("no tensor grows with it")
        chosen = [p for p, count in growing.items() if count * _SMALLER >= max(growing.values())]
        steps = 2
        while min(self._elements(steps)[path] for path in chosen) < _WELL_PAST:
            steps += math.ceil(steps / 8)
        if steps * self._step > _LARGEST_SIZE:
            raise Invalid("no real call is so large")
        return steps | 1  # An odd count leaves a last block that is not full, if any can.

    def steps_below_overflow(self, steps: int) -> int:
        while steps > 1 and max(self._elements(steps).values()) > _WELL_BELOW:
            steps -= math.ceil(steps / 8)
        return steps

    def call(self, steps: int, most_computed: int) -> dict[str, Any]:
        """A float tensor that has grown holds zeros, and so does any other over this size."""
        extents, tensors = self._extents(steps), {}
        for path, tensor in tensors_of(self._arguments).items():
            shape = [extents[path, dim] for dim in range(tensor.ndim)]
            is_same = shape == list(tensor.shape)
            if is_same or (not tensor.is_floating_point() and math.prod(shape) <= most_computed):
                values = copy_of(tensor) if is_same else tiled(tensor, shape)
                tensors[path] = _moved_to_the_end(path, values, self._roles, self._first, extents)
                if self.has_offsets_from_zero and self._holds_starts(path):
                    tensors[path][0] = 0
                continue
            try:
                tensors[path] = untouched(
                    shape, dense_strides(shape, order_of(tensor)), tensor.dtype
                )
            except MemoryError as error:
                raise NotRun(f"offsets past 2^31: {error}") from None
        scalars = {
            name: size
            for (name, dim), size in extents.items()
            if dim is None and name and name not in self._roles.maxima
        }
        return replaced(self._arguments, tensors) | scalars

    def _holds_starts(self, path: str) -> bool:
        forms = [group.forms.get(path) for group in self._roles.segments]
        return Form.OFFSETS in forms or Form.STARTS in forms


def _with_results(trial: Trial, case: Case) -> tuple[Arguments, Results]:
    values = trial.values(case)
    if trial.subject.reference is None:
        return values, trial.run_aside(case, values).on_host
    try:
        return values, trial.subject.reference_results(values)
    except Exception as error:
        raise Invalid(str(error)) from None


def _moved_to_the_end(
    path: str,
    values: Tensor,
    roles: IntegerRoles,
    before: Mapping[Extent, int],
    after: Mapping[Extent, int],
) -> Tensor:
    """Indices and offsets, shifted to the far end of what they point into."""
    shift, role = 0, roles.ranges.get(path)
    if role is not None and role.limits and not role.is_length:
        grown = [
            math.prod(after[each] for each in product) - math.prod(before[each] for each in product)
            for product in role.limits
        ]
        shift = max(grown)
    for group in roles.segments:
        if group.total is not None and group.forms.get(path) not in (None, Form.LENGTHS):
            shift = after[group.total] - before[group.total]
    if not shift or int(values.max()) + shift > torch.iinfo(values.dtype).max:
        return values
    return values.where(values < 0, values + shift)
