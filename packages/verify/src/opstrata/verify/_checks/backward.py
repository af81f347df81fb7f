"""Check a backward that was written by hand against the gradients of the reference."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from opstrata.core.internal import breaches
from opstrata.harness.nesting import Arguments, replaced, tensors_of
from opstrata.harness.tensors import Results, copies_of
from opstrata.verify import _emulator, _torch
from opstrata.verify._assumptions import Premise
from opstrata.verify._checks.call import KernelCall, Outcome, on_host, snapshot_of
from opstrata.verify._checks.trial import Trial
from opstrata.verify._findings import NOT_TRIED, Failed, Fault, Invalid, Kind, TooLarge
from opstrata.verify._inputs.case import Case
from opstrata.verify._oracle.compare import NARROW_ROUNDINGS, Criteria, as_fault, mismatch, roughly
from opstrata.verify._oracle.noise import GAIN, TF32_ERROR, unit
from opstrata.verify._subject import Subject

_GRADIENT_LAYOUTS = ("contiguous", "broadcast", "transposed")
_LEAST_ERROR = 2.0**-11  # A backward cancels more than a forward does.


def check_backward(trial: Trial, case: Case, call: KernelCall, forward: Outcome) -> None:
    """Each gradient must be within a few roundings of the largest in its row.

    The case's layouts are those of the inputs. The incoming gradient has its own, which autograd
    chooses: a `sum` gives one with strides of 0, and a `transpose` one that is column-major.
    """
    values, expected = trial.expect(case)
    tensors = tensors_of(values)
    paths = [p for p in trial.maker.changeable(values) if tensors[p].itemsize > 1]
    if not paths:
        raise Invalid("no input has a gradient that can be compared")
    least_error = _least_error(tensors_of(expected.native).values(), trial.target.is_on_jobs_gpu)
    is_dense = trial.maker.assumptions.hold(Premise.CONTIGUOUS)
    for layout in _GRADIENT_LAYOUTS[:1] if is_dense else _GRADIENT_LAYOUTS:
        try:
            reference = _Pass(trial.subject, trial.subject.run_reference, copies_of(values), paths)
            wanted = reference.gradients(reference.weights(layout, trial.maker.seed))
        except Exception as error:
            raise Invalid(f"the reference has no gradient: {error}") from None
        try:
            got = _kernels_gradients(trial, case, paths, layout)
            if expected.is_random:
                trial.observed.notes.add(f"{NOT_TRIED}the values of its random backward")
                return
            for path in paths:
                _compare(trial, path, got[path], wanted[path], least_error)
        except Failed as failure:
            if layout == "contiguous":
                raise
            raise failure.under(f"with a {layout} incoming gradient") from None


def _kernels_gradients(trial: Trial, case: Case, paths: list[str], layout: str) -> Results:
    target, subject = trial.target, trial.subject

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
        arguments = copies_of(trial.call_for(case, trial.expect(case)[0]).arguments)
        with target.selected(), target.surroundings(None, budget=trial.budget):
            kernel = _Pass(subject, run_kernel, arguments, paths)
            weights = kernel.weights(layout, trial.maker.seed)
            incoming = {f"the gradient of {name}": each for name, each in weights.items()}
            snapshot = breaches.InputSnapshot(kernel.kept | incoming, [])
            gradients = on_host(kernel.gradients(weights))
            for breach in (*kernel.changed_by_forward, *snapshot.changes()):
                raise Failed(as_fault(breach))
    except Invalid:
        raise
    except _emulator.OverBudget:
        raise TooLarge from None
    except Exception as error:
        outcome = target.explained(error)
        if isinstance(outcome, Failed):
            outcome = outcome.under("with gradients")
        raise outcome from error
    return gradients


class _Pass:
    """A forward pass in which the tensors at `paths` require gradients.

    Attributes:
        changed_by_forward: Each input that it wrote to, and should not have.
        kept: By name, what its backward must leave alone, since others may still read it.
    """

    def __init__(
        self,
        subject: Subject,
        run: Callable[[Arguments], Results],
        arguments: Arguments,
        paths: list[str],
    ) -> None:
        tensors, saved = tensors_of(arguments), list[Tensor]()
        self._leaves = {path: tensors[path].requires_grad_() for path in paths}

        def save(tensor: Tensor) -> Tensor:
            saved.append(tensor.detach())
            return saved[-1]

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(save, lambda t: t):
            # A leaf cannot be written in place, and a copy of it can.
            for path, leaf in self._leaves.items():
                strides = leaf.contiguous().stride() if 0 in leaf.stride() else leaf.stride()
                tensors[path] = leaf.new_empty_strided(leaf.shape, strides).copy_(leaf)
            arguments = replaced(arguments, tensors)
            with torch.no_grad():
                snapshot = snapshot_of(subject, arguments)
            results = tensors_of(run(arguments))
        with torch.no_grad():
            self.changed_by_forward = list(snapshot.changes())
        self._outputs = {name: each for name, each in results.items() if each.requires_grad}
        self.kept = {name: each.detach() for name, each in (tensors | results).items()}
        self.kept |= {f"saved_tensors[{number}]": each for number, each in enumerate(saved)}

    def weights(self, layout: str, seed: int) -> dict[str, Tensor]:
        """A random incoming gradient for each result."""
        weights = {}
        for name, output in self._outputs.items():
            rng = torch.Generator().manual_seed(seed + zlib.crc32(name.encode()))
            weight = torch.randn(output.shape, generator=rng, device="cpu").to(output)
            if layout == "broadcast" and weight.numel():
                weight = weight.flatten()[0].clone().expand(output.shape)
            elif layout == "transposed" and weight.ndim > 1:
                weight = weight.mT.contiguous().mT
            weights[name] = weight
        return weights

    def gradients(self, weights: dict[str, Tensor]) -> dict[str, Tensor | None]:
        gradients = torch.autograd.grad(
            list(self._outputs.values()),
            list(self._leaves.values()),
            list(weights.values()),
            allow_unused=True,
        )
        return dict(zip(self._leaves, gradients, strict=True))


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
        message = f"{name} is None, and the reference's is not zero"
        if trial.subject.op is not None or path in trial.maker.differentiated:
            raise Failed(Fault(Kind.WRONG_GRADIENT, message))
        # It may be a table that is never trained.
        trial.observed.hazards.append(Fault(Kind.MISSING_GRADIENT, message, path))
        return
    wanted = torch.zeros_like(got) if wanted is None else wanted
    fault = mismatch({name: got}, {name: wanted}, "the reference") or roughly(
        name, got, wanted, Criteria(judged={name: wanted.isfinite()}), least_error
    )
    if fault is not None:
        raise Failed(Fault(Kind.WRONG_GRADIENT, fault.message))
