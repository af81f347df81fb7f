"""`verify` and `check_call` as a caller meets them."""

import importlib.util
import json
import math
from pathlib import Path

import pytest
import torch
from torch import Tensor

from opstrata.core import op
from opstrata.harness.errors import UsageError
from opstrata.platforms import Requirement
from opstrata.signatures import (
    InputGenerator,
    format_signatures,
    set_input_generator,
    set_standard_shapes,
)
from opstrata.verify import Report, verify
from opstrata.verify._checks.one_call import check_call
from opstrata.verify._inputs.case import parse_case


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(dtype)


@op("verify_api::shrink")
def shrink(x: Tensor, factor: float = 0.3) -> Tensor:
    return (x.float() * factor).to(x.dtype)


class ShrinkInputs(InputGenerator):
    def generate(self, tokens, width):
        return {"x": self.randn(tokens, width)}

    def nonfinite_values(self):
        return {"x": [math.nan]}

    def option_values(self):
        return {"factor": [7.0]}

    def size_limits(self):
        return {"width": 300, "tokens": 40}


set_input_generator("verify_api", "shrink", ShrinkInputs)
set_standard_shapes("verify_api", "shrink", [{"tokens": 2, "width": 64}])
seen = []


@shrink.kernel("watched", formats=format_signatures("x", "dense", torch.float16))
def _(x, factor):
    seen.append((x.dtype, x.shape, factor))
    return shrink.reference(x, factor)


@shrink.kernel("drops_nan")
def _(x, factor):
    return shrink.reference(x.nan_to_num(0, math.inf, -math.inf), factor)


@shrink.kernel("wrong_past_32")
def _(x, factor):
    return shrink.reference(x, factor if x.shape[-1] <= 32 else 1.0)


@shrink.kernel("never", when=lambda x, factor: False)
def _(x, factor):
    return x


@shrink.kernel("needs_cuda_library", platform=Requirement("cuda"))
def _(x, factor):
    return importlib.import_module("verify_api_no_such_cuda_extension").shrink(x)


@shrink.kernel("only_by_eights", when=lambda x, factor: x.shape[-1] % 8 == 0 and factor == 7)
def _(x, factor):
    return shrink.reference(x.nan_to_num(0, math.inf, -math.inf), factor)


def test_a_kernel_gets_only_the_formats_it_claims_and_what_the_generator_allows():
    report = verify(shrink, "watched", device="cpu")
    assert report.ok, report
    dtypes, shapes, factors = map(set, zip(*seen, strict=True))
    assert dtypes == {torch.float16}
    assert factors == {0.3, 7.0}
    assert {1, 7, 129, 257} <= {shape[-1] for shape in shapes} <= set(range(301))
    assert {0, 1, 33} <= {shape[0] for shape in shapes}
    assert {len(shape) for shape in shapes} == {1, 2, 3}


@pytest.mark.parametrize("kernel", ["drops_nan", "only_by_eights"])
def test_a_declared_nan_must_come_through_even_a_specialised_kernel(kernel):
    (failure,) = verify(shrink, kernel, dtype="float32").failures
    assert "x:nan" in failure.case
    assert "should be nan" in failure.message


def test_a_failure_is_shrunk_and_its_case_reproduces_it():
    report = verify(shrink, "wrong_past_32", dtype="float32", seed=5, device="cpu")
    (failure,) = report.failures
    assert not report
    assert failure.case == "tokens=1 width=33"
    assert failure.message.startswith("out[0, 0] is ")
    assert failure.command.endswith("--device cpu --seed 5 --case 'tokens=1 width=33'")
    again = verify(
        shrink, "wrong_past_32", dtype="float32", seed=5, case=failure.case, device="cpu"
    )
    assert [each.message for each in again.failures] == [failure.message]


@pytest.mark.parametrize("kernel", ["never", "needs_cuda_library"])
def test_a_kernel_that_ran_on_no_case_is_not_checked_and_not_ok(kernel):
    report = verify(shrink, kernel, dtype="float32", device="cpu")
    assert (report.ok, report.failures) == (False, [])
    assert "NOT CHECKED" in str(report)
    assert "passed" not in str(report)


@pytest.mark.parametrize(
    "text",
    [
        "plain",
        "tokens=0 width=3 shape#1 format#2 draw#4 x:far all:-inf-prefix +eps=1e-05 3d state",
        "xs[1]:ragged +mode='a\\x20b' +dtype=torch.float16 +bias=None +dims=(0,1) +cap=inf",
    ],
)
def test_a_case_reads_back_as_it_is_written(text):
    assert str(parse_case(text)) == text


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: verify("shrnk"), "unknown op"),
        (lambda: verify(shrink, "watch"), "did you mean 'watched'"),
        (lambda: verify(shrink, example=(1, 2, 3)), r"takes \(x, factor\)"),
        (lambda: verify(shrink, case="y:padded"), "unknown tensor argument 'y'"),
        (lambda: verify(shrink, case="x:paded"), "did you mean 'padded'"),
        (lambda: verify(shrink, case="tokns=3"), "has no case"),
        (lambda: verify(torch.ops.aten.relu.default), "example="),
        (lambda: verify(print), "expected an @op"),
    ],
)
def test_a_wrong_call_says_what_to_do(call, words):
    with pytest.raises(UsageError, match=words):
        call()


