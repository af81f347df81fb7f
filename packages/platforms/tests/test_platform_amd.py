"""Detection before HIP starts, against a folder laid out as the amdgpu driver's files are."""

import pytest
import torch

from opstrata.platforms import get_platform
from opstrata.platforms._detection import amd

pytestmark = pytest.mark.usefixtures("unstartable")

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    monkeypatch.setattr(amd, "_ROOT", tmp_path)
    return tmp_path


@pytest.fixture
def machine(root):
    nodes = root / "sys/class/kfd/kfd/topology/nodes"
    write(nodes / "0/properties", "cpu_cores_count 64\nsimd_count 0\ngfx_target_version 0\n")
    for node, name, version in (2, "MI300X", 90402), (3, "MI210", 90010), (10, "W7900", 110000):
        write(
            nodes / f"{node}/properties",
            f"simd_count 1216\nsimd_per_cu 4\ngfx_target_version {version}\n"
            f"drm_render_minor {128 + node}\nunique_id {0xDEADBEEF00000000 + node}\n",
        )
        write(nodes / f"{node}/mem_banks/0/properties", f"heap_type 1\nsize_in_bytes {192 << 30}\n")
        write(root / f"sys/class/drm/renderD{128 + node}/device/product_name", f"{name}\n")
        write(root / f"dev/dri/renderD{128 + node}", "")
    return root


def test_rocm_presents_itself_as_cuda_and_is_reported_as_hip(machine):
    gpu = get_platform("cuda")
    assert (gpu.is_hip(), gpu.is_cuda(), gpu.dispatch_key) == (True, False, "CUDA")
    assert (gpu.arch, gpu.multiprocessors, gpu.memory_bytes) == ((9, 4), 304, 192 << 30)
    assert (gpu.features, gpu.fp8_dtype) == ({"gfx942", "bf16", "fp8_fnuz"}, torch.float8_e4m3fnuz)
    assert get_platform("cuda:1").features == {"gfx90a", "bf16"}
    assert get_platform("cuda:2").arch == (11, 0)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ["MI300X", "MI210", "W7900"]),
        ({HIP: ""}, []),
        ({ROCR: ""}, []),
        ({HIP: "2,0,-1,1"}, ["W7900", "MI300X"]),
        ({CUDA: "1"}, ["MI210"]),
        ({"GPU_DEVICE_ORDINAL": "0,2"}, ["MI300X", "MI210", "W7900"]),
        ({HIP: "2", CUDA: "1"}, ["W7900"]),
        ({ROCR: "1,GPU-DEADBEEF0000000A"}, ["MI210", "W7900"]),
        ({ROCR: "2,1", HIP: "1"}, ["MI210"]),
        ({ROCR: "2,1", CUDA: "0"}, ["W7900"]),
        ({ROCR: "2", HIP: "2"}, []),
    ],
)
def test_rocr_filters_first_and_hip_picks_from_the_rest(machine, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert [gpu.name for gpu in amd.visible_gpus()] == expected
    assert get_platform().kind == ("hip" if expected else "cpu")


def test_a_container_counts_only_the_gpus_that_it_may_open(machine):
    (machine / "dev/dri/renderD130").unlink()
    assert get_platform("cuda:0").name == "MI210"


def test_a_rocm_build_with_no_driver_is_a_cpu(root):
    assert (get_platform().kind, get_platform("cuda").kind) == ("cpu", "hip")


def test_under_wsl_only_the_kind_is_known(root):
    write(root / "dev/dxg", "")
    assert (get_platform().kind, get_platform().arch) == ("hip", None)
