"""The references, against torch's own operators and values worked out by hand."""

import math

import pytest
import torch
from torch.nn import functional

from opstrata import kernels

E4M3 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize("shape", [(37,), (0, 37), (2, 3, 4, 37)], ids=str)
def test_row_wise_ops_take_any_leading_dimensions(shape):
    x, weight = torch.randn(shape), torch.randn(37)
    torch.testing.assert_close(
        kernels.rms_norm(x, weight), functional.rms_norm(x, [37], weight, 1e-6)
    )
    torch.testing.assert_close(kernels.softmax(x), torch.softmax(x, -1))
    torch.testing.assert_close(
        kernels.silu_and_mul(torch.cat([x, -x], -1)), -x * functional.silu(x)
    )
    assert kernels.quantize_fp8(x, 16)[1].shape == (*shape[:-1], 3)


def test_quantize_scales_each_group_to_the_largest_fp8_value():
    x = torch.tensor([[896.0, -448.0, 34.0, 0.0, 0.0, 0.0, -7.0]])
    data, scale = kernels.quantize_fp8(x, group_size=3)
    assert (data.dtype, scale.dtype) == (E4M3, torch.float32)
    # 17 lies halfway between 16 and 18, and goes to the even one.
    assert data.float().tolist() == [[448, -224, 16, 0, 0, 0, -448]]
    assert torch.equal(scale, torch.tensor([[2, 1 / (448 * 512), 1 / 64]]))
    assert kernels.quantize_fp8(x)[1].tolist() == [[2]]


def test_quantize_shows_a_value_that_is_not_finite_in_its_groups_scale_only():
    _, scale = kernels.quantize_fp8(torch.tensor([1, math.nan, -math.inf, 1, 448, 1]), 2)
    torch.testing.assert_close(scale, torch.tensor([math.nan, math.inf, 1]), equal_nan=True)


def torch_product(a, b, a_scale=1.0, b_scale=1.0):
    scales = torch.tensor(float(a_scale)), torch.tensor(float(b_scale))
    return torch._scaled_mm(a.contiguous(), b.T.contiguous().T, *scales, out_dtype=torch.float32)


def test_scaled_mm_with_one_scale_for_each_tensor_is_torchs():
    a, b, bias = torch.randn(5, 64).to(E4M3), torch.randn(32, 64).to(E4M3).T, torch.randn(32)
    scales = torch.tensor(0.3), torch.tensor([[1.7]])
    expected = torch_product(a, b, 0.3, 1.7) + bias
    torch.testing.assert_close(kernels.scaled_mm(a, b, *scales, bias, torch.float32), expected)
    torch.testing.assert_close(kernels.scaled_mm(a, b, *scales, bias), expected.bfloat16())


@pytest.mark.parametrize("a_shape", [(32, 1), (1,)])
def test_scaled_mm_scales_rows_and_columns(a_shape):
    a, b = torch.randn(2, 32, 32).to(E4M3)
    a_scale, b_scale = torch.rand(a_shape), torch.rand(1, 32)
    found = kernels.scaled_mm(a, b, a_scale, b_scale, out_dtype=torch.float32)
    torch.testing.assert_close(found, torch_product(a, b) * a_scale * b_scale)


@pytest.mark.parametrize("depth", [96, 320])
def test_scaled_mm_in_blocks_is_a_sum_of_torchs_products(depth):
    a, b = torch.randn(2, depth).to(E4M3), torch.randn(depth, 144).to(E4M3)
    steps = math.ceil(depth / 128)
    a_scale, b_scale, expected = torch.rand(2, steps), torch.rand(steps, 2), torch.zeros(2, 144)
    for row, step, strip in torch.cartesian_prod(*map(torch.arange, (2, steps, 2))).tolist():
        inner, columns = (slice(128 * n, 128 * n + 128) for n in (step, strip))
        scales = a_scale[row, step], b_scale[step, strip]
        expected[row, columns] += torch_product(a[row, None, inner], b[inner, columns], *scales)[0]
    found = kernels.scaled_mm(a, b, a_scale, b_scale, out_dtype=torch.float32)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("window", [None, 1, 5])
@pytest.mark.parametrize("heads_first", [False, True])
def test_attention_over_what_was_written_is_torchs_over_the_dense_sequences(window, heads_first):
    lengths, table = [11, 0, 4, 1], torch.randperm(12).view(4, 3)
    query, dense = torch.randn(4, 6, 8), [torch.randn(2, n, 2, 8) for n in lengths]
    caches = torch.full((2, 12, 4, 2, 8), math.nan)
    if heads_first:
        caches = caches.transpose(2, 3).contiguous().transpose(2, 3)
    for pages, (keys, values) in zip(table.tolist(), dense, strict=True):
        slots = [pages[i // 4] * 4 + i % 4 for i in range(len(keys))]
        kernels.write_kv_cache(keys, values, *caches, torch.tensor(slots, dtype=torch.int32))

    found = kernels.paged_attention(query, *caches, table, torch.tensor(lengths), 0.4, window)

    assert not found[1].any()
    for row in (0, 2, 3):
        keys, values = dense[row][:, -(window or 99) :].transpose(1, 2)
        expected = functional.scaled_dot_product_attention(
            query[row, :, None], keys, values, scale=0.4, enable_gqa=True
        )
        torch.testing.assert_close(found[row], expected[:, 0])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_counts_are_bincounts_without_the_padding(dtype):
    tokens = torch.randint(-1, 11, (3, 60), dtype=dtype)
    counts, mask = kernels.get_token_bin_counts_and_mask(tokens, 10, 3)
    expected = torch.stack([torch.bincount(row + 1, minlength=12)[1:11] for row in tokens])
    torch.testing.assert_close((counts, mask), (expected, expected.bool()))


def test_frequency_and_presence_come_after_repetition_and_ignore_the_prompt():
    logits, prompt, output = [4.0, -4.0, 4.0, -4.0, 4.0, -math.inf], [0, 1, 2, 6], [2, 2, 3, 5, -1]
    penalties = torch.tensor([[0.5], [0.25], [2.0]])
    found = kernels.apply_penalties(
        *(torch.tensor([x]) for x in (logits, prompt, output)), *penalties
    )
    assert found.tolist() == [[2, -8, 2 - 2 * 0.25 - 0.5, -8 - 0.25 - 0.5, 4, -math.inf]]
