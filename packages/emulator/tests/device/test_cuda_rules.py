"""torch's ops follow CUDA's rules on an emulated GPU, where those are not the CPU's."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from opstrata.emulator import Unsupported, emulate

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("gpu")
HALVES = [torch.float16, torch.bfloat16]
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def on_gpu(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device="cuda")


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, device="cuda").to(dtype)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda").to(dtype)


def assert_close(got, want, **tolerances):
    torch.testing.assert_close(got, want, check_device=False, **tolerances)


# Dtypes.


@pytest.mark.parametrize(
    "call",
    [
        lambda: ones(2, 2, dtype=torch.int32) @ ones(2, 2, dtype=torch.int32),
        lambda: ones(3, 2, 2, dtype=torch.int64) @ ones(3, 2, 2, dtype=torch.int64),
        lambda: F.conv1d(ones(1, 1, 4, dtype=torch.int64), ones(1, 1, 2, dtype=torch.int64)),
        lambda: F.max_pool2d(ones(1, 4, 4, dtype=torch.uint8), 2),
        lambda: ones(4, dtype=torch.float16).histc(),
        # Neither device has these.
        lambda: ones(4, dtype=torch.int32).softmax(0),
        lambda: ones(4) & ones(4),
    ],
)
def test_a_dtype_that_cuda_lacks_raises_torchs_error(call):
    with pytest.raises(RuntimeError, match="not implemented"):
        call()


def test_dtypes_that_only_cuda_has_run():
    counts = on_gpu([2, 2, 5, 9], torch.int16).histc(2, 0, 10)
    assert (counts.tolist(), counts.dtype) == ([2, 2], torch.int16)
    assert ones(4, 4, dtype=torch.bool).trace().item() == 4
    assert on_gpu([True, False]).abs().tolist() == [True, False]
    assert on_gpu([1 + 2j, complex(math.nan, 1), 3j]).nansum().item() == 1 + 5j
    assert F.avg_pool3d(ones(1, 2, 2, 2, dtype=torch.bfloat16), 2).item() == 1


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_fourier_transforms_take_half_precision_in_powers_of_two():
    spectrum = torch.fft.rfft(on_gpu([1, 2, 3, 4], torch.float16))
    assert spectrum.dtype == torch.complex32
    assert spectrum.cfloat().tolist() == [10, -2 + 2j, -2]
    assert spectrum.sum().cfloat().item() == 6 + 2j
    assert torch.fft.irfft(spectrum).tolist() == [1, 2, 3, 4]
    with pytest.raises(RuntimeError, match="powers of two"):
        torch.fft.rfft(ones(6, dtype=torch.float16))


def test_lu_can_do_without_pivoting():
    _, lower, upper = torch.linalg.lu(on_gpu([[1.0, 2.0], [3.0, 4.0]]), pivot=False)
    assert (lower.tolist(), upper.tolist()) == ([[1, 0], [3, 1]], [[1, 2], [0, -2]])


def test_fp8_can_be_moved_about():
    x = on_gpu([1, 2, 3], E4M3)
    joined = torch.cat([x[on_gpu([2, 0])], torch.full((1,), 8, dtype=E4M3, device="cuda")])
    assert torch.where(on_gpu([True, False, True]), joined, x).float().tolist() == [3, 2, 8]
    assert x.scatter(0, on_gpu([1]), 4).gather(0, on_gpu([1, 0])).float().tolist() == [4, 1]


def test_ldexp_takes_integer_exponents():
    x = on_gpu([3.0]).requires_grad_()
    out = x.ldexp(on_gpu([4]))
    assert (out.item(), torch.autograd.grad(out, x)[0].item()) == (48, 16)


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch._cslt_compress(ones(64, 64, dtype=torch.float16)),
        lambda: ones(2, dtype=E4M3).sort(),
    ],
)
def test_what_only_a_real_gpu_may_have_is_unsupported(call):
    with pytest.raises(Unsupported):
        call()


# Integers.


@pytest.mark.parametrize(
    ("divide", "want"),
    [
        (torch.floor_divide, -4),
        (torch.Tensor.floor_divide_, -4),
        (lambda a, b: torch.div(a, b, rounding_mode="trunc"), -3),
        (lambda a, b: torch.remainder(a, b, out=torch.empty_like(a)), 1),
        (lambda a, b: -7 % b, 1),
        (torch.fmod, -1),
    ],
)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_integer_division_by_zero_spoils_only_its_own_element(divide, want, dtype):
    got = divide(on_gpu([-7, -7], dtype), on_gpu([2, 0], dtype))
    assert (got[0].item(), got.dtype) == (want, dtype)


def test_integers_are_divided_by_the_number_zero():
    assert (on_gpu([5], torch.int32) % 0).tolist() == [-1]
    assert torch.div(on_gpu([5]), 0, rounding_mode=None).tolist() == [math.inf]


def test_casts_to_integers_saturate():
    floats = on_gpu([1e30, -1e30, math.inf, -2.5, math.nan])
    assert floats.int().tolist() == [2**31 - 1, -(2**31), 2**31 - 1, -2, 0]
    assert floats[:4].long().tolist() == [2**63 - 1, -(2**63), 2**63 - 1, -2]


def test_int8_products_are_exact_and_have_cudas_sizes():
    a, b = ones(24, 64, dtype=torch.int8) * 127, ones(8, 64, dtype=torch.int8).T * -128
    assert torch._int_mm(a, b).unique().tolist() == [127 * -128 * 64]
    with pytest.raises(RuntimeError, match="greater than 16"):
        torch._int_mm(a[:16], b)
    with pytest.raises(RuntimeError, match="multiple of 8"):
        torch._int_mm(a, b[:, :4])


# Half precision.


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows", [1, 5])
def test_half_products_accumulate_in_float32(dtype, rows):
    a, b = ones(rows, 8192, dtype=dtype), ones(3, 8192, dtype=dtype).T
    for product in (a @ b, a @ b.contiguous(), a[None] @ b[None], a @ b[:, 0], a[0] @ b[:, 0]):
        assert product.float().unique().tolist() == [8192]


@pytest.mark.parametrize("dtype", HALVES)
def test_half_products_take_out_dtype(dtype):
    a, b, bias = ones(2, 2049, dtype=dtype), ones(2049, 2, dtype=dtype), ones(2, 2)
    assert torch.mm(a, b, torch.float32)[0, 0].item() == 2049
    assert torch.bmm(a[None], b[None], torch.float32)[0, 0, 0].item() == 2049
    assert torch.addmm(bias, a, b, torch.float32, beta=2)[0, 0].item() == 2051
    out = ones(0)
    torch.baddbmm(bias[None], a[None], b[None], torch.float32, alpha=2, out=out)
    assert out[0, 0, 0].item() == 4099
    with pytest.raises(RuntimeError, match="out_dtype"):
        torch.mm(a, b, torch.float64)


def test_a_half_product_keeps_no_copy_of_its_weight():
    weight, x = ones(512, 512, dtype=torch.float16), ones(4, 512, dtype=torch.float16)
    before, graph = torch.cuda.memory_allocated(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = F.linear(x, weight)
    weight.fill_(2)
    graph.replay()
    assert y[0, 0].item() == 1024
    assert torch.cuda.memory_allocated() - before < weight.nbytes / 8


def test_grouped_products_need_aligned_matrices():
    a, b = ones(9, 16, dtype=torch.bfloat16), ones(2, 16, 8, dtype=torch.bfloat16)
    b[1] = 2
    offsets = on_gpu([3, 8], torch.int32)
    assert torch._grouped_mm(a[:8], b, offsets)[:, 0].tolist() == [16] * 3 + [32] * 5
    with pytest.raises(RuntimeError, match="aligned to 16 bytes"):
        torch._grouped_mm(a.flatten()[1:129].view(8, 16), b, offsets)


ROUNDED_ONCE = {
    "log_softmax": lambda x, y: x.log_softmax(-1),
    "add with alpha": lambda x, y: torch.add(x, y, alpha=-0.999),
    "sub_ with alpha": lambda x, y: x.clone().sub_(y, alpha=0.3),
    "add a number": lambda x, y: x + 0.3,
    "add a number on the host": lambda x, y: x + torch.tensor(0.3),
    "subtract from a number": lambda x, y: 0.3 - x,
    "times a number": lambda x, y: x * 0.3,
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=0.3),
    "lerp": lambda x, y: x.lerp(y, 0.3),
    "cumsum": lambda x, y: x.cumsum(-1),
    "rsqrt": lambda x, y: x.abs().rsqrt(),
    "prod": lambda x, y: x[:, :5].prod(-1),
    "norm": lambda x, y: x.norm(dim=-1),
    "layer_norm": lambda x, y: F.layer_norm(x, [61], y[0], y[1]),
    "rms_norm": lambda x, y: F.rms_norm(x, [61], y[0], 1e-5),
    "nll_loss": lambda x, y: F.nll_loss(x.abs(), torch.arange(40, device=x.device)),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("call", ROUNDED_ONCE.values(), ids=ROUNDED_ONCE)
def test_half_precision_is_rounded_once(call, dtype):
    x, y = randn(40, 61, dtype=dtype), randn(40, 61, dtype=dtype)
    got, want = call(x, y).cpu(), call(x.cpu().double(), y.cpu().double()).to(dtype)
    assert got.dtype == dtype
    assert (got != want).float().mean() < 0.02  # float32 rounds too.


def test_widening_changes_no_results_dtype():
    x = ones(4, dtype=torch.float16)
    assert x.prod(dtype=torch.float32).dtype == torch.float32
    assert x.prod(dtype=torch.float16).dtype == torch.float16
    assert torch.add(x, ones(4), alpha=2).dtype == torch.float32
    assert torch.add(x[0], ones(1)[0], alpha=2).dtype == torch.float32
    with pytest.raises(RuntimeError, match="dtype"):
        ones(4, 4, dtype=torch.float16) @ ones(4, 4)


@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
def test_softmax_goes_from_half_to_float_and_back(softmax):
    x, grad = randn(3, 7, dtype=torch.float16).requires_grad_(), randn(3, 7)
    wide = x.detach().cpu().float().requires_grad_()
    got, want = softmax(x, -1, dtype=torch.float32), softmax(wide, -1)
    assert_close(got, want)
    got.backward(grad)
    want.backward(grad.cpu())
    assert_close(x.grad, wide.grad.half())


def test_norms_keep_their_statistics_in_float32():
    x = randn(4, 3, dtype=torch.bfloat16)
    _, mean, _ = torch.native_layer_norm(x, [3], None, None, 0)
    assert_close(mean, x.cpu().float().mean(1, keepdim=True))
    _, mean, _ = torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)
    assert_close(mean, x.cpu().float().mean(0))


# Devices.


@pytest.mark.parametrize(
    "call",
    [
        lambda x, number: x + torch.ones(4),
        lambda x, number: x + x.to("cuda:1"),
        lambda x, number: number.add_(x[0]),
        lambda x, number: torch.stack([x[0], number]),
        lambda x, number: torch.cat([x, number[None]]),
        lambda x, number: x.index_select(0, number.long()),
        lambda x, number: x.gather(0, number.long()),
        lambda x, number: torch.addmm(number, x[:, None], x[None]),
        lambda x, number: torch._scaled_mm(*fp8_pair(), number, number),
    ],
)
def test_mixed_devices_raise(call):
    with pytest.raises(RuntimeError, match="same device"):
        call(ones(4), torch.tensor(1.0))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, number: x * number,
        lambda x, number: number - x,
        lambda x, number: x < number,
        lambda x, number: x.maximum(number),
        lambda x, number: x.clamp(min=number),
        lambda x, number: x.lerp(x + 1, number),
        lambda x, number: torch.where(x > 0, number, x),
        lambda x, number: x.masked_fill(x > 0, number),
        lambda x, number: x.fill_(number),
        lambda x, number: x[torch.tensor([1, 0])],
        lambda x, number: x.index_put_((torch.tensor([1]),), number),
    ],
)
def test_numbers_and_indices_may_be_on_the_host(call):
    x, number = randn(4), torch.tensor(0.5)
    want = call(x.cpu(), number)
    assert_close(call(x, number), want)


# Scaled products.


def fp8_pair(rows=16, depth=32, columns=16, dtypes=(E4M3, E4M3)):
    return randn(rows, depth, dtype=dtypes[0]), randn(columns, depth, dtype=dtypes[1]).T


def scales(*shape):
    return torch.rand(shape, device="cuda") + 0.5


def assert_scaled_product(got, a, scale_a, b, scale_b, bias=0):
    """Each scale is spread over its block."""

    def spread(matrix, scale):
        matrix, scale = matrix.cpu().double(), scale.cpu().double()
        block = torch.ones(len(matrix) // len(scale), matrix.size(1) // scale.size(1))
        return matrix * torch.kron(scale.contiguous(), block)

    want = spread(a, scale_a) @ spread(b, scale_b) + bias
    assert_close(got.double(), want, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize(
    "make_scales",
    [
        lambda: (scales(1, 1), scales(1, 1)),
        lambda: (scales(256, 1), scales(1, 384)),
        lambda: (scales(4, 256).T, scales(3, 4).T),
        lambda: (scales(4, 256).T, scales(4, 384)),
        lambda: (scales(2, 4), scales(4, 384)),
    ],
    ids=["tensor", "rows", "1x128 by 128x128", "1x128 by 1x128", "128x128 by 1x128"],
)
def test_scaled_mm_applies_each_kind_of_scale(make_scales):
    (a, b), (scale_a, scale_b) = fp8_pair(256, 512, 384), make_scales()
    bias = randn(384, dtype=torch.bfloat16)
    got = torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=torch.bfloat16)
    assert_scaled_product(got, a, scale_a, b, scale_b, bias.cpu())


def test_scaled_mm_v2_takes_padded_block_scales():
    (a, b), scale_a, scale_b = fp8_pair(16, 256, 256), scales(2, 16).T, scales(2, 4).T
    kinds = F.ScalingType
    got = F.scaled_mm(a, b, scale_a, kinds.BlockWise1x128, scale_b, kinds.BlockWise128x128)
    assert_scaled_product(got, a, scale_a, b, scale_b[:2])


def swizzled(scale):
    """By the offsets in cuBLAS's manual."""
    rows, columns = scale.shape
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    tile = row // 128 * (columns // 4) + column // 4
    offsets = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    result = torch.empty(scale.numel(), dtype=torch.uint8)
    result[offsets] = scale.cpu().view(torch.uint8)
    return result.view(scale.dtype).cuda()