LIBRARY = torch.library.Library("verify_api", "FRAGMENT")


def scaled(x: Tensor) -> Tensor:
    return (x * 2).contiguous()


def scales_in_place(x: Tensor) -> Tensor:
    return x.mul_(2).clone(memory_format=torch.contiguous_format)


def flat_read(x: Tensor) -> Tensor:
    return x.as_strided(x.shape, (x.shape[1], 1)) * 2


def viewed(x: Tensor) -> Tensor:
    return x[:]


def like(x):
    return x.new_empty(x.shape)


@pytest.mark.parametrize(
    ("body", "fake", "kind"),
    [
        (scaled, like, None),
        (scales_in_place, like, "changed input"),
        (flat_read, like, "wrong values"),
        (viewed, like, "aliasing"),
        (scaled, lambda x: like(x).float(), "wrong dtype"),
        (scaled, lambda x: like(x.T).T, "wrong strides"),
        (scaled, None, "compiled"),
    ],
)
def test_any_overload_is_checked_for_its_contract(body, fake, kind):
    name = f"{body.__name__}_{kind}".replace(" ", "_")
    # Not opstrata's own registration, which would copy a result that is a view.
    LIBRARY.define(f"{name}(Tensor x) -> Tensor")
    LIBRARY.impl(name, body, "CPU")
    if fake is not None:
        torch.library.register_fake(f"verify_api::{name}", fake, lib=LIBRARY)
    report = verify(getattr(torch.ops.verify_api, name).default, example=(randn(4, 8),))
    assert report.ok is (kind is None), report
    assert kind is None or kind in [failure.kind for failure in report.failures], report


@pytest.mark.parametrize(
    ("overload", "example"),
    [
        (torch.ops.aten.mm.default, (randn(4, 8), randn(8, 3))),
        (torch.ops.aten.add_.Tensor, (randn(4, 8), randn(8))),
        (torch.ops.aten.t.default, (randn(4, 8),)),
        (torch.ops.aten.cat.default, ([randn(4, 8), randn(2, 8)],)),
    ],
    ids=str,
)
def test_torchs_own_ops_keep_their_contracts_and_the_example_is_untouched(overload, example):
    before = repr(example)
    report = verify(overload, example=example)
    assert report.ok, report
    assert repr(example) == before


@pytest.mark.parametrize("rows", [8, 4100], ids=["replayed whole", "sampled"])
def test_check_call_passes_a_right_call_and_finds_one_wrong_element(rows):
    arguments = {"x": randn(rows, 256) * 1e-6}
    before = arguments["x"].clone()

    def spoilt(x, factor):
        out = shrink.reference(x, factor)
        out[rows // 2, 5] = out[rows // 2].abs().max() * 2
        return out

    assert check_call(shrink, lambda x, factor: x * factor, arguments) is None
    assert "(1 of" in check_call(shrink, spoilt, arguments)
    assert "wrong values" in check_call(shrink, lambda x, factor: x * 0, arguments)
    assert "changed input" in check_call(shrink, lambda x, factor: x.mul_(factor), arguments)
    assert "ZeroDivisionError" in check_call(shrink, lambda x, factor: 1 / 0, arguments)
    assert torch.equal(arguments["x"], before)


def test_a_saved_report_reads_back_and_version_1_still_does(tmp_path):
    report = verify(shrink, "wrong_past_32", dtype="float32", case="width=40", device="cpu")
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == report
    sample = Path(__file__).with_name("samples") / "verify-1.json"
    old, new = (json.loads(path.read_text()) for path in (sample, tmp_path / "report.json"))
    assert old["results"][0].keys() <= new["results"][0].keys()
    assert [failure.kind for failure in Report.load(sample).failures] == ["out of bounds"]


@pytest.mark.gpu
def test_a_kernel_that_reads_a_value_on_the_host_fails_in_a_cuda_graph():
    @shrink.kernel("synchronises")
    def _(x, factor):
        return shrink.reference(x, factor + 0 * x.numel() * x.isnan().sum().item())

    report = verify(shrink, "synchronises", dtype="float32", case="graph", device="cuda")
    assert [failure.kind for failure in report.failures] == ["CUDA graph"]


@pytest.mark.network
def test_ligers_swiglu_runs_unmodified_and_gives_the_right_values():
    swiglu = pytest.importorskip("liger_kernel.ops.swiglu")

    @op("verify_api::swiglu")
    def reference(gate: Tensor, up: Tensor) -> Tensor:
        return (torch.nn.functional.silu(gate.float()) * up.float()).to(gate.dtype)

    @reference.kernel("liger", platform=Requirement("cuda"), when=lambda g, u: g.shape[-1] <= 65536)
    def _(gate, up):
        return swiglu.LigerSiLUMulFunction.apply(gate, up)

    @reference.kernel("liger_forward", platform=Requirement("cuda"))
    def _(gate, up):
        return swiglu.swiglu_forward(gate, up)[-1]

    example = randn(4, 256), randn(256, 4).T.contiguous()
    report = verify(reference, "liger", example=example)
    assert report.ok, report
    assert report.results[0].passed > 100
    # The function under its autograd wrapper takes contiguous tensors for granted.
    bare = verify(reference, "liger_forward", example=example, case="gate:padded")
    assert [failure.kind for failure in bare.failures] == ["out of bounds"]
