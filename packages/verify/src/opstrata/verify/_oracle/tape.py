"""Record the aten ops that a reference runs, so that they can be replayed in float64.

Passing float64 inputs would not do: a reference casts to float32 itself, checks dtypes, and asks
`torch.finfo` about them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from opstrata.core import registered_ops
from opstrata.harness.nesting import tensors_in
from opstrata.harness.tensors import copy_of, is_fp8, is_number_type
from opstrata.verify import _torch
from opstrata.verify._emulator import OverBudget
from opstrata.verify._oracle import aten

T = TypeVar("T")


@dataclass(frozen=True)
class Slot:
    """One tensor of the recorded run. Views of the same memory have the same `storage`."""

    number: int
    dtype: torch.dtype
    storage: int


@dataclass
class Step:
    """One op of the recorded run.

    Attributes:
        func: The aten overload.
        name: Its name in the tables of `aten`.
        operands: Its flattened arguments, with a Slot for each tensor.
        structure: How `operands` fold back into arguments, or None if they are just those.
        inputs: The slots among `operands`.
        outputs: The slots of its results.
        rounds: Whether it does arithmetic on floats.
        terms: Roughly how many values it sums for each result.
        is_stable: Whether it is a sort that keeps equal values in order.
        feeds_dot: Whether its result reaches a matrix product.
        multiplies_fp8: Whether it is a product of two tensors that come from fp8 data.
        is_final: Whether its result is only moved into an output, whose rounding is known.
    """

    func: Any
    name: str
    operands: list[Any]
    structure: Any
    inputs: list[Slot]
    outputs: list[Slot]
    rounds: bool
    terms: int
    is_stable: bool
    feeds_dot: bool = False
    multiplies_fp8: bool = False
    is_final: bool = False

    @property
    def reinterprets(self) -> bool:
        return self.func is torch.ops.aten.view.dtype

    def run(self, operands: list[Any]) -> list[Tensor]:
        """The tensors that it gives for these flattened arguments."""
        if self.structure is None:
            return tensors_in(self.func(*operands))
        args, kwargs = _torch.tree_unflatten(operands, self.structure)
        return tensors_in(self.func(*args, **kwargs))


class Tape(_torch.DispatchMode):
    """The steps of one run of a reference. More than `max_steps` raise OverBudget.

    Attributes:
        steps: The ops, in order.
        leaves: By slot number, each tensor that no step made, as it was then, widened to float64.
        draws: Whether any step draws random numbers.
        can_replay: False if it wrote to the bits of a float or to memory that inputs share.
    """

    def __init__(self, max_steps: float = math.inf) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.leaves: dict[int, Tensor] = {}
        self.draws = False
        self.can_replay = True
        self._max_steps = max_steps
        # Holding a tensor and its storage keeps their ids unique.
        self._slots: dict[tuple[int, int], tuple[Slot, object]] = {}
        self._random_storages: set[int] = set()
        self._has_read_random = False
        self._written: set[int] = set()
        self._reinterpreted: set[int] = set()

    def record(self, run: Callable[[], T]) -> T:
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), self:
            result = run()
        storages = [slot.storage for slot, _ in self._slots.values() if slot.number in self.leaves]
        if any(storages.count(each) > 1 for each in self._written):  # A replay has them apart.
            self.can_replay = False
        self._mark_fp8_products()
        self._mark_what_steps_feed()
        return result

    def slot_of(self, tensor: Tensor) -> Slot | None:
        """None for a tensor that no step touched."""
        found = self._slots.get(_identity(tensor))
        return None if found is None else found[0]

    def is_random(self, tensor: Tensor) -> bool:
        """Whether a random number went into it. A weight that was then overwritten did not."""
        return self._has_read_random or _torch.storage_id(tensor) in self._random_storages

    def is_written_through_another(self, tensor: Tensor) -> bool:
        """Whether no step touched it, but one wrote to its memory. A replay would miss that."""
        return self.slot_of(tensor) is None and _torch.storage_id(tensor) in self._written

    def is_unwritten(self, tensor: Tensor) -> bool:
        """Whether it came from `torch.empty`, and no step wrote to it."""
        storage = _torch.storage_id(tensor)
        makers = (step for step in self.steps if step.name in aten.EMPTIES)
        is_made = any(step.outputs[0].storage == storage for step in makers)
        return is_made and storage not in self._written

    def starting_values(self) -> dict[int, Tensor]:
        """The leaves, with a fresh copy of each that a replay would write to."""
        values = dict(self.leaves)
        for slot, _ in self._slots.values():
            if slot.number in values and slot.storage in self._written:
                values[slot.number] = copy_of(values[slot.number])
        return values

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (body := _body_of(func)) is not None:
            with self:
                return body(*args, **kwargs)
        if len(self.steps) >= self._max_steps:
            raise OverBudget
        name = aten.name_of(func)
        flat, structure = _flattened(args, kwargs)
        operands = [self._input(each) if isinstance(each, Tensor) else each for each in flat]
        result = func(*args, **kwargs)
        if name in aten.EMPTIES:
            result.zero_()
        tensors = tensors_in(result)
        outputs = [self._slot(tensor) for tensor in tensors]
        is_exact = (
            func.is_view or name in aten.MOVES or name in aten.CHOICES or name in aten.EMPTIES
        )
        rounds = not is_exact and any(is_number_type(slot.dtype) for slot in outputs)
        given = [each for each in flat if isinstance(each, Tensor)]
        step = Step(
            func,
            name,
            operands,
            structure,
            inputs=[each for each in operands if isinstance(each, Slot)],
            outputs=outputs,
            rounds=rounds,
            terms=_terms(func, name, given, tensors) if rounds else 0,
            is_stable=bool(kwargs.get("stable")),
        )
        self._add(step)
        if self.draws:
            self._follow_random_numbers(step, tensors)
        return result

    def _add(self, step: Step) -> None:
        self.steps.append(step)
        storages = {slot.storage for slot in step.outputs}
        if step.reinterprets:
            if any(slot.dtype.is_floating_point for slot in (*step.inputs, *step.outputs)):
                self._reinterpreted |= storages
        if _torch.schema_of(step.func).is_mutable:
            self._written |= storages
            if not storages or storages & self._reinterpreted:
                self.can_replay = False
        if torch.Tag.nondeterministic_seeded in step.func.tags:
            self.draws = True

    def _follow_random_numbers(self, step: Step, results: list[Tensor]) -> None:
        sources = step.inputs
        if step.name == "copy" and results[0].nbytes == results[0].untyped_storage().nbytes():
            self._random_storages.discard(step.outputs[0].storage)
            sources = step.inputs[1:]
        is_drawn = torch.Tag.nondeterministic_seeded in step.func.tags
        if is_drawn or any(slot.storage in self._random_storages for slot in sources):
            self._random_storages.update(slot.storage for slot in step.outputs)
            self._has_read_random |= not results

    def _input(self, tensor: Tensor) -> Slot:
        if _identity(tensor) not in self._slots:
            self.leaves[self._slot(tensor).number] = copy_of(tensor, dtype=wide(tensor.dtype))
        return self._slot(tensor)

    def _slot(self, tensor: Tensor) -> Slot:
        identity = _identity(tensor)
        if identity not in self._slots:
            slot = Slot(len(self._slots), tensor.dtype, _torch.storage_id(tensor))
            self._slots[identity] = slot, (tensor, tensor.untyped_storage())
        return self._slots[identity][0]

    def _mark_fp8_products(self) -> None:
        from_fp8: set[int] = set()
        for step in self.steps:
            holds_fp8 = [slot.storage in from_fp8 or is_fp8(slot.dtype) for slot in step.inputs]
            if step.name in aten.MATRIX_PRODUCTS:
                step.multiplies_fp8 = all(holds_fp8[-2:])
            if any(holds_fp8) and step.name not in aten.DOTS:
                from_fp8.update(slot.storage for slot in step.outputs)

    def _mark_what_steps_feed(self) -> None:
        feeds_arithmetic: set[int] = set()
        feeds_dot: set[int] = set()
        for step in reversed(self.steps):
            step.feeds_dot = any(slot.storage in feeds_dot for slot in step.outputs)
            if step.feeds_dot or step.name in aten.DOTS:
                feeds_dot.update(slot.storage for slot in step.inputs)
            step.is_final = not any(slot.storage in feeds_arithmetic for slot in step.outputs)
            if not step.is_final or not (step.name in aten.MOVES or step.func.is_view):
                feeds_arithmetic.update(slot.storage for slot in step.inputs)


def wide(dtype: torch.dtype) -> torch.dtype:
    """What a replay computes in, where the recorded run had this dtype."""
    return torch.float64 if is_number_type(dtype) else dtype


def _identity(tensor: Tensor) -> tuple[int, int]:
    """Assigning to `.data` gives a tensor other memory, and no op shows that."""
    return id(tensor), _torch.storage_id(tensor)


def _flattened(args: Any, kwargs: Any) -> tuple[list[Any], Any]:
    """Most ops need no folding, and pytree would take longer than they do."""
    if kwargs or any(map(_holds_tensors, args)):
        return _torch.tree_flatten((args, kwargs))
    return list(args), None


def _holds_tensors(argument: Any) -> bool:
    return isinstance(argument, list | tuple) and any(isinstance(each, Tensor) for each in argument)


def _body_of(func: Any) -> Callable[..., Any] | None:
    """The code to record in place of an op that is made of others: a composite, or an @op."""
    if func.namespace != "aten":
        return next((op.reference for op in registered_ops() if op.overload is func), None)
    return func.decompose if _torch.has_kernel(func, "CompositeImplicitAutograd") else None


def _terms(func: Any, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if torch.Tag.pointwise in func.tags or not inputs or not outputs:
        return 0
    if name in aten.DOTS:
        left = inputs[1] if name in aten.DOTS_WITH_BIAS else inputs[0]
        return max(left.shape[-1], 1)
    reduced = max(tensor.numel() for tensor in inputs) // max(outputs[0].numel(), 1)
    return reduced if reduced > 1 else max(inputs[0].shape, default=0)
