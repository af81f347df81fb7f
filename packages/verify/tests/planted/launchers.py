"""Plain launchers, as engines have them. `variant` plants one bug or one assumption."""

import itertools

import torch
import triton
import triton.language as tl


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@triton.jit
def add_kernel(x, y, out, x_row, x_column, y_row, y_column, width, VARIANT: tl.constexpr):
    row = tl.program_id(0)
    if VARIANT != "int32":
        row = row.to(tl.int64)
    for start in range(0, 256 if VARIANT == "short_loop" else width, 128):
        columns = start + tl.arange(0, 128)
        inside = columns < width
        left = tl.load(x + row * x_row + columns * x_column, inside, other=0)
        right = tl.load(y + row * y_row + columns * y_column, inside, other=0)
        total = left + right
        if VARIANT == "drops_nan":
            total = tl.maximum(total, -1e30)
        tl.store(out + row * width + columns, total, inside)  # The store.


def add(x, y, variant: str | None = None):
    rows, width = x.shape
    x_strides, y_strides = x.stride(), y.stride()
    if variant in ("unit_stride", "short_loop"):
        x_strides, y_strides = (x.stride(0), 1), (y.stride(0), 1)
    if variant == "dense_y":
        y_strides = width, 1
    if variant == "asserts":
        assert x.is_contiguous(), "x must be a contiguous CUDA tensor"
    if variant == "by_sixteens" and width % 16:
        raise ValueError("the width must be a multiple of 16")
    if variant == "waits" and x.numel():
        x.flatten()[0].item()
    if variant == "synchronises":
        torch.cuda.synchronize()
    out = x.new_empty(x.shape)
    if variant == "output_on_cpu":
        out = torch.empty(x.shape, dtype=x.dtype)
    if variant == "int32_when_tall":
        variant = "int32" if rows > 100_000 else None
    with torch.cuda.device(None if variant == "no_device_guard" else x.device):
        add_kernel[(rows,)](x, y, out, *x_strides, *y_strides, width, variant)
    return out


def add_reference(x, y):
    return x + y


@triton.jit
def row_sums_kernel(x, out, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row, total = tl.program_id(0).to(tl.int64), tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        total += tl.load(x + row * width + columns, columns < width, other=0)
    tl.store(out + row, tl.sum(total))


def row_sums(x, variant: str | None = None):
    out, rows = x.new_empty(len(x)), len(x)
    block = 16 if variant == "block_by_batch" and rows > 20 else 128
    constant = rows if variant == "constant_rows" else 0
    with torch.cuda.device(x.device):
        row_sums_kernel[(rows,)](x.contiguous(), out, x.shape[1], constant, block)
    return out


@triton.jit
def square_kernel(a, b, out, PRECISION: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at), input_precision=PRECISION))


def square_product(a, b, precision):
    out = a.new_empty(32, 32)
    square_kernel[(1,)](a.contiguous(), b.contiguous(), out, precision)
    return out


@triton.jit
def scatter_kernel(rows, cache, slots, capacity, width, VARIANT: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    is_kept = slot >= 0 if VARIANT != "no_padding" else True
    if VARIANT == "no_last_slot":
        is_kept = is_kept & (slot < capacity - 1)
    if VARIANT == "int32_slot":
        slot = slot.to(tl.int32)
    for start in range(0, width, 128):
        columns = start + tl.arange(0, 128)
        values = tl.load(rows + token * width + columns, columns < width, other=0)
        tl.store(cache + slot * width + columns, values, (columns < width) & is_kept)


def scatter(rows, cache, slots, variant: str | None = None):
    scatter_kernel[(len(rows),)](rows, cache, slots, *cache.shape, variant)


def scatter_skipping(rows, cache, slots):
    cache[slots[slots >= 0]] = rows[slots >= 0]


def scatter_wrapping(rows, cache, slots):
    cache[slots] = rows


def scatter_in_a_loop(rows, cache, slots):
    destinations = list(cache)
    for row, slot in zip(rows, slots.tolist(), strict=True):
        destinations[slot].copy_(row)


@triton.jit
def segment_sums_kernel(x, offsets, out, longest, VARIANT: tl.constexpr):
    segment = tl.program_id(0)
    start, end = tl.load(offsets + segment), tl.load(offsets + segment + 1)
    if VARIANT == "never_empty":
        end = tl.maximum(end, start + 1)
    if VARIANT == "drops_a_full_block":
        end = tl.where((end - start) % 32 == 0, tl.maximum(end - 1, start), end)
    total = tl.zeros([32], tl.float32)
    for done in range(0, longest, 32):
        at = start + done + tl.arange(0, 32)
        total += tl.load(x + at, at < end, other=0)
    tl.store(out + segment, tl.sum(total))


def segment_sums(x, offsets, longest, variant: str | None = None):
    out = x.new_empty(len(offsets) - 1)
    segment_sums_kernel[(len(out),)](x, offsets, out, longest, variant)
    return out


def segment_sums_reference(x, offsets, longest):
    ends = offsets.tolist()
    return torch.stack([x[start:end].sum() for start, end in itertools.pairwise(ends)])


@triton.jit
def paged_sums_kernel(cache, table, lengths, out, columns, page_size, VARIANT: tl.constexpr):
    sequence = tl.program_id(0)
    length, total = tl.load(lengths + sequence), tl.zeros([32], tl.float32)
    if VARIANT == "never_full":
        length = tl.minimum(length, columns * page_size - 1)
    for start in range(0, columns * page_size, 32):
        at = start + tl.arange(0, 32)
        is_used = at < length
        is_loaded = at < columns * page_size if VARIANT == "loads_every_page" else is_used
        page = tl.load(table + sequence * columns + at // page_size, is_loaded, other=0)
        if VARIANT == "loads_whole_pages":
            is_loaded = at < tl.cdiv(length, page_size) * page_size
        values = tl.load(cache + page.to(tl.int64) * page_size + at % page_size, is_loaded, other=0)
        total += (
            values * is_used if VARIANT == "loads_whole_pages" else tl.where(is_used, values, 0)
        )
    tl.store(out + sequence, tl.sum(total))


def paged_sums(cache, table, lengths, variant: str | None = None):
    out = cache.new_empty(len(table))
    paged_sums_kernel[(len(table),)](
        cache, table, lengths, out, table.shape[1], cache.shape[1], variant
    )
    return out


def paged_sums_reference(cache, table, lengths):
    values = cache[table].flatten(1)
    return values.where(torch.arange(values.shape[1]) < lengths[:, None], 0).sum(1)
