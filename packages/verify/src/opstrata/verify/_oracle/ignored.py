"""Find the elements of a call's floats that the reference ignores, such as unused cache slots.

The tape is replayed under autograd, and a gradient of NaN is sent back from the results. Arithmetic
passes NaN on, even through a factor of zero, while indexing and `where` give what they do not pick
a gradient of exactly zero. So an element whose gradient is a number reaches no result.
"""

import math

import torch
from torch import Tensor

from opstrata.harness.nesting import Arguments, replaced, tensors_of
from opstrata.harness.tensors import bits, copies_of, is_number_type, with_nan
from opstrata.verify._oracle import aten
from opstrata.verify._oracle.replay import run_step
from opstrata.verify._oracle.tape import Step, Tape
from opstrata.verify._subject import Subject

_MOST_STEPS = 20_000


def ignored_elements(subject: Subject, arguments: Arguments) -> dict[str, Tensor]:
    """By path, where NaN leaves the reference's results as they are. No mask is all false."""
    copies, tape = copies_of(arguments), Tape(_MOST_STEPS)
    results = tensors_of(tape.record(lambda: subject.run_reference(copies)))
    if tape.draws:
        return {}
    inputs = {p: t for p, t in tensors_of(arguments).items() if is_number_type(t.dtype)}
    # What an in-place op leaves as it was does not count as a result.
    counted = {}
    for path, result in results.items():
        if path in inputs and result.shape == inputs[path].shape:
            counted[path] = bits(result) != bits(inputs[path])
        else:
            counted[path] = torch.ones(result.shape, dtype=torch.bool)
    try:
        gradients = _nan_gradients(tape, results, counted)
    except (RuntimeError, NotImplementedError):  # An op has no derivative.
        return {}

    found = {}
    for path, tensor in inputs.items():
        slot = tape.slot_of(tensors_of(copies)[path])
        gradient = None if slot is None else gradients.get(slot.number)
        mask = torch.ones(tensor.shape, dtype=torch.bool) if gradient is None else gradient == 0
        if mask.any() and 0 not in tensor.stride():
            if _changes_nothing(subject, arguments, path, mask, results):
                found[path] = mask
    return found


def _nan_gradients(
    tape: Tape, results: dict[str, Tensor], counted: dict[str, Tensor]
) -> dict[int, Tensor | None]:
    """For each float leaf of the tape, by its slot's number."""
    sources = {
        number: leaf.detach().requires_grad_()
        for number, leaf in tape.leaves.items()
        if leaf.dtype == torch.float64
    }
    ends: list[tuple[Tensor, Tensor]] = []  # Each value that matters, and which of its elements.
    # Saving copies lets a later step write over what an earlier one needs for its gradient.
    saving_copies = torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), _same)
    with torch.enable_grad(), saving_copies:
        values = tape.starting_values() | {n: source.clone() for n, source in sources.items()}
        for step in tape.steps:
            if _looks_at_every_element(step):
                ends += [(values[slot.number].clone(), torch.tensor(True)) for slot in step.inputs]
            run_step(step, values)
    for path, result in results.items():
        if (slot := tape.slot_of(result)) is not None and is_number_type(result.dtype):
            ends.append((values[slot.number], counted[path]))
    ends = [(value, mask) for value, mask in ends if value.requires_grad]
    if not ends:
        return {}
    with torch.enable_grad():
        total = sum(
            (value * torch.zeros_like(value).masked_fill_(mask, math.nan)).sum()
            for value, mask in ends
        )
    assert isinstance(total, Tensor)
    gradients = torch.autograd.grad(total, list(sources.values()), allow_unused=True)
    return dict(zip(sources, gradients, strict=True))


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _looks_at_every_element(step: Step) -> bool:
    """Whether its result depends on elements to which its gradient is zero, or has no gradient."""
    if aten.reads_only_shapes(step.name):
        return False
    if step.name in aten.CHOICES or step.name == "detach" or step.reinterprets:
        return True
    return not any(is_number_type(slot.dtype) for slot in step.outputs)


def _changes_nothing(
    subject: Subject, arguments: Arguments, path: str, mask: Tensor, results: dict[str, Tensor]
) -> bool:
    """The proof: run the reference with NaN there. NaN may stay where it was put."""
    with_nans = replaced(arguments, {path: with_nan(tensors_of(arguments)[path], mask)})
    try:
        new = tensors_of(subject.reference_results(with_nans))
    except Exception:
        return False
    for name, old in results.items():
        if new[name].shape != old.shape:
            return False
        is_same = bits(new[name]) == bits(old)
        if name == path:
            is_same |= mask & (bits(old) == bits(tensors_of(arguments)[path]))
        if not is_same.all():
            return False
    return True
