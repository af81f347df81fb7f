"""Ten publicly reported bugs of Triton kernels and launchers, each rewritten small by a model.

Only the root cause is taken from a report. Each buggy launcher is right on its example, and
`fixed=True` mends it. Floating-point arithmetic is done in float32.
"""

import math

import torch
import triton
import triton.language as tl
from reporting import Examples, Reported
from triton.language.extra import libdevice


# Keys before the window get a weight of zero, but their values are still loaded, and a zero
# weight does not cancel a NaN that was left there.
@triton.jit
def window_decode_kernel(q, k, v, out, first, length, dim, scale, FIXED: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(dim, 64)
    batch = program // tiles
    cols = program % tiles * 64 + tl.arange(0, 64)
    peak = -float("inf")
    total = 0.0
    acc = tl.zeros([64], tl.float32)
    for start in range(first // 32 * 32, length, 32):
        times = start + tl.arange(0, 32)
        rows = (batch * length + times)[:, None] * dim
        seen = (times >= first) & (times < length)
        scores = tl.zeros([32], tl.float32)
        for base in range(0, dim, 64):
            at = base + tl.arange(0, 64)
            query = tl.load(q + batch * dim + at, at < dim, other=0.0).to(tl.float32)
            keys = tl.load(k + rows + at, seen[:, None] & (at < dim), other=0.0)
            scores += tl.sum(keys.to(tl.float32) * query, 1)
        scores = tl.where(seen, scores * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        weights = tl.exp(scores - shift)
        shrink = tl.exp(peak - shift)
        wanted = times < length
        if FIXED:
            wanted = seen
        values = tl.load(v + rows + cols, wanted[:, None] & (cols < dim), other=0.0)
        acc = acc * shrink + tl.sum(weights[:, None] * values.to(tl.float32), 0)
        total = total * shrink + tl.sum(weights)
        peak = new_peak
    tl.store(out + batch * dim + cols, acc / total, cols < dim)


def window_decode(q, k, v, window, *, fixed=False):
    batch, length, dim = k.shape
    first = max(length - window, 0)
    if first >= length or dim == 0:
        return q.new_zeros(batch, dim)
    out = q.new_empty(batch, dim)
    window_decode_kernel[(batch * triton.cdiv(dim, 64),)](
        q.contiguous(), k.contiguous(), v.contiguous(), out, first, length, dim, dim**-0.5, fixed
    )
    return out


def window_decode_reference(q, k, v, window):
    first = max(k.shape[1] - window, 0)
    scores = (k[:, first:].float() * q[:, None].float()).sum(2) / math.sqrt(q.shape[1])
    return (scores.softmax(1)[:, :, None] * v[:, first:].float()).sum(1).to(q.dtype)


# The operands are masked in the last tile of K, but the weights' scales (one per 32) are not.
@triton.jit
def scaled_matmul_kernel(x, w, scales, out, m, n, k, groups, FIXED: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(n, 32)
    rows = (program // tiles * 16 + tl.arange(0, 16))[:, None]
    cols = (program % tiles * 32 + tl.arange(0, 32))[None, :]
    acc = tl.zeros([16, 32], tl.float32)
    for start in range(0, k, 128):
        at = start + tl.arange(0, 128)
        left = tl.load(x + rows * k + at[None, :], (rows < m) & (at[None, :] < k), other=0.0)
        inside = (cols < n) & (at[:, None] < k)
        right = tl.load(w + cols * k + at[:, None], inside, other=0)
        where = scales + cols * groups + at[:, None] // 32
        scale = tl.load(where, inside if FIXED else cols < n, other=0.0)
        right = right.to(tl.float32) * scale.to(tl.float32)
        acc = tl.dot(left.to(tl.float32), right, acc, input_precision="ieee")
    tl.store(out + rows * n + cols, acc, (rows < m) & (cols < n))


def scaled_matmul(x, w, scales, *, fixed=False):
    (m, k), n = x.shape, w.shape[0]
    out = x.new_empty(m, n)
    scaled_matmul_kernel[(triton.cdiv(m, 16) * triton.cdiv(n, 32),)](
        x.contiguous(), w.contiguous(), scales.contiguous(), out, m, n, k, scales.shape[1], fixed
    )
    return out


def scaled_matmul_reference(x, w, scales):
    group = torch.arange(w.shape[1], device=w.device) // 32
    return (x.float() @ (w.float() * scales.float()[:, group]).T).to(x.dtype)


# The address moves on with the loop and the stored value does not, so every tile of a long run
# repeats the first.
@triton.jit
def token_runs_kernel(starts, counts, ends, out, BLOCK: tl.constexpr, FIXED: tl.constexpr):
    request = tl.program_id(0)
    start = tl.load(starts + request).to(tl.int64)
    count = tl.load(counts + request).to(tl.int64)
    run = out + tl.load(ends + request) - count
    lanes = tl.arange(0, BLOCK)
    for done in range(0, count, BLOCK):
        tokens = start + lanes
        if FIXED:
            tokens += done
        tl.store(run + done + lanes, tokens, done + lanes < count)


def token_runs(starts, counts, *, fixed=False):
    ends = counts.cumsum(0)
    out = ends.new_empty(int(counts.sum()))
    token_runs_kernel[(len(counts),)](
        starts.contiguous(), counts.contiguous(), ends, out, 256, fixed
    )
    return out


def token_runs_reference(starts, counts):
    pairs = zip(starts.tolist(), counts.tolist(), strict=True)
    runs = [start + torch.arange(count, device=starts.device) for start, count in pairs]
    if not runs:
        return starts.new_empty(0, dtype=torch.int64)
    return torch.cat(runs)


# Logits are filtered in place as if they were dense, which a slice of a padded vocabulary is not.
@triton.jit
def drop_logits_kernel(logits, floors, vocab, row_stride, col_stride, FIXED: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    floor = tl.load(floors + row)
    for start in range(0, vocab, 512):
        cols = start + tl.arange(0, 512).to(tl.int64)
        if FIXED:
            where = logits + row * row_stride + cols * col_stride
        else:
            where = logits + row * vocab + cols
        values = tl.load(where, cols < vocab, other=0.0)
        tl.store(where, -float("inf"), (cols < vocab) & (values < floor))


def drop_logits(logits, floors, *, fixed=False):
    rows, vocab = logits.shape
    drop_logits_kernel[(rows,)](
        logits, floors.expand(rows).contiguous(), vocab, *logits.stride(), fixed
    )


def drop_logits_reference(logits, floors):
    logits.masked_fill_(logits < floors[:, None], -math.inf)


# The launcher takes the last dimension for the size of a channel, which holds only at rank 3.
# Above it the gradient's buffer is too small for the strides that address it.
@triton.jit
def channel_backward_kernel(dy, x, weight, dx, partial, channels, size, stride):
    plane = tl.program_id(0).to(tl.int64)
    gain = tl.load(weight + plane % channels).to(tl.float32)
    acc = tl.zeros([128], tl.float32)
    for start in range(0, size, 128):
        at = start + tl.arange(0, 128)
        grad = tl.load(dy + plane * stride + at, at < size, other=0.0).to(tl.float32)
        acc += grad * tl.load(x + plane * stride + at, at < size, other=0.0).to(tl.float32)
        tl.store(dx + plane * stride + at, grad * gain, at < size)
    tl.store(partial + plane, tl.sum(acc))


def channel_backward(dy, x, weight, *, fixed=False):
    batch, channels = dy.shape[:2]
    stride = math.prod(dy.shape[2:])
    size = dy.shape[-1]
    if fixed:
        size = stride
    dx = dy.new_empty(batch, channels, size)
    partial = dy.new_empty(batch, channels, dtype=torch.float32)
    channel_backward_kernel[(batch * channels,)](
        dy.contiguous(), x.contiguous(), weight.contiguous(), dx, partial, channels, size, stride
    )
    return dx.view(dy.shape), partial.sum(0).to(weight.dtype)


def channel_backward_reference(dy, x, weight):
    gain = weight.float().view(dy.shape[1], *[1] * (dy.ndim - 2))
    dweight = (dy.float() * x.float()).sum((0, *range(2, dy.ndim)))
    return (dy.float() * gain).to(dy.dtype), dweight.to(weight.dtype)


# A 32-bit row number times the width wraps once a tensor passes 2^31 elements.
@triton.jit
def gather_rows_kernel(x, index, out, width, FIXED: tl.constexpr):
    target = tl.program_id(0)
    source = tl.load(index + target)
    if FIXED:
        target = target.to(tl.int64)
        source = source.to(tl.int64)
    for start in range(0, width, 256):
        cols = start + tl.arange(0, 256)
        values = tl.load(x + source * width + cols, cols < width, other=0)
        tl.store(out + target * width + cols, values, cols < width)


def gather_rows(x, index, *, fixed=False):
    out = x.new_empty(len(index), x.shape[1])
    gather_rows_kernel[(len(index),)](x.contiguous(), index.contiguous(), out, x.shape[1], fixed)
    return out


def gather_rows_reference(x, index):
    return x.index_select(0, index)


# Two partial attentions that both saw no key have log-sum-exps of -inf. Subtracting their maximum
# gives NaN, where the merged row should be zero.
@triton.jit
def merge_states_kernel(a, a_lse, b, b_lse, out, dim, FIXED: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    a_log = tl.load(a_lse + row).to(tl.float32)
    b_log = tl.load(b_lse + row).to(tl.float32)
    peak = tl.maximum(a_log, b_log)
    a_mass = tl.exp(a_log - peak)
    b_mass = tl.exp(b_log - peak)
    a_share = a_mass / (a_mass + b_mass)
    b_share = b_mass / (a_mass + b_mass)
    if FIXED:
        empty = (a_log == -float("inf")) & (b_log == -float("inf"))
        a_share = tl.where(empty, 0.0, a_share)
        b_share = tl.where(empty, 0.0, b_share)
    for start in range(0, dim, 128):
        cols = start + tl.arange(0, 128)
        left = tl.load(a + row * dim + cols, cols < dim, other=0.0).to(tl.float32)
        right = tl.load(b + row * dim + cols, cols < dim, other=0.0).to(tl.float32)
        tl.store(out + row * dim + cols, left * a_share + right * b_share, cols < dim)


def merge_states(a, a_lse, b, b_lse, *, fixed=False):
    out = a.new_empty(a.shape)
    inputs = [tensor.contiguous() for tensor in (a, a_lse, b, b_lse)]
    merge_states_kernel[(a_lse.numel(),)](*inputs, out, a.shape[-1], fixed)
    return out


def merge_states_reference(a, a_lse, b, b_lse):
    logs = torch.stack([a_lse, b_lse]).float()
    shares = logs.softmax(0).masked_fill(logs.isneginf().all(0), 0.0)[..., None]
    return (a.float() * shares[0] + b.float() * shares[1]).to(a.dtype)


# tanh is written as a ratio of exponentials, which is inf / inf past about 88 times the cap.
@triton.jit
def softcap_kernel(x, out, count, cap, FIXED: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    ratio = tl.load(x + at, at < count, other=0.0).to(tl.float32) / cap
    if FIXED:
        squashed = libdevice.tanh(ratio)
    else:
        up = tl.exp(ratio)
        down = tl.exp(-ratio)
        squashed = (up - down) / (up + down)
    tl.store(out + at, cap * squashed, at < count)


def softcap(x, cap, *, fixed=False):
    out = x.new_empty(x.shape)
    softcap_kernel[(triton.cdiv(x.numel(), 1024),)](x.contiguous(), out, x.numel(), cap, fixed)
    return out


def softcap_reference(x, cap):
    return (cap * torch.tanh(x.float() / cap)).to(x.dtype)


# Sequences times heads is put on the grid's second axis, which CUDA limits to 65,535.
@triton.jit
def decayed_state_kernel(x, decay, out, length, dim, FIXED: tl.constexpr):
    if FIXED:
        tile = tl.program_id(0) % tl.cdiv(dim, 32)
        head = tl.program_id(0) // tl.cdiv(dim, 32)
    else:
        tile = tl.program_id(0)
        head = tl.program_id(1)
    head = head.to(tl.int64)
    cols = tile.to(tl.int64) * 32 + tl.arange(0, 32)
    state = tl.zeros([32], tl.float32)
    for time in range(length):
        step = head * length + time
        update = tl.load(x + step * dim + cols, cols < dim, other=0.0).to(tl.float32)
        state = state * tl.load(decay + step).to(tl.float32) + update
    tl.store(out + head * dim + cols, state, cols < dim)


def decayed_state(x, decay, *, fixed=False):
    batch, heads, length, dim = x.shape
    out = x.new_empty(batch, heads, dim)
    grid = (triton.cdiv(dim, 32), batch * heads)
    if fixed:
        grid = (math.prod(grid),)
    decayed_state_kernel[grid](x.contiguous(), decay.contiguous(), out, length, dim, fixed)
    return out


def decayed_state_reference(x, decay):
    batch, heads, length, dim = x.shape
    state = x.new_zeros(batch, heads, dim, dtype=torch.float32)
    for time in range(length):
        state = state * decay[:, :, time, None].float() + x[:, :, time].float()
    return state.to(x.dtype)


# A group is padded to a power of two, and the mask ends at the last channel of the tensor and not
# of the group. So the spare lanes read and write the next group.
@triton.jit
def group_norm_kernel(
    x, out, groups, per_group, size, eps, BLOCK: tl.constexpr, FIXED: tl.constexpr
):
    program = tl.program_id(0).to(tl.int64)
    x += program * per_group * size
    out += program * per_group * size
    limit = per_group if FIXED else (groups - program % groups) * per_group
    count = tl.cast(per_group, tl.float32) * size
    mean = 0.0
    variance = 0.0
    for sweep in tl.static_range(3):
        acc = tl.zeros([BLOCK, 64], tl.float32)
        for base in range(0, per_group, BLOCK):
            channels = base + tl.arange(0, BLOCK).to(tl.int64)[:, None]
            for start in range(0, size, 64):
                cols = start + tl.arange(0, 64)[None, :]
                mask = (channels < limit) & (cols < size)
                at = channels * size + cols
                values = tl.load(x + at, mask, other=0.0).to(tl.float32)
                centred = tl.where(mask, values - mean, 0.0)
                if sweep == 0:
                    acc += values
                elif sweep == 1:
                    acc += centred * centred
                else:
                    tl.store(out + at, centred / tl.sqrt(variance + eps), mask)
        if sweep == 0:
            mean = tl.sum(acc) / count
        elif sweep == 1:
            variance = tl.sum(acc) / count


def group_norm(x, groups, *, fixed=False):
    out = x.new_empty(x.shape)
    if x.numel() == 0:
        return out
    per_group = x.shape[1] // groups
    block = min(triton.next_power_of_2(per_group), 64)
    group_norm_kernel[(x.shape[0] * groups,)](
        x.contiguous(), out, groups, per_group, math.prod(x.shape[2:]), 1e-5, block, fixed
    )
    return out


def group_norm_reference(x, groups):
    grouped = x.float().unflatten(1, (groups, x.shape[1] // groups)).flatten(2)
    centred = grouped - grouped.mean(2, keepdim=True)
    normal = centred / (centred.square().mean(2, keepdim=True) + 1e-5).sqrt()
    return normal.reshape(x.shape).to(x.dtype)


_examples = Examples(seed=0)


REPORTED = {
    "values_outside_window": Reported(
        "https://github.com/vllm-project/vllm/pull/30887",
        window_decode,
        window_decode_reference,
        (_examples.normal(3, 64), _examples.normal(3, 100, 64), _examples.normal(3, 100, 64), 48),
    ),
    "unmasked_scale_tail": Reported(
        "https://github.com/vllm-project/vllm/pull/47323",
        scaled_matmul,
        scaled_matmul_reference,
        (
            _examples.normal(24, 256),
            _examples.integers(-8, 8, 64, 256, dtype=torch.int8),
            _examples.uniform(64, 8) / 16,
        ),
    ),
    "value_ignores_tile": Reported(
        "https://github.com/vllm-project/vllm/issues/15908",
        token_runs,
        token_runs_reference,
        (_examples.integers(0, 500, 7), _examples.integers(1, 9, 7)),
    ),
    "assumed_row_stride": Reported(
        "https://github.com/vllm-project/vllm/pull/42739",
        drop_logits,
        drop_logits_reference,
        (_examples.normal(6, 1000), _examples.uniform(6)),
    ),
    "last_dim_as_channel_size": Reported(
        "https://github.com/linkedin/Liger-Kernel/issues/1375",
        channel_backward,
        channel_backward_reference,
        (_examples.normal(4, 6, 80), _examples.normal(4, 6, 80), _examples.normal(6)),
    ),
    "int32_row_offset": Reported(
        "https://github.com/databricks/megablocks/pull/186",
        gather_rows,
        gather_rows_reference,
        (_examples.normal(40, 192), _examples.integers(0, 40, 56)),
    ),
    "both_states_empty": Reported(
        "https://github.com/vllm-project/vllm/pull/39148",
        merge_states,
        merge_states_reference,
        (
            _examples.normal(10, 4, 64),
            _examples.normal(10, 4),
            _examples.normal(10, 4, 64),
            _examples.normal(10, 4),
        ),
    ),
    "tanh_by_exponentials": Reported(
        "https://github.com/vllm-project/vllm/pull/56579",
        softcap,
        softcap_reference,
        (_examples.normal(12, 300) * 10, 50.0),
    ),
    "batch_on_short_grid_axis": Reported(
        "https://github.com/fla-org/flash-linear-attention/pull/1077",
        decayed_state,
        decayed_state_reference,
        (_examples.normal(2, 4, 20, 64), _examples.uniform(2, 4, 20)),
    ),
    "mask_reaches_next_group": Reported(
        "https://github.com/flagos-ai/FlagGems/pull/4985",
        group_norm,
        group_norm_reference,
        (_examples.normal(3, 32, 50), 4),
    ),
}
