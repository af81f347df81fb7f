"""The conclusion and the details of a report, in words.

Names and messages are the user's, so each line is made `plain`.
"""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from opstrata.harness.text import counted, listed, plain
from opstrata.verify._assumptions import Premise, parse_assumptions, phrased, spelled
from opstrata.verify._findings import JUDGED_AS_RANDOM, NOT_TRIED, RANDOM
from opstrata.verify._report.records import Finding, Result, title_of, why_not_checked

_ONLY_A_GPU = (
    "This ran on an emulator. Only a GPU can show the last bits of tensor cores and approximate "
    "math, and faults of the compiler. `opstrata compile` checks that a kernel builds."
)
# The inputs on which a kernel is right, if it assumes these.
_RIGHT_ON = {
    Premise.CONTIGUOUS: "contiguous",
    Premise.UNIT_STRIDE: "contiguous",
    Premise.ALIGNED: "aligned",
    Premise.FINITE: "finite",
    Premise.USUAL_INTEGERS: "usual",
}
_MOST_NAMED = 3


def by_kernel(results: Iterable[Result]) -> dict[tuple[str, str], list[Result]]:
    grouped: dict[tuple[str, str], list[Result]] = {}
    for each in results:
        grouped.setdefault((each.op, each.kernel), []).append(each)
    return grouped


def is_not_checked(results: Sequence[Result]) -> bool:
    """For one kernel's results. It may decline a whole dtype, as long as it passes another."""
    if any(each.failures for each in results):
        return False
    return any(each.unchecked for each in results) or not any(each.passed for each in results)


def merged_assumptions(results: Iterable[Result]) -> list[str]:
    return spelled(parse_assumptions([word for each in results for word in each.assumes]).named)


def conclusion(results: Sequence[Result]) -> str:
    """One line for one kernel's results."""
    first = results[0]
    clauses = list(_verdict(results))
    if first.assumed:
        clauses.append(f"it was allowed to assume {phrased(first.assumed)}")
    if refusals := list(dict.fromkeys(text for each in results for text in each.refuses)):
        clauses.append(f"refuses {_some_of(refusals)}")
    ran = [each for each in results if each.passed]
    if ran and all(each.launched_nothing for each in ran):
        clauses.append("it launched no Triton kernel, so only its torch code was checked")
    if hazards := list(dict.fromkeys(hazard.kind for each in results for hazard in each.hazards)):
        clauses.append(f"{'hazard' if len(hazards) == 1 else 'hazards'}: {', '.join(hazards)}")
    return plain(f"{title_of(first.op, first.kernel)}: {'; '.join(clauses)}")


def _verdict(results: Sequence[Result]) -> Iterator[str]:
    if is_not_checked(results):
        yield f"NOT CHECKED: {why_not_checked(results)}"
        return
    bugs: dict[str, str] = {}
    for failure in (failure for each in results for failure in each.failures):
        if not failure.assumes:
            bugs.setdefault(failure.kind, f"{failure.kind} at {failure.case}")
    assumes, has_reference = merged_assumptions(results), results[0].has_reference
    is_random = any(RANDOM in each.notes for each in results)
    right = "right" if has_reference and not is_random else "no fault"
    if bugs:
        yield f"FAILS: {_some_of(list(bugs.values()))}"
    elif assumes:
        yield f"{right} on {_inputs_meeting(assumes)}"
    else:
        yield f"{right} in {counted(sum(each.passed for each in results), 'case')}"
    if assumes:
        yield f"{'also ' if bugs else ''}assumes {phrased(assumes)}"
    if unchecked := [reason for each in results for reason in each.unchecked]:
        yield f"some cases were NOT CHECKED: {unchecked[0]}"
    if is_random:
        yield RANDOM
    elif not has_reference:
        yield "it has no reference, so its values were compared only with its own"
    if any(JUDGED_AS_RANDOM in each.notes for each in results):
        yield JUDGED_AS_RANDOM
    ran = [each for each in results if each.passed or each.failures]
    for text in ran[0].notes if ran else ():  # Another format may have tried it.
        if text.startswith(NOT_TRIED) and all(text in each.notes for each in ran):
            yield text


