"""Random results are judged by their distribution and their seeding."""

from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from launchers import randn

from opstrata.emulator import emulate
from opstrata.verify import verify


@triton.jit
def dropout_kernel(x, out, count, width, seed, BUG: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    values, place = tl.load(x + at, at < count, other=0).to(tl.float32), at
    if BUG == "same in each row":
        place = at % width
    if BUG == "same in each block":
        place = at % 128
    if BUG == "by address":
        place = (x + at).to(tl.int64) // 2
    noise = tl.rand(7 if BUG == "fixed seed" else seed, place)
    scale = 1.0 if BUG == "unscaled" else 1 / 0.9
    kept = noise > (0.2 if BUG == "too many" else 0.1)
    tl.store(out + at, tl.where(kept, values * scale, 0 * values), at < count)


def dropout(x, seed, bug=""):
    x, out = x.contiguous(), x.new_empty(x.shape)
    dropout_kernel[(triton.cdiv(x.numel(), 128),)](x, out, x.numel(), x.shape[-1], seed, bug)
    return out


def dropout_reference(x, seed=0):
    return torch.nn.functional.dropout(x, 0.1)


def kinds(function, example, reference, case="random", **options):
    report = verify(function, example=example, reference=reference, case=case, **options)
    assert report.ok or report.failures, report
    return [failure.kind for failure in report.failures]


@pytest.mark.sampled("float32")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("bug", "expected"),
    [
        ("", []),
        ("unscaled", ["wrong distribution"]),
        ("too many", ["wrong distribution"]),
        ("same in each row", ["wrong distribution"]),
        ("same in each block", ["wrong distribution"]),
        ("fixed seed", ["wrong seeding"]),
        ("by address", ["wrong seeding"]),
    ],
)
def test_a_dropout(bug, expected, dtype):
    example = randn(6, 75, dtype=dtype), 1
    assert kinds(lambda x, seed: dropout(x, seed, bug), example, dropout_reference) == expected


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("seed", "dtype"), [(0, torch.float32), (1, torch.bfloat16), (2, torch.half)]
)
def test_a_right_dropout_passes_every_case(dtype, seed):
    example = randn(6, 64, dtype=dtype), 1
    report = verify(dropout, example=example, reference=dropout_reference, seed=seed)
    assert report.ok, report
    assert "judged by their distribution" in report.conclusion


def sample_reference(logits):
    return torch.multinomial(logits.softmax(-1), 1)[:, 0]


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        (lambda x: (x - torch.empty_like(x).exponential_().log()).argmax(-1), []),
        (
            lambda x: (x + torch.empty_like(x).exponential_().log()).argmax(-1),
            ["wrong distribution"],
        ),
        (lambda x: sample_reference(2 * x), ["wrong distribution"]),
        (lambda x: x.argmax(-1), ["wrong seeding"]),
    ],
)
def test_a_sampler(sample, expected):
    assert kinds(sample, 2 * randn(64, 20), sample_reference) == expected


def test_a_banned_token_is_never_drawn():
    def leaking(x):
        return sample_reference(x.nan_to_num(neginf=-1.0))

    assert kinds(leaking, randn(64, 20), sample_reference, "x:-inf-suffix") == [
        "wrong distribution"
    ]


@pytest.mark.parametrize(("most", "expected"), [(2**16, []), (2**12, ["wrong distribution"])])
def test_stochastic_rounding_is_judged_in_its_last_bit(most, expected):
    def rounded(x, most=2**16):
        noisy = x.view(torch.int32) + torch.randint_like(x, most, dtype=torch.int32)
        return (noisy & -(2**16)).view(torch.float32).bfloat16()

    assert kinds(lambda x: rounded(x, most), randn(4, 64), lambda x: rounded(x)) == expected


def test_two_results_must_come_from_the_same_draw():
    def with_mask(x):
        kept = torch.rand_like(x) > 0.5
        return x * kept, kept

    assert kinds(with_mask, randn(4, 64), with_mask) == []
    assert kinds(lambda x: (with_mask(x)[0], with_mask(x)[1]), randn(4, 64), with_mask)


def test_a_seed_may_be_an_attribute_and_one_with_another_name_leaves_it_unchecked():
    example = randn(4, 64), SimpleNamespace(seed=1)
    assert kinds(lambda x, given: dropout(x, given.seed), example, dropout_reference) == []
    report = verify(
        lambda x, state: dropout(x, state),
        example=(randn(4, 64), 1),
        reference=dropout_reference,
        case="random",
    )
    assert (report.ok, report.failures) == (False, [])


def test_a_result_that_is_not_random_is_still_judged_exactly():
    def reference(x):
        return dropout_reference(x), 2 * x

    assert kinds(lambda x: (dropout_reference(x), 2.001 * x), randn(4, 64), reference, "plain")


@pytest.mark.exhaustive
def test_a_size_that_is_wrong_shows_without_the_whole_test_at_each():
    def stops_dropping(x):
        return dropout_reference(x) if x.shape[-1] < 1000 else x / 0.9

    report = verify(stops_dropping, example=randn(4, 64), reference=dropout_reference, quick=True)
    assert "x_dim1=1025" in report.failures[0].case


def test_a_seed_that_is_drawn_on_the_host_is_frozen_in_a_graph():
    def drawing(x):
        return dropout(x, int(torch.randint(2**30, (), device="cpu")))

    with emulate("h100"):
        example = randn(8, 64).cuda()
        assert kinds(drawing, example, dropout_reference, "graph") == ["CUDA graph"]
        assert kinds(dropout_reference, example, dropout_reference, "graph") == []


def test_a_reference_whose_seed_cannot_be_changed_checks_nothing():
    def reference(x):
        return x + torch.rand(x.shape, generator=torch.Generator().manual_seed(1))

    report = verify(lambda x: x + 0.5, example=randn(4, 8), reference=reference, case="random")
    assert (report.ok, report.failures) == (False, [])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_a_report_that_compared_no_value_is_not_ok(dtype):
    def unwritten(x):
        return x.new_empty(x.shape, dtype=dtype)

    report = verify(lambda x: x.to(dtype) * 0, example=randn(4, 8), reference=unwritten, quick=True)
    assert not report.ok
    assert "NOT CHECKED: no value could be compared" in report.conclusion
