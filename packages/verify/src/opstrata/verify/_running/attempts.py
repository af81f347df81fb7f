"""Try single cases, and notice when one has broken the process for all that follow."""

from collections.abc import Generator
from dataclasses import replace

import torch

from opstrata.harness.errors import in_a_line
from opstrata.harness.nesting import Arguments
from opstrata.verify._checks.checker import check_case
from opstrata.verify._checks.trial import Trial
from opstrata.verify._findings import Failed, Fault, Invalid, Kind, NotChecked, NotRun, TooLarge
from opstrata.verify._inputs.case import Case, Check
from opstrata.verify._running.events import Event, Finished, Started
from opstrata.verify._running.job import Job

# In lanes, the emulator's unit of work. Only the first format goes all the way up.
_BUDGET_IF_ASKED_FOR = 30_000_000_000
_BUDGET = 3_000_000_000
_BUDGET_IF_GROWN = (600_000_000, 300_000_000)


class Crashed(Exception):
    """Nothing more can run in this process. `event` is the failure of the case that is to blame."""

    def __init__(self, event: Finished) -> None:
        super().__init__(str(event.fault))
        self.event = event


class Attempts:
    """Runs cases of one variant, whose number is `variant`.

    Attributes:
        done: How many of the planned cases are finished, for the sake of progress.
        planned: How many there are.
    """

    def __init__(self, job: Job, variant: int, trial: Trial) -> None:
        self.done = self.planned = 0
        self._job, self._variant, self._trial = job, variant, trial
        self._is_asked_for = job.case is not None or bool(job.calls)
        self._known_good: Arguments | None = None  # A call that the reference has taken.
        self._suspect: Finished | None = None  # The latest call since all was known to be well.

    def attempt(self, case: Case) -> Generator[Event, None, Finished]:
        """Yields that it has started, and returns how it ended. Raises Crashed."""
        kernel, trial = self._job.kernel, self._trial
        is_prepared = kernel is not None and kernel.prepare is not None and case.is_worth_preparing
        may_compile = case.check == Check.COMPILED or is_prepared or bool(self._job.calls)
        complexity = case.intricacy, sum(size for _, size in case.sizes)
        yield Started(self._variant, str(case), complexity, may_compile, self.done, self.planned)

        event, is_invalid = Finished(self._variant, str(case)), False
        try:
            check_case(trial, case, self._budget(case))
        except Failed as failure:
            event = replace(event, fault=self._with_config(failure.fault))
        except NotRun as reason:
            event = replace(
                event,
                skip_reason=str(reason),
                is_unchecked=isinstance(reason, NotChecked),
                is_too_large=isinstance(reason, TooLarge),
            )
        except Invalid as reason:
            is_invalid = True
            event = replace(event, skip_reason=f"it is no valid call ({reason})")
            event = replace(event, counts=self._is_asked_for)
        except Exception as error:
            # After an error on a GPU, the verifier's own work there fails too.
            self._suspect = self._observed(case, event)
            self.require_health(error)
            raise
        event = self._observed(case, event)
        if trial.observed.has_called:
            self._suspect = event
        if self._known_good is None and event.passed and trial.subject.reference is not None:
            self._known_good = trial.expect(case)[0]
        is_error = event.fault is not None and event.fault.kind == Kind.ERROR
        if is_invalid or is_error or (not event.passed and trial.target.device.type != "cpu"):
            self.require_health()
        return event

    def _with_config(self, fault: Fault) -> Fault:
        session = self._trial.target.session
        chosen = [] if session is None else [each for each, count in session.configs if count > 1]
        if not chosen:
            return fault
        return replace(fault, message=f"{fault.message}; the autotuner's config was {chosen[-1]}")

    def _observed(self, case: Case, event: Finished) -> Finished:
        target, observed = self._trial.target, self._trial.observed
        is_empty = any(size == 0 for _, size in case.sizes)
        is_hard = is_empty or case.deviations > 0
        return replace(
            event,
            is_empty=is_empty and not self._is_asked_for,
            # One hard case may define no value, and its script must still pass once it is mended.
            has_compared=observed.has_compared or (self._is_asked_for and is_hard),
            effort=observed.effort,
            suspects=tuple(observed.suspects),
            complexity=(case.intricacy, observed.elements),
            arguments=observed.arguments,
            ran_on=target.ran_on,
            is_emulated=target.is_emulated,
            has_launched=target.has_launched if target.is_for_gpu else None,
            hazards=tuple(dict.fromkeys(observed.hazards)),
            notes=frozenset(observed.notes),
        )

    def _budget(self, case: Case) -> int:
        if self._is_asked_for:
            return _BUDGET_IF_ASKED_FOR
        return _BUDGET if case.grown is None else _BUDGET_IF_GROWN[min(self._variant, 1)]

    def trust(self, call: Arguments) -> None:
        """The reference has taken this call, so if it ever fails to, something has broken."""
        if self._trial.subject.reference is not None:
            self._known_good = call

    def require_health(self, seen: Exception | None = None) -> None:
        """An error on a GPU is sticky: all that follows fails, and would pass for invalid.

        Raises:
            Crashed: If the device or the reference has stopped working since a kernel's call.
        """
        suspect, self._suspect = self._suspect, None
        if suspect is None:
            return
        error = device_error(self._trial.target.device) or self._reference_error()
        if error is None:
            return
        first = suspect.fault.message if suspect.fault else in_a_line(seen or error)
        message = f"{first}; after this call nothing more could run in the process"
        crash = Fault(Kind.CRASH, message)
        raise Crashed(replace(suspect, fault=crash, skip_reason=None, counts=True, is_fatal=True))

    def _reference_error(self) -> Exception | None:
        try:
            if self._known_good is not None:
                self._trial.subject.reference_results(self._known_good)
        except Exception as error:
            return error
        return None


def device_error(device: torch.device) -> Exception | None:
    """The error that every call on this GPU now gives, be it CUDA's or HIP's."""
    try:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
            torch.zeros(1, device=device).item()
    except RuntimeError as error:
        return error
    return None
