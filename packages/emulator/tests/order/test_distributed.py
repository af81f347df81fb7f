"""Process groups that are asked for as NCCL's: how they start, and what they refuse."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from opstrata.emulator import Kind, emulate

PROGRAM = """
import sys
import torch, torch.distributed as dist, torch.multiprocessing

def work(rank, store):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", store, rank=rank, world_size=2)
    x = torch.full((2,), rank + 1.0, device="cuda")
    dist.all_reduce(x)
    print(f"rank {rank} has {x.tolist()}", flush=True)
    if rank == 0:
        dist.all_reduce(x)  # The other rank has gone by then.

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, (sys.argv[1],), nprocs=2)
"""


@pytest.fixture
def start_group(gpu, tmp_path):
    """Makes this process a world of one rank."""

    def start(backend, address=f"file://{tmp_path}/store"):
        dist.init_process_group(backend, address, rank=0, world_size=1)

    yield start
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.exhaustive
def test_spawned_ranks_reduce_and_their_fault_fails_the_command(python, write, tmp_path):
    write("ranks.py", PROGRAM)
    command = ["-m", "opstrata.emulator", "--devices", "2", "ranks.py"]
    status, output = python(*command, f"file://{tmp_path}/store")
    assert status == 1, output
    assert all(f"rank {rank} has [3.0, 3.0]" in output for rank in (0, 1)), output
    assert "ranks.py:12, but rank 1 has exited" in output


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


def listening():
    """The host and the port of each of this process's servers."""
    found = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if str(descriptor.readlink()).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(descriptor.name))) as each:
                    if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                        found.add(each.getsockname()[:2])
    return found


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_groups_and_stores_listen_only_on_loopback(start_group, backend, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    before = listening()
    start_group(backend, "tcp://127.0.0.1:0")
    torchruns = dist.TCPStore("localhost", 0, 1, True, multi_tenant=True)
    assert ("127.0.0.1", torchruns.port) in listening()
    assert {host for host, _ in listening() - before} == {"127.0.0.1"}


def test_a_rank_can_send_to_itself_in_a_batch(start_group):
    start_group("nccl")
    x, y = torch.ones(2, device="cuda"), torch.zeros(2, device="cuda")
    (work,) = dist.batch_isend_irecv([dist.P2POp(dist.irecv, y, 0), dist.P2POp(dist.isend, x, 0)])
    work.wait()
    assert y.tolist() == [1, 1]


def test_a_world_can_be_made_again_over_the_same_store(gpu):
    store, x = dist.HashStore(), torch.ones(2, device="cuda")
    for _ in range(2):
        dist.init_process_group("nccl", store=store, rank=0, world_size=1)
        dist.all_reduce(x, dist._make_nccl_premul_sum(3.0))
        dist.destroy_process_group()
    assert x.tolist() == [9, 9]


def test_a_fake_group_takes_gpu_tensors(gpu):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    try:
        gathered = torch.zeros(4, device="cuda")
        dist.all_gather(list(gathered.split(1)), torch.ones(1, device="cuda"))
        assert gathered.tolist() == [1] * 4
    finally:
        dist.destroy_process_group()


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="cuda")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: dist.all_reduce(ones(2, 3).T), ValueError, "must be contiguous"),
        (lambda: dist.broadcast(ones(4)[::2], 0), ValueError, "must be contiguous"),
        (lambda: dist.isend(ones(4)[::2], 0), ValueError, "P2P must be non-overlapping and dense"),
        (lambda: dist.all_reduce(ones(2, dtype=torch.int16)), TypeError, "NCCL.*Short"),
        (lambda: dist.all_reduce(ones(2).int(), dist.ReduceOp.BOR), ValueError, "BOR with NCCL"),
        (lambda: dist.all_reduce(ones(2).bool(), dist.ReduceOp.AVG), TypeError, "boolean"),
        (lambda: dist.all_reduce(ones(2, dtype=torch.float8_e5m2fnuz)), RuntimeError, "Float8"),
        (lambda: dist.irecv(ones(2)), RuntimeError, "does not support recvAnysource"),
        (lambda: dist.all_gather_into_tensor(ones(3), ones(2)), ValueError, "world_size times"),
        (lambda: dist.reduce_scatter_tensor(ones(2), ones(2).half()), TypeError, "same type"),
        (lambda: dist.all_to_all_single(ones(2), ones(2), [2], [3]), RuntimeError, "Split sizes"),
        (lambda: dist.gather(ones(2), [ones(3)]), ValueError, "invalid tensor size"),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_nccl_refuses_is_refused(start_group, call, error, words):
    start_group("nccl")
    with pytest.raises(error, match=words):
        call()


def test_a_graph_does_not_keep_a_collectives_memory(start_group, fault_of):
    start_group("nccl")
    torch.cuda.init()  # Until then torch says that no memory is allocated.
    before, graph = torch.cuda.memory_allocated(), torch.cuda.CUDAGraph()
    x = ones(1024)
    with torch.cuda.graph(graph):
        dist.all_reduce(x)
    del x
    assert torch.cuda.memory_allocated() == before
    assert fault_of(graph.replay).kind is Kind.STALE_POINTER


def test_torch_is_as_it_was_after_the_block():
    def state():
        kernels = {name for name in torch.library._impls if name.startswith("c10d/")}
        return dict(vars(dist.distributed_c10d)), dict(vars(dist.ProcessGroup)), kernels

    before = state()
    with emulate("h100"):
        assert state() != before
    assert state() == before
