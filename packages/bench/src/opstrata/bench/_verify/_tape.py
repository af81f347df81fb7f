"""Record the aten ops that a reference runs, and replay them in float64, with or without noise.

Passing float64 inputs would not do: a reference casts to float32 itself, checks dtypes, and asks
`torch.finfo` about them. Noise the size of each op's own rounding shows how far two correct
implementations can differ at each element, whatever cancels or is amplified on the way.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from opstrata.bench._emulator import OverBudget
from opstrata.bench._verify import _torch
from opstrata.bench._verify._tensors import copy_of, is_number_type
from opstrata.core import registered_ops


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Ops that only move or choose values, and so round nothing.
_MOVES = _names("""
    _to_copy copy clone cat stack index index_select gather scatter index_put _index_put_impl
    index_copy index_fill masked_fill masked_scatter masked_select where repeat repeat_interleave
    flip roll tril triu constant_pad_nd embedding _unsafe_view lift_fresh fill zero slice_scatter
    select_scatter nan_to_num zeros ones full zeros_like ones_like full_like new_zeros new_ones
    new_full scalar_tensor arange eye neg
""")
_CHOICES = _names("""
    abs sign sgn clamp clamp_min clamp_max maximum minimum fmax fmin max min amax amin aminmax
    relu hardtanh round floor ceil trunc copysign frexp topk sort kthvalue median cummax
""")
_UNORDERED_TIES = ("topk", "sort", "kthvalue", "median")
_EMPTIES = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_MATRIX_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_DOTS = (*_MATRIX_PRODUCTS, "mv", "addmv", "dot", "convolution", "_scaled_mm")
# These are commonly computed from one another, as in tanh(x) = 2 sigmoid(2x) - 1, which errs by a
# rounding of 1, or of x, however small the result.
_NEAR_ONE = _names("""
    tanh erf erfc sigmoid sin cos log log2 log1p expm1 softplus elu
