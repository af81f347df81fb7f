"""The other packages under torchrun, on two emulated GPUs."""

import subprocess
import sys

import pytest

from opstrata.bench import Results

RANK = """
import os
import torch, torch.distributed as dist
from opstrata.platforms import get_group_rank, get_group_size
from opstrata.platforms.vllm import current_platform

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group(current_platform.dist_backend)
world, last = dist.group.WORLD, dist.new_group([1])
facts = [get_group_rank(world), get_group_size(world), -1, -1]
if rank == 1:
    facts[2:] = get_group_rank(last), get_group_size(last)
gathered = [torch.empty(4, dtype=torch.int64, device="cuda") for _ in range(2)]
dist.all_gather(gathered, torch.tensor(facts, device="cuda"))
if rank == 0:
    print(dist.get_backend(), torch.stack(gathered).tolist())
dist.destroy_process_group()
"""


def torchrun(folder, *arguments):
    emulator = "-m opstrata.emulator --devices 2 -m torch.distributed.run --nproc-per-node=2"
    loopback = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    command = [sys.executable, *emulator.split(), *loopback.split(), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.exhaustive
def test_the_group_helpers_read_nccls_groups(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    assert "nccl [[0, 2, -1, -1], [1, 2, 0, 1]]" in torchrun(tmp_path, "rank.py")


@pytest.mark.exhaustive
def test_bench_deals_its_cases_to_two_gpus_and_records_no_time(tmp_path):
    options = "bench silu_and_mul --shape tokens=1,2,3 --shape intermediate=64 --json out.json"
    torchrun(tmp_path, "-m", "opstrata.bench", *options.split())
    results = Results.load(tmp_path / "out.json")
    assert [case.tokens for case in results.cases] == [1, 2, 3]
    assert any("2 ranks" in note for note in results.notes)
    rows = [case.row("triton") for case in results.cases]
    assert all("emulated GPU" in row.note and row.timing is None for row in rows)
