"""Call the kernel for a case, and judge the results. Every other check builds on this."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opstrata.harness.errors import in_a_line
from opstrata.harness.nesting import Arguments, replaced, tensors_of
from opstrata.harness.tensors import Results, copies_of
from opstrata.verify import _emulator
from opstrata.verify._checks.call import KernelCall, Outcome
from opstrata.verify._checks.contract import contract_faults
from opstrata.verify._checks.errors import from_hazard, spell_place
from opstrata.verify._checks.target import Target
from opstrata.verify._effort import Effort, effort_in
from opstrata.verify._findings import JUDGED_AS_RANDOM, RANDOM, Failed, Fault, Invalid, Kind, NotRun
from opstrata.verify._inputs.case import Case, Check
from opstrata.verify._inputs.layouts import place
from opstrata.verify._inputs.maker import CallMaker
from opstrata.verify._inputs.values import ABYSS, ORDINARY, refilled, special_in
from opstrata.verify._oracle.compare import Criteria
from opstrata.verify._oracle.nonfinite import index_out_of_range, lost_nan, well_defined
from opstrata.verify._oracle.rough import Expectation, RoughExpectation, expect

_REFERENCE_OPS_IF_GROWN = 3_000
_KEPT_EXPECTATIONS = 3
_UNDEFINED = "a masked tl.load without other= leaves its lanes undefined"


@dataclass
class Observations:
    """What one case showed on the way, whether or not it passed.

    Attributes:
        arguments: The call, in words.
        elements: How large it is.
        has_called: Whether the kernel was called at all.
        has_compared: Whether any value was compared with one that the reference defines.
        effort: That of its first emulated call.
        suspects: Other cases that failed on the way, and must be run in their own right.
        hazards: What works by luck, or is costly.
        notes: What the report should say of how it was checked.
    """

    arguments: str = ""
    elements: int = 0
    has_called: bool = False
    has_compared: bool = False
    effort: Effort | None = None
    suspects: list[Case] = field(default_factory=list)
    hazards: list[Fault] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)


class Trial:
    """One kernel in one dtype and format, ready to be tried on any case.

    Its methods raise Failed, NotRun or Invalid if the case does not pass.

    Attributes:
        budget: How much work the emulator may do in one call of the current case.
        observed: What the current case has shown.
        has_host_sync: Whether any case has found one.
        has_tested_distribution: Whether any case has drawn many random results.
        wrong_distributions: How many of those cases have failed.
    """

    def __init__(self, target: Target, maker: CallMaker) -> None:
        self.target, self.maker, self.subject = target, maker, maker.subject
        self.budget: float = math.inf
        self.observed = Observations()
        self.has_host_sync = False
        self.has_tested_distribution = False
        self.wrong_distributions = 0
        self._expected: dict[str, tuple[dict[str, Any], Expectation]] = {}

    def values(self, case: Case) -> dict[str, Any]:
        """The case's arguments, on the CPU."""
        try:
            return self.maker.make(case)
        except Invalid:
            raise
        except _emulator.OverBudget:
            raise NotRun("the reference takes too long") from None
        except (MemoryError, torch.OutOfMemoryError):
            raise NotRun("too large for this device's memory") from None
        except Exception as error:
            raise Invalid(in_a_line(error)) from None

    def expect(self, case: Case) -> tuple[dict[str, Any], Expectation]:
        """The arguments, and what is right for them. Most layouts share a run of the reference."""
        repeated_rows = tuple(pair for pair in case.layouts if pair[1] == "broadcast")
        key = str(case.but(layouts=repeated_rows, check=None, config=0))
        if key not in self._expected:
            values = self.values(case)
            self._expected[key] = values, self.expectation_for(case, values)
        self._expected[key] = self._expected.pop(key)  # Now it is the latest.
        self._expected = dict(list(self._expected.items())[-_KEPT_EXPECTATIONS:])
        return self._expected[key]

    def expectation_for(self, case: Case, values: Arguments) -> Expectation:
        """What is right for these arguments, each in memory of its own."""
        if self.subject.reference is None:
            return self._own_results(values)
        try:
            return expect(self.subject, values, _REFERENCE_OPS_IF_GROWN if case.grown else math.inf)
        except _emulator.OverBudget:
            raise NotRun("the reference takes too long") from None
        except (MemoryError, torch.OutOfMemoryError):
            raise NotRun("too large for this device's memory") from None
        except Exception as error:
            raise Invalid(in_a_line(error)) from None

    def _own_results(self, values: Arguments) -> Expectation:
        """With no reference, a kernel is compared with itself on the tensors as they were given."""
        call = self.admitted(KernelCall(self.target, values, {}))
        call.poison = 0  # Unlike any later call's, so that what is left unwritten differs.
        before = _random_state(self.target.device)
        outcome = self.run(call, undefined_is_nan=False)
        draws = not torch.equal(before, _random_state(self.target.device))
        is_random = draws or self.subject.is_tagged_random
        return RoughExpectation(self.subject, values, copies_of(outcome.on_host), is_random)

    def call_for(self, case: Case, values: Arguments) -> KernelCall:
        layouts = self.maker.layouts(case, values)
        return KernelCall(self.target, values, layouts, case.digest, case.config_number)

    def admitted(self, call: KernelCall, prepare: bool = False) -> KernelCall:
        """The call itself, if it meets the user's conditions and the kernel does not decline it."""
        if not self.maker.assumptions.admit(call.arguments):
            raise Invalid("it is outside what was assumed")
        try:
            reason = self.target.declines(call.arguments, prepare=prepare)
        except Exception as error:
            raise self.target.explained(error) from error
        if reason is not None:
            raise NotRun(reason)
        return call

    def run(self, call: KernelCall, undefined_is_nan: bool = True) -> Outcome:
        """Call the kernel and note its hazards, without looking at its results."""
        self.observed.has_called = True
        try:
            return call.run(self.budget, undefined_is_nan)
        finally:
            if (session := self.target.session) is not None:
                self.observed.hazards += map(from_hazard, session.gpu.hazards)
                self.observed.hazards += self._tf32_dots(call.arguments, session.runs)
                self.observed.effort = self.observed.effort or effort_in(session)

    def run_aside(self, case: Case, values: Arguments) -> Outcome:
        """For a check that needs a call at another size. A fault in it is left to that case."""
        try:
            return self.run(self.admitted(KernelCall(self.target, values, {})))
        except Failed:
            self.observed.suspects.append(case.but(check=None, along=None))
            raise

    def run_and_judge(self, case: Case, call: KernelCall) -> Outcome:
        """Call the kernel, then judge its values, and then their aliasing and strides."""
        values, expected = self.expect(case)
        try:
            outcome = self.run(call)
        except Failed as failure:
            if failure.fault.raised is not None and case.layouts:
                self._require_reference_takes_layout(case, values)
            raise
        try:
            self.judge(case, outcome.on_host, call.poison)
        except Failed as failure:
            raise Failed(self._diagnosed(case, _with_store(failure.fault, outcome))) from None
        for fault in contract_faults(self.subject, call.arguments, outcome, expected):
            raise Failed(fault)
        return outcome

    def judge(self, case: Case, results: Results, poison: int | None = None) -> None:
        """Judge the values of results that are on the CPU."""
        values, expected = self.expect(case)
        kinds = [kind for _, kind in case.values]
        is_ordinary = all(kind in ORDINARY for kind in kinds)
        is_ordinary &= all(layout != "broadcast" for _, layout in case.layouts)
        criteria = Criteria(is_ordinary, poison=poison)
        specials = set(map(special_in, kinds)) - {None}
        if ABYSS in kinds:  # There exp(x - logsumexp(x)) is right to give any number but these.
            numbers = {name: each.double() for name, each in tensors_of(results).items()}
            judged = {name: ~each.isfinite() | (each == 0) for name, each in numbers.items()}
            criteria = replace(criteria, judged=judged)
        if not specials or self.maker.generator.nonfinite_values() is not None:
            self.judge_against(expected, values, results, criteria)
            return
        # The op has not said that it takes NaN or infinities, so less is owed.
        clean = self.expect(case.but(values=()))[1].native
        judged = well_defined(expected.native, clean, has_nan="nan" in specials)
        self.judge_against(expected, values, results, replace(criteria, judged=judged))
        tensors = tensors_of(values)
        rows = [tensors[path] for path, _ in case.values if path in tensors]
        fault = index_out_of_range(results, expected.native, clean, rows)
        if fault is None and "nan" in specials and not expected.is_random:
            fault = self._lost_nan(values, results, expected.native, clean)
        if fault is not None:
            raise Failed(fault)

    def judge_against(
        self,
        expected: Expectation,
        values: Arguments,
        results: Results,
        criteria: Criteria = Criteria(),  # noqa: B008 (it is frozen)
    ) -> None:
        """Judge results that are on the CPU, whichever case they come from."""
        if expected.is_random:
            self.observed.notes.add(RANDOM if self.subject.reference is None else JUDGED_AS_RANDOM)
        self.observed.has_compared |= expected.has_values
        if (fault := self._judge_allowing_tf32(values, expected, results, criteria)) is not None:
            raise Failed(fault)

    def _judge_allowing_tf32(
        self, values: Arguments, expected: Expectation, results: Results, criteria: Criteria
    ) -> Fault | None:
        """On a CPU products are exact. On a GPU they may be tf32, which is only a hazard."""
        fault, device = expected.judge(results, criteria), self.target.device
        if fault is None or not self.target.is_on_jobs_gpu or not self._is_float32(values):
            return fault
        is_known = any(hazard.kind == Kind.TF32 for hazard in self.observed.hazards)
        if not is_known and not _emulator.is_real_gpu(device):
            return fault
        if expected.judge(results, replace(criteria, allows_tf32=True)) is not None:
            return fault
        if not is_known:
            message = f"float32 results are only as exact as tf32 products: {fault.message}"
            self.observed.hazards.append(Fault(Kind.TF32, message))
        return None

    def _lost_nan(
        self, values: Arguments, results: Results, native: Results, clean: Results
    ) -> Fault | None:
        tensors = tensors_of(values)
        for path in self.maker.read_floats(values):
            is_nan = tensors[path].float().isnan()
            tensors[path] = refilled(tensors[path], is_nan, self.maker.seed, scale=8)
        try:
            moved = self.subject.reference_results(replaced(values, tensors))
        except Exception:
            return None
        return lost_nan(results, native, clean, moved)

    def _is_float32(self, arguments: Arguments) -> bool:
        first = self.maker.read_floats(arguments)[:1]
        return any(tensors_of(arguments)[path].dtype == torch.float32 for path in first)

    def _tf32_dots(self, arguments: Arguments, runs: list[_emulator.KernelRun]) -> Iterator[Fault]:
        for kernel in dict.fromkeys(run.kernel for run in runs):
            if not self._is_float32(arguments):
                return
            for line in kernel.tf32_dots:
                where = spell_place(line.file, line.line)
                message = (
                    "tl.dot cuts float32 operands to tf32, which has 10 fraction bits; "
                    f'input_precision="ieee" keeps them ({kernel.name}, {where})'
                )
                yield Fault(Kind.TF32, message, where)

    def _require_reference_takes_layout(self, case: Case, values: Arguments) -> None:
        """A kernel may raise for a layout for which the reference raises too."""
        if self.subject.op is None:
            return
        tensors = tensors_of(copies_of(values))
        try:
            for path, layout in self.maker.layouts(case, values).items():
                tensors[path] = place(tensors[path], layout, 0, torch.device("cpu")).tensor
            with torch.no_grad():
                self.subject.run_reference(replaced(values, tensors))
        except Exception as error:
            raise Invalid(in_a_line(error)) from None

    def _diagnosed(self, case: Case, fault: Fault) -> Fault:
        """Run again with other contents in what is undefined, to see whether that was the cause."""
        is_undefined = any(each.kind == Kind.UNDEFINED_VALUE for each in self.observed.hazards)
        is_unwritten = fault.kind == Kind.UNWRITTEN_OUTPUT
        if not (is_undefined or is_unwritten) or case.check == Check.STATE:
            return fault
        values, _ = self.expect(case)
        layouts = self.maker.layouts(case, values)
        again = KernelCall(self.target, values, layouts, case.digest ^ 1, case.config_number)
        try:
            outcome = again.run(self.budget, undefined_is_nan=False)
        except (Failed, NotRun):
            return fault
        try:
            self.judge(case, outcome.on_host, again.poison)
        except Failed as failure:
            if is_unwritten and failure.fault.kind != Kind.UNWRITTEN_OUTPUT:
                return _with_store(failure.fault, outcome)  # It only looked like the poison.
            return fault
        if not is_undefined:
            return fault
        message = f"{fault.message}; {_UNDEFINED}, or it reads memory that it never wrote"
        return replace(fault, kind=Kind.UNDEFINED_VALUES, message=message)


def _with_store(fault: Fault, outcome: Outcome) -> Fault:
    """With the source line that stored the wrong element, if the emulator saw it."""
    store = None if fault.element is None else outcome.store_of(*fault.element)
    if store is None or fault.kind == Kind.UNWRITTEN_OUTPUT:
        return fault
    kernel, where = store
    return replace(fault, message=f"{fault.message}; {kernel} stored it at {where}", place=where)


def _random_state(device: torch.device) -> torch.Tensor:
    """A launcher may draw its seed on the host."""
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *on_gpu])
