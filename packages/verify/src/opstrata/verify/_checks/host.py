"""Check a launcher's host code: where it makes tensors and launches, and whether it waits."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import torch

from opstrata.emulator import KernelFault, Unsupported
from opstrata.emulator import Kind as EmulatorKind
from opstrata.harness.errors import in_a_line
from opstrata.harness.nesting import Arguments, map_tensors, tensors_in
from opstrata.harness.tensors import copy_of
from opstrata.verify import _emulator
from opstrata.verify._checks.call import KernelCall, Outcome
from opstrata.verify._checks.errors import from_hazard, place_of
from opstrata.verify._checks.target import usual_gpu
from opstrata.verify._checks.trial import Trial
from opstrata.verify._findings import Failed, Fault, Invalid, Kind
from opstrata.verify._inputs.case import Case
from opstrata.verify._lending import Lending, on_device

_SECOND_GPU = torch.device("cuda", 1)


def check_host_code(trial: Trial, case: Case, call: KernelCall, outcome: Outcome) -> None:
    target = trial.target
    values, _ = trial.expect(case)
    if _emulator.is_real_gpu(target.device):
        call.refill(values)
        _look_for_sync(trial, call.arguments)
        return
    if not target.is_emulated or not _emulator.HAS_TRITON:
        raise Invalid("it is no kernel for a GPU")
    platform = target.platform if target.platform.kind != "cpu" else usual_gpu()
    with _emulator.emulating(platform, devices=2):
        if _runs_on_second_gpu(trial, values):
            with _on_second_gpu(trial, values) as (_, arguments), torch.cuda.device(_SECOND_GPU):
                _look_for_sync(trial, arguments)
            _look_for_wrong_device(trial, values)


@contextmanager
def _on_second_gpu(
    trial: Trial, values: Arguments
) -> Iterator[tuple[_emulator.Session, Arguments]]:
    """The arguments on cuda:1 of two emulated GPUs, of which cuda:0 is the current one."""
    host_paths, lending = trial.target.host_paths, Lending(device=1)
    probe = _emulator.reporting(budget=trial.budget, config=0, reaches_host=lending.is_lent)
    copies = map_tensors(
        lambda path, t: copy_of(t, device="cpu" if path in host_paths else _SECOND_GPU), values
    )
    lending.leave_on_host(tensors_in(copies))
    with torch.no_grad(), probe as session, lending:
        assert session is not None
        yield session, on_device(copies, _SECOND_GPU)


def _runs_on_second_gpu(trial: Trial, values: Arguments) -> bool:
    """With that one current. A kernel that was given the CPU's tensors meets a GPU only here."""
    target = trial.target
    try:
        with _on_second_gpu(trial, values) as (_, arguments), torch.cuda.device(_SECOND_GPU):
            target.run(arguments)
    except Exception as error:
        outcome = target.explained(error)
        if not isinstance(outcome, Failed):
            raise outcome from error
        if not target.has_launched and (target.kernel is None or not target.is_for_gpu):
            return False  # It may be meant for a CPU.
        message = f"with its tensors on cuda:1, {outcome.fault.message}"
        raise Failed(Fault(Kind.WRONG_DEVICE, message, outcome.fault.place)) from error
    return True


def _look_for_sync(trial: Trial, arguments: Arguments) -> None:
    """The call has just run without an error, so any now is the wait's."""
    try:
        with torch.no_grad(), _refusing_to_wait():
            trial.target.run(arguments)
    except Exception as error:
        place = place_of(error)
        message = "the host waits for the GPU, which stalls both and rules out a CUDA graph"
        trial.observed.hazards.append(Fault(Kind.HOST_SYNC, _at(message, place), place))
        trial.has_host_sync = True


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """torch's debug mode leaves out an explicit `synchronize`."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise RuntimeError("called a synchronizing CUDA operation")

    mode = torch.cuda.get_sync_debug_mode()
    with (
        warnings.catch_warnings(),
        mock.patch.object(torch.cuda, "synchronize", refuse),
        mock.patch.object(torch.accelerator, "synchronize", refuse),
    ):
        warnings.simplefilter("ignore")  # That the debug mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


def _look_for_wrong_device(trial: Trial, values: Arguments) -> None:
    """Triton launches on the current GPU, wherever the tensors are."""
    hazards = trial.observed.hazards
    # The block would raise again, at its end, what is caught within it.
    with suppress(KernelFault, Unsupported), _on_second_gpu(trial, values) as (session, arguments):
        try:
            returned = trial.target.run(arguments)
        except Exception as error:
            what, place = f"it raises {in_a_line(error)}", place_of(error)
        else:
            devices = {each.device for each in tensors_in(returned)}
            what, place = "it returns a tensor on cuda:0" if _emulator.GPU in devices else "", ""
        # Such a launch also races with its tensors' own streams, which says less.
        launches = [each for each in session.gpu.hazards if each.kind == EmulatorKind.WRONG_DEVICE]
        if launches:
            hazards.append(from_hazard(launches[0]))
        elif what:
            message = f"with its tensors on cuda:1 and cuda:0 current, {what}"
            hazards.append(Fault(Kind.WRONG_DEVICE, _at(message, place), place))


def _at(message: str, place: str) -> str:
    return f"{message} ({place})" if place else message
