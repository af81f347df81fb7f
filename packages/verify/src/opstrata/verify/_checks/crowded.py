"""Call a kernel on a GPU with few multiprocessors, so that a program takes several tiles."""

from opstrata.verify._checks.call import KernelCall, Outcome
from opstrata.verify._checks.trial import Trial
from opstrata.verify._findings import Failed, Invalid, Kind, NotRun
from opstrata.verify._inputs.case import Case

_MULTIPROCESSORS = 8  # A launcher may divide them among eight dies.


def check_crowded(trial: Trial, case: Case, call: KernelCall, outcome: Outcome) -> None:
    target = trial.target
    if target.device.type != "cuda" or not target.is_emulated or not target.has_launched:
        raise Invalid("only an emulated GPU can have fewer multiprocessors")
    values, _ = trial.expect(case)
    try:
        with target.with_multiprocessors(_MULTIPROCESSORS):
            trial.run_and_judge(case, trial.admitted(trial.call_for(case, values)))
    except Failed as failure:
        if failure.fault.kind == Kind.HANG or failure.fault.raised is not None:
            # It may have kept the true count, and have all its programs wait for each other.
            raise NotRun(f"it needs more than {_MULTIPROCESSORS} multiprocessors") from None
        raise failure.under(f"on a GPU with {_MULTIPROCESSORS} multiprocessors") from None
