"""Ranks that disagree, skip a call or die."""

import inspect
import os
import signal
import time
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional

from opstrata.emulator import KernelFault, Kind, current_gpu
from opstrata.emulator._distributed import world
from opstrata.emulator._distributed.deadlock import Notice, Wait, deadlocked_with
from opstrata.emulator._distributed.groups import group_of

pytestmark = pytest.mark.sampled(3)

two_ranks = pytest.mark.ranks(2)


def ones(size=2, dtype=torch.float32):
    return torch.ones(size, dtype=dtype, device="cuda")


def line(offset):
    """The caller's, or one that far from it."""
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + offset}"


@contextmanager
def faulting(kind, *phrases):
    with pytest.raises(KernelFault) as caught:
        yield
    assert caught.value.kind is kind, caught.value
    assert caught.value.file == __file__
    assert [each for each in phrases if each not in caught.value.message] == [], caught.value
    assert len(current_gpu().faults) == 1
    current_gpu().faults.clear()


def mismatch(*phrases):
    return faulting(Kind.COLLECTIVE_MISMATCH, *phrases)


def missing(*phrases):
    return faulting(Kind.MISSING_RANK, *phrases)


@two_ranks
def test_each_rank_is_told_both_lines_and_what_differs(rank):
    first = f"rank 0 calls all_reduce(SUM) in the default group at {line(3)}"
    with mismatch(first, f"rank 1 calls broadcast(root 0) in the default group at {line(4)}"):
        if rank == 0:
            dist.all_reduce(ones())
        else:
            dist.broadcast(ones(), 0)
    with mismatch("rank 0 sends 2 of float32, where rank 1 expects 3 of float32"):
        dist.all_reduce(ones(2 + rank))
    with mismatch("2 of float16", "2 of bfloat16"):
        dist.all_reduce(ones(dtype=torch.bfloat16 if rank else torch.float16))
    with mismatch("roots differ"):
        dist.broadcast(ones(), rank)
    with mismatch("(SUM)", "(MAX)", "reduce ops differ"):
        dist.all_reduce(ones(), ReduceOp.MAX if rank else ReduceOp.SUM)
    with mismatch("rank 0 sends 2 of float32, where rank 1 expects 1 of float32"):
        dist.all_to_all_single(ones(), ones(3 - rank), [1, 1], [1, 2 - rank])
    with mismatch("send(to rank 1)", "recv(from rank 0)", "expects 3 of float32"):
        (dist.recv if rank else dist.send)(ones(2 + rank + (1 - rank) * (1 << 21)), 1 - rank)
    with mismatch("100000 of float32", "100001 of float32"):
        dist.all_reduce(ones(100_000 + rank))
    dist.all_reduce(x := ones(100_000))
    assert x.eq(2).all()


@two_ranks
def test_a_later_wait_or_a_replay_names_the_line_of_the_call(rank):
    with mismatch(line(1)):
        work = dist.all_reduce(ones(2 + rank), async_op=True)
        work.wait()
    with mismatch(line(1)):
        functional.all_reduce(ones(2 + rank), "sum", dist.group.WORLD).tolist()
    x, graph = ones(2 + rank), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(x)
    with mismatch(line(-1)):
        graph.replay()


@pytest.mark.exhaustive
@two_ranks
def test_orders_that_would_hang_are_found(rank):
    groups = [dist.group.WORLD, dist.new_group()]
    with mismatch("rank 0 waits in all_reduce(SUM) in the default", "1 waits in", "of [0, 1]"):
        dist.all_reduce(ones(), group=groups[rank])
    with mismatch("rank 0 waits in recv(from rank 1)", "rank 1 waits in recv(from rank 0)"):
        dist.recv(ones(), 1 - rank)
    with mismatch("rank 0 waits in send(to rank 1)", "rank 1 waits in send(to rank 0)"):
        dist.send(ones(1 << 21), 1 - rank, groups[1])


@pytest.mark.ranks(3)
def test_a_circle_of_three_groups_is_found(rank):
    pairs = [dist.new_group(pair) for pair in ([0, 1], [1, 2], [0, 2])]
    with mismatch("of [0, 1]", "of [1, 2]", "of [0, 2]"):
        dist.all_reduce(ones(), group=pairs[rank])


@pytest.mark.ranks(2, backend="cpu:gloo,cuda:nccl")
def test_a_rank_that_skips_to_a_collective_on_the_host_is_found(rank):
    with mismatch("rank 0 waits in all_reduce(SUM)", "rank 1 waits in barrier() on the host"):
        dist.barrier() if rank else dist.all_reduce(ones())
    if rank == 0:
        dist.barrier()  # gloo has the other rank's, and would not end without this one.
    dist.barrier()  # Or rank 1 might be gone before rank 0 has read its part of that.


