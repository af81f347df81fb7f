"""An autotuner's configs must agree, but for rounding."""

import uuid

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler import code_generator

from opstrata.emulator import Kind, emulate


def tuned(kernel, blocks=(16, 64), **options):
    configs = [triton.Config({"BLOCK": block}) for block in blocks]
    return triton.autotune(configs, key=[], **options)(kernel)


def blocks_of(count):
    return lambda meta: (triton.cdiv(count, meta["BLOCK"]),)


def ramp(size=128, dtype=torch.float32):
    return torch.arange(1, size + 1, device="cuda").to(dtype)


def findings(gpu):
    return [(each.kind, each.tensor) for each in gpu.hazards]


@triton.jit
def double(x, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at))


@triton.jit
def row_sums(x, out, width, BLOCK: tl.constexpr):
    """It drops the end of a row that is not a whole block."""
    total = tl.zeros([BLOCK], tl.float32)
    for block in range(width // BLOCK):
        total += tl.load(x + tl.program_id(0) * width + block * BLOCK + tl.arange(0, BLOCK))
    tl.store(out + tl.program_id(0), tl.sum(total))


@triton.jit
def partial_sums(x, out, BLOCK: tl.constexpr, IS_ATOMIC: tl.constexpr = False):
    total = tl.sum(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)))
    if IS_ATOMIC:
        tl.atomic_add(out, total)
    else:
        tl.store(out + tl.program_id(0), total)


@pytest.mark.parametrize("make", [torch.empty_like, torch.zeros_like])
@pytest.mark.parametrize("blocks", [(64, 16), (16, 64)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32], ids=str)
def test_a_grid_that_suits_only_one_config_is_a_fault(fault_of, make, blocks, dtype):
    fault = fault_of(tuned(double, blocks)[(2,)], ramp(dtype=dtype), make(ramp(dtype=dtype)))
    assert (fault.kind, fault.kernel, fault.tensor) == (Kind.CONFIG_MISMATCH, "double", "out")
    assert all(words in fault.message for words in ("BLOCK=16", "BLOCK=64", "96 of its"))


def test_other_values_are_a_fault_and_another_order_of_summation_is_not(gpu, fault_of):
    x, out = torch.randn(8, 4096, device="cuda"), torch.empty(8, device="cuda")
    tuned(row_sums)[(8,)](x, out, 4096)
    assert findings(gpu) == []
    assert fault_of(tuned(row_sums)[(8,)], x, out, 4080).kind == Kind.CONFIG_MISMATCH


def test_sums_that_cancel_are_no_fault(gpu):
    x = torch.randn(8, 256, device="cuda")
    tuned(row_sums)[(8,)](x - x.mean(1, keepdim=True), torch.empty(8, device="cuda"), 256)
    assert all("that is rounding" in each.message for each in gpu.hazards)


@pytest.mark.parametrize(("reset", "is_right"), [(None, False), (["out"], True)])
def test_partial_results_are_a_hazard_and_stay_behind_as_on_a_gpu(gpu, reset, is_right):
    out = torch.zeros(8, device="cuda")
    tuned(partial_sums, (64, 16, 32), reset_to_zero=reset)[blocks_of(128)](ramp(), out)
    assert findings(gpu) == [(Kind.CONFIG_MISMATCH, "out")]
    assert out[2:].ne(0).tolist() == [not is_right] * 6


def test_partial_sums_of_a_fixed_grid_are_a_hazard(gpu):
    @triton.jit
    def kernel(x, out, BLOCK: tl.constexpr):
        total = tl.zeros([BLOCK], tl.float32)
        for start in range(tl.program_id(0) * BLOCK, 1024, 4 * BLOCK):
            total += tl.load(x + start + tl.arange(0, BLOCK))
        tl.store(out + tl.program_id(0), tl.sum(total))

    tuned(kernel)[(4,)](torch.randn(1024, device="cuda"), torch.empty(4, device="cuda"))
    assert findings(gpu) == [(Kind.CONFIG_MISMATCH, "out")]


