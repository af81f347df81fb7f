"""torch sees a GPU: where tensors are, and what it refuses."""

import copy
import io
import threading

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from opstrata.emulator import Kind, Unsupported, emulate
from opstrata.platforms import get_platform

pytestmark = pytest.mark.usefixtures("gpu")

GPU, SECOND, HOST = torch.device("cuda", 0), torch.device("cuda", 1), torch.device("cpu")


@triton.jit
def scale_kernel(x, out, factor, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), tl.load(x + tl.arange(0, N)) * factor)


def scale(x, factor):
    assert x.is_cuda
    out = torch.empty(x.shape, device=x.device)
    scale_kernel[(1,)](x.contiguous(), out, factor, x.numel())
    return out


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return scale(x, 3.0), scale(x, 5.0)

    @staticmethod
    def backward(ctx, first, second):
        return scale(first, 3.0) + scale(second, 5.0)


def saved_and_loaded(x, **options):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    ("make", "device"),
    [
        (lambda x: x.T[1:].sin() + torch.tensor(2.0), SECOND),
        (lambda x: x.new_zeros(2), SECOND),
        (lambda x: x.max(0).indices, SECOND),
        (lambda x: x[torch.tensor([0])], SECOND),
        (lambda x: x.half().type(torch.float32), SECOND),
        (lambda x: torch.ones(2).to(x), SECOND),
        (lambda x: torch.ones(2).type_as(x), SECOND),
        (lambda x: torch.as_tensor(x, dtype=torch.int8), SECOND),
        (lambda x: copy.deepcopy(torch.nn.Parameter(x)), SECOND),
        (lambda x: torch.vmap(lambda row: row + torch.ones(2, device=row.device))(x), SECOND),
        (saved_and_loaded, SECOND),
        (lambda x: saved_and_loaded(x.cpu(), map_location="cuda"), GPU),
        (lambda x: x.to("cuda"), GPU),
        (lambda x: x.to(device=0, dtype=torch.int8), GPU),
        (lambda x: torch.tensor([1.0], device=0), GPU),
        (lambda x: torch.nn.LayerNorm(2).cuda().bias, GPU),
        (lambda x: torch.nn.Linear(2, 2, device="cuda")(x.cuda(0)), GPU),
        (lambda x: x.cpu(), HOST),
        (lambda x: saved_and_loaded(x, map_location="cpu"), HOST),
        (lambda x: torch.zeros_like(x, device="cpu"), HOST),
        (lambda x: torch.zeros(2, 2).copy_(x), HOST),
        (lambda x: torch.tensor([x.sum(), x.sum()]), HOST),
        (lambda x: torch.arange(x.sum().long()), HOST),
        (lambda x: torch.ones(4).view(x.sum().long()), HOST),
        (lambda x: torch.nested.nested_tensor([x, x], layout=torch.jagged).sin().values(), SECOND),
        (lambda x: torch.from_dlpack(x.cuda()), GPU),
        pytest.param(
            lambda x: torch.jit.trace(torch.nn.ReLU(), x.cpu())(x),
            SECOND,
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="no TorchScript"),
        ),
        (lambda x: x.to("meta"), torch.device("meta")),
    ],
)
def test_a_result_is_where_torch_would_put_it(make, device):
    result = make(torch.ones(2, 2, device="cuda:1"))
    assert (result.device, result.is_cuda) == (device, device.type == "cuda")
    assert result.get_device() == (-1 if device.index is None else device.index)


