"""Call a kernel again: on the same tensors, under torch.compile, and from a CUDA graph."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from opstrata.harness.nesting import tensors_of
from opstrata.harness.tensors import are_identical, bits, copies_of, copy_of, fingerprint
from opstrata.verify import _torch
from opstrata.verify._checks.call import KernelCall, Outcome, on_host
from opstrata.verify._checks.randomness import takes_seed
from opstrata.verify._checks.trial import Trial
from opstrata.verify._cuda_graph import capturing
from opstrata.verify._findings import Failed, Fault, Invalid, Kind, NotRun
from opstrata.verify._inputs.case import Case

_MOST_TENSORS_RENEWED = 4
_SURELY_DIFFERENT = 32  # Elements.


def check_later_calls(trial: Trial, case: Case, call: KernelCall, first: Outcome) -> None:
    """Later calls on the same tensors must see what is new, and spare the first one's results."""
    input_storages = set(map(_torch.storage_id, tensors_of(call.arguments).values()))
    kept = {
        name: (tensor, copy_of(tensor))
        for name, tensor in tensors_of(first.results).items()
        if tensor.numel() and _torch.storage_id(tensor) not in input_storages
    }
    for later in _successors(trial, case, call):
        call.refill(trial.expect(later)[0])
        try:
            trial.admitted(call)
        except (Invalid, NotRun):
            continue
        try:
            results = trial.run_and_judge(later, call).results
        except Failed as failure:
            raise Failed(_on_a_later_call(trial, later, failure.fault)) from None
        for name, (tensor, before) in kept.items():
            is_reused = _torch.storage_id(tensor) == _torch.storage_id(results[name])
            if is_reused or not torch.equal(bits(tensor), bits(before)):
                message = f"a later call reused the memory of an earlier call's {name}"
                raise Failed(Fault(Kind.STATE, message))


def _on_a_later_call(trial: Trial, later: Case, fault: Fault) -> Fault:
    """It is state that is at fault if the same values pass in new tensors."""
    try:
        values, _ = trial.expect(later)
        trial.run_and_judge(later, KernelCall(trial.target, values, {}, config=later.config_number))
    except Failed:
        return replace(fault, message=f"on a later call, {fault.message}")
    return Fault(Kind.STATE, f"on a later call with the same tensors, {fault.message}", fault.place)


def _successors(trial: Trial, case: Case, call: KernelCall) -> Iterator[Case]:
    """The same call again, then with each tensor new, with the usual options, and all new."""
    paths = [] if trial.subject.reference is None else trial.maker.changeable(call.arguments)
    renewed = [case.holding(path, "varied") for path in paths[:_MOST_TENSORS_RENEWED]]
    for later in (case, *renewed, case.but(options=()), case.but(draw=case.draw + 1)):
        try:
            values, _ = trial.expect(later)
        except Invalid:
            continue
        if fingerprint(tensors_of(values)) == fingerprint(tensors_of(call.arguments)):
            yield later


def check_compiled(trial: Trial, case: Case, call: KernelCall, eager: Outcome) -> None:
    """The op must trace in one graph, and give the same results in Inductor's code."""
    target, subject = trial.target, trial.subject
    values, _ = trial.expect(case)
    function = subject.op or subject.overload

    def backend(graph: Any, examples: Any) -> Any:
        compiled = _torch.inductor(graph, examples)

        def run(*tensors: Any) -> Any:
            with target.surroundings(None):
                return compiled(*tensors)

        return run

    def caller(args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.refill(values)
    arguments, has_launched = copies_of(call.arguments), target.has_launched
    bound = subject.signature.bind(**arguments)
    try:
        with torch.no_grad(), target.selected():
            traced = torch.compile(caller, backend=backend, fullgraph=True, dynamic=False)
            results = subject.results(traced(bound.args, bound.kwargs), arguments)
        trial.judge(case, on_host(results))
    except Exception as error:
        if subject.op is not None and subject.faked(values) is None:
            raise NotRun("the op cannot be compiled until it has register_fake") from None
        raise Failed(
            Fault(Kind.COMPILED, f"under torch.compile, {target.explained(error)}")
        ) from None
    finally:
        _torch.forget_compiled(caller)
        target.has_launched = has_launched  # Inductor's own kernels do not count.


def check_graph(trial: Trial, case: Case, call: KernelCall, eager: Outcome) -> None:
    """Capture on one set of values, and replay on another."""
    target, scalars = trial.target, _scalars(call.arguments)
    # A graph keeps the numbers that it was captured with.
    replayable = [
        each
        for each in _successors(trial, case, call)
        if each is case or _scalars(trial.expect(each)[0]) == scalars
    ]
    later = replayable[-1]
    call.refill(trial.expect(case)[0])
    try:
        with torch.no_grad(), capturing(target.device) as graph:
            returned = target.run(call.arguments)
        call.refill(trial.expect(later)[0])
        with target.surroundings(None):
            graph.replay()
        results = copies_of(on_host(trial.subject.results(returned, call.arguments)))
        trial.judge(later, results)
        if _draws_anew(trial, later):
            call.refill(trial.expect(later)[0])
            with target.surroundings(None):
                graph.replay()
            if are_identical(results, on_host(trial.subject.results(returned, call.arguments))):
                raise Failed(Fault(Kind.WRONG_SEEDING, "each replay draws the same numbers"))
    except Exception as error:
        raise Failed(
            Fault(Kind.CUDA_GRAPH, f"in a CUDA graph, {target.explained(error)}")
        ) from None


def _draws_anew(trial: Trial, case: Case) -> bool:
    """Whether two calls are all but sure to differ, with no seed among their arguments."""
    values, expected = trial.expect(case)
    if not expected.is_random or takes_seed(values) or trial.subject.reference is None:
        return False
    again = trial.subject.reference_results(values)
    changed = (bits(again[name]) != bits(expected.native[name]) for name in expected.random_results)
    return sum(int(each.sum()) for each in changed) >= _SURELY_DIFFERENT


def _scalars(arguments: dict[str, Any]) -> list[Any]:
    return [value for value in arguments.values() if isinstance(value, int | float)]
