"""The interpreter's instructions, with exact narrow floats and checked memory."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import interpreter as raw_memory  # Loads and stores by address.
from triton._C.libtriton import ir  # The enums that instructions take.
from triton.runtime import interpreter as stock

from opstrata.bench._triton._floats import EMULATED, Array, decode, encode
from opstrata.bench._triton._memory import Memory
from opstrata.bench._triton._records import TF32, UNDEFINED, KernelFault

Handle = stock.TensorHandle
_stock_numpy_dtype = stock._get_np_dtype
_numpy_dtypes: dict[str, Any] = {}


class Unsupported(Exception):
    """The kernel uses something that only a GPU can run."""


def numpy_dtype(type_: Any) -> Any:
    """The stock function builds a table on each call, which is a third of a program's time."""
    name = type_.scalar.name
    if name not in _numpy_dtypes:
        _numpy_dtypes[name] = _stock_numpy_dtype(type_.scalar)
    return _numpy_dtypes[name]


def numbers(handle: Any) -> Array:
    return decode(handle.data, handle.dtype.scalar.name)


def holding(values: Array, type_: Any, *, toward_zero: bool = False) -> Any:
    """A handle of this type, with the values rounded to it."""
    type_ = type_.scalar
    if toward_zero or type_.name in EMULATED:
        return Handle(encode(values, type_.name, toward_zero=toward_zero), type_)
    return Handle(values.astype(numpy_dtype(type_), copy=False), type_)


def through_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Array]:
    """A function that numpy lacks, on arrays."""
    return lambda *arrays: function(*(torch.from_numpy(np.array(a)) for a in arrays)).numpy()


def _constant(type_: Any) -> Callable[..., Any]:
    return lambda self, value: holding(np.array([value], np.float64), type_)


