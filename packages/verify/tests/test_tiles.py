"""Sizes grow together, as far as a kernel's own tiles and the GPU's limits ask."""

from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from launchers import randn

from opstrata.emulator import emulate
from opstrata.verify import verify

EXAMPLE = randn(24, 40, dtype=torch.float16), randn(40, 56, dtype=torch.float16)


@triton.jit
def product_kernel(a, b, c, M, N, K, TILE: tl.constexpr, DEPTH: tl.constexpr, BUG: tl.constexpr):
    down, across = tl.cdiv(M, TILE), tl.cdiv(N, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for tile in range(tl.program_id(0).to(tl.int64), down * across, tl.num_programs(0)):
        row, column = tile // across, tile % across
        if BUG == "equal_counts":
            row = tile % down
        if BUG == "last_group":  # Right only if it is the first, or is whole.
            group = tl.minimum(down, 8)
            row = tile // (group * across) * group + tile % group
            column = tile % (group * across) // group
        if BUG != "kept_sum":
            total = tl.zeros((TILE, TILE), tl.float32)
        m = row * TILE + tl.arange(0, TILE)[:, None]
        n = column * TILE + tl.arange(0, TILE)[None, :]
        for start in range(0, K, DEPTH):
            k = start + tl.arange(0, DEPTH).to(tl.int64)
            left = tl.load(a + m * K + k[None, :], (m < M) & (k[None, :] < K), other=0)
            right = tl.load(b + k[:, None] * N + n, (n < N) & (k[:, None] < K), other=0)
            total = tl.dot(left, right, total)
        tl.store(c + m * N + n, total, (m < M) & (n < N))


def product(a, b, *, bug="", tile=64, programs=None, dtype=torch.float16):
    (rows, depth), columns = a.shape, b.shape[1]
    c = a.new_empty(rows, columns, dtype=dtype)
    programs = programs or torch.cuda.get_device_properties(a.device).multi_processor_count
    grid = (min(triton.cdiv(rows, tile) * triton.cdiv(columns, tile), programs),)
    block = max(triton.next_power_of_2(depth), 16) if bug == "whole_depth" else 32
    product_kernel[grid](a, b, c, rows, columns, depth, tile, block, bug)
    return c


def verified(reference=torch.matmul, example=EXAMPLE, case=None, **options):
    launcher = partial(lambda a, b, **options: product(a, b, **options), **options)
    return verify(launcher, example=example, reference=reference, assume="contiguous", case=case)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("tile", [64, 16, 128])
@pytest.mark.parametrize("bug", ["equal_counts", "last_group"])
def test_a_bug_that_needs_several_tiles_each_way_is_found(bug, tile):
    failure = verified(bug=bug, tile=tile).failures[0]
    sizes = dict(word.split("=") for word in failure.case.split())
    assert min(int(sizes["a_dim0"]), int(sizes["b_dim1"])) > tile


def test_a_program_takes_several_tiles_where_multiprocessors_are_few():
    sizes = "a_dim0=200 b_dim1=200"
    assert verified(bug="kept_sum", case=sizes).ok
    assert verified(case=f"{sizes} crowded").ok
    (failure,) = verified(bug="kept_sum", case=f"{sizes} crowded").failures
    assert failure.message.startswith("on a GPU with 8 multiprocessors")


@pytest.mark.exhaustive
@pytest.mark.parametrize("programs", [None, 132])
def test_a_persistent_kernel_is_found_out_whether_or_not_it_keeps_the_count(programs):
    assert verified(bug="kept_sum", programs=programs).failures
    assert verified(programs=programs).ok


@pytest.mark.exhaustive
def test_a_size_that_outgrows_shared_memory_is_a_failure():
    (failure,) = verified(bug="whole_depth", tile=128).failures
    assert (failure.kind, "shared memory" in failure.message) == ("launch limit", True)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("depth", [4096, 256, 32768])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("gpu", ["h100", "a100", "b200"])
def test_what_tensor_cores_cut_from_a_float32_result_is_no_fault(gpu, dtype, depth):
    a, b = randn(12, depth, dtype=dtype), randn(depth, 16, dtype=dtype)
    with emulate(gpu):
        example = a.cuda(), b.cuda()
        error = product(*example, dtype=torch.float32).cpu() - a.double() @ b.double()
        assert (error * (a.double() @ b.double()).sign()).mean() < 0
        for case in ("plain", "all:shifted"):
            report = verified(
                lambda a, b: a.float() @ b.float(), example, case, dtype=torch.float32
            )
            assert report.ok, report