def test_blackwell_takes_mxfp8():
    def multiply():
        a, b = fp8_pair(256, 256, 128)
        scale_a, scale_b = ((scales(n, 8) ** 4).to(torch.float8_e8m0fnu) for n in (256, 128))
        got = torch._scaled_mm(a, b, swizzled(scale_a), swizzled(scale_b), out_dtype=torch.float32)
        assert_scaled_product(got, a, scale_a, b, scale_b.T)

    with emulate("b200"):
        multiply()
    with pytest.raises(RuntimeError, match="blocks of 16 or 32"):
        multiply()


def test_blackwell_takes_nvfp4():
    with emulate("b200"):
        # 0xA7 is 6 and then -1. 0x13 is 1.5 and then 0.5.
        a, b = (on_gpu([[byte] * 32] * 128, torch.uint8) for byte in (0xA7, 0x13))
        a, b = a.view(torch.float4_e2m1fn_x2), b.view(torch.float4_e2m1fn_x2).T
        scale = [ones(512, dtype=E4M3), on_gpu([2.0])]
        recipe = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
        swizzle = [F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE]
        got = F.scaled_mm(a, b, scale, recipe, scale, recipe, swizzle, swizzle)
        assert got.float().unique().tolist() == [32 * (6 * 1.5 - 0.5) * 4]


