# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The experts in four launches: group, the gated product, the down product, and the weighted sum.

A pair is one token with one of its experts, and has the number `token * top_k + rank`. The pairs
are grouped by expert, so that a tile of them reads that expert's weights once. Nothing is added
atomically, so every run gives the same bits.

The products are transposed, with features along the rows and pairs along the columns. Hopper's
`wgmma` needs 64 rows, which an expert's few tokens could not fill at decode.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._launch_settings import Table
from opstrata.kernels._launching import Gpu
from opstrata.kernels._tiles import cdiv, own_indices, power_of_two
from opstrata.platforms import get_platform

_SCAN_BLOCK, _SCAN_WARPS = 4096, 16  # pairs
_SUM_BLOCK = 512  # features
_BAND = tl.constexpr(8)  # tiles of pairs that run together, and so share the weights in L2


class _Tile(NamedTuple):
    """A gated product has half the features, since it takes each from two matrices."""

    features: int
    pairs: int
    depth: int
    warps: int
    stages: int


_LONG_STEP, _LARGE = _Tile(128, 16, 128, 4, 3), _Tile(256, 128, 64, 8, 3)
# By element size, for a few pairs for each expert and for ever more.
_TILES = {
    2: (
        Table(
            "fused_moe.few",
            _Tile(128, 16, 64, 4, 4),
            h100=_LONG_STEP,
            b200=_LONG_STEP,
            amd=_Tile(128, 16, 64, 4, 2),
        ),
        Table(
            "fused_moe.some",
            _Tile(128, 64, 64, 4, 3),
            [_Tile(256, 64, 64, 8, 3)],
            amd=_Tile(128, 64, 64, 4, 2),
        ),
        Table(
            "fused_moe.many",
            _Tile(128, 128, 64, 8, 3),
            a100=_Tile(128, 128, 32, 4, 4),
            h100=_LARGE,
            b200=_LARGE,
            amd=_Tile(128, 128, 64, 8, 2),
        ),
    ),
    4: (
        Table("fused_moe.float32.few", _Tile(128, 16, 32, 4, 2)),
        Table("fused_moe.float32.many", _Tile(128, 32, 32, 4, 2)),
    ),
}


def launch(
    gpu: Gpu, x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor
) -> Tensor:
    out = gpu.empty(x.shape, x.dtype)
    if not out.numel():
        return out
    (tokens, top_k), (experts, hidden, width) = ids.shape, down.shape
    pairs = tokens * top_k
    results = gpu.empty((pairs, hidden), torch.float32)
    if pairs and experts:
        order, counts = gpu.empty((pairs,), torch.int32), gpu.empty((experts,), torch.int32)
        grouping = ids, order, counts, pairs, *ids.stride(), top_k, _SCAN_BLOCK
        gpu.launch(group_kernel, (experts,), *grouping, num_warps=_SCAN_WARPS)
        activations = gpu.empty((pairs, width), x.dtype)
        _multiply(gpu, x, gate_up, activations, order, counts, top_k, is_gated=True)
        _multiply(gpu, activations, down, results, order, counts, 1, is_gated=False)
    gpu.launch(
        weighted_sum_kernel,
        (tokens, cdiv(hidden, _SUM_BLOCK)),
        results,
        weights,
        ids,
        out,
        *weights.stride(),
        *ids.stride(),
        experts,
        top_k,
        hidden,
        _SUM_BLOCK,
    )
    return out


