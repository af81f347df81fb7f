"""tl.reduce and tl.associative_scan, a level of the tree at a time.

The stock ones add bfloat16's bits as integers, add float16 in more precision than a GPU does, and
take a Python call for each element of any combining function that they do not know.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock

from opstrata.bench._triton._builder import Handle, holding, numbers
from opstrata.bench._triton._floats import Array

# By the names of Triton's own combining functions.
_UFUNCS = {"_sum_combine": np.add, "_elementwise_max": np.fmax, "_elementwise_min": np.fmin}


class NotScalar(TypeError):
    """A block was used as the condition of an `if` or a `while`."""


def reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
    if not isinstance(input, tuple | tl.tuple):
        return reduce((input,), axis, combine_fn, keep_dims)[0]
    axis = getattr(axis, "value", axis)
    rank = len(input[0].shape)
    ufunc = _UFUNCS.get(combine_fn.fn.__name__) if _is_tritons(combine_fn) else None
    if ufunc is not None and (ufunc is not np.add or input[0].dtype.name not in ("fp16", "bf16")):
        values = ufunc.reduce(numbers(input[0].handle), axis, keepdims=True)
        results = [holding(values, input[0].dtype).data]
    else:
        results = [t.handle.data for t in input]
        results = [r.ravel() if axis is None else np.moveaxis(r, axis, 0) for r in results]
        while len(results[0]) > 1:
            halves = [r[0::2] for r in results] + [r[1::2] for r in results]
            results = _combine(combine_fn, halves, input)
        results = [
            r.reshape([1] * rank) if axis is None else np.moveaxis(r, 0, axis) for r in results
        ]
    results = results if keep_dims else [np.squeeze(r, axis) for r in results]
    return tuple(_tensor(r, t.dtype) for r, t in zip(results, input, strict=True))


def scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
    if not isinstance(input, tuple | tl.tuple):
        return scan((input,), axis, combine_fn, reverse)[0]
    axis, order = getattr(axis, "value", axis), -1 if reverse else 1
    results = [np.moveaxis(t.handle.data, axis, 0)[::order].copy() for t in input]
    reach = 1
    while reach < len(results[0]):
        pairs = [r[:-reach] for r in results] + [r[reach:] for r in results]
        for result, combined in zip(results, _combine(combine_fn, pairs, input), strict=True):
            result[reach:] = combined
        reach *= 2
    return tuple(
        _tensor(np.moveaxis(r[::order], 0, axis).copy(), t.dtype)
        for r, t in zip(results, input, strict=True)
    )


def _is_tritons(function: Any) -> bool:
    return str(function.fn.__module__).startswith("triton.")


def _combine(function: Any, operands: Sequence[Array], inputs: Any) -> list[Array]:
    shape, types = operands[0].shape, [t.dtype for t in inputs]
    size = operands[0].size

    def apply(arrays: Sequence[Array]) -> list[Array]:
        result = function(*(_tensor(a, t) for a, t in zip(arrays, types * 2, strict=True)))
        members = result if isinstance(result, tuple | tl.tuple) else (result,)
        tensors = map(stock.interpreter_semantic.to_tensor, members)
        return [
            np.broadcast_to(holding(numbers(t.handle), type_).data, arrays[0].shape or (1,))
            for t, type_ in zip(tensors, types, strict=True)
        ]

    try:
        # A block's size must be a power of two.
        padded = [np.resize(o, 1 << (size - 1).bit_length()) for o in operands]
        return [result[:size].reshape(shape) for result in apply(padded)]
    except NotScalar:
        each = [apply([np.asarray(o[at]) for o in operands]) for at in np.ndindex(shape)]
        return [np.concatenate(parts).reshape(shape) for parts in zip(*each, strict=True)]


def _tensor(data: Array, type_: Any) -> Any:
    if not data.shape:
        return tl.tensor(Handle(data.reshape(1), type_), type_)
    return tl.tensor(Handle(data, type_), tl.block_type(type_, list(data.shape)))
