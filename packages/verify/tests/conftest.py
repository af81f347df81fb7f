import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).with_name("planted")))


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """These tensors are small, and threads that wait for one another only burn time."""
    threads = torch.get_num_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
