"""A pass with gradients leaves alone all that others may still read."""

import pytest
import torch
from launchers import randn

from opstrata.verify import verify


def scaled_exp(bug):
    class ScaledExp(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            grown = x.exp()
            context.save_for_backward(grown, weight)
            context.x = x
            if bug == "forward writes" and context.needs_input_grad[0]:
                x.data.zero_()
            return grown * weight

        @staticmethod
        def backward(context, incoming):
            grown, weight = context.saved_tensors
            if bug == "dense only":
                incoming = incoming.as_strided(incoming.shape, sorted(incoming.stride())[::-1])
            gradients = incoming * grown * weight, (incoming * grown).sum(0)
            spoilt = {"input": context.x, "saved": grown, "incoming": incoming}
            if bug in spoilt:
                spoilt[bug].data.zero_()
            return (gradients[0], None) if bug == "frozen weight" else gradients

    return ScaledExp.apply


def verified(bug, trains_weight=False):
    example = randn(4, 16), randn(16).requires_grad_(trains_weight)
    return verify(
        scaled_exp(bug), example=example, reference=lambda x, w: x.exp() * w, case="backward"
    )


def test_a_right_one_passes():
    report = verified("")
    assert (report.ok, report.hazards) == (True, [])


@pytest.mark.parametrize(
    ("bug", "kind", "words"),
    [
        ("forward writes", "changed input", "changed 'x'"),
        ("input", "changed input", "changed 'x'"),
        ("saved", "changed input", "saved_tensors[0]"),
        ("incoming", "changed input", "the gradient of out"),
        ("dense only", "wrong gradient", "with a transposed incoming gradient"),
    ],
)
def test_a_wrong_one_fails(bug, kind, words):
    (failure,) = verified(bug).failures
    assert (failure.kind, words in failure.message) == (kind, True), failure


def test_no_gradient_is_a_failure_if_the_example_asks_for_one_and_else_a_hazard():
    assert [each.kind for each in verified("frozen weight").hazards] == ["missing gradient"]
    assert [each.kind for each in verified("frozen weight", True).failures] == ["wrong gradient"]
