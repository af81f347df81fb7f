"""Run one case: the plain check, and those that take several calls."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opstrata.bench._cuda_graph import capturing
from opstrata.bench._emulator import OverBudget
from opstrata.bench._verify import _torch
from opstrata.bench._verify._call import Call, Declined, Failed, explained
from opstrata.bench._verify._case import Case
from opstrata.bench._verify._compare import Results
from opstrata.bench._verify._inputs import Inputs, describe, fingerprint, is_half
from opstrata.bench._verify._large import RoughExpectation, expect
from opstrata.bench._verify._subject import Fault
from opstrata.bench._verify._target import Target
from opstrata.bench._verify._tensors import bits, copy_of, count_elements, map_tensors, tensors_of
from opstrata.bench._verify._values import ORDINARY, special_in
from opstrata.bench._verify._verdict import Expectation
from opstrata.emulator import Kind, is_emulated

TOO_SLOW = "too large to emulate"
_UNDEFINED = "a masked tl.load without other= leaves its lanes undefined"
_REFERENCE_OPS_IF_GROWN = 3_000

Expected = Expectation | RoughExpectation


class Invalid(Exception):
    """The generator or the reference refuses the case, so it is no call of this op."""


class Checker:
    """`check` returns if the case passes, and raises Failed, Declined or Invalid if not."""

    def __init__(self, target: Target, inputs: Inputs) -> None:
        self._budget = 0
        self._target, self._inputs = target, inputs
        self._expected: dict[str, tuple[dict[str, Any], Expected]] = {}
        self._refused_ranks: set[str | None] = set()
        self.described, self.elements = "", 0  # Of the latest case.
        self.remarks: set[str] = set()

    def check(self, case: Case, budget: int) -> None:
        self._budget = budget
        if case.check == "graph" and self._target.device.type != "cuda":
            raise Invalid
        values, _ = self._expect(case)
        call = Call(self._target, values, self._inputs.layouts(case, values), case.digest)
        self.described, self.elements = describe(call.arguments), count_elements(values)
        try:
            reason = self._target.declines(call.arguments, prepare=case.prepare)
        except Exception as error:
            raise explained(error, self._target) from error
        if reason is not None:
            raise Declined(reason)
        results = self._run(case, call)
        if case.check is not None:
            {"state": self._state, "compiled": self._compiled, "graph": self._graph}[case.check](
                case, call, results
            )
        elif case.options and case.deviations == 1:
            self._heeds_option(case, results)

    def _expect(self, case: Case) -> tuple[dict[str, Any], Expected]:
        """Layouts do not change a result, so their cases share one run of the reference."""
        repeated = tuple(pair for pair in case.layouts if pair[1] == "broadcast")
        key = str(case.but(layouts=repeated, check=None))
        found = self._expected.pop(key, None)
        if found is None:
            subject = self._inputs.subject
            try:
                values = self._inputs.make(case)
                if subject.op is not None:
                    found = (
                        values,
                        expect(
                            subject, values, _REFERENCE_OPS_IF_GROWN if case.grown else math.inf
                        ),
                    )
            except OverBudget:
                raise Declined("the reference takes too long") from None
            except (MemoryError, torch.OutOfMemoryError):
                raise Declined("too large for this device's memory") from None
            except Exception as error:
                raise Invalid(f"{type(error).__name__}: {error}") from None
            found = found or (values, RoughExpectation(subject, values, self._own_result))
        self._expected = {**dict(list(self._expected.items())[-1:]), key: found}
        return found

    def _own_result(self, arguments: Mapping[str, Any]) -> Any:
        """A bare overload is compared with its own result on the example's layout."""
        try:
            with self._target.surroundings(arguments, budget=self._budget):
                returned = self._target.run(arguments)
        except OverBudget:
            raise Declined(TOO_SLOW) from None
        except Exception as error:
            raise explained(error, self._target) from error
        return map_tensors(lambda _, tensor: copy_of(tensor), {"": returned})[""]

    def _run(self, case: Case, call: Call) -> Results:
        if case.rank in self._refused_ranks:
            raise Declined(f"raises for a {case.rank} input, which the generator never gives")
        try:
            results = call.run(self._budget)
        except OverBudget:
            raise Declined(TOO_SLOW) from None
        except Failed as failure:
            if failure.fault.kind == "error":
                self._excuse(case, call)
            raise
        finally:
            self.remarks.update(
                f"{hazard.kind.value} at {Path(hazard.file).name}:{hazard.line}, a hazard"
                for hazard in self._target.hazards
            )
        _, expected = self._expect(case)
        try:
            self._judge(case, results, call.poison)
        except Failed as failure:
            raise Failed(self._diagnosed(case, call, failure.fault)) from None
        for fault in call.breaches(results, expected.native, expected.returned_inputs):
            raise Failed(fault)
        return results

    def _diagnosed(self, case: Case, call: Call, fault: Fault) -> Fault:
        """Run again with other contents in what is undefined, to see whether that was the cause."""
        undefined = any(hazard.kind == Kind.UNDEFINED for hazard in self._target.hazards)
        if not (undefined or fault.kind == "unwritten output") or case.check == "state":
            return fault
        values = self._expect(case)[0]
        again = Call(self._target, values, self._inputs.layouts(case, values), case.digest ^ 1)
        try:
            self._judge(case, again.run(self._budget, undefined_is_nan=False), again.poison)
        except Failed as failure:
            return (
                failure.fault if fault.kind == "unwritten output" != failure.fault.kind else fault
            )
        except (Declined, OverBudget):
            return fault
        cause = f"{_UNDEFINED}, or it reads memory that it never wrote"
        return Fault("undefined values", f"{fault.message}; {cause}") if undefined else fault

    def _excuse(self, case: Case, call: Call) -> None:
        """A kernel may raise for a call that nothing shows the op to take."""
        subject = self._inputs.subject
        if case.rank and not case.layouts:
            self._refused_ranks.add(case.rank)
            raise Declined(f"raises for a {case.rank} input, which the generator never gives")
        if case.layouts and subject.op is None:
            raise Declined("raises for this layout")
        if case.layouts and subject.op is not None:
            try:
                with torch.no_grad():
                    subject.call(subject.op.reference, call.arguments)
            except Exception:
                raise Invalid from None

    def _judge(self, case: Case, results: Results, poison: int | None = None) -> None:
        _, expected = self._expect(case)
        if expected.is_random:
            self.remarks.add("the op draws random numbers, so only its contract was checked")
        ordinary = all(kind in ORDINARY for _, kind in case.values)
        ordinary &= all(layout != "broadcast" for _, layout in case.layouts)
        judged = self._well_defined(case, expected.native)
        if fault := expected.judge(results, ordinary=ordinary, judged=judged, poison=poison):
            raise Failed(fault)

    def _well_defined(self, case: Case, native: Results) -> dict[str, Tensor] | None:
        """Where an infinity or NaN that the op never claimed to take leaves one right answer."""
        specials = {special_in(kind) for _, kind in case.values} - {None}
        if not specials or self._inputs.hooks.nonfinite_values() is not None:
            return None
        clean, masks = self._expect(case.but(values=()))[1].native, {}
        for name, tensor in tensors_of(native).items():
            values = tensor.double()
            if "nan" in specials or not tensor.is_floating_point() or tensor.itemsize == 1:
                rows = (
                    values == clean[name].double()
                    if tensor.shape == clean[name].shape
                    else values != values
                )
            else:
                rows = ~values.isnan()
            masks[name] = values.isfinite() & (rows.all(-1, keepdim=True) if tensor.ndim else rows)
        return masks

    def _heeds_option(self, case: Case, results: Results) -> None:
        """An option that only moves a rounding stays inside any bound, so compare two runs."""
        plain = case.but(options=())
        moved, (values, usual) = self._expect(case)[1].native, self._expect(plain)
        for name, tensor in tensors_of(usual.native).items():
            if not is_half(tensor.dtype) or fingerprint({"": tensor}) != fingerprint(
                {"": moved[name]}
            ):
                continue
            differs = bits(tensor) != bits(moved[name])
            if differs.sum() >= max(16, 0.05 * differs.numel()):
                call = Call(self._target, values, {})
                if self._target.declines(call.arguments, prepare=False) is not None:
                    return
                if torch.equal(bits(self._run(plain, call)[name]), bits(results[name])):
                    option, value = case.options[0]
                    raise Failed(
                        Fault(
                            "ignored option",
                            f"{name} is the same with {option}={value!r} as with "
                            f"{values[option]!r}, where {differs.float().mean():.0%} of the "
                            "reference's elements change",
                        )
                    )
                return

    def _state(self, case: Case, call: Call, first: Results) -> None:
        """Later calls on the same tensors must see what is new, and spare old results."""
        inputs = tensors_of(call.arguments)
        kept = {n: (t, copy_of(t)) for n, t in tensors_of(first).items() if n not in inputs}
        if self._inputs.subject.returns_views:
            kept = {}
        for later in self._successors(case, call):
            call.refill(self._expect(later)[0])
            if self._target.declines(call.arguments, prepare=False) is not None:
                continue
            try:
                results = self._run(later, call)
            except Failed as failure:
                fault = failure.fault
                try:
                    self._run(later, Call(self._target, self._expect(later)[0], {}))
                except Failed:
                    raise Failed(Fault(fault.kind, f"on a later call, {fault.message}")) from None
                message = f"on a later call with the same tensors, {fault.message}"
                raise Failed(Fault("state between calls", message)) from None
            for name, (tensor, before) in kept.items():
                reused = tensor.numel() and _torch.storage_id(tensor) == _torch.storage_id(
                    results[name]
                )
                if (reused or not torch.equal(bits(tensor), bits(before))) and all(
                    tensor is not each for each in inputs.values()
                ):
                    message = f"a later call reused the memory of an earlier call's {name}"
                    raise Failed(Fault("state between calls", message))

    def _successors(self, case: Case, call: Call) -> list[Case]:
        """The same call again, then with each tensor new, with the usual options, and all new."""
        changeable = self._inputs.changeable(call.arguments) if self._inputs.subject.op else []
        later = [case.but(values=((path, "varied"),)) for path in changeable[:4]]
        found = []
        for each in (case, *later, case.but(options=()), case.but(draw=case.draw + 1)):
            try:
                values, _ = self._expect(each)
            except Invalid:
                continue
            found += [each] * (
                fingerprint(tensors_of(values)) == fingerprint(tensors_of(call.arguments))
            )
        return found

    def _compiled(self, case: Case, call: Call, eager: Results) -> None:
        target, subject = self._target, self._inputs.subject
        values, _ = self._expect(case)
        function = subject.op or subject.overload
        if is_emulated():
            raise Declined("torch.compile compiles nothing on an emulated GPU")
        if target.stand_in is not None:
            try:  # A launcher's own checks see the true device once the dispatcher is between.
                call.refill(values)
                with torch.no_grad(), target.selected(), target.surroundings(None):
                    subject.call(function, call.arguments)
            except Exception:
                raise Declined("torch.compile needs a real GPU for this kernel") from None

        def backend(graph: Any, examples: Any) -> Any:
            compiled = _torch.aot_eager(graph, examples)

            def run(*tensors: Any) -> Any:
                with target.surroundings(None):
                    return compiled(*tensors)

            return run

        def caller(args: Any, kwargs: Any) -> Any:
            return function(*args, **kwargs)

        fresh = map_tensors(lambda _, tensor: copy_of(tensor), values)
        bound = subject.signature.bind(**fresh)
        try:
            with torch.no_grad(), target.selected():
                traced = torch.compile(caller, backend=backend, fullgraph=True, dynamic=False)
                results = subject.results(traced(bound.args, bound.kwargs), fresh)
            self._judge(case, results)
        except Exception as error:
            if subject.op is not None and subject.faked(values) is None:
                raise Declined("the op cannot be compiled until it has register_fake") from None
            detail = error if isinstance(error, Failed) else explained(error, target)
            raise Failed(Fault("compiled", f"under torch.compile, {detail}")) from None
        finally:
            _torch.forget_compiled(caller)

    def _graph(self, case: Case, call: Call, eager: Results) -> None:
        """Capture on one set of values, and replay on another."""
        later = self._successors(case, call)[-1]
        call.refill(self._expect(case)[0])
        try:
            with torch.no_grad(), capturing(self._target.device) as graph:
                returned = self._target.run(call.arguments)
            call.refill(self._expect(later)[0])
            with self._target.surroundings(None):
                graph.replay()
            self._judge(later, self._inputs.subject.results(returned, call.arguments))
        except Exception as error:
            detail = error if isinstance(error, Failed) else explained(error, self._target)
            raise Failed(Fault("CUDA graph", f"in a CUDA graph, {detail}")) from None
