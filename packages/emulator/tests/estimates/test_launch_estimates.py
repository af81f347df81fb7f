"""Estimates of Triton launches. What is expected comes from counting, and from the data sheets."""

import inspect
import runpy
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from opstrata.emulator import Unsupported, emulate

H100_BYTES_PER_US = 3.35e6  # The peak.
BLOCK = 1024


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def line_of(kernel, text):
    lines, first = inspect.getsourcelines(kernel.fn)
    return first + next(number for number, line in enumerate(lines) if text in line)


@triton.jit(do_not_specialize=["step"])
def copy_kernel(x, out, step, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + index * step)
    tl.store(out + index, values)


def copy(x):
    out = empty(len(x))
    copy_kernel[(len(x) // BLOCK,)](x, out, x.stride(0), BLOCK)
    return out


@triton.jit
def sum_kernel(x, lengths, out, width, passes, BLOCK: tl.constexpr):
    """Each program goes so many times over the first of its row."""
    row = tl.program_id(0).to(tl.int64)
    total, length = tl.zeros((BLOCK,), tl.float32), tl.load(lengths + row)
    for _ in range(passes):
        for start in range(0, length, BLOCK):
            total += tl.load(x + row * width + start + tl.arange(0, BLOCK))
    tl.store(out + row, tl.sum(total))


def sums(x, lengths=None, passes=3):
    if lengths is None:
        lengths = torch.full((len(x),), x.shape[1], dtype=torch.int32, device="cuda")
    return sum_kernel[(len(x),)](x, lengths, empty(len(x)), x.shape[1], passes, BLOCK)


@triton.jit
def gather_kernel(table, ids, out, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    tl.store(out + row * BLOCK + column, tl.load(table + tl.load(ids + row) * BLOCK + column))


def gather(table, ids):
    gather_kernel[(len(ids),)](table, ids, empty(len(ids), BLOCK), BLOCK)


def test_a_copy_of_gigabytes_is_bound_by_memory_and_is_neither_run_nor_listed(gpu):
    x = empty(2**31)
    cost = gpu.estimate(lambda: copy(x))
    (step,) = cost.steps
    assert (step.name, step.bound, step.doubts) == ("copy_kernel", "memory", ())
    assert step.bytes == pytest.approx(2 * x.nbytes, rel=0.01)
    assert 1 < cost.us / (2 * x.nbytes / H100_BYTES_PER_US) < 1.25
    assert gpu.launches == []
    assert "copy_kernel  memory" in str(cost)


def test_a_small_launch_is_bound_by_its_launch_and_gives_its_true_result(gpu):
    x, results = torch.randn(BLOCK, device="cuda"), []
    cost = gpu.estimate(lambda: results.append(copy(x)))
    assert (cost.bound, 3 < cost.us < 10) == ("launch", True)
    assert torch.equal(results[0], x)


def test_a_strided_load_wastes_sectors_on_its_own_line(gpu):
    x = empty(2**24, 8)[:, 0]
    load, store = gpu.estimate(lambda: copy(x)).steps[0].lines
    assert (load.line, load.access, load.tensor) == (line_of(copy_kernel, "tl.load"), "load", "x")
    assert (load.bytes, store.bytes) == (4 * len(x), 4 * len(x))
    assert (load.wasted_sectors, store.wasted_sectors) == (len(x) * 7 // 8, 0)
    assert load.memory_bytes == pytest.approx(32 * len(x), rel=0.01)


@pytest.mark.parametrize(("width", "from_memory"), [(2**11, 1), (2**18, 3)])
def test_l2_serves_a_second_pass_only_if_the_running_programs_rows_fit(gpu, width, from_memory):
    x = empty(4096, width)
    step = gpu.estimate(lambda: sums(x)).steps[-1]
    assert step.bytes == pytest.approx(from_memory * x.nbytes, rel=0.02)


def test_one_long_program_is_too_few(gpu):
    x = empty(1, 2**22)
    step = gpu.estimate(lambda: sums(x)).steps[-1]
    assert step.bound == "too few programs"
    assert step.us > 20 * 3 * x.nbytes / H100_BYTES_PER_US


def test_lengths_and_indices_are_taken_from_the_data(gpu):
    x, table = empty(4096, 2**16), empty(2**20, BLOCK)
    lengths = torch.randint(1, 9, (4096,), dtype=torch.int32, device="cuda") * BLOCK
    ragged = gpu.estimate(lambda: sums(x, lengths, passes=2))
    assert ragged.steps[0].lines[1].bytes == pytest.approx(2 * 4 * lengths.sum().item(), rel=0.03)
    every = torch.arange(2**15, device="cuda")
    for ids, rows in ((every, len(every)), (every % 10, 10)):
        cost = gpu.estimate(lambda: gather(table, ids))  # noqa: B023
        assert cost.bytes == pytest.approx((rows + len(ids)) * 4 * BLOCK, rel=0.02)
        assert cost.doubts == ()


@pytest.mark.parametrize("place", [0, 40001])
def test_one_long_row_among_many_is_found_wherever_it_lies(gpu, place):
    x = empty(2**24).expand(2**16, -1)
    lengths = torch.full((len(x),), BLOCK, dtype=torch.int32, device="cuda")
    lengths[place] = x.shape[1]
    cost = gpu.estimate(lambda: sum_kernel[(len(x),)](x, lengths, empty(len(x)), 0, 2, BLOCK))
    assert (cost.bound, cost.doubts) == ("too few programs", ())
    assert cost.steps[0].lines[1].bytes == pytest.approx(2 * 4 * lengths.sum().item(), rel=0.01)


def test_indices_that_the_call_computes_are_used_and_made_up_ones_are_named(gpu):
    table, few, many = (
        empty(2**20, BLOCK),
        torch.randn(2**12, 4, device="cuda"),
        empty(2**12, 2**10),
    )
    known = gpu.estimate(lambda: gather(table, few.argmax(1)))
    assert known.doubts == ()
    assert known.steps[-1].lines[1].memory_bytes == 4 * 4 * BLOCK
    unknown = gpu.estimate(lambda: gather(table, (2 * many).argmax(1)))
    assert unknown.doubts == (
        "gather_kernel: its work depends on ids, for which values were made up",
    )
    assert unknown.steps[-1].lines[1].memory_bytes > 500 * 4 * BLOCK  # Noise chooses at random.


def test_indices_that_were_never_written_or_that_stray_are_in_doubt_and_no_fault(gpu):
    table, unwritten = empty(8, BLOCK), empty(4, dtype=torch.int64)
    assert "never written" in gpu.estimate(lambda: gather(table, unwritten)).doubts[0]
    beyond = torch.tensor([10**6], device="cuda")
    assert "outside its tensors" in gpu.estimate(lambda: gather(table, beyond)).doubts[0]


@triton.jit
def ticket_kernel(counter, out):
    tl.store(out + tl.atomic_add(counter, 1, sem="relaxed"), tl.program_id(0))


def test_a_survey_puts_back_the_counter_that_steers_it(gpu):
    counter, out = (
        torch.zeros(1, dtype=torch.int32, device="cuda"),
        empty(50_000, dtype=torch.int32),
    )
    cost = gpu.estimate(lambda: ticket_kernel[(len(out),)](counter, out))
    assert (cost.bound, cost.doubts) == ("atomics", ())
    assert counter.item() == len(out)


@triton.jit
def count_kernel(ids, bins, BLOCK: tl.constexpr):
    chosen = tl.load(ids + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.atomic_add(bins + chosen, 1.0, sem="relaxed")


def test_atomics_on_fewer_addresses_take_longer(gpu):
    def us(count):
        ids, bins = torch.randint(count, (2**20,), device="cuda"), torch.zeros(count, device="cuda")
        return gpu.estimate(lambda: count_kernel[(len(ids) // BLOCK,)](ids, bins, BLOCK)).us

    assert us(1) > 10 * us(256) > 10 * us(2**20)


def test_a_store_outside_its_view_is_in_doubt_and_spares_the_neighbours(gpu):
    x, out = torch.ones(2 * BLOCK, device="cuda"), torch.zeros(2 * BLOCK, device="cuda")
    cost = gpu.estimate(lambda: copy_kernel[(2,)](x, out[:BLOCK], 1, BLOCK))
    assert "outside its tensors" in cost.doubts[0]
    assert out[BLOCK:].count_nonzero() == 0


@triton.jit
def product_kernel(a, b, out, N: tl.constexpr, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns, step = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.arange(0, 64)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, N, 64):
        left = tl.load(a + rows[:, None] * N + start + step[None, :])
        total = tl.dot(left, tl.load(b + columns[None, :] * N + start + step[:, None]), total)
    tl.store(out + rows[:, None] * N + columns[None, :], total)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("name", "peak"), [("h100", 989e6), ("a100", 312e6), ("b200", 2250e6)])
def test_a_product_has_its_flops_and_reads_its_operands_about_once(name, peak):
    with emulate(name) as gpu:
        a, b, out = (empty(2048, 2048, dtype=torch.bfloat16) for _ in range(3))
        cost = gpu.estimate(lambda: product_kernel[16, 16](a, b, out, 2048, 128, num_warps=8))
    assert cost.flops == 2 * 2048**3
    assert cost.bytes == pytest.approx(3 * a.nbytes, rel=0.05)
    assert cost.bound in ("tensor cores", "L2", "launch")
    assert 1.1 < cost.us / (cost.flops / peak) < 4


@triton.jit
def arithmetic_kernel(x, turns, BLOCK: tl.constexpr):
    place = x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(place)
    for _ in range(turns):
        values = tl.exp2(values - tl.max(values))
    tl.store(place, values)


def test_a_loop_of_arithmetic_is_bound_by_issue_and_grows_with_its_turns(gpu):
    x = empty(2**22)
    short, long = (
        gpu.estimate(lambda: arithmetic_kernel[(len(x) // BLOCK,)](x, turns, BLOCK))  # noqa: B023
        for turns in (101, 1001)
    )
    assert long.bound == "instruction issue"
    assert long.us / short.us == pytest.approx(9.5, rel=0.1)
    special_functions_us = 1001 * len(x) / (132 * 16 * 1980)  # 16 lanes on each multiprocessor.
    assert 1 <= long.us / special_functions_us < 2


def test_a_copy_of_a_kernels_file_has_the_same_estimate_from_the_cached_build(gpu, tmp_path):
    (tmp_path / "copied.py").write_text(Path(__file__).read_text())
    copied, x = runpy.run_path(str(tmp_path / "copied.py"), run_name=__name__), empty(2**22)
    costs = [
        gpu.estimate(lambda: kernel[(len(x) // BLOCK,)](x, 101, BLOCK))  # noqa: B023
        for kernel in (arithmetic_kernel, copied["arithmetic_kernel"])
    ]
    assert (costs[1].us, costs[1].doubts) == (costs[0].us, ())


@pytest.mark.exhaustive
def test_a_block_too_large_for_its_registers_is_bound_by_spills(gpu):
    x = empty(2**26)
    cost = gpu.estimate(lambda: arithmetic_kernel[(len(x) // 2**13,)](x, 30, 2**13, maxnreg=24))
    assert cost.bound == "spills"


def tuned_copy():
    configs = [triton.Config({"BLOCK": block}) for block in (32, BLOCK)]
    kernel, x, out = triton.autotune(configs, key=[])(copy_kernel), empty(2**24), empty(2**24)
    return lambda size: kernel[lambda meta: (size // meta["BLOCK"],)](x, out, 1)


def test_each_config_is_estimated_and_the_best_is_not_kept_for_runs_that_are_checked(gpu):
    launch = tuned_copy()
    (step,) = gpu.estimate(lambda: launch(2**24)).steps
    small, large = step.configs.values()
    assert (small.bound, large.bound, step.us) == ("tiny programs", "memory", large.us)
    assert "BLOCK=32 " in str(step)
    launch(BLOCK)
    assert [each.grid[0] for each in gpu.launches] == [32, 1, 32]


def test_an_estimate_of_only_the_first_config_says_so():
    with emulate("h100", autotune="first") as gpu:
        launch = tuned_copy()
        assert "only its first config" in gpu.estimate(lambda: launch(BLOCK)).doubts[0]


def test_a_graph_is_estimated_when_it_is_replayed_and_not_when_it_is_captured(gpu):
    x, graph = empty(2**24), torch.cuda.CUDAGraph()

    def capture():
        with torch.cuda.graph(graph):
            copy(x).mul_(2)

    assert [step.name for step in gpu.estimate(capture).steps if step.bytes > 1000] == []
    replayed, direct = gpu.estimate(graph.replay), gpu.estimate(lambda: copy(x).mul_(2))
    assert [step.name for step in replayed.steps] == ["copy_kernel", "aten::mul_"]
    assert replayed.us == pytest.approx(direct.us)


def test_what_cannot_be_estimated_is_refused_and_the_gpu_goes_on(gpu):
    with pytest.raises(TypeError, match="takes a function"):
        gpu.estimate(empty(1))
    with pytest.raises(RuntimeError, match="inside another estimate"):
        gpu.estimate(lambda: gpu.estimate(list))
    with emulate("mi300x") as amd:
        with pytest.raises(Unsupported, match="no estimate for the AMD Instinct MI300X"):
            amd.estimate(list)
        with pytest.raises(RuntimeError, match="its own GPU"):
            gpu.estimate(list)
    assert (gpu.estimate(list).us, gpu.estimate(list).bound) == (0, None)
    assert torch.ones(2**21, device="cuda").sum().item() == 2**21
