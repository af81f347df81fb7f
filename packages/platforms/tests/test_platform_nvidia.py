"""Detection before CUDA starts, against a mock of NVML and a compiled stand-in for the driver."""

import ctypes.util
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from opstrata.platforms import get_platform, use_platform
from opstrata.platforms._detection import nvidia

pytestmark = pytest.mark.usefixtures("unstartable")

DRIVER = """
#include <stdio.h>
#include <stdlib.h>
int setting(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
int cuInit(unsigned flags) { puts("a banner"); return setting("STUB_STATUS", 0); }
int cuDriverGetVersion(int *out) { *out = setting("STUB_VERSION", 12040); return 0; }
int cuDeviceGetCount(int *out) { *out = 2; return 0; }
int cuDeviceGet(int *out, int index) { *out = index; return setting("STUB_LOST", 0); }
int cuDeviceGetName(char *out, int n, int gpu) { snprintf(out, n, "driver%d", gpu); return 0; }
int cuDeviceTotalMem_v2(size_t *out, int gpu) { *out = 80ull << 30; return 0; }
int cuDeviceGetAttribute(int *out, int which, int gpu) {
    switch (which) {
        case 16: *out = 132; return 0;
        case 38: *out = 50 << 20; return 0;
        case 75: *out = gpu ? 7 : 9; return 0;
        case 76: *out = gpu ? 5 : 0; return 0;
    }
    return 1;
}
"""


class NVMLError(Exception):
    pass


class NotSupportedError(NVMLError):
    pass


def fail(error):
    raise error


