"""Check a backward that was written by hand against the gradients of the reference."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from opstrata.harness.tensors import Arguments, Results, copies_of, replaced, tensors_of
from opstrata.verify import _emulator, _torch
from opstrata.verify._checks.call import KernelCall, Outcome, on_host
from opstrata.verify._checks.trial import Trial
from opstrata.verify._findings import Failed, Fault, Invalid, Kind, TooLarge
from opstrata.verify._inputs.case import Case
from opstrata.verify._oracle.compare import NARROW_ROUNDINGS, Criteria, mismatch, roughly
from opstrata.verify._oracle.noise import GAIN, TF32_ERROR, unit

_LEAST_ERROR = 2.0**-11  # A backward cancels more than a forward does.


def check_backward(trial: Trial, case: Case, call: KernelCall, forward: Outcome) -> None:
    """Each gradient must be within a few roundings of the largest in its row."""
    target, subject = trial.target, trial.subject
    values, expected = trial.expect(case)
    tensors = tensors_of(values)
    paths = [p for p in trial.maker.changeable(values) if tensors[p].itemsize > 1]
    if not paths or expected.is_random:
        raise Invalid("no input has a gradient that can be compared")
    try:
        wanted = _gradients(subject.run_reference, copies_of(values), paths, trial.maker.seed)
    except Exception as error:
        raise Invalid(f"the reference has no gradient: {error}") from None

    def run_kernel(arguments: Arguments) -> Results:
        function = subject.op or subject.function or subject.overload
        try:
            results = subject.results(subject.call(function, arguments), arguments)
        except Exception:
            if subject.op is not None:
                raise
            raise Invalid("it takes no tensor that requires a gradient") from None
        if not _has_own_backward(tensors_of(results).values()):
            raise Invalid("it has no backward of its own")
        return results

    try:
        arguments = copies_of(values, target.device)
        with target.selected(), target.surroundings(None, budget=trial.budget):
            got = on_host(_gradients(run_kernel, arguments, paths, trial.maker.seed))
    except Invalid:
        raise
    except _emulator.OverBudget:
        raise TooLarge from None
    except Exception as error:
        raise _in_the_backward(target.explained(error)) from error
    least_error = _least_error(tensors_of(expected.native).values(), target.is_on_jobs_gpu)
    for path in paths:
        _compare(trial, path, got[path], wanted[path], least_error)


def _gradients(
    run: Callable[[Arguments], Results], arguments: Arguments, paths: list[str], seed: int
) -> dict[str, Tensor | None]:
    """Of a sum of the results with random weights, with respect to the tensors at these paths."""
    leaves = {path: tensors_of(arguments)[path].requires_grad_() for path in paths}
    rng = torch.Generator().manual_seed(seed)
    with torch.enable_grad():
        # A leaf cannot be written in place, and a copy of it can.
        results = run(replaced(arguments, {path: leaf.clone() for path, leaf in leaves.items()}))
        outputs, weights = [], []
        for result in tensors_of(results).values():
            weight = torch.randn(result.shape, generator=rng, device="cpu")
            if result.requires_grad:
                outputs.append(result)
                weights.append(weight.to(result))
        gradients = torch.autograd.grad(outputs, list(leaves.values()), weights, allow_unused=True)
    return dict(zip(paths, gradients, strict=True))


def _has_own_backward(results: Iterable[Tensor]) -> bool:
    """Whether an autograd.Function, or what `register_autograd` makes, is on the way to these."""
    nodes: list[Any] = [result.grad_fn for result in results]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        if _torch.is_python_node(node):
            return True
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]
    return False


def _in_the_backward(outcome: Exception) -> Exception:
    if not isinstance(outcome, Failed):
        return outcome
    fault = outcome.fault
    return Failed(Fault(fault.kind, f"in the backward pass, {fault.message}", fault.place))


def _least_error(results: Iterable[Tensor], may_use_tf32: bool) -> float:
    """A backward may use the rounded results of the forward, and rounds again itself."""
    roundings = [unit(each.dtype) for each in results if each.is_floating_point()]
    floor = GAIN * TF32_ERROR if may_use_tf32 else _LEAST_ERROR
    return max(2 * NARROW_ROUNDINGS * max(roundings, default=0), floor)


def _compare(
    trial: Trial, path: str, got: Tensor | None, wanted: Tensor | None, least_error: float
) -> None:
    name = f"{path}.grad"
    if got is None:
        if wanted is None or not wanted.any():
            return
        if trial.subject.op is None:  # A plain function does not promise to be its reference.
            trial.observed.notes.add(f"its backward gives {path} no gradient")
            return
        raise Failed(Fault(Kind.WRONG_GRADIENT, f"{name} is None, and the reference's is not zero"))
    wanted = torch.zeros_like(got) if wanted is None else wanted
    fault = mismatch({name: got}, {name: wanted}, "the reference") or roughly(
        name, got, wanted, Criteria(judged={name: wanted.isfinite()}), least_error
    )
    if fault is not None:
        raise Failed(Fault(Kind.WRONG_GRADIENT, fault.message))
