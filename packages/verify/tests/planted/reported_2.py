"""Ten publicly reported bugs of GPU kernels and launchers, each rewritten small by a model.

Only the root cause is taken from a report. Each buggy launcher is right on its example, and
`fixed=True` mends it. A launcher and its reference refuse the same calls, by a shared check.
"""

import torch
import triton
import triton.language as tl
from reporting import Examples, Reported, are_indices, are_narrow_floats, flat_grid
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad


# The loop that zeroes the rest of a row takes the pointer to have stopped at the diagonal. With a
# config whose tile is wider than it is tall, the first loop has moved it further.
@triton.jit
def lower_outer_kernel(a, b, out, size, TALL: tl.constexpr, WIDE: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(size, TALL)
    batch, top = program // tiles, program % tiles * TALL
    rows = (top + tl.arange(0, TALL))[:, None]
    lanes = tl.arange(0, WIDE)[None, :]
    left = tl.load(a + batch * size + rows, rows < size, other=0.0).to(tl.float32)
    cursor = out + (batch * size + rows) * size + lanes
    for start in range(0, top + TALL, WIDE):
        cols = start + lanes
        right = tl.load(b + batch * size + cols, cols < size, other=0.0).to(tl.float32)
        tl.store(cursor, tl.where(cols <= rows, left * right, 0.0), (rows < size) & (cols < size))
        cursor += WIDE
    for start in range(top + TALL, size, WIDE):
        tl.store(cursor, 0.0, (rows < size) & (start + lanes < size))
        cursor += WIDE


def _tuned_lower_outer(*tiles):
    configs = [triton.Config({"TALL": tall, "WIDE": wide}) for tall, wide in tiles]
    return triton.autotune(configs, key=["size"])(lower_outer_kernel)


_any_tiles = _tuned_lower_outer((32, 32), (64, 32), (32, 64))
_tall_tiles = _tuned_lower_outer((32, 32), (64, 32))


def _check_lower_outer(a, b):
    assert are_narrow_floats(a, b)
    assert a.ndim == 2
    assert a.shape == b.shape


def lower_outer(a, b, *, fixed=False):
    _check_lower_outer(a, b)
    batch, size = a.shape
    out = a.new_empty(batch, size, size)
    if out.numel():
        kernel = _tall_tiles if fixed else _any_tiles
        kernel[lambda meta: flat_grid(batch * triton.cdiv(size, meta["TALL"]))](
            a.contiguous(), b.contiguous(), out, size
        )
    return out


def lower_outer_reference(a, b):
    _check_lower_outer(a, b)
    return (a.float()[:, :, None] * b.float()[:, None, :]).tril().to(a.dtype)


# The launch for long documents is chosen by the length of the whole pack. It has its chunks of
# four tokens on the grid's second axis, where many short documents together do not fit.
@triton.jit
def token_shift_kernel(x, opens, out, tokens, dim, tiles, CHUNKED: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    cols = (program % tiles * 64 + tl.arange(0, 64))[None, :]
    if CHUNKED:
        times = (tl.program_id(1).to(tl.int64) * 4 + tl.arange(0, 4))[:, None]
    else:
        times = (program // tiles + tl.arange(0, 1))[:, None]
    inside = (times < tokens) & (cols < dim)
    follows = tl.load(opens + times, times < tokens, other=1) == 0
    now = tl.load(x + times * dim + cols, inside, other=0.0).to(tl.float32)
    before = tl.load(x + (times - 1) * dim + cols, inside & follows, other=0.0).to(tl.float32)
    tl.store(out + times * dim + cols, before - now, inside)


def _check_token_shift(x, bounds):
    assert are_narrow_floats(x)
    assert are_indices(bounds)
    assert (x.ndim, bounds.ndim) == (2, 1)
    assert len(bounds) >= 2
    assert (int(bounds[0]), int(bounds[-1])) == (0, len(x))
    assert (bounds[1:] >= bounds[:-1]).all()


def token_shift(x, bounds, *, fixed=False):
    _check_token_shift(x, bounds)
    tokens, dim = x.shape
    opens = x.new_zeros(tokens + 1, dtype=torch.int8).index_fill_(0, bounds.long(), 1)
    tiles, chunks = triton.cdiv(dim, 64), triton.cdiv(tokens, 4)
    chunked = tokens > 4096
    if fixed:
        chunked = int(bounds.diff().max()) > 4096 and chunks <= 65535
    out = x.new_empty(tokens, dim)
    grid = (tiles, chunks) if chunked else flat_grid(tokens * tiles)
    token_shift_kernel[grid](x.contiguous(), opens, out, tokens, dim, tiles, chunked)
    return out


def token_shift_reference(x, bounds):
    _check_token_shift(x, bounds)
    before = pad(x.float(), (0, 0, 1, 0)).index_fill(0, bounds.long(), 0.0)[:-1]
    return (before - x.float()).to(x.dtype)


# Triton turns an integer argument of 1 into a constant, which has no `.to`.
@triton.jit
def draw_below_kernel(bits, out, count, high, FIXED: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256)
    word = tl.load(bits + at, at < count, other=0).to(tl.uint32, bitcast=True)
    limit = tl.cast(high, tl.int64) if FIXED else high.to(tl.int64)
    tl.store(out + at, word.to(tl.int64) % limit, at < count)


def _check_draw_below(bits, high):
    assert bits.dtype == torch.int32
    assert type(high) is int
    assert 0 < high <= 2**32


def draw_below(bits, high, *, fixed=False):
    _check_draw_below(bits, high)
    out = bits.new_empty(bits.shape, dtype=torch.int64)
    count = bits.numel()
    draw_below_kernel[flat_grid(triton.cdiv(count, 256))](
        bits.contiguous(), out, count, high, fixed
    )
    return out


def draw_below_reference(bits, high):
    _check_draw_below(bits, high)
    return bits.long() % 2**32 % high


# A block that holds a NaN should get a scale of NaN, as it does in torch. Triton's maximum passes
# over it, so the scale is an ordinary number.
@triton.jit
def block_quantize_kernel(x, out, scales, FIXED: tl.constexpr):
    block = tl.program_id(0).to(tl.int64)
    at = block * 32 + tl.arange(0, 32)
    values = tl.load(x + at).to(tl.float32)
    sizes = tl.abs(values)
    if FIXED:
        sizes = tl.where(values != values, float("inf"), sizes)
    exponent = tl.maximum(tl.max(sizes).to(tl.int32, bitcast=True) >> 23, 8)
    scale = ((exponent - 7) << 23).to(tl.float32, bitcast=True)
    inverse = ((261 - exponent) << 23).to(tl.float32, bitcast=True)
    tl.store(scales + block, tl.where(exponent < 255, scale, float("nan")))
    tl.store(out + at, tl.where(exponent < 255, values * inverse, float("nan")))


def _check_block_quantize(x):
    assert are_narrow_floats(x)
    assert x.ndim == 2
    assert x.shape[1] % 32 == 0


def block_quantize(x, *, fixed=False):
    _check_block_quantize(x)
    out = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), x.shape[1] // 32, dtype=torch.float32)
    block_quantize_kernel[flat_grid(scales.numel())](x.contiguous(), out, scales, fixed)
    return out, scales


def block_quantize_reference(x):
    _check_block_quantize(x)
    blocks = x.float().reshape(len(x), x.shape[1] // 32, 32)
    peak = blocks.abs().amax(2).clamp(min=2.0**-119)
    scales = torch.exp2(peak.double().log2().floor() - 7).float()
    scales = torch.where(peak.isfinite(), scales, torch.nan)
    return (blocks / scales[:, :, None]).reshape(x.shape).to(torch.float8_e4m3fn), scales


# Keys past the end get a score of -inf before the scores are scaled. A scale of zero makes it NaN.
@triton.jit
def attention_kernel(q, k, v, out, queries, keys, dim, scale, FIXED: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    batch = program // queries
    cols = tl.arange(0, 128)
    query = tl.load(q + program * dim + cols, cols < dim, other=0.0).to(tl.float32)
    peak = -float("inf")
    total = 0.0
    acc = tl.zeros([128], tl.float32)
    for start in range(0, keys, 32):
        times = start + tl.arange(0, 32)
        at = (batch * keys + times)[:, None] * dim + cols
        inside = (times < keys)[:, None] & (cols < dim)
        scores = tl.sum(tl.load(k + at, inside, other=0.0).to(tl.float32) * query, 1)
        if FIXED:
            scores = tl.where(times < keys, scores * scale, -float("inf"))
        else:
            scores = tl.where(times < keys, scores, -float("inf")) * scale
        scores = scores.to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(scores))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        weights = tl.exp(scores - shift)
        shrink = tl.exp(peak - shift)
        values = tl.load(v + at, inside, other=0.0).to(tl.float32)
        acc = acc * shrink + tl.sum(weights[:, None] * values, 0)
        total = total * shrink + tl.sum(weights)
        peak = new_peak
    tl.store(out + program * dim + cols, acc / total, cols < dim)


def _check_attention(q, k, v):
    assert are_narrow_floats(q, k, v)
    assert q.ndim == k.ndim == 3
    assert k.shape == v.shape == (len(q), k.shape[1], q.shape[2])
    assert 0 < k.shape[1] <= 2**30
    assert q.shape[2] <= 128


def attention(q, k, v, scale, *, fixed=False):
    _check_attention(q, k, v)
    batch, queries, dim = q.shape
    q, k, v, out = q.contiguous(), k.contiguous(), v.contiguous(), q.new_empty(q.shape)
    attention_kernel[flat_grid(batch * queries)](
        q, k, v, out, queries, k.shape[1], dim, float(scale), fixed
    )
    return out


def attention_reference(q, k, v, scale):
    _check_attention(q, k, v)
    scores = q.float() @ k.float().mT * scale
    return (scores.softmax(2) @ v.float()).to(q.dtype)


# The backward was written for a frozen weight, and gives it no gradient even if it wants one.
@triton.jit
def rms_norm_kernel(x, weight, out, inverses, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    values = tl.load(x + row * width + cols, cols < width, other=0.0).to(tl.float32)
    gains = tl.load(weight + cols, cols < width, other=0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values) / width + 1e-6)
    tl.store(inverses + row, inverse)
    tl.store(out + row * width + cols, values * inverse * gains, cols < width)


@triton.jit
def rms_norm_backward_kernel(dy, x, weight, inverses, dx, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    inverse = tl.load(inverses + row)
    normed = tl.load(x + row * width + cols, cols < width, other=0.0).to(tl.float32) * inverse
    grads = tl.load(dy + row * width + cols, cols < width, other=0.0).to(tl.float32)
    grads *= tl.load(weight + cols, cols < width, other=0.0).to(tl.float32)
    along = tl.sum(tl.where(cols < width, grads * normed, 0.0)) / width
    tl.store(dx + row * width + cols, (grads - normed * along) * inverse, cols < width)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, fixed):
        rows, width = x.shape
        out, inverses = torch.empty_like(x), x.new_empty(rows, dtype=torch.float32)
        rms_norm_kernel[flat_grid(rows)](
            x, weight, out, inverses, width, triton.next_power_of_2(width)
        )
        ctx.save_for_backward(x, weight, inverses)
        ctx.fixed = fixed
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        x, weight, inverses = ctx.saved_tensors
        rows, width = x.shape
        dx, dweight = torch.empty_like(x), None
        rms_norm_backward_kernel[flat_grid(rows)](
            dy.contiguous(), x, weight, inverses, dx, width, triton.next_power_of_2(width)
        )
        if ctx.fixed and ctx.needs_input_grad[1]:
            dweight = (x.float() * inverses[:, None] * dy.float()).sum(0).to(weight.dtype)
        return dx, dweight, None


def _check_rms_norm(x, weight):
    assert are_narrow_floats(x, weight)
    assert x.ndim == 2
    assert weight.shape == x.shape[1:]
    assert 0 < len(weight) <= 16384


def rms_norm(x, weight, *, fixed=False):
    _check_rms_norm(x, weight)
    return _RmsNorm.apply(x.contiguous(), weight.contiguous(), fixed)


def rms_norm_reference(x, weight):
    _check_rms_norm(x, weight)
    values = x.float()
    inverses = (values.square().mean(1, keepdim=True) + 1e-6).rsqrt()
    return (values * inverses * weight.float()).to(x.dtype)


def _delayed(x, lag):
    """Moves a [batch, time, channel] tensor later in time, with zeros before it."""
    return torch.cat([x.new_zeros(len(x), lag, x.shape[2]), x], 1)[:, : x.shape[1]]


def _check_conv(x, weight):
    assert are_narrow_floats(x, weight)
    assert (x.ndim, weight.ndim) == (3, 2)
    assert len(weight) == x.shape[2]
    assert 0 < weight.shape[1] <= 8


# The loads of the documents' numbers are guarded at the start of a row and not at its end, so a
# last tile that is not full reads past the tensor.
@triton.jit
def document_conv_kernel(
    x, weight, documents, out, length, dim, taps, chunks, tiles, FIXED: tl.constexpr
):
    program = tl.program_id(0).to(tl.int64)
    base = program // tiles // chunks * length
    times = (program // tiles % chunks * 32 + tl.arange(0, 32))[:, None]
    cols = (program % tiles * 32 + tl.arange(0, 32))[None, :]
    inside = (times < length) & (cols < dim)
    own = tl.load(documents + base + times, times < length, other=0)
    acc = tl.zeros([32, 32], tl.float32)
    for lag in range(taps):
        known = times >= lag
        if FIXED:
            known &= times < length
        theirs = tl.load(documents + base + times - lag, known, other=0)
        wanted = inside & known & (theirs == own)
        values = tl.load(x + (base + times - lag) * dim + cols, wanted, other=0.0)
        tap = tl.load(weight + cols * taps + lag, cols < dim, other=0.0)
        acc += values.to(tl.float32) * tap.to(tl.float32)
    tl.store(out + (base + times) * dim + cols, acc, inside)


def _check_document_conv(x, weight, documents):
    _check_conv(x, weight)
    assert are_indices(documents)
    assert documents.shape == x.shape[:2]


def document_conv(x, weight, documents, *, fixed=False):
    _check_document_conv(x, weight, documents)
    batch, length, dim = x.shape
    chunks, tiles = triton.cdiv(length, 32), triton.cdiv(dim, 32)
    x, weight, documents = x.contiguous(), weight.contiguous(), documents.contiguous()
    out = x.new_empty(x.shape)
    document_conv_kernel[flat_grid(batch * chunks * tiles)](
        x, weight, documents, out, length, dim, weight.shape[1], chunks, tiles, fixed
    )
    return out


def document_conv_reference(x, weight, documents):
    _check_document_conv(x, weight, documents)
    own = documents[:, :, None]
    return sum(
        torch.where(_delayed(own, lag) == own, _delayed(x.float(), lag), 0.0) * tap
        for lag, tap in enumerate(weight.float().T)
    ).to(x.dtype)


# The forward honours its input's strides, but the backward takes the incoming gradient to be
# dense. What comes back through a concatenation is a slice of a wider tensor.
@triton.jit
def causal_conv_kernel(
    x, weight, out, strides, length, dim, taps, chunks, tiles, STEP: tl.constexpr
):
    program = tl.program_id(0).to(tl.int64)
    batch = program // tiles // chunks
    times = (program // tiles % chunks * 32 + tl.arange(0, 32))[:, None]
    cols = (program % tiles * 32 + tl.arange(0, 32))[None, :]
    acc = tl.zeros([32, 32], tl.float32)
    for lag in range(taps):
        source = times + STEP * lag
        at = batch * strides[0] + source * strides[1] + cols * strides[2]
        values = tl.load(x + at, (source >= 0) & (source < length) & (cols < dim), other=0.0)
        tap = tl.load(weight + cols * taps + lag, cols < dim, other=0.0)
        acc += values.to(tl.float32) * tap.to(tl.float32)
    tl.store(out + (batch * length + times) * dim + cols, acc, (times < length) & (cols < dim))


def _convolve(x, strides, weight, step):
    batch, length, dim = x.shape
    chunks, tiles = triton.cdiv(length, 32), triton.cdiv(dim, 32)
    out = x.new_empty(x.shape)
    causal_conv_kernel[flat_grid(batch * chunks * tiles)](
        x, weight.contiguous(), out, strides, length, dim, weight.shape[1], chunks, tiles, step
    )
    return out


class _CausalConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, fixed):
        ctx.save_for_backward(x, weight)
        ctx.fixed = fixed
        return _convolve(x, x.stride(), weight, -1)

    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        _, length, dim = x.shape
        dx = _convolve(dy, dy.stride() if ctx.fixed else (length * dim, dim, 1), weight, 1)
        lags = range(weight.shape[1])
        dtaps = [(_delayed(x.float(), lag) * dy.float()).sum((0, 1)) for lag in lags]
        return dx, torch.stack(dtaps, 1).to(weight.dtype), None


def causal_conv(x, weight, *, fixed=False):
    _check_conv(x, weight)
    return _CausalConv.apply(x, weight, fixed)


def causal_conv_reference(x, weight):
    _check_conv(x, weight)
    values = x.float()
    return sum(_delayed(values, lag) * tap for lag, tap in enumerate(weight.float().T)).to(x.dtype)


# With no draft probabilities, the rejected token is ruled out by zeroing it in memory, loading the
# row and putting it back. Nothing orders those stores with the other threads' loads.
@triton.jit
def recover_token_kernel(
    target, rejected, noise, draft, out, vocab, BLOCK: tl.constexpr, FIXED: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    at, inside = row * vocab + cols, cols < vocab
    token = tl.load(rejected + row)
    if draft is not None:
        probs = tl.load(target + at, inside, other=0.0).to(tl.float32)
        probs -= tl.load(draft + at, inside, other=0.0).to(tl.float32)
        probs = tl.where(probs < 0, 0.0, probs)
    elif FIXED:
        probs = tl.load(target + at, inside & (cols != token), other=0.0).to(tl.float32)
    else:
        saved = tl.load(target + row * vocab + token)
        tl.store(target + row * vocab + token, 0.0)
        probs = tl.load(target + at, inside, other=0.0).to(tl.float32)
    scores = probs * tl.load(noise + at, inside, other=0.0).to(tl.float32)
    best = tl.max(tl.where(inside & (scores == scores), scores, -float("inf")))
    first_best = tl.min(tl.where(scores == best, cols, BLOCK))
    first_nan = tl.min(tl.where(scores != scores, cols, BLOCK))
    tl.store(out + row, tl.where(first_nan < BLOCK, first_nan, first_best))
    if draft is None and not FIXED:
        tl.store(target + row * vocab + token, saved)


def _check_recover_token(target, rejected, noise, draft):
    for tensor in (target, noise) if draft is None else (target, noise, draft):
        assert are_narrow_floats(tensor)
        assert tensor.shape == target.shape
    assert target.ndim == 2
    assert 0 < target.shape[1] <= 32768
    assert are_indices(rejected)
    assert rejected.shape == target.shape[:1]
    assert ((rejected >= 0) & (rejected < target.shape[1])).all()


def recover_token(target, rejected, noise, draft=None, *, fixed=False):
    _check_recover_token(target, rejected, noise, draft)
    rows, vocab = target.shape
    target, rejected, noise = target.contiguous(), rejected.contiguous(), noise.contiguous()
    draft = None if draft is None else draft.contiguous()
    out = target.new_empty(rows, dtype=torch.int64)
    recover_token_kernel[flat_grid(rows)](
        target, rejected, noise, draft, out, vocab, triton.next_power_of_2(vocab), fixed
    )
    return out


def recover_token_reference(target, rejected, noise, draft=None):
    _check_recover_token(target, rejected, noise, draft)
    if draft is None:
        probs = target.float().scatter(1, rejected.long()[:, None], 0.0)
    else:
        probs = (target.float() - draft.float()).clamp(min=0)
    return (probs * noise.float()).argmax(1)


# An expert's number may be -1, for a slot that went elsewhere. It is used as an index into the
# map of local experts all the same.
@triton.jit
def combine_experts_kernel(x, weights, ids, local, out, slots, dim, tiles, FIXED: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    token = program // tiles
    cols = program % tiles * 128 + tl.arange(0, 128)
    acc = tl.zeros([128], tl.float32)
    for slot in range(token * slots, (token + 1) * slots):
        expert = tl.load(ids + slot)
        place = tl.load(local + expert, expert >= 0, other=-1) if FIXED else tl.load(local + expert)
        if place >= 0:
            values = tl.load(x + slot * dim + cols, cols < dim, other=0.0).to(tl.float32)
            acc += values * tl.load(weights + slot).to(tl.float32)
    tl.store(out + token * dim + cols, acc, cols < dim)


def _check_combine_experts(x, weights, ids, local):
    assert are_narrow_floats(x, weights)
    assert are_indices(ids, local)
    assert (x.ndim, local.ndim) == (3, 1)
    assert weights.shape == ids.shape == x.shape[:2]
    assert ((ids >= -1) & (ids.long() < len(local))).all()


def combine_experts(x, weights, ids, local, *, fixed=False):
    _check_combine_experts(x, weights, ids, local)
    tokens, slots, dim = x.shape
    tiles = triton.cdiv(dim, 128)
    inputs = [tensor.contiguous() for tensor in (x, weights, ids, local)]
    out = x.new_empty(tokens, dim)
    combine_experts_kernel[flat_grid(tokens * tiles)](*inputs, out, slots, dim, tiles, fixed)
    return out


def combine_experts_reference(x, weights, ids, local):
    _check_combine_experts(x, weights, ids, local)
    here = torch.cat([local.new_full((1,), -1), local])[ids.long() + 1] >= 0
    terms = x.float() * weights.float()[:, :, None]
    return torch.where(here[:, :, None], terms, 0.0).sum(1).to(x.dtype)


_examples = Examples(seed=0)


REPORTED = {
    "config_overshoots_pointer": Reported(
        "https://github.com/state-spaces/mamba/pull/537",
        lower_outer,
        lower_outer_reference,
        (_examples.normal(6, 32), _examples.normal(6, 32)),
    ),
    "launch_chosen_by_packed_length": Reported(
        "https://github.com/fla-org/flash-linear-attention/issues/903",
        token_shift,
        token_shift_reference,
        (_examples.normal(100, 48), torch.tensor([0, 15, 60, 100], dtype=torch.int32)),
    ),
    "argument_of_one_is_constant": Reported(
        "https://github.com/flagos-ai/Torch-FL/issues/153",
        draw_below,
        draw_below_reference,
        (_examples.integers(-(2**31), 2**31, 12, 50), 100),
    ),
    "scale_ignores_nan": Reported(
        "https://github.com/pytorch/ao/pull/4201",
        block_quantize,
        block_quantize_reference,
        (_examples.normal(12, 128),),
    ),
    "mask_before_zero_scale": Reported(
        "https://github.com/ROCm/aotriton/issues/47",
        attention,
        attention_reference,
        (
            _examples.normal(3, 10, 64),
            _examples.normal(3, 50, 64),
            _examples.normal(3, 50, 64),
            0.125,
        ),
    ),
    "no_weight_gradient": Reported(
        "https://github.com/unslothai/unsloth/issues/4533",
        rms_norm,
        rms_norm_reference,
        (_examples.normal(14, 96).requires_grad_(), _examples.normal(96)),
    ),
    "guarded_at_one_end": Reported(
        "https://github.com/Dao-AILab/causal-conv1d/pull/101",
        document_conv,
        document_conv_reference,
        (
            _examples.normal(2, 64, 48),
            _examples.normal(48, 4),
            _examples.integers(0, 5, 2, 64).sort().values,
        ),
    ),
    "gradient_taken_as_dense": Reported(
        "https://github.com/fla-org/flash-linear-attention/pull/871",
        causal_conv,
        causal_conv_reference,
        (_examples.normal(2, 50, 24).requires_grad_(), _examples.normal(24, 4).requires_grad_()),
    ),
    "input_changed_and_restored": Reported(
        "https://github.com/vllm-project/vllm/pull/23829",
        recover_token,
        recover_token_reference,
        (
            _examples.normal(6, 500).softmax(1),
            _examples.integers(0, 500, 6),
            -1 / _examples.uniform(6, 500).log(),
            _examples.normal(6, 500).softmax(1),
        ),
    ),
    "sentinel_used_as_index": Reported(
        "https://github.com/vllm-project/vllm/pull/48371",
        combine_experts,
        combine_experts_reference,
        (
            _examples.normal(10, 3, 96),
            _examples.uniform(10, 3),
            _examples.integers(0, 8, 10, 3),
            torch.tensor([0, 1, 2, 3, -1, -1, -1, -1], dtype=torch.int32),
        ),
    ),
}
