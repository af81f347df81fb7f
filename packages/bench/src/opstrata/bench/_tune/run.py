"""Verify the candidates, time them, and write the profile."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from opstrata.bench._results.records import CaseResult, Row
from opstrata.bench._results.results import Results
from opstrata.bench._timing.benchmark import ShowProgress
from opstrata.bench._timing.measure import Lineup, measure
from opstrata.bench._timing.ranks import Ranks
from opstrata.bench._tune.decide import Decision, RuleFormat, decide, fallbacks
from opstrata.bench._tune.journal import Journal, code_digest
from opstrata.bench._tune.launch_settings import BetterSettings, search_settings
from opstrata.bench._tune.screening import NOT_CHECKED, Candidate
from opstrata.bench._workloads.cases import count_tokens
from opstrata.bench._workloads.plan import TimingPlan
from opstrata.harness import files, machine
from opstrata.harness.calls.case import TimedCase
from opstrata.harness.errors import UsageError
from opstrata.harness.text import counted, dtype_name
from opstrata.verify.internal import is_emulated_gpu


class MachineBusyError(Exception):
    """Some cases have no times to decide by."""


@dataclass(frozen=True)
class Tuning:
    """What a run decided and measured, and how many of its cases an earlier run had `resumed`."""

    decisions: list[Decision]
    settings: list[BetterSettings]
    results: Results
    resumed: int


def tune(
    make_plan: Callable[[], TimingPlan], profile: Path, ranks: Ranks, progress: ShowProgress = iter
) -> Tuning:
    """Rank 0 writes `profile`. An interrupted run leaves a journal, which the next one takes up.

    `make_plan` is called in child processes too, so it must be able to be pickled.
    """
    if is_emulated_gpu(ranks.device):
        raise UsageError("an emulated GPU has no times to tune by; use a real one, or --device cpu")
    plan = make_plan()
    ranks.require_same("their cases", [str(case) for case in plan.cases])
    journal = Journal(profile, ranks)
    digests = {op: code_digest(op) for op in {case.op for case in plan.cases}}

    def key(case: TimedCase) -> str:
        return f"{case} {digests[case.op]}"

    def verdict(case: TimedCase, kernel: str) -> str:
        name = f"{case.op.name} {kernel} {dtype_name(case.dtype)} {digests[case.op]}"
        if name not in journal.verdicts:
            alike = [
                at
                for at, each in enumerate(plan.cases)
                if (each.op, each.dtype) == (case.op, case.dtype)
            ]
            candidate = Candidate(make_plan, tuple(alike), kernel, ranks.device)
            with torch.inference_mode(False):
                journal.verdicts[name] = candidate.objection(case)
        return journal.verdicts[name]

    todo = [case for case in plan.cases if key(case) not in journal.cases]
    for case in progress(ranks.share(todo)):
        result = _measure(case, ranks.device, verdict)
        if not result.was_busy:
            journal.cases[key(case)] = result
        journal.save()
    done = {name: result for own in ranks.gather(journal.cases) for name, result in own.items()}
    if missing := sum(key(case) not in done for case in plan.cases):
        raise MachineBusyError(
            f"The machine was too busy to time {counted(missing, 'case')}, so no profile was "
            "written. The others are kept; run the same command again when it is idle."
        )
    results = [replace(done[key(case)], count=case.count) for case in plan.cases]
    formats = [_format(case, ranks.device) for case in plan.cases]
    decisions = decide(zip(formats, results, strict=True))
    settings = search_settings(list(zip(plan.cases, results, strict=True)), ranks)

    hardware = machine.hardware(ranks.device)
    if ranks.rank == 0:
        rules = [decision.as_rule() for decision in decisions if decision.kernel is not None]
        rules += fallbacks(zip(formats, results, strict=True))
        contents: dict[str, object] = {"hardware": hardware, "rules": rules}
        if settings:
            contents["launch_settings"] = {each.table: each.settings for each in settings}
        files.save(profile, "profile", contents)
    ranks.gather(None)  # No journal goes before the profile is safe.
    journal.discard()
    measured = Results(tuple(results), hardware, machine.versions(), tuple(plan.notes))
    return Tuning(decisions, settings, measured, len(plan.cases) - len(todo))


def _measure(
    case: TimedCase, device: torch.device, verdict: Callable[[TimedCase, str], str]
) -> CaseResult:
    def veto(kernel: str) -> Row | None:
        if not (reason := verdict(case, kernel)):
            return None
        status: Literal["skipped", "wrong"] = "wrong"
        if reason.startswith(NOT_CHECKED):
            status = "skipped"
        return Row(kernel, "kernel", status, reason)

    lineup = Lineup(list(case.op.kernels), baselines=False, estimates=False, veto=veto)
    result = measure(case, device, lineup)
    # Gains are over the default, which is one of the kernels that need no preparing.
    defaults = [row for row in result.rows if case.op.kernels[row.name].prepare is None]
    if all(row.timing is None for row in defaults):
        reasons = "; ".join(f"{row.name}: {row.note}" for row in defaults)
        raise UsageError(f"{case}: no kernel could be timed ({reasons})")
    return result


def _format(case: TimedCase, device: torch.device) -> RuleFormat:
    arguments = case.outline[0] if case.outline else case.arguments(device)
    dtypes = [(name, dtype_name(a.dtype)) for name, a in arguments.items() if isinstance(a, Tensor)]
    counted = count_tokens(case, arguments)
    return RuleFormat(case.op, tuple(dtypes), counted.argument, counted.row_dims)
