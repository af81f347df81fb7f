"""What lies around a launch is Triton's own: the autotuner, hooks, errors and the real compiler."""

import pytest
import torch
import triton
import triton.language as tl

from opstrata.emulator import KernelFault, emulate
from opstrata.emulator._runtime.session import OverBudget
from opstrata.emulator.internal import on_host


@triton.jit
def square(x, out, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)
    a = tl.load(x + at)
    tl.store(out + at, tl.dot(a, a + 1))


def squared(size, kernel=square, **options):
    x = torch.ones(size, size, dtype=torch.float16, device="cuda")
    return kernel[(1,)](x, torch.empty_like(x), **options)


def test_a_compile_error_is_tritons_own():
    @triton.jit
    def kernel():
        tl.arange(0, 3)

    with emulate(), pytest.raises(triton.CompilationError, match="power of 2"):
        kernel[(1,)]()


def test_a_gpu_without_fp8_refuses_it():
    with emulate("a100"), pytest.raises(triton.CompilationError, match="fp8e4nv"):  # noqa: PT012
        x = torch.zeros(32, 32, device="cuda").to(torch.float8_e4m3fn)
        square[(1,)](x, x, 32)


@pytest.mark.parametrize(
    ("name", "stage", "instruction"), [("h100", "ptx", "wgmma"), ("mi300x", "amdgcn", "v_mfma")]
)
def test_assembly_registers_and_shared_memory_come_from_the_real_compiler(name, stage, instruction):
    with emulate(name):
        compiled = squared(64, N=64)
        assert isinstance(compiled, triton.compiler.CompiledKernel)
        assert "tt.dot" in compiled.asm["ttir"]
        assert "real" not in vars(compiled)
        assert instruction in compiled.asm[stage]
        assert 16 < compiled.n_regs < 256
        assert compiled.metadata.shared >= 64 * 64 * 2


def test_too_many_threads_are_refused():
    with emulate("a100"), pytest.raises(triton.OutOfResources, match="threads"):
        squared(16, N=16, num_warps=64)


def tuned_counter(**options):
    @triton.autotune([triton.Config({"STEP": 1}), triton.Config({"STEP": 10})], key=[], **options)
    @triton.jit
    def kernel(out, STEP: tl.constexpr):
        tl.store(out, tl.load(out) + STEP)

    return kernel


def test_the_autotuner_tries_each_config_once_so_a_missing_restore_shows():
    kernel = tuned_counter()
    with emulate() as gpu:
        out = torch.zeros(1, device="cuda")
        kernel[(1,)](out)
        assert out.item() == 12
        kernel[(1,)](out)
    assert len(gpu.launches) == 4
    assert kernel.cache == {}


def test_a_warmed_up_kernel_launches_directly_and_hooks_see_it():
    names = []

    def hook(metadata):
        names.append(metadata.get()["name"])

    with emulate():
        x = torch.ones(16, 16, dtype=torch.float16, device="cuda")
        out = torch.empty_like(x)
        compiled = square.warmup(torch.float16, torch.float16, 16, grid=(1,))
        triton.knobs.runtime.launch_enter_hook.add(hook)
        compiled[(1, 1, 1)](x, triton.reinterpret(out.view(torch.int16), tl.float16), 16)
        triton.knobs.runtime.launch_enter_hook.remove(hook)
        assert (out[0, 0], names) == (32, ["square"])
    with pytest.raises(RuntimeError, match="block that has ended"):
        compiled[(1, 1, 1)](x, out, 16, stream=0)


@triton.jit
def copy_rows(x, out, x_stride, N: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, N)
    tl.store(out + row * N + at, tl.load(x + row * x_stride + at))


def test_a_probe_can_choose_each_config_and_remembers_none():
    kernel, out = tuned_counter(restore_value=["out"]), torch.zeros(2)
    for config in (0, 1):
        with on_host(config=config):
            kernel[(1,)](out[config:])
    assert out.tolist() == [1, 10]


def test_a_probe_holds_any_view_of_an_argument_to_what_was_declared():
    x = torch.ones(4, 16)[:, :7]
    with pytest.raises(KernelFault, match="offset 7 is outside x"), on_host({"x": x}):
        copy_rows[(4,)](x.as_strided((64,), (1,)), torch.empty(4, 8), 16, 8)
    with pytest.raises(KernelFault, match="must not change"), on_host({"x": x}, writable=()):
        copy_rows[(1,)](x, x, 16, 4)


def test_bytes_that_another_program_loaded_are_requested_but_not_moved():
    with on_host(counts_bytes=True) as session:
        copy_rows[(4,)](torch.ones(8), torch.empty(4, 8), 0, 8)
    assert (session.bytes_moved, session.bytes_requested) == (32 + 128, 128 + 128)


def test_a_grid_over_the_budget_never_starts():
    out = torch.zeros(4, 8)
    with on_host(budget=3), pytest.raises(OverBudget):
        copy_rows[(4,)](torch.ones(4, 8), out, 8, 8)
    assert not out.any()
