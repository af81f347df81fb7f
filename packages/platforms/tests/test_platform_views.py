"""The engines' views. tests/test_engines.py at the root compares them with the engines' code."""

import dataclasses
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from opstrata.platforms import Platform, Requirement, sglang, use_platform, vllm
from opstrata.platforms._detection import detect
from opstrata.platforms.tokenspeed import (
    ArchVersion,
    CapabilityRequirement,
    PlatformInfo,
    current_platform,
)

VLLM, SGLANG = vllm.current_platform, sglang.current_platform
MI355X = Platform("hip", "MI355X", arch=(9, 5), features={"gfx950"})
RTX_5090 = Platform("cuda", "RTX 5090", arch=(12, 0))


def true_questions(view):
    names = [name for name in dir(view) if name.startswith("is_") and "capability" not in name]
    if isinstance(view, PlatformInfo):
        return {name.removeprefix("is_") for name in names if getattr(view, name) is True}
    return {name.removeprefix("is_") for name in names if getattr(view, name)() is True}


@pytest.mark.parametrize(
    ("platform", "in_vllm", "in_sglang", "in_tokenspeed"),
    [
        ("cpu", "cpu", "cpu float64_supported", ""),
        (
            "h100",
            "cuda cuda_alike arch_support_pdl",
            "cuda cuda_alike hopper float64_supported",
            "nvidia hopper hopper_plus ampere_plus",
        ),
        (
            RTX_5090,
            "cuda cuda_alike arch_support_pdl",
            "cuda cuda_alike sm120 float64_supported",
            "nvidia blackwell_plus hopper_plus ampere_plus",
        ),
        ("mi300x", "rocm cuda_alike fp8_fnuz", "rocm hip cuda_alike float64_supported", "amd"),
        (
            MI355X,
            "rocm cuda_alike",
            "rocm hip cuda_alike float64_supported",
            "amd cdna4 cdna4_plus",
        ),
        ("npu", "out_of_tree", "npu", "npu"),
        ("musa", "out_of_tree", "musa cuda_alike", ""),
        ("oot", "out_of_tree", "out_of_tree float64_supported", ""),
    ],
    ids=str,
)
def test_each_engine_gets_its_own_answers(platform, in_vllm, in_sglang, in_tokenspeed):
    kept = current_platform()
    with use_platform(platform):
        assert true_questions(VLLM) == set(in_vllm.split())
        assert true_questions(SGLANG) == set(in_sglang.split())
        assert true_questions(kept) == set(in_tokenspeed.split())


@pytest.mark.parametrize("view", [VLLM, SGLANG])
@pytest.mark.parametrize(
    ("platform", "name", "device_type", "capability"),
    [
        ("h100", "cuda", "cuda", (9, 0)),
        ("mi300x", "rocm", "cuda", (9, 4)),
        ("cpu", "cpu", "cpu", None),
        (Platform("oot", "Gaudi", dispatch_key="HPU"), "hpu", "hpu", None),
        ("oot", "privateuseone", "privateuseone", None),
    ],
)
def test_a_device_is_named_as_torch_names_it(view, platform, name, device_type, capability):
    with use_platform(platform):
        assert (view.device_name, view.device_type) == (name, device_type)
        assert view.get_device_capability() == capability


def test_vllm_compares_capabilities_as_numbers_or_pairs():
    with use_platform(Platform("cuda", arch=(10, 3))):
        has = [VLLM.has_device_capability(each) for each in (90, 103, (10, 3), 104, (12, 0))]
        assert has == [True, True, True, False, False]
        exact = [VLLM.is_device_capability(each) for each in (103, (10, 3), 100, (10, 0))]
        assert exact == [True, True, False, False]
        assert [VLLM.is_device_capability_family(each) for each in (100, 120)] == [True, False]
        assert VLLM.get_device_capability().as_version_str() == "10.3"
    assert not VLLM.has_device_capability(0)


