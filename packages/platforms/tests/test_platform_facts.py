import dataclasses
import pickle
from types import SimpleNamespace

import pytest
import torch

from opstrata.platforms import Platform, Requirement, get_group_rank, get_group_size, use_platform


def named(name):
    with use_platform(name) as platform:
        return platform


def test_a_platform_is_a_frozen_value():
    platform = Platform("cuda", "A", arch=[9, 0], features={"fp8"}, memory_bytes=2**33)
    assert {platform, pickle.loads(pickle.dumps(platform))} == {platform}
    assert str(platform) == "A (cuda, sm_90, 8 GiB)"
    assert str(Platform("xpu")) == "xpu"
    with pytest.raises(dataclasses.FrozenInstanceError):
        platform.kind = "cpu"


@pytest.mark.parametrize(
    ("name", "arch", "multiprocessors", "gib", "l2_mib", "features", "fp8"),
    [
        ("a100", (8, 0), 108, 80, 40, {"bf16"}, torch.float8_e4m3fn),
        ("h100", (9, 0), 132, 80, 50, {"bf16", "fp8", "tma"}, torch.float8_e4m3fn),
        ("H200", (9, 0), 132, 141, 60, {"bf16", "fp8", "tma"}, torch.float8_e4m3fn),
        ("b200", (10, 0), 148, 180, 126, {"bf16", "fp8", "tma", "fp4"}, torch.float8_e4m3fn),
        ("mi300x", (9, 4), 304, 192, 4, {"bf16", "fp8_fnuz", "gfx942"}, torch.float8_e4m3fnuz),
    ],
)
def test_named_devices_have_their_published_facts(
    name, arch, multiprocessors, gib, l2_mib, features, fp8
):
    gpu = named(name)
    assert (gpu.arch, gpu.multiprocessors, gpu.features) == (arch, multiprocessors, features)
    assert (gpu.memory_bytes, gpu.l2_bytes) == (gib << 30, l2_mib << 20)
    assert (gpu.fp8_dtype, gpu.dispatch_key) == (fp8, "CUDA")


@pytest.mark.parametrize(
    ("requirement", "platform", "reason"),
    [
        (Requirement("cuda", min_arch=(9, 0), features={"fp8"}), "h100", None),
        (Requirement("cuda", min_arch=(9, 0)), "b200", None),
        (Requirement(("cuda", "hip"), features={"bf16"}), "mi300x", None),
        (Requirement("hip", min_arch=(9, 4), features={"fp8_fnuz"}), "mi300x", None),
        (Requirement("cuda", min_arch=(9, 0), max_arch=(9, 0)), "h100", None),
        (Requirement("cuda", max_arch=(9, 0)), "a100", None),
        (
            Requirement("cuda", min_arch=(9, 0), max_arch=(9, 0)),
            "b200",
            "needs sm_90 or lower, and NVIDIA B200 is sm_100",
        ),
        (
            Requirement("cuda", max_arch=(9, 0)),
            "cuda",
            "needs sm_90 or lower, and cuda is of unknown architecture",
        ),
        (Requirement("cuda"), "mi300x", "needs cuda, and this is hip"),
        (Requirement(("hip", "cuda")), "cpu", "needs cuda or hip, and this is cpu"),
        (Requirement("cuda", (8, 9)), "a100", "needs sm_89 or higher, and NVIDIA A100 is sm_80"),
        (
            Requirement("cuda", (8, 0)),
            "cuda",
            "needs sm_80 or higher, and cuda is of unknown architecture",
        ),
        (
            Requirement("hip", (9, 5)),
            "mi300x",
            "needs gfx95x or higher, and AMD Instinct MI300X is gfx94x",
        ),
        (
            Requirement(("cuda", "hip"), features={"fp8"}),
            "mi300x",
            "needs fp8, which AMD Instinct MI300X lacks",
        ),
    ],
)
def test_a_requirement_gives_its_reason(requirement, platform, reason):
    assert requirement.rejects(named(platform)) == reason


def test_a_requirement_is_a_value_that_prints():
    assert len({Requirement(["hip", "cuda"]), Requirement(("cuda", "hip"))}) == 1
    assert str(Requirement("cuda", (9, 0), {"fp8"})) == "cuda sm_90+ with fp8"
    assert str(Requirement("cuda", (9, 0), max_arch=(9, 0))) == "cuda sm_90"
    assert str(Requirement("cuda", (8, 0), max_arch=(9, 0))) == "cuda sm_80 to sm_90"
    assert str(Requirement("hip", max_arch=(9, 4))) == "hip up to gfx94x"
    assert Requirement("cuda", max_arch=(9, 0)) != Requirement("cuda")


def test_a_requirement_pickled_without_max_arch_has_no_upper_limit():
    saved = Requirement("cuda", (9, 0))
    del vars(saved)["max_arch"]
    assert pickle.loads(pickle.dumps(saved)).rejects(named("b200")) is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Platform("cdua"), "did you mean 'cuda'"),
        (lambda: Platform("cuda", arch="sm_90"), r"arch must be \(major, minor\)"),
        (lambda: Requirement(("cuda", "hpi")), "did you mean 'hip'"),
        (lambda: Requirement(()), "at least one kind"),
        (lambda: Requirement("cuda", min_arch=90), r"min_arch must be \(major, minor\)"),
        (lambda: Requirement("cuda", max_arch=90), r"max_arch must be \(major, minor\)"),
        (lambda: Requirement("cuda", (9, 0), max_arch=(8, 9)), "is below min_arch"),
        (lambda: Requirement("cuda", features="fp8"), "set of names"),
    ],
)
def test_bad_facts_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_coordinator_gives_its_rank_in_the_group_and_not_its_global_rank():
    group = SimpleNamespace(world_size=4, rank_in_group=0, rank=12)
    assert (get_group_size(group), get_group_rank(group)) == (4, 0)


def test_a_torch_process_group_gives_its_size_and_rank():
    group = torch.distributed.ProcessGroup(torch.distributed.HashStore(), 2, 8)
    assert (get_group_size(group), get_group_rank(group)) == (8, 2)


@pytest.mark.parametrize("read", [get_group_size, get_group_rank])
@pytest.mark.parametrize("group", [None, -100, "tp", torch.ones(2), SimpleNamespace(rank=3)])
def test_anything_else_is_no_group(read, group):
    with pytest.raises(ValueError, match="ProcessGroup"):
        read(group)
