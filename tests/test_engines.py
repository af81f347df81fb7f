"""The engines' own code runs on opstrata with only its imports changed.

The code comes from the pinned wheels, which are downloaded and never installed. `pytest -s` prints
the figures in docs/engines.md.
"""

import __future__

import ast
import enum
import functools
import importlib
import logging
import math
import platform as host
import subprocess
import sys
import types
import typing
import warnings
import zipfile
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from opstrata import core, signatures
from opstrata.platforms import Platform, sglang, tokenspeed, use_platform, vllm

pytestmark = pytest.mark.network

WHEELS = {
    "vllm": "vllm==0.33.0",
    "sglang": "sglang==0.5.23",
    "tokenspeed_kernel": "tokenspeed-kernel==0.1.4",
}
MOVED_MODULES = {
    "vllm.model_executor.custom_op": "opstrata.core",
    "vllm.platforms": "opstrata.platforms.vllm",
    "vllm.utils.torch_utils": "opstrata.core",
    "tokenspeed_kernel.platform": "opstrata.platforms.tokenspeed",
    "tokenspeed_kernel.signature": "opstrata.signatures",
}
NVIDIA_ARCHES = [(7, 5), (8, 0), (8, 9), (9, 0), (10, 0), (10, 3), (11, 0), (12, 0)]
AMD_ARCHES = {
    "gfx90a": (9, 0),
    "gfx942": (9, 4),
    "gfx950": (9, 5),
    "gfx1030": (10, 3),
    "gfx1100": (11, 0),
    "gfx1201": (12, 0),
    "gfx1250": (12, 5),
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A folder with the Python files of the three wheels."""
    folder = tmp_path_factory.mktemp("engines")
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", f"--dest={folder}"]
    command += ["--only-binary=:all:", "--python-version=3.11"]
    command += [f"--platform=manylinux_2_{minor}_x86_64" for minor in (28, 34)]
    subprocess.run([*command, *WHEELS.values()], check=True)
    for wheel in folder.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder, [n for n in archive.namelist() if n.endswith(".py")])
        wheel.unlink()
    return folder


def parse(path):
    return ast.parse(path.read_text(encoding="utf-8"), str(path))


def files_with(folder, word):
    """The parsed files that have this word, less the engine's own tests."""
    for path in sorted(folder.rglob("*.py")):
        if "test" not in path.relative_to(folder).parts and word.encode() in path.read_bytes():
            yield path, parse(path)


def run(statements, scope):
    module = ast.Module(list(statements), [])
    exec(compile(module, "<engine>", "exec", __future__.annotations.compiler_flag), scope)


def with_moved_imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            node.module = MOVED_MODULES.get(node.module, node.module)
    return tree


def load(path, name, tree):
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    exec(compile(tree, str(path), "exec"), vars(module))
    return module


# How much of each engine's use the views answer.


def platform_uses(folder):
    """Each attribute read from `current_platform`, a call of it, or a variable that holds one."""
    uses = Counter()
    for _, tree in files_with(folder, "current_platform"):
        holders = {"current_platform", "current_platform()"}
        for node in ast.walk(tree):
            if isinstance(node, ast.Assign) and ast.unparse(node.value) == "current_platform()":
                holders.update(map(ast.unparse, node.targets))
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) in holders:
                uses[node.attr] += 1
    return uses


@pytest.mark.parametrize(
    ("engine", "view", "share"),
    [
        ("vllm", vllm.current_platform, 0.9),
        ("sglang", sglang.current_platform, 0.75),
        ("tokenspeed_kernel", tokenspeed.current_platform(), 0.9),
    ],
    ids=list(WHEELS),
)
def test_a_view_answers_most_of_its_engines_uses(sources, engine, view, share):
    uses = platform_uses(sources / engine)
    with use_platform("h100"):
        missing = Counter({name: count for name, count in uses.items() if not hasattr(view, name)})
    answered = uses.total() - missing.total()
    print(f"\n{engine}: {answered} of {uses.total()} uses; most missed: {missing.most_common(6)}")
    assert answered >= share * uses.total() > 0


