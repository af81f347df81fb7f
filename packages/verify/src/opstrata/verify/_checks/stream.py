"""Call a kernel on a side stream, as an engine does that overlaps its work."""

import torch

from opstrata.harness.nesting import tensors_of
from opstrata.harness.tensors import Results, copies_of, copy_of, distinct
from opstrata.verify import _emulator, _torch
from opstrata.verify._checks.call import KernelCall, Outcome, on_host
from opstrata.verify._checks.trial import Trial
from opstrata.verify._findings import Failed
from opstrata.verify._inputs.case import Case

_DELAY = 50_000_000  # Cycles of a real GPU: long enough for the host to run the launcher.


def check_side_stream(trial: Trial, case: Case, call: KernelCall, first: Outcome) -> None:
    """Its work must go on the current stream, or wait for that one and be waited for."""
    call.refill(trial.expect(case)[0])
    try:
        trial.judge(case, on_host(_results_on_side_stream(trial, call)))
    except Exception as error:
        outcome = trial.target.explained(error)
        if not isinstance(outcome, Failed):
            raise outcome from error
        raise outcome.under("called on a side stream") from error


def _results_on_side_stream(trial: Trial, call: KernelCall) -> Results:
    """The inputs are written on that stream just before the call, and the results read just after.

    The emulator sees a missing wait as such. On a real GPU the stream is held up, so that work on
    any other reads zeros.
    """
    target = trial.target
    tensors = tensors_of(call.arguments).values()
    inputs = [distinct(each, each.stride()) for each in tensors if each.is_cuda]
    contents = [copy_of(each) for each in inputs]
    for tensor in inputs:
        _torch.rewrite_unnoticed(tensor, torch.zeros_like(tensor))
    torch.cuda.synchronize(target.device)
    try:
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream(target.device)):
            if _emulator.is_real_gpu(target.device):
                torch.cuda._sleep(_DELAY)
            for tensor, values in zip(inputs, contents, strict=True):
                _torch.rewrite_unnoticed(tensor, values)
            with target.surroundings(call.arguments, config=0):
                returned = target.run(call.arguments)
                return copies_of(trial.subject.results(returned, call.arguments))
    finally:
        torch.cuda.synchronize(target.device)
