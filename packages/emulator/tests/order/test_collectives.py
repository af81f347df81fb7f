"""What each collective gives: eagerly, later, in graphs and compiled."""

import gc
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional

from opstrata.emulator import current_gpu

two_ranks, three_ranks = pytest.mark.ranks(2), pytest.mark.ranks(3)


def on_gpu(values, dtype=torch.float32):
    return torch.tensor(values, device="cuda").to(dtype)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="cuda")


def signal(name):
    """By the store, which orders two ranks without a collective."""
    dist.group.WORLD.get_group_store().set(name, "")


def await_signal(name):
    dist.group.WORLD.get_group_store().wait([name])


def every_collective(rank, async_op):
    def run(collective, *args, **kwargs):
        if work := collective(*args, **kwargs, async_op=async_op):
            work.wait()

    mine = [10 * rank, 10 * rank + 1, 10 * rank + 2]
    run(dist.all_reduce, x := on_gpu(mine))
    assert x.tolist() == [30, 33, 36]
    run(dist.reduce, x := on_gpu(mine), 1, ReduceOp.MAX)
    if rank == 1 or dist.get_backend() == "nccl":  # gloo uses the others' as scratch.
        assert x.tolist() == ([20, 21, 22] if rank == 1 else mine)
    run(dist.broadcast, x := on_gpu(mine), 2)
    assert x.tolist() == [20, 21, 22]
    run(dist.all_gather_into_tensor, x := zeros(3), on_gpu([rank]))
    assert x.tolist() == [0, 1, 2]
    run(dist.all_gather, list((x := zeros(3, 3)).T), on_gpu(mine))
    assert x.tolist() == [[0, 10, 20], [1, 11, 21], [2, 12, 22]]
    run(dist.reduce_scatter_tensor, x := zeros(1), on_gpu(mine))
    assert x.tolist() == [30 + 3 * rank]
    run(dist.reduce_scatter, x := zeros(1), list(on_gpu(mine).split(1)))
    assert x.tolist() == [30 + 3 * rank]
    x = zeros(3)
    run(dist.gather, on_gpu([rank + 1]), list(x.split(1)) if rank == 1 else None, 1)
    assert x.tolist() == ([1, 2, 3] if rank == 1 else [0, 0, 0])
    run(dist.scatter, x := zeros(1), list(on_gpu(mine).split(1)) if rank == 2 else None, 2)
    assert x.tolist() == [20 + rank]
    run(dist.all_to_all_single, x := zeros(3), on_gpu(mine))
    assert x.tolist() == [rank, 10 + rank, 20 + rank]
    run(dist.barrier)


@three_ranks
def test_every_collective_gives_its_result(rank):
    every_collective(rank, async_op=False)
    every_collective(rank, async_op=True)


@pytest.mark.ranks(3, backend="gloo")
def test_a_gloo_group_takes_gpu_tensors(rank):
    every_collective(rank, async_op=False)
    every_collective(rank, async_op=True)
    x = zeros(2)
    works = [
        dist.isend(on_gpu([rank] * 2), (rank + 1) % 3, tag=7),
        dist.irecv(x, (rank + 2) % 3, tag=7),
    ]
    for work in works:
        work.wait()
    assert x.tolist() == [(rank + 2) % 3] * 2


@pytest.mark.exhaustive
@pytest.mark.ranks(2, backend="gloo")
def test_gloo_is_called_without_the_gil(rank):
    """Its threads take the GIL, and its lock, to drop a tensor that Python has dropped."""
    for _ in range(1000):
        dist.all_reduce(torch.ones(2), async_op=True)
        dist.all_reduce(x := torch.ones(2))
    assert x.tolist() == [2, 2]


@three_ranks
def test_large_tensors_are_reduced_and_gathered(rank):
    ramp = torch.arange(100_000.0, device="cuda")
    dist.all_reduce(x := ramp * rank)
    dist.all_gather(list(rows := zeros(3, len(ramp))), x + rank, async_op=True).wait()
    assert torch.equal(rows, 3 * ramp + on_gpu([[0], [1], [2]]))


@three_ranks
def test_pieces_may_differ_in_size(rank):
    parts = [zeros(size) for size in range(3)]
    dist.all_gather(parts, on_gpu([rank] * rank))
    assert [each.tolist() for each in parts] == [[], [1], [2, 2]]
    x = zeros(3 * rank, 2)
    dist.all_to_all_single(x, zeros(3, 2) + rank, [rank] * 3, [0, 1, 2])
    assert x[:, 1].tolist() == sorted([0, 1, 2] * rank)
    dist.all_to_all(parts, [on_gpu([rank + 10 * peer] * rank) for peer in range(3)])
    assert [each.tolist() for each in parts] == [[], [10 * rank + 1], [10 * rank + 2] * 2]


