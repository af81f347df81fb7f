"""A launch that needs more shared or tensor memory than the GPU has is refused by default."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

from opstrata.emulator import emulate
from opstrata.emulator._triton import compiled

pytestmark = pytest.mark.sampled(4)


@triton.jit
def matmul(a, b, out, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    m, n, k = tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, depth, K):
        left = tl.load(a + m[:, None] * depth + start + k)
        total = tl.dot(left, tl.load(b + (start + k[:, None]) * N + n), total)
    tl.store(out + m[:, None] * N + n, total)


@triton.jit
def attention(q, kv, out, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    m, n, k = tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    queries, total = tl.load(q + m[:, None] * N + n), tl.zeros((M, N), tl.float32)
    for start in range(0, depth, K):
        scores = tl.dot(queries, tl.load(kv + (start + k[:, None]) * N + n).T)
        weights = tl.exp(scores - tl.max(scores, 1)[:, None]).to(queries.dtype)
        total = tl.dot(weights, tl.load(kv + (depth + start + k[:, None]) * N + n), total)
    tl.store(out + m[:, None] * N + n, total)


@triton.jit
def transposed_sum(a, b, out, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    m, n, total = tl.arange(0, M), tl.arange(0, N), tl.zeros((M, N), tl.float32)
    for start in tl.range(0, depth, K, num_stages=3):
        total += tl.load(a + start + m[:, None] * N + n)
    tl.store(out + m[:, None] + n * M, total)


@triton.jit
def pick(a, b, out, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    at = tl.arange(0, 128)
    tl.store(out + at, tl.gather(tl.load(a + tl.arange(0, M * N)), at * 7, 0))


def launch(kernel, tiles, dtype=torch.float16, **options):
    a, b = torch.zeros(2, 2**19, device="cuda").to(dtype)
    return kernel[(1,)](a, b, torch.empty(2**19, device="cuda"), 512, *tiles, **options)


@pytest.mark.parametrize(
    ("name", "kernel", "tiles", "stages", "resource"),
    [
        ("a100", matmul, (64, 64, 128), 8, "shared memory"),
        ("h100", matmul, (64, 64, 128), 8, "shared memory"),
        ("mi300x", matmul, (64, 64, 512), 2, "shared memory"),
        ("h100", pick, (512, 256, 16), 1, "shared memory"),
        ("b200", matmul, (256, 512, 16), 1, "tensor memory"),
    ],
)
def test_a_launch_that_would_not_fit_is_refused(name, kernel, tiles, stages, resource):
    if resource == "tensor memory" and triton.__version__ < "3.7":
        pytest.skip("a pass of Triton 3.6 fails for such a tile")
    with emulate(name) as gpu, pytest.raises(triton.OutOfResources, match=resource):
        launch(kernel, tiles, num_stages=stages, num_warps=8)
    assert gpu.launches == []


def test_the_compiler_is_asked_only_where_it_may_not_fit(monkeypatch):
    asked, ask = [], compiled.on_chip_memory
    monkeypatch.setattr(compiled, "on_chip_memory", lambda *args: asked.append(1) or ask(*args))
    with emulate("h100"):
        launch(matmul, (128, 128, 64), num_stages=3)
        assert asked == []
        kernel = launch(matmul, (64, 64, 128), num_stages=7)
        assert (asked, "real" in vars(kernel)) == ([1], False)
        assert kernel._on_chip_memory().shared_bytes == kernel.metadata.shared


EVERY_KIND = itertools.product(
    ["a100", "h100", "b200", "mi300x"],
    [matmul, attention, transposed_sum],
    [(16, 32, 32), (128, 64, 64)],
    [torch.float16, torch.float32],
    [1, 4],
)


@pytest.mark.parametrize(
    ("name", "kernel", "tiles", "dtype", "stages"),
    [
        ("b200", attention, (128, 64, 32), torch.float16, 3),
        ("a100", transposed_sum, (64, 64, 32), torch.float32, 1),
        *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in EVERY_KIND),
    ],
)
def test_the_bound_is_never_below_what_the_compiler_gives(name, kernel, tiles, dtype, stages):
    with emulate(name):
        built = kernel.warmup(
            dtype, dtype, torch.float32, 512, *tiles, grid=(1,), num_stages=stages
        )
        bound, needed = built._on_chip_bound(), built._on_chip_memory()
    assert bound.shared_bytes >= needed.shared_bytes
    assert bound.tensor_columns >= needed.tensor_columns
