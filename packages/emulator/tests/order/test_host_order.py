"""The host and the GPU's unfinished work, at pinned memory."""

import ctypes

import pytest
import torch
import triton
import triton.language as tl
from torch.cuda import current_stream, synchronize

from opstrata.emulator import KernelFault, Kind, emulate


@triton.jit
def increment(x, out):
    tl.store(out + tl.arange(0, 4), tl.load(x + tl.arange(0, 4)) + 1)


def counting(size=4):
    return torch.arange(1.0, size + 1)


READS = [
    torch.Tensor.tolist,
    torch.Tensor.sum,
    lambda x: x[1].item(),
    lambda x: x.numpy().max(),
    lambda x: ctypes.string_at(x.data_ptr(), 4),
    lambda x: torch.ones(4, device="cuda") * x[0],
]


def test_new_pinned_memory_does_not_hold_an_earlier_download():
    with emulate("h100"):
        for _ in range(8):
            assert torch.empty(4, pin_memory=True).isnan().all()
            counting().cuda().to("cpu", non_blocking=True)
            synchronize()


@pytest.mark.parametrize("read", READS)
def test_reading_a_download_that_has_not_landed_is_a_fault(read):
    def program():
        x = counting().cuda().to("cpu", non_blocking=True)
        read(x)

    with pytest.raises(KernelFault) as caught, emulate("h100"):
        program()
    started = program.__code__.co_firstlineno + 1
    fault = caught.value
    assert (fault.kind, fault.file, fault.accesses) == (
        Kind.MISSING_WAIT,
        __file__,
        ("store", "load"),
    )
    assert f"aten::copy_ (on the default stream, at test_host_order.py:{started}," in fault.message
    assert f"test_host_order.py:{started + 1}" in fault.message
    assert "synchronize" in fault.message


@pytest.mark.parametrize("read", READS)
def test_after_a_wait_it_has_landed(gpu, read):
    x = counting().cuda().to("cpu", non_blocking=True)
    current_stream().record_event().synchronize()
    read(x)
    assert (x.tolist(), gpu.hazards) == ([1, 2, 3, 4], [])


def test_the_next_call_to_the_gpu_raises_it(fault_of):
    counting(2**20).cuda().to("cpu", non_blocking=True).sum()
    fault = fault_of(synchronize)
    assert (fault.kind, fault.file) == (Kind.MISSING_WAIT, __file__)


@pytest.mark.parametrize(
    "write", [lambda x: x.fill_(9), lambda x: x.numpy().fill(9), lambda x: x.copy_(x.flip(0))]
)
def test_refilling_a_buffer_that_is_being_uploaded_is_a_fault(fault_of, write):
    buffer = counting().pin_memory()
    buffer.cuda(non_blocking=True)
    assert buffer.tolist() == [1, 2, 3, 4]
    write(buffer)
    assert fault_of(synchronize).accesses == ("load", "store")


def test_refilling_it_with_the_same_values_is_a_hazard(gpu):
    buffer = counting().pin_memory()
    buffer.cuda(non_blocking=True)
    buffer.copy_(counting())
    assert [hazard.kind for hazard in gpu.hazards] == [Kind.MISSING_WAIT]


def test_a_copy_that_goes_through_a_temporary_is_done_with_the_hosts_tensor(gpu):
    pageable, pinned = counting(), counting().pin_memory()
    uploads = [
        pageable.cuda(non_blocking=True),
        pinned[::2].cuda(non_blocking=True),
    ]
    pageable.zero_(), pinned.zero_()
    assert ([each.sum().item() for each in uploads], gpu.hazards) == ([10, 4], [])


def test_a_copy_to_another_dtype_is_left_for_later_too(fault_of):
    pinned = counting().pin_memory()
    doubles = pinned.to("cuda", torch.float64, non_blocking=True)
    pinned.zero_()
    assert fault_of(synchronize).accesses == ("load", "store")
    pinned.copy_(doubles, non_blocking=True)
    pinned.tolist()
    assert fault_of(synchronize).accesses == ("store", "load")


def test_the_other_half_of_a_buffer_is_free_but_a_later_write_to_this_half_is_not(gpu, fault_of):
    buffer = counting(8).pin_memory()
    buffer[:4].cuda(non_blocking=True)
    buffer[4:] = 0
    assert (gpu.faults, gpu.hazards) == ([], [])
    buffer[4:] = 1
    buffer[:4] = 0
    assert fault_of(synchronize).kind == Kind.MISSING_WAIT


def test_what_has_not_landed_is_junk_to_a_read_that_starts_beside_it(gpu):
    buffer = torch.zeros(8, pin_memory=True)
    buffer[4:].copy_(counting().cuda(), non_blocking=True)
    early = torch.tensor(buffer.tolist())
    synchronize()
    assert early.isnan().tolist() == [False] * 4 + [True] * 4
    assert (buffer.tolist(), gpu.hazards) == ([0, 0, 0, 0, 1, 2, 3, 4], [])


def test_a_pinned_tensor_may_be_freed_while_it_is_uploaded(gpu):
    uploads = [torch.full((4,), n).pin_memory().cuda(non_blocking=True) for n in range(50)]
    assert (torch.stack(uploads).sum().item(), gpu.hazards) == (4900, [])


def test_a_kernel_and_a_graph_touch_pinned_memory_later_too(fault_of):
    buffer, out = counting().pin_memory(), torch.zeros(4, device="cuda")
    increment[(1,)](buffer, out)
    buffer.zero_()
    assert "increment (on the default stream" in fault_of(synchronize).message
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out.copy_(buffer, non_blocking=True)
    buffer.fill_(1)
    graph.replay()
    buffer.fill_(2)
    assert "in the graph replayed at" in fault_of(synchronize).message


def test_pinned_memory_is_ordinary_after_the_block():
    with emulate("h100"):
        x = counting().cuda().to("cpu", non_blocking=True)
    assert x.tolist() == [1, 2, 3, 4]


def test_guards_and_pythons_fault_handler_leave_each_other_alone(write, python):
    write(
        "crash.py",
        """
        import ctypes, faulthandler, torch
        from opstrata.emulator import current_gpu

        x = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
        faulthandler.enable()
        x.tolist()
        print(current_gpu().faults[0], flush=True)
        ctypes.string_at(8)
        """,
    )
    status, output = python("-m", "opstrata.emulator", "crash.py")
    assert status == -11
    assert "the host (at crash.py:7) reads pinned memory" in output
    assert output.count("Fatal Python error: Segmentation fault") == 1


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_race_for_a_download_that_is_dropped_unread_is_only_a_hazard(gpu, fault_of, is_kept):
    x = counting().cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        download = x.to("cpu", non_blocking=True)
    if is_kept:
        assert fault_of(x.zero_).kind == Kind.MISSING_WAIT
    else:
        del download
        x.zero_()
        assert "freed unread" in gpu.hazards[0].message
