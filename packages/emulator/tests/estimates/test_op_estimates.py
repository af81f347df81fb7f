"""Estimates of torch's ops. What is expected comes from counting, and from the data sheets."""

import resource

import pytest
import torch
from torch.nn import functional

from opstrata.emulator import emulate

H100_BYTES_PER_US, H100_FLOPS_PER_US = 3.35e6, 989e6  # The peaks.


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def test_a_loss_over_gigabytes_and_its_backward_touch_little_memory(gpu):
    logits = empty(16384, 131072).requires_grad_()
    labels = torch.randint(131072, (16384,), device="cuda")
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    cost = gpu.estimate(lambda: functional.cross_entropy(logits, labels).backward())
    assert 4096 * (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults) < logits.nbytes / 10
    assert "aten::_log_softmax_backward_data" in [step.name for step in cost.steps]
    assert 6 * logits.nbytes <= cost.bytes < 10 * logits.nbytes
    assert cost.doubts == ()


@pytest.mark.parametrize(
    ("call", "passes"),
    [
        (lambda x: x + x, 2),
        (lambda x: x.mul_(2), 2),
        (lambda x: x.zero_(), 1),
        (lambda x: x.sum(), 1),
        (lambda x: x.float(), 3),
        (lambda x: x[:, :4096].sin(), 1),
        (lambda x: x[:, ::2].sin(), 1.5),
        (lambda x: x[0].expand_as(x).contiguous(), 1),
        (lambda x: x[torch.arange(4096, device="cuda")], 0.5),
        (lambda x: x.index_fill_(0, torch.arange(1, device="cuda"), 0), 0),
        (lambda x: x.index_fill_(0, torch.arange(8192, device="cuda"), 0), 0.5),
        (lambda x: x.index_put_((torch.arange(4096, device="cuda"),), x[0].clone()), 0.25),
        (lambda x: x.scatter_(1, x.new_zeros(16384, 1, dtype=torch.int64), 1.0), 0),
        (lambda x: x[torch.arange(0, device="cuda")], 0),
        (lambda x: x + x[0], 2),
        (lambda x: x.view(-1).t()[::2], 0),
    ],
)
def test_an_op_moves_the_sectors_that_it_touches(gpu, call, passes):
    x = empty(16384, 8192)
    cost = gpu.estimate(lambda: call(x))
    assert cost.bytes / x.nbytes == pytest.approx(passes, abs=0.01)
    assert cost.us >= cost.bytes / H100_BYTES_PER_US
    assert cost.doubts == ()


def test_a_plain_copy_takes_the_same_time_for_its_bytes_in_any_dtype():
    with emulate("b200") as gpu:  # Its memory is fast enough for instructions to show.
        wide = empty(2**26, dtype=torch.float32)
        narrow = wide.view(torch.uint8)
        assert gpu.estimate(narrow.clone).us == pytest.approx(gpu.estimate(wide.clone).us)
        assert gpu.estimate(narrow.char).us > 1.05 * gpu.estimate(narrow.clone).us


def test_a_step_finds_in_l2_what_the_one_before_left_there_if_that_is_small(gpu):
    for rows, passes in ((128, 1), (16384, 2)):
        x = empty(rows, 8192)
        assert gpu.estimate(lambda: x.sin().cos()).steps[1].bytes == passes * x.nbytes  # noqa: B023


def test_a_product_is_bound_by_memory_for_one_token_and_by_tensor_cores_for_many(gpu):
    weight = empty(8192, 8192)
    one, many = (gpu.estimate(lambda: empty(n, 8192) @ weight.t()) for n in (1, 8192))  # noqa: B023
    assert (one.bound, many.bound, many.flops) == ("memory", "tensor cores", 2 * 8192**3)
    assert 1.2 < many.us / (many.flops / H100_FLOPS_PER_US) < 1.6
    wide = weight.float()
    assert gpu.estimate(lambda: wide @ wide).us > 10 * many.us  # float32 has no tensor cores.


def test_a_convolution_has_the_flops_of_its_result(gpu):
    x, weight = empty(64, 512, 3, 3), empty(256, 512, 3, 3)
    assert gpu.estimate(lambda: functional.conv2d(x, weight)).flops == 2 * 64 * weight.numel()


