"""Races between programs and within one, and programs that wait."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from opstrata.emulator import KernelFault, Kind, emulate
from opstrata.platforms import Platform


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32, device="cuda")


def kinds(gpu):
    return [hazard.kind for hazard in gpu.hazards]


@triton.jit
def scripted(x, script, seen):
    """Each program makes three accesses: (what, where, how many)."""
    at, program = tl.arange(0, 32), tl.program_id(0)
    for turn in range(3):
        step = script + (program * 3 + turn) * 3
        what, target, mask = tl.load(step), x + tl.load(step + 1) + at, at < tl.load(step + 2)
        if what == 0:
            tl.store(seen + program, tl.sum(tl.load(target, mask, other=0)))
        elif what == 1:
            tl.store(target, 10 * (program * 3 + turn + 1), mask)
        else:
            tl.atomic_add(target, 1, mask)
        tl.debug_barrier()


ACCESS = st.tuples(st.integers(0, 2), st.integers(0, 90), st.sampled_from([0, 1, 2, 5, 17, 32]))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.lists(ACCESS, min_size=3, max_size=3), min_size=2, max_size=3))
def test_a_race_is_reported_exactly_when_two_programs_clash(programs):
    touches = [
        (program, what, element)
        for program, accesses in enumerate(programs)
        for what, start, count in accesses
        for element in range(start, start + count)
    ]
    clashes = any(
        a[0] != b[0] and a[2] == b[2] and (a[1] != b[1] or a[1] == 1)
        for a in touches
        for b in touches
    )
    with emulate() as gpu:
        script = torch.tensor(programs, device="cuda")
        with contextlib.suppress(KernelFault):
            scripted[(len(programs),)](integers(128), script, integers(3))
        found = [fault.kind for fault in gpu.faults]
        gpu.faults.clear()
    assert found == ([Kind.RACE] if clashes else [])


@triton.jit
def scatter(out, indices, values, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + tl.load(indices + at), tl.load(values + at))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.int64], ids=str)
def test_neighbouring_elements_may_belong_to_different_programs(gpu, dtype):
    indices, out = torch.randperm(64, device="cuda"), torch.zeros(64, dtype=dtype, device="cuda")
    scatter[(16,)](out, indices, (indices + 1).to(dtype), 4)
    assert (out.tolist(), kinds(gpu)) == (list(range(1, 65)), [])


def test_one_value_stored_twice_is_a_hazard_and_two_values_are_a_race(gpu, fault_of):
    indices = torch.tensor([0, 1, 1, 2], device="cuda")
    scatter[(2,)](integers(4), indices, indices + 1, 2)
    assert kinds(gpu) == [Kind.REPEATED_STORE]
    values = torch.tensor([1, 2, 3, 4], device="cuda")
    fault = fault_of(scatter[(2,)], integers(4), indices, values, 2)
    assert (fault.kind, fault.tensor, fault.program) == (Kind.RACE, "out", (1, 0, 0))
    assert "offset 1 of out, which program (0, 0, 0) stored" in fault.message
    assert "two lanes" in fault_of(scatter[(1,)], integers(4), indices, values, 4).message


def test_two_arguments_that_share_memory_can_race(fault_of):
    @triton.jit
    def shift(x, out):
        tl.store(out + tl.program_id(0), tl.load(x + tl.program_id(0)) + 1)

    x = integers(9)
    assert fault_of(shift[(8,)], x[1:], x[:-1]).accesses == ("load", "store")


@triton.jit
def last_sums(parts, finished, out, HOW: tl.constexpr):
    program = tl.program_id(0)
    if HOW != "signals first":
        tl.store(parts + program, program + 1)
    count = tl.atomic_add(finished, 1, sem="relaxed" if HOW == "relaxed" else "acq_rel")
    if HOW == "signals first":
        tl.store(parts + program, program + 1)
    if HOW == "ignores the count":
        count = program
    if HOW == "another counter":
        count = tl.atomic_add(finished + 1 + program, 1) + program
    if count == 3:
        tl.store(out, tl.sum(tl.load(parts + tl.arange(0, 4))))


@pytest.mark.parametrize("how", ["right", "relaxed"])
def test_the_last_program_to_finish_may_read_what_the_others_wrote(gpu, how):
    out = integers(1)
    last_sums[(4,)](integers(4), integers(8), out, how)
    assert out.item() == 10
    assert (Kind.WEAK_ORDERING in kinds(gpu)) == (how == "relaxed")


@pytest.mark.parametrize("how", ["signals first", "ignores the count", "another counter"])
def test_an_atomic_that_does_not_order_the_accesses_excuses_no_race(fault_of, how):
    fault = fault_of(last_sums[(4,)], integers(4), integers(8), integers(1), how)
    assert (fault.kind, fault.tensor) == (Kind.RACE, "parts")


@triton.jit
def locked_add(locks, total, lock_count):
    lock, at = locks + tl.program_id(0) % lock_count, tl.arange(0, 128)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + at, tl.load(total + at) + 1)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_one_lock_orders_its_holders_and_two_locks_do_not(gpu, fault_of):
    total = integers(128)
    locked_add[(50,)](integers(2), total, 1)
    assert (total[0], kinds(gpu)) == (50, [])
    assert fault_of(locked_add[(50,)], integers(2), total, 2).kind == Kind.RACE


def test_a_lock_whose_test_and_set_are_two_steps_lets_two_programs_in(fault_of):
    @triton.jit
    def kernel(lock, total):
        while tl.atomic_add(lock, 0) == 1:
            pass
        tl.atomic_xchg(lock, 1)
        tl.store(total, tl.load(total) + 1)
        tl.atomic_xchg(lock, 0)

    assert fault_of(kernel[(8,)], integers(1), integers(1)).kind == Kind.RACE


def test_unlocking_with_no_barrier_is_a_hazard_unless_the_compiler_adds_one(gpu):
    @triton.jit
    def kernel(lock, total):
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.store(total + tl.arange(0, 256), tl.load(total + tl.arange(0, 256)) + 1)
        tl.atomic_xchg(lock, 0)

    ptx = kernel[(2,)](integers(1), integers(256)).asm["ptx"]
    before_unlocking = ptx[ptx.rindex("st.global") : ptx.rindex(".exch")]
    assert kinds(gpu) == ([] if "bar.sync" in before_unlocking else [Kind.MISSING_BARRIER])


@triton.jit
def work_queue(x, counters, total, tiles, SUMS: tl.constexpr):
    """With SUMS, the last program to finish adds up the first element of each tile."""
    ticket = tl.atomic_add(counters, 1, sem="relaxed")
    while ticket < tiles:
        at = x + ticket * 256 + tl.arange(0, 256)
        tl.store(at, tl.load(at) + 1)
        ticket = tl.atomic_add(counters, 1, sem="relaxed")
    if SUMS:
        tl.debug_barrier()
        if tl.atomic_add(counters + 1, 1) == tl.num_programs(0) - 1:
            tl.store(total, tl.sum(tl.load(x + 256 * tl.arange(0, 16))))


@pytest.mark.parametrize("sums", [False, True])
def test_taking_a_ticket_after_a_store_needs_no_barrier(gpu, sums):
    x, total = integers(16, 256), integers(1)
    work_queue[(4,)](x, integers(2), total, 16, sums)
    assert (x.eq(1).all(), total.item()) == (True, 16 * sums)
    assert [each for each in gpu.hazards if "one thread signals" in each.message] == []
    assert sums or gpu.hazards == []


def test_a_signal_before_the_stores_are_done_is_a_hazard_once_they_are_read(gpu):
    @triton.jit
    def kernel(x, flag, out):
        at = tl.arange(0, 256)
        if tl.program_id(0) == 0:
            tl.store(x + at, at)
            tl.atomic_xchg(flag, 1, sem="relaxed")
        else:
            while tl.atomic_add(flag, 0) == 0:
                pass
            tl.store(out + at, tl.load(x + at))

    kernel[(2,)](integers(256), integers(1), integers(256))
    assert Kind.MISSING_BARRIER in kinds(gpu)


@triton.jit
def chain_from_the_end(flags, values):
    program = tl.program_id(0)
    if program + 1 < tl.num_programs(0):
        while tl.atomic_add(flags + program + 1, 0) == 0:
            pass
        # The last program's value is known only by way of all those in between.
        tl.store(
            values + program,
            tl.load(values + program + 1) + tl.load(values + tl.num_programs(0) - 1),
        )
    else:
        tl.store(values + program, 1)
    tl.debug_barrier()
    tl.atomic_xchg(flags + program, 1)


def test_a_program_may_wait_for_a_later_one(gpu):
    values = integers(100)
    chain_from_the_end[(100,)](integers(100), values)
    assert (values.tolist(), kinds(gpu)) == (list(range(100, 0, -1)), [])


def test_waiting_for_a_program_that_has_no_room_to_start_is_a_hang():
    small = Platform("cuda", multiprocessors=2)
    with pytest.raises(KernelFault, match="cannot start") as caught, emulate(small):
        chain_from_the_end[(100,)](integers(100), integers(100))
    assert caught.value.kind == Kind.HANG


def test_a_barrier_across_the_grid_orders_everything_before_it(gpu):
    @triton.jit
    def kernel(arrived, values, out):
        program, spins = tl.program_id(0), 0
        tl.store(values + program, program + 1)
        tl.debug_barrier()
        tl.atomic_add(arrived, 1)
        while tl.atomic_add(arrived, 0) < 8 and spins < 10**9:
            spins += 1
        tl.store(out + program, tl.sum(tl.load(values + tl.arange(0, 8))))

    out = integers(8)
    kernel[(8,)](integers(1), integers(8), out)
    assert (out.tolist(), kinds(gpu)) == ([36] * 8, [])


@triton.jit
def spin(x, n, HOW: tl.constexpr):
    total = tl.zeros((1024,), tl.float32)
    if HOW == "forgets to advance":
        while n > 0:
            total += 1
    elif HOW == "waits for nobody":
        while tl.load(x, volatile=True) == 0:
            total += 1
    else:
        while n != 0:
            n += 2
    tl.store(x, tl.sum(total).to(tl.int32) + n)


@pytest.mark.parametrize("how", ["forgets to advance", "waits for nobody", "steps over its end"])
def test_a_loop_that_never_ends_is_a_hang(fault_of, how):
    assert fault_of(spin[(2,)], integers(1), 3, how).kind == Kind.HANG


@triton.jit
def reverse_through(x, scratch, out, BARRIER: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(scratch + at, tl.load(x + at))
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + at, tl.load(scratch + N - 1 - at))


@pytest.mark.parametrize("name", ["h100", "mi300x"])
def test_loading_another_warps_store_with_no_barrier_is_a_fault(name):
    with emulate(name) as gpu:
        x, out = torch.randn(1024, device="cuda"), torch.empty(1024, device="cuda")
        reverse_through[(1,)](x, torch.empty_like(x), out, True, 1024)
        assert torch.equal(out, x.flip(0))
        assert kinds(gpu) == []
        with pytest.raises(KernelFault, match="debug_barrier") as caught:
            reverse_through[(1,)](x, torch.empty_like(x), out, False, 1024)
        gpu.faults.clear()
    assert (caught.value.kind, caught.value.tensor) == (Kind.MISSING_BARRIER, "scratch")


@pytest.mark.parametrize(("size", "warps"), [(1024, 1), (16, 4)])
def test_within_one_warp_a_missing_barrier_is_a_hazard(gpu, size, warps):
    x = torch.randn(size, device="cuda")
    reverse_through[(1,)](x, torch.empty_like(x), torch.empty_like(x), False, size, num_warps=warps)
    assert kinds(gpu) == [Kind.MISSING_BARRIER]


def test_every_thread_loads_a_scalar_that_one_thread_stored(gpu, fault_of):
    @triton.jit
    def kernel(cell, out, n, SPREADS: tl.constexpr):
        for i in range(n):
            tl.store(cell, tl.load(cell) + i + 1)
        if SPREADS:
            tl.store(out + tl.arange(0, 256), tl.load(cell))

    cell = integers(1)
    kernel[(1,)](cell, integers(256), 4, False)
    assert (cell.item(), kinds(gpu)) == (10, [])
    assert fault_of(kernel[(1,)], cell, integers(256), 4, True).kind == Kind.MISSING_BARRIER


def test_clearing_a_row_and_then_scattering_into_it_needs_a_barrier(fault_of):
    @triton.jit
    def kernel(out, index):
        tl.store(out + tl.arange(0, 512), 0)
        tl.store(out + index, 1)

    assert fault_of(kernel[(1,)], integers(512) + 7, 300).kind == Kind.MISSING_BARRIER


@pytest.mark.parametrize("shift", [0, 1])
def test_a_store_after_another_threads_load_is_a_hazard_and_after_its_own_is_nothing(gpu, shift):
    @triton.jit
    def kernel(x, SHIFT: tl.constexpr):
        at = tl.arange(0, 512)
        for _ in range(3):
            tl.store(x + at, tl.load(x + (at + SHIFT) % 512) + 1)
            if SHIFT:
                tl.debug_barrier()

    kernel[(1,)](integers(512), shift)
    assert kinds(gpu) == ([Kind.MISSING_BARRIER] if shift else [])
