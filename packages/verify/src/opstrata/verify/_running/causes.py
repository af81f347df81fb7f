"""Tell a failure that only shows an assumption, or a refusal, from one that shows a bug."""

from collections.abc import Callable, Generator
from dataclasses import replace

from opstrata.harness.nesting import Arguments, tensors_of
from opstrata.verify._assumptions import Assumption, Assumptions, Premise
from opstrata.verify._findings import Kind, Raised
from opstrata.verify._inputs.case import ALL, Case
from opstrata.verify._inputs.integers import INTEGER_KINDS
from opstrata.verify._inputs.layouts import is_permitted, premise_broken_by, suits
from opstrata.verify._inputs.maker import CallMaker
from opstrata.verify._inputs.numbers import NUMBER_KINDS
from opstrata.verify._inputs.values import STALE, special_in
from opstrata.verify._planning.options import LAUNCH_SETTING
from opstrata.verify._running.events import Event, Finished

_OF_INTEGERS = (*INTEGER_KINDS, *NUMBER_KINDS)
_LEAST_DOT = 16  # tl.dot takes no smaller size, and no model has one.

Passes = Callable[[Case], Generator[Event, None, bool]]


def with_cause(
    case: Case, event: Finished, maker: CallMaker, passes: Passes
) -> Generator[Event, None, Finished]:
    """The failure with its assumptions filled in, or the refusal that it turns out to be.

    `passes` runs a simpler case. If that passes, what was left out of it is the cause.
    """
    assert event.fault is not None
    fault, subject = event.fault, maker.subject
    if fault.kind == Kind.CHANGED_INPUT and subject.function and subject.reference:
        fault = replace(
            fault, message=f"{fault.message}; an output must be written by the reference too"
        )
    event = replace(event, fault=fault, is_explained=True)
    if fault.is_past_int32:
        return replace(event, assumptions=(Assumption(Premise.INT32_OFFSETS),))

    if case.layouts and (yield from passes(case.but(layouts=()))):
        blamed = yield from _layouts_to_blame(case, maker, passes, has_raised=bool(fault.raised))
        event = replace(event, assumptions=blamed)
        if fault.raised is not None and subject.op is None:
            return _refused(event, "it refuses the layout")
        if fault.raised == Raised.ON_PURPOSE:
            message = f"{fault.message}; an op's kernel must decline such a call with when="
            return replace(event, fault=replace(fault, kind=Kind.REFUSED_LAYOUT, message=message))
        return event
    does_not_build = fault.raised is not None or fault.kind == Kind.LAUNCH_LIMIT
    if (
        does_not_build
        and subject.op is None
        and any(LAUNCH_SETTING.search(n) for n, _ in case.options)
    ):
        others = tuple(pair for pair in case.options if not LAUNCH_SETTING.search(pair[0]))
        if (yield from passes(case.but(options=others))):
            return _refused(event, "it does not take that setting")
    if case.rank and fault.raised is not None:
        return replace(_refused(event, f"raises for a {case.rank} input"), is_refused=False)
    if fault.raised is not None and (yield from _is_refusal(case, fault.raised, maker, passes)):
        return _refused(event, "it refuses the call")

    nonfinite = _nonfinite_values(case, maker)
    finite = case.but(values=tuple(pair for pair in case.values if pair not in nonfinite))
    if nonfinite and (yield from passes(finite)):
        paths = [None if path == ALL else path for path, _ in nonfinite]
        return replace(event, assumptions=tuple(Assumption(Premise.FINITE, p) for p in paths))
    numbers = [path for path, kind in case.values if kind in NUMBER_KINDS]
    if numbers and (yield from passes(case.but(values=()))):
        usual = tuple(Assumption(Premise.USUAL_INTEGERS, path) for path in numbers)
        return replace(event, assumptions=usual)
    if any(kind in INTEGER_KINDS for _, kind in case.values):
        return replace(event, needs_integers=(yield from passes(case.but(values=()))))
    return event


def _is_refusal(
    case: Case, raised: Raised, maker: CallMaker, passes: Passes
) -> Generator[Event, None, bool]:
    """A plain function has no `when=`, so raising is how it declines. Its example it must take."""
    if maker.subject.op is not None or case.but(check=None) == maker.standard(0):
        return False
    if raised == Raised.FOR_A_SMALL_DOT:
        return any(size < _LEAST_DOT for _, size in case.sizes)
    # With no reference to say so, a library's error is the only sign of sizes that do not fit.
    may_be_invalid = raised == Raised.BY_A_LIBRARY and maker.subject.reference is None
    if raised != Raised.ON_PURPOSE and not may_be_invalid:
        return False
    # An error that depends on the floats is the launcher finding its own results wrong.
    integers = tuple(pair for pair in case.values if pair[1] in _OF_INTEGERS)
    return integers == case.values or not (yield from passes(case.but(values=integers)))


def _refused(event: Finished, reason: str) -> Finished:
    place = "" if event.fault is None else event.fault.place
    if place:
        reason += f" (at {place})"
    return replace(event, fault=None, skip_reason=reason, is_refused=True, refused_at=place)


def _layouts_to_blame(
    case: Case, maker: CallMaker, passes: Passes, has_raised: bool
) -> Generator[Event, None, tuple[Assumption, ...]]:
    """Those of the first tensor that fails on its own, or else of all."""
    arguments = maker.make(case.but(layouts=()))
    layouts, tensors = maker.layouts(case, arguments), tensors_of(arguments)
    if len(layouts) > 1:
        for path, layout in list(layouts.items()):
            if not (yield from passes(case.but(layouts=((path, layout),)))):
                layouts = {path: layout}
                break
    if has_raised:  # To a launcher's checks, rows that are far apart are only padded.
        layouts = {path: "padded" if each == "far" else each for path, each in layouts.items()}
    premises = {path: premise_broken_by(layout, tensors[path]) for path, layout in layouts.items()}
    return tuple(
        Assumption(premise, None if premise == Premise.INT32_OFFSETS else path)
        for path, premise in premises.items()
    )


def _nonfinite_values(case: Case, maker: CallMaker) -> list[tuple[str, str]]:
    """The case's NaN and infinities, unless the generator says that the op takes them."""
    if maker.generator.nonfinite_values() is not None:
        return []
    indices = maker.roles(case).ranges if any(kind == STALE for _, kind in case.values) else ()
    return [
        (path, kind)
        for path, kind in case.values
        if special_in(kind) or (kind == STALE and path not in indices)
    ]


def within(case: Case, assumptions: Assumptions, arguments: Arguments) -> Case:
    """The case less the layouts and the values that these assumptions rule out.

    `arguments` are those of any case, for the sake of their paths and ranks.
    """
    tensors, layouts, values = tensors_of(arguments), [], []
    for name, layout in case.layouts:
        paths = [p for p, t in tensors.items() if suits(layout, t)] if name == ALL else [name]
        permitted = [p for p in paths if is_permitted(layout, p, tensors[p], assumptions)]
        layouts += [(name, layout)] if permitted == paths else [(p, layout) for p in permitted]
    for name, kind in case.values:
        paths = list(tensors) if name == ALL else [name]
        floats = [path for path in paths if tensors[path].is_floating_point()]
        is_nonfinite = kind == STALE or special_in(kind) is not None
        if kind in NUMBER_KINDS and assumptions.hold(Premise.USUAL_INTEGERS, name):
            continue
        if not is_nonfinite or not any(assumptions.hold(Premise.FINITE, p) for p in floats):
            values.append((name, kind))
    return case.but(layouts=tuple(layouts), values=tuple(values))