@two_ranks
def test_nccls_dtypes_and_reduce_ops(rank):
    results = {ReduceOp.SUM: 8, ReduceOp.AVG: 4, ReduceOp.PRODUCT: 12, ReduceOp.MIN: 2}
    floats = (torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
    for dtype in (*floats, torch.int8, torch.uint8, torch.int32, torch.int64):
        for op, result in results.items():
            dist.all_reduce(x := on_gpu([2 + 4 * rank], dtype), op)
            assert x.float().tolist() == [result], (dtype, op)
    dist.all_reduce(x := on_gpu([1, rank, 0], torch.bool))
    assert x.view(torch.uint8).tolist() == [1, 1, 0]
    dist.all_reduce(x := on_gpu([60000], torch.float16), ReduceOp.AVG)
    assert x.tolist() == [60000]
    dist.all_reduce(x := on_gpu([1j + rank], torch.complex64))
    assert x.tolist() == [1 + 2j]
    for factor in (rank + 2.0, on_gpu([rank + 2.0])):
        dist.all_reduce(x := on_gpu([10]), dist._make_nccl_premul_sum(factor))
        assert x.tolist() == [50]
    dist.broadcast(x := on_gpu([rank + 1], torch.float8_e4m3fnuz), 1)
    assert x.float().tolist() == [2]


@pytest.mark.ranks(2, gpu="a100")
def test_an_a100_moves_fp8_and_cannot_add_it(rank):
    dist.broadcast(x := on_gpu([rank + 1], torch.float8_e4m3fn), 1)
    assert x.float().tolist() == [2]
    with pytest.raises(dist.DistBackendError, match="sm90"):
        dist.all_reduce(x)


@three_ranks
def test_objects_and_subgroups(rank):
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 4
    outer = dist.new_group([0, 2], pg_options=options)
    dist.all_gather_object(found := [None] * 3, "x" * rank)
    assert found == ["", "x", "xx"]
    if rank != 1:
        assert dist.get_backend(outer) == "nccl"
        dist.broadcast_object_list(found := [{"from": rank}], 2, outer)
        assert found == [{"from": 2}]
        dist.destroy_process_group(outer)
    if rank == 0:
        dist.send_object_list([(1, 2)], 1)
    elif rank == 1:
        dist.recv_object_list(found := [None], 0)
        assert found == [(1, 2)]


@two_ranks
def test_both_ranks_may_send_first(rank):
    for size in (2, 1 << 21):
        x, received = zeros(size) + rank, zeros(size)
        for work in (dist.isend(x, 1 - rank), dist.irecv(received, 1 - rank)):
            work.wait()
        assert received.eq(1 - rank).all()
        ops = [dist.P2POp(dist.irecv, x, 1 - rank), dist.P2POp(dist.isend, received + 5, 1 - rank)]
        (work,) = dist.batch_isend_irecv(ops)
        work.wait()
        assert x.eq(rank + 5).all()


@two_ranks
def test_sends_arrive_in_order_whatever_their_tags_and_after_the_sender_has_ended(rank):
    if rank == 0:
        for tag in (1, 2):
            dist.send(on_gpu([tag]), 1, tag=tag)
        signal("sent")
        return
    await_signal("sent")
    dist.recv(x := zeros(1), 0, tag=2)
    dist.recv(y := zeros(1), 0, tag=1)
    assert (x.item(), y.item()) == (1, 2)


@two_ranks
def test_calls_can_be_coalesced(rank):
    for device in (None, torch.device("cuda", rank)):
        x, y, gathered = on_gpu([rank]), on_gpu([2, 3]), zeros(2)
        with dist._coalescing_manager(device=device, async_ops=True) as batch:
            dist.all_reduce(x)
            dist.all_reduce(y)
        batch.wait()
        with dist._coalescing_manager(device=device):
            dist.all_gather_into_tensor(gathered, x + rank)
        with dist._coalescing_manager(device=device):
            dist.reduce_scatter_tensor(x, y)
        assert (gathered.tolist(), x.item()) == ([1, 2], 8 + 4 * rank)


@two_ranks
def test_an_async_call_returns_at_once_and_every_kind_of_wait_sees_its_result(rank):
    def poll(work):
        while not work.is_completed():
            pass

    waits = [
        lambda work: work.wait(),
        poll,
        lambda work: work.get_future().wait(),
        lambda work: torch.cuda.synchronize(),
        lambda work: torch.accelerator.synchronize(),
        lambda work: dist.all_reduce(zeros(1), async_op=True).wait(),
        lambda work: dist.barrier(),
    ]
    for number, wait in enumerate(waits):
        if rank == 1:
            await_signal(f"started {number}")
        work = dist.all_reduce(x := on_gpu([rank + 1]), async_op=True)
        if rank == 0:
            assert not work.is_completed()
            signal(f"started {number}")
        wait(work)
        assert x.item() == 3, number


@two_ranks
def test_an_async_call_sees_what_the_one_before_it_wrote(rank):
    piece, whole = zeros(1), zeros(2)
    dist.reduce_scatter_tensor(piece, on_gpu([1, 2]), async_op=True)
    future = dist.all_gather_into_tensor(whole, piece, async_op=True).get_future()
    assert future.then(lambda done: done.value()[0] + 1).wait().tolist() == [3, 5]


@two_ranks
def test_a_wait_holds_up_the_stream_and_only_a_barrier_the_host(rank):
    x = on_gpu([1])
    torch.cuda.set_sync_debug_mode("error")
    dist.all_reduce(x)
    dist.all_reduce(x, async_op=True).wait()
    for barrier in (dist.barrier, lambda: dist.barrier(async_op=True).wait()):
        with pytest.raises(RuntimeError, match="synchronizing"):
            barrier()
    torch.cuda.set_sync_debug_mode("default")
    assert x.item() == 4


@two_ranks
def test_async_calls_in_two_groups_may_start_in_either_order(rank):
    groups, values = [dist.group.WORLD, dist.new_group()], [on_gpu([1]), on_gpu([2, 3])]
    order = (rank, 1 - rank)
    for work in [dist.all_reduce(values[n], group=groups[n], async_op=True) for n in order]:
        work.wait()
    assert [each.tolist() for each in values] == [[2], [4, 6]]


@two_ranks
def test_threads_may_use_two_groups_in_either_order(rank):
    groups, values = [dist.group.WORLD, dist.new_group()], [on_gpu([1]), on_gpu([2, 3])]
    other = threading.Thread(
        target=dist.all_reduce, args=(values[rank], ReduceOp.SUM, groups[rank])
    )
    other.start()
    dist.all_reduce(values[1 - rank], group=groups[1 - rank])
    other.join()
    assert [each.tolist() for each in values] == [[2], [4, 6]]


@two_ranks
def test_a_graph_holds_collectives_sends_and_receives(rank):
    x, graph = zeros(2), torch.cuda.CUDAGraph()
    if rank == 1:
        await_signal("captured")  # So the first rank would hang, if its capture waited.
    with torch.inference_mode(), torch.cuda.graph(graph):
        total, parts, received = x.clone(), zeros(2, 2), zeros(2)
        dist.all_reduce(total)
        dist.all_gather(list(parts), total * (rank + 1), async_op=True).wait()
        for work in (dist.isend(x + rank, 1 - rank), dist.irecv(received, 1 - rank)):
            work.wait()
        result = functional.all_reduce(parts, "sum", dist.group.WORLD) + received
    signal("captured")
    for step in range(20):
        x.fill_(step)
        graph.replay()
        assert result[:, 0].tolist() == [5 * step + 1 - rank, 9 * step + 1 - rank]


@pytest.mark.exhaustive
@two_ranks
def test_compiled_code_runs_collectives(rank):
    def layer(x):
        x = x * 2
        dist.all_reduce(x)
        return functional.all_gather_tensor(x + rank, 0, dist.group.WORLD) + 1

    def broken(x):
        dist.all_reduce(x := x * 2, async_op=True).wait()
        return x + 1

    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for step in range(4):
        assert compiled(on_gpu([step])).tolist() == [4 * step + 1, 4 * step + 2]
    assert current_gpu().launches
    assert torch.compile(broken, backend="eager")(on_gpu([1])).tolist() == [5]


@two_ranks
def test_a_dtensor_is_multiplied_and_redistributed(rank):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh, whole = init_device_mesh("cuda", (2,)), torch.arange(16.0).view(4, 4)
    left, right = (distribute_tensor(whole.cuda(), mesh, [Shard(dim)]) for dim in (1, 0))
    assert torch.equal((left @ right).full_tensor().cpu(), whole @ whole)
    by_rows = left.redistribute(mesh, [Shard(0)])
    assert torch.equal(by_rows.to_local().cpu(), whole.chunk(2)[rank])


@two_ranks
def test_ddp_and_fsdp_average_the_gradients(rank):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2, device="cuda"), [rank])
    sharded = fully_shard(torch.nn.Linear(2, 2, device="cuda"))
    for step in (1, 2, 3):
        for each in (model, sharded):
            each(on_gpu([[rank, 2]])).sum().backward()
        assert model.module.weight.grad.tolist() == [[step / 2, 2 * step]] * 2
        assert sharded.weight.grad.full_tensor().tolist() == [[step / 2, 2 * step]] * 2
    dist.all_gather_object(weights := [None] * 2, model.module.weight.tolist())
    assert weights[0] == weights[1]


@pytest.mark.exhaustive
@two_ranks
def test_memory_stays_flat(rank):
    def held_after(steps):
        for _ in range(steps):
            dist.all_reduce(zeros(4))
            dist.all_reduce(zeros(4), async_op=True)
            (dist.irecv if rank else dist.isend)(zeros(4), 1 - rank)
        torch.cuda.synchronize()
        dist.barrier()
        gc.collect()
        return sys.getallocatedblocks(), dist.group.WORLD.get_group_store().num_keys()

    (blocks, keys), (later_blocks, later_keys) = held_after(300), held_after(600)
    dist.barrier()  # A rank that ends changes the store.
    assert later_blocks - blocks < 400  # A leak would be at least one for each step.
    assert later_keys == keys