@triton.jit
def is_large(x, out, BLOCK: tl.constexpr):
    """For rows of 16 elements that are 32 apart."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at = at // 16 * 32 + at % 16
    tl.store(out + at, 2 * tl.load(x + at) > 1)


def test_a_short_grid_shows_in_booleans_in_the_inputs_own_storage_and_if_it_is_empty(fault_of):
    x = ramp(256).view(8, 32)
    flags = torch.zeros_like(x, dtype=torch.bool)
    for grid, out in (
        ((2,), flags),
        ((2,), x[:, 16:]),
        (lambda meta: (48 // meta["BLOCK"],), flags),
    ):
        out.zero_()
        assert fault_of(tuned(is_large)[grid], x[:, :16], out).kind == Kind.CONFIG_MISMATCH


def test_a_masked_score_hides_no_difference(fault_of):
    x = torch.ones(8, 80, device="cuda")
    x[7, 0] = -1e12
    out = torch.empty(8, device="cuda")
    assert fault_of(tuned(row_sums)[(8,)], x, out, 80).kind == Kind.CONFIG_MISMATCH


def test_fp8_that_is_only_loaded_excuses_nothing(gpu, fault_of):
    @triton.jit
    def kernel(a, out, depth, BLOCK: tl.constexpr):
        m, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
        for block in range(depth // BLOCK):
            rows = tl.load(a + m[:, None] * depth + block * BLOCK + tl.arange(0, BLOCK))
            total = tl.dot(rows, rows.T, total)
        tl.store(out + m[:, None] * 64 + m, total)

    a, out = torch.randn(64, 1024, device="cuda").to(torch.float8_e4m3fn), ramp(64 * 64)
    configs = [triton.Config({"BLOCK": 32}, num_warps=2), triton.Config({"BLOCK": 128})]
    triton.autotune(configs, key=[])(kernel)[(1,)](a, out, 1024)
    assert findings(gpu) == []
    short = triton.autotune(configs, key=[])(kernel)[(1,)]
    assert fault_of(short, a, out, 224).kind == Kind.CONFIG_MISMATCH


@pytest.mark.parametrize("hook", ["reset_to_zero", "restore_value"])
def test_what_a_hook_puts_back_is_compared_too(gpu, fault_of, hook):
    out = torch.zeros(1, device="cuda")
    tuned(partial_sums, **{hook: ["out"]})[blocks_of(128)](ramp(), out, IS_ATOMIC=True)
    assert (out.item(), findings(gpu)) == (128 * 129 / 2, [])
    short = tuned(partial_sums, **{hook: ["out"]})[(2,)]
    assert fault_of(short, ramp(), out, IS_ATOMIC=True).kind == Kind.CONFIG_MISMATCH


def test_an_input_that_is_also_the_output_is_updated_by_each_config(gpu):
    x = ramp()
    tuned(double)[blocks_of(128)](x, x)
    assert (x.tolist(), findings(gpu)) == ((8 * ramp()).tolist(), [])


@pytest.mark.parametrize("restored", [None, ["out"]])
def test_each_config_may_fill_the_padding(gpu, restored):
    out = torch.empty(128, device="cuda")[:100].zero_()
    tuned(double, restore_value=restored)[blocks_of(100)](ramp(), out)
    assert findings(gpu) == [(Kind.OUT_OF_BOUNDS, "out")]


def test_a_few_elements_of_a_huge_tensor_cost_little(fault_of):
    @triton.jit
    def mark_ends(cache, last, BLOCK: tl.constexpr):
        tl.store(cache, 1.0)
        tl.store(cache + last, BLOCK)

    cache = torch.zeros(2**33, device="cuda")
    assert f"offset {2**33 - 1} " in fault_of(tuned(mark_ends)[(1,)], cache, 2**33 - 1).message


def test_a_mismatch_can_be_allowed():
    with emulate(allow=["config_mismatch:double"]) as gpu:
        out = torch.empty(128, device="cuda")
        tuned(double, (64, 16))[(2,)](ramp(), out)
        assert torch.equal(out, 2 * ramp())
    assert len(gpu.allowed_faults) == 1


def test_first_launches_once_and_a_later_block_still_tries_each():
    kernel = tuned(double)
    for autotune, launches in (("first", 1), ("all", 3)):
        with emulate(autotune=autotune) as gpu:
            out = torch.empty(128, device="cuda")
            kernel[blocks_of(128)](ramp(), out)
            assert (len(gpu.launches), torch.equal(out, 2 * ramp())) == (launches, True)
    with pytest.raises(ValueError, match="'all' or 'first'"):
        emulate(autotune="fast")


@pytest.mark.parametrize("autotune", ["all", "first"])
def test_a_config_that_does_not_fit_is_passed_over(autotune):
    kernel = triton.autotune(
        [triton.Config({"BLOCK": 64}, num_warps=warps) for warps in (64, 2, 4)], key=[]
    )(double)
    with emulate(autotune=autotune):
        kernel[(2,)](ramp(), ramp())
    assert kernel.best_config.num_warps == 2


@pytest.mark.exhaustive
def test_the_command_and_the_plugin_take_the_option(python, write):
    program = """
        import torch, triton
        from kernels import total
        from opstrata.emulator import current_gpu

        def test_once():
            configs = [triton.Config({"MASKED": each}) for each in (False, True)]
            x = torch.ones(8, device="cuda")
            triton.autotune(configs, key=[])(total)[(1,)](x, torch.empty_like(x), 8)
            assert len(current_gpu().launches) == 1

        if __name__ == "__main__":
            test_once()
    """
    write("test_first.py", program)
    plugin = "-m pytest -p opstrata.emulator.pytest_plugin --emulate-gpu=h100"
    for command in ("-m opstrata.emulator --autotune=first", f"{plugin} --emulate-autotune=first"):
        status, output = python(
            *command.split(), "test_first.py", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
        )
        assert status == 0, output


@pytest.mark.parametrize(("asks", "runs"), [(False, 1), (True, 4)])
def test_warps_and_stages_share_the_front_end_unless_it_asks(gpu, monkeypatch, asks, runs):
    @triton.jit
    def kernel(out, ASKS: tl.constexpr, NEW: tl.constexpr):
        tl.store(out, tl.extra.cuda.num_warps() if ASKS else 0)

    seen, front_end = [], code_generator.ast_to_ttir
    monkeypatch.setattr(
        code_generator, "ast_to_ttir", lambda *a, **k: seen.append(1) or front_end(*a, **k)
    )
    out, new = torch.empty(1, device="cuda"), uuid.uuid4().hex  # So that no cache has it.
    for warps, stages in ((1, 2), (2, 2), (2, 3), (8, 1)):
        built = kernel[(1,)](out, asks, new, num_warps=warps, num_stages=stages)
        assert (out.item(), built.metadata.num_warps) == (warps * asks, warps)
    assert len(seen) == runs
