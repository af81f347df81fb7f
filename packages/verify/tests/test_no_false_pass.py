"""A kernel passes only if it was checked and is right, whatever its errors say."""

import contextlib
import dataclasses
import functools
import importlib.util
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from launchers import add, add_reference, randn
from torch import Tensor

from opstrata.core import op
from opstrata.emulator import Unsupported, emulate
from opstrata.emulator._runtime.session import unsupported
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


def tripled_by_a_layer(x):
    layer = torch.nn.Linear(x.shape[1], x.shape[1], bias=False)
    layer.weight.copy_(3 * torch.eye(x.shape[1]))
    return layer(x)


def tripled_by_assigned_data(x):
    weight = torch.nn.Parameter(torch.rand(1))
    weight.data = torch.full((1,), 3.0)
    return x * weight


@pytest.mark.parametrize("reference", [tripled_by_a_layer, tripled_by_assigned_data])
@pytest.mark.parametrize(("factor", "expected"), [(2, ["wrong values"]), (3, [])])
def test_random_numbers_that_reach_no_result_excuse_nothing(reference, factor, expected):
    report = verify(lambda x: x * factor, example=X, reference=reference, case="plain")
    assert kinds(report) == expected


@dataclasses.dataclass(frozen=True)
class Record:
    out: Tensor


@pytest.mark.parametrize("record", [Record, SimpleNamespace])
@pytest.mark.parametrize(("factor", "expected"), [(2, []), (3, ["wrong values"])])
def test_tensors_inside_a_record_are_compared(record, factor, expected):
    def fill(x, buffers, factor=2):
        buffers.out.copy_(x * factor)

    def launcher(x, buffers):
        fill(x, buffers, factor)

    example = X, record(out=torch.zeros_like(X))
    assert kinds(verify(launcher, example=example, reference=fill, case="x_dim0=9")) == expected
    report = verify(
        lambda x: record(out=x * factor),
        example=X,
        reference=lambda x: record(out=x * 2),
        case="plain",
    )
    assert kinds(report) == expected


def test_a_reference_that_yields_nothing_is_refused():
    with pytest.raises(ValueError, match="nothing to compare"):
        verify(lambda x: None, example=X, reference=lambda x: None)


@triton.jit
def copy_row(x, out, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(out + at, tl.load(x + at))


@pytest.mark.parametrize("reference", [None, twice])
@pytest.mark.parametrize(
    ("case", "is_special"),
    [("x_dim0=1", lambda x: len(x) == 1), ("overflow@x_dim0", lambda x: len(x) > 100_000)],
)
@pytest.mark.parametrize(
    "mistake",
    [lambda x: misspelt(x), lambda x: copy_row[(1,)](x, x, 43)],  # noqa: F821
    ids=["a name", "a compile error"],
)
def test_a_mistake_is_no_refusal(mistake, case, is_special, reference):
    def launcher(x):
        return mistake(x) if is_special(x) else add(x, x)

    assert kinds(verify(launcher, example=X, reference=reference, case=case)) == ["error"]


def test_an_error_about_its_own_results_is_no_refusal():
    def softmax(x):
        out = x.exp() / x.exp().sum(-1, keepdim=True)
        assert out.isfinite().all()
        return out

    report = verify(softmax, example=X, reference=lambda x: x.softmax(-1), case="x:large")
    assert kinds(report) == ["error"]


@triton.jit
def product(a, b, out, K: tl.constexpr):
    rows, inner = tl.arange(0, 16), tl.arange(0, K)
    left = tl.load(a + rows[:, None] * K + inner)
    right = tl.load(b + inner[:, None] * 16 + rows)
    tl.store(out + rows[:, None] * 16 + rows, tl.dot(left, right))


@pytest.mark.parametrize("layout", ["", "a:strided"])
def test_a_size_that_no_dot_takes_is_a_refusal(layout):
    def launcher(a, b):
        out = a.new_empty(16, 16)
        product[(1,)](a.contiguous(), b.contiguous(), out, len(b))
        return out

    example = randn(16, 32).half(), randn(32, 16).half()
    report = verify(
        launcher, example=example, reference=lambda a, b: a @ b, case=f"a_dim1=2 {layout}"
    )
    assert not report.failures
    assert "refuses a_dim1=2" in report.conclusion


@triton.autotune([triton.Config({"NUMBER": number}) for number in range(12)], key=[])
@triton.jit
def tuned(x, out, count, WRONG: tl.constexpr, NUMBER: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256)
    values = 2 * tl.load(x + at, at < count, other=0)
    tl.store(out + at, values + (NUMBER == WRONG), at < count)


@pytest.mark.parametrize("wrong", [0, 5, 11])
def test_each_config_of_an_autotuner_is_tried_and_takes_its_own_blame(wrong):
    def launcher(x):
        out = x.new_empty(x.shape)
        tuned[(triton.cdiv(x.numel(), 256),)](x.contiguous(), out, x.numel(), wrong)
        return out

    report = verify(launcher, example=X, reference=twice, quick=True)
    assert (kinds(report), report.assumes) == (["wrong values"], [])
    assert f"config was NUMBER: {wrong}," in report.failures[0].message


def test_padding_is_tried_if_the_reference_multiplies_it_away():
    def reference(table, ids):
        return table[ids] * (ids >= 0)[:, None]

    example = X, torch.tensor([1, 2, 0])
    report = verify(lambda table, ids: table[ids], example=example, reference=reference, quick=True)
    assert "ids:padding" in report.conclusion


def test_a_kernel_for_old_gpus_only_is_checked_as_on_one():
    twice.kernel("turing", platform=Requirement("cuda", max_arch=(7, 5)))(lambda x: x * 3)
    assert kinds(verify(twice, "turing", example=X, case="plain")) == ["wrong values"]


@triton.jit
def _never_compiles(x, SIZE: tl.constexpr):
    tl.static_assert(SIZE > 1)
    tl.load(x + tl.arange(0, SIZE))


@pytest.mark.parametrize(
    "on_gpu",
    [
        lambda x: _never_compiles[(1,)](x, 3),
        lambda x: _never_compiles[(1,)](x, 1),
        lambda x: _never_compiles[(1,)](x),
        lambda x: x.view(7, -1),
    ],
    ids=["compile error", "static assert", "missing argument", "torch's error"],
)
def test_a_launcher_that_is_broken_on_a_gpu_does_not_pass_by_its_fallback(on_gpu):
    def doubled(x):
        return on_gpu(x) if x.device.type == "cuda" else x * 2

    report = verify(doubled, example=(X,), reference=lambda x: x * 2, case="plain")
    assert not report.ok, report


def test_a_tensor_that_a_launcher_makes_on_the_cpu_and_keeps_is_never_the_gpus():
    ones = functools.cache(torch.ones)
    report = verify(lambda x: add(x, ones(x.shape)), example=(X,), case="plain")
    assert [failure.kind for failure in report.failures] == ["wrong device"], report