# vLLM's platform classes.


def vllm_platform(sources, file, name, arch, target=""):
    """vLLM's own class, cut down to the view's names, on a GPU of this architecture."""
    scope = {"torch": torch, "enum": enum, "platform": host, "NamedTuple": typing.NamedTuple}
    scope |= {"cache": functools.cache, "_GCN_ARCH": target}
    wanted = {*dir(vllm.VllmPlatform), "_enum"} - {"get_device_capability", "__getattr__"}
    value_types = ("PlatformEnum", "CpuArchEnum", "DeviceCapability")
    for path in ("interface.py", file):
        for node in parse(sources / "vllm/platforms" / path).body:
            defined = name_defined_by(node)
            if defined in ("Platform", name):
                node.body = [each for each in node.body if name_defined_by(each) in wanted]
                run([node], scope)
            elif defined in value_types or defined.startswith(("_ON_", "on_")):
                run([node], scope)
    capability = scope["DeviceCapability"](*arch)
    scope[name].get_device_capability = classmethod(lambda cls, device_id=0: capability)
    return scope[name]()


def name_defined_by(node):
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0])
    if isinstance(node, ast.AnnAssign):
        return ast.unparse(node.target)
    return getattr(node, "name", "")


def vllm_answers(view):
    attributes = "device_name device_type dispatch_key dist_backend simple_compile_backend"
    questions = """is_cuda is_rocm is_xpu is_tpu is_cpu is_cuda_alike is_out_of_tree supports_fp8
        supports_mx is_fp8_fnuz fp8_dtype is_arch_support_pdl"""
    answers = {name: getattr(view, name) for name in attributes.split()}
    answers |= {name: getattr(view, name)() for name in questions.split()}
    answers["cpu"] = view.get_cpu_architecture().name
    for number in range(70, 130):
        answers["family", number] = view.is_device_capability_family(number)
        for capability in (number, divmod(number, 10)):
            answers["has", capability] = view.has_device_capability(capability)
            answers["is", capability] = view.is_device_capability(capability)
    return answers


@pytest.mark.parametrize("arch", NVIDIA_ARCHES, ids=str)
def test_the_view_answers_as_vllm_does_on_nvidia(sources, arch, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: arch)
    expected = vllm_answers(vllm_platform(sources, "cuda.py", "CudaPlatformBase", arch))
    with use_platform(Platform("cuda", arch=arch)):
        assert vllm_answers(vllm.current_platform) == expected


@pytest.mark.parametrize(("target", "arch"), AMD_ARCHES.items(), ids=list(AMD_ARCHES))
def test_the_view_answers_as_vllm_does_on_amd(sources, target, arch):
    expected = vllm_answers(vllm_platform(sources, "rocm.py", "RocmPlatform", arch, target))
    with use_platform(Platform("hip", arch=arch, features={target})):
        assert vllm_answers(vllm.current_platform) == expected


# vLLM's layers.


def gated(formula):
    return lambda x: formula(*x.chunk(2, dim=-1))


