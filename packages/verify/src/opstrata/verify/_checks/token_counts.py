"""Hazards that show only between calls with different numbers of tokens."""

from collections.abc import Hashable, Iterator

import torch

from opstrata.harness.nesting import Arguments, replaced, tensors_of
from opstrata.harness.tensors import Results, bits, count_elements, first_index
from opstrata.harness.text import listed
from opstrata.verify import _emulator, _triton
from opstrata.verify._checks.call import KernelCall, Outcome
from opstrata.verify._checks.trial import Trial
from opstrata.verify._findings import Failed, Fault, Invalid, Kind, NotRun
from opstrata.verify._inputs.case import Case
from opstrata.verify._oracle.rough import agree

# Triton tells none of these apart, and they round up to the same power of two.
_ALIKE_COUNTS = (17, 19, 21, 23)
_MULTIPLES = (1, 2, 8, 16, 128)
_LARGE_BATCHES = (1025, 1024, 257, 256, 129, 128, 33, 32)
_SMALL_BATCHES = (1, 8, 16)
_MOST_ELEMENTS = 1_200_000


def check_binaries(trial: Trial, case: Case, call: KernelCall, outcome: Outcome) -> None:
    """A server meets every token count, and a compile for each stalls it for seconds."""
    assert case.along is not None
    if not trial.target.has_launched:
        raise Invalid("it launches no Triton kernel")
    for multiple in _MULTIPLES:
        counts = [count * multiple for count in _ALIKE_COUNTS]
        try:
            calls = [_launches(trial, case.resized(**{case.along: n})) for n in counts]
        except (Failed, Invalid, NotRun):
            continue
        for name in dict.fromkeys(name for name, _ in calls[0]):
            if _is_new_in_each(name, calls):
                message = (
                    f"{name} is compiled anew for {case.along} = {listed(map(str, counts))}; pass "
                    "that size as a plain argument, and not as a tl.constexpr"
                )
                trial.observed.hazards.append(Fault(Kind.RECOMPILATION, message, name))
        return
    raise Invalid(f"it takes no run of similar values of {case.along}")


def _launches(trial: Trial, case: Case) -> list[tuple[str, Hashable]]:
    """The name and the binary of each launch of one call."""
    values = trial.values(case)
    if count_elements(values) > _MOST_ELEMENTS:
        raise Invalid("too large")
    if trial.subject.reference is not None:
        _reference_results(trial, values)
    if not _emulator.is_real_gpu(trial.target.device):
        return [(run.kernel.name, run.kernel) for run in trial.run_aside(case, values).runs]
    with _triton.launches_on_gpu() as launches:
        trial.run_aside(case, values)
    return launches


def _is_new_in_each(name: str, calls: list[list[tuple[str, Hashable]]]) -> bool:
    seen: set[Hashable] = set()
    for launches in calls:
        binaries = {binary for each, binary in launches if each == name}
        if binaries <= seen:
            return False
        seen |= binaries
    return True


def check_batch_variance(trial: Trial, case: Case, call: KernelCall, outcome: Outcome) -> None:
    """A request should get the same bits whatever else is in its batch."""
    key = case.along
    assert key is not None
    if trial.maker.roles(case).segments or trial.expect(case)[1].is_random:
        raise Invalid("its rows are not requests of their own")
    per_row = trial.observed.elements / max(case.size(key), 1)
    many, whole, results = _large_batch(trial, case, key, int(_MOST_ELEMENTS / max(per_row, 1)))
    expected = results if trial.subject.reference is None else _reference_results(trial, whole)
    for few in _SMALL_BATCHES:
        try:
            small = case.resized(**{key: few})
            part = _first_rows(whole, many, trial.values(small), few)
            own = trial.run_aside(small, part).on_host
            own_expected = (
                own if trial.subject.reference is None else _reference_results(trial, part)
            )
        except (Failed, Invalid, NotRun):
            continue
        for name in _row_by_row(expected, many, own_expected, few):
            differs = bits(own[name]) != bits(results[name][:few])
            if differs.any() and agree(own[name], results[name][:few]):
                at = first_index(differs)
                message = (
                    f"{name}{list(at)} is {float(own[name][at]):.9g} with {key}={few} and "
                    f"{float(results[name][at]):.9g} with {key}={many}, from the same row of inputs"
                )
                trial.observed.hazards.append(Fault(Kind.BATCH_VARIANCE, message))
                return


def _large_batch(trial: Trial, case: Case, key: str, most: int) -> tuple[int, Arguments, Results]:
    for many in (count for count in _LARGE_BATCHES if count <= most):
        try:
            large = case.resized(**{key: many})
            values = trial.values(large)
            outcome = trial.run_aside(large, values)
        except (Failed, Invalid, NotRun):
            continue
        return many, values, outcome.on_host
    raise Invalid("it takes no large batch")


def _first_rows(whole: Arguments, many: int, small: Arguments, few: int) -> Arguments:
    """The start of a large call. The small one shows which tensors have a row for each token."""
    tensors, small_tensors = tensors_of(whole), tensors_of(small)
    for path, tensor in tensors.items():
        if tensor.shape[:1] == (many,) and small_tensors[path].shape[:1] == (few,):
            tensors[path] = tensor[:few]
    return replaced(small, tensors)


def _row_by_row(large: Results, many: int, small: Results, few: int) -> Iterator[str]:
    """The results in which a row does not depend on the others, but for rounding."""
    for name, tensor in tensors_of(large).items():
        if tensor.shape[:1] == (many,) and torch.is_tensor(small.get(name)):
            if tensor.is_floating_point() and agree(small[name], tensor[:few]):
                yield name


def _reference_results(trial: Trial, values: Arguments) -> Results:
    try:
        return trial.subject.reference_results(values)
    except Exception as error:
        raise Invalid(str(error)) from None