@pytest.mark.parametrize(
    ("make_matrices", "message"),
    [
        (lambda: [each.contiguous() for each in fp8_pair()], "row-major and column-major"),
        (lambda: [fp8_pair()[0].T.contiguous().T, fp8_pair()[1]], "row-major and column-major"),
        (lambda: fp8_pair(depth=24), "divisible by 16"),
        (lambda: fp8_pair(columns=8), "divisible by 16"),
        (lambda: [fp8_pair(depth=40)[0][:, :32], fp8_pair()[1]], "16 bytes"),
        (lambda: fp8_pair(dtypes=(E5M2, E5M2)), "two Float8_e5m2"),
        (lambda: fp8_pair(dtypes=(torch.float16, E4M3)), "Float8"),
    ],
)
def test_scaled_mm_refuses_what_cublas_refuses(make_matrices, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        torch._scaled_mm(*make_matrices(), scales(1), scales(1), out_dtype=torch.bfloat16)


def test_a_product_is_computed_in_the_dtype_of_its_out():
    a, b = (ones(16, 16) * 100).to(E4M3), ones(16, 16).to(E4M3).T
    out = ones(16, 16, dtype=torch.bfloat16)
    torch._scaled_mm(a, b, ones(1), ones(1), out=out)
    assert out.unique().tolist() == [96 * 16]  # Past fp8's 448. In fp8, 100 is 96.
    with pytest.raises(RuntimeError, match="out_dtype must match"):
        torch._scaled_mm(a, b, ones(1), ones(1), out_dtype=torch.float32, out=out)
    with pytest.raises(RuntimeError, match="out_dtype must"):
        torch.mm(out, out, out_dtype=torch.float32, out=out.clone())
    wide = ones(16, 16)
    torch.addmm(ones(16), a.half(), b.half(), out_dtype=torch.float32, beta=2, out=wide)
    assert wide.unique().tolist() == [96 * 16 + 2]


def test_scaled_mm_refuses_row_major_block_scales():
    with pytest.raises(RuntimeError, match="Invalid scaling"):
        torch._scaled_mm(*fp8_pair(16, 512, 128), scales(16, 4), scales(1, 4).T)


@pytest.mark.parametrize(
    ("name", "dtype", "runs"),
    [
        ("a100", E4M3, False),
        ("h100", torch.float8_e4m3fnuz, False),
        ("mi300x", E4M3, False),
        ("mi300x", torch.float8_e4m3fnuz, True),
    ],
)
def test_each_gpu_has_its_own_fp8(name, dtype, runs):
    with emulate(name):
        a = ones(16, 16, dtype=dtype)
        if runs:
            assert torch._scaled_mm(a, a.T, ones(1), ones(1))[0, 0].item() == 16
        else:
            with pytest.raises(RuntimeError, match=r"only supported|fp8 dtypes"):
                torch._scaled_mm(a, a.T, ones(1), ones(1))


# Training.


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, need_weights=False)


