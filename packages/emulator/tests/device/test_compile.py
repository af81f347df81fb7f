"""torch.compile and torch.export see a GPU, and what Inductor generates runs and is checked."""

import os

import pytest
import torch
import triton
import triton.language as tl
from torch._dynamo.utils import counters
from torch._subclasses.fake_tensor import FakeTensorMode

from opstrata.emulator import KernelFault, Kind, emulate

pytestmark = pytest.mark.sampled(4)


@triton.jit
def double_kernel(x, out, n, BLOCK: tl.constexpr, MASKED: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n if MASKED else at >= 0
    tl.store(out + at, 2 * tl.load(x + at, inside, other=0), inside)


def double(x, masked=True):
    out = torch.empty_like(x)
    double_kernel[(triton.cdiv(x.numel(), 16),)](x, out, x.numel(), 16, masked)
    return out


def kernels_of(gpu):
    names = [launch.kernel for launch in gpu.launches]
    gpu.launches.clear()
    return names


def are_inductors(names):
    return bool(names) and all(name.startswith("triton_") for name in names)


def gated_norm(x, weight):
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
    return torch.nn.functional.silu(x @ weight).softmax(-1)


def test_generated_kernels_run_forward_and_backward_at_any_size(gpu):
    compiled = torch.compile(gated_norm, dynamic=True, fullgraph=True)
    weight = torch.randn(24, 40, requires_grad=True)
    graphs = counters["stats"]["unique_graphs"]
    for rows in (3, 70):
        x, upstream = torch.randn(rows, 24, requires_grad=True), torch.randn(rows, 40)
        expected = gated_norm(x, weight)
        found = compiled(x.cuda(), weight.cuda())
        assert are_inductors(kernels_of(gpu))
        gradients = torch.autograd.grad(found, (x, weight), upstream.cuda())
        assert are_inductors(kernels_of(gpu))
        torch.testing.assert_close(found.cpu(), expected)
        torch.testing.assert_close(gradients, torch.autograd.grad(expected, (x, weight), upstream))
    assert (counters["stats"]["unique_graphs"] - graphs, gpu.hazards) == (1, [])


def test_a_users_kernel_is_checked_inside_a_compiled_graph(gpu, fault_of):
    x = torch.ones(20, device="cuda")
    compiled = torch.compile(lambda x, masked: double(x + 1, masked).relu(), fullgraph=True)
    assert compiled(x, True).tolist() == [4] * 20
    assert "double_kernel" in kernels_of(gpu)
    fault = fault_of(compiled, x, False)
    assert (fault.kind, fault.kernel) == (Kind.OUT_OF_BOUNDS, "double_kernel")


def test_an_index_out_of_range_trips_inductors_own_assertion(fault_of):
    compiled = torch.compile(lambda table, ids: table[ids] * 2)
    table = torch.arange(4.0, device="cuda")
    assert compiled(table, torch.tensor([3, -4], device="cuda")).tolist() == [6, 0]
    assert fault_of(compiled, table, torch.tensor([1, 4], device="cuda")).kind == Kind.ASSERTION


def test_compiled_dropout_follows_the_gpus_seed(gpu):
    compiled = torch.compile(lambda x: torch.nn.functional.dropout(x, 0.25))
    x, draws = torch.ones(4096, device="cuda"), []
    for seed in (1, 1, 2):
        torch.cuda.manual_seed(seed)
        draws.append(compiled(x))
    assert (torch.equal(draws[0], draws[1]), torch.equal(draws[0], draws[2])) == (True, False)
    assert (draws[0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)


def test_reduce_overhead_replays_a_training_step_from_cuda_graphs(gpu, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(g) or replay(g))
    compiled = torch.compile(gated_norm, mode="reduce-overhead")
    weight = torch.randn(8, 8, device="cuda", requires_grad=True)
    for _ in range(4):
        x = torch.randn(4, 8, device="cuda")
        (expected,) = torch.autograd.grad(gated_norm(x, weight)[:, 0].sum(), weight)
        (found,) = torch.autograd.grad(compiled(x, weight)[:, 0].sum(), weight)
        torch.testing.assert_close(found, expected)
        del found
    assert (len(set(replays)), len(replays)) == (2, 6)


def test_reduce_overhead_branches_and_refuses_a_result_that_was_overwritten(gpu):
    first = torch.compile(lambda x: x * 2, mode="reduce-overhead")
    branches = [
        torch.compile(lambda y: y + 1, mode="reduce-overhead"),
        torch.compile(lambda y: y * y, mode="reduce-overhead"),
    ]
    for step, branch in enumerate([0, 0, 0, 1, 1, 0, 1]):
        torch.compiler.cudagraph_mark_step_begin()
        y = first(torch.full((4,), float(step), device="cuda"))
        z = branches[branch](y)
        assert (y[0].item(), z[0].item()) == (2 * step, [2 * step + 1, 4 * step**2][branch])

    stale = torch.compile(lambda x: x - 1, mode="reduce-overhead")
    torch.compiler.cudagraph_mark_step_begin()
    old = stale(torch.ones(4, device="cuda"))
    torch.compiler.cudagraph_mark_step_begin()
    stale(torch.ones(4, device="cuda"))
    with pytest.raises(RuntimeError, match="overwritten by a subsequent run"):
        old + 1


def test_max_autotune_runs_and_checks_a_matrix_template(gpu):
    a, b = (torch.randn(32, 32, device="cuda", dtype=torch.float16) for _ in range(2))
    options = {
        "max_autotune": True,
        "max_autotune_gemm_backends": "TRITON",
        "test_configs.max_mm_configs": 1,
    }
    found = torch.compile(lambda a, b: (a @ b).relu(), options=options)(a, b)
    torch.testing.assert_close(found, (a @ b).relu())
    assert kernels_of(gpu)[-1].startswith("triton_tem_")


class ByDevice(torch.nn.Module):
    def forward(self, x):
        return x + torch.ones(2, device=x.device) if x.is_cuda else -x


def test_every_tracer_takes_the_gpus_branch(gpu):
    x = torch.ones(2, device="cuda")
    with FakeTensorMode():
        assert torch.empty(2, device="cuda").device == x.device
    with torch._dynamo.config.patch(enable_aot_compile=True):
        ahead = torch.compile(ByDevice().forward, fullgraph=True).aot_compile(((x,), {}))
    exported = torch.export.export(ByDevice(), (x,)).module()
    assert exported(x).tolist() == ahead(ByDevice(), x).tolist() == [2, 2]


def test_a_graph_break_is_refused_under_fullgraph(gpu):
    def broken(x):
        torch._dynamo.graph_break()
        return x + 1

    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(broken, fullgraph=True)(torch.ones(2, device="cuda"))


def test_streams_and_questions_about_the_gpu_can_be_traced(gpu):
    def on_a_side_stream(x):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x * torch.cuda.get_device_capability()[0]
        torch.cuda.current_stream().wait_stream(side)
        return y

    compiled = torch.compile(on_a_side_stream, backend="eager", fullgraph=True)
    assert compiled(torch.ones(1, device="cuda")).item() == 9


def test_code_that_was_compiled_for_one_gpu_is_not_used_for_another():
    compiled = torch.compile(lambda x: x.sin() * torch.cuda.get_device_capability()[1])
    for name, minor in (("h100", 0), ("mi300x", 4), ("h100", 0)):
        with emulate(name) as gpu:
            x = torch.ones(2, device="cuda")
            torch.testing.assert_close(compiled(x), x.sin() * minor)
            assert are_inductors(kernels_of(gpu))


def test_code_that_was_compiled_outside_the_block_stays():
    graphs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(0) or graph)
    compiled(torch.ones(2))
    with emulate():
        torch.compile(lambda x: x + 2, backend="eager")(torch.ones(2, device="cuda"))
    compiled(torch.ones(2))
    assert len(graphs) == 1


def test_nothing_that_is_built_can_be_found_by_a_real_gpu(tmp_path, monkeypatch):
    from torch._dynamo.package import SystemInfo
    from torch._inductor import codecache

    def keys():
        return codecache.torch_key(), codecache.CacheBase.get_system()["hash"]

    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    outside = keys()
    with emulate():
        torch.compile(lambda x: x.cos() + 3)(torch.ones(2, device="cuda"))
        inside, system = keys(), SystemInfo.current()
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]
    assert (os.environ["TORCHINDUCTOR_CACHE_DIR"], keys()) == (str(tmp_path), outside)
    assert not set(inside) & set(outside)
    with pytest.raises(RuntimeError, match="different PyTorch version"):
        system.check_compatibility(SystemInfo.current())


def test_a_swallowed_fault_in_generated_code_still_fails_the_block():
    with pytest.raises(KernelFault), emulate():  # noqa: PT012
        table, ids = torch.ones(2, device="cuda"), torch.tensor([2], device="cuda")
        with pytest.raises(RuntimeError):
            torch.compile(lambda table, ids: table[ids] - 1)(table, ids)
