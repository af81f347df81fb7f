"""Accesses outside a tensor, values that nothing defined, false hints and the grid's limits."""

import pickle

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from opstrata.emulator import KernelFault, Kind, current_gpu, emulate


@triton.jit
def copy_rows(x, out, x_stride, out_stride, N: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, N)
    values = tl.load(x + row * x_stride + at)
    tl.store(out + row * out_stride + at, values)


def kinds(gpu):
    return [hazard.kind for hazard in gpu.hazards]


def test_a_fault_names_the_kernel_its_line_the_program_and_the_tensor(fault_of):
    x, out = torch.ones(30, device="cuda"), torch.empty(32, device="cuda")
    fault = fault_of(copy_rows[(4,)], x, out, 8, 8, 8)
    assert (fault.kind, fault.kernel, fault.tensor) == (Kind.OUT_OF_BOUNDS, "copy_rows", "x")
    assert (fault.file, fault.program) == (__file__, (3, 0, 0))
    assert fault.line == copy_rows.fn.__code__.co_firstlineno + 3
    assert "the load at offset 30 is outside x, which has shape [30]" in str(fault)
    assert str(pickle.loads(pickle.dumps(fault))) == str(fault)


def test_a_stray_store_is_stopped_before_it_lands_in_a_neighbour(fault_of):
    both = torch.zeros(2, 8, device="cuda")
    assert fault_of(copy_rows[(2,)], torch.ones_like(both), both[0], 8, 8, 8).tensor == "out"
    assert not both[1].any()


@triton.jit
def read_at(x, offsets, out, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + at, tl.load(x + tl.load(offsets + at)))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    order=st.permutations(range(3)),
    cuts=st.tuples(
        *[st.builds(slice, st.integers(0, 2), st.integers(3, 5), st.integers(1, 2))] * 3
    ),
    first=st.integers(-3, 130),
    step=st.sampled_from([0, 1]),
)
def test_strictly_just_a_views_own_elements_can_be_read(order, cuts, first, step):
    with emulate(strict=True) as gpu:
        view = torch.arange(125, device="cuda").view(5, 5, 5)[cuts].permute(order)
        wanted = torch.tensor([first, first + step], device="cuda")
        out = torch.empty_like(wanted)
        try:
            read_at[(1,)](view, wanted - view.storage_offset(), out, 2)
        except KernelFault:
            gpu.faults.clear()
            assert not torch.isin(wanted, view.contiguous()).all()
        else:
            assert torch.isin(wanted, view.contiguous()).all()
            assert torch.equal(out, wanted)


@pytest.mark.parametrize("offset", [-1, 2**31, 2**46, -(2**46), 2**47, 2**61 + 99, -(2**63) + 99])
def test_no_offset_however_wild_reaches_the_hosts_memory(fault_of, offset):
    x = torch.ones(64, device="cuda")
    offsets = torch.arange(0, 64, 2, device="cuda")
    offsets[17] = offset
    fault = fault_of(read_at[(1,)], x, offsets, torch.empty_like(x), 32)
    assert fault.kind == Kind.OUT_OF_BOUNDS
    assert "overflow" not in fault.message


def test_a_tensor_whose_storage_has_shrunk_has_nothing_to_read(fault_of):
    x = torch.ones(8, device="cuda")
    x.untyped_storage().resize_(16)
    assert (
        "offset 4 " in fault_of(copy_rows[(1,)], x, torch.empty(8, device="cuda"), 8, 8, 8).message
    )


def test_a_wide_load_at_an_odd_address_is_misaligned(fault_of):
    @triton.jit
    def kernel(x, out):
        tl.store(out, tl.load((x + 1).to(tl.pointer_type(tl.float32))))

    x = torch.zeros(8, dtype=torch.uint8, device="cuda")
    assert fault_of(kernel[(1,)], x, torch.empty(1, device="cuda")).kind == Kind.MISALIGNED


@triton.jit
def mark_row(x, rows, stride, WIDE: tl.constexpr):
    row = tl.load(rows)
    tl.store(x + (row.to(tl.int64) if WIDE else row) * stride, 1)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("row", "wide", "kind"),
    [
        (2**11, False, Kind.OFFSET_OVERFLOW),
        (2**12 + 1, False, Kind.OFFSET_OVERFLOW),  # It wraps round to row 1.
        (2**12 + 1, True, None),
        (2**10, False, None),
        (-1, False, Kind.OUT_OF_BOUNDS),
        (2**13, True, Kind.OUT_OF_BOUNDS),
    ],
)
def test_an_overflow_is_named_when_it_is_the_cause_and_only_then(fault_of, row, wide, kind):
    x = torch.empty(2**12 + 2, 2**20, dtype=torch.int8, device="cuda")  # Untouched, so it is free.
    arguments = x, torch.tensor([row], dtype=torch.int32, device="cuda"), 2**20, wide
    if kind is None:
        mark_row[(1,)](*arguments)
        assert x[row, 0] == 1
    else:
        assert fault_of(mark_row[(1,)], *arguments).kind == kind


