"""Under `launch_pdl`, what comes ahead of `gdc_wait` may run beside the kernel before."""

import pytest
import torch
import triton
import triton.language as tl

from opstrata.emulator import Kind

pytestmark = pytest.mark.usefixtures("gpu")


@triton.jit
def add(early, late, out, RELEASES_FIRST: tl.constexpr):
    at = tl.arange(0, 4)
    if RELEASES_FIRST:
        tl.extra.cuda.gdc_launch_dependents()
    prefetched = tl.load(early + at)
    tl.extra.cuda.gdc_wait()
    tl.store(out + at, prefetched + tl.load(late + at))


@triton.jit
def clear_first(x, out):
    tl.store(out, 0.0)
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)
    tl.store(out + 1, tl.load(x))


def dependent(early, late, out, releases_first=False):
    add[(1,)](early, late, out, releases_first, launch_pdl=True)


@pytest.fixture
def tensors(gpu):
    made = [torch.rand(4, device="cuda") for _ in range(4)]
    torch.cuda.synchronize()
    return made


@pytest.mark.parametrize("by_torch", [False, True])
def test_only_a_load_ahead_of_the_wait_races_with_the_kernel_before(tensors, fault_of, by_torch):
    weight, x, out, _ = tensors

    def produce():
        x.add_(1) if by_torch else add[(1,)](weight, x, x, False)

    produce()
    dependent(weight, x, out)
    produce()
    add[(1,)](x, weight, out, False)
    produce()
    fault = fault_of(dependent, x, weight, out)
    assert (fault.kind, fault.kernel, fault.tensor) == (Kind.MISSING_WAIT, "add", "early")
    assert "ahead of gdc_wait" in fault.message


def test_a_store_ahead_of_the_wait_races_with_its_reads(gpu, tensors, fault_of):
    x, out, *_ = tensors
    x.add_(1)
    clear_first[(1,)](x, out, launch_pdl=True)
    out[:1].fill_(1)
    torch.add(out, 1, out=x)
    assert fault_of(clear_first[(1,)], x, out, launch_pdl=True).accesses == ("load", "store")


@pytest.mark.parametrize(
    "between",
    [
        lambda spare: spare.add_(1),
        lambda spare: spare.copy_(torch.ones(4), non_blocking=True),
        lambda spare: dependent(spare, spare, spare),
        lambda spare: torch.cuda.synchronize(),
    ],
)
def test_what_is_further_back_is_done(gpu, tensors, between):
    weight, x, out, spare = tensors
    x.add_(1)
    between(spare)
    dependent(x, weight, out)
    assert gpu.hazards == []


def test_a_copy_by_the_driver_is_no_kernel_to_overlap_with(gpu, tensors):
    weight, x, out, spare = tensors
    x.copy_(spare)
    dependent(x, weight, out)
    assert gpu.hazards == []


def test_a_launch_that_releases_the_next_before_it_waits_lets_three_overlap(tensors, fault_of):
    weight, x, out, spare = tensors
    x.add_(1)
    dependent(weight, weight, spare, releases_first=True)
    assert "aten::add_" in fault_of(dependent, x, weight, out).message


def test_it_holds_inside_a_graph_and_not_across_its_edge(tensors, fault_of):
    weight, x, out, _ = tensors
    alone, after_write = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(alone):
        dependent(x, weight, out)
    with torch.cuda.graph(after_write):
        x.add_(1)
        dependent(x, weight, out)
    x.add_(1)
    alone.replay()
    assert "ahead of gdc_wait" in fault_of(after_write.replay).message