def _multiply(
    gpu: Gpu,
    source: Tensor,
    matrices: Tensor,
    target: Tensor,
    order: Tensor,
    counts: Tensor,
    pairs_per_row: int,
    is_gated: bool,
) -> None:
    """Each pair's row of `source` times its expert's matrix. The first call builds each tile."""
    (pairs, width), (experts, _, depth) = target.shape, matrices.shape
    if not width:
        return
    platform = get_platform(source.device)
    tiles = [table.row(platform) for table in _TILES[source.element_size()]]
    chosen = next((tile for tile in tiles if pairs <= tile.pairs * experts), tiles[-1])
    precision = "tf32x3" if platform.is_cuda() and source.dtype == torch.float32 else "ieee"
    tensors = source, matrices, target, order, counts, source.stride(), matrices.stride()
    sizes = is_gated, pairs_per_row, experts, power_of_two(experts), width, depth, precision
    for tile in tiles:
        features = tile.features // 2 if is_gated else tile.features
        arguments = *tensors, *sizes, features, tile.pairs, tile.depth
        options = {"num_warps": tile.warps, "num_stages": tile.stages}
        if tile is chosen:
            # Each expert may end in a partial tile. The counts are on the device.
            bands = cdiv(min(pairs, pairs // tile.pairs + experts), _BAND.value)
            programs = bands * _BAND.value * cdiv(width, features)
            gpu.launch(experts_kernel, (programs,), *arguments, **options)
        else:
            gpu.compile(experts_kernel, *arguments, **options)


@triton.jit(
    do_not_specialize=["pairs", "ids_row", "ids_column"], do_not_specialize_on_alignment=["ids"]
)
def group_kernel(
    ids, order, counts, pairs, ids_row, ids_column, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    """List this expert's pairs in `order`, after those of the experts before it.

    Each lane counts its own pairs and then lists them, so no step waits for another thread.
    """
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    earlier, own = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        chosen = _load_ids(ids, ids_row, ids_column, start + lane, pairs, TOP_K)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
        own += (chosen == expert).to(tl.int32)
    place = tl.sum(earlier) + tl.cumsum(own) - own
    for start in range(0, pairs, BLOCK):
        is_own = _load_ids(ids, ids_row, ids_column, start + lane, pairs, TOP_K) == expert
        tl.store(order + place, start + lane, mask=is_own)
        place += is_own.to(tl.int32)
    tl.store(counts + expert, tl.sum(own))


@triton.jit
def _load_ids(ids, row_stride, column_stride, pair, pairs, TOP_K: tl.constexpr):
    token, rank = (pair // TOP_K).to(tl.int64), (pair % TOP_K).to(tl.int64)
    return tl.load(ids + token * row_stride + rank * column_stride, mask=pair < pairs, other=-1)


@triton.jit
def experts_kernel(
    source,
    matrices,
    target,
    order,
    counts,
    source_strides,
    matrix_strides,
    IS_GATED: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    FEATURES: tl.constexpr,
    PAIRS: tl.constexpr,
    STEP: tl.constexpr,
):
    PER_BAND: tl.constexpr = _BAND * ((WIDTH + FEATURES - 1) // FEATURES)
    band, within = tl.program_id(0) // PER_BAND, tl.program_id(0) % PER_BAND
    tile = band * _BAND + within % _BAND
    # The tiles are numbered through the experts in turn.
    every = tl.arange(0, EXPERTS_BLOCK)
    sizes = tl.load(counts + every, mask=every < EXPERTS, other=0)
    tiles = tl.cdiv(sizes, PAIRS)
    is_earlier = tl.cumsum(tiles) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    member = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * PAIRS + tl.arange(0, PAIRS)
    has_pair = member < tl.sum(tl.where(every == expert, sizes, 0))
    order += tl.sum(tl.where(is_earlier, sizes, 0))
    pair = tl.load(order + member, mask=has_pair, other=0).to(tl.int64)[None, :]

    feature = ((within // _BAND).to(tl.int64) * FEATURES + tl.arange(0, FEATURES))[:, None]
    lane = tl.arange(0, STEP).to(tl.int64)
    source += pair // PAIRS_PER_ROW * source_strides[0] + lane[:, None] * source_strides[1]
    matrices += expert.to(tl.int64) * matrix_strides[0]
    matrices += feature * matrix_strides[1] + lane[None, :] * matrix_strides[2]
    total, up = tl.zeros((FEATURES, PAIRS), tl.float32), tl.zeros((FEATURES, PAIRS), tl.float32)
    for start in range(0, DEPTH, STEP):
        source_mask, matrix_mask = has_pair[None, :], feature < WIDTH
        if DEPTH % STEP != 0:
            source_mask = source_mask & (lane[:, None] < DEPTH - start)
            matrix_mask = matrix_mask & (lane[None, :] < DEPTH - start)
        offset = tl.cast(start, tl.int64)
        rows = tl.load(source + offset * source_strides[1], mask=source_mask, other=0.0)
        piece = matrices + offset * matrix_strides[2]
        total = tl.dot(tl.load(piece, matrix_mask, 0.0), rows, total, input_precision=PRECISION)
        if IS_GATED:
            piece += tl.cast(WIDTH, tl.int64) * matrix_strides[1]
            up = tl.dot(tl.load(piece, matrix_mask, 0.0), rows, up, input_precision=PRECISION)
    if IS_GATED:
        total = total / (1.0 + tl.exp(-total)) * up
    tl.store(target + pair * WIDTH + feature, total, mask=has_pair[None, :] & (feature < WIDTH))


@triton.jit(
    do_not_specialize=["weights_row", "weights_column", "ids_row", "ids_column"],
    do_not_specialize_on_alignment=["weights", "ids"],
)
def weighted_sum_kernel(
    results,
    weights,
    ids,
    out,
    weights_row,
    weights_column,
    ids_row,
    ids_column,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, feature = tl.program_id(0).to(tl.int64), own_indices(BLOCK, 1)
    total = tl.zeros((BLOCK,), tl.float32)
    for step in tl.range(TOP_K, loop_unroll_factor=8):  # So that the loads overlap.
        rank = tl.cast(step, tl.int64)
        expert = tl.load(ids + token * ids_row + rank * ids_column)
        is_here = (expert >= 0) & (expert < EXPERTS)
        weight = tl.load(weights + token * weights_row + rank * weights_column, is_here, other=0.0)
        row = results + (token * TOP_K + rank) * HIDDEN
        total += weight.to(tl.float32) * tl.load(row + feature, is_here & (feature < HIDDEN), 0.0)
    tl.store(out + token * HIDDEN + feature, total, mask=feature < HIDDEN)