def test_a_few_long_rows_do_not_fill_the_gpu(gpu):
    assert gpu.estimate(lambda: empty(2, 2**24).softmax(1)).bound == "too few programs"
    assert gpu.estimate(lambda: empty(2**20, 2).cumsum(0)).bound == "too few programs"


def test_a_foreach_op_is_one_step(gpu):
    tensors = [torch.ones(100, device="cuda") for _ in range(50)]
    (step,) = gpu.estimate(lambda: torch._foreach_add_(tensors, 1)).steps
    assert (step.name, step.bound, step.bytes) == ("aten::_foreach_add_", "launch", 50 * 800)
    assert tensors[-1].tolist() == [2] * 100


def test_many_steps_are_printed_as_their_sums_with_the_slowest_first(gpu):
    small, large = empty(8), empty(2**26)
    cost = gpu.estimate(lambda: [(small.cos(), large.sin()) for _ in range(20)])
    sines, cosines = (row.split() for row in str(cost).splitlines()[3:])
    assert sines[:5] == ["aten::sin", "x", "20", "memory", f"{20 * cost.steps[1].us:,.1f}"]
    assert cosines[:4] == ["aten::cos", "x", "20", "launch"]
    assert len(cost.steps) == 40


def test_an_op_may_refuse_true_values_but_not_made_up_ones(gpu):
    large, small = empty(2048, 1024), torch.full((4,), 2.0, device="cuda")
    gpu.estimate(lambda: torch._assert_async((large.abs() > 5).all()))
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        gpu.estimate(lambda: functional.binary_cross_entropy(small, small))


def test_a_tensor_that_the_call_keeps_is_true_or_else_nan(gpu):
    kept = []
    gpu.estimate(
        lambda: kept.extend(torch.ones(size, device="cuda") for size in (100, 2**21, 2**23))
    )
    assert kept[0].tolist() == [1] * 100
    assert [bool(each.isnan().all()) for each in kept[1:]] == [True, True]


def test_causal_attention_has_half_the_flops(gpu):
    q = empty(1, 32, 8192, 128)
    cost = gpu.estimate(lambda: functional.scaled_dot_product_attention(q, q, q, is_causal=True))
    assert (cost.flops, cost.bound) == (2 * 32 * 8192**2 * 128, "tensor cores")


def test_the_host_reads_true_values_of_small_work_and_is_told_of_made_up_ones(gpu):
    small, large, read = torch.ones(100, device="cuda"), empty(2**24), []
    cost = gpu.estimate(lambda: read.append((2 * small).sum().item()))
    assert (read, cost.bound, cost.doubts) == ([200], "host", ())
    assert "values that were made up" in gpu.estimate(lambda: large.sum().item()).doubts[0]


def test_a_large_write_in_place_leaves_the_tensor_alone(gpu):
    weights = torch.ones(2**21, device="cuda")
    gpu.estimate(lambda: weights.add_(1))
    assert weights.unique().tolist() == [1]


def test_an_op_with_no_model_and_work_on_two_streams_are_in_doubt(gpu):
    x, side = torch.eye(8, device="cuda"), torch.cuda.Stream()
    assert "only its bytes" in gpu.estimate(lambda: torch.fft.rfft(x)).doubts[0]

    def on_two_streams():
        side.wait_stream(torch.cuda.current_stream())
        x.sin()
        with torch.cuda.stream(side):
            x.cos()

    assert "another stream" in gpu.estimate(on_two_streams).doubts[0]


@pytest.mark.exhaustive
def test_what_a_compiler_does_on_the_gpu_is_not_counted(gpu):
    def backend(graph, inputs):
        with torch._guards.tracing(None):  # As Inductor makes its patterns of attention.
            torch.tensor(2.0, device="cuda")
        return graph

    x, compiled = empty(1024), torch.compile(lambda x: x.cos(), backend=backend)
    assert [step.name for step in gpu.estimate(lambda: compiled(x)).steps] == ["aten::cos"]


@pytest.mark.exhaustive
def test_a_compiled_function_is_estimated_by_inductors_kernel_even_at_its_first_call(gpu):
    x, compiled = empty(8192, 8192), torch.compile(lambda x: (x.sin() * x).softmax(-1))
    first, second = (gpu.estimate(lambda: compiled(x)) for _ in range(2))
    assert [step.name[:7] for step in second.steps] == ["triton_"]
    assert first.us == pytest.approx(second.us, rel=0.05)
    assert second.bytes == pytest.approx(2 * x.nbytes, rel=0.1)
