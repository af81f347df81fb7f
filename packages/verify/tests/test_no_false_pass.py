"""A kernel passes only if it was checked and is right, whatever its errors say."""

import contextlib
import importlib.util

import pytest
import torch
import triton
import triton.language as tl
from launchers import add, add_reference, randn
from torch import Tensor

from opstrata.core import op
from opstrata.emulator import Unsupported, emulate
from opstrata.emulator._session import unsupported
from opstrata.platforms import Requirement
from opstrata.verify import verify

X = randn(4, 64)
GPU = Requirement("cuda")


@op("no_false_pass::twice")
def twice(x: Tensor) -> Tensor:
    return x * 2


def verify_kernel(name, function, **options):
    twice.kernel(name, platform=GPU)(function)
    return verify(twice, name, example=X, **{"quick": True, **options})


def kinds(report):
    return [failure.kind for failure in report.failures]


@pytest.mark.parametrize(
    "words",
    [
        "must be a CUDA tensor",
        "no GPU",
        "DefaultCPUAllocator",
        "exceeds triton maximum tensor numel",
    ],
)
def test_an_errors_words_excuse_nothing(words):
    def kernel(x):
        if len(x) == 1:
            raise RuntimeError(words)
        return x * 2

    assert kinds(verify_kernel(words, kernel)) == ["error"]


def test_an_ops_kernel_that_raises_for_a_layout_fails_for_that_reason():
    def kernel(x):
        assert x.is_contiguous()
        return x * 2

    report = verify_kernel("asserts", kernel)
    assert (kinds(report), report.assumes) == (["refused layout"], ["contiguous:x"])


