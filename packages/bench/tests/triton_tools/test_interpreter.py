"""The corrected interpreter, against torch's arithmetic and hand-built faults."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.libdevice import rsqrt

from opstrata.bench._triton import KernelFault, OverBudget, interpret
from opstrata.platforms import get_platform

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@triton.jit
def apply(x, out, FUNCTION: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + at, FUNCTION(tl.load(x + at)))


def applied(function, x, dtype=None):
    out = torch.empty(x.shape, dtype=dtype or x.dtype)
    with interpret():
        apply[(1,)](x, out, function, x.numel())
    return out


@triton.jit
def same(x):
    return x


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, *FP8], ids=str)
def test_narrowing_rounds_to_nearest_even_and_fp8_saturates(dtype):
    every_half = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    x = torch.cat([every_half, randn(2**16) * 100])
    largest = torch.finfo(dtype).max
    expected = (x.clamp(-largest, largest) if dtype in FP8 else x).to(dtype)
    got = applied(same, x, dtype)
    torch.testing.assert_close(got.float(), expected.float(), rtol=0, atol=0, equal_nan=True)
    widened = applied(same, expected, torch.float32)
    torch.testing.assert_close(widened, expected.float(), rtol=0, atol=0, equal_nan=True)


def test_rounding_toward_zero_drops_the_low_bits():
    @triton.jit
    def chop(x):
        return x.to(tl.bfloat16, fp_downcast_rounding="rtz")

    x = randn(256)
    expected = (x.view(torch.int32) & -(2**16)).view(torch.float32)
    assert torch.equal(applied(chop, x), expected)


def test_bfloat16_arithmetic_and_comparison_match_torch():
    @triton.jit
    def formula(x):
        return tl.where(x > 0.5, x * x + x, -x - 2.0)

    x = randn(256, dtype=torch.bfloat16)
    assert torch.equal(applied(formula, x), torch.where(x > 0.5, x * x + x, -x - 2.0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_dot_of_narrow_floats_accumulates_in_float32(dtype):
    @triton.jit
    def square(x):
        matrix = x.reshape(32, 32)
        return tl.dot(matrix, matrix).reshape(1024)

    x = randn(32, 32, dtype=dtype)
    torch.testing.assert_close(applied(square, x, torch.float32), x.float() @ x.float())


def test_libdevice_works_through_its_module_and_by_name():
    @triton.jit
    def formula(x):
        return libdevice.tanh(x) + rsqrt(x * x + 1) + tl.erf(x)

    x = randn(64)
    torch.testing.assert_close(applied(formula, x), x.tanh() + (x * x + 1).rsqrt() + x.erf())


def test_and_or_and_not_apply_to_each_element():
    @triton.jit
    def formula(x):
        return tl.where((x > -1 and x < 1) or not x < 2, x, 0.0)

    x = randn(256) * 2
    assert torch.equal(applied(formula, x), x.where((x.abs() < 1) | (x >= 2), 0))


def test_reductions_and_scans_take_any_combining_function():
    @triton.jit
    def larger(a, b):
        if a > b:  # noqa: SIM108
            result = a
        else:
            result = b
        return result

    @triton.jit
    def formula(x):
        return tl.cumsum(x, 0, reverse=True) + x.sum() + tl.argmax(x, 0) + tl.reduce(x, 0, larger)

    x = randn(16)
    expected = x.flip(0).cumsum(0).flip(0) + x.sum() + x.argmax() + x.max()
    torch.testing.assert_close(applied(formula, x), expected)


def test_a_float_argument_is_float32_and_a_loop_index_wraps():
    @triton.jit
    def kernel(x, out, factor):
        tl.store(out, tl.load(x) * factor)
        for index in range(2, 3):
            tl.store(out + 1, index * 1073741824)

    out = torch.empty(2)
    with interpret():
        kernel[(1,)](torch.tensor([60000.0]).half(), out, 2.0)
    assert out.tolist() == [120000.0, -(2.0**31)]


def test_bfloat16_atomics_add():
    @triton.jit
    def kernel(out):
        tl.atomic_add(out + tl.arange(0, 4) // 2, tl.full([4], 1.5, tl.bfloat16))

    out = torch.zeros(2, dtype=torch.bfloat16)
    with interpret():
        kernel[(3,)](out)
    assert out.tolist() == [9.0, 9.0]


@triton.jit
def copy_rows(x, out, x_stride, out_stride, N: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, N)
    tl.store(out + row * out_stride + at, tl.load(x + row * x_stride + at))


def test_a_load_from_the_gap_between_rows_is_out_of_bounds():
    x = randn(4, 16)[:, :7]
    with interpret({"x": x}), pytest.raises(KernelFault, match="offset 7 is outside x") as caught:
        copy_rows[(4,)](x, torch.empty(4, 8), 16, 8, 8)
    assert "copy_rows, test_interpreter.py:" in str(caught.value)
    line = int(str(caught.value).split(".py:")[1].split(",")[0])
    assert line == copy_rows.fn.__code__.co_firstlineno + 3


def test_a_stray_store_is_stopped_before_it_lands_in_a_neighbour():
    both = torch.zeros(2, 8)
    with interpret({"out": both[0]}), pytest.raises(KernelFault, match="outside out"):
        copy_rows[(2,)](randn(2, 8), both[0], 8, 8, 8)
    assert not both[1].any()


@pytest.mark.parametrize(
    ("in_place", "out_stride", "kind"), [(False, 4, "overlapping writes"), (True, 16, "race")]
)
def test_programs_that_depend_on_their_order_are_faults(in_place, out_stride, kind):
    x = randn(64)
    with interpret(), pytest.raises(KernelFault) as caught:
        copy_rows[(3,)](x, x if in_place else torch.empty(64), 8, out_stride, 8)
    assert caught.value.kind == kind


def test_the_last_program_to_finish_may_read_what_the_others_wrote():
    @triton.jit
    def kernel(parts, finished, out):
        tl.store(parts + tl.program_id(0), tl.program_id(0))
        if tl.atomic_add(finished, 1) == 3:
            tl.store(out, tl.sum(tl.load(parts + tl.arange(0, 4))))

    out = torch.empty(1)
    with interpret():
        kernel[(4,)](torch.empty(4), torch.zeros(1, dtype=torch.int32), out)
    assert out.item() == 6


def test_a_store_to_an_input_that_is_not_writable_is_a_fault():
    x = randn(8)
    with interpret({"x": x}, writable=()), pytest.raises(KernelFault, match="mutates_args"):
        copy_rows[(1,)](x, x, 8, 8, 8)


def test_bytes_that_another_program_loaded_are_requested_but_not_moved():
    with interpret(count_bytes=True) as run:
        copy_rows[(4,)](randn(8), torch.empty(4, 8), 0, 8, 8)
    assert (run.bytes_moved, run.bytes_requested) == (32 + 128, 128 + 128)


def test_a_grid_over_the_budget_never_starts():
    out = torch.zeros(4, 8)
    with interpret(budget=3), pytest.raises(OverBudget):
        copy_rows[(4,)](randn(4, 8), out, 8, 8, 8)
    assert not out.any()


def test_each_config_of_an_autotuner_can_be_chosen_and_none_is_remembered():
    @triton.autotune([triton.Config({"N": 1}), triton.Config({"N": 2})], key=[])
    @triton.jit
    def kernel(out, N: tl.constexpr):
        tl.store(out, N)

    out = torch.empty(2)
    for config in (0, 1):
        with interpret(config=config):
            kernel[(1,)](out[config:])
    assert out.tolist() == [1, 2]
    assert not kernel.cache


def test_a_launcher_sees_a_gpu_inside_the_block_and_nothing_stays_patched():
    x, load = randn(8), tl.load
    with interpret(platform="a100"):
        assert x.is_cuda
        assert get_platform(x.device).multiprocessors == 108
        assert torch.cuda.get_device_properties(x.device).multi_processor_count == 108
        with torch.cuda.device(x.device):
            out = torch.empty(8, device=x.device)
            copy_rows[(1,)](x, out, 8, 8, 8)
    assert torch.equal(out, x)
    assert not x.is_cuda
    assert tl.load is load
