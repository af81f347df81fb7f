import os

import pytest
import torch

from opstrata.platforms._detection import detect


def _forget():
    for value in vars(detect).values():
        if hasattr(value, "cache_clear"):
            value.cache_clear()


@pytest.fixture(autouse=True)
def _cpu_only_machine(request, monkeypatch):
    """Each test starts with nothing detected and, unless it is marked gpu, on a CPU build."""
    monkeypatch.delenv("OPSTRATA_PLATFORM", raising=False)
    if not request.node.get_closest_marker("gpu"):
        for name in list(os.environ):
            if name.endswith(("_VISIBLE_DEVICES", "_DEVICE_ORDER", "_DEVICE_ORDINAL")):
                monkeypatch.delenv(name)
        monkeypatch.setattr(torch.version, "cuda", None)
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *a, **k: None)
    _forget()
    yield
    _forget()


@pytest.fixture
def unstartable(monkeypatch):
    """Fail on any call that could start the GPU runtime in this process."""
    for name in ("_lazy_init", "init", "is_available", "device_count", "current_device"):
        monkeypatch.setattr(torch.cuda, name, lambda name=name: pytest.fail(f"called {name}"))
