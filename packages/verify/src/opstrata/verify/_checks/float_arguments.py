"""Build a launcher's kernels with their Python floats as float64, as Inductor passes them."""

from opstrata.verify import _triton
from opstrata.verify._checks.call import KernelCall, Outcome
from opstrata.verify._checks.trial import Trial
from opstrata.verify._findings import Fault, Invalid, Kind
from opstrata.verify._inputs.case import Case


def check_float_arguments(trial: Trial, case: Case, call: KernelCall, outcome: Outcome) -> None:
    if trial.subject.function is None or not trial.target.has_launched:
        raise Invalid("torch.compile would see no Triton kernel in it")
    call.refill(trial.expect(case)[0])
    with _triton.binaries_launched() as binaries:
        trial.run(call)
    for binary in dict.fromkeys(binaries):
        with trial.target.surroundings(None):
            error = _triton.error_with_float64_arguments(binary)
        if error is not None:
            message = (
                f"{binary.name} does not compile once torch.compile passes its floats as float64; "
                f"cast them with tl.cast(value, tl.float32) ({_triton.compile_error_text(error)})"
            )
            trial.observed.hazards.append(Fault(Kind.FLOAT64_ARGUMENT, message, binary.name))
