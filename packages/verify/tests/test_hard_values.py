"""Numbers, scores, ranks and sizes at which a kernel that looks right is not."""

import math

import pytest
import torch
import triton
import triton.language as tl
from launchers import add, add_reference, randn

from opstrata.verify import verify

COUNTS = torch.arange(4 * 48, dtype=torch.int32).view(4, 48) * 7 % 100 + 2


def failing_cases(function, example, reference, **options):
    report = verify(function, example=example, reference=reference, **{"quick": True, **options})
    assert report.ok or report.failures, report
    return " ".join(failure.case for failure in report.failures)


@pytest.mark.parametrize(
    ("wrong", "reference", "word"),
    [
        (lambda x: x.div(3, rounding_mode="trunc"), lambda x: x // 3, "x:sentinel"),
        (lambda x: x.sum(-1, dtype=torch.int32).long(), lambda x: x.sum(-1), "x:largest"),
        (lambda x: x.clamp(min=-1), lambda x: x + 0, "x:negated"),
    ],
)
def test_integers_take_negative_and_extreme_values(wrong, reference, word):
    assert word in failing_cases(wrong, COUNTS, reference)
    assert not failing_cases(reference, COUNTS, reference)
    assert not failing_cases(wrong, COUNTS, reference, assume="usual_integers:x")


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (lambda x: (x.long() * 1000 // 7).int(), lambda x: x * 1000 // 7),
        (lambda x: 1 << (x % 32), lambda x: 1 << x),
    ],
)
def test_but_none_at_which_the_reference_itself_overflows(kernel, reference):
    assert not failing_cases(kernel, COUNTS % 30, reference)


def test_nor_any_for_which_it_would_take_gigabytes():
    def histogram(x):
        counts = torch.bincount(x.flatten(), minlength=128)
        assert len(counts) < 2**28, sizes.append(len(counts))
        return counts

    sizes = []
    assert (failing_cases(histogram, COUNTS, histogram), sizes) == ("", [])


def test_padding_is_torchs_ignore_index_where_the_reference_refuses_minus_one():
    def mean_of_all(logits, labels):
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none").mean()

    def reference(logits, labels):
        return torch.nn.functional.cross_entropy(logits, labels)

    example = randn(6, 40), torch.tensor([3, 0, 39, 7, 7, 20])
    assert "labels:padding" in failing_cases(mean_of_all, example, reference)


@pytest.mark.parametrize(("last", "is_ok"), [(0, False), (-1, True)])
def test_a_row_of_nan_may_give_any_index_but_one_out_of_range(last, is_ok):
    def first_largest(x):
        places = torch.arange(x.shape[-1], device=x.device)
        return places.where(x == x.amax(-1, keepdim=True), x.shape[-1] + last).amin(-1)

    cases = failing_cases(first_largest, randn(4, 40), lambda x: x.argmax(-1), case="x:nan-row")
    assert (not cases) == is_ok


def attention(q, k, v, masked=-math.inf):
    is_hidden = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(1)
    scores = (q.float() @ k.float().T * q.shape[-1] ** -0.5).masked_fill(is_hidden, masked)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_scores_go_far_below_a_finite_minus_infinity(dtype):
    def reference(q, k, v):
        return attention(q, k, v)

    example = tuple(randn(3, 10, 32, dtype=dtype))
    cases = failing_cases(lambda q, k, v: attention(q, k, v, -1e8), example, reference, quick=False)
    assert "k:trough" in cases


@triton.jit
def weights_kernel(q, k, out, scale, LEAST: tl.constexpr):
    columns, keys = tl.arange(0, 32), tl.arange(0, 16)
    scores = tl.sum(tl.load(q + columns) * tl.load(k + keys[:, None] * 32 + columns), 1) * scale
    scores *= 1.44269504  # It is fused with the subtraction.
    weights = tl.exp2(scores - tl.maximum(tl.max(scores), LEAST))
    tl.store(out + keys, weights / tl.sum(weights))


@pytest.mark.parametrize(("least", "expected"), [(-1e8, ["wrong values"]), (-math.inf, [])])
def test_nan_there_is_a_fault_unless_a_fused_product_causes_it(least, expected):
    def weights(q, k):
        out = q.new_empty(16)
        weights_kernel[(1,)](q, k, out, 0.3, least)
        return out

    report = verify(
        weights,
        example=(randn(32), randn(16, 32)),
        reference=lambda q, k: (k @ q * 0.3).softmax(-1),
        case="q:peak k:trough",
    )
    assert [failure.kind for failure in report.failures] == expected


@pytest.mark.exhaustive
def test_a_reference_that_grows_with_a_square_gets_no_size_that_would_take_all_memory():
    def nearest(x):
        assert len(x) < 8000, rows.append(len(x))
        return (x @ x.T).amax(-1)

    rows = []
    assert not failing_cases(lambda x: (x @ x.T).amax(-1), randn(4, 8), nearest, quick=False)
    assert rows == []


@pytest.mark.exhaustive
def test_a_function_that_takes_a_higher_rank_must_write_a_sliced_output_of_it():
    def into_a_copy(x, out):
        if out.ndim == 2:
            return out.copy_(add(x, x))
        rows = x.flatten(0, -2)
        return out.flatten(0, -2).copy_(add(rows, rows)).view(out.shape)

    def reference(x, out):
        return out.copy_(2 * x)

    def launcher(x, out):
        into_a_copy(x, out)

    example = randn(4, 8), randn(4, 8)
    assert "3d" in failing_cases(launcher, example, reference, quick=False)


@pytest.mark.exhaustive
def test_a_shape_that_it_may_not_be_meant_for_is_a_hazard():
    def same_rows(x, y):
        return add(x, x), add(y[: len(x)], y[: len(x)])

    report = verify(same_rows, example=tuple(randn(2, 4, 8)), reference=lambda x, y: (2 * x, 2 * y))
    (hazard,) = report.hazards
    assert (report.ok, hazard.kind, "y_dim0=" in hazard.case) == (True, "unchecked shape", True)


def test_an_optional_tensor_that_no_call_gives_is_named():
    def shift(x, bias: torch.Tensor | None = None, eps: float | None = None):
        return x + 1

    report = verify(shift, example=randn(4, 8), reference=lambda x: x + 1, quick=True)
    assert "; not tried: bias, which no call gives" in report.conclusion
    report = verify(shift, example=(randn(4, 8), randn(8)), reference=shift, quick=True)
    assert "no call gives" not in report.conclusion


@triton.jit
def double_kernel(x, out, count, BUG: tl.constexpr):
    block, lane = tl.program_id(0), tl.arange(0, 1024)
    at = block.to(tl.int64) * 1024 + lane
    inside = block * 1024 + lane < count if BUG == "mask wraps" else at < count
    if BUG == "no mask when huge":
        inside = inside | (count > 2**28)
    tl.store(out + at, 2 * tl.load(x + at, inside, other=0), inside)


@pytest.mark.parametrize(
    ("bug", "expected"),
    [("", []), ("mask wraps", [("int32_offsets",)]), ("no mask when huge", [()])],
)
def test_any_fault_at_a_real_size_counts(bug, expected):
    def double(x):
        out = torch.empty_like(x)
        double_kernel[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), bug)
        return out

    case = "x_dim1=75 overflow@x_dim0"
    report = verify(double, example=randn(4, 64), reference=lambda x: 2 * x, case=case)
    assert ([failure.assumes for failure in report.failures], report.ok) == (expected, not expected)


@pytest.mark.exhaustive
def test_a_fault_that_a_check_meets_on_its_way_is_run_as_a_case():
    def past_the_end(x, y):
        return add(x, y[:-1].clone() if len(x) == 19 else y)

    example = randn(4, 8), randn(4, 8)
    assert "x_dim0=19" in failing_cases(past_the_end, example, add_reference, quick=False)


@triton.jit
def total_kernel(x, out, width, factor, IS_CAST: tl.constexpr):
    total = 0.0
    for column in range(width):
        total += tl.load(x + column) * (tl.cast(factor, tl.float32) if IS_CAST else factor)
    tl.store(out, total)


@pytest.mark.parametrize(("is_cast", "expected"), [(True, []), (False, ["float64 argument"])])
def test_a_kernel_is_built_with_its_floats_as_inductor_passes_them(is_cast, expected):
    def total(x):
        out = x.new_empty(())
        total_kernel[(1,)](x, out, len(x), 0.5, is_cast)
        return out

    report = verify(total, example=randn(8), reference=lambda x: x.sum() / 2, case="float64")
    assert ([hazard.kind for hazard in report.hazards], report.ok) == (expected, True)