def test_a_device_id_picks_among_the_visible_gpus(monkeypatch):
    gpus = [Platform("cuda", arch=(8, 0), memory_bytes=1), Platform("cuda", arch=(9, 0))]
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(detect, "_unstarted_gpus", lambda *variables: gpus)
    facts = [None, SimpleNamespace(multi_processor_count=132, total_memory=2, uuid="b")]
    monkeypatch.setattr(torch.cuda, "get_device_properties", facts.__getitem__)
    assert [VLLM.has_device_capability(90, device_id=index) for index in (0, 1)] == [False, True]
    assert [SGLANG.get_device_total_memory(index) for index in (0, 1)] == [1, 2]
    assert (VLLM.num_compute_units(1), SGLANG.get_device_uuid(1)) == (132, "b")
    assert SGLANG.get_device(1) == torch.device("cuda:1")
    with pytest.raises(ValueError, match="no device cuda:2"):
        VLLM.get_device_capability(2)


def test_work_for_the_runtime_goes_to_torchs_module_for_the_device(monkeypatch):
    calls = []
    for name in ("synchronize", "empty_cache", "set_device"):
        monkeypatch.setattr(torch.cuda, name, lambda *args, name=name: calls.append((name, *args)))
    SGLANG.synchronize()
    SGLANG.empty_cache()
    assert (calls, VLLM.Stream) == ([], torch.cpu.Stream)
    with use_platform("mi300x"):
        SGLANG.synchronize()
        SGLANG.empty_cache()
        SGLANG.set_device(1)
        VLLM.set_device(2)
        assert VLLM.Stream is torch.cuda.Stream
    assert calls == [("synchronize",), ("empty_cache",), ("set_device", 1), ("set_device", 2)]


def test_what_is_not_known_raises_and_is_not_guessed():
    with pytest.raises(AttributeError, match=r"no 'get_attn_backend_cls'.*in a subclass"):
        VLLM.get_attn_backend_cls()
    with pytest.raises(RuntimeError, match=r"architecture of .* is not known"):
        str(current_platform().arch_version)
    with use_platform("xpu"), pytest.raises(NotImplementedError, match="in a subclass"):
        SGLANG.get_device_capability()


@pytest.mark.parametrize(
    ("machine", "name"),
    [("AMD64", "X86"), ("aarch64", "ARM"), ("ppc64le", "POWERPC"), ("mips", "OTHER")],
)
def test_vllm_gets_the_hosts_instruction_set(monkeypatch, machine, name):
    monkeypatch.setattr("platform.machine", lambda: machine)
    assert VLLM.get_cpu_architecture() is vllm.CpuArchEnum[name]


def test_a_subclass_adds_policies_in_the_engines_style():
    class WithPolicies(vllm.VllmPlatform):
        @classmethod
        def attention_backend(cls):
            return f"{cls.device_name}:{'new' if cls.has_device_capability(90) else 'old'}"

    with use_platform("a100"):
        assert WithPolicies().attention_backend() == "cuda:old"
    with use_platform("mi300x"):
        assert WithPolicies().attention_backend() == "rocm:new"