def test_moving_a_tensor_copies_it_and_leaving_it_does_not():
    host = torch.zeros(2)
    for moved in (host.cuda(), torch.as_tensor(host.numpy(), device="cuda")):
        assert moved.add_(1).cpu().add_(1).tolist() == [2, 2]
        assert (host.tolist(), moved.tolist(), host.device) == ([0, 0], [1, 1], HOST)
        assert moved.cuda() is moved.to(GPU) is moved
    assert repr(moved) == "tensor([1., 1.], device='cuda:0')"


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: x + torch.ones(2), RuntimeError, "cuda:0 and cpu"),
        (lambda x: torch.cat([x, x.cuda(1)]), RuntimeError, "cuda:0 and cuda:1"),
        (lambda x: torch.ones(2)[x.long()], RuntimeError, "indices should be"),
        (lambda x: x.numpy(), TypeError, "Use Tensor.cpu"),
        (lambda x: x.to("cuda:2"), RuntimeError, "invalid device ordinal"),
        (lambda x: x.normal_(generator=torch.Generator()), RuntimeError, "Expected a 'cuda'"),
        (lambda x: scale_kernel[(1,)](x, x.cpu(), 2.0, 2), ValueError, r"\(at 1\).*cpu tensor"),
    ],
)
def test_what_a_gpu_refuses_is_refused(call, error, words):
    with pytest.raises(error, match=words):
        call(torch.ones(2, device="cuda"))


def test_a_kernel_reaches_pinned_memory():
    pinned = torch.zeros(2, pin_memory=True)
    scale_kernel[(1,)](torch.ones(2).pin_memory(), pinned, 2.0, 2)
    torch.cuda.synchronize()
    assert (pinned.tolist(), pinned.device, pinned.is_pinned()) == ([2, 2], HOST, True)
    assert not pinned.clone().is_pinned()


def test_a_launch_on_another_gpu_than_its_tensors_is_a_hazard(gpu):
    x = torch.ones(2, device="cuda:1")
    with torch.cuda.device(x.device):
        scale(x, 2.0)
    assert gpu.hazards == []
    torch.cuda.synchronize(x.device)
    scale(x, 2.0)
    assert [(hazard.kind, hazard.tensor) for hazard in gpu.hazards] == [(Kind.WRONG_DEVICE, "x")]
    assert [launch.device for launch in gpu.launches] == [1, 0]


@pytest.mark.parametrize("start", [HOST, GPU], ids=str)
@pytest.mark.parametrize("recomputes", [False, True])
def test_a_backward_pass_launches_kernels_and_leaves_gradients_beside_their_tensors(
    start, recomputes
):
    def function(x):
        first, _ = Scale.apply(x.cuda())  # The unused one gets zeros, which torch makes in C++.
        return first[1:].square()

    torch.cuda.init()  # A checkpoint refuses to be the first to use the GPU.
    x = torch.ones(4, device=start, requires_grad=True)
    y = checkpoint(function, x * 2, use_reentrant=False) if recomputes else function(x * 2)
    y.cpu().sum().backward()
    assert (x.grad.tolist(), x.grad.device) == ([0, 72, 72, 72], start)


def test_a_model_trains():
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
    optimizer, x = (
        torch.optim.AdamW(model.cuda().parameters(), 0.05),
        torch.randn(16, 4, device="cuda"),
    )
    losses = []
    for _ in range(30):
        losses.append((model(x) - x[:, :1]).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 4


def test_the_default_device_applies_and_ends_with_the_block():
    with emulate():
        torch.set_default_device("cuda")
        assert torch.randn(2, generator=torch.Generator("cuda")).device == GPU
        assert torch.as_tensor([1]).device == torch.get_default_device() == GPU
        assert torch.ones(2, device="cpu").device == HOST
        with torch.device("cuda:0"):
            assert torch.nn.Linear(2, 2).weight.is_cuda
    assert torch.ones(2).device == HOST


def test_each_gpu_has_a_generator_of_its_own():
    torch.manual_seed(1)
    expected = torch.rand(3), torch.rand(3, device="cuda")
    torch.manual_seed(1)
    torch.rand(5, device="cuda:1")
    state, drawn = torch.cuda.get_rng_state(), torch.empty(3, device="cuda").uniform_()
    assert torch.equal(drawn, expected[1])
    assert torch.equal(torch.rand(3), expected[0])
    assert not torch.equal(torch.rand(3, device="cuda"), drawn)
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(3, device="cuda"), drawn)
    generator = torch.Generator(device="cuda").manual_seed(1)
    assert (isinstance(generator, torch.Generator), generator.device.type) == (True, "cuda")


