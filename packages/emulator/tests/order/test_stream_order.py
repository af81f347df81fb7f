"""Work on two streams that nothing orders, and memory that is freed under it."""

import random
import sys

import pytest
import torch
import triton
import triton.language as tl
from torch.cuda import Stream, current_stream, stream, synchronize

from opstrata.emulator import KernelFault, Kind, emulate

pytestmark = pytest.mark.usefixtures("gpu")


@triton.jit
def read_pages(cache, pages, out, TRANSPOSED: tl.constexpr):
    page = tl.load(pages + tl.program_id(0))
    rows, columns = tl.arange(0, 8)[:, None], tl.arange(0, 8)[None, :]
    at = columns * 8 + rows if TRANSPOSED else rows * 8 + columns
    tl.store(out + tl.program_id(0), tl.sum(tl.load(cache + page * 64 + at)))


@triton.jit
def fill_through_table(table, value):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)) + tl.arange(0, 4), value)


@triton.jit
def count_up(counter):
    tl.atomic_add(counter, 1)


def settled(*shape, device="cuda"):
    tensor = torch.rand(shape, device=device)
    synchronize(tensor.device)
    return tensor


def next_line():
    return sys._getframe(1).f_lineno + 1


def test_a_finding_names_both_sides_with_their_streams_and_lines_and_the_wait(gpu):
    x, side = settled(8), Stream()
    with stream(side):
        written = next_line()
        x.add_(1)
    read = next_line() + 1
    with pytest.raises(KernelFault) as caught:
        x.sum()
    fault, name = caught.value, f"stream {side.cuda_stream:#x}"
    assert (fault.kind, fault.file, fault.line) == (Kind.MISSING_WAIT, __file__, read)
    assert (fault.kernel, fault.tensor, fault.accesses) == ("aten::sum", "self", ("store", "load"))
    assert f"aten::sum (on the default stream, at test_stream_order.py:{read})" in fault.message
    assert f"aten::add_ (on {name}, at test_stream_order.py:{written})" in fault.message
    assert f"make the default stream wait for {name}" in fault.message
    gpu.faults.clear()


def through_a_third(side, x):
    third = Stream()
    third.wait_stream(side)
    current_stream().wait_stream(third)


def on_side(call):
    def wait(side, x):
        with stream(side):
            call(x)

    return wait


@pytest.mark.parametrize(
    "wait",
    [
        lambda side, x: current_stream().wait_stream(side),
        lambda side, x: current_stream().wait_event(side.record_event()),
        lambda side, x: side.record_event().wait(),
        lambda side, x: side.record_event().synchronize(),
        lambda side, x: side.record_event().query(),
        lambda side, x: side.record_event(torch.Event("cuda")).wait(),
        lambda side, x: side.synchronize(),
        lambda side, x: side.query(),
        lambda side, x: synchronize(),
        lambda side, x: torch.accelerator.synchronize(),
        through_a_third,
        on_side(lambda x: x[0].item()),
        on_side(lambda x: x.cpu()),
        on_side(lambda x: (x > 0).nonzero()),
        on_side(lambda x: torch.empty(8).copy_(x, non_blocking=True)),
    ],
)
def test_each_kind_of_wait_orders_two_streams(gpu, wait):
    x, side = settled(8), Stream()
    with stream(side):
        x.add_(1)
    wait(side, x)
    x.mul_(2)
    assert gpu.hazards == []


@pytest.mark.parametrize(
    "wait",
    [
        lambda side, early: current_stream().wait_event(early),
        lambda side, early: early.synchronize(),
        lambda side, early: side.wait_stream(current_stream()),
        lambda side, early: current_stream().synchronize(),
        lambda side, early: synchronize(1),
        lambda side, early: torch.cuda.Event().wait(),
        lambda side, early: torch.ones(1, device="cuda").item(),
    ],
)
def test_a_wait_for_something_else_orders_nothing(fault_of, wait):
    x, side = settled(8), Stream()
    early = side.record_event()
    with stream(side):
        x.add_(1)
    wait(side, early)
    assert fault_of(x.sum).kind == Kind.MISSING_WAIT


def _ids(rng, size, *shape):
    return torch.tensor([rng.randrange(size) for _ in range(torch.Size(shape).numel())]).view(shape)