def normalized(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def sparse_gelu(gate, up):
    """With a sparsity of one half, the cut-off is the mean."""
    return F.gelu((gate - gate.mean(-1, keepdim=True)).relu()) * up


def swiglu_oai(x):
    gate, up = x[..., ::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


def xielu(x):
    return torch.where(x > 0, 0.8 * x * x, 0.8 * (x.expm1() - x)) + 0.5 * x


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


# For each class: its arguments, what it computes, and the op of vLLM's extension that it calls.
LAYERS = {
    "FatreluAndMul": ({"threshold": 1.0}, gated(lambda g, u: g * (g > 1) * u), "fatrelu_and_mul"),
    "SiluAndMul": ({}, gated(lambda g, u: F.silu(g) * u), "silu_and_mul"),
    "SituAndMul": ({}, gated(lambda g, u: g.tanh() * g.sigmoid() * u), "situ_and_mul"),
    "SiluAndMulWithClamp": (
        {"swiglu_limit": 2.0},
        gated(lambda g, u: F.silu(g.clamp(max=2)) * u.clamp(-2, 2)),
        "silu_and_mul_with_clamp",
    ),
    "MulAndSilu": ({}, gated(lambda g, u: g * F.silu(u)), "mul_and_silu"),
    "GeluAndMulSparse": ({"activation_sparsity": 0.5}, gated(sparse_gelu), None),
    "GELU": ({}, lambda x: x * (1 + (x / math.sqrt(2)).erf()) / 2, None),
    "GELUTanh": ({}, tanh_gelu, None),
    "GeluAndMul": ({}, gated(lambda g, u: F.gelu(g) * u), "gelu_and_mul"),
    "SwigluOAIAndMul": ({}, swiglu_oai, "swigluoai_and_mul"),
    "SwigluStepAndMul": ({}, gated(lambda g, u: F.silu(g).clamp(max=7) * u.clamp(-7, 7)), None),
    "NewGELU": ({}, tanh_gelu, "gelu_new"),
    "FastGELU": ({}, tanh_gelu, "gelu_fast"),
    "QuickGELU": ({}, lambda x: x * (1.702 * x).sigmoid(), "gelu_quick"),
    "ReLUSquaredActivation": ({}, lambda x: x.relu().square(), "relu_squared"),
    "XIELU": ({"dtype": torch.float32}, xielu, None),
    "RMSNorm": ({"hidden_size": 16}, lambda x: normalized(x, 1e-6), None),
    "GemmaRMSNorm": ({"hidden_size": 16}, lambda x: normalized(x, 1e-6), None),
    "LayerNorm": ({"hidden_size": 16}, lambda x: normalized(x - x.mean(-1, True), 1e-5), None),
    "RMSNormGated": ({"hidden_size": 16}, lambda x: normalized(x, 1e-5), None),
}


@pytest.fixture(scope="module")
def layers(sources):
    """The CustomOp classes of vLLM's activation.py and layernorm.py, by name.

    vLLM's `ir` and `LazyDict` are its own. Its logging, settings and weight loading would import
    the whole engine, so they have stand-ins.
    """
    triton = importlib.import_module("triton")
    logger = types.SimpleNamespace(warning_once=logging.debug, debug=logging.debug)
    stand_ins = {
        "vllm": {"__path__": [str(sources / "vllm")]},
        "vllm.utils": {"__path__": [str(sources / "vllm/utils")]},
        "vllm.envs": {"VLLM_BATCH_INVARIANT": False},
        "vllm.kernels": {},
        "vllm.logger": {"init_logger": lambda name: logger},
        "vllm.logging_utils": {"lazy": lambda make: "", "tensors_str_no_data": repr},
        "vllm.triton_utils": {"triton": triton, "tl": triton.language},
        "vllm.model_executor.utils": {"set_weight_attrs": lambda weight, attributes: None},
        "vllm.model_executor.determinism.batch_invariant": {"rms_norm_batch_invariant": None},
    }
    for name, contents in stand_ins.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(contents)
    with mock.patch.object(core.CustomOp, "op_registry", {}) as registry:
        for name in ("activation", "layernorm"):
            path = sources / f"vllm/model_executor/layers/{name}.py"
            load(path, f"vllm.{name}", with_moved_imports(parse(path)))
        yield {cls.__name__: cls for cls in registry.values()}
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def _enabled_by_default():
    yield
    core.configure_custom_ops(None)


@pytest.fixture
def extension_calls(monkeypatch):
    """Stands in for vLLM's compiled extension, and lists the ops that are called."""
    calls = []

    def kernel(name, formula, out, x, *settings):
        calls.append(name)
        out.copy_(formula(x))

    for _, formula, name in LAYERS.values():
        if name is not None:
            stand_in = functools.partial(kernel, name, formula)
            monkeypatch.setattr(torch.ops._C, name, stand_in, raising=False)
    return calls


def check_layer(cls, wrap=lambda layer: layer):
    arguments, formula, _ = LAYERS[cls.__name__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        layer = wrap(cls(**arguments))
    x = 4 * torch.randn(5, 16, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        torch.testing.assert_close(layer(x), formula(x), rtol=1e-4, atol=1e-4)


def test_every_class_of_the_two_files_is_tested(layers):
    assert layers.keys() == LAYERS.keys()


@pytest.mark.parametrize("spec", ["all", "none"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_vllm_layer_runs_on_the_cpu(layers, extension_calls, name, spec):
    core.configure_custom_ops(spec)
    with use_platform("cpu"):
        check_layer(layers[name])
    assert extension_calls == []


@pytest.mark.usefixtures("extension_calls")
@pytest.mark.parametrize("name", LAYERS)
def test_a_vllm_layer_compiles_into_one_graph(layers, name):
    torch.compiler.reset()
    with use_platform("cpu"):
        check_layer(layers[name], functools.partial(torch.compile, fullgraph=True, backend="eager"))


@pytest.mark.parametrize("gpu", ["h100", "mi300x"])
@pytest.mark.parametrize("name", [name for name, (_, _, kernel) in LAYERS.items() if kernel])
def test_on_a_gpu_a_vllm_layer_calls_its_kernel(layers, extension_calls, name, gpu):
    with use_platform(gpu):
        check_layer(layers[name])
    assert extension_calls == [LAYERS[name][2]]


# TokenSpeed's platform, requirements and signatures.


@pytest.fixture(scope="module")
def originals(sources):
    """TokenSpeed's own platform.py and signature.py, which need only torch."""
    paths = {
        f"original_{n}": sources / f"tokenspeed_kernel/{n}.py" for n in ("platform", "signature")
    }
    yield [load(path, name, parse(path)) for name, path in paths.items()]
    for name in paths:
        del sys.modules[name]


def tokenspeed_devices(original):
    """Pairs of a Platform and the PlatformInfo that TokenSpeed makes for that device."""

    def info(vendor, arch, features):
        version = original.ArchVersion(*arch)
        return original.PlatformInfo(vendor, version, "", 1, 0, 0, 0, 0, 0, features)

    for arch in NVIDIA_ARCHES:
        features = original._get_cuda_sm_features(original.ArchVersion(*arch))
        yield Platform("cuda", arch=arch), info("nvidia", arch, features)
    for target, arch in AMD_ARCHES.items():
        yield Platform("hip", arch=arch), info("amd", arch, original._get_rocm_sm_features(target))
    with mock.patch.object(torch, "npu", create=True):
        ascend = original._detect_npu_platform()
    yield Platform("npu"), ascend


def test_the_view_answers_as_tokenspeed_does(originals):
    view = tokenspeed.current_platform()
    for platform, info in tokenspeed_devices(originals[0]):
        names = ["vendor", "arch", "sm_features", *(n for n in dir(info) if n.startswith("is_"))]
        with use_platform(platform):
            assert {n: getattr(view, n) for n in names} == {n: getattr(info, n) for n in names}


class Scope(dict):
    """A file's names, each worked out when it is first read, so that no kernel is imported."""

    def __init__(self, sources, path, modules):
        super().__init__(torch=torch)
        self.sources, self.modules, self.tree = sources, modules, parse(path)

    def __missing__(self, name):
        for node in ast.walk(self.tree):
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        return self.imported(node.module, alias.name)
            elif name_defined_by(node) == name:
                if isinstance(node, ast.FunctionDef):
                    run([node], self)
                    return self[name]
                return self.evaluate(node.value)
        raise KeyError(name)

    def imported(self, module, name):
        if module in self.modules:
            return getattr(self.modules[module], name)
        path = self.sources / module.replace(".", "/")
        path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        return Scope(self.sources, path, self.modules)[name]

    def evaluate(self, node):
        return eval(compile(ast.Expression(node), "<engine>", "eval"), self)


def evaluated_both_ways(sources, originals, word, expression_of):
    """For each expression in TokenSpeed's wheel: its place, TokenSpeed's value and opstrata's.

    Also the places of those that read a parameter of the function around them.
    """
    names = ("tokenspeed_kernel.platform", "tokenspeed_kernel.signature")
    theirs = dict(zip(names, originals, strict=True))
    ours = {name: importlib.import_module(MOVED_MODULES[name]) for name in names}
    values, left_out = [], []
    for path, tree in files_with(sources / "tokenspeed_kernel", word):
        their_scope, our_scope = Scope(sources, path, theirs), Scope(sources, path, ours)
        for node in filter(None, map(expression_of, ast.walk(tree))):
            place = f"{path.relative_to(sources)}:{node.lineno}"
            try:
                expected = their_scope.evaluate(node)
            except NameError as error:
                left_out.append(f"{place}: {error}")
            else:
                values.append((place, expected, our_scope.evaluate(node)))
    print(f"\n{word}: {len(values)} evaluated; left out: {left_out}")
    return values, left_out


def test_tokenspeeds_requirements_select_kernels_where_tokenspeed_would(sources, originals):
    def requirement_in(node):
        is_one = isinstance(node, ast.Call) and ast.unparse(node.func) == "CapabilityRequirement"
        return node if is_one else None

    values, left_out = evaluated_both_ways(
        sources, originals, "CapabilityRequirement", requirement_in
    )
    assert (len(values), len(left_out)) == (281, 1)

    @core.op("engines::identity")
    def identity(x: Tensor) -> Tensor:
        return x.clone()

    for place, _, requirement in values:
        identity.kernel(place, platform=requirement)(lambda x: x.clone())
    for platform, info in tokenspeed_devices(originals[0]):
        for place, expected, _ in values:
            reason = identity.kernels[place].rejects({"x": torch.ones(1)}, platform)
            assert (reason is None) == expected.satisfied_by(info), (place, platform)
        with use_platform(platform):
            first = identity.explain(torch.ones(1)).selected
            assert first in [place for place, theirs, _ in values if theirs.satisfied_by(info)]
            assert identity(torch.ones(1)) == 1


def storage(roles):
    """What decides whether tensors fit, from either package's formats. (1, 32) is (32,)."""
    found = set()
    for role, format in roles:
        scale = format.scale
        if scale is None:
            found.add((role, format.storage_dtype))
        else:
            block = (1, *(scale.block_shape or ()))[-2:]
            found.add((role, format.storage_dtype, scale.storage_dtype, scale.granularity, block))
    return frozenset(found)


def call_in(signature):
    arguments = {}
    for role, format in signature.items():
        arguments[role], arguments[f"{role}_scale"] = signatures.quantize(
            torch.ones(2, 256), format
        )
    return arguments


def test_tokenspeeds_signatures_evaluate_and_accept_their_own_tensors(sources, originals):
    def signatures_in(node):
        return node.value if isinstance(node, ast.keyword) and node.arg == "signatures" else None

    values, left_out = evaluated_both_ways(sources, originals, "signatures=", signatures_in)
    assert (len(values), len(left_out)) == (338, 1)
    for place, expected, found in values:
        assert {storage(s.items()) for s in found} == {storage(s.roles) for s in expected}, place
        for signature in found:
            call = call_in(signature)
            assert signature.rejects(call) is None, place
            for role in signature:
                assert signature.rejects(call | {role: torch.ones(2, dtype=torch.complex64)}), place
