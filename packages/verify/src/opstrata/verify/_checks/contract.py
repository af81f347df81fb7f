"""What a kernel's results owe torch beyond their values: no aliasing, and the fake's layout."""

from collections.abc import Iterator

from torch import Tensor

from opstrata.core.internal import breaches
from opstrata.harness.nesting import Arguments, tensors_of
from opstrata.verify._checks.call import Outcome
from opstrata.verify._findings import Fault
from opstrata.verify._oracle.compare import as_fault, mismatch
from opstrata.verify._oracle.rough import Expectation
from opstrata.verify._subject import Subject


def contract_faults(
    subject: Subject, arguments: Arguments, outcome: Outcome, expected: Expectation
) -> Iterator[Fault]:
    """For a call whose shapes and values have been found right."""
    inputs = tensors_of(arguments)
    outputs = {
        n: t for n, t in tensors_of(outcome.results).items() if n not in inputs and t.numel()
    }
    if subject.function is not None:
        yield from _unexpected_aliases(subject, outputs, inputs, expected)
        return
    if subject.op is not None:
        outputs = {
            name: output
            for name, output in outputs.items()
            if not _is_copied_by_op(subject, name, output, inputs, expected)
        }
    if not subject.returns_views:
        others = dict(inputs)
        for name, output in outputs.items():
            yield from (as_fault(breach, name) for breach in breaches.aliases(output, others))
            others[name] = output
    yield from _unlike_the_fake(subject, arguments, outputs, outcome, expected)


def _unexpected_aliases(
    subject: Subject, outputs: dict[str, Tensor], inputs: dict[str, Tensor], expected: Expectation
) -> Iterator[Fault]:
    """A plain function may return a view of an input that it writes, or if its reference does."""
    if subject.reference is None:
        return
    kept = {path: tensor for path, tensor in inputs.items() if not subject.writes(path)}
    for name, output in outputs.items():
        if not any(breaches.aliases(expected.native[name], tensors_of(expected.arguments))):
            yield from (as_fault(breach, name) for breach in breaches.aliases(output, kept))


def _is_copied_by_op(
    subject: Subject, name: str, output: Tensor, inputs: dict[str, Tensor], expected: Expectation
) -> bool:
    """An op copies an input that is returned as it is, if mutated or if the reference does so."""
    is_passed_on = any(expected.native[name] is t for t in tensors_of(expected.arguments).values())
    return any(
        output is tensor and (is_passed_on or subject.writes(path))
        for path, tensor in inputs.items()
    )


def _unlike_the_fake(
    subject: Subject,
    arguments: Arguments,
    outputs: dict[str, Tensor],
    outcome: Outcome,
    expected: Expectation,
) -> Iterator[Fault]:
    inputs = list(tensors_of(arguments).values())
    fakes = subject.faked(arguments) if subject.has_own_fake else None
    if fakes is not None:
        if fault := mismatch(tensors_of(outcome.results), tensors_of(fakes), "its fake"):
            yield fault
    elif subject.op is None:
        return
    device = next((each.device for each in inputs if not each.is_cpu), None)
    for name, output in outputs.items():
        if fakes is None and device is not None:
            yield from (
                as_fault(breach, name)
                for breach in breaches.differences(output, output.to(device), "its fake")
            )
        fake = output.new_empty(output.shape, device="meta") if fakes is None else fakes[name]
        # Plain torch code takes on its inputs' layout, and the op makes that contiguous.
        is_inherited = not outcome.fresh.made(output) and (
            not all(each.is_contiguous() for each in inputs)
            or not any(breaches.wrong_strides(output, expected.native[name]))
        )
        if subject.op is None or not fake.is_contiguous() or not is_inherited:
            yield from (as_fault(breach, name) for breach in breaches.wrong_strides(output, fake))
