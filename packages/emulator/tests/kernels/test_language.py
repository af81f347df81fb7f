"""Control flow, shapes, reductions and the ways of reaching memory."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from opstrata.emulator import Kind, Unsupported, emulate


@pytest.fixture(autouse=True)
def no_hazards(gpu):
    yield
    assert gpu.hazards == []


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32, device="cuda")


@triton.jit
def block(pointer, M: tl.constexpr, N: tl.constexpr):
    return pointer + tl.arange(0, M)[:, None] * N + tl.arange(0, N)


@triton.jit
def larger_by_branch(a, b):
    if a > b:
        return a
    return b


@triton.jit
def decayed(gate_before, total_before, gate, total):
    return gate_before * gate, total_before * gate + total


@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_scans_and_sorting_along_each_axis(axis):
    @triton.jit
    def kernel(x, lines, whole, AXIS: tl.constexpr):
        v, at = tl.load(block(x, 16, 16)), tl.arange(0, 16)
        tl.store(lines + at, tl.sum(v, AXIS))
        tl.store(lines + 16 + at, tl.argmax(v, AXIS))
        tl.store(lines + 32 + at, tl.reduce(v, AXIS, larger_by_branch))
        tl.store(block(whole, 16, 16), tl.cumsum(v, AXIS, reverse=True))
        tl.store(block(whole + 256, 16, 16), tl.sort(v, descending=True))
        tl.store(block(whole + 512, 16, 16), tl.flip(v, AXIS).T)

    x = torch.randn(16, 16, device="cuda")
    lines, whole = x.new_empty(3, 16), x.new_empty(3, 16, 16)
    kernel[(1,)](x, lines, whole, axis)
    torch.testing.assert_close(lines, torch.stack([x.sum(axis), x.argmax(axis), x.amax(axis)]))
    backward = x.flip(axis).cumsum(axis).flip(axis)
    expected = torch.stack([backward, x.sort(descending=True).values, x.flip(axis).T])
    torch.testing.assert_close(whole, expected)


def test_a_scan_keeps_the_order_of_a_function_that_does_not_commute():
    @triton.jit
    def kernel(gates, x, out):
        at = tl.arange(0, 32)
        _, state = tl.associative_scan((tl.load(gates + at), tl.load(x + at)), 0, decayed)
        tl.store(out + at, state)

    gates, x, out = torch.rand(3, 32, device="cuda")
    kernel[(1,)](gates, x, out)
    state = 0
    for step in range(32):
        state = state * gates[step] + x[step]
        torch.testing.assert_close(out[step], state)


def test_gather_histogram_join_and_split():
    @triton.jit
    def kernel(x, out):
        at = tl.arange(0, 8)
        v = tl.load(x + at)
        tl.store(out + at, tl.gather(v * 10, v, 0))
        tl.store(out + 8 + at, tl.histogram(v, 8, mask=at < 6))
        evens, odds = tl.split(v.reshape(4, 2))
        tl.store(out + 16 + at, tl.join(odds, evens).reshape(8))

    x, out = (
        torch.tensor([3, 3, 0, 7, 1, 3, 2, 2], dtype=torch.int32, device="cuda"),
        integers(3, 8),
    )
    kernel[(1,)](x, out)
    assert out.tolist() == [
        [70, 70, 30, 20, 30, 70, 0, 0],
        [1, 1, 0, 3, 0, 0, 0, 1],
        [3, 3, 7, 0, 3, 1, 2, 2],
    ]


@triton.jit(noinline=True)
def collatz_steps(n):
    if n <= 0:
        return -1
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def test_loops_early_returns_and_calls():
    @triton.jit
    def kernel(out, skipped):
        n = tl.program_id(0) + tl.num_programs(0) * tl.program_id(1)
        if n == skipped:
            return
        a, b = 0, 1
        for _ in range(n, 0, -1):
            a, b = b, a + b
        tl.store(out + 2 * n, a)
        tl.store(out + 2 * n + 1, collatz_steps(n))

    out = integers(8, 2)
    kernel[(4, 2)](out, 5)
    assert out.T.tolist() == [[0, 1, 1, 2, 3, 0, 8, 13], [-1, 0, 1, 7, 2, 0, 8, 16]]


def test_arguments_have_a_gpus_types():
    @triton.jit
    def kernel(x, out, factor, pair, flag):
        tl.store(out, tl.load(x) * factor)
        tl.store(out + 1, pair[0] * 1073741824)
        tl.store(out + 2, tl.where(flag, pair[1] * 2, 0))

    out = torch.empty(3, device="cuda")
    kernel[(1,)](torch.tensor([60000.0], device="cuda").half(), out, 2.0, (2, 2**40), True)
    assert out.tolist() == [120000.0, -(2.0**31), 2.0**41]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_atomics_add_from_every_lane_and_program(dtype):
    @triton.jit
    def kernel(out):
        tl.atomic_add(out + tl.arange(0, 4) // 2, tl.full([4], 3, out.dtype.element_ty))

    out = torch.zeros(2, dtype=dtype, device="cuda")
    kernel[(5,)](out)
    assert out.tolist() == [30, 30]


def test_an_atomic_maximum_of_floats_of_both_signs():
    @triton.jit
    def kernel(x, out):
        tl.atomic_max(out + tl.arange(0, 8), tl.load(x + tl.program_id(0) * 8 + tl.arange(0, 8)))

    x, out = torch.randn(3, 8, device="cuda"), torch.full((8,), -9.0, device="cuda")
    kernel[(3,)](x, out)
    assert torch.equal(out, x.amax(0))


def test_pointers_from_a_table_reach_tensors_that_are_not_arguments(fault_of):
    @triton.jit
    def kernel(table, N: tl.constexpr):
        target = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.int32))
        tl.store(target + tl.arange(0, N), tl.program_id(0) + 1)

    targets = [integers(4) for _ in range(3)]
    table = torch.tensor([each.data_ptr() for each in targets], device="cuda")
    kernel[(3,)](table, 4)
    assert [each.tolist() for each in targets] == [[1] * 4, [2] * 4, [3] * 4]
    assert fault_of(kernel[(3,)], table, 8).kind == Kind.OUT_OF_BOUNDS
    host = torch.zeros(4, dtype=torch.int32)
    assert fault_of(kernel[(1,)], table.fill_(host.data_ptr()), 4).kind == Kind.OUT_OF_BOUNDS


def test_any_integer_survives_being_a_pointer():
    @triton.jit
    def kernel(x, out):
        at = tl.arange(0, 64)
        pointers = tl.load(x + at).to(tl.pointer_type(tl.int8))
        tl.store(out + at, (pointers + 1).to(tl.int64))

    x = torch.randint(-(2**63), 2**63 - 1, (64,), device="cuda")
    out = torch.empty_like(x)
    x[0] = out.data_ptr()
    kernel[(1,)](x, out)
    assert torch.equal(out, x + 1)


@pytest.mark.skipif(triton.__version__ >= "3.9", reason="Triton 3.9 has no block pointers")
def test_block_pointers_pad_at_the_edge():
    @triton.jit
    def kernel(x, out):
        source = tl.make_block_ptr(x, (6,), (1,), (0,), (4,), (0,))
        tl.store(
            out + tl.arange(0, 4),
            tl.load(source.advance((4,)), boundary_check=(0,), padding_option="zero"),
        )

    out = torch.empty(4, device="cuda")
    kernel[(1,)](torch.arange(6.0, device="cuda"), out)
    assert out.tolist() == [4, 5, 0, 0]


@triton.jit
def copy_by_descriptor(source, out, rows):
    target = tl.make_tensor_descriptor(out, [rows, 16], [16, 1], [8, 16])
    target.store([8 * tl.program_id(0), 0], source.load([8 * tl.program_id(0), 8]))


def test_descriptors_pad_and_clip_and_need_an_allocator_on_hopper():
    x, out = torch.randn(12, 16, device="cuda"), torch.empty(12, 16, device="cuda")
    source = TensorDescriptor.from_tensor(x, [8, 16])
    triton.set_allocator(triton.runtime._allocation.NullAllocator())  # Inductor may have set one.
    with pytest.raises(RuntimeError, match="allocator"):
        copy_by_descriptor[(2,)](source, out, 12)
    with emulate("a100"):
        copy_by_descriptor[(2,)](source, out, 12)
    assert torch.equal(out, torch.nn.functional.pad(x[:, 8:], (0, 8)))


def test_a_dependent_launch_runs_after_the_one_before():
    @triton.jit
    def kernel(x):
        tl.extra.cuda.gdc_wait()
        tl.store(x, tl.load(x) + 1)
        tl.extra.cuda.gdc_launch_dependents()

    x = integers(1)
    kernel[(1,)](x, launch_pdl=True)
    kernel[(1,)](x, launch_pdl=True)
    assert x.item() == 2


def test_device_print_gives_a_line_for_each_lane(capsys):
    @triton.jit
    def kernel():
        tl.device_print("half", (tl.arange(0, 2) - tl.program_id(1)) * 0.5)
        tl.device_print("bits", tl.program_id(1) + 254, hex=True)

    kernel[(1, 2)]()
    assert capsys.readouterr().out.splitlines()[3:] == [
        "pid (0, 1, 0) idx (0) half: -0.500000",
        "pid (0, 1, 0) idx (1) half: 0.000000",
        "pid (0, 1, 0) idx () bits: 0x000000ff",
    ]


def test_device_assert_is_on_only_in_debug_as_on_a_gpu(fault_of):
    @triton.jit
    def kernel(limit):
        tl.device_assert(tl.program_id(0) < limit, "too far")

    kernel[(4,)](2)
    fault = fault_of(kernel[(4,)], 2, debug=True)
    assert (fault.kind, fault.program) == (Kind.ASSERTION, (2, 0, 0))
    assert "device-side assert triggered: too far" in str(fault)


def test_gluon_is_unsupported():
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl

    @gluon.jit
    def kernel(out):
        gl.store(out, 1)

    with pytest.raises(Unsupported, match="Gluon"):
        kernel[(1,)](integers(1))
