"""The kernel under test, and the surroundings in which it runs."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch

from opstrata.core import Kernel
from opstrata.emulator import is_emulated
from opstrata.harness.nesting import Arguments, tensors_in, tensors_of
from opstrata.harness.tensors import copies_of
from opstrata.platforms import Platform, get_platform, use_platform
from opstrata.signatures import FormatSignature
from opstrata.verify import _emulator, _torch, _triton
from opstrata.verify._checks.errors import explained
from opstrata.verify._findings import Failed, Raised
from opstrata.verify._lending import Lending
from opstrata.verify._subject import Subject

T = TypeVar("T")

_STAND_INS = ("h100", "b200", "mi300x", "a100")
_FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_SLOW_PREPARATION = 0.5  # Seconds.


class Target:
    """One kernel on one device.

    Args:
        subject: What is verified.
        kernel: Which of its kernels, if it is an @op.
        device: The job's. On a CPU, an emulated GPU stands in if the kernel needs one.
        signature: The format that is tried, which decides the GPU that a CPU plays.
        kernel_threads: How many threads a kernel for the CPU gets.
        host_paths: The tensors that stay on the CPU even if `device` is a GPU.
        default_device: The caller's, if it is not the CPU. The verifier's own is always the CPU.

    Attributes:
        device: Where the kernel's tensors are. A stand-in is there only within `emulation()`.
        stand_in: The emulated GPU that stands in for the job's CPU, if one does.
        has_launched: Whether the kernel has launched a Triton kernel in any call so far.
        most_configs: The most that any of its autotuners has had to choose from, on the emulator.
        session: The emulator's record of the latest call, if it was emulated.
    """

    def __init__(
        self,
        subject: Subject,
        kernel: Kernel | None,
        device: torch.device,
        signature: FormatSignature | None = None,
        kernel_threads: int = 1,
        host_paths: Collection[str] = (),
        default_device: torch.device | None = None,
    ) -> None:
        self.subject, self.kernel = subject, kernel
        self.device, self.host_paths = device, host_paths
        self.has_launched = False
        self.most_configs = 0
        self.session: _emulator.Session | None = None
        self._threads, self._default_device = kernel_threads, default_device
        self._seconds_preparing = 0.0
        self._has_asked_for_device = False
        self.stand_in: Platform | None = None
        if device.type == "cpu":
            self.stand_in = _stand_in_for(subject, kernel, signature)
        if self.stand_in is not None:
            self.device = _emulator.GPU
        is_for_any_device = subject.op is None and not _is_only_for_cuda(subject.overload)
        self._may_be_for_cpu = self.stand_in is not None and is_for_any_device

    def wherever_it_runs(self, attempt: Callable[[], T]) -> T:
        """A function, or an op for any device, may be meant for the CPU, as with numpy.

        It moves there for good if it refuses a GPU's tensors, and takes the CPU's without
        launching anything.
        """
        try:
            result = attempt()
        except Failed as failure:
            if not self._may_be_for_cpu or self._is_from_code_for_gpu(failure):
                raise
            result = self._on_cpu(attempt, failure)
        self._may_be_for_cpu = False
        return result

    def _is_from_code_for_gpu(self, failure: Failed) -> bool:
        """A launcher whose path for GPUs is broken must not pass by its fallback for the CPU."""
        if self.has_launched or any(map(_triton.is_compile_error, _triton.causes(failure))):
            return True
        if failure.fault.raised is Raised.BY_A_LIBRARY:
            return self._has_asked_for_device
        return failure.fault.raised is not Raised.ON_PURPOSE

    def _on_cpu(self, attempt: Callable[[], T], on_gpu: Failed) -> T:
        gpu = self.stand_in, self.device
        self.stand_in, self.device = None, torch.device("cpu")
        try:
            result = attempt()
        except Failed as failure:
            if failure.fault.raised is None and not self.has_launched:
                self._may_be_for_cpu = False
                raise
        else:
            if not self.has_launched:
                return result
        self.stand_in, self.device = gpu
        raise on_gpu

    def emulation(self) -> AbstractContextManager[object]:
        """Within the block there is the stand-in, if it needs one. One that is up already stays."""
        if self.stand_in is None:
            return nullcontext()
        return _emulator.emulating_unless_up(self.stand_in)

    @contextmanager
    def with_multiprocessors(self, count: int) -> Iterator[None]:
        """Within the block, its emulated GPU has so many."""
        stand_in, smaller = self.stand_in, replace(self.platform, multiprocessors=count)
        self.stand_in = None if stand_in is None else smaller
        try:
            with _emulator.emulating(smaller, devices=torch.cuda.device_count()):
                yield
        finally:
            self.stand_in = stand_in

    @property
    def is_on_jobs_gpu(self) -> bool:
        """Whether it runs on a GPU that the user has, real or emulated, with its arithmetic."""
        return self.device.type == "cuda" and self.stand_in is None

    @property
    def is_for_gpu(self) -> bool:
        """Whether it is meant for a GPU, and not just able to run on one."""
        if self.kernel is not None:
            return self.kernel.platform is not None and "cpu" not in self.kernel.platform.kinds
        return self.subject.function is not None or _is_only_for_cuda(self.subject.overload)

    @property
    def platform(self) -> Platform:
        return self.stand_in or get_platform(self.device)

    @property
    def is_emulated(self) -> bool:
        if self.device.type == "cpu":
            return self.has_launched
        return self.stand_in is not None or _emulator.is_emulated_gpu(self.device)

    @property
    def ran_on(self) -> str:
        """As a report says it."""
        if self.stand_in is None and _emulator.is_emulated_gpu(self.device):
            return f"emulated as {self.platform.name}"
        if not self.is_emulated:
            return f"on {self.device}"
        how = "emulated" if self.has_launched else "on cpu"
        return how if self.stand_in is None else f"{how} as {self.stand_in.name}"

    def explained(self, error: Exception) -> Exception:
        return explained(error, has_no_gpu=self.stand_in is not None or is_emulated())

    def declines(self, arguments: Arguments, *, prepare: bool) -> str | None:
        """Why the kernel would not serve this call. With `prepare`, after any slow step."""
        kernel = self.kernel
        if kernel is None:
            return None
        if kernel.when is None:
            return kernel.rejects(arguments, self.platform)
        with torch.no_grad(), self.surroundings(arguments):
            reason = kernel.rejects(arguments, get_platform(self.device))
            if reason is None or kernel.prepare is None:
                return reason
            if not prepare and self._seconds_preparing > _SLOW_PREPARATION:
                return "would need another slow prepare()"
            start = time.perf_counter()
            self.subject.call(kernel.prepare, arguments)
            self._seconds_preparing += time.perf_counter() - start
            return kernel.rejects(arguments, get_platform(self.device))

    def may_serve(self, arguments: Arguments) -> bool:
        """For planning, where neither a slow step nor an error is welcome."""
        if self.kernel is None or self.kernel.prepare is not None:
            return True
        try:
            return self.declines(self._on_device(arguments), prepare=False) is None
        except Exception:
            return True

    def _on_device(self, arguments: Arguments) -> Arguments:
        """A `when` may ask where its tensors are."""
        if self.device.type == "cpu" or self.kernel is None or self.kernel.when is None:
            return arguments
        return copies_of(arguments, self.device)

    def run(self, arguments: Arguments) -> Any:
        """The kernel's own result, before an op has copied or mended anything."""
        with making_tensors_on(self._default_device):
            return self._call(arguments)

    def _call(self, arguments: Arguments) -> Any:
        subject = self.subject
        if subject.function is not None:
            return subject.call(subject.function, arguments)
        if self.kernel is None or subject.op is None:
            return _torch.call_under_modes(subject.overload, dict(arguments))
        if self.kernel.name == "reference":  # It may return views, which the op then copies.
            with subject.op.use("reference"):
                return subject.op(**arguments)
        return subject.call(self.kernel.function, arguments)

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Within the block, calling the op itself runs this kernel."""
        with ExitStack() as stack:
            if self.stand_in is not None:
                stack.enter_context(use_platform(self.stand_in))
            if self.subject.op is not None and self.kernel is not None:
                stack.enter_context(self.subject.op.use(self.kernel.name))
            yield

    @contextmanager
    def surroundings(self, arguments: Arguments | None, **probe: Any) -> Iterator[None]:
        """Within the block the kernel runs as on its GPU.

        On the emulator it may touch `arguments` only at their own elements, and write only those
        that it declares. `probe` holds the emulator's other settings.
        """
        tensors = None if arguments is None else tensors_of(arguments)
        writable = [path for path in tensors or () if self.subject.writes(path)]
        is_native = self.stand_in is None and not self.has_launched
        if self.device.type == "cpu" or self.stand_in is not None:
            # Products are exact here. A hazard says where a GPU's would not be.
            probe = {"config": 0, "has_exact_dots": True, **probe}
            tensors = tensors or {}
        with ExitStack() as stack:
            stack.enter_context(threads(self._threads if is_native else 1))
            if self.stand_in is not None:
                stack.enter_context(use_platform(self.stand_in))
                lending = Lending()
                lending.leave_on_host(tensors_in(tensors))
                probe["reaches_host"] = lending.is_lent
            start = _emulator.on_host if self.device.type == "cpu" else _emulator.reporting
            emulation = start(tensors, writable=writable, **probe)
            self.session = session = stack.enter_context(emulation)
            if self.stand_in is not None:
                stack.enter_context(lending)
            launches = []
            # Only until it has launched, since a hook keeps a launch from being replayed.
            if _emulator.is_real_gpu(self.device) and not self.has_launched:
                launches = stack.enter_context(_triton.launches_on_gpu())
            try:
                yield
            finally:
                self.has_launched |= bool(launches)
                if self.stand_in is not None:
                    self._has_asked_for_device |= lending.was_asked_for_device
                if session is not None and session.gpu.launches:
                    self.has_launched = True
                    self.most_configs = max([self.most_configs, *(n for _, n in session.configs)])


@contextmanager
def threads(count: int) -> Iterator[int]:
    """Within the block torch has so many threads. Gives how many it had before."""
    before = torch.get_num_threads()
    if count != before:
        torch.set_num_threads(count)
    try:
        yield before
    finally:
        if count != before:
            torch.set_num_threads(before)


def making_tensors_on(device: torch.device | str | None) -> AbstractContextManager[object]:
    """Sets the default device, unless that would change nothing: it slows each call of torch."""
    if device is None or torch.get_default_device().type == torch.device(device).type == "cpu":
        return nullcontext()
    return torch.device(device)


def _named(name: str) -> Platform:
    with use_platform(name) as platform:
        return platform


def usual_gpu() -> Platform:
    """The one that is emulated already, or else an H100."""
    return get_platform("cuda") if is_emulated() else _named(_STAND_INS[0])


def _stand_in_for(
    subject: Subject, kernel: Kernel | None, signature: FormatSignature | None
) -> Platform | None:
    if kernel is None:
        if _is_only_for_cuda(subject.overload):
            return usual_gpu()
        if subject.function is None and not _is_for_any_device(subject.overload):
            return None
        return usual_gpu() if _emulator.can_emulate() else None  # Plain torch code needs none.
    need = kernel.platform
    if need is None or "cpu" in need.kinds:
        return None
    names = list(_STAND_INS)
    if any(each.storage_dtype in _FNUZ for each in (signature or {}).values()):
        names.insert(0, "mi300x")
    for platform in map(_named, names):
        if need.rejects(platform) is None:
            return platform
    return Platform(need.kinds[0], arch=need.min_arch or need.max_arch, features=need.features)


def _is_only_for_cuda(overload: Any) -> bool:
    if overload is None or overload.namespace == "aten":
        return False
    runs_here = _torch.has_kernel(overload, "CPU") or _is_for_any_device(overload)
    return _torch.has_kernel(overload, "CUDA") and not runs_here


def _is_for_any_device(overload: Any) -> bool:
    """As a `custom_op` is that names no `device_types`."""
    keys = ("CompositeExplicitAutograd", "CompositeImplicitAutograd")
    return overload.namespace != "aten" and any(_torch.has_kernel(overload, key) for key in keys)
