"""Recognise a function that rotates a query and a key, and compute it with `rope`."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opstrata.kernels._rope import rope
from opstrata.kernels._transformers._angles import has_equal_halves, is_vouched_for
from opstrata.kernels._transformers._probing import agrees, probing, random_tensors, trace
from opstrata.kernels._transformers._replacement import DTYPES, NotReplaceableError

_HEAD_SIZE = 16


@dataclass(frozen=True)
class Rotation:
    """How a model's `function(query, key, cos, sin)` corresponds to `rope`.

    query and key are `[batch, heads, length, size]`; cos and sin are `[batch or 1, length, n]`.
    `repeated`: cos and sin hold each angle twice, once in each half. `partial`: there may be fewer
    angles than pairs of features. `keeps_dtype`: float32 angles do not promote the results.
    """

    function: Callable[..., Any]
    interleaved: bool
    repeated: bool
    partial: bool
    keeps_dtype: bool

    def rotate(self, *args: Any, **kwargs: Any) -> Any:
        """What `function` returns: from `rope` if the call is like those that were probed."""
        if kwargs or len(args) != 4 or not self._fits(*args):
            return self.function(*args, **kwargs)
        query, key, cos, sin = args
        if cos.is_cpu and not torch.compiler.is_compiling():
            table = _checked_table(cos, sin, query.shape[0], self.repeated)
        elif not self.repeated or is_vouched_for(cos, sin):
            table = _table(cos, sin, query.shape[0], self.repeated)
        else:  # Reading the angles would stall a GPU, and break a graph.
            table = None
        if table is None:
            return self.function(*args)
        return _apply(rope, query, key, *table, self.interleaved)

    def _fits(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
        if query.dim() != 4 or key.dim() != 4 or cos.dim() != 3 or cos.shape != sin.shape:
            return False
        if cos.requires_grad or sin.requires_grad:  # Each half would have a gradient of its own.
            return False
        dtype = query.dtype
        if dtype not in DTYPES or key.dtype is not dtype or sin.dtype is not cos.dtype:
            return False
        if cos.dtype is not dtype and not (self.keeps_dtype and cos.dtype is torch.float32):
            return False
        batch, _, length, size = query.shape
        key_batch, _, key_length, key_size = key.shape
        rows, positions, angles = cos.shape
        if key_batch != batch or key_length != length or key_size != size or positions != length:
            return False
        if not batch or not length or (rows != 1 and rows != batch):
            return False
        rotary = angles if self.repeated else 2 * angles
        return rotary == size or (self.partial and 0 < rotary < size and rotary % 2 == 0)


def recognise_rotation(function: Callable[..., Any], name: str) -> Rotation:
    """Find how `function`, the global `name`, corresponds to `rope`. Raises NotReplaceableError."""
    # Without the hooks of a module, as which `kernels` wraps a function.
    code = getattr(function, "forward", function)
    trace(code, inputs=4)
    for interleaved, repeated in itertools.product((False, True), (True, False)):
        form = code, interleaved, repeated
        if all(_is_rope(*form, _HEAD_SIZE, dtype, dtype) for dtype in DTYPES):
            partial = _is_rope(*form, _HEAD_SIZE // 4, torch.float32, torch.float32)
            keeps_dtype = _is_rope(*form, _HEAD_SIZE, torch.bfloat16, torch.float32)
            return Rotation(function, interleaved, repeated, partial, keeps_dtype)
    raise NotReplaceableError(f"{name} does not compute what rope does")


def _is_rope(
    code: Callable[..., Any],
    interleaved: bool,
    repeated: bool,
    rotary: int,
    dtype: torch.dtype,
    angle_dtype: torch.dtype,
) -> bool:
    angles = (2, 5, rotary // 2)
    query, key, *tables = random_tensors(
        (2, 4, 5, _HEAD_SIZE), (2, 3, 5, _HEAD_SIZE), angles, angles
    )
    cos, sin = (each.repeat(1, 1, 2 if repeated else 1).to(angle_dtype) for each in tables)

    query, key = query.to(dtype), key.to(dtype)

    def reference(query: Tensor, key: Tensor) -> Any:
        return _apply(rope.reference, query, key, *_table(cos, sin, 2, repeated), interleaved)

    try:
        with probing():
            return agrees(lambda q, k: code(q, k, cos, sin), reference, query, key)
    except NotReplaceableError:  # Most often, the function takes angles of another width.
        return False


def _table(cos: Tensor, sin: Tensor, batch: int, repeated: bool) -> tuple[Tensor, Tensor]:
    """`rope`'s positions and cache: a row for each token, shared by the batch if cos is."""
    if repeated:
        half = cos.shape[-1] // 2
        cos, sin = cos[..., :half], sin[..., :half]
    cache = torch.cat([cos, sin], -1).flatten(0, 1)
    positions = torch.arange(cache.shape[0], device=cos.device)
    if cos.shape[0] != batch:
        positions = positions.repeat(batch)
    return positions, cache


def _checked_table(
    cos: Any, sin: Tensor, batch: int, repeated: bool
) -> tuple[Tensor, Tensor] | None:
    """`_table`, or None if the halves differ, as `rope` has one angle for both of a pair.

    Every layer of one pass gets the same cos, which therefore carries the table. It is reused only
    for equal values, since a version counter misses some writes and an inference tensor has none.
    """
    use = batch, repeated, cos.dtype, torch.is_inference_mode_enabled()
    kept = getattr(cos, "_opstrata_table", None)
    try:
        if kept and kept[0] == use and torch.equal(cos, kept[1]) and torch.equal(sin, kept[2]):
            return kept[3]  # type: ignore[no-any-return]
        if repeated and not (has_equal_halves(cos) and has_equal_halves(sin)):
            return None
    except RuntimeError:  # Under vmap or a fake mode, there are no values to read.
        return None
    table = _table(cos, sin, batch, repeated)
    cos._opstrata_table = use, cos.clone(), sin.clone(), table
    return table


def _apply(
    op: Any, query: Tensor, key: Tensor, positions: Tensor, cache: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    batch, _, length, size = query.shape
    # At a decode step each view costs as much as the op.
    is_decode = not torch.compiler.is_compiling() and length == 1
    if is_decode:
        query, key = query.squeeze(2), key.squeeze(2)
    else:
        query, key = query.transpose(1, 2).flatten(0, 1), key.transpose(1, 2).flatten(0, 1)
    if query.is_cpu:  # Its kernel is compiled for one layout.
        query, key = query.contiguous(), key.contiguous()
    query, key = op(positions, query, key, cache, interleaved)
    if is_decode:
        return query.unsqueeze(2), key.unsqueeze(2)
    shape = batch, length, -1, size
    return query.view(shape).transpose(1, 2), key.view(shape).transpose(1, 2)
