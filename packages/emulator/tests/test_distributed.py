"""Process groups that are asked for as NCCL's, and their collectives in CUDA graphs."""

import pytest
import torch
import torch.distributed as dist

from opstrata.emulator import Unsupported, emulate

TWO_RANKS = """
import multiprocessing, multiprocessing.connection, sys
import torch, torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from opstrata.emulator import emulate

def eagerly(rank):
    x = torch.full((2,), rank + 1.0, device="cuda")
    gathered = torch.empty(2, 2, device="cuda")
    dist.all_gather(list(gathered), x)
    assert gathered.tolist() == [[1, 1], [2, 2]]
    assert functional.all_reduce(x, "max", dist.group.WORLD).tolist() == [2, 2]

    received = torch.empty_like(x)
    for work in (dist.isend(x, 1 - rank), dist.irecv(received, 1 - rank)):
        work.wait()
    assert received.tolist() == [2 - rank] * 2

    dist.all_reduce(x, async_op=True).wait()
    assert (x.device.index, x.tolist()) == (rank, [3, 3])

def in_a_group_of_one(rank):
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 4
    group = dist.new_group([1], pg_options=options)
    if rank == 1:
        assert dist.get_backend(group) == "nccl"
        dist.barrier(group)

def in_a_graph(rank, captured):
    x, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
    if rank == 1:
        captured.wait()  # So the first rank would hang, if its capture waited for this one.
    with torch.cuda.graph(graph):
        total = x.clone()
        dist.all_reduce(total)
        parts = [torch.empty_like(x), torch.empty_like(x)]
        dist.all_gather(parts, total * (rank + 1), async_op=True).wait()
        result = functional.all_reduce(torch.cat(parts), "sum", dist.group.WORLD) + 1
    captured.set()
    for step in range(20):
        x.fill_(step)
        graph.replay()
        assert result.tolist() == [4 * step + 1] * 2 + [8 * step + 1] * 2

def work(rank, store, captured):
    with emulate("h100", devices=2):
        torch.cuda.set_device(rank)
        device = torch.device("cuda", rank)
        dist.init_process_group("nccl", store, rank=rank, world_size=2, device_id=device)
        eagerly(rank)
        in_a_group_of_one(rank)
        in_a_graph(rank, captured)
        dist.barrier()
        dist.destroy_process_group()

context = multiprocessing.get_context("fork")
captured = context.Event()
ranks = [context.Process(target=work, args=(n, sys.argv[1], captured)) for n in (0, 1)]
for each in ranks:
    each.start()
multiprocessing.connection.wait([each.sentinel for each in ranks])
captured.set()
for each in ranks:
    each.join()
sys.exit(any(each.exitcode for each in ranks))
"""


@pytest.fixture
def start_group(gpu, tmp_path):
    """Makes this process a world of one rank."""

    def start(backend, address=f"file://{tmp_path}/store"):
        dist.init_process_group(backend, address, rank=0, world_size=1)

    yield start
    if dist.is_initialized():
        dist.destroy_process_group()


def test_two_ranks_exchange_tensors_eagerly_and_in_a_graph(python, write, tmp_path):
    write("ranks.py", TWO_RANKS)
    status, output = python("ranks.py", f"file://{tmp_path}/store")
    assert status == 0, output


@pytest.mark.parametrize(
    ("backend", "config"),
    [("nccl", "cuda:nccl"), (None, "cuda:nccl"), ("cpu:gloo,cuda:nccl", "cpu:gloo,cuda:nccl")],
)
@pytest.mark.filterwarnings("ignore:barrier")
def test_a_group_keeps_nccls_name(start_group, backend, config):
    start_group(backend)
    for group in (dist.group.WORLD, dist.new_group([0])):
        x = torch.ones(2, device="cuda")
        dist.all_reduce(x, group=group)
        dist.barrier(group)
        assert (dist.get_backend_config(group), x.tolist()) == (config, [1, 1])


def test_nccl_alone_refuses_a_tensor_on_the_host(start_group):
    start_group("nccl")
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(2))
    dist.all_reduce(torch.ones(2), group=dist.new_group(backend="cpu:gloo,cuda:nccl"))


def test_a_group_listens_only_on_loopback(start_group):
    psutil = pytest.importorskip("psutil")

    def listening():
        return {each.laddr for each in psutil.Process().net_connections() if not each.raddr}

    before = listening()
    start_group("nccl", "tcp://127.0.0.1:0")
    assert {address.ip for address in listening() - before} == {"127.0.0.1"}


def test_a_graph_that_sends_to_one_rank_is_unsupported(start_group):
    start_group("nccl")
    x = torch.ones(2, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(Unsupported, match="one rank"):
        dist.group.WORLD.send([x], 0, 0)


def test_torch_is_as_it_was_after_the_block():
    before = dict(vars(dist.distributed_c10d))
    with emulate("h100"):
        pass
    assert vars(dist.distributed_c10d) == before
