"""Call a kernel with tensors that share memory, as the user's example has them."""

from opstrata.harness.nesting import Arguments, replaced, tensors_of
from opstrata.harness.tensors import (
    are_identical,
    describe,
    exact_copies_of,
    fingerprint,
    shares_memory,
)
from opstrata.verify._assumptions import Premise
from opstrata.verify._checks.call import KernelCall, Outcome
from opstrata.verify._checks.trial import Trial
from opstrata.verify._findings import Failed, Invalid
from opstrata.verify._inputs.case import Case
from opstrata.verify._inputs.layouts import needs_packing
from opstrata.verify._oracle.rough import Expectation, RoughExpectation


def check_example(trial: Trial, case: Case, call: KernelCall, outcome: Outcome) -> None:
    """The user's own call, with its values, its offsets and its aliasing."""
    example, assumptions = trial.maker.example, trial.maker.assumptions
    if example is None:
        raise Invalid("there is no example")
    if fingerprint(tensors_of(example)) != fingerprint(tensors_of(call.arguments)):
        raise Invalid("the example has other sizes or dtypes")
    for path, tensor in tensors_of(example).items():
        is_misaligned = tensor.data_ptr() % 16 != 0 and assumptions.hold(Premise.ALIGNED, path)
        if is_misaligned or needs_packing(path, tensor, assumptions):
            raise Invalid("the example is outside what was assumed")
    _check_as_it_lies(trial, case, example, "on the example just as it was given")


def check_in_place(trial: Trial, case: Case, call: KernelCall, outcome: Outcome) -> None:
    """At any size, one tensor for each set of parameters to which the example passes one."""
    values, twins = trial.expect(case)[0], trial.maker.twins
    tensors = tensors_of(values)
    if any(tensors[path].shape != tensors[first].shape for path, first in twins.items()):
        raise Invalid("it has no two tensors that can be one")
    shared = replaced(values, tensors | {path: tensors[first] for path, first in twins.items()})
    pairs = " and ".join(f"{path} is {first}" for path, first in twins.items())
    _check_as_it_lies(trial, case, shared, f"where {pairs}")


def _check_as_it_lies(trial: Trial, case: Case, values: Arguments, circumstances: str) -> None:
    expected = _expectation(trial, case, values)
    call = KernelCall(trial.target, values, {}, config=case.config_number, keeps_sharing=True)
    trial.observed.arguments = describe(call.arguments)
    try:
        results = trial.run(trial.admitted(call)).on_host
        if expected is not None:
            trial.judge_against(expected, values, results)
    except Failed as failure:
        raise failure.under(circumstances) from None


def _expectation(trial: Trial, case: Case, values: Arguments) -> Expectation | None:
    """What separate tensors would give, unless sharing makes the reference give something else."""
    subject, apart = trial.subject, trial.expectation_for(case, values)
    if apart.is_random or not shares_memory(values):
        return apart
    if subject.reference is None:
        written = {path: t for path, t in tensors_of(values).items() if subject.writes(path)}
        return None if shares_memory(written) else apart
    try:
        together = subject.run_reference(exact_copies_of(values, "cpu"))
    except RuntimeError:  # torch refuses some overlaps, for which a kernel may well be meant.
        return apart
    if are_identical(together, apart.native):
        return apart
    return RoughExpectation(subject, values, together)
