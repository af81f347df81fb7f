"""Ops that need a GPU, and the branches for a real one, for which the emulated GPU stands in."""

import contextlib

import pytest
import torch
from launchers import add, add_reference, randn

from opstrata.emulator import emulate
from opstrata.verify import _emulator, verify


@pytest.fixture
def as_if_real(monkeypatch):
    """The verifier gets none of the emulator's reports, unless it starts an emulation itself."""
    monkeypatch.setattr(_emulator, "is_real_gpu", lambda device: device.type == "cuda")
    monkeypatch.setattr(_emulator, "is_emulated_gpu", lambda device: False)
    monkeypatch.setattr(_emulator, "reporting", lambda *args, **probe: contextlib.nullcontext())
    with emulate("h100"):
        yield lambda function, **options: verify(
            function,
            example=(randn(4, 64).cuda(), randn(4, 64).cuda()),
            reference=add_reference,
            **options,
        )


def test_any_case_knows_that_triton_was_launched(as_if_real):
    assert "launched no Triton" not in as_if_real(add, case="plain").conclusion
    assert "launched no Triton" in as_if_real(add_reference, case="plain").conclusion
    report = as_if_real(lambda x, y: add(x, y, "int32"), case="overflow@x_dim0")
    assert report.assumes == ["int32_offsets"]


def test_guard_bands_stay_after_a_launch(as_if_real):
    calls = []

    def strays_later(x, y):
        out = add(x, y)
        calls.append(out)
        if len(calls) > 2 and out.storage_offset():
            out.as_strided((1,), (1,), out.storage_offset() + out.numel()).zero_()
        return out

    (failure,) = as_if_real(strays_later, case="state").failures
    assert "memory around its new tensor" in failure.message


@pytest.mark.parametrize(
    "case", ["host", "stream", "graph", "binaries@x_dim0", "float64", "example"]
)
def test_a_right_launcher_passes_each_check(as_if_real, case):
    report = as_if_real(add, case=case)
    assert (report.ok, report.hazards) == (True, []), report


def test_a_wait_for_the_gpu_is_found(as_if_real):
    report = as_if_real(lambda x, y: add(x, y, "waits"), case="host")
    assert [hazard.kind for hazard in report.hazards] == ["host sync"]


def double_into(out: torch.Tensor, x: torch.Tensor) -> None:
    out.copy_(add(x, x))


def doubled(x: torch.Tensor) -> torch.Tensor:
    assert x.is_cuda
    return add(x, x)


def with_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(2 * x.numpy())


def test_a_cuda_op_that_mutates_runs_in_inductors_code(monkeypatch):
    from torch._inductor import compile_fx

    graphs, own = [], compile_fx.compile_fx
    monkeypatch.setattr(compile_fx, "compile_fx", lambda *a, **k: graphs.append(a) or own(*a, **k))
    made = torch.library.custom_op(
        "on_a_gpu::double_into", double_into, mutates_args=["out"], device_types="cuda"
    )
    example = randn(4, 64), randn(4, 64)
    report = verify(made._opoverload, example=example, case="compiled")
    assert (report.ok, bool(graphs)) == (True, True), report


@pytest.mark.parametrize(("body", "ran_on"), [(doubled, "emulated as"), (with_numpy, "on cpu")])
def test_an_op_for_any_device_gets_a_gpus_tensors_if_it_takes_them(body, ran_on):
    made = torch.library.custom_op(f"on_a_gpu::{body.__name__}", body, mutates_args=())
    made.register_fake(lambda x: x.new_empty(x.shape))
    report = verify(made._opoverload, example=randn(4, 64), case="plain")
    assert (report.ok, report.results[0].ran_on.startswith(ran_on)) == (True, True), report