def test_importing_the_views_detects_nothing():
    script = """
import inspect
from unittest import mock
from opstrata.platforms._detection import detect
with mock.patch.object(detect, "accelerator", side_effect=AssertionError):
    from opstrata.platforms import sglang, tokenspeed, vllm
    for view in (vllm.current_platform, sglang.current_platform, tokenspeed.current_platform()):
        inspect.unwrap(view)
    tokenspeed.CapabilityRequirement(vendors={"amd"})
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_compiled_code_asks_the_views_without_a_graph_break_and_follows_overrides():
    def facts():
        info = current_platform()
        capability = VLLM.get_device_capability()
        return [
            VLLM.is_rocm(),
            VLLM.device_type == "cuda",
            VLLM.dispatch_key == "CPU",
            VLLM.has_device_capability((9, 0)),
            VLLM.is_device_capability(90),
            VLLM.is_device_capability_family(100),
            VLLM.is_arch_support_pdl(),
            VLLM.supports_fp8(),
            VLLM.supports_mx(),
            VLLM.fp8_dtype() == torch.float8_e4m3fnuz,
            VLLM.get_cpu_architecture() == vllm.CpuArchEnum.X86,
            VLLM.is_cuda_alike() and VLLM.num_compute_units(),
            capability is not None and capability.to_int(),
            SGLANG.device_name == "rocm",
            SGLANG.is_blackwell(),
            SGLANG.is_cuda_alike() and SGLANG.get_device_capability() >= (9, 0),
            info.is_hopper_plus,
            info.is_nvidia and info.arch_version >= ArchVersion(10, 0),
            info.is_nvidia and info.arch_version == ArchVersion(9, 0),
            info.is_nvidia and info.arch == "9.0",
            "memory:tma" in info.sm_features,
        ]

    def forward(x):
        return x + torch.tensor([int(fact) for fact in facts()])

    compiled, x = torch.compile(forward, fullgraph=True, backend="eager"), torch.zeros(())
    assert compiled(x).tolist() == facts()
    for name in ("h100", "b200", "mi300x"):
        with use_platform(name):
            assert compiled(x).tolist() == facts()


@pytest.mark.parametrize(
    ("arguments", "platform", "reason"),
    [
        ({}, "npu", None),
        ({}, "cpu", "needs cuda or hip or npu, and this is cpu"),
        ({"vendors": {"nvidia"}}, "mi300x", "needs cuda, and this is hip"),
        ({"min_arch_version": ArchVersion(9, 1)}, "npu", None),
        (
            {"max_arch_version": ArchVersion(9, 0)},
            "b200",
            "needs sm_90 or lower, and NVIDIA B200 is sm_100",
        ),
        ({"required_features": {"tensor_core:f4"}}, MI355X, None),
        (
            {"required_features": {"tensor_core:f4"}},
            "h100",
            "needs tensor_core:f4, which NVIDIA H100 lacks",
        ),
    ],
)
def test_a_capability_requirement_gives_its_reason(arguments, platform, reason):
    requirement = CapabilityRequirement(**arguments)
    with use_platform(platform) as facts:
        assert requirement.rejects(facts) == reason
        assert requirement.satisfied_by(current_platform()) == (reason is None)


def test_a_capability_requirement_is_a_requirement_with_a_floor_for_each_vendor():
    floors = {"nvidia": ArchVersion(10, 0), "amd": ArchVersion(9, 5)}
    requirement = CapabilityRequirement(vendors={"nvidia", "amd"}, vendor_min_arch_versions=floors)
    assert isinstance(requirement, Requirement)
    assert (requirement.kinds, requirement.min_arch) == (("cuda", "hip"), (9, 5))
    assert str(requirement) == "cuda sm_100+ or hip gfx95x+"
    assert requirement.rejects(MI355X) is None
    assert "sm_100 or higher" in requirement.rejects(Platform("cuda", arch=(9, 5)))
    copies = {pickle.loads(pickle.dumps(requirement)), dataclasses.replace(requirement)}
    assert copies == {requirement}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vendors": {"nvidea"}}, "did you mean 'nvidia'"),
        ({"vendors": "amd"}, "set of names"),
        ({"required_features": {"comms:nvlink"}}, "unknown feature 'comms:nvlink'"),
        ({"min_arch_version": 90}, "min_arch_version must be"),
        ({"vendor_min_arch_versions": {"amd": (9, 5)}}, "must be the vendors"),
        ({"vendor_min_arch_versions": {"amd": (9, 5)}, "min_arch_version": (9, 0)}, "keep one"),
    ],
)
def test_a_capability_requirement_that_cannot_be_judged_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        CapabilityRequirement(**arguments)


def test_beside_the_engines_own_class_the_view_has_the_facts_and_leaves_it_the_rest():
    from opstrata.platforms.vllm import VllmPlatform

    class Engines:
        device_type = "other"

        def __getattr__(self, name):
            return f"the engine's {name}"

    class Both(VllmPlatform, Engines): ...

    with use_platform("h100"):
        assert (Both().device_type, Both().anything) == ("cuda", "the engine's anything")
