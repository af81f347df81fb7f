"""Every kernel of the catalogue passes `verify`, in every dtype and format that it claims."""

import itertools

import pytest
import torch

from opstrata import kernels
from opstrata.core import Op
from opstrata.emulator import is_emulated
from opstrata.platforms import get_platform
from opstrata.signatures import get_input_generator, get_standard_shapes
from opstrata.verify import verify
from opstrata.verify._checks.one_call import check_call

OPS = {name: op for name, op in vars(kernels).items() if isinstance(op, Op)}
KERNELS = [(name, kernel) for name, op in OPS.items() for kernel in list(op.kernels)[:-1]]
ON_GPU = [(name, kernel) for name, kernel in KERNELS if kernel != "inductor"]
GPU = pytest.mark.gpu
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])

OPTIONS = {
    "rms_norm": "+eps=0.5 +weight_offset=1.0 +cast_before_weight=True",
    "fused_add_rms_norm": "+eps=0.5 +weight_offset=1.0 +cast_before_weight=True",
    "gelu_and_mul": "+approximate=tanh",
    "rope": "+interleaved=True",
    "softmax": "+temperature=0.1",
    "quantize_fp8": "+group_size=48",
    "paged_attention": "+window=550 +soft_cap=1.5",
    "varlen_attention": "+window=150 +soft_cap=1.5",
    "route_experts": "+scoring=sigmoid +renormalize=False",
}


def passed(report):
    """The dtypes and formats that ran."""
    assert not report.failures, str(report)
    return {(result.dtype, result.format) for result in report.results if result.passed}


def require_support(name, kernel, device):
    if device != "cpu" and (
        reason := OPS[name].kernels[kernel].platform.rejects(get_platform(device))
    ):
        pytest.skip(reason)


@pytest.mark.sampled(
    "(rms_norm|rope|write_kv_cache|sample|softmax)-triton-cpu|cases.rms_norm.*cuda"
)
@on_both
@pytest.mark.parametrize(("name", "kernel"), ON_GPU)
def test_each_dtype_and_format_passes_a_sample_of_cases(name, kernel, device):
    require_support(name, kernel, device)
    formats = OPS[name].kernels[kernel].formats
    cases = [f"shape#{n}" for n in range(len(get_standard_shapes("opstrata", name)))]
    if kernel == "triton":
        cases[-1] += f" {OPTIONS.get(name, '')}"
        cases.append("all:strided")
    ran = set()
    for case, number in itertools.product(cases, range(len(formats))):
        ran |= passed(verify(name, kernel, device=device, case=f"{case} format#{number}"))
    runs_on_cpu = device == "cpu" or is_emulated()
    per_tensor_only = kernel == "torch" and runs_on_cpu and torch.__version__ < "2.13"
    if device != "cpu":  # A GPU runs only the kinds of fp8 that it has.
        platform = get_platform(device)
        lacking = "fnuz" if "fp8" in platform.features else "float8"
        formats = [each for each in formats if platform.is_hip() or lacking not in str(each)]
    expected = 1 if per_tensor_only else len(formats)
    assert len({format_ or dtype for dtype, format_ in ran}) == expected


@pytest.mark.sampled(0)
@pytest.mark.parametrize("name", ["rms_norm", "softmax", "write_kv_cache"])
def test_some_pass_every_case_in_float16(name):
    assert passed(verify(name, "triton", device="cpu", dtype="float16"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name, kernel in KERNELS if kernel == "inductor"])
def test_each_reference_gives_a_tuned_cpu_kernel(name):
    assert passed(verify(name, "inductor", device="cpu", dtype="bfloat16", case="shape#0"))


@pytest.mark.parametrize("name", ["quantize_fp8", "scaled_mm"])
def test_inductor_keeps_the_partial_block_of_smollm2s_width(name):
    op, blocks = OPS[name], kernels.scaled_mm.kernels["triton"].formats[2]
    inputs = get_input_generator(
        "opstrata", name, torch.float32, {}, format_signature=blocks, device="cpu"
    )
    own = {"intermediate": 200} if name == "scaled_mm" else {"group_size": 128}
    arguments = inputs.generate(tokens=5, hidden=576, **own)
    assert check_call(op, torch.compile(op.reference, fullgraph=True), arguments) is None


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "kernel", "device"),
    [(*each, "cpu") for each in KERNELS]
    + [pytest.param(*each, "cuda", marks=GPU) for each in ON_GPU],
)
def test_every_case_passes_in_every_dtype_and_format(name, kernel, device):
    require_support(name, kernel, device)
    assert passed(verify(name, kernel, device=device))