def test_autocast_follows_cudas_lists_and_spares_the_host():
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        assert ((x @ x).dtype, (x @ x).softmax(0).dtype) == (torch.bfloat16, torch.float32)
        assert (x.cpu() @ x.cpu()).dtype == torch.float32
    with torch.autocast("cpu"):
        assert (x @ x).dtype == torch.float32


@pytest.mark.parametrize("inference", [False, True])
def test_a_custom_op_runs_its_cuda_kernel(inference):
    @torch.library.custom_op("emulated::where", mutates_args=(), device_types="cuda")
    def where(x: Tensor) -> Tensor:
        return scale(x, 2.0)

    where.register_kernel("cpu")(lambda x: x * 3)
    with torch.inference_mode(inference):
        assert torch.ops.emulated.where(torch.ones(2, device="cuda")).tolist() == [2, 2]
        assert where(torch.ones(2)).tolist() == [3, 3]


def test_a_custom_ops_backward_may_be_a_custom_op():
    @torch.library.custom_op("emulated::twice", mutates_args=())
    def twice(x: Tensor) -> Tensor:
        return scale(x, 2.0)

    twice.register_autograd(lambda ctx, gradient: twice(gradient))
    x = torch.ones(2, device="cuda", requires_grad=True)
    twice(x).sum().backward()
    assert (x.grad.tolist(), x.grad.device) == ([2, 2], GPU)


def test_opcheck_and_export_take_the_gpus_tensors():
    @torch.library.custom_op("emulated::checked", mutates_args=(), device_types="cuda")
    def checked(x: Tensor) -> Tensor:
        return scale(x, 2.0)

    checked.register_fake(lambda x: torch.empty(x.shape, device=x.device))
    x = torch.ones(2, device="cuda")
    assert set(torch.library.opcheck(checked, (x,)).values()) == {"SUCCESS"}
    model = torch.nn.Linear(2, 2).cuda()
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


def test_what_needs_a_real_driver_is_unsupported():
    with pytest.raises(Unsupported, match="real GPU"):
        torch.cuda.utilization()


def test_a_subclasss_own_code_sees_the_gpu():
    class Doubling(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.neg:
                return scale(args[0].as_subclass(Tensor), 2.0)
            return super().__torch_function__(func, types, args, kwargs)

    x = torch.ones(2, device="cuda").as_subclass(Doubling)
    assert (torch.neg(x).tolist(), (x + x).device) == ([2, 2], GPU)


def test_a_new_thread_sees_the_gpu_and_has_its_own_current_device():
    found = []
    torch.cuda.set_device(1)
    thread = threading.Thread(target=lambda: found.append(scale(torch.ones(2, device="cuda"), 2.0)))
    thread.start()
    thread.join()
    assert (found[0].device, torch.ones(1, device="cuda").device) == (GPU, SECOND)


def test_libraries_learn_of_the_gpu_in_each_of_the_usual_ways():
    import pynvml

    assert (torch.cuda.is_available(), torch.cuda.device_count()) == (True, 2)
    assert torch.cuda.get_device_capability() == (9, 0)
    assert torch.cuda.get_device_properties(1).multi_processor_count == 132
    assert (torch.accelerator.current_accelerator().type, torch.accelerator.device_count()) == (
        "cuda",
        2,
    )
    assert torch.get_device_module() is torch.cuda
    assert (get_platform().name, get_platform("cpu").kind) == ("NVIDIA H100", "cpu")
    pynvml.nvmlInit()
    assert pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(1)) == "NVIDIA H100 80GB HBM3"
    with pytest.raises(pynvml.NVMLError_NotSupported):
        pynvml.nvmlDeviceGetPowerUsage(None)
    with emulate("mi300x"):
        assert (torch.version.cuda, bool(torch.version.hip)) == (None, True)
        assert torch.cuda.get_device_properties().gcnArchName.startswith("gfx942")
        assert triton.runtime.driver.active.get_current_target().warp_size == 64
    assert triton.runtime.driver.active.get_current_target().arch == 90


def test_memory_is_counted_and_is_released_with_its_tensor():
    torch.cuda.init()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    x = scale(torch.ones(1024, device="cuda"), 2.0)
    assert torch.cuda.memory_allocated() - before == 4096
    del x
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (
        before,
        before + 8192,
    )