def _inputs_meeting(assumes: Sequence[str]) -> str:
    premises = [each.premise for each in parse_assumptions(assumes).named]
    adjectives = dict.fromkeys(_RIGHT_ON[each] for each in premises if each in _RIGHT_ON)
    inputs = f"{', '.join(adjectives)} inputs".lstrip()
    if Premise.COLUMN_MAJOR in premises:
        return f"{inputs} that are laid out as given"
    return inputs if adjectives else "inputs of fewer than 2^31 elements"


def _some_of(items: Sequence[str]) -> str:
    shown = list(items[:_MOST_NAMED])
    if len(items) > _MOST_NAMED:
        shown.append(f"{len(items) - _MOST_NAMED} more")
    return ", and ".join(shown) if len(shown) == 2 else listed(shown)


def overview(results: Iterable[Result]) -> str:
    """For each kernel its conclusion, and then a line for each of its results."""
    lines = []
    for own in by_kernel(results).values():
        lines += [conclusion(own), *(f"  {each}" for each in own)]
    return "\n".join(lines)


def details(results: Sequence[Result]) -> str:
    """The failures, the hazards, the notes and the tally, each after an empty line."""
    # One bug fails every dtype alike, and once is enough to read.
    failures: dict[object, list[Finding]] = {}
    hazards: dict[object, Finding] = {}
    for each in results:
        for failure in each.failures:
            premises = frozenset(word.partition(":")[0] for word in failure.assumes)
            failures.setdefault((each.op, each.kernel, failure.kind, premises), []).append(failure)
        for hazard in each.hazards:
            if (each.op, each.kernel, hazard.kind, frozenset()) not in failures:
                hazards.setdefault((each.op, each.kernel, hazard.kind, hazard.place), hazard)
    blocks = [
        str(failure)
        for alike in failures.values()
        for failure in alike
        if failure.dtype == alike[0].dtype
    ]
    remarks = [
        plain(f"{title_of(each.op, each.kernel)}: hazard: {each.kind}: {each.message}")
        for each in hazards.values()
    ]
    remarks += _notes(results)
    if any(each.interpreted for each in results):
        remarks += textwrap.wrap(_ONLY_A_GPU, 100)
    if remarks:
        blocks.append("\n".join(remarks))
    return "\n" + "\n\n".join([*blocks, _tally(results)])


def _notes(results: Sequence[Result]) -> Iterator[str]:
    for (op, kernel), own in by_kernel(results).items():
        notes = list(dict.fromkeys(text for each in own for text in each.notes))
        notes = [text for text in notes if not text.startswith(NOT_TRIED)]
        not_run: dict[str, int] = {}
        for each in own:
            if not each.passed and not each.failures:
                continue
            for reason, count in each.declined.items():
                not_run[reason] = not_run.get(reason, 0) + count
        notes += [f"{count} not run: {reason}" for reason, count in not_run.items()]
        if assumes := merged_assumptions(own):
            accepted = [word for word in own[0].assumed if not word.endswith("()")] + assumes
            notes.append(f"to accept what it assumes, pass assume={accepted!r}")
        yield from (plain(f"{title_of(op, kernel)}: {text}") for text in notes)


def _tally(results: Sequence[Result]) -> str:
    counts = {"passed": 0, "failed": 0, "not checked": 0}
    for own in by_kernel(results).values():
        if any(each.failures for each in own):
            counts["failed"] += 1
        else:
            counts["not checked" if is_not_checked(own) else "passed"] += 1
    parts = [f"{count} {word}" for word, count in counts.items() if count]
    return f"Kernels: {', '.join(parts) or 'none'}"