MODULES = {
    "Linear": lambda: nn.Linear(16, 4),
    "Conv1d": lambda: nn.Conv1d(6, 6, 3, groups=6),
    "ConvTranspose2d": lambda: nn.ConvTranspose2d(3, 2, 3),
    "BatchNorm1d": lambda: nn.BatchNorm1d(6),
    "InstanceNorm1d": lambda: nn.InstanceNorm1d(6, affine=True),
    "GroupNorm": lambda: nn.GroupNorm(2, 6),
    "LayerNorm": lambda: nn.LayerNorm(16),
    "RMSNorm": lambda: nn.RMSNorm(16, 1e-5),
    "LSTM": lambda: nn.LSTM(16, 8, 2, bidirectional=True),
    "LSTM with no bias": lambda: nn.LSTM(16, 8, bias=False),
    "GRU": lambda: nn.GRU(16, 8, 2),
    "MultiheadAttention": lambda: SelfAttention(16, 2),
    "TransformerEncoderLayer": lambda: nn.TransformerEncoderLayer(16, 2, 8, 0, batch_first=True),
}


def results_of(module, x):
    """The output, every gradient, and the output again once it is no longer training."""

    def forward():
        out = module(x)
        return out[0] if isinstance(out, tuple) else out

    out = forward()
    weights = torch.linspace(-1, 1, out.numel()).view(out.shape).to(out)
    grads = torch.autograd.grad(out, [x.requires_grad_(), *module.parameters()], weights)
    module.eval()
    with torch.no_grad():
        return [each.cpu().float() for each in (out, *grads, forward())]