class Builder(stock.InterpreterBuilder):  # type: ignore[misc]
    memory: Memory
    remarks: set[str]
    undefined: float

    get_bf16 = _constant(tl.bfloat16)
    get_fp8e4nv = _constant(tl.float8e4nv)
    get_fp8e5 = _constant(tl.float8e5)
    get_fp8e4b8 = _constant(tl.float8e4b8)
    get_fp8e5b16 = _constant(tl.float8e5b16)

    def cast_impl(self, source: Any, type_: Any) -> Any:
        return holding(numbers(source), type_)

    def create_fp_to_fp(self, source: Any, type_: Any, rounding: Any) -> Any:
        return holding(numbers(source), type_, toward_zero=rounding == ir.ROUNDING_MODE.RTZ)

    def binary_op(self, left: Any, right: Any, op: Callable[..., Array]) -> Any:
        if left.data.dtype == bool and op in (np.add, np.subtract):
            op = np.bitwise_xor
        result = op(numbers(left), numbers(right))
        return Handle(result, tl.int1) if result.dtype == bool else holding(result, left.dtype)

    def unary_op(self, value: Any, op: Callable[..., Array]) -> Any:
        return holding(op(numbers(value)), value.dtype)

    # Triton 3.6 interprets these three as if they passed NaN on.
    def create_minnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmin)

    def create_maxnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmax)

    def create_clampf(self, value: Any, low: Any, high: Any, nans: Any) -> Any:
        drops = nans == ir.PROPAGATE_NAN.NONE
        raised = self.binary_op(value, low, np.fmax if drops else np.maximum)
        return self.binary_op(raised, high, np.fmin if drops else np.minimum)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        return holding(numbers(x).astype(np.float64) * numbers(y) + numbers(z), z.dtype)

    def create_erf(self, value: Any) -> Any:
        return self.unary_op(value, through_torch(torch.erf))

    def create_dot(self, a: Any, b: Any, total: Any, precision: Any, *_: Any) -> Any:
        if a.dtype.scalar.is_fp32() and precision == ir.INPUT_PRECISION.TF32:
            self.remarks.add(TF32)
        wide = np.float32 if total.dtype.scalar.name in ("fp16", "fp32") else np.float64
        product = numbers(a).astype(wide) @ numbers(b).astype(wide)
        return holding(product + numbers(total), total.dtype)

    def create_histogram(self, values: Any, bins: int, mask: Any) -> Any:
        counted = (values.data >= 0) & (values.data < bins) & (True if mask is None else mask.data)
        return holding(np.bincount(values.data[counted], minlength=bins), tl.int32)

    def create_inline_asm(self, *_: Any) -> Any:
        raise Unsupported("inline assembly")

    def create_extern_elementwise(self, library: str, path: str, symbol: str, *_: Any) -> Any:
        raise Unsupported(f"the external function {symbol}")

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *_: Any, **__: Any) -> Any:
        type_ = pointers.get_element_ty()
        dtype, lanes = numpy_dtype(type_), _lanes(pointers, mask)
        active = pointers.data[lanes]
        self.memory.load(active, dtype.itemsize)
        if other is not None:
            result = np.broadcast_to(other.data, lanes.shape).astype(dtype)
        else:
            if active.size < lanes.size:
                self.remarks.add(UNDEFINED)
            filler = holding(np.array([self.undefined if type_.is_floating() else 0]), type_)
            result = np.full(lanes.shape, filler.data[0], dtype)
        result[lanes] = self._read(active, dtype)
        return Handle(result, type_)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *_: Any, **__: Any) -> None:
        dtype, lanes = numpy_dtype(pointers.get_element_ty()), _lanes(pointers, mask)
        active = pointers.data[lanes]
        values = np.broadcast_to(value.data, lanes.shape)[lanes].astype(dtype, copy=False)
        repeats = None
        if not _is_tile(pointers.data):
            self.memory.require_inside("store", active, dtype.itemsize)
            bits = f"u{dtype.itemsize}"
            repeats = self._read(active, dtype).view(bits) == values.view(bits)
        self.memory.store(active, dtype.itemsize, repeats)
        raw_memory.store(Memory.untagged(active), values, np.ones(active.shape, bool))
        if self._read(active, dtype).tobytes() != values.tobytes():
            raise KernelFault(
                "overlapping writes",
                "two lanes of one store write different values to one element of "
                + self.memory.name_at(active),
            )

    def create_atomic_cas(self, pointers: Any, expected: Any, value: Any, *rest: Any) -> Any:
        size = value.data.itemsize
        self.memory.atomic(pointers.data.ravel(), size, scalar=pointers.data.size == 1)
        real = Handle(Memory.untagged(pointers.data), pointers.dtype)
        return super().create_atomic_cas(real, expected, value, *rest)

    def create_atomic_rmw(self, op: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        lanes, size = _lanes(pointers, mask), value.data.itemsize
        self.memory.atomic(pointers.data[lanes], size, scalar=lanes.size == 1)
        real = Handle(Memory.untagged(pointers.data), pointers.dtype)
        data = np.ascontiguousarray(np.broadcast_to(value.data, lanes.shape))
        if op != ir.ATOMIC_OP.FADD or value.dtype.scalar.name not in ("bf16", "fp16"):
            dense = Handle(data, value.dtype), Handle(np.ascontiguousarray(lanes), tl.int1)
            return super().create_atomic_rmw(op, real, *dense, *rest)
        before = np.zeros(lanes.shape, np.uint16)
        for lane in map(tuple, np.argwhere(lanes)):
            cell = ctypes.c_uint16.from_address(int(real.data[lane]))
            before[lane] = cell.value
            pair = np.array([cell.value, data.view(np.uint16)[lane]], np.uint16).view(data.dtype)
            total = numbers(Handle(pair, value.dtype)).astype(np.float32).sum(keepdims=True)
            cell.value = int(holding(total, value.dtype).data.view(np.uint16)[0])
        return Handle(before.view(data.dtype), value.dtype.scalar)

    @staticmethod
    def _read(pointers: Array, dtype: Any) -> Array:
        everything, blank = np.ones(pointers.shape, bool), np.zeros(pointers.shape, dtype)
        values: Array = raw_memory.load(Memory.untagged(pointers), everything, blank, dtype)
        return values


def _is_tile(pointers: Array) -> bool:
    """Whether the addresses step evenly. Tiles that overlap are a mistake even where they agree,
    but many programs may store one statistic, or scatter one value to a repeated index."""
    addresses = pointers.view(np.int64)
    steps = [np.diff(addresses, axis=axis) for axis, n in enumerate(addresses.shape) if n > 1]
    return addresses.size > 4 and all(step.min() == step.max() != 0 for step in steps)


def _lanes(pointers: Any, mask: Any) -> Array:
    data = mask if isinstance(mask, np.ndarray) else mask.data  # Triton 3.6 passes either.
    return np.broadcast_to(data.astype(bool, copy=False), pointers.data.shape)
