"""Runs the tests that are marked `ranks`. It imports torch once, and forks the ranks of each.

A request is a line of JSON, and so is its answer: how each rank ended.
"""

import json
import os
import runpy
import signal
import sys
import traceback
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist

from opstrata.emulator import emulate

SECONDS_BEFORE_A_HANG = 600


def run_rank(test, rank, size, folder, backend="nccl", gpu="h100", allow=()):
    with emulate(gpu, devices=size, allow=allow):
        torch.cuda.set_device(rank)
        device = torch.device("cuda", rank) if backend == "nccl" else None
        store = f"file://{folder}/store"
        dist.init_process_group(backend, store, rank=rank, world_size=size, device_id=device)
        test(rank)
        if dist.is_initialized():
            dist.destroy_process_group()


def fork_rank(test, rank, size, folder, options):
    if child := os.fork():
        return child
    signal.alarm(SECONDS_BEFORE_A_HANG)
    try:
        run_rank(test, rank, size, folder, **options)
    except BaseException:
        Path(folder, f"error{rank}").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def serve():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    with emulate("h100"):  # The first block of a process is the slow one.
        pass
    for request in sys.stdin:
        file, name, size, folder, options = json.loads(request)
        test = runpy.run_path(file)[name]
        children = [fork_rank(test, rank, size, folder, options) for rank in range(size)]
        statuses = [os.waitstatus_to_exitcode(os.waitpid(each, 0)[1]) for each in children]
        print(json.dumps(statuses), file=answers)


if __name__ == "__main__":
    serve()
