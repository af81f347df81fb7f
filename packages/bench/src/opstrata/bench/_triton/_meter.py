"""Measure an interpreted launch's work, and cut it down.

Work is counted in the tensors that a kernel makes, which is the same on every machine. Most of the
time goes on working out their types again and again, so that is remembered.
"""

import math
from typing import Any

import triton.language as tl
from triton.language.semantic import TritonSemantic

from opstrata.bench._triton._patching import Patch

_ELEMENTS_FOR_A_UNIT = 8192

_stock_block_init, _stock_tensor_init = tl.block_type.__init__, tl.tensor.__init__
_stock_broadcast = TritonSemantic.broadcast_impl_value
_blocks: dict[Any, dict[str, Any]] = {}
_tensors: dict[str, tuple[dict[str, Any], int]] = {}
_work = [0]


def work_done() -> int:
    """In this process so far. A unit takes some tens of microseconds."""
    return _work[0]


def _block_init(type_: Any, element_ty: Any, shape: Any) -> None:
    key = element_ty.name, *[getattr(size, "value", size) for size in shape]
    if key not in _blocks:
        _stock_block_init(type_, element_ty, shape)
        _blocks[key] = dict(vars(type_))
    type_.__dict__.update(_blocks[key])


def _tensor_init(tensor: Any, handle: Any, type: Any) -> None:
    if type.name not in _tensors:
        _stock_tensor_init(tensor, None, type)
        cost = 1 + math.prod(map(int, tensor.shape)) // _ELEMENTS_FOR_A_UNIT
        _tensors[type.name] = dict(vars(tensor)), cost
    fields, cost = _tensors[type.name]
    tensor.__dict__.update(fields)
    tensor.handle = handle
    _work[0] += cost


def _broadcast(semantic: Any, left: Any, right: Any) -> Any:
    alike = left.handle.data.shape == right.handle.data.shape
    alike = alike and left.type.is_block() == right.type.is_block()
    return (left, right) if alike else _stock_broadcast(semantic, left, right)


PATCHES: list[Patch] = [
    (tl.block_type, "__init__", _block_init),
    (tl.tensor, "__init__", _tensor_init),
    (TritonSemantic, "broadcast_impl_value", _broadcast),
]
