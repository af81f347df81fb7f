"""The kernels that emulator_speed.py times. Each maker gives a launch, and the tensor it writes."""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

Case = tuple[Callable[[], object], Tensor]


def randn(device: str, *shape: int) -> Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(device, torch.float16)


@triton.jit
def rms_norm(x, weight, out, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    at = tl.program_id(0) * WIDTH + columns
    row = tl.load(x + at).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + 1e-6)
    tl.store(out + at, row * scale * tl.load(weight + columns))


def norm_case(rows: int, width: int, device: str) -> Case:
    x, weight = randn(device, rows, width), randn(device, width)
    out = torch.empty_like(x)
    return lambda: rms_norm[(rows,)](x, weight, out, width), out


@triton.jit
def matmul(a, b, out, size, TILE: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, size, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows[:, None] * size + inner, inner[None, :] < size, other=0)
        right = tl.load(b + inner[:, None] * size + columns, inner[:, None] < size, other=0)
        total = tl.dot(left, right, total)
    tl.store(out + rows[:, None] * size + columns, total)


def matmul_case(device: str) -> Case:
    a, b = randn(device, 512, 512), randn(device, 512, 512).flip(0)
    out = torch.empty_like(a)
    return lambda: matmul[(8, 8)](a, b, out, 512, 64, 32), out


@triton.jit
def attention(q, k, v, out, length, HEAD: tl.constexpr, TILE: tl.constexpr):
    base, features = tl.program_id(1) * length * HEAD, tl.arange(0, HEAD)
    queries = tl.program_id(0) * TILE + tl.arange(0, TILE)
    query = tl.load(q + base + queries[:, None] * HEAD + features)
    peak, mass = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, HEAD), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        keys = start + tl.arange(0, TILE)
        scores = tl.dot(query, tl.load(k + base + keys * HEAD + features[:, None])) * 0.125
        scores = tl.where(queries[:, None] >= keys, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        value = tl.load(v + base + keys[:, None] * HEAD + features)
        total = total * fade[:, None] + tl.dot(weights.to(tl.float16), value)
        peak, mass = new_peak, mass * fade + tl.sum(weights, 1)
    tl.store(out + base + queries[:, None] * HEAD + features, total / mass[:, None])


def attention_case(device: str) -> Case:
    q, k, v = randn(device, 3, 4, 512, 64)
    out = torch.empty_like(q)
    return lambda: attention[(8, 4)](q, k, v, out, 512, 64, 64), out


@triton.jit
def recurrence(x, gate, out, steps, WIDTH: tl.constexpr):
    at = tl.program_id(0) * steps * WIDTH + tl.arange(0, WIDTH)
    state = tl.zeros((WIDTH,), tl.float32)
    for _ in range(steps):
        keep = tl.sigmoid(tl.load(gate + at).to(tl.float32))
        state = state * keep + tl.load(x + at)
        tl.store(out + at, state)
        at += WIDTH


def recurrence_case(device: str) -> Case:
    x, gate = randn(device, 2, 8, 128, 64)
    out = torch.empty_like(x)
    return lambda: recurrence[(8,)](x, gate, out, 128, 64), out


CASES: dict[str, Callable[[str], Case]] = {
    "rms_norm, 512 x 4096": functools.partial(norm_case, 512, 4096),
    "rms_norm, 1024 x 128": functools.partial(norm_case, 1024, 128),
    "matmul, 512 cubed": matmul_case,
    "causal attention, 4 x 512 x 64": attention_case,
    "a recurrence, 8 x 128 x 64": recurrence_case,
}


@triton.jit
def locked_count(lock, total):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total, tl.load(total) + 1)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def lock_grid(programs: int) -> Callable[[], object]:
    lock, total = (torch.zeros(1, dtype=torch.int32, device="cuda") for _ in range(2))
    return lambda: locked_count[(programs,)](lock, total)


GRIDS: dict[str, Callable[[int], Callable[[], object]]] = {
    "rms_norm, 128 wide": lambda programs: norm_case(programs, 128, "cuda")[0],
    "a sum under one lock": lock_grid,
}


@triton.jit
def increment(x, program_stride, lane_stride, BLOCK: tl.constexpr):
    at = tl.program_id(0) * program_stride + tl.arange(0, BLOCK) * lane_stride
    tl.store(x + at, tl.load(x + at) + 1)


def in_place(size: int, dtype: torch.dtype, *, interleaved: bool) -> Case:
    x, programs = (
        torch.ones(size // dtype.itemsize, dtype=dtype, device="cuda"),
        size // dtype.itemsize // 256,
    )
    strides = (1, programs) if interleaved else (256, 1)
    return lambda: increment[(programs,)](x, *strides, 256), x


PATTERNS: dict[str, Callable[[int, torch.dtype], Case]] = {
    "a block for each program": functools.partial(in_place, interleaved=False),
    "programs take turns by element": functools.partial(in_place, interleaved=True),
}


@triton.jit
def follow_pointer(table, out):
    tl.store(out, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))


def through_a_table():
    out = torch.zeros(1, device="cuda")
    table = torch.tensor([out.data_ptr()], device="cuda")
    return lambda: follow_pointer[(1,)](table, out)


@triton.jit
def repeated_dot(a, b, out, count, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    m, n, k = tl.arange(0, M)[:, None], tl.arange(0, N), tl.arange(0, K)
    left, right = tl.load(a + m * K + k), tl.load(b + k[:, None] * N + n)
    total = tl.zeros((M, N), tl.float32)
    for _ in range(count):
        total = tl.dot(left, right, total)
    tl.store(out + m * N + n, total)


def only_dots(dtype: torch.dtype, rows: int, columns: int, depth: int) -> Callable[[], object]:
    a, b = (torch.randn(depth * size, device="cuda").to(dtype) for size in (rows, columns))
    out, count = torch.empty(rows, columns, device="cuda"), 2**27 // (rows * columns * depth)
    return lambda: repeated_dot[(1,)](a, b, out, count, rows, columns, depth)