def _random_access(rng):
    """A function that adds to some elements of a 6 x 8 tensor, or reads them, and the same one for
    a tensor on the host."""
    rows = slice(rng.randrange(6), rng.randrange(3, 7), rng.randrange(1, 4))
    columns = slice(rng.randrange(8), rng.randrange(4, 9), rng.randrange(1, 4))
    row_ids, column_ids, picks = _ids(rng, 6, 2), _ids(rng, 8, 2), _ids(rng, 8, 3, 2)
    mask = _ids(rng, 6, 6, 8) == 0
    indices = [row_ids, column_ids, picks, mask]
    read, write = rng.choice(
        [
            (lambda x, *_: x[rows, columns].clone(), lambda x, *_: x[rows, columns].fill_(-1)),
            (lambda x, *_: x.T[columns, rows] + 0, lambda x, *_: x.T[columns, rows].fill_(-1)),
            (lambda x, r, *_: x.index_select(0, r), lambda x, r, *_: x.index_fill_(0, r, -1)),
            (lambda x, r, c, *_: x[:, c - 8], lambda x, r, c, *_: x.index_fill_(-1, c, -1)),
            (lambda x, r, c, *_: x[r[:, None], c], lambda x, r, c, *_: _put(x, r[:, None], c)),
            (lambda x, r, c, p, m: x.gather(1, p), lambda x, r, c, p, m: x.scatter_(1, p, -1)),
            (lambda x, r, c, p, m: x[m], lambda x, r, c, p, m: _put(x, m[:, 0])),
        ]
    )
    return read, write, indices


def _put(x, *indices):
    x.index_put_(indices, x.new_full((1,), -1))


def test_two_accesses_race_exactly_if_they_share_an_element(gpu):
    rng, side, outcomes = random.Random(0), Stream(), set()
    for _ in range(400):
        (read, _, of_read), (_, write, of_write) = _random_access(rng), _random_access(rng)
        on_host = torch.arange(48.0).view(6, 8)
        x = on_host.cuda()
        write(on_host, *of_write)
        share = bool((read(on_host, *of_read) == -1).any())
        of_read, of_write = [[each.cuda() for each in group] for group in (of_read, of_write)]
        try:
            with stream(side):
                write(x, *of_write)
            read(x, *of_read)
        except KernelFault:
            pass
        assert len(gpu.faults) == share
        gpu.faults.clear()
        outcomes.add(share)
        synchronize()
    assert (outcomes, gpu.hazards) == ({False, True}, [])


def test_random_programs_race_exactly_where_no_chain_of_waits_orders_them(gpu):
    rng, streams, raced = random.Random(1), [current_stream(), Stream(), Stream()], 0
    for _ in range(150):
        x, accesses, events = settled(6), [], []
        before, host = [set(), set(), set()], set()  # The accesses that each comes after.
        for _ in range(25):
            own, action = rng.randrange(3), rng.random()
            if action < 0.25:
                events.append((streams[own].record_event(), set(before[own])))
            elif action < 0.65 and events:
                event, covered = rng.choice(events[-3:])
                streams[own].wait_event(event)
                before[own] |= covered
            elif action < 0.7:
                streams[own].synchronize()
                host |= before[own]
            else:
                start, writes = rng.randrange(6), rng.random() < 0.4
                cells = range(6)[start : start + rng.randint(1, 2)]
                expected = any(
                    number not in before[own] | host and (writes or wrote) and {*cells} & {*other}
                    for number, (other, wrote) in enumerate(accesses)
                )
                try:
                    with stream(streams[own]):
                        part = x[cells.start : cells.stop]
                        part.add_(1) if writes else part.sum()
                except KernelFault:
                    pass
                assert len(gpu.faults) == expected
                gpu.faults.clear()
                raced += expected
                before[own].add(len(accesses))
                accesses.append((cells, writes))
    assert raced > 50


@pytest.mark.parametrize("transposed", [False, True])
def test_a_launch_races_only_for_the_pages_that_it_really_reads(fault_of, transposed):
    cache, pages, out = settled(200, 64), torch.tensor([150, 3, 70]).cuda(), settled(3)
    read_pages[(3,)](cache, pages, out, transposed)
    with stream(Stream()):
        for free in (cache[:3], cache[4:70], cache[71:150], cache[151:]):
            free.zero_()
        for page, at in ((3, 0), (70, 63), (150, 17)):
            fault = fault_of(cache[page, at : at + 1].zero_)
            assert "read_pages (on the default stream" in fault.message


def test_memory_that_a_launch_reaches_through_a_table_counts(fault_of):
    x = settled(8)
    table = torch.tensor([x.data_ptr()]).cuda()
    with stream(Stream()):
        fill_through_table[(1,)](table, 2.0)
    x[4:].sum()
    assert fault_of(x.sum).kind == Kind.MISSING_WAIT


def test_atomics_race_with_a_read_and_not_with_each_other(gpu, fault_of):
    counter, first = settled(1), torch.tensor([0]).cuda()
    for _ in range(2):
        with stream(Stream()):
            count_up[(1,)](counter)
            counter.index_add_(0, first, torch.ones(1, device="cuda"))
    assert fault_of(counter.item).accesses == ("atomic", "load")


