"""Ten publicly reported bugs of GPU kernels and launchers, each rewritten small by a model.

Only the root cause is taken from a report. Each buggy launcher is right on its example, and
`fixed=True` mends it. Floating-point arithmetic is done in float32. A reference asserts what its
kernel takes for granted.
"""

import torch
import triton
import triton.language as tl
from reporting import Examples, Reported, are_floats, are_within


@triton.jit
def softmax_terms(row, vocab):
    """A row's largest logit, and the sum of its exponentials once that is taken off."""
    peak = -float("inf")
    total = 0.0
    for start in range(0, vocab, 512):
        cols = start + tl.arange(0, 512)
        values = tl.load(row + cols, cols < vocab, other=-float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(values))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        total = total * tl.exp(peak - shift) + tl.sum(tl.exp(values - shift))
        peak = new_peak
    return peak, total


# A tile's height is rounded to whole groups of query heads. With five heads to a group that gives
# 15, which is no power of two, and the kernel does not compile.
@triton.jit
def grouped_scores_kernel(q, k, out, tokens, length, key_heads, group, dim, ROWS: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(length, 32)
    key_head, tile = program % key_heads, program // key_heads
    rows = (tile // tiles * ROWS + tl.arange(0, ROWS))[:, None]
    times = (tile % tiles * 32 + tl.arange(0, 32))[None, :]
    token = rows // group
    query = (token * key_heads + key_head) * group + rows % group
    key = times * key_heads + key_head
    acc = tl.zeros([ROWS, 32], tl.float32)
    for start in range(0, dim, 32):
        at = start + tl.arange(0, 32)
        across, down = at[None, :], at[:, None]
        left = tl.load(q + query * dim + across, (token < tokens) & (across < dim), other=0.0)
        right = tl.load(k + key * dim + down, (times < length) & (down < dim), other=0.0)
        acc = tl.dot(left.to(tl.float32), right.to(tl.float32), acc, input_precision="ieee")
    tl.store(out + query * length + times, acc, (token < tokens) & (times < length))


def grouped_scores(q, k, *, fixed=False):
    (tokens, heads, dim), (length, key_heads, _) = q.shape, k.shape
    assert 1 <= key_heads <= heads
    group = heads // key_heads
    rows = 16 if fixed else max(16 // group, 1) * group
    out = q.new_empty(tokens, heads, length)
    programs = triton.cdiv(tokens * group, rows) * triton.cdiv(length, 32) * key_heads
    grouped_scores_kernel[(programs,)](
        q.contiguous(), k.contiguous(), out, tokens, length, key_heads, group, dim, rows
    )
    return out


def grouped_scores_reference(q, k):
    (_, heads, dim), (_, key_heads, key_dim) = q.shape, k.shape
    assert 1 <= key_heads <= heads
    assert (heads % key_heads, key_dim) == (0, dim)
    assert are_floats(q, k)
    keys = k.float().repeat_interleave(heads // key_heads, 1)
    return torch.einsum("thd,lhd->thl", q.float(), keys).to(q.dtype)


# The losses are not reduced, so each has its own upstream gradient. The backward pass reads that
# as one number, which is right only for a plain sum or mean of the losses.
@triton.jit
def token_losses_kernel(logits, labels, out, vocab):
    row = tl.program_id(0).to(tl.int64)
    peak, total = softmax_terms(logits + row * vocab, vocab)
    picked = tl.load(logits + row * vocab + tl.load(labels + row)).to(tl.float32)
    tl.store(out + row, peak - picked + tl.log(total))


@triton.jit
def token_losses_grad_kernel(logits, labels, upstream, out, vocab, FIXED: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    peak, total = softmax_terms(logits + row * vocab, vocab)
    label = tl.load(labels + row)
    factor = tl.load(upstream + row if FIXED else upstream).to(tl.float32)
    for start in range(0, vocab, 512):
        cols = start + tl.arange(0, 512)
        values = tl.load(logits + row * vocab + cols, cols < vocab, other=0.0).to(tl.float32)
        grad = tl.exp(values - peak) / total * factor - tl.where(cols == label, factor, 0.0)
        tl.store(out + row * vocab + cols, grad, cols < vocab)


class TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels, fixed):
        rows, vocab = logits.shape
        out = logits.new_empty(rows)
        token_losses_kernel[(rows,)](logits, labels, out, vocab)
        ctx.save_for_backward(logits, labels)
        ctx.fixed = fixed
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, upstream):
        logits, labels = ctx.saved_tensors
        rows, vocab = logits.shape
        out = logits.new_empty(rows, vocab)
        token_losses_grad_kernel[(rows,)](
            logits, labels, upstream.contiguous(), out, vocab, ctx.fixed
        )
        return out, None, None


def token_losses(logits, labels, *, fixed=False):
    return TokenLosses.apply(logits.contiguous(), labels.contiguous(), fixed)


def token_losses_reference(logits, labels):
    rows, vocab = logits.shape
    assert labels.shape == (rows,)
    assert are_floats(logits)
    assert are_within(labels, 0, vocab)
    logs = logits.float().log_softmax(1)
    return -logs.gather(1, labels.long()[:, None])[:, 0].to(logits.dtype)


# The kernel takes no strides, and the launcher hands it the directions as they come. A transposed
# matrix is read in the order of its memory.
@triton.jit
def weight_norm_kernel(directions, gains, out, cols):
    row = tl.program_id(0).to(tl.int64)
    squares = tl.zeros([256], tl.float32)
    for start in range(0, cols, 256):
        at = start + tl.arange(0, 256)
        values = tl.load(directions + row * cols + at, at < cols, other=0.0).to(tl.float32)
        squares += values * values
    norm = tl.sqrt(tl.sum(squares))
    gain = tl.load(gains + row).to(tl.float32)
    for start in range(0, cols, 256):
        at = start + tl.arange(0, 256)
        values = tl.load(directions + row * cols + at, at < cols, other=0.0).to(tl.float32)
        tl.store(out + row * cols + at, values / norm * gain, at < cols)


def weight_norm(directions, gains, *, fixed=False):
    rows, cols = directions.shape
    if fixed:
        directions = directions.contiguous()
    out = directions.new_empty(rows, cols)
    weight_norm_kernel[(rows,)](directions, gains.contiguous(), out, cols)
    return out


def weight_norm_reference(directions, gains):
    rows, _ = directions.shape
    assert gains.shape == (rows,)
    assert are_floats(directions, gains)
    norms = directions.float().square().sum(1, keepdim=True).sqrt()
    return (directions.float() / norms * gains.float()[:, None]).to(directions.dtype)


# The final state holds the latest inputs, aligned to its end. Its slots are counted from a first
# token that is clamped at zero, so a sequence shorter than the state gets the wrong ones.
@triton.jit
def conv_input_grad_kernel(
    grad, state_grad, weight, out, size, length, dim, width, FIXED: tl.constexpr
):
    at = tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256)
    inside = at < size
    batch, time, channel = at // dim // length, at // dim % length, at % dim
    kept = width - 1
    first = length - kept
    if not FIXED:
        first = tl.maximum(first, 0)
    where = state_grad + (batch * dim + channel) * kept + time - first
    acc = tl.load(where, inside & (time >= first), other=0.0).to(tl.float32)
    for delay in range(width):
        used = inside & (time + delay < length)
        later = (batch * length + time + delay) * dim + channel
        tap = tl.load(weight + channel * width + kept - delay, used, other=0.0).to(tl.float32)
        acc += tl.load(grad + later, used, other=0.0).to(tl.float32) * tap
    tl.store(out + at, acc, inside)


def conv_input_grad(grad, state_grad, weight, *, fixed=False):
    _, length, dim = grad.shape
    out = grad.new_empty(grad.shape)
    inputs = grad.contiguous(), state_grad.contiguous(), weight.contiguous()
    conv_input_grad_kernel[(triton.cdiv(out.numel(), 256),)](
        *inputs, out, out.numel(), length, dim, weight.shape[1], fixed
    )
    return out


def conv_input_grad_reference(grad, state_grad, weight):
    (batch, length, dim), (_, width) = grad.shape, weight.shape
    assert (state_grad.shape, weight.shape) == ((batch, dim, width - 1), (dim, width))
    assert are_floats(grad, state_grad, weight)
    padded = grad.new_zeros(batch, width - 1 + length, dim).float()
    padded[:, length:] += state_grad.float().transpose(1, 2)
    for tap in range(width):
        padded[:, tap : tap + length] += grad.float() * weight[:, tap].float()
    return padded[:, width - 1 :].to(grad.dtype).contiguous()


# The history is read a slot at a time and then overwritten as one tile, whose elements belong to
# other threads. No barrier makes the writers wait for the readers.
@triton.jit
def conv_update_kernel(
    x,
    state,
    weight,
    out,
    dim,
    strides,
    KEPT: tl.constexpr,
    SLOTS: tl.constexpr,
    FIXED: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(dim, 256)
    batch = program // tiles
    cols = program % tiles * 256 + tl.arange(0, 256)
    inside = cols < dim
    history = state + batch * strides[0] + cols * strides[1]
    taps = weight + cols * (KEPT + 1)
    newest = tl.load(x + batch * dim + cols, inside, other=0.0)
    acc = newest.to(tl.float32) * tl.load(taps + KEPT, inside, other=0.0).to(tl.float32)
    reader = history
    for slot in tl.static_range(KEPT):
        old = tl.load(reader, inside, other=0.0).to(tl.float32)
        acc += old * tl.load(taps + slot, inside, other=0.0).to(tl.float32)
        reader += strides[2]
    slots = tl.arange(0, SLOTS).to(tl.int64)[:, None]
    tile = history[None, :] + slots * strides[2]
    moved = tl.load(tile + strides[2], inside & (slots < KEPT - 1), other=0.0)
    moved = tl.where(slots < KEPT - 1, moved, newest[None, :])
    if FIXED:
        tl.debug_barrier()
    tl.store(tile, moved, inside & (slots < KEPT))
    tl.store(out + batch * dim + cols, acc, inside)


def conv_update(x, state, weight, *, fixed=False):
    batch, dim, kept = state.shape
    assert 1 <= kept <= 16
    out, slots = x.new_empty(batch, dim), triton.next_power_of_2(kept)
    conv_update_kernel[(batch * triton.cdiv(dim, 256),)](
        x.contiguous(), state, weight.contiguous(), out, dim, state.stride(), kept, slots, fixed
    )
    return out


def conv_update_reference(x, state, weight):
    batch, dim, kept = state.shape
    assert 1 <= kept <= 16
    assert (x.shape, weight.shape, x.dtype) == ((batch, dim), (dim, kept + 1), state.dtype)
    assert are_floats(x, weight)
    history = torch.cat([state, x[:, :, None]], 2)
    state.copy_(history[:, :, 1:])
    return (history.float() * weight.float()).sum(2).to(x.dtype)


# Many narrow rows are taken several to a program. The grid rounds their number up and the buffer
# of partial sums rounds it down, so the last program writes past it and is left out of the total.
@triton.jit
def rms_weight_grad_kernel(grad, x, inverse, partial, rows, cols, ROWS: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(cols, 64)
    block = program // tiles
    row = (block * ROWS + tl.arange(0, ROWS))[:, None]
    col = program % tiles * 64 + tl.arange(0, 64)
    inside = (row < rows) & (col < cols)
    upstream = tl.load(grad + row * cols + col, inside, other=0.0).to(tl.float32)
    values = tl.load(x + row * cols + col, inside, other=0.0).to(tl.float32)
    normed = values * tl.load(inverse + row, row < rows, other=0.0).to(tl.float32)
    tl.store(partial + block * cols + col, tl.sum(upstream * normed, 0), col < cols)


def rms_weight_grad(grad, x, inverse, *, fixed=False):
    rows, cols = x.shape
    step = 8 if rows >= 1024 and cols < 64 else 1
    blocks = triton.cdiv(rows, step)
    partial = x.new_empty(blocks if fixed else rows // step, cols, dtype=torch.float32)
    rms_weight_grad_kernel[(blocks * triton.cdiv(cols, 64),)](
        grad.contiguous(), x.contiguous(), inverse.contiguous(), partial, rows, cols, step
    )
    return partial.sum(0).to(x.dtype)


def rms_weight_grad_reference(grad, x, inverse):
    rows, _ = x.shape
    assert (grad.shape, inverse.shape) == (x.shape, (rows,))
    assert are_floats(grad, x, inverse)
    return (grad.float() * (x.float() * inverse.float()[:, None])).sum(0).to(x.dtype)


# An ignored label adds nothing to the sum of the losses, but still counts in their mean.
@triton.jit
def mean_loss_kernel(logits, labels, losses, vocab, ignored):
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(labels + row)
    loss = 0.0
    if label != ignored:
        peak, total = softmax_terms(logits + row * vocab, vocab)
        loss = peak - tl.load(logits + row * vocab + label).to(tl.float32) + tl.log(total)
    tl.store(losses + row, loss)


def mean_loss(logits, labels, ignored, *, fixed=False):
    rows, vocab = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    mean_loss_kernel[(rows,)](logits.contiguous(), labels.contiguous(), losses, vocab, ignored)
    count = (labels.long() != ignored).sum() if fixed else rows
    return (losses.sum() / count).to(logits.dtype)


def mean_loss_reference(logits, labels, ignored):
    rows, vocab = logits.shape
    assert labels.shape == (rows,)
    assert are_floats(logits)
    counted = labels.long() != ignored
    assert are_within(labels[counted], 0, vocab)
    logs = logits[counted].float().log_softmax(1)
    return -logs.gather(1, labels[counted].long()[:, None]).mean().to(logits.dtype)


# Shared experts are stored after the routed ones, and have the next ids. The launcher bounds the
# ids by the number of routed experts, so the shared ones are dropped as invalid.
@triton.jit
def mix_experts_kernel(x, weights, experts, gates, out, count, choices, dim):
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(dim, 128)
    token = program // tiles
    cols = program % tiles * 128 + tl.arange(0, 128)
    values = tl.load(x + token * dim + cols, cols < dim, other=0.0).to(tl.float32)
    acc = tl.zeros([128], tl.float32)
    for choice in range(choices):
        expert = tl.load(experts + token * choices + choice).to(tl.int64)
        if expert < count:
            gate = tl.load(gates + token * choices + choice).to(tl.float32)
            weight = tl.load(weights + expert * dim + cols, cols < dim, other=0.0)
            acc += values * weight.to(tl.float32) * gate
    tl.store(out + token * dim + cols, acc, cols < dim)


def mix_experts(x, weights, experts, gates, routed, *, fixed=False):
    tokens, dim = x.shape
    count = weights.shape[0] if fixed else routed
    out = x.new_empty(tokens, dim)
    inputs = x.contiguous(), weights.contiguous(), experts.contiguous(), gates.contiguous()
    mix_experts_kernel[(tokens * triton.cdiv(dim, 128),)](*inputs, out, count, gates.shape[1], dim)
    return out


def mix_experts_reference(x, weights, experts, gates, routed):
    (count, dim), (tokens, _) = weights.shape, gates.shape
    assert 0 <= routed <= count
    assert (x.shape, experts.shape) == ((tokens, dim), gates.shape)
    assert are_floats(x, weights, gates)
    assert are_within(experts, 0, count)
    outputs = x[:, None].float() * weights[experts.long()].float()
    return (outputs * gates[:, :, None].float()).sum(1).to(x.dtype)


# A head is padded to a power of two, and only the rows are masked. The padding lanes rotate the
# next head's elements, and after the last head they leave the tensor.
@triton.jit
def rotate_pairs_kernel(
    x, cos, sin, rows, heads, half, strides, PAIRS: tl.constexpr, FIXED: tl.constexpr
):
    row = (tl.program_id(0).to(tl.int64) * 8 + tl.arange(0, 8))[:, None]
    pair = tl.arange(0, PAIRS).to(tl.int64)[None, :]
    inside = row < rows
    if FIXED:
        inside = inside & (pair < half)
    token = row // heads
    even = x + token * strides[0] + row % heads * strides[1] + pair * 2 * strides[2]
    c = tl.load(cos + token * half + pair, inside, other=0.0).to(tl.float32)
    s = tl.load(sin + token * half + pair, inside, other=0.0).to(tl.float32)
    a = tl.load(even, inside, other=0.0).to(tl.float32)
    b = tl.load(even + strides[2], inside, other=0.0).to(tl.float32)
    tl.store(even, a * c - b * s, inside)
    tl.store(even + strides[2], b * c + a * s, inside)


def rotate_pairs(x, cos, sin, *, fixed=False):
    tokens, heads, dim = x.shape
    assert 2 <= dim <= 2048
    rows, pairs = tokens * heads, triton.next_power_of_2(dim // 2)
    rotate_pairs_kernel[(triton.cdiv(rows, 8),)](
        x, cos.contiguous(), sin.contiguous(), rows, heads, dim // 2, x.stride(), pairs, fixed
    )


def rotate_pairs_reference(x, cos, sin):
    tokens, _, dim = x.shape
    assert dim in range(2, 2049, 2)
    assert cos.shape == sin.shape == (tokens, dim // 2)
    assert are_floats(x, cos, sin)
    a, b = x[:, :, 0::2].float(), x[:, :, 1::2].float()
    c, s = cos[:, None].float(), sin[:, None].float()
    x.copy_(torch.stack([a * c - b * s, b * c + a * s], 3).flatten(2))


# A scale is meant to be at least 1e-10 before it is rounded up to a power of two. The kernel puts
# that floor only under the largest magnitude, so a group of zeros or tiny values gets a lower one.
@triton.jit
def quantise_groups_kernel(x, codes, scales, group, BLOCK: tl.constexpr, FIXED: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    values = tl.load(x + index * group + lanes, lanes < group, other=0.0).to(tl.float32)
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(values)), 1e-10), 448.0)
    if FIXED:
        scale = tl.maximum(scale, 1e-10)
    bits = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    has_nan = tl.max((values != values).to(tl.int32)) > 0
    scale = tl.where(has_nan, float("nan"), bits.to(tl.float32, bitcast=True))
    tl.store(codes + index * group + lanes, tl.div_rn(values, scale), lanes < group)
    tl.store(scales + index, scale)


def quantise_groups(x, group, *, fixed=False):
    rows, cols = x.shape
    assert 1 <= group <= 4096
    codes = x.new_empty(rows, cols, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(rows, cols // group, dtype=torch.float32)
    quantise_groups_kernel[(scales.numel(),)](
        x.contiguous(), codes, scales, group, triton.next_power_of_2(group), fixed
    )
    return codes, scales


def quantise_groups_reference(x, group):
    rows, cols = x.shape
    assert 1 <= group <= 4096
    assert are_floats(x)
    groups = x.float().reshape(rows, cols // group, group)
    assert groups.numel() == x.numel()
    least = (groups.abs().amax(2).double() / 448).float().clamp(min=1e-10)
    scales = least.double().log2().ceil().exp2().float()
    return (groups / scales[:, :, None]).reshape(rows, cols).to(torch.float8_e4m3fn), scales


_examples = Examples(seed=3)


REPORTED = {
    "range_of_head_group": Reported(
        "https://github.com/vllm-project/vllm/pull/18100",
        grouped_scores,
        grouped_scores_reference,
        (_examples.normal(10, 8, 64), _examples.normal(45, 2, 64)),
    ),
    "upstream_read_as_scalar": Reported(
        "https://github.com/linkedin/Liger-Kernel/pull/680",
        token_losses,
        token_losses_reference,
        (
            _examples.normal(9, 600).requires_grad_(),
            _examples.integers(0, 600, 9, dtype=torch.int64),
        ),
    ),
    "strides_ignored": Reported(
        "https://github.com/flagos-ai/Torch-FL/pull/174",
        weight_norm,
        weight_norm_reference,
        (_examples.normal(24, 300), _examples.normal(24)),
    ),
    "sequence_shorter_than_state": Reported(
        "https://github.com/fla-org/flash-linear-attention/issues/1140",
        conv_input_grad,
        conv_input_grad_reference,
        (_examples.normal(2, 50, 32), _examples.normal(2, 32, 3), _examples.normal(32, 4)),
    ),
    "state_overwritten_while_read": Reported(
        "https://github.com/NVIDIA/TensorRT-LLM/issues/17522",
        conv_update,
        conv_update_reference,
        (_examples.normal(5, 64), _examples.normal(5, 64, 3), _examples.normal(64, 4)),
    ),
    "partial_sums_rounded_down": Reported(
        "https://github.com/BobMcDear/attorch/issues/18",
        rms_weight_grad,
        rms_weight_grad_reference,
        (_examples.normal(96, 48), _examples.normal(96, 48), _examples.uniform(96) + 0.5),
    ),
    "ignored_labels_in_mean": Reported(
        "https://github.com/ROCm/TransformerEngine/pull/336",
        mean_loss,
        mean_loss_reference,
        (_examples.normal(14, 800), _examples.integers(0, 800, 14, dtype=torch.int64), -100),
    ),
    "shared_experts_dropped": Reported(
        "https://github.com/vllm-project/vllm/pull/51632",
        mix_experts,
        mix_experts_reference,
        (
            _examples.normal(17, 192),
            _examples.normal(8, 192),
            _examples.integers(0, 8, 17, 2),
            _examples.uniform(17, 2),
            8,
        ),
    ),
    "padded_columns_unmasked": Reported(
        "https://github.com/sgl-project/sglang/issues/35096",
        rotate_pairs,
        rotate_pairs_reference,
        (_examples.normal(7, 4, 64), *_examples.cos_and_sin(7, 32)),
    ),
    "scale_floor_missing": Reported(
        "https://github.com/vllm-project/vllm/pull/53346",
        quantise_groups,
        quantise_groups_reference,
        (_examples.normal(6, 512), 128),
    ),
}