def test_an_overflow_is_not_blamed_where_wider_arithmetic_would_stray_too(fault_of):
    x, rows = torch.empty(8, device="cuda"), torch.tensor([3], dtype=torch.int32, device="cuda")
    assert fault_of(mark_row[(1,)], x, rows, 2**30, False).kind == Kind.OUT_OF_BOUNDS


@triton.jit
def row_sum(x, out, n, HOW: tl.constexpr):
    at = tl.arange(0, 16)
    if HOW == "other":  # noqa: SIM108
        values = tl.load(x + at, at < n, other=0)
    else:
        values = tl.load(x + at, at < n)
    if HOW == "where":
        values = tl.where(at < n, tl.exp(values), 0)
    if HOW == "masked store":
        tl.store(out + at, values * 2, at < n)
    elif HOW == "dot":
        square = tl.broadcast_to(values[None, :], (16, 16))
        tl.store(out + at, tl.max(tl.dot(square, square.T), 1), at < n)
    else:
        tl.store(out, tl.sum(values))


@pytest.mark.parametrize("how", ["other", "where", "masked store", "sum", "dot"])
def test_a_lane_with_no_other_is_a_hazard_only_if_it_reaches_a_result(gpu, how):
    x, out = torch.ones(10, device="cuda"), torch.zeros(10, device="cuda")
    row_sum[(1,)](x, out, 10, how)
    row_sum[(1,)](x, out, 10, how)
    assert kinds(gpu) == ([Kind.UNDEFINED] if how in ("sum", "dot") else [])
    if how == "sum":
        assert (out[0], gpu.hazards[0].tensor) == (10, "x")


def test_strict_makes_a_hazard_a_fault():
    with pytest.raises(KernelFault) as caught, emulate(strict=True):
        row_sum[(1,)](torch.ones(10, device="cuda"), torch.ones(1, device="cuda"), 10, "sum")
    assert caught.value.kind == Kind.UNDEFINED


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8], ids=str
)
def test_what_nothing_wrote_is_a_hazard_once_it_reaches_a_result(gpu, dtype):
    x, out = (
        torch.empty(16, dtype=dtype, device="cuda"),
        torch.empty(16, dtype=dtype, device="cuda"),
    )
    x[:4] = 245 if dtype == torch.uint8 else 1  # Equal to a byte of the poison.
    copy_rows[(1,)](x, x[4:], 0, 0, 4)
    copy_rows[(1,)](x, out, 0, 0, 8)
    assert kinds(gpu) == []
    copy_rows[(1,)](x, out, 0, 0, 16)
    assert (kinds(gpu), gpu.hazards[0].tensor) == ([Kind.UNINITIALISED], "x")


def test_a_huge_tensor_starts_unwritten_too(gpu):
    huge = torch.empty(2**33, device="cuda")
    copy_rows[(1,)](huge[-8:], huge[:8], 0, 0, 8)
    assert kinds(gpu) == [Kind.UNINITIALISED]


def into_zeros(x):
    return torch.zeros(32, device="cuda")[::2].copy_(x)[4:12].contiguous()


@pytest.mark.parametrize(
    "copy",
    [
        lambda x: x.clone()[4:],
        into_zeros,
        lambda x: x.view(4, 4).T.contiguous(),
        lambda x: torch.cat([x[12:], x[:4]]),
        lambda x: x[torch.arange(4, 12, device="cuda")],
        lambda x: torch.zeros_like(x).index_copy_(0, torch.arange(8, device="cuda"), x[8:]),
        lambda x: x[4:].half(),
        lambda x: x[4:].bfloat16().double(),
    ],
)
def test_what_nothing_wrote_is_followed_through_torchs_copies(gpu, copy):
    x = torch.empty(16, device="cuda")
    for written, expected in ((x.clone().fill_(1), []), (x, [Kind.UNINITIALISED])):
        written[:8] = 1
        copied = copy(written)
        copy_rows[(1,)](copied, torch.empty_like(copied), 0, 0, 8)
        assert kinds(gpu) == expected


def test_an_integer_that_equals_the_poison_is_converted_like_any_other(gpu):
    x = torch.empty(4, dtype=torch.int32, device="cuda")
    x[0] = 0x7FF57FF5
    assert (x.long()[0].item(), x.double()[0].item()) == (0x7FF57FF5, 0x7FF57FF5)


