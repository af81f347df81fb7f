"""Check one case: its plain call, and then whatever else the case asks for."""

from collections.abc import Callable

import torch

from opstrata.harness.nesting import Arguments, tensors_of
from opstrata.harness.tensors import bits, count_elements, describe
from opstrata.verify import _triton
from opstrata.verify._checks import (
    backward,
    crowded,
    float_arguments,
    host,
    overflow,
    randomness,
    repeated,
    sharing,
    stream,
    token_counts,
)
from opstrata.verify._checks.call import KernelCall, Outcome
from opstrata.verify._checks.trial import Observations, Trial
from opstrata.verify._findings import Failed, Fault, Invalid, Kind, NotRun
from opstrata.verify._inputs.case import Case, Check
from opstrata.verify._inputs.values import ABYSS, TROUGH
from opstrata.verify._oracle.accidents import broadcasts_by_accident

_CHECKS: dict[Check, Callable[[Trial, Case, KernelCall, Outcome], None]] = {
    Check.EXAMPLE: sharing.check_example,
    Check.IN_PLACE: sharing.check_in_place,
    Check.STATE: repeated.check_later_calls,
    Check.RANDOM: randomness.check_random,
    Check.CROWDED: crowded.check_crowded,
    Check.FLOAT64: float_arguments.check_float_arguments,
    Check.COMPILED: repeated.check_compiled,
    Check.GRAPH: repeated.check_graph,
    Check.STREAM: stream.check_side_stream,
    Check.BACKWARD: backward.check_backward,
    Check.HOST: host.check_host_code,
    Check.OVERFLOW: overflow.check_overflow,
    Check.GRID: overflow.check_grid,
    Check.BINARIES: token_counts.check_binaries,
    Check.BATCH: token_counts.check_batch_variance,
}
_NEED_A_SIZE = (Check.OVERFLOW, Check.GRID, Check.BINARIES, Check.BATCH)


def check_case(trial: Trial, case: Case, budget: float) -> None:
    """Returns if the case passes, and else raises Failed, NotRun or Invalid."""
    trial.target.wherever_it_runs(lambda: _check(trial, case, budget))


def _check(trial: Trial, case: Case, budget: float) -> None:
    trial.budget, trial.observed = budget, Observations()
    standard = dict(trial.maker.standard(case.shape).sizes)
    if case.along in standard and case.along not in dict(case.sizes):
        case = case.resized(**{case.along: standard[case.along]})
    _require_applies(trial, case)
    values, expected = trial.expect(case)
    call = trial.call_for(case, values)
    trial.observed.arguments = describe(call.arguments)
    trial.observed.elements = count_elements(values)
    try:
        outcome = trial.run_and_judge(case, trial.admitted(call, case.is_worth_preparing))
    except Failed:
        if _is_accident(trial, case, values):
            raise Invalid("the reference takes it only by broadcasting a size of 1") from None
        if _is_from_fused_product(trial, case, values):
            raise Invalid("at such scores a fused multiply-add overflows") from None
        raise
    if case.check is not None:
        _CHECKS[case.check](trial, case, call, outcome)
    elif expected.is_random:
        randomness.screen(trial, case, call, outcome)
    elif case.options and case.deviations == 1:
        _check_option_is_heeded(trial, case, outcome)


def _is_accident(trial: Trial, case: Case, values: Arguments) -> bool:
    """Whether the reference takes these sizes only by broadcasting a size of 1.

    It is asked only of a failure, since it takes two more runs of the reference.
    """
    usual = trial.maker.standard(case.shape).but(options=case.options)
    if trial.subject.reference is None or usual.sizes == case.sizes or case.rank:
        return False
    try:
        return broadcasts_by_accident(trial.subject, trial.values(usual), values)
    except (Invalid, NotRun):
        return False


def _is_from_fused_product(trial: Trial, case: Case, values: Arguments) -> bool:
    """`score * scale - largest` is then not 0 at the largest, but what rounding it left over."""
    if not trial.target.has_launched or all(kind not in (TROUGH, ABYSS) for _, kind in case.values):
        return False
    try:
        with _triton.without_fused_products():
            trial.run_and_judge(case, trial.call_for(case, values))
    except Failed:
        return False
    return True


def _require_applies(trial: Trial, case: Case) -> None:
    """Raises Invalid if the case's check does not suit this kernel or this device."""
    subject = trial.subject
    if case.check in _NEED_A_SIZE and case.along not in dict(case.sizes):
        raise Invalid(f"{case.check.value} needs a size, as in {case.check.value}@tokens")
    if case.check == Check.GRAPH and not trial.target.is_on_jobs_gpu:
        raise Invalid("a CUDA graph needs a GPU, real or emulated")
    if case.check == Check.GRAPH and subject.function is not None and trial.has_host_sync:
        raise Invalid("a function that waits for the GPU does not claim to be captured")
    if case.check == Check.STREAM and trial.target.device.type != "cuda":
        raise Invalid("a stream needs a GPU, real or emulated")
    if case.check == Check.COMPILED and subject.function is not None:
        raise Invalid("only an op is checked under torch.compile")
    if case.check == Check.IN_PLACE and not trial.maker.twins:
        raise Invalid("the example passes no tensor twice")
    if case.check == Check.RANDOM and not trial.expect(case)[1].is_random:
        raise Invalid("it draws no random numbers")
    can_check_backward = subject.reference is not None and subject.may_have_backward
    if case.check == Check.BACKWARD and not can_check_backward:
        raise Invalid("it has no backward of its own, or no reference")


def _check_option_is_heeded(trial: Trial, case: Case, outcome: Outcome) -> None:
    """An option that only moves a rounding stays inside any bound, so compare two runs."""
    plain = case.but(options=())
    moved = trial.expect(case)[1].native
    values, usual = trial.expect(plain)
    for name, tensor in tensors_of(usual.native).items():
        other = moved.get(name)
        if tensor.dtype not in (torch.float16, torch.bfloat16) or not torch.is_tensor(other):
            continue
        if (other.dtype, other.shape) != (tensor.dtype, tensor.shape):
            continue
        differs = bits(tensor) != bits(other)
        if differs.sum() < max(16, 0.05 * differs.numel()):
            continue
        try:
            call = trial.admitted(KernelCall(trial.target, values, {}))
        except (Invalid, NotRun):
            return
        if torch.equal(bits(trial.run(call).on_host[name]), bits(outcome.on_host[name])):
            option, value = case.options[0]
            message = (
                f"{name} is the same with {option}={value!r} as with {values[option]!r}, where "
                f"{differs.float().mean():.0%} of the reference's elements change"
            )
            raise Failed(Fault(Kind.IGNORED_OPTION, message))
        return
