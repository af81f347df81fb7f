"""Presets: the built-in ones, and a user's own."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

from opstrata.emulator import Preset, Unsupported, emulate

ACME = """
from opstrata.emulator import Preset

preset = Preset(
    extensions=["acme_cuda", "torch.ops.acme.has_fp8=False", "torch.ops.acme.has_fp4=False"],
    absent=["json", "acme_cuda.optional"],
    environment={"ACME_BACKEND": "triton", "ACME_LEVEL": "1"},
    allow=["out_of_bounds:total"],
)

@preset.op("acme", "(Tensor! out, Tensor x) -> ()")
def relu(out, x):
    out.copy_(x.clamp(min=0))

@preset.op("acme", "size.host(Tensor x) -> int", key="CPU")
def size_on_host(x):
    return x.numel()

@preset.after_import("acme_engine")
def use_triton(module):
    module.BACKEND = "triton"
"""


def test_a_users_preset_holds_for_the_block_and_no_longer(tmp_path, write, kernels, monkeypatch):
    write("acme.py", ACME)
    write("acme_engine.py", "BACKEND = 'cuda'")
    monkeypatch.setenv("ACME_LEVEL", "2")
    with emulate():
        kernels.summed(8)  # Triton imports json as it starts.
    json_before = sys.modules["json"]
    with emulate(preset=tmp_path / "acme.py", extensions="torch.ops.acme.has_fp4=True") as gpu:
        import acme_engine

        assert acme_engine.BACKEND == "triton"
        assert (os.environ["ACME_BACKEND"], os.environ["ACME_LEVEL"]) == ("triton", "2")
        assert (torch.ops.acme.has_fp8(), torch.ops.acme.has_fp4()) == (False, True)
        x = torch.tensor([-1.0, 2.0], device="cuda")
        torch.ops.acme.relu(x, x)
        assert (x.tolist(), torch.ops.acme.size(torch.ones(3))) == ([0, 2], 3)
        assert (kernels.summed(5), len(gpu.allowed_faults)) == (5, 1)
        assert importlib.util.find_spec("json") is None
        for statement in ("import json", "import json.decoder", "from acme_cuda import optional"):
            with pytest.raises(ImportError):
                exec(statement)
    del sys.modules["acme_engine"]
    assert ("ACME_BACKEND" in os.environ, hasattr(torch.ops.acme, "relu")) == (False, False)
    assert sys.modules["json"] is json_before


def test_blocks_with_the_same_preset_nest():
    preset = Preset(extensions=["torch.ops.acme_nested"])
    preset.op("acme_nested", "twice(Tensor x) -> Tensor")(lambda x: x * 2)
    with emulate(preset=preset):
        with emulate(preset=preset):
            assert torch.ops.acme_nested.twice(torch.ones(1, device="cuda")).item() == 2
        assert torch.ops.acme_nested.twice(torch.ones(1, device="cuda")).item() == 2


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, "cannot read the preset .*No such file"),
        ("x = 1", "must set `preset = "),
        ("def (", "SyntaxError"),
        ("preset = Preset(allow=['race'])", "at line 2: ValueError: .*KIND:KERNEL"),
        ("preset = Preset(absent=['a b'])", "a module is named as in"),
        ("preset = Preset(environment={'A': 1})", "only strings"),
        ("preset = Preset(caches=['~/acme'])", "named by its variable"),
        ("Preset().op('_C', '(Tensor')(print)", "cannot parse the schema"),
        ("Preset().op('_C', '() -> ()', key='GPU')", "no dispatch key 'GPU'"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, write, source, words):
    if source is not None:
        write("bad.py", f"from opstrata.emulator import Preset\n{source}")
    with pytest.raises(ValueError, match=words):
        emulate(preset=str(tmp_path / "bad.py"))


@pytest.mark.parametrize(
    ("name", "module"), [("sglang", "sgl_kernel"), ("tokenspeed", "trtllm_kernel")]
)
def test_a_built_in_preset_is_found_by_its_name(name, module):
    with emulate(preset=name), pytest.raises(Unsupported):
        importlib.import_module(module).rmsnorm()


@pytest.mark.parametrize("is_installed", [False, True])
def test_an_import_that_a_preset_would_answer_says_so(tmp_path, write, monkeypatch, is_installed):
    (tmp_path / "vllm").mkdir()
    write("vllm/__init__.py", "")
    if is_installed:
        write("vllm/_C_stable_libtorch.so", "This does not load, as if it lacked libcuda.")
    spec = importlib.util.spec_from_file_location("vllm", tmp_path / "vllm/__init__.py")
    monkeypatch.setitem(sys.modules, "vllm", importlib.util.module_from_spec(spec))
    with pytest.raises(ImportError, match="use --preset vllm"), emulate():
        importlib.import_module("vllm._C_stable_libtorch")
    with pytest.raises(ImportError) as caught, emulate():
        importlib.import_module("vllm.misspelt")
    assert "preset" not in str(caught.value)
    with emulate(preset="vllm"):
        importlib.import_module("vllm._C_stable_libtorch")


def test_a_cache_is_the_emulators_own_even_if_the_user_has_named_one(monkeypatch, tmp_path):
    monkeypatch.setenv("ACME_CACHE", str(tmp_path))
    with emulate(preset=Preset(caches=["ACME_CACHE"])):
        inside = Path(os.environ["ACME_CACHE"])
    assert inside.is_dir()
    assert inside.parts[-2:] == ("emulator", "acme_cache")
    assert os.environ["ACME_CACHE"] == str(tmp_path)


def test_a_program_may_have_a_stub_of_a_package_that_a_preset_looks_for(python):
    code = (
        "import sys, types; sys.modules['torchvision'] = types.ModuleType('torchvision')\n"
        "from opstrata.emulator import emulate\n"
        "with emulate(): print('started')"
    )
    assert python("-c", code) == (0, "started\n")
