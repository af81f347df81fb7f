"""The kernel under test, and the surroundings in which it runs."""

import contextlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from opstrata.bench import _emulator
from opstrata.bench._verify import _torch
from opstrata.bench._verify._subject import Subject
from opstrata.bench._verify._tensors import Arguments
from opstrata.core import Kernel
from opstrata.emulator import Hazard
from opstrata.platforms import Platform, get_platform, use_platform
from opstrata.signatures import FormatSignature

_STAND_INS = ("h100", "b200", "mi300x", "a100")
_FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


class Target:
    """`kernel` is None for a bare overload. `stand_in` is the GPU that the CPU plays, if any."""

    def __init__(
        self,
        subject: Subject,
        kernel: Kernel | None,
        device: torch.device,
        signature: FormatSignature | None,
        kernel_threads: int,
    ) -> None:
        self.subject, self.kernel, self.device = subject, kernel, device
        self.emulated = False  # Whether a Triton launch has been seen on the CPU.
        self.hazards: list[Hazard] = []  # Of the latest call.
        self._seconds_preparing = 0.0
        self._threads = kernel_threads
        self._key: str | None = None
        self.stand_in: Platform | None = None
        if device.type == "cpu" and kernel is not None:
            self.stand_in = _stand_in(kernel, signature)
        elif device.type == "cpu" and _only_for_cuda(subject.overload):
            self._key = "CUDA"
            with use_platform(_STAND_INS[0]) as platform:
                self.stand_in = platform

    def declines(self, arguments: Arguments, *, prepare: bool) -> str | None:
        kernel = self.kernel
        if kernel is None:
            return None
        with torch.no_grad(), self.surroundings(arguments):
            reason = kernel.rejects(arguments, get_platform(self.device))
            if reason is not None and kernel.prepare is not None:
                if not prepare and self._seconds_preparing > 0.5:
                    return "would need another slow prepare()"
                start = time.perf_counter()
                self.subject.call(kernel.prepare, arguments)
                self._seconds_preparing += time.perf_counter() - start
                reason = kernel.rejects(arguments, get_platform(self.device))
        return reason

    def may_serve(self, arguments: Arguments) -> bool:
        """For planning, where neither a slow step nor an error is welcome."""
        try:
            slow = self.kernel is not None and self.kernel.prepare is not None
            return slow or self.declines(arguments, prepare=False) is None
        except Exception:
            return True

    def run(self, arguments: Arguments) -> Any:
        """The kernel's own result, before the op has copied or mended anything."""
        op = self.subject.op
        if self.kernel is None or op is None:
            return _torch.call_under_modes(self.subject.overload, dict(arguments), self._key)
        if self.kernel.name == "reference":  # It may return views, which the op then copies.
            with op.use("reference"):
                return op(**arguments)
        return self.subject.call(self.kernel.function, arguments)

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Within the block, calling the op itself runs this kernel."""
        with contextlib.ExitStack() as stack:
            if self.stand_in is not None:
                stack.enter_context(use_platform(self.stand_in))
            if self.subject.op is not None and self.kernel is not None:
                stack.enter_context(self.subject.op.use(self.kernel.name))
            yield

    @contextmanager
    def surroundings(self, arguments: Arguments | None, **options: Any) -> Iterator[None]:
        """`options` are the emulator's.

        Its products are exact here: the verdict has no room for tf32, which is a kernel's choice.
        """
        if self.device.type != "cpu" or not _emulator.HAS_TRITON:
            played = use_platform(self.stand_in) if self.stand_in else contextlib.nullcontext()
            with played, threads(self._threads), _emulator.reporting(**options) as emulated:
                self.hazards = emulated.gpu.hazards if emulated else []
                yield
            return
        native = self.stand_in is None and not self.emulated
        with (
            threads(self._threads if native else 1),
            _emulator.probing(
                arguments,
                writable=self.subject.mutated,
                platform=self.stand_in,
                has_exact_dots=True,
                **options,
            ) as session,
        ):
            try:
                yield
            finally:
                self.emulated |= bool(session.gpu.launches)
                self.hazards = session.gpu.hazards


@contextmanager
def threads(count: int) -> Iterator[int]:
    """Yields how many torch had before."""
    before = torch.get_num_threads()
    if count != before:
        torch.set_num_threads(count)
    try:
        yield before
    finally:
        if count != before:
            torch.set_num_threads(before)


def _stand_in(kernel: Kernel, signature: FormatSignature | None) -> Platform | None:
    need = kernel.platform
    if need is None or "cpu" in need.kinds:
        return None
    amd_first = any(each.storage_dtype in _FNUZ for each in (signature or {}).values())
    for name in ("mi300x",) * amd_first + _STAND_INS:
        with use_platform(name) as platform:
            if need.rejects(platform) is None:
                return platform
    return Platform(need.kinds[0], arch=need.min_arch, features=need.features)


def _only_for_cuda(overload: Any) -> bool:
    anywhere = ("CPU", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
    runs_here = any(_torch.has_kernel(overload, key) for key in anywhere)
    return overload.namespace != "aten" and _torch.has_kernel(overload, "CUDA") and not runs_here