@pytest.mark.parametrize("size", [8, 2**18])
def test_writing_the_values_that_are_there_is_only_a_hazard(gpu, size):
    x = torch.ones(size, device="cuda")
    with stream(Stream()):
        x.fill_(1)
    (hazard,) = gpu.hazards
    assert hazard.kind == Kind.MISSING_WAIT
    assert "leaves the values as they were" in hazard.message


def test_a_write_of_the_old_values_is_a_fault_beside_one_of_new_values(fault_of):
    x = torch.ones(8).cuda()
    with stream(Stream()):
        x.fill_(1)
    assert fault_of(x.fill_, 2).accesses == ("store", "store")


def test_strict_raises_the_hazard_and_allow_lists_the_fault():
    def race(value):
        x = torch.ones(8).cuda()
        x.sum()
        with stream(Stream()):
            x.fill_(value)

    with pytest.raises(KernelFault, match="missing wait"), emulate("h100", strict=True):
        race(1)
    with emulate("h100", allow=["missing_wait:aten::fill_"]) as gpu:
        race(2)
    assert [each.kind for each in gpu.allowed_faults] == [Kind.MISSING_WAIT]


def test_an_old_access_is_remembered_among_thousands(fault_of):
    x = settled(6000)
    with stream(Stream()):
        for at in range(0, 6000, 2):
            x[at : at + 1].zero_()
            current_stream().record_event()
    x[1::2].sum()
    assert fault_of(x[:1].sum).kind == Kind.MISSING_WAIT


def test_a_copy_between_gpus_waits_for_the_current_stream_of_each(gpu, fault_of):
    x = torch.ones(4, device="cuda:0") + 1
    y = x.to("cuda:1")
    x.zero_()
    assert (y.tolist(), gpu.hazards) == ([2] * 4, [])
    with stream(Stream(0)):
        current_stream().wait_stream(torch.cuda.default_stream(0))
        x.add_(1)
    assert fault_of(x.to, "cuda:1").kind == Kind.MISSING_WAIT


def test_autograd_orders_the_streams_of_its_graph_and_no_other(gpu, fault_of):
    weight, side = settled(8).requires_grad_(), Stream()
    hidden = weight * 2
    side.wait_stream(current_stream())
    with stream(side):
        hidden.sin().sum().backward()
        with stream(Stream()):
            assert fault_of(weight.grad.sum).kind == Kind.MISSING_WAIT
        assert torch.allclose(weight.grad, 2 * hidden.cos())
    assert gpu.hazards == []


def test_streams_come_from_a_pool_of_32_for_each_priority():
    handles = [Stream().cuda_stream for _ in range(64)]
    assert (len(set(handles)), handles[:32]) == (32, handles[32:])
    assert Stream(priority=-1).cuda_stream not in handles


def _free_under_a_reader(size=256, before_free=lambda x, side: None):
    x, side = settled(size), Stream()
    with stream(side):
        x.sum()
    before_free(x, side)
    return side


def test_memory_that_is_freed_under_another_stream_is_a_fault_once_it_is_reused(fault_of):
    _free_under_a_reader()
    fault = fault_of(torch.ones, 256, device="cuda")
    assert fault.kind == Kind.EARLY_REUSE
    assert "record_stream" in fault.message


def test_it_is_a_hazard_if_the_new_tensor_does_not_fit_there(gpu):
    _free_under_a_reader()
    torch.ones(10_000, device="cuda")
    assert [hazard.kind for hazard in gpu.hazards] == [Kind.EARLY_REUSE]


def test_record_stream_or_a_wait_before_the_next_write_mends_that(gpu):
    _free_under_a_reader(before_free=torch.Tensor.record_stream)
    torch.ones(256, device="cuda")
    side = _free_under_a_reader()
    x = torch.empty(256, device="cuda")
    current_stream().wait_stream(side)
    x.fill_(1)
    side = _free_under_a_reader()
    with stream(Stream()):  # It has memory of its own.
        torch.ones(256, device="cuda")
    assert gpu.hazards == []


def test_record_stream_on_the_wrong_stream_does_not(fault_of):
    _free_under_a_reader(before_free=lambda x, side: x.record_stream(Stream()))
    assert fault_of(torch.ones, 256, device="cuda").kind == Kind.EARLY_REUSE


def test_a_new_tensor_may_still_be_in_use_on_its_own_stream(fault_of):
    settled(256).sum()
    fresh = torch.empty(256, device="cuda")
    with stream(Stream()):
        assert fault_of(fresh.fill_, 1).kind == Kind.EARLY_REUSE
