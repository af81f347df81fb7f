"""The device itself: its dispatch key, its generators, its driver, and its life in a process."""

import io
import subprocess

import pytest
import torch
import triton.testing

from opstrata.emulator import Unsupported, emulate


@pytest.mark.parametrize("is_before_the_block", [False, True])
@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_kernel_for_the_cuda_key_runs_forward_and_backward(is_before_the_block):
    library = torch.library.Library("aten", "IMPL")
    if is_before_the_block:
        library.impl("cosh", lambda x: x + 7, "CUDA")
    try:
        with emulate():
            if not is_before_the_block:
                library.impl("cosh", lambda x: x + 7, "CUDA")
            x = torch.zeros(1, device="cuda", requires_grad=True)
            x.sinh().backward()
            assert (x.detach().cosh().item(), x.grad.item(), x.cpu().cosh().item()) == (7, 7, 1)
    finally:
        library._destroy()
    with emulate():
        assert torch.zeros(1, device="cuda").cosh().item() == 1


def test_a_custom_op_for_the_cpu_alone_is_refused(gpu):
    @torch.library.custom_op("emulated::only_on_cpu", mutates_args=(), device_types="cpu")
    def only_on_cpu(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    with pytest.raises(NotImplementedError, match="'CUDA' backend"):
        only_on_cpu(torch.ones(1, device="cuda"))


def test_a_dispatch_mode_sees_the_gpus_ops_and_not_the_cpus_below_them(gpu):
    seen = []

    class Noting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((func, args[0].device.type))
            return func(*args, **(kwargs or {}))

    x = torch.ones(8, 8, device="cuda", dtype=torch.float16)
    with Noting():
        x @ x
    assert seen == [(torch.ops.aten.mm.default, "cuda")]


def test_a_generators_state_is_its_seed_and_its_offset(gpu):
    generator = torch.Generator("cuda").manual_seed(5)
    assert generator.get_state().view(torch.int64).tolist() == [5, 0]
    first, second = (torch.rand(3, device="cuda", generator=generator) for _ in range(2))
    offset = generator.get_offset()
    assert (offset > 0, offset % 4, torch.equal(first, second)) == (True, 0, False)
    generator.set_offset(offset // 2)
    assert torch.equal(torch.rand(3, device="cuda", generator=generator.clone_state()), second)
    assert generator.get_offset() == offset // 2
    with pytest.raises(RuntimeError, match="multiple of 4"):
        generator.set_offset(1)
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type"):
        torch.rand(1, generator=generator)


def test_a_seed_from_before_the_block_holds_and_dropout_spares_the_hosts_generator():
    masks = []
    for _ in range(2):
        torch.manual_seed(11)
        on_host = torch.get_rng_state()
        with emulate():
            assert torch.cuda.initial_seed() == 11
            masks.append(torch.nn.functional.dropout(torch.ones(64, device="cuda")).tolist())
        assert torch.equal(torch.get_rng_state(), on_host)
    assert masks[0] == masks[1]


def test_cuda_is_counted_without_being_started():
    with emulate(devices=3):
        assert (torch.cuda.device_count(), torch.backends.cuda.is_built()) == (3, True)
        assert not torch.cuda.is_initialized()
        torch.ones(1, device="cuda")
        assert torch.cuda.is_initialized()


def test_streams_are_torchs_own_kind(gpu):
    side, x = torch.cuda.Stream(1), torch.ones(1, device="cuda:1")
    x.record_stream(side)
    with side:
        assert torch.cuda.current_stream() == side
        assert torch.accelerator.current_stream().stream_id == side.cuda_stream
    torch.cuda.current_stream().wait_event(side.record_event())
    assert (torch.cuda.current_device(), torch.cuda.current_stream(1).cuda_stream) == (0, 0)


def test_a_copy_to_the_host_that_does_not_wait_is_pinned(gpu):
    x = torch.ones(2, device="cuda")
    assert (x.to("cpu", non_blocking=True).is_pinned(), x.cpu().is_pinned()) == (True, False)


@pytest.mark.parametrize(
    ("name", "drivers_name", "terabytes_a_second"),
    [("a100", "NVIDIA A100-SXM4-80GB", 2.04), ("h100", "NVIDIA H100 80GB HBM3", 3.35)],
)
def test_the_gpu_has_its_drivers_name_and_clocks(name, drivers_name, terabytes_a_second):
    with emulate(name, devices=2):
        assert torch.cuda.get_device_name() == drivers_name
        assert triton.testing.get_dram_gbps() == pytest.approx(1000 * terabytes_a_second, rel=0.01)
        query = ["nvidia-smi", "--query-gpu=index,name,memory.total", "--format=csv", "-i", "1"]
        assert subprocess.check_output(query, text=True).splitlines() == [
            "index, name, memory.total [MiB]",
            f"1, {drivers_name}, 81920 MiB",
        ]
        assert triton.testing.nvsmi(["clocks.max.sm"]) == [torch.cuda.clock_rate()]


def test_a_sparse_tensor_is_unsupported(gpu):
    with pytest.raises(Unsupported, match="sparse"):
        torch.eye(2, device="cuda").to_sparse()


@pytest.mark.skipif(torch.cuda.is_available(), reason="beside a real GPU such a tensor is emptied")
def test_a_tensor_outlives_its_block_and_serves_in_the_next():
    with emulate(devices=2):
        x = torch.arange(3.0, device="cuda:1")
    assert (str(x.device), (x * 2).cpu().tolist(), x.sum().item()) == ("cuda:1", [0, 2, 4], 3)
    assert "cuda:1" in repr(x)
    torch.save(x, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu").tolist() == [0, 1, 2]
    with pytest.raises((AssertionError, RuntimeError), match=r"not compiled with CUDA|no GPU here"):
        torch.ones(1, device="cuda")
    with emulate(devices=2):
        assert (x + torch.ones(3, device="cuda:1")).tolist() == [1, 2, 3]
    with emulate(devices=1), pytest.raises(RuntimeError, match="invalid device ordinal"):
        x + 1


@pytest.mark.exhaustive
def test_it_starts_late_and_beside_a_real_gpu_puts_everything_back(write, python):
    write(
        "script.py",
        """
        import pytest, torch, kernels
        from opstrata.emulator import emulate
        from opstrata.emulator._torch import install

        def kernels_for_cuda():
            return torch._C._dispatch_dump("aten::add.Tensor")

        torch.ones(1, requires_grad=True).sum().backward()
        torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1))
        before = kernels_for_cuda()
        install.has_real_gpu = lambda: True
        for _ in range(2):
            with emulate():
                x = torch.ones(8, device="cuda", requires_grad=True)
                torch.compile(lambda x: x.square().sum())(x).backward()
                assert (x.grad.tolist(), kernels.summed(8)) == ([2] * 8, 8)
                assert kernels_for_cuda() != before
            assert kernels_for_cuda() == before
            with pytest.raises(RuntimeError, match="block has ended"):
                x.data_ptr()
        """,
    )
    status, output = python("script.py")
    assert status == 0, output


def test_a_jiterators_kernel_is_built_for_the_host_unless_it_needs_cuda(gpu):
    from torch.cuda.jiterator import _create_jit_fn

    code = "template <typename T> T shifted(T x, T y, T by) { return x * y + by; }"
    x = torch.arange(3, device="cuda")
    found = _create_jit_fn(code, by=0.5)(x.half(), x[:, None])
    assert (found.dtype, found[2].tolist()) == (torch.float16, [0.5, 2.5, 4.5])
    with pytest.raises(Unsupported, match="jiterator"):
        _create_jit_fn("template <typename T> T lane(T x) { return threadIdx.x; }")(x)