@pytest.mark.sampled(9)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 2e-2)])
@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
def test_modules_give_the_cpus_results_and_gradients(make, dtype, tolerance):
    module, x = make(), torch.randn(3, 6, 16).to(dtype).float().requires_grad_()
    on_device = copy.deepcopy(module).to("cuda", dtype)
    got = results_of(on_device, x.detach().to("cuda", dtype).requires_grad_())
    assert_close(got, results_of(module, x), rtol=tolerance, atol=tolerance)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("how", ["foreach", "fused"])
@pytest.mark.parametrize(
    ("optimizer_class", "rate"), [(torch.optim.AdamW, 0.02), (torch.optim.SGD, 0.3)]
)
def test_a_model_learns_under_autocast(optimizer_class, rate, how, dtype):
    layers = nn.Embedding(8, 16), nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    model = nn.Sequential(*layers, nn.Flatten(), nn.BatchNorm1d(32), nn.Linear(32, 8)).cuda()
    optimizer = optimizer_class(model.parameters(), rate, **{how: True})
    scaler, tokens = torch.amp.GradScaler(init_scale=128), torch.randint(8, (16, 2), device="cuda")
    losses = []
    for _ in range(10):
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype):
            loss = F.cross_entropy(model(tokens), tokens[:, 0])
        scaler.scale(loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e4)
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2


