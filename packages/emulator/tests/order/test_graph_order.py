"""Captures that CUDA refuses, and races in a graph, between graphs, and with other work."""

import pytest
import torch
from torch.cuda import CUDAGraph, Stream, current_stream, graph, stream

from opstrata.emulator import Kind

pytestmark = pytest.mark.usefixtures("gpu")


def captured(body, **options):
    made = CUDAGraph()
    with graph(made, **options):
        result = body()
    return made, result


def forked(body):
    side = Stream()
    side.wait_stream(current_stream())
    with stream(side):
        result = body()
    return side, result


def ones():
    return torch.ones(4).cuda()


def test_a_stream_whose_last_work_is_not_waited_for_spoils_the_capture():
    x = ones()

    def work_after_the_join():
        side, _ = forked(x.sum)
        current_stream().wait_stream(side)
        with stream(side):
            x.sum()

    with pytest.raises(RuntimeError, match=r"unjoined work\. Make it wait for stream 0x"):
        captured(work_after_the_join)


def test_a_wait_for_an_event_from_outside_spoils_it():
    before = current_stream().record_event()
    with pytest.raises(RuntimeError) as caught:
        captured(before.wait)
    assert "uncaptured work in another stream" in str(caught.value.__context__)


def test_the_default_stream_cannot_join_it():
    with pytest.raises(RuntimeError) as caught:
        captured(lambda: torch.cuda.default_stream().wait_stream(current_stream()))
    assert "legacy stream" in str(caught.value.__context__)


@pytest.mark.parametrize(
    "code",
    [
        "x[ids] = torch.tensor(0.0)",
        "x.masked_fill(x > 0, x.max())",
        "x.index_fill(0, ids, x.max())",
        "x[x > 0]",
        "x[[0, 1]]",
        "x.unique()",
        "x.repeat_interleave(ids[:1])",
        "torch.equal(x, x)",
        "torch.arange(ids[1], device='cuda')",
        "torch.tensor([1.0], device='cuda')",
        "x[: ids[1]]",
        "assert x.all()",
    ],
)
def test_a_hidden_sync_spoils_it(code):
    names = {"torch": torch, "x": ones(), "ids": torch.arange(2).cuda()}
    with pytest.raises(RuntimeError, match=r"previous error during capture|unless the CPU tensor"):
        captured(lambda: exec(code, names))


@pytest.mark.parametrize("joins_first", [True, False])
def test_two_branches_of_a_graph_race_unless_one_waits(gpu, fault_of, joins_first):
    x = ones()

    def body():
        side, _ = forked(lambda: x.add_(1))
        if joins_first:
            current_stream().wait_stream(side)
        doubled = x * 2
        current_stream().wait_stream(side)
        return doubled

    made, doubled = captured(body)
    if joins_first:
        for each in (current_stream(), Stream()):
            each.wait_stream(current_stream())
            with stream(each):
                made.replay()
            current_stream().wait_stream(each)
        assert (doubled.tolist(), x.tolist(), gpu.hazards) == ([6] * 4, [3] * 4, [])
    else:
        fault = fault_of(made.replay)
        assert (fault.kind, fault.kernel, fault.file) == (Kind.MISSING_WAIT, "aten::mul", __file__)
        assert fault.message.count("in the graph replayed at") == 2


@pytest.mark.parametrize("records", [True, False])
def test_a_pool_reuses_what_a_branch_still_reads_unless_that_is_recorded(gpu, fault_of, records):
    x = ones()

    def body():
        scratch = x + 1
        side, total = forked(scratch.sum)
        if records:
            scratch.record_stream(side)
        del scratch
        tripled = x * 3
        current_stream().wait_stream(side)
        return total, tripled

    made, (total, _) = captured(body)
    if records:
        made.replay()
        assert (total.item(), gpu.hazards) == (8, [])
    else:
        assert fault_of(made.replay).kind == Kind.EARLY_REUSE


def test_a_replay_races_with_other_work(fault_of):
    x = ones()
    made, doubled = captured(lambda: x * 2)
    made.replay()
    with stream(Stream()):
        assert "in the graph replayed at" in fault_of(x.zero_).message
        assert fault_of(doubled.sum).kind == Kind.MISSING_WAIT


def test_replays_of_one_graph_take_turns_on_any_streams(gpu):
    x = ones()
    made, _ = captured(lambda: x.add_(1))
    for _ in range(3):
        with stream(Stream()):
            made.replay()
    torch.cuda.synchronize()
    assert (x.tolist(), gpu.hazards) == ([4] * 4, [])


def _two_in_one_pool():
    x = ones()
    first, a = captured(lambda: (x + 1) * 2)
    second, b = captured(lambda: x * 3, pool=first.pool())  # Where `x + 1` was.
    return x, first, a, second, b


def test_an_older_graph_overwrites_the_result_of_a_later_one_in_its_pool(fault_of):
    _x, first, a, second, b = _two_in_one_pool()
    second.replay()
    first.replay()
    assert a.tolist() == [4] * 4
    fault = fault_of(b.tolist)
    assert fault.kind == Kind.OVERWRITTEN_RESULT
    assert "aten::add (on the default stream" in fault.message


def test_in_the_order_of_capture_or_with_a_clone_they_do_not(gpu):
    _x, first, a, second, b = _two_in_one_pool()
    for _ in range(2):
        first.replay()
        second.replay()
        assert (a.tolist(), b.tolist()) == ([4] * 4, [3] * 4)
    kept = b.clone()
    first.replay()
    assert (kept.tolist(), gpu.hazards) == ([3] * 4, [])


def test_graphs_of_one_pool_cannot_run_side_by_side(fault_of):
    _x, first, _a, second, _b = _two_in_one_pool()
    first.replay()
    with stream(Stream()):
        assert fault_of(second.replay).kind == Kind.EARLY_REUSE


def test_an_external_event_is_recorded_and_waited_for_at_each_replay(gpu, fault_of):
    x, side = ones(), Stream()
    ready, done = torch.cuda.Event(external=True), torch.cuda.Event(external=True)

    def body():
        current_stream().wait_event(ready)
        doubled = x * 2
        done.record()
        return doubled, x * 3

    made, (doubled, tripled) = captured(body)
    with stream(side):
        x.add_(1)
        ready.record()
    made.replay()
    with stream(side):
        done.wait()
        assert doubled.tolist() == [4] * 4
        assert fault_of(tripled.tolist).kind == Kind.MISSING_WAIT