@pytest.mark.ranks(3)
def test_a_slow_rank_is_not_accused(rank):
    """Rank 0 waits for rank 1, which waits for rank 2, which is busy until both have said so."""
    world._QUIET_TICKS = 0
    first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
    if rank == 2:
        while len(group_of(second).world._notices) < 2:
            time.sleep(0.01)
    x = ones()
    for group in ([first], [second, first], [second])[rank]:
        dist.all_reduce(x, group=group)
    assert x.tolist() == [2 if rank == 2 else 3] * 2


def test_an_old_notice_proves_nothing_of_a_call_that_was_made_before_it():
    def waiting(channel, peer, **calls):
        return Notice([Wait(channel, 0, [peer], "", is_on_host=False)], calls)

    assert deadlocked_with(0, {0: waiting("a", 1, a=1), 1: waiting("b", 0, b=1)}) == {0, 1}
    assert not deadlocked_with(0, {0: waiting("a", 1, a=1, b=1), 1: waiting("b", 0, b=1)})


@two_ranks
def test_a_rank_that_destroys_its_group_is_named(rank):
    group = dist.new_group()
    for each in (group, None):
        if rank == 1:
            dist.destroy_process_group(each)
            continue
        with missing(f"at {line(1)}, but rank 1 destroyed the group at {line(-2)}"):
            dist.all_reduce(ones(), group=each)


@two_ranks
def test_a_send_that_nobody_receives_is_found(rank):
    if rank == 0:
        with missing(f"rank 0 waits in send(to rank 1) in the default group at {line(1)}"):
            dist.send(ones(), 1)
            dist.destroy_process_group()


@pytest.mark.ranks(3, statuses=[0, 0, -signal.SIGKILL])
def test_a_rank_that_exits_or_is_killed_is_named_with_its_last_call(rank):
    groups = [dist.new_group([0, peer]) for peer in (1, 2)]
    dist.barrier()
    last = f"Its last call was barrier() in the default group at {line(-1)}"
    if rank == 1:
        os._exit(0)
    if rank == 2:
        store = dist.group.WORLD.get_group_store()
        if os.fork() == 0:  # A child that outlives it hides nothing.
            store.wait(["found"])
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    for peer, group in enumerate(groups, 1):
        with missing(f"rank {peer} has exited or was killed", last):
            dist.all_reduce(ones(), group=group)
    dist.group.WORLD.get_group_store().set("found", "")


@two_ranks
def test_a_rank_that_swallows_a_fault_and_stops_calling_is_named(rank):
    world._QUIET_TICKS = 0
    store = dist.group.WORLD.get_group_store()
    if rank == 0:
        with missing("rank 1 has had a fault: missing wait"):
            dist.all_reduce(ones())
        store.set("found", "")
        return
    x = ones()
    with faulting(Kind.MISSING_WAIT):
        try:
            with torch.cuda.stream(torch.cuda.Stream()):
                x.sum()
        finally:
            while not store.check(["found"]):
                time.sleep(0.01)


@two_ranks
def test_a_rank_that_idles_for_the_timeout_is_named_with_its_line(rank):
    world._QUIET_TICKS = 10
    group_of(dist.group.WORLD).world._timeout = 0
    store = dist.group.WORLD.get_group_store()
    if rank == 1:
        store.wait(["found"])
        return
    with missing(f"rank 1 has been idle at {line(-2)}"):
        dist.all_reduce(ones())
    store.set("found", "")


@two_ranks
def test_only_a_collective_lets_another_rank_wait_for_this_ones_upload(rank):
    """As in vLLM, where one rank waits for each step's tokens, and then starts all on the next."""
    pinned, x = torch.ones(2).pin_memory(), ones()
    x.copy_(pinned, non_blocking=True)
    dist.all_reduce(x)
    pinned.fill_(2)
    (hazard,) = current_gpu().hazards
    assert "only if another rank has waited" in hazard.message
    with faulting(Kind.MISSING_WAIT, "writes pinned memory"):
        x.copy_(pinned, non_blocking=True)
        pinned.fill_(3)
        torch.cuda.synchronize()


@two_ranks
def test_an_async_result_that_is_read_with_no_wait_is_a_race(rank):
    x = ones()
    work = dist.all_reduce(x, async_op=True)
    with faulting(Kind.MISSING_WAIT, "all_reduce (on NCCL's stream", "call wait()"):
        x.sum()
    work.wait()


@pytest.mark.ranks(2, allow=["collective_mismatch:all_reduce"])
def test_an_allowed_call_is_skipped_and_the_next_is_right(rank):
    dist.all_reduce(x := ones(2 + rank))
    dist.all_reduce(y := ones())
    assert (x.tolist(), y.tolist()) == ([1] * (2 + rank), [2, 2])
    (allowed,) = current_gpu().allowed_faults
    assert "went on without the call" in allowed.message
    with mismatch("roots differ"):
        dist.broadcast(x, rank)
