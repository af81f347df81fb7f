"""Ten publicly reported bugs of GPU kernels and launchers, each rewritten small by a model.

Only the root cause is taken from a report. Each buggy launcher is right on its example, and
`fixed=True` mends it. Floating-point arithmetic is done in float32. A reference asserts what its
kernel takes for granted.
"""

import math

import torch
import triton
import triton.language as tl
from reporting import Examples, Reported, are_floats, are_within


# The slots are loaded as int32, so a slot times the width of the cache wraps in a large cache.
@triton.jit
def cached_scores_kernel(q, cache, slots, out, length, dim, FIXED: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(length, 32)
    batch = program // tiles
    times = program % tiles * 32 + tl.arange(0, 32)
    slot = tl.load(slots + batch * length + times, times < length, other=0)
    if FIXED:
        slot = slot.to(tl.int64)
    rows = cache + slot[:, None] * dim
    acc = tl.zeros([32], tl.float32)
    for start in range(0, dim, 64):
        cols = start + tl.arange(0, 64)
        query = tl.load(q + batch * dim + cols, cols < dim, other=0.0).to(tl.float32)
        keys = tl.load(rows + cols, (times < length)[:, None] & (cols < dim), other=0.0)
        acc += tl.sum(keys.to(tl.float32) * query, 1)
    tl.store(out + batch * length + times, acc, times < length)


def cached_scores(q, cache, slots, *, fixed=False):
    batch, length = slots.shape
    out = q.new_empty(batch, length)
    cached_scores_kernel[(batch * triton.cdiv(length, 32),)](
        q.contiguous(), cache.contiguous(), slots.contiguous(), out, length, q.shape[1], fixed
    )
    return out


def cached_scores_reference(q, cache, slots):
    (batch, _), (size, dim) = slots.shape, cache.shape
    assert q.shape == (batch, dim)
    assert are_floats(q, cache)
    assert are_within(slots, 0, size)
    return (cache[slots.long()].float() * q[:, None].float()).sum(2).to(q.dtype)


# A program takes all the choices of 32 tokens in one range, whose length is a power of two only
# if the number of choices is. For any other number the kernel does not compile.
@triton.jit
def scaled_gates_kernel(gates, experts, scales, out, size, STEP: tl.constexpr, LANES: tl.constexpr):
    lanes = tl.arange(0, LANES)
    at = tl.program_id(0).to(tl.int64) * STEP + lanes
    inside = (lanes < STEP) & (at < size)
    expert = tl.load(experts + at, inside, other=0)
    gate = tl.load(gates + at, inside, other=0.0).to(tl.float32)
    scale = tl.load(scales + expert, inside, other=0.0).to(tl.float32)
    tl.store(out + at, gate * scale, inside)


def scaled_gates(gates, experts, scales, *, fixed=False):
    tokens, choices = gates.shape
    assert 1 <= choices <= 256
    step = 32 * choices
    lanes = triton.next_power_of_2(step) if fixed else step
    out = gates.new_empty(tokens, choices)
    scaled_gates_kernel[(triton.cdiv(tokens, 32),)](
        gates.contiguous(), experts.contiguous(), scales.contiguous(), out, out.numel(), step, lanes
    )
    return out


def scaled_gates_reference(gates, experts, scales):
    (tokens, choices), (count,) = gates.shape, scales.shape
    assert 1 <= choices <= 256
    assert experts.shape == (tokens, choices)
    assert are_floats(gates, scales)
    assert are_within(experts, 0, count)
    return (gates.float() * scales.float()[experts.long()]).to(gates.dtype)


# The launcher takes the first dimension for the rows and all the rest for the columns. With a
# third dimension the rows are too long, and overrun the weight and its gradient.
@triton.jit
def norm_input_grad_kernel(grad, x, weight, dx, terms, cols, eps, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * cols + lanes
    inside = lanes < cols
    values = tl.load(x + at, inside, other=0.0).to(tl.float32)
    upstream = tl.load(grad + at, inside, other=0.0).to(tl.float32)
    scaled = upstream * tl.load(weight + lanes, inside, other=0.0).to(tl.float32)
    centred = tl.where(inside, values - tl.sum(values) / cols, 0.0)
    inverse = tl.rsqrt(tl.sum(centred * centred) / cols + eps)
    normed = centred * inverse
    common = (tl.sum(scaled) + normed * tl.sum(scaled * normed)) / cols
    tl.store(dx + at, (scaled - common) * inverse, inside)
    tl.store(terms + at, upstream * normed, inside)


@triton.jit
def column_sum_kernel(terms, out, rows, cols):
    col = tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32)
    acc = tl.zeros([32, 32], tl.float32)
    for start in range(0, rows, 32):
        row = (start + tl.arange(0, 32).to(tl.int64))[:, None]
        acc += tl.load(terms + row * cols + col, (row < rows) & (col < cols), other=0.0)
    tl.store(out + col, tl.sum(acc, 0), col < cols)


def layer_norm_backward(grad, x, weight, *, fixed=False):
    assert 1 <= x.shape[-1] <= 16384
    if fixed:
        rows, cols = math.prod(x.shape[:-1]), x.shape[-1]
    else:
        rows, cols = x.shape[0], math.prod(x.shape[1:])
    dx, dw = x.new_empty(x.shape), weight.new_empty(weight.shape)
    terms = x.new_empty(x.shape, dtype=torch.float32)
    inputs = grad.contiguous(), x.contiguous(), weight.contiguous()
    norm_input_grad_kernel[(rows,)](*inputs, dx, terms, cols, 1e-5, triton.next_power_of_2(cols))
    column_sum_kernel[(triton.cdiv(cols, 32),)](terms, dw, rows, cols)
    return dx, dw


def layer_norm_backward_reference(grad, x, weight):
    (cols,) = weight.shape
    assert 1 <= cols == x.shape[-1] <= 16384
    assert x.dim() >= 2
    assert grad.shape == x.shape
    assert are_floats(grad, x, weight)
    centred = x.float() - x.float().mean(-1, keepdim=True)
    inverse = (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    normed, scaled = centred * inverse, grad.float() * weight.float()
    common = scaled.mean(-1, keepdim=True) + normed * (scaled * normed).mean(-1, keepdim=True)
    dw = (grad.float() * normed).flatten(0, -2).sum(0)
    return ((scaled - common) * inverse).to(x.dtype), dw.to(weight.dtype)


# The forward pass saves one state for each chunk. The backward pass works in pieces of at most 64
# steps, and expects a saved state for each piece, which is too many once a chunk is longer.
@triton.jit
def save_states_kernel(x, decay, saved, length, dim, chunk, chunks):
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(dim, 128)
    batch = program // tiles
    cols = program % tiles * 128 + tl.arange(0, 128)
    state = tl.zeros([128], tl.float32)
    for time in range(length):
        if time % chunk == 0:
            tl.store(saved + (batch * chunks + time // chunk) * dim + cols, state, cols < dim)
        row = batch * length + time
        value = tl.load(x + row * dim + cols, cols < dim, other=0.0).to(tl.float32)
        state = state * tl.load(decay + row).to(tl.float32) + value


@triton.jit
def decay_grad_kernel(
    grad, x, decay, saved, out, length, dim, chunk, chunks, span, FIXED: tl.constexpr
):
    program = tl.program_id(0).to(tl.int64)
    tiles, pieces = tl.cdiv(dim, 128), tl.cdiv(length, span)
    batch, piece = program // tiles // pieces, program // tiles % pieces
    cols = program % tiles * 128 + tl.arange(0, 128)
    first = piece * span
    index, resume = piece, first
    if FIXED:
        index = first // chunk
        resume = index * chunk
    state = tl.load(saved + (batch * chunks + index) * dim + cols, cols < dim, other=0.0)
    for time in range(resume, tl.minimum(first + span, length)):
        row = batch * length + time
        upstream = tl.load(grad + row * dim + cols, cols < dim, other=0.0).to(tl.float32)
        tl.store(out + row * dim + cols, upstream * state, (cols < dim) & (time >= first))
        value = tl.load(x + row * dim + cols, cols < dim, other=0.0).to(tl.float32)
        state = state * tl.load(decay + row).to(tl.float32) + value


def decay_grad(grad, x, decay, chunk, *, fixed=False):
    """Each channel's share of the decays' gradient, given the whole gradient of each state."""
    assert chunk >= 1
    batch, length, dim = x.shape
    grad, x, decay = grad.contiguous(), x.contiguous(), decay.contiguous()
    chunks, span, tiles = triton.cdiv(length, chunk), min(chunk, 64), triton.cdiv(dim, 128)
    saved, out = x.new_empty(batch, chunks, dim, dtype=torch.float32), x.new_empty(x.shape)
    save_states_kernel[(batch * tiles,)](x, decay, saved, length, dim, chunk, chunks)
    decay_grad_kernel[(batch * triton.cdiv(length, span) * tiles,)](
        grad, x, decay, saved, out, length, dim, chunk, chunks, span, fixed
    )
    return out


def decay_grad_reference(grad, x, decay, chunk):
    batch, length, dim = x.shape
    assert chunk >= 1
    assert (grad.shape, decay.shape) == (x.shape, (batch, length))
    assert are_floats(grad, x, decay)
    state, out = x.new_zeros(batch, dim).float(), x.new_empty(x.shape)
    for time in range(length):
        out[:, time] = grad[:, time].float() * state
        state = state * decay[:, time, None].float() + x[:, time].float()
    return out


# A state may keep more history than the filter needs. The launcher takes it to keep no more, so
# the oldest entries are used in place of the newest.
@triton.jit
def conv_step_kernel(x, state, weight, out, size, dim, width, kept, by_batch, by_channel, by_slot):
    at = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    inside = at < size
    taps = weight + at % dim * width
    history = state + at // dim * by_batch + at % dim * by_channel
    newest = tl.load(x + at, inside, other=0.0).to(tl.float32)
    acc = newest * tl.load(taps + width - 1, inside, other=0.0).to(tl.float32)
    for slot in range(kept):
        old = tl.load(history, inside, other=0.0)
        tap = slot - (kept - (width - 1))
        if tap >= 0:
            acc += old.to(tl.float32) * tl.load(taps + tap, inside, other=0.0).to(tl.float32)
        tl.debug_barrier()
        tl.store(history - by_slot, old, inside & (slot > 0))
        history += by_slot
    tl.debug_barrier()
    tl.store(history - by_slot, tl.load(x + at, inside, other=0.0), inside & (kept > 0))
    tl.store(out + at, acc, inside)


def conv_step(x, state, weight, *, fixed=False):
    dim, width = weight.shape
    kept = state.shape[2] if fixed else width - 1
    out = x.new_empty(x.shape)
    conv_step_kernel[(triton.cdiv(x.numel(), 128),)](
        x.contiguous(),
        state,
        weight.contiguous(),
        out,
        x.numel(),
        dim,
        width,
        kept,
        *state.stride(),
    )
    return out


def conv_step_reference(x, state, weight):
    (batch, dim, kept), (_, width) = state.shape, weight.shape
    assert 1 <= width <= kept + 1
    assert (x.shape, weight.shape, x.dtype) == ((batch, dim), (dim, width), state.dtype)
    assert are_floats(x, weight)
    history = torch.cat([state, x[:, :, None]], 2)
    state.copy_(history[:, :, 1:])
    return (history[:, :, -width:].float() * weight.float()).sum(2).to(x.dtype)


# A drawn token is accepted if fewer than k others are strictly likelier. All that tie for the last
# place pass that test, so more than k can be accepted. The lower index should win a tie.
@triton.jit
def accept_top_k_kernel(probs, tokens, out, vocab, k, FIXED: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(tokens + row)
    own = tl.load(probs + row * vocab + token)
    count = tl.zeros([256], tl.int64)
    for start in range(0, vocab, 256):
        cols = start + tl.arange(0, 256)
        others = tl.load(probs + row * vocab + cols, cols < vocab, other=0.0)
        ahead = (others > own) | ((others != others) & (own == own))  # NaN sorts first.
        if FIXED:
            tied = (others == own) | ((others != others) & (own != own))
            ahead |= tied & (cols < token)
        count += (ahead & (cols < vocab)).to(tl.int64)
    tl.store(out + row, tl.sum(count) < k)


def accept_top_k(probs, tokens, k, *, fixed=False):
    rows, vocab = probs.shape
    out = probs.new_empty(rows, dtype=torch.bool)
    accept_top_k_kernel[(rows,)](probs.contiguous(), tokens.contiguous(), out, vocab, k, fixed)
    return out


def accept_top_k_reference(probs, tokens, k):
    rows, vocab = probs.shape
    assert k >= 0
    assert tokens.shape == (rows,)
    assert are_floats(probs)
    assert are_within(tokens, 0, vocab)
    best = probs.argsort(dim=1, descending=True, stable=True)[:, :k]
    return (best == tokens[:, None]).any(1)


# The logits are scaled for the normaliser, but the label's logit is loaded again and is not.
@triton.jit
def scaled_loss_kernel(logits, labels, out, vocab, scale, FIXED: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    peak = -float("inf")
    total = 0.0
    for start in range(0, vocab, 512):
        cols = start + tl.arange(0, 512)
        values = tl.load(logits + row * vocab + cols, cols < vocab, other=0.0).to(tl.float32)
        values = tl.where(cols < vocab, (values * scale).to(tl.float32), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(values))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        total = total * tl.exp(peak - shift) + tl.sum(tl.exp(values - shift))
        peak = new_peak
    picked = tl.load(logits + row * vocab + tl.load(labels + row)).to(tl.float32)
    if FIXED:
        picked = (picked * scale).to(tl.float32)
    tl.store(out + row, peak - picked + tl.log(total))


def scaled_loss(logits, labels, scale, *, fixed=False):
    rows, vocab = logits.shape
    out = logits.new_empty(rows)
    scaled_loss_kernel[(rows,)](
        logits.contiguous(), labels.contiguous(), out, vocab, scale, fixed, enable_fp_fusion=False
    )
    return out


def scaled_loss_reference(logits, labels, scale):
    rows, vocab = logits.shape
    assert labels.shape == (rows,)
    assert are_floats(logits)
    assert are_within(labels, 0, vocab)
    logs = (logits.float() * scale).log_softmax(1)
    return -logs.gather(1, labels.long()[:, None])[:, 0].to(logits.dtype)


# An expert of -1 marks a choice that nothing was computed for. The sum takes in its row all the
# same, with whatever was left there.
@triton.jit
def sum_choices_kernel(parts, experts, out, choices, dim, FIXED: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(dim, 128)
    token = program // tiles
    cols = program % tiles * 128 + tl.arange(0, 128)
    acc = tl.zeros([128], tl.float32)
    for choice in range(choices):
        row = token * choices + choice
        wanted = cols < dim
        if FIXED:
            wanted &= tl.load(experts + row) >= 0
        acc += tl.load(parts + row * dim + cols, wanted, other=0.0).to(tl.float32)
    tl.store(out + token * dim + cols, acc, cols < dim)


def sum_choices(parts, experts, *, fixed=False):
    tokens, choices, dim = parts.shape
    out = parts.new_empty(tokens, dim)
    sum_choices_kernel[(tokens * triton.cdiv(dim, 128),)](
        parts.contiguous(), experts.contiguous(), out, choices, dim, fixed
    )
    return out


def sum_choices_reference(parts, experts):
    tokens, choices, _ = parts.shape
    assert experts.shape == (tokens, choices)
    assert are_floats(parts)
    assert are_within(experts, -1, 2**31)
    return torch.where(experts[:, :, None] >= 0, parts.float(), 0.0).sum(1).to(parts.dtype)


# The caller says whether a head's halves or its neighbouring elements are rotated together. The
# kernel always pairs the halves.
@triton.jit
def rotary_kernel(x, cos, sin, out, pairs, heads, half, HALVES: tl.constexpr, FIXED: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256)
    inside = at < pairs
    row, pair = at // half, at % half
    first = row * half * 2 + pair
    second = first + half
    if FIXED and not HALVES:
        first = at * 2
        second = first + 1
    c = tl.load(cos + row // heads * half + pair, inside, other=0.0).to(tl.float32)
    s = tl.load(sin + row // heads * half + pair, inside, other=0.0).to(tl.float32)
    a = tl.load(x + first, inside, other=0.0).to(tl.float32)
    b = tl.load(x + second, inside, other=0.0).to(tl.float32)
    tl.store(out + first, a * c - b * s, inside)
    tl.store(out + second, b * c + a * s, inside)


def rotary(x, cos, sin, halves, *, fixed=False):
    _, heads, dim = x.shape
    out, pairs = x.new_empty(x.shape), x.numel() // 2
    inputs = x.contiguous(), cos.contiguous(), sin.contiguous()
    rotary_kernel[(triton.cdiv(pairs, 256),)](*inputs, out, pairs, heads, dim // 2, halves, fixed)
    return out


def rotary_reference(x, cos, sin, halves):
    tokens, _, dim = x.shape
    half = dim // 2
    assert dim % 2 == 0
    assert cos.shape == sin.shape == (tokens, half)
    assert are_floats(x, cos, sin)
    first = slice(0, half) if halves else slice(0, dim, 2)
    second = slice(half, dim) if halves else slice(1, dim, 2)
    a, b = x[:, :, first].float(), x[:, :, second].float()
    c, s = cos[:, None].float(), sin[:, None].float()
    out = x.new_empty(x.shape)
    out[:, :, first], out[:, :, second] = a * c - b * s, b * c + a * s
    return out


# The number of key heads is read from the queries' shape. Where several query heads share a key
# head, the kernel runs past the keys.
@triton.jit
def rotate_heads_kernel(x, cos, sin, pairs, heads, half, by_token, by_head, by_col):
    at = tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256)
    inside = at < pairs
    token, head, pair = at // half // heads, at // half % heads, at % half
    row = x + token * by_token + head * by_head
    first, second = row + pair * by_col, row + (pair + half) * by_col
    c = tl.load(cos + token * half + pair, inside, other=0.0).to(tl.float32)
    s = tl.load(sin + token * half + pair, inside, other=0.0).to(tl.float32)
    a = tl.load(first, inside, other=0.0).to(tl.float32)
    b = tl.load(second, inside, other=0.0).to(tl.float32)
    tl.store(first, a * c - b * s, inside)
    tl.store(second, b * c + a * s, inside)


def rotate_both(q, k, cos, sin, *, fixed=False):
    tokens, half = cos.shape
    for x, heads in (q, q.shape[1]), (k, k.shape[1] if fixed else q.shape[1]):
        pairs = tokens * heads * half
        rotate_heads_kernel[(triton.cdiv(pairs, 256),)](
            x, cos.contiguous(), sin.contiguous(), pairs, heads, half, *x.stride()
        )


def rotate_both_reference(q, k, cos, sin):
    new_q, new_k = rotary_reference(q, cos, sin, True), rotary_reference(k, cos, sin, True)
    q.copy_(new_q)
    k.copy_(new_k)


_examples = Examples(seed=2)


REPORTED = {
    "int32_cache_slot": Reported(
        "https://github.com/sgl-project/sglang/pull/9344",
        cached_scores,
        cached_scores_reference,
        (_examples.normal(3, 64), _examples.normal(200, 64), _examples.integers(0, 200, 3, 40)),
    ),
    "range_of_top_k": Reported(
        "https://github.com/vllm-project/vllm/pull/46406",
        scaled_gates,
        scaled_gates_reference,
        (_examples.uniform(50, 4), _examples.integers(0, 16, 50, 4), _examples.uniform(16)),
    ),
    "first_dim_as_rows": Reported(
        "https://github.com/flagos-ai/FlagGems/issues/5490",
        layer_norm_backward,
        layer_norm_backward_reference,
        (_examples.normal(20, 96), _examples.normal(20, 96), _examples.normal(96)),
    ),
    "fewer_saved_states": Reported(
        "https://github.com/NX-AI/mlstm_kernels/pull/10",
        decay_grad,
        decay_grad_reference,
        (_examples.normal(2, 192, 24), _examples.normal(2, 192, 24), _examples.uniform(2, 192), 64),
    ),
    "state_longer_than_filter": Reported(
        "https://github.com/sgl-project/sglang/issues/38622",
        conv_step,
        conv_step_reference,
        (_examples.normal(5, 96), _examples.normal(5, 96, 3), _examples.normal(96, 4)),
    ),
    "ties_at_top_k": Reported(
        "https://github.com/flashinfer-ai/flashinfer/pull/3774",
        accept_top_k,
        accept_top_k_reference,
        (_examples.normal(19, 111).softmax(1), _examples.integers(0, 111, 19), 40),
    ),
    "reloaded_logit_unscaled": Reported(
        "https://github.com/ServiceNow/Fast-LLM/issues/228",
        scaled_loss,
        scaled_loss_reference,
        (_examples.normal(12, 700), _examples.integers(0, 700, 12, dtype=torch.int64), 1.0),
    ),
    "skipped_choice_summed": Reported(
        "https://github.com/vllm-project/vllm/pull/46408",
        sum_choices,
        sum_choices_reference,
        (_examples.normal(14, 4, 160), _examples.integers(0, 8, 14, 4)),
    ),
    "pairing_flag_ignored": Reported(
        "https://github.com/vllm-project/vllm/issues/49290",
        rotary,
        rotary_reference,
        (_examples.normal(11, 4, 64), *_examples.cos_and_sin(11, 32), True),
    ),
    "key_heads_from_queries": Reported(
        "https://github.com/hpcaitech/ColossalAI/pull/6444",
        rotate_both,
        rotate_both_reference,
        (_examples.normal(20, 8, 64), _examples.normal(20, 8, 64), *_examples.cos_and_sin(20, 32)),
    ),
}