def test_a_files_name_changes_nothing(tmp_path):
    path = tmp_path / "torch" / "triton" / "mine.py"
    path.parent.mkdir(parents=True)
    path.write_text("def twice(x):\n    assert len(x) != 1\n    return x * 2\n")
    spec = importlib.util.spec_from_file_location("mine", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    report = verify(module.twice, example=X, reference=twice, quick=True)
    assert "refuses x_dim0=1 (at mine.py:2)" in report.conclusion


@triton.jit
def unmasked(x, out):
    at = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(out + at, 2 * tl.load(x + at))


@pytest.mark.parametrize("afterwards", ["falls back", "raises its own"])
def test_a_fault_that_the_launcher_caught_still_counts(afterwards):
    def launcher(x):
        try:
            unmasked[(1,)](x, torch.empty_like(x))
        except Exception:
            if afterwards == "raises its own":
                raise ValueError("this shape is not supported") from None
        return x * 2

    report = verify(launcher, example=X, reference=twice, case="x_dim0=3")
    assert kinds(report) == ["out of bounds"]


def test_a_gpus_kernel_that_launched_nothing_is_said_to_have_done_so():
    assert "launched no Triton kernel" in verify_kernel("torch", lambda x: x * 2).conclusion
    assert "launched no" not in verify_kernel("triton", lambda x: add(x, x)).conclusion


@pytest.mark.parametrize("is_swallowed", [False, True])
def test_a_kernel_that_could_run_only_in_part_is_not_checked(is_swallowed):
    def kernel(x):
        with contextlib.suppress(Unsupported) if is_swallowed else contextlib.nullcontext():
            if x.shape[-1] > 1000:
                raise unsupported("a CUDA extension")
        return x * 2

    report = verify_kernel(f"partly_{is_swallowed}", kernel)
    assert (report.ok, report.failures, report.results[0].status) == (False, [], "not checked")
    assert "NOT CHECKED: a CUDA extension" in report.conclusion


def test_passing_only_on_no_rows_is_not_passing():
    twice.kernel("only_empty", when=lambda x: x.numel() == 0)(lambda x: x * 3)
    report = verify(twice, "only_empty", example=X, quick=True)
    assert report.not_checked == ["no_false_pass::twice only_empty"]


@pytest.mark.parametrize("error", ["CUDA error: illegal memory access", "HIP error: memory fault"])
@pytest.mark.parametrize("is_raised_at_once", [False, True])
def test_a_sticky_error_is_the_kernels_crash(error, is_raised_at_once, monkeypatch):
    state = {"is_broken": False}

    def synchronize(device=None):
        if state["is_broken"]:
            raise torch.AcceleratorError(error)

    def launcher(x, y):
        out = add(x, y)
        state["is_broken"] |= len(x) == 1
        if is_raised_at_once:
            synchronize()
        return out

    with emulate("mi300x" if "HIP" in error else "h100"):
        monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
        example = X.cuda(), X.cuda()
        report = verify(launcher, example=example, reference=add_reference, quick=True)
        later = verify(add, example=example, reference=add_reference, quick=True)
        monkeypatch.undo()
    (failure,) = report.failures
    assert (failure.kind, failure.case.split()[0]) == ("crash", "x_dim0=1")
    assert error in failure.message
    assert "was unusable before it ran" in later.conclusion
    assert not later.ok


@pytest.mark.parametrize("rows", [1, 33])
def test_a_kernel_after_which_the_reference_stops_working_has_crashed(rows):
    state = {"is_broken": False}

    def reference(x):
        if state["is_broken"]:
            raise RuntimeError("device-side assert triggered")
        return x * 2

    def launcher(x):
        state["is_broken"] |= len(x) == rows
        return x * 2

    (failure,) = verify(launcher, example=X, reference=reference, quick=True).failures
    assert (failure.kind, failure.case.split()[0]) == ("crash", f"x_dim0={rows}")


@pytest.mark.parametrize(
    ("name", "gradients", "expected"),
    [
        ("right", lambda x, w, g: (2 * x * w * g, (x * x * g).sum(0)), []),
        ("no_factor", lambda x, w, g: (x * w * g, (x * x * g).sum(0)), ["wrong gradient"]),
        ("last_row", lambda x, w, g: (2 * x * w * g, (x * x * g)[-1]), ["wrong gradient"]),
        ("forgotten", lambda x, w, g: (2 * x * w * g, None), ["wrong gradient"]),
        ("raises", lambda x, w, g: 1 / 0, ["error"]),
    ],
)
def test_a_registered_backward_is_checked_against_the_references(name, gradients, expected):
    @op(f"no_false_pass::squares_{name}")
    def squares(x: Tensor, weight: Tensor) -> Tensor:
        return x * x * weight

    squares.kernel("same")(lambda x, weight: x.square() * weight)
    squares.register_autograd(
        lambda context, gradient: gradients(*context.saved_tensors, gradient),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    example = randn(4, 64, dtype=torch.bfloat16), randn(64, dtype=torch.bfloat16)
    assert kinds(verify(squares, example=example, quick=True)) == expected


@pytest.mark.parametrize(("copies", "expected"), [(2, []), (1, ["wrong gradient"])])
def test_an_autograd_function_is_checked_with_its_triton_backward(copies, expected):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return add(x, x)

        @staticmethod
        def backward(context, gradient):
            return add(gradient, gradient * (copies - 1))

    report = verify(Twice.apply, example=X, reference=lambda x: x * 2, quick=True)
    assert kinds(report) == expected


@pytest.mark.parametrize(("error", "ok"), [(2.0**-13, True), (2.0**-7, False)])
def test_fp8_products_may_err_as_hoppers_do_and_no_more(error, ok):
    def reference(a, b):
        return a.float() @ b.float()

    def truncating(a, b):
        exact = reference(a, b)
        return exact - exact.sign() * error * (a.float().square() @ b.float().square()).sqrt()

    example = [randn(*shape).to(torch.float8_e4m3fn) for shape in ((40, 256), (256, 48))]
    assert verify(truncating, example=example, reference=reference, case="plain").ok is ok