@pytest.fixture(autouse=True)
def _cuda_build(_cpu_only_machine, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setitem(sys.modules, "pynvml", None)


@pytest.fixture(scope="module")
def driver_folder(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return folder


@pytest.fixture
def driver(driver_folder, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver_folder), prepend=":")


@pytest.fixture
def nvml(monkeypatch):
    """Three unlike GPUs, which NVML lists out of bus order."""
    gpus = [
        SimpleNamespace(name="H100", arch=(9, 0), bus=0x80, uuid="GPU-ab12cd34-0002"),
        SimpleNamespace(name="T4", arch=(7, 5), bus=0x10, uuid="GPU-8932f937-0000"),
        SimpleNamespace(name="L4", arch=(8, 9), bus=0x20, uuid="GPU-ab99ef56-0001"),
    ]
    calls = []
    module = SimpleNamespace(
        gpus=gpus,
        calls=calls,
        NVMLError=NVMLError,
        NVMLError_NotSupported=NotSupportedError,
        nvmlInit=lambda: calls.append("init"),
        nvmlShutdown=lambda: calls.append("shutdown"),
        nvmlSystemGetCudaDriverVersion=lambda: 12040,
        nvmlDeviceGetCount=gpus.__len__,
        nvmlDeviceGetHandleByIndex=gpus.__getitem__,
        nvmlDeviceGetMigMode=lambda gpu: fail(NotSupportedError) if gpu.name == "T4" else [0, 0],
        nvmlDeviceGetCudaComputeCapability=lambda gpu: gpu.arch,
        nvmlDeviceGetMemoryInfo=lambda gpu: SimpleNamespace(total=gpu.bus),
        nvmlDeviceGetName=lambda gpu: gpu.name,
        nvmlDeviceGetUUID=lambda gpu: gpu.uuid,
        nvmlDeviceGetPciInfo=lambda gpu: SimpleNamespace(domain=0, bus=gpu.bus, device=0),
    )
    monkeypatch.setitem(sys.modules, "pynvml", module)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    return module


def names():
    return [gpu.name for gpu in nvidia.visible_gpus()]


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("", []),
        ("-1", []),
        ("none", []),
        ("2,1", ["H100", "L4"]),
        ("0,2,-1,1", ["T4", "H100"]),
        ("1,3,0", ["L4"]),
        ("1, 0,", ["L4", "T4"]),
        ("0,0", []),
        ("GPU-ab12cd34-0002", ["H100"]),
        ("GPU-ab9,GPU-8932f937", ["L4", "T4"]),
        ("GPU-89,GPU-ab,GPU-ab1", ["T4"]),
        ("GPU-ffff", []),
    ],
)
def test_visible_devices_are_read_as_cuda_documents(nvml, monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert names() == expected
    assert get_platform().kind == ("cuda" if expected else "cpu")


def test_each_gpu_has_its_own_facts_from_one_nvml_session(nvml):
    found = [get_platform(f"cuda:{index}") for index in range(3)]
    assert [gpu.features for gpu in found] == [set(), {"bf16", "fp8"}, {"bf16", "fp8", "tma"}]
    assert get_platform() is get_platform("meta") is found[0]
    assert get_platform("cpu").is_cpu()
    with use_platform("cuda") as platform:
        assert platform is found[0]
    assert nvml.calls == ["init", "shutdown"]
    with pytest.raises(ValueError, match="no device cuda:3: this process sees 3"):
        get_platform("cuda:3")


def test_a_worker_may_narrow_its_devices_after_the_first_question(nvml, monkeypatch):
    assert get_platform().name == "T4"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert get_platform().name == "H100"


def test_only_the_driver_knows_which_of_unlike_gpus_is_fastest(nvml, driver, monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_ORDER")
    assert names() == ["driver0", "driver1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-ab1")
    assert names() == ["H100"]


def test_like_gpus_keep_their_bus_order(nvml, monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_ORDER")
    for gpu in nvml.gpus:
        gpu.name = "H100"
    assert [gpu.memory_bytes for gpu in nvidia.visible_gpus()] == [0x10, 0x20, 0x80]


def test_a_mig_uuid_is_left_to_the_driver(nvml, driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-c6d4f1ef-42e4-5de3-91c7-45d71c87eb3f")
    assert get_platform().name == "driver0"


@pytest.mark.parametrize(
    ("function", "behaviour"),
    [
        ("nvmlInit", lambda: fail(NVMLError)),
        ("nvmlDeviceGetMemoryInfo", lambda gpu: fail(NotSupportedError)),
        ("nvmlDeviceGetName", lambda gpu: b"from an old pynvml"),
        ("nvmlDeviceGetMigMode", lambda gpu: [1, 1]),
        ("nvmlSystemGetCudaDriverVersion", lambda: 11080),
    ],
)
def test_the_driver_answers_where_nvml_cannot(nvml, driver, function, behaviour):
    setattr(nvml, function, behaviour)
    assert get_platform().name == "driver0"
    assert nvml.calls in ([], ["init", "shutdown"])


def test_the_real_pynvml_has_every_name_that_the_mock_does(nvml, monkeypatch):
    monkeypatch.delitem(sys.modules, "pynvml")
    real = pytest.importorskip("pynvml")
    assert {name for name in vars(nvml) if not hasattr(real, name)} == {"gpus", "calls"}


def test_without_nvml_the_driver_gives_every_fact(driver):
    first, second = get_platform("cuda:0"), get_platform("cuda:1")
    assert (first.arch, second.arch) == ((9, 0), (7, 5))
    assert (first.memory_bytes, first.multiprocessors, first.l2_bytes) == (80 << 30, 132, 50 << 20)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("setting", [("STUB_STATUS", "100"), ("STUB_VERSION", "11080")])
def test_a_driver_with_no_gpu_or_too_old_for_torch_means_the_cpu(driver, monkeypatch, setting):
    monkeypatch.setenv(*setting)
    assert get_platform().is_cpu()


@pytest.mark.filterwarnings("error")
def test_a_cuda_build_with_no_driver_is_quietly_a_cpu():
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has a driver")
    assert get_platform().is_cpu()


def test_a_driver_that_fails_gets_one_warning(driver, monkeypatch):
    monkeypatch.setenv("STUB_LOST", "999")
    with pytest.warns(RuntimeWarning, match="could not ask the CUDA driver") as caught:
        assert [get_platform().kind, get_platform().kind] == ["cpu", "cpu"]
    assert len(caught) == 1
