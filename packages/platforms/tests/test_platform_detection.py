import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from opstrata.platforms import get_platform


def test_importing_detects_nothing_and_asking_starts_neither_cuda_nor_dynamo():
    script = """
import importlib.metadata, inspect, sys, torch
from unittest import mock
with mock.patch.object(importlib.metadata, "entry_points", side_effect=AssertionError):
    from opstrata.platforms import current_platform
    inspect.unwrap(current_platform)
assert current_platform.kind
assert not torch.cuda.is_initialized()
print({"torch._dynamo", "triton"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("device", [None, "cpu", "cpu:0", "meta", torch.device("cpu")])
def test_with_no_accelerator_the_platform_is_the_cpu(device):
    assert get_platform(device) is get_platform("cpu")
    assert get_platform(device).dispatch_key == "CPU"


@pytest.mark.parametrize(
    ("reported", "features"),
    [
        ({"avx2": True, "avx512_f": False, "aes": True}, {"avx2"}),
        ({"avx512_f": True, "amx_bf16": True}, {"avx512_f", "amx_bf16", "bf16"}),
        ({"neon": True, "sve": True, "sve_max_length": 256, "bf16": True}, {"neon", "sve", "bf16"}),
    ],
)
def test_a_cpu_reports_its_vector_features(monkeypatch, reported, features):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: reported)
    assert get_platform("cpu").features == features


def test_this_cpu_has_the_features_that_torch_dispatches_to():
    implied = {"AVX2": {"avx2"}, "AVX512": {"avx2", "avx512_f"}}
    level = torch.backends.cpu.get_cpu_capability()
    if level not in implied:
        pytest.skip(f"torch uses {level} here")
    assert implied[level] <= get_platform("cpu").features


@pytest.mark.parametrize(
    ("device", "kind", "key"),
    [
        ("cuda:1", "cuda", "CUDA"),
        ("xpu:0", "xpu", "XPU"),
        ("npu", "npu", "PrivateUse1"),
        ("xla", "tpu", "XLA"),
        ("hpu", "oot", "HPU"),
        ("privateuseone", "oot", "PrivateUse1"),
    ],
)
def test_an_absent_device_still_has_a_kind(device, kind, key):
    platform = get_platform(device)
    assert (platform.kind, platform.dispatch_key, platform.arch) == (kind, key, None)


@pytest.mark.parametrize(("available", "kind"), [(True, "xpu"), (False, "cpu")])
def test_another_accelerator_counts_only_if_it_is_there(monkeypatch, available, kind):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    monkeypatch.setattr(torch.xpu, "is_available", lambda: available)
    assert get_platform("meta").kind == kind


@pytest.mark.parametrize(("pjrt", "kind"), [("TPU", "tpu"), ("CPU", "cpu")])
def test_a_tpu_is_found_without_importing_torch_xla(monkeypatch, tmp_path, pjrt, kind):
    (tmp_path / "torch_xla.py").write_text("raise AssertionError")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PJRT_DEVICE", pjrt)
    assert get_platform().kind == kind


def test_a_bad_device_is_refused():
    with pytest.raises(ValueError, match="did you mean 'cuda'"):
        get_platform("cdua")
    with pytest.raises(ValueError, match="use_platform"):
        get_platform("h100")
    with pytest.raises(TypeError, match=r"torch\.device"):
        get_platform(0)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        ("cuda", [((8, 6), {"bf16"}), ((8, 9), {"bf16", "fp8"})]),
        ("hip", [((9, 0), {"gfx90a", "bf16"}), ((9, 5), {"gfx950", "bf16", "fp8", "fp4"})]),
    ],
)
def test_once_the_runtime_has_started_torch_describes_each_gpu(monkeypatch, build, expected):
    sizes = {"total_memory": 2**30, "multi_processor_count": 64, "L2_cache_size": 2**20}
    gpus = [
        SimpleNamespace(name="A", major=8, minor=6, gcnArchName="gfx90a:sramecc+:xnack-", **sizes),
        SimpleNamespace(name="B", major=8, minor=9, gcnArchName="gfx950", **sizes),
    ]
    monkeypatch.setattr(torch.version, build, "12.8")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    found = [get_platform("cuda:0"), get_platform("cuda:1")]
    assert [(gpu.arch, gpu.features) for gpu in found] == expected
    assert get_platform() == get_platform("cuda") == found[1]
    assert (found[1].kind, found[1].multiprocessors, found[1].l2_bytes) == (build, 64, 2**20)


@pytest.mark.gpu
def test_a_real_gpu_is_the_same_before_and_after_a_fork_starts_it():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    script = """
import os, torch
from opstrata.platforms import get_platform
before = get_platform()
if os.fork() == 0:
    torch.ones(1, device="cuda")
    after = get_platform()
    print((before.kind, before.arch, before.features) == (after.kind, after.arch, after.features))
else:
    os.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"
