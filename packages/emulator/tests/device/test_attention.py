"""CUDA's fused attention ops, against attention written out in float64 on the CPU."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.backends import cuda as backends
from torch.nn.attention import SDPBackend, sdpa_kernel

from opstrata.emulator import emulate

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("gpu")
FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


def randn(*shape, dtype=torch.float16):
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)


def exact(*tensors):
    return [each.detach().cpu().double().requires_grad_() for each in tensors]


def reference(q, k, v, sees=lambda query, key: True, bias=0):
    """Of [..., heads, length, size]. Gives the output and the log-sum-exp."""
    k, v = (each.repeat_interleave(q.size(-3) // k.size(-3), -3) for each in (k, v))
    mask = torch.tensor([[sees(i, j) for j in range(k.size(-2))] for i in range(q.size(-2))])
    scores = (q @ k.mT / math.sqrt(q.size(-1)) + bias).masked_fill(~mask, -math.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def assert_close(got, want):
    torch.testing.assert_close(got.detach().cpu().double(), want.detach(), atol=6e-3, rtol=6e-3)


def assert_same_gradients(got, inputs, want, exact_inputs):
    grad = torch.randn(want.shape).half()
    grads = torch.autograd.grad(got, inputs, grad.cuda())
    exact_grads = torch.autograd.grad(want, exact_inputs, grad.double())
    for pair in zip(grads, exact_grads, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("backend", FUSED)
def test_each_backend_gives_attention_and_its_gradients(backend, is_causal):
    inputs = [randn(2, 3, 9, 16) for _ in range(3)]
    with sdpa_kernel(backend):
        got = F.scaled_dot_product_attention(*inputs, is_causal=is_causal)
    assert backend.name.partition("_")[0].title() in got.grad_fn.name()
    wide = exact(*inputs)
    want, _ = reference(*wide, lambda i, j: j <= i or not is_causal)
    assert_close(got, want)
    assert_same_gradients(got, inputs, want, wide)


@pytest.mark.parametrize(
    ("is_causal", "left", "right", "sees"),
    [
        (False, None, None, lambda i, j: True),
        (True, None, None, lambda i, j: j <= i + 4),
        (True, 2, -1, lambda i, j: i + 2 <= j <= i + 4),
        (False, 1, 2, lambda i, j: i + 3 <= j <= i + 6),
    ],
)
def test_flash_masks_from_the_bottom_right_with_shared_heads(is_causal, left, right, sees):
    inputs = randn(2, 5, 4, 8), randn(2, 9, 2, 8), randn(2, 9, 2, 8)
    window = {"window_size_left": left, "window_size_right": right}
    got, logsumexp, *_ = aten._flash_attention_forward(
        *inputs, None, None, 5, 9, 0.0, is_causal, False, **window
    )
    wide = exact(*inputs)
    want, want_logsumexp = reference(*(each.transpose(1, 2) for each in wide), sees)
    assert_close(got, want.transpose(1, 2))
    assert_close(logsumexp, want_logsumexp)
    assert_same_gradients(got, inputs, want.transpose(1, 2), wide)


def test_a_query_that_sees_no_key_gives_zeros():
    q, k = randn(1, 3, 1, 8), randn(1, 1, 1, 8)
    out, logsumexp, *_ = aten._flash_attention_forward(q, k, k, None, None, 3, 1, 0.0, True, False)
    assert not out[0, :2].any()
    assert logsumexp[0, 0, :2].tolist() == [math.inf] * 2
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), (q, k)))


@pytest.mark.parametrize("used", [None, [2, 3]])
def test_flash_takes_packed_sequences(used):
    inputs = randn(5, 2, 8), randn(10, 2, 8), randn(10, 2, 8)
    query_starts, key_starts = [0, 2, 5], [0, 4, 10]
    starts = torch.tensor([query_starts, key_starts], dtype=torch.int32, device="cuda")
    seqused_k = used and torch.tensor(used, dtype=torch.int32, device="cuda")
    got, logsumexp, *_ = aten._flash_attention_forward(
        *inputs, *starts, 3, 6, 0.0, False, False, seqused_k=seqused_k
    )
    wide = exact(*inputs)
    q, k, v = (each.transpose(0, 1) for each in wide)
    parts = []
    for number, (start, stop) in enumerate(itertools.pairwise(query_starts)):
        keys = slice(key_starts[number], key_starts[number] + (used or [4, 6])[number])
        parts.append(reference(q[:, start:stop], k[:, keys], v[:, keys]))
    want, want_logsumexp = (torch.cat(each, 1) for each in zip(*parts, strict=True))
    assert_close(got, want.transpose(0, 1))
    assert_close(logsumexp, want_logsumexp)
    if used is None:
        assert_same_gradients(got, inputs, want.transpose(0, 1), wide)


def test_efficient_attention_takes_a_bias_and_gives_its_gradient():
    shapes = (2, 2, 5, 8), (2, 2, 7, 8), (2, 2, 7, 16), (5, 7)
    inputs = [randn(*shape, dtype=torch.float32) for shape in shapes]
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        got = F.scaled_dot_product_attention(*inputs)
    wide = exact(*inputs)
    want, _ = reference(*wide[:3], bias=wide[3])
    assert_close(got, want)
    assert_same_gradients(got, inputs, want, wide)


def test_a_long_sequence_is_right_across_its_tiles():
    inputs = [randn(1, 4, 1100, 8) for _ in range(3)]
    bias = torch.randn(1100, 1100).half()
    got = F.scaled_dot_product_attention(*inputs, bias.cuda())
    wide = exact(*inputs)
    want = F.scaled_dot_product_attention(*wide, bias.double())
    assert_close(got, want)
    assert_same_gradients(got, inputs, want, wide)


@pytest.mark.parametrize("backend", FUSED)
def test_backward_drops_what_forward_dropped(backend):
    q, k = randn(2, 2, 16, 16), randn(2, 2, 16, 16)
    identity = torch.eye(16, device="cuda").half().repeat(2, 2, 1, 1).requires_grad_()
    with sdpa_kernel(backend):
        got, again = (F.scaled_dot_product_attention(q, k, identity, None, 0.25) for _ in range(2))
    kept = (got != 0).cpu()
    assert 0.65 < kept.float().mean() < 0.85
    assert not torch.equal(got, again)
    assert not torch.equal(kept[0], kept[1])
    wide = exact(q, k, identity)
    want = ((wide[0] @ wide[1].mT / 4).softmax(-1) * kept / 0.75) @ wide[2]
    assert_close(got, want)
    assert_same_gradients(got, (q, k, identity), want, wide)


@pytest.mark.parametrize("name", ["h100", "mi300x"])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: aten._scaled_dot_product_flash_attention(x, x, x),
        lambda x: aten._scaled_dot_product_efficient_attention(x, x, x, None, True),
        lambda x: aten._scaled_dot_product_efficient_attention(x, x, x, None, False),
        lambda x: aten._scaled_dot_product_cudnn_attention(x, x, x, None, True),
        lambda x: aten._flash_attention_forward(x, x, x, None, None, 3, 3, 0.0, False, False),
        lambda x: aten._efficient_attention_forward(x, x, x, *[None] * 5, 0.0, 0, True),
    ],
)
def test_results_are_laid_out_as_the_meta_kernels_say(call, name):
    def layouts(results):
        return [(x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in results]

    with emulate(name):
        for x in (randn(2, 3, 5, 8).detach(), randn(2, 5, 3, 8).detach().transpose(1, 2)):
            assert layouts(call(x)) == layouts(call(x.to("meta")))


def test_attention_is_replayed_by_a_graph():
    x, graph = torch.zeros(1, 2, 5, 8, device="cuda").half(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = F.scaled_dot_product_attention(x, x, x)
    x.normal_()
    graph.replay()
    assert_close(got, reference(*exact(x, x, x))[0])


@pytest.mark.parametrize(
    ("dtype", "has_mask", "chosen"),
    [
        (torch.float16, False, SDPBackend.FLASH_ATTENTION),
        (torch.float16, True, SDPBackend.EFFICIENT_ATTENTION),
        (torch.float32, False, SDPBackend.EFFICIENT_ATTENTION),
        (torch.float64, False, SDPBackend.MATH),
    ],
)
def test_torch_says_which_kernel_fits(dtype, has_mask, chosen):
    x = randn(1, 2, 8, 8, dtype=dtype)
    mask = randn(8, 8, dtype=dtype) if has_mask else None
    call = backends.SDPAParams(x, x, x, mask, 0.0, False, False)
    assert backends.is_flash_attention_available()
    assert torch._fused_sdp_choice(x, x, x, mask) == chosen.value
    assert backends.can_use_flash_attention(call) == (chosen == SDPBackend.FLASH_ATTENTION)
    assert backends.can_use_efficient_attention(call) == (chosen != SDPBackend.MATH)


def test_flash_refuses_float32():
    x = randn(1, 2, 8, 8, dtype=torch.float32)
    with pytest.raises(RuntimeError, match="fp16 and bf16"):
        aten._scaled_dot_product_flash_attention(x, x, x)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="No available"):
        F.scaled_dot_product_attention(x, x, x)
