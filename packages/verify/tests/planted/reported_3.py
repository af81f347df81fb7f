"""Ten more publicly reported bugs of GPU kernels and launchers, each rewritten small by a model.

Only the root cause is taken from a report. Each buggy launcher is right on its example, and
`fixed=True` mends it. A launcher and its reference refuse the same calls, by a shared check.
"""

import math
from itertools import pairwise

import torch
import triton
import triton.language as tl
from reporting import Examples, Reported, are_indices, are_narrow_floats, flat_grid
from torch.autograd.function import once_differentiable

LOWEST = tl.constexpr(-(2**31))


@triton.jit
def _rank(values):
    """Integers above LOWEST that sort as torch sorts the floats, with NaN highest."""
    bits = tl.where(values == 0, 0, values.to(tl.float32).to(tl.int32, bitcast=True))
    return tl.where(values != values, 0x7FFFFFFF, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))


# Each winner's index is found afterwards, by looking for the maximum's value. A NaN equals
# nothing, and -inf also equals the experts that were struck out, so the index can be invalid.
@triton.jit
def top_experts_kernel(logits, out, experts, k, BLOCK: tl.constexpr, FIXED: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    scores = tl.load(logits + row * experts + cols, cols < experts, other=-float("inf"))
    scores = scores.to(tl.float32)
    ranks = tl.where(cols < experts, _rank(scores), LOWEST)
    for place in range(k):
        if FIXED:
            winner = tl.argmax(ranks, 0)
            ranks = tl.where(cols == winner, LOWEST, ranks)
        else:
            winner = tl.min(tl.where(scores == tl.max(scores), cols, BLOCK))
            scores = tl.where(cols == winner, -float("inf"), scores)
        tl.store(out + row * k + place, winner)


def _check_top_experts(logits, k):
    assert are_narrow_floats(logits)
    assert logits.ndim == 2
    assert 0 < k <= logits.shape[1] <= 4096


def top_experts(logits, k, *, fixed=False):
    _check_top_experts(logits, k)
    rows, experts = logits.shape
    out = logits.new_empty(rows, k, dtype=torch.int32)
    top_experts_kernel[flat_grid(rows)](
        logits.contiguous(), out, experts, k, triton.next_power_of_2(experts), fixed
    )
    return out


def top_experts_reference(logits, k):
    _check_top_experts(logits, k)
    return logits.float().sort(dim=1, descending=True, stable=True).indices[:, :k].int()


# The launcher takes the style of pairing, but the kernel always pairs a head's two halves, also
# for a model that pairs neighbours.
@triton.jit
def rotate_kernel(x, cos, sin, out, heads, half, NEOX: tl.constexpr, FIXED: tl.constexpr):
    head = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, 128)
    inside = pairs < half
    if FIXED and not NEOX:
        first = head * half * 2 + pairs * 2
        second = first + 1
    else:
        first = head * half * 2 + pairs
        second = first + half
    c = tl.load(cos + head // heads * half + pairs, inside, other=0.0).to(tl.float32)
    s = tl.load(sin + head // heads * half + pairs, inside, other=0.0).to(tl.float32)
    a = tl.load(x + first, inside, other=0.0).to(tl.float32)
    b = tl.load(x + second, inside, other=0.0).to(tl.float32)
    tl.store(out + first, a * c - b * s, inside)
    tl.store(out + second, b * c + a * s, inside)


def _check_rotate(x, cos, sin):
    assert are_narrow_floats(x, cos, sin)
    assert x.ndim == 3
    assert x.shape[2] in range(2, 257, 2)
    assert cos.shape == sin.shape == (len(x), x.shape[2] // 2)


def rotate(x, cos, sin, neox, *, fixed=False):
    _check_rotate(x, cos, sin)
    tokens, heads, dim = x.shape
    out = x.new_empty(x.shape)
    rotate_kernel[flat_grid(tokens * heads)](
        x.contiguous(), cos.contiguous(), sin.contiguous(), out, heads, dim // 2, bool(neox), fixed
    )
    return out


def rotate_reference(x, cos, sin, neox):
    _check_rotate(x, cos, sin)
    c, s = cos.float()[:, None], sin.float()[:, None]
    a, b = x.float().chunk(2, 2) if neox else (x.float()[:, :, ::2], x.float()[:, :, 1::2])
    return torch.stack([a * c - b * s, b * c + a * s], 2 if neox else 3).flatten(2).to(x.dtype)


# Where only the front of a head is rotated, the frequencies and the distance between partners
# still come from the width of the whole head.
@triton.jit
def partial_rope_kernel(x, positions, rates, strides, heads, turned, apart):
    program = tl.program_id(0).to(tl.int64)
    token, head = program // heads, program % heads
    pairs = tl.arange(0, 128).to(tl.int64)
    inside = pairs < turned
    angles = tl.load(positions + token).to(tl.float64) * tl.load(rates + pairs, inside, other=0.0)
    c, s = tl.cos(angles).to(tl.float32), tl.sin(angles).to(tl.float32)
    base = x + token * strides[0] + head * strides[1]
    first, second = base + pairs * strides[2], base + (pairs + apart) * strides[2]
    a = tl.load(first, inside, other=0.0).to(tl.float32)
    b = tl.load(second, inside, other=0.0).to(tl.float32)
    tl.store(first, a * c - b * s, inside)
    tl.store(second, b * c + a * s, inside)


def _rates(width, device):
    return 10000.0 ** (-torch.arange(0, width, 2, dtype=torch.float64, device=device) / width)


def _check_partial_rope(x, positions, rotary_dim):
    assert are_narrow_floats(x)
    assert are_indices(positions)
    assert x.ndim == 3
    assert positions.shape == x.shape[:1]
    assert x.shape[2] % 2 == rotary_dim % 2 == 0
    assert 0 < rotary_dim <= x.shape[2] <= 256
    assert x.numel() == 0 or all(
        step or n == 1 for n, step in zip(x.shape, x.stride(), strict=True)
    )


def partial_rope_(x, positions, rotary_dim, *, fixed=False):
    _check_partial_rope(x, positions, rotary_dim)
    tokens, heads, dim = x.shape
    width = rotary_dim if fixed else dim
    rates = _rates(width, x.device)
    partial_rope_kernel[flat_grid(tokens * heads)](
        x, positions.contiguous(), rates, x.stride(), heads, rotary_dim // 2, width // 2
    )
    torch.autograd.graph.increment_version(x)
    return x


def partial_rope_reference(x, positions, rotary_dim):
    _check_partial_rope(x, positions, rotary_dim)
    angles = positions.double()[:, None, None] * _rates(rotary_dim, x.device)
    c, s = angles.cos().float(), angles.sin().float()
    a, b = x[:, :, :rotary_dim].float().chunk(2, 2)
    x[:, :, :rotary_dim] = torch.cat([a * c - b * s, b * c + a * s], 2)
    return x


# For a short reduction that is not over the innermost dimension, the tile is the length itself,
# which `tl.arange` refuses unless it is a power of two.
@triton.jit
def argmax_kernel(x, out, length, inner, TILE: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    base = program // inner * length
    best = tl.full([], LOWEST, tl.int32)
    winner = 0
    for start in range(0, length, TILE):
        at = start + tl.arange(0, TILE)
        values = tl.load(x + (base + at) * inner + program % inner, at < length, other=0.0)
        ranks = tl.where(at < length, _rank(values), LOWEST)
        peak, lane = tl.max(ranks, 0, return_indices=True)
        winner = tl.where(peak > best, start + lane, winner)
        best = tl.maximum(best, peak)
    tl.store(out + program, winner)


def _check_argmax(x, dim):
    assert are_narrow_floats(x)
    assert -x.ndim <= dim < x.ndim
    assert 0 < x.shape[dim] <= 2**30


def argmax(x, dim, *, fixed=False):
    _check_argmax(x, dim)
    dim %= x.ndim
    length, inner = x.shape[dim], math.prod(x.shape[dim + 1 :])
    tile = length if length <= 128 and inner > 1 else 128
    if fixed:
        tile = triton.next_power_of_2(tile)
    out = x.new_empty(x.shape[:dim] + x.shape[dim + 1 :], dtype=torch.int64)
    argmax_kernel[flat_grid(out.numel())](x.contiguous(), out, length, inner, tile)
    return out


def argmax_reference(x, dim):
    _check_argmax(x, dim)
    return x.argmax(dim)


# A histogram of the top eight bits finds the bucket of the k-th largest, whose members go to a
# buffer for the finer search. The buffer has 4,096 places, and members past those are dropped.
@triton.jit
def kth_largest_kernel(x, buffer, out, width, k, room):
    row = tl.program_id(0).to(tl.int64)
    x += row * width
    buffer += row * room
    lanes, bins = tl.arange(0, 1024), tl.arange(0, 256)
    counts = tl.zeros([256], tl.int32)
    for start in range(0, width, 1024):
        inside = start + lanes < width
        ranks = _rank(tl.load(x + start + lanes, inside, other=0.0))
        counts += tl.histogram((ranks >> 24) + 128, 256, mask=inside)
    bucket = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= k, bins, 0))
    needed = k - tl.sum(tl.where(bins > bucket, counts, 0))

    kept = 0
    for start in range(0, width, 1024):
        inside = start + lanes < width
        ranks = _rank(tl.load(x + start + lanes, inside, other=0.0))
        member = inside & ((ranks >> 24) + 128 == bucket)
        places = kept + tl.cumsum(member.to(tl.int32), 0) - 1
        tl.store(buffer + places, ranks, member & (places < room))
        kept = tl.minimum(kept + tl.sum(member.to(tl.int32)), room)
    tl.debug_barrier()

    found = (bucket - 128) << 24
    for step in range(24):
        trial = found | (0x800000 >> step)
        reached = 0
        for start in range(0, kept, 1024):
            ranks = tl.load(buffer + start + lanes, start + lanes < kept, other=LOWEST)
            reached += tl.sum((ranks >= trial).to(tl.int32))
        found = tl.where(reached >= needed, trial, found)
    tl.store(out + row, tl.where(found < 0, found ^ 0x7FFFFFFF, found).to(tl.float32, bitcast=True))


def _check_kth_largest(x, k):
    assert are_narrow_floats(x)
    assert x.ndim == 2
    assert 0 < k <= x.shape[1] <= 2**30


def kth_largest(x, k, *, fixed=False):
    _check_kth_largest(x, k)
    rows, width = x.shape
    room = width if fixed else 4096
    buffer, out = x.new_empty(rows, room, dtype=torch.int32), x.new_empty(rows)
    kth_largest_kernel[flat_grid(rows)](x.contiguous(), buffer, out, width, k, room)
    return out


def kth_largest_reference(x, k):
    _check_kth_largest(x, k)
    return x.topk(k, 1).values[:, -1]


# The step from one row of the page table to the next is taken to be its width, which it is not
# for the first columns of a wider table.
@triton.jit
def gather_pages_kernel(cache, table, out, strides, table_strides, length, page_size, dim, tiles):
    program = tl.program_id(0).to(tl.int64)
    token = program // tiles
    request, time = token // length, token % length
    cols = program % tiles * 64 + tl.arange(0, 64)
    page = tl.load(table + request * table_strides[0] + time // page_size * table_strides[1])
    at = page.to(tl.int64) * strides[0] + time % page_size * strides[1] + cols * strides[2]
    tl.store(out + token * dim + cols, tl.load(cache + at, cols < dim, other=0.0), cols < dim)


def _check_gather_pages(cache, table, length):
    assert are_narrow_floats(cache)
    assert are_indices(table)
    assert (cache.ndim, table.ndim) == (3, 2)
    assert cache.shape[1] > 0
    assert 0 <= length <= table.shape[1] * cache.shape[1]
    used = table[:, : triton.cdiv(length, cache.shape[1])].long()
    assert ((used >= 0) & (used < len(cache))).all()


def gather_pages(cache, table, length, *, fixed=False):
    _check_gather_pages(cache, table, length)
    _, page_size, dim = cache.shape
    tiles = triton.cdiv(dim, 64)
    table_strides = (table.stride(0) if fixed else table.shape[1], table.stride(1))
    out = cache.new_empty(len(table), length, dim)
    gather_pages_kernel[flat_grid(len(table) * length * tiles)](
        cache, table, out, cache.stride(), table_strides, length, page_size, dim, tiles
    )
    return out


def gather_pages_reference(cache, table, length):
    _check_gather_pages(cache, table, length)
    times = torch.arange(length, device=cache.device)
    return cache[table.long()[:, times // cache.shape[1]], times % cache.shape[1]]


# Positions and strides each fit in 32 bits, and are multiplied in 32 bits. The product wraps when
# the steps are a narrow slice of a much wider tensor, though the slice itself is small.
@triton.jit
def chunk_cumsum_kernel(
    steps, rates, out, strides, length, heads, chunks, tiles, FIXED: tl.constexpr
):
    program = tl.program_id(0)
    if FIXED:
        program = program.to(tl.int64)
    batch = program // tiles // chunks
    times = (program // tiles % chunks * 64 + tl.arange(0, 64))[:, None]
    cols = (program % tiles * 8 + tl.arange(0, 8))[None, :]
    inside = (times < length) & (cols < heads)
    at = batch * strides[0] + times * strides[1] + cols * strides[2]
    values = tl.load(steps + at, inside, other=0.0).to(tl.float32)
    values *= tl.load(rates + cols, cols < heads, other=0.0).to(tl.float32)
    tl.store(out + (batch * length + times) * heads + cols, tl.cumsum(values, 0), inside)


def _check_chunk_cumsum(steps, rates):
    assert are_narrow_floats(steps, rates)
    assert steps.ndim == 3
    assert rates.shape == steps.shape[2:]


def chunk_cumsum(steps, rates, *, fixed=False):
    _check_chunk_cumsum(steps, rates)
    batch, length, heads = steps.shape
    chunks, tiles = triton.cdiv(length, 64), triton.cdiv(heads, 8)
    out = steps.new_empty(steps.shape, dtype=torch.float32)
    chunk_cumsum_kernel[flat_grid(batch * chunks * tiles)](
        steps, rates.contiguous(), out, steps.stride(), length, heads, chunks, tiles, fixed
    )
    return out


def chunk_cumsum_reference(steps, rates):
    _check_chunk_cumsum(steps, rates)
    chunks = (steps.float() * rates.float()).split(64, 1)
    return torch.cat([chunk.cumsum(1) for chunk in chunks], 1)


# To save memory the forward leaves the gradient in the logits themselves. Autograd is not told, so
# an earlier op that saved them for its own backward silently uses the wrong values.
@triton.jit
def cross_entropy_kernel(logits, labels, losses, grads, classes, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    scores = tl.load(logits + row * classes + cols, cols < classes, other=-float("inf"))
    scores = scores.to(tl.float32)
    scores -= tl.max(scores)
    total = tl.sum(tl.exp(scores))
    chosen = cols == tl.load(labels + row)
    tl.store(losses + row, tl.log(total) - tl.sum(tl.where(chosen, scores, 0.0)))
    if grads is not None:
        slopes = tl.exp(scores) / total - chosen.to(tl.float32)
        tl.store(grads + row * classes + cols, slopes, cols < classes)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels, fixed):
        rows, classes = logits.shape
        losses, grads = logits.new_empty(rows, dtype=torch.float32), None
        if ctx.needs_input_grad[0]:
            grads = torch.empty_like(logits, dtype=torch.float32) if fixed else logits.detach()
        cross_entropy_kernel[flat_grid(rows)](
            logits, labels, losses, grads, classes, triton.next_power_of_2(classes)
        )
        ctx.save_for_backward(grads)
        ctx.dtype = logits.dtype
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx, dlosses):
        (grads,) = ctx.saved_tensors
        return (grads * dlosses[:, None]).to(ctx.dtype), None, None


def _check_cross_entropy(logits, labels):
    assert are_narrow_floats(logits)
    assert are_indices(labels)
    assert logits.ndim == 2
    assert labels.shape == logits.shape[:1]
    assert 0 < logits.shape[1] <= 32768
    assert ((labels >= 0) & (labels < logits.shape[1])).all()


def cross_entropy(logits, labels, *, fixed=False):
    _check_cross_entropy(logits, labels)
    return _CrossEntropy.apply(logits.contiguous(), labels.contiguous(), fixed)


def cross_entropy_reference(logits, labels):
    _check_cross_entropy(logits, labels)
    return torch.nn.functional.cross_entropy(logits.float(), labels.long(), reduction="none")


# Packed sequences share chunks of 32 tokens. A sequence's initial state is decayed from the start
# of its first chunk, so one that begins in mid-chunk also gets its predecessor's decay.
@triton.jit
def final_states_kernel(x, log_decay, bounds, initial, out, dim, tiles, FIXED: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    sequence = program // tiles
    cols = program % tiles * 64 + tl.arange(0, 64)
    first = tl.load(bounds + sequence).to(tl.int64)
    end = tl.load(bounds + sequence + 1).to(tl.int64)
    state = tl.load(initial + sequence * dim + cols, cols < dim, other=0.0).to(tl.float32)
    for start in range(first // 32 * 32, end, 32):
        times = start + tl.arange(0, 32)
        stop = tl.minimum(start + 32, end)
        own = (times >= first) & (times < stop)
        logs = tl.load(log_decay + times, own if FIXED else times < stop, other=0.0)
        later = tl.load(log_decay + times + 1, own & (times + 1 < stop), other=0.0)
        weights = tl.exp(tl.cumsum(later.to(tl.float32), 0, reverse=True))
        values = tl.load(x + times[:, None] * dim + cols, own[:, None] & (cols < dim), other=0.0)
        state *= tl.exp(tl.sum(logs.to(tl.float32)))
        state += tl.sum(weights[:, None] * values.to(tl.float32), 0)
    tl.store(out + sequence * dim + cols, state, cols < dim)


def _check_final_states(x, log_decay, bounds, initial):
    assert are_narrow_floats(x, log_decay, initial)
    assert are_indices(bounds)
    assert (x.ndim, bounds.ndim) == (2, 1)
    assert log_decay.shape == x.shape[:1]
    assert initial.shape == (len(bounds) - 1, x.shape[1])
    assert (int(bounds[0]), int(bounds[-1])) == (0, len(x))
    assert (bounds[1:] >= bounds[:-1]).all()
    assert not (log_decay > 0).any()


def final_states(x, log_decay, bounds, initial, *, fixed=False):
    _check_final_states(x, log_decay, bounds, initial)
    sequences, dim = initial.shape
    tiles = triton.cdiv(dim, 64)
    inputs = [tensor.contiguous() for tensor in (x, log_decay, bounds, initial)]
    out = initial.new_empty(sequences, dim)
    final_states_kernel[flat_grid(sequences * tiles)](*inputs, out, dim, tiles, fixed)
    return out


def final_states_reference(x, log_decay, bounds, initial):
    _check_final_states(x, log_decay, bounds, initial)
    out = initial.new_empty(initial.shape)
    for sequence, (first, end) in enumerate(pairwise(bounds.tolist())):
        terms = torch.cat([initial[sequence, None].float(), x[first:end].float()])
        logs = torch.cat([log_decay[first:end].float(), terms.new_zeros(1)])
        out[sequence] = (logs.flip(0).cumsum(0).flip(0).exp()[:, None] * terms).sum(0)
    return out


# The power of two that brings a group up to fp8's range is applied in the input's own type. For a
# group of small values it is more than float16 holds.
@triton.jit
def group_quantize_kernel(x, out, scales, GROUP: tl.constexpr, FIXED: tl.constexpr):
    group = tl.program_id(0).to(tl.int64)
    at = group * GROUP + tl.arange(0, GROUP)
    values = tl.load(x + at)
    exponent = tl.maximum(tl.max(_rank(tl.abs(values))) >> 23, 94)
    scale = ((exponent - 7) << 23).to(tl.float32, bitcast=True)
    multiplier = ((261 - exponent) << 23).to(tl.float32, bitcast=True)
    if not FIXED:
        multiplier = multiplier.to(values.dtype)
    scaled = (values * multiplier).to(tl.float32)
    tl.store(scales + group, tl.where(exponent < 255, scale, float("nan")))
    tl.store(out + at, tl.where(exponent < 255, scaled, float("nan")))


def _check_group_quantize(x, group):
    assert are_narrow_floats(x)
    assert x.ndim == 2
    assert group in (16, 32, 64, 128, 256)
    assert x.shape[1] % group == 0


def group_quantize(x, group, *, fixed=False):
    _check_group_quantize(x, group)
    out = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), x.shape[1] // group, dtype=torch.float32)
    group_quantize_kernel[flat_grid(scales.numel())](x.contiguous(), out, scales, group, fixed)
    return out, scales


def group_quantize_reference(x, group):
    _check_group_quantize(x, group)
    groups = x.float().reshape(len(x), x.shape[1] // group, group)
    peak = groups.abs().amax(2).clamp(min=2.0**-33)
    scales = torch.exp2(peak.double().log2().floor() - 7).float()
    scales = torch.where(peak.isfinite(), scales, torch.nan)
    return (groups / scales[:, :, None]).reshape(x.shape).to(torch.float8_e4m3fn), scales


_examples = Examples(seed=0)


_angles = _examples.uniform(10, 32) * math.tau

REPORTED = {
    "index_recovered_from_value": Reported(
        "https://github.com/lightseekorg/tokenspeed/pull/605",
        top_experts,
        top_experts_reference,
        (_examples.normal(10, 32), 4),
    ),
    "pairing_style_ignored": Reported(
        "https://github.com/vllm-project/vllm/pull/49323",
        rotate,
        rotate_reference,
        (_examples.normal(10, 4, 64), _angles.cos(), _angles.sin(), True),
    ),
    "head_width_for_rotary_width": Reported(
        "https://github.com/pie-project/pie/pull/603",
        partial_rope_,
        partial_rope_reference,
        (_examples.normal(9, 4, 64), _examples.integers(0, 200, 9), 64),
    ),
    "tile_not_power_of_two": Reported(
        "https://github.com/flagos-ai/FlagGems/issues/4657",
        argmax,
        argmax_reference,
        (_examples.normal(6, 64, 10), 1),
    ),
    "candidate_buffer_full": Reported(
        "https://github.com/sgl-project/sglang/issues/36807",
        kth_largest,
        kth_largest_reference,
        (_examples.normal(4, 3000), 50),
    ),
    "table_width_as_stride": Reported(
        "https://github.com/vllm-project/vllm/pull/55109",
        gather_pages,
        gather_pages_reference,
        (_examples.normal(20, 16, 48), _examples.integers(0, 20, 3, 5), 70),
    ),
    "int32_offset_in_view": Reported(
        "https://github.com/state-spaces/mamba/pull/987",
        chunk_cumsum,
        chunk_cumsum_reference,
        (_examples.uniform(2, 150, 12), -_examples.uniform(12)),
    ),
    "gradient_left_in_input": Reported(
        "https://github.com/linkedin/Liger-Kernel/pull/1251",
        cross_entropy,
        cross_entropy_reference,
        (_examples.normal(12, 300), _examples.integers(0, 300, 12).long()),
    ),
    "decay_from_chunk_start": Reported(
        "https://github.com/vllm-project/vllm/pull/23279",
        final_states,
        final_states_reference,
        (
            _examples.normal(192, 40),
            -_examples.uniform(192) / 20,
            torch.tensor([0, 64, 96, 192], dtype=torch.int32),
            _examples.normal(3, 40),
        ),
    ),
    "multiplier_overflows_half": Reported(
        "https://github.com/sgl-project/sglang/pull/33533",
        group_quantize,
        group_quantize_reference,
        (_examples.normal(7, 384).half(), 128),
    ),
}