""")
_NEAR_INPUT = ("gelu", "silu", "mish")
# These may be computed as exp(x - logsumexp(x)), which errs by a rounding of x even at the maximum.
_BY_LOG_SUM = ("_softmax", "_safe_softmax", "_log_softmax")

# Four cuts of 2^-14 on average, all one way, before a sum of 128 products is added in float32.
_HOPPER_FP8_ERROR = 2.0**-12
_POOL = 2**19


def unit(dtype: torch.dtype) -> float:
    """The most relative error of one rounding. float64 cannot measure its own, hence a floor."""
    return max(torch.finfo(dtype).eps / 2, 2.0**-48)


class Noise(NamedTuple):
    """`work` is the call's narrowest dtype; `everywhere` lets each op round to it.

    `is_hopper` says that products of fp8 data are summed in that GPU's short accumulator.
    """

    seed: int
    gain: float
    work: torch.dtype
    everywhere: bool
    is_hopper: bool = False


class _Slot(NamedTuple):
    number: int
    dtype: torch.dtype
    storage: int


@dataclass
class _Step:
    func: Any
    name: str
    args: Any
    kwargs: dict[str, Any]
    inputs: list[_Slot]
    outputs: list[_Slot]
    rounds: bool
    terms: int
    feeds_dot: bool = False
    multiplies_fp8: bool = False
    final: bool = False  # Its result is only moved into an output, whose rounding is known.


class Tape(_torch.DispatchMode):
    def __init__(self, max_steps: float = math.inf) -> None:
        super().__init__()
        self.is_random = False
        self.can_replay = True
        self._reinterpreted: set[int] = set()
        self._max_steps = max_steps
        self._steps: list[_Step] = []
        self._slots: dict[int, tuple[_Slot, Tensor]] = {}  # Holding a tensor keeps its id unique.
        self._leaves: dict[int, Tensor] = {}
        self._written: set[int] = set()

    def record(self, run: Callable[[], Any]) -> Any:
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), self:
            result = run()
        self._find_fp8_products()
        feeds_arithmetic: set[int] = set()
        feeds_dot: set[int] = set()
        for step in reversed(self._steps):
            step.feeds_dot = any(slot.storage in feeds_dot for slot in step.outputs)
            if step.feeds_dot or step.name in _DOTS:
                feeds_dot.update(slot.storage for slot in step.inputs)
            step.final = not any(slot.storage in feeds_arithmetic for slot in step.outputs)
            if not step.final or not (step.name in _MOVES or step.func.is_view):
                feeds_arithmetic.update(slot.storage for slot in step.inputs)
        return result

    @property
    def multiplies_fp8(self) -> bool:
        return any(step.multiplies_fp8 for step in self._steps)

    def _find_fp8_products(self) -> None:
        from_fp8: set[int] = set()
        for step in self._steps:
            is_fp8 = [
                slot.storage in from_fp8
                or (slot.dtype.is_floating_point and slot.dtype.itemsize == 1)
                for slot in step.inputs
            ]
            step.multiplies_fp8 = step.name in _MATRIX_PRODUCTS and all(is_fp8[-2:])
            if any(is_fp8) and step.name not in _DOTS:
                from_fp8.update(slot.storage for slot in step.outputs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace != "aten":
            inner = next((op.reference for op in registered_ops() if op.overload is func), None)
            if inner is not None:
                with self:
                    return inner(*args, **kwargs)
        elif _torch.has_kernel(func, "CompositeImplicitAutograd"):
            with self:
                return func.decompose(*args, **kwargs)
        if len(self._steps) >= self._max_steps:
            raise OverBudget
        name = func.overloadpacket.__name__.removesuffix("_")
        recorded = _mapped(Tensor, self._input, args), _mapped(Tensor, self._input, kwargs)
        result = func(*args, **kwargs)
        if name in _EMPTIES:
            result.zero_()
        outputs = [self._slot(tensor) for tensor in _found(Tensor, result)]
        storages = {slot.storage for slot in outputs}
        if func is torch.ops.aten.view.dtype and (
            args[0].is_floating_point() or result.is_floating_point()
        ):
            self._reinterpreted |= storages
        if _torch.schema_of(func).is_mutable:
            self._written |= storages
            # A float64 copy cannot follow a write to the bits of the original.
            self.can_replay &= bool(storages) and not storages & self._reinterpreted
        self.is_random |= torch.Tag.nondeterministic_seeded in func.tags
        exact = func.is_view or name in _MOVES or name in _CHOICES or name in _EMPTIES
        rounds = not exact and any(is_number_type(slot.dtype) for slot in outputs)
        inputs = list(_found(_Slot, recorded))
        terms = _terms(func, name, list(_found(Tensor, args)), list(_found(Tensor, result)))
        self._steps.append(_Step(func, name, *recorded, inputs, outputs, rounds, terms * rounds))
        return result

    def replay(self, wanted: Sequence[Tensor], noise: Noise | None = None) -> list[Tensor]:
        """What these tensors of the recorded run come to in float64."""
        values = dict(self._leaves)
        for slot, _ in self._slots.values():
            if slot.number in self._leaves and slot.storage in self._written:
                values[slot.number] = copy_of(values[slot.number])
        shake = None if noise is None else _Shaker(noise)
        for step in self._steps:
            results = self._run(step, values, shake)
            values.update(zip((slot.number for slot in step.outputs), results, strict=True))
        # On an emulated GPU a dispatch mode sees the CPU, so that is where the tape was recorded.
        return [
            values[self._slots[id(t)][0].number].to(t.device)
            if id(t) in self._slots
            else _widened(t)
            for t in wanted
        ]

    def _input(self, tensor: Tensor) -> _Slot:
        if id(tensor) not in self._slots:
            wide = torch.float64 if is_number_type(tensor.dtype) else None
            self._leaves[self._slot(tensor).number] = copy_of(tensor, dtype=wide)
        return self._slots[id(tensor)][0]

    def _slot(self, tensor: Tensor) -> _Slot:
        if id(tensor) not in self._slots:
            slot = _Slot(len(self._slots), tensor.dtype, _torch.storage_id(tensor))
            self._slots[id(tensor)] = slot, tensor
        return self._slots[id(tensor)][0]

    def _run(self, step: _Step, values: dict[int, Tensor], shake: "_Shaker | None") -> list[Tensor]:
        def operand(slot: _Slot) -> Tensor:
            value = values[slot.number]
            if shake is None or not is_number_type(slot.dtype) or slot in step.outputs:
                return value
            return shake.operand(step, slot, value)

        def as_recorded(slot: _Slot) -> Tensor:
            return operand(slot).to(slot.dtype)

        call = step.args, step.kwargs
        reinterprets = step.func is torch.ops.aten.view.dtype
        try:
            if reinterprets:
                raise NotImplementedError
            args, kwargs = _mapped(torch.dtype, _wide, _mapped(_Slot, operand, call))
            result = step.func(*args, **kwargs)
        except (RuntimeError, TypeError, ValueError):  # This op has no float64 form.
            args, kwargs = _mapped(_Slot, as_recorded, call)
            result = step.func(*args, **kwargs)
        results = [_widened(tensor) for tensor in _found(Tensor, result)]
        for slot, value in zip(step.outputs, results, strict=True):
            if step.name in _EMPTIES:  # What the reference leaves unwritten is not judged.
                value.fill_(math.nan if value.is_floating_point() else 0 if shake is None else 99)
            elif is_number_type(slot.dtype) and (step.rounds or _narrows(step, slot)):
                if slot.dtype.itemsize == 1 and not step.final:
                    value.copy_(value.to(slot.dtype))  # Quantising is meant, and is not an error.
                elif shake is not None:
                    shake.result(step, slot, value, next(_found(Tensor, args), value))
                    if step.multiplies_fp8:
                        shake.fp8_sums(value, *list(_found(Tensor, args))[-2:])
        return results


class _Shaker:
    def __init__(self, noise: Noise) -> None:
        self._noise = noise
        self._offset = noise.seed * 7919

    def operand(self, step: _Step, slot: _Slot, value: Tensor) -> Tensor:
        if step.name in _UNORDERED_TIES and not step.kwargs.get("stable"):
            return value + (value.abs().nan_to_num(0, 0, 0) + 1e-30) * 1e-12 * self._draw(value)
        if not step.rounds:
            return value
        size = self._float_error(step, slot.dtype)
        work = self._noise.work
        # Tensor cores take their operands in the narrow dtype. One that is exact in it may still
        # be rounded: a query, once the scale of its scores is folded in, or a bias, as it is added.
        anyway = slot is step.inputs[0] and (
            step.feeds_dot or step.name.startswith(("add", "badd"))
        )
        if step.name in _DOTS and (anyway or not torch.equal(value.to(work).double(), value)):
            return self._shaken(value, max(size, unit(work)), work)
        return torch.addcmul(
            value, _finite(value), self._draw(value), value=size * self._noise.gain
        )

    def result(self, step: _Step, slot: _Slot, value: Tensor, source: Tensor) -> None:
        dtype = torch.float32 if step.final and slot.dtype.itemsize < 4 else slot.dtype
        if self._noise.everywhere and step.rounds and unit(self._noise.work) > unit(dtype):
            dtype = self._noise.work
        size = self._float_error(step, dtype)
        shaken = self._shaken(value, max(size, unit(dtype)), dtype)
        if step.name in _NEAR_ONE or step.name in _NEAR_INPUT:
            scale = 1 if step.name in _NEAR_ONE else _finite(source)
            shaken += scale * size * self._noise.gain / 2 * self._draw(value)
        if step.name in _BY_LOG_SUM:
            scale = _finite(source) * (value if step.name != "_log_softmax" else 1)
            shaken += scale * 4 * unit(torch.float32) * self._noise.gain * self._draw(value)
        value.copy_(shaken)

    def fp8_sums(self, value: Tensor, a: Tensor, b: Tensor) -> None:
        """Hopper cuts its running sums to 13 fraction bits, however much they cancel in the end."""
        if self._noise.is_hopper:
            running = _finite((a.square() @ b.square()).sqrt() + value.abs())
            value += running * _HOPPER_FP8_ERROR * self._noise.gain * self._draw(value)

    def _float_error(self, step: _Step, dtype: torch.dtype) -> float:
        """GPUs divide and take roots to two ulp. A sum errs as the root of its length."""
        size = 4 * unit(dtype if dtype == torch.float64 else torch.float32)
        return size * (1 + math.sqrt(step.terms) / 4)

    def _shaken(self, value: Tensor, size: float, dtype: torch.dtype) -> Tensor:
        # Below the smallest normal number float16 keeps its spacing, and wider types may flush.
        least = torch.finfo(dtype).tiny / (1 if dtype == torch.float16 else size)
        magnitude = _finite(value).abs_()
        magnitude = magnitude.clamp(min=least).mul_(magnitude > 0)
        return torch.addcmul(value, magnitude, self._draw(value), value=size * self._noise.gain)

    def _draw(self, like: Tensor) -> Tensor:
        pool, count = _pool(like.device), like.numel()
        self._offset = (self._offset * 31 + 104729) % _POOL
        if count > _POOL:
            return pool[self._offset :][:_POOL].repeat(count // _POOL + 1)[:count].view(like.shape)
        return pool[self._offset : self._offset + count].view(like.shape)


@functools.cache
def _pool(device: torch.device) -> Tensor:
    """Drawing afresh would take longer than the arithmetic."""
    rng = torch.Generator().manual_seed(0)
    return (torch.rand(2 * _POOL, generator=rng, dtype=torch.float64, device="cpu") * 2 - 1).to(
        device
    )


def _terms(func: Any, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """Roughly how many values an op sums for each of its results."""
    if torch.Tag.pointwise in func.tags or not inputs or not outputs:
        return 0
    if name in _DOTS:
        return max(inputs[name.startswith(("add", "badd"))].shape[-1], 1)
    reduced = max(tensor.numel() for tensor in inputs) // max(outputs[0].numel(), 1)
    return reduced if reduced > 1 else max(inputs[0].shape, default=0)


def _narrows(step: _Step, output: _Slot) -> bool:
    if step.name not in ("_to_copy", "copy"):
        return False
    source = step.inputs[-1].dtype
    return is_number_type(source) and unit(source) < unit(output.dtype)


def _finite(value: Tensor) -> Tensor:
    return value.nan_to_num(0, 0, 0)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if is_number_type(dtype) else dtype


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(_wide(tensor.dtype))


def _mapped(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(kind, function, member) for member in value)
    if isinstance(value, dict):
        return {key: _mapped(kind, function, member) for key, member in value.items()}
    return value


def _found(kind: type, value: Any) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _found(kind, member)
