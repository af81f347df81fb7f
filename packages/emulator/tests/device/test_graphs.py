"""Streams, events and CUDA graphs."""

import warnings

import pytest
import torch
import triton
import triton.language as tl

from opstrata.emulator import Kind

pytestmark = pytest.mark.usefixtures("gpu")


@triton.jit
def add_kernel(x, out, amount):
    tl.store(out + tl.arange(0, 4), tl.load(x + tl.arange(0, 4)) + amount)


def add(x, amount):
    out = torch.empty_like(x)
    add_kernel[(1,)](x, out, amount)
    return out


@pytest.mark.parametrize("inference", [False, True])
def test_a_capture_runs_nothing_and_a_replay_sees_new_values_but_old_scalars(inference):
    with torch.inference_mode(inference):
        x, count, amount = torch.zeros(4, device="cuda"), torch.zeros(1, device="cuda"), 10.0
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = add(x * 2, amount).view(2, 2).T.sum(0) * torch.tensor(3.0)
            count += 1
        assert count.item() == 0
        assert y.isnan().all()
        amount = 99.0
        x.copy_(torch.arange(4.0))
        graph.replay()
        graph.replay()
        assert (y.tolist(), count.item()) == ([66, 90], 2)


def test_a_replay_reads_the_address_that_was_captured_and_faults_once_that_is_freed(fault_of):
    x = old = torch.ones(4, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = add(x, 1.0)
    x = torch.zeros(4, device="cuda")
    graph.replay()
    assert y.tolist() == [2] * 4
    del old
    fault = fault_of(graph.replay)
    assert (fault.kind, fault.kernel, fault.tensor) == (Kind.STALE_POINTER, "add_kernel", "x")


SYNCS = {
    "item": lambda x: x.sum().item(),
    "if": lambda x: 1 if x.sum() > 0 else 0,
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "equal": lambda x: torch.equal(x, x),
    "as a size": lambda x: x[: x.sum().long()],
    "from the host": lambda x: torch.tensor([1.0, 2.0], device="cuda"),
    "list index": lambda x: x[[0, 1]],
}
if torch.__version__ < "2.14":  # Some later releases fill the element on the GPU.
    SYNCS["a number into an element"] = lambda x: x.__setitem__(0, 1.0)


@pytest.mark.parametrize("name", [*SYNCS, "synchronize"])
def test_waiting_for_the_gpu_during_a_capture_raises(name):
    call = SYNCS.get(name, lambda x: torch.cuda.synchronize())
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="captur"), torch.cuda.graph(graph):
        call(x)
    assert not torch.cuda.is_current_stream_capturing()


@pytest.mark.parametrize("name", SYNCS)
def test_the_sync_debug_mode_sees_the_same_calls(name):
    x = torch.ones(4, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="called a synchronizing"):
        SYNCS[name](x)


def test_what_needs_no_value_on_the_host_can_be_captured():
    x, staged = torch.arange(4.0, device="cuda"), torch.zeros(4).pin_memory()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x + staged.to("cuda", non_blocking=True)
        y[y > 11] = 0
        y[:1] = 1
        hot = torch.nn.functional.one_hot(y.long(), 12)
        picked = y[x.long().flip(0)].repeat_interleave(2)
        noise = torch.rand(2, device="cuda")
    staged.fill_(10)
    graph.replay()
    first = noise.clone()
    graph.replay()
    assert (picked.tolist(), hot.argmax(1).tolist()) == ([0, 0, 0, 0, 11, 11, 1, 1], [1, 11, 0, 0])
    assert not torch.equal(noise, first)


def test_a_first_autotuning_cannot_be_captured():
    tuned = triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], key=[])(add_kernel)
    x = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="captur"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        tuned[(1,)](x, x, 1.0)


def test_a_swallowed_sync_still_spoils_the_capture():
    graph = torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="previous error"), torch.cuda.graph(graph):  # noqa: SIM117
        with pytest.raises(RuntimeError, match="not permitted"):
            torch.cuda.current_stream().synchronize()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()


def test_only_streams_that_joined_the_capture_are_captured():
    joined, apart = torch.zeros(1, device="cuda"), torch.zeros(1, device="cuda")
    other_gpu, graph = torch.zeros(1, device="cuda:1"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            joined += 1
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.stream(torch.cuda.Stream()):
            apart += 1
        other_gpu += 1
    torch.cuda.synchronize()
    assert (joined.item(), apart.item(), other_gpu.item()) == (0, 1, 1)
    graph.replay()
    assert (joined.item(), apart.item(), other_gpu.item()) == (1, 1, 1)


def test_a_backward_pass_and_a_custom_op_can_be_captured():
    @torch.library.custom_op("emulated::plus_one", mutates_args=(), device_types="cuda")
    def plus_one(x: torch.Tensor) -> torch.Tensor:
        return add(x, 1.0)

    plus_one.register_autograd(lambda ctx, gradient: gradient)
    x, graph = torch.zeros(4, device="cuda", requires_grad=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plus_one(x).square().sum().backward()
    x.data.fill_(2)
    graph.replay()
    assert x.grad.tolist() == [6] * 4


@pytest.mark.parametrize("end_is_cudas", [False, True])
def test_an_events_time_comes_with_a_warning_that_it_is_no_gpus(end_is_cudas):
    start = torch.cuda.Event(enable_timing=True)
    end = (torch.cuda.Event if end_is_cudas else torch.Event)(enable_timing=True)
    start.record()
    end.record()
    end.synchronize()
    with pytest.warns(UserWarning, match="emulated"):
        assert start.elapsed_time(end) > 0
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        start.elapsed_time(end)