def test_batch_norm_can_be_split_over_ranks():
    """The calls of SyncBatchNorm, with a sum in place of each collective."""
    whole, x, grad = nn.BatchNorm1d(3), torch.randn(5, 3, 4).requires_grad_(), torch.randn(5, 3, 4)
    want = whole(x)
    want.backward(grad)
    parts, grads = x.detach().cuda().split([2, 3]), grad.cuda().split([2, 3])
    weight, running, counts = ones(3), (ones(3) * 0, ones(3)), on_gpu([8, 12])
    each = torch.stack([torch.stack(torch.batch_norm_stats(part, 1e-5)) for part in parts], 1)
    stats = torch.batch_norm_gather_stats_with_counts(
        parts[0], *each, *running, 0.1, 1e-5, counts.float()
    )
    assert_close(running, (whole.running_mean, whole.running_var))
    assert_close(torch.batch_norm_elemt(parts[0], weight, None, *stats, 1e-5), want[:2])
    reduced = [
        torch.stack(torch.batch_norm_backward_reduce(*pair, *stats, weight, True, True, True))
        for pair in zip(grads, parts, strict=True)
    ]
    *sums, grad_weight, grad_bias = sum(reduced)
    assert_close((grad_weight, grad_bias), (whole.weight.grad, whole.bias.grad))
    got = torch.batch_norm_backward_elemt(grads[0], parts[0], *stats, weight, *sums, counts.int())
    assert_close(got, x.grad[:2])


def test_dropouts_gradient_has_its_mask():
    x = ones(1000).requires_grad_()
    out = F.dropout(x, 0.75)
    out.sum().backward()
    assert out.unique().tolist() == [0, 4]
    assert torch.equal(x.grad, out)


def test_a_gradient_that_is_all_zeros_needs_no_memory():
    x = randn(3).requires_grad_()
    (x.sgn() * x).sum().backward()
    assert torch.equal(x.grad, x.sgn())