def test_adding_atomically_to_an_empty_tensor_is_a_hazard_and_shows_as_nan(gpu):
    @triton.jit
    def kernel(out):
        tl.atomic_add(out, 1.0)

    out = torch.empty(1, device="cuda")
    kernel[(2,)](out)
    assert kinds(gpu) == [Kind.UNINITIALISED]
    assert out.isnan()


def test_division_by_zero_is_a_fault_unless_its_lane_is_masked(fault_of):
    @triton.jit
    def kernel(x, out, n):
        at = tl.arange(0, 8)
        tl.store(out + at, 12 // tl.load(x + at, at < n, other=0), at < n)

    x, out = torch.tensor([1, 2, 3, 0], device="cuda"), torch.zeros(4, device="cuda")
    kernel[(1,)](x, out, 3)
    assert out.tolist() == [12, 6, 4, 0]
    assert fault_of(kernel[(1,)], x, out, 4).kind == Kind.DIVISION_BY_ZERO


@triton.jit
def hinted(x, out, starts, length, HINT: tl.constexpr):
    at = tl.arange(0, 64)
    start = tl.load(starts)
    if HINT == "multiple_of":
        source = tl.multiple_of(start + at, 64)
    elif HINT == "max_contiguous":
        source = tl.max_contiguous((start + at) % length, 64)
    elif HINT == "max_constancy":
        source = tl.max_constancy((start + at) // 64, 64)
    else:
        tl.assume(start % 64 == 0)
        source = start + at
    tl.store(out + at, tl.load(x + source))


@pytest.mark.parametrize("hint", ["multiple_of", "max_contiguous", "max_constancy", "assume"])
def test_a_false_hint_is_a_fault_where_it_can_break_a_vector_access(gpu, fault_of, hint):
    x, out = torch.ones(256, device="cuda"), torch.empty(64, device="cuda")

    def launch(start):
        hinted[(1,)](x, out, torch.tensor([start], device="cuda"), 128, hint)

    launch(64)
    assert kinds(gpu) == []
    fault = fault_of(launch, 67)
    assert fault.kind == Kind.FALSE_HINT
    assert hint in fault.message
    if hint != "assume":
        launch(96)
        assert kinds(gpu) == [Kind.FALSE_HINT]


def test_a_false_contiguity_is_only_a_hazard_where_its_lanes_are_masked_in_the_end(gpu):
    @triton.jit
    def ragged(x, out, rows):
        wanted, columns = tl.arange(0, 32), tl.arange(0, 16)
        row = tl.max_contiguous(tl.multiple_of(tl.where(wanted < rows, wanted, 0), 32), 32)
        sums = tl.sum(tl.load(x + row[:, None] * 16 + columns), 1)
        tl.store(out + wanted, sums, wanted < rows)

    out = torch.empty(5, device="cuda")
    ragged[(1,)](torch.ones(5, 16, device="cuda"), out, 5)
    assert (out.tolist(), kinds(gpu)) == ([16] * 5, [Kind.FALSE_HINT])


def test_the_grids_limits_are_the_vendors(fault_of):
    @triton.jit
    def nothing():
        pass

    nothing[(0, 70000)]()
    assert fault_of(nothing[(1, 70000)]).kind == Kind.GRID_LIMIT
    with emulate("mi300x") as amd:
        nothing[(1, 70000)]()
    assert [launch.grid for launch in amd.launches] == [(1, 70000, 1)]


@triton.jit
def load_keys(cache, pages, out, page_stride, count, DEPTH: tl.constexpr):
    depths, keys = tl.arange(0, DEPTH)[:, None], tl.arange(0, 4)[None, :]
    tile = tl.load(cache + tl.load(pages + keys) * page_stride + depths, keys < count, other=-1)
    tl.store(out + depths * 4 + keys, tile)


def test_a_transposed_tile_is_held_to_the_rows_of_a_tensor_with_gaps(fault_of):
    cache = torch.arange(8 * 32.0, device="cuda").view(8, 32)[:, :16]
    pages, out = torch.tensor([5, 0, 7, 99], device="cuda"), torch.zeros(32, 4, device="cuda")
    load_keys[(1,)](cache, pages, out, 32, 3, 16)
    assert torch.equal(out[:16, :3], cache[pages[:3]].T)
    assert f"offset {99 * 32} " in fault_of(load_keys[(1,)], cache, pages, out, 32, 4, 16).message
    load_keys[(1,)](cache, pages, out, 32, 3, 32)
    assert f"offset {5 * 32 + 16} " in current_gpu().hazards[0].message
