"""What Triton calls, in place of the GPU driver, to launch an emulated kernel."""

import functools
import math
import operator
from typing import Any

from opstrata.emulator._analysis.barriers import BarrierCheck
from opstrata.emulator._analysis.cost.launch import BuiltKernel
from opstrata.emulator._base.findings import Hazard, Kind, Unsupported
from opstrata.emulator._engine.kernel import Kernel
from opstrata.emulator._lowering.target import Target
from opstrata.emulator._runtime.launching import PreparedLaunch
from opstrata.emulator._runtime.session import Launch, Session, current_session, unsupported
from opstrata.emulator._triton.arguments import Pointer, flatten
from opstrata.emulator._triton.descriptors import problem_with
from opstrata.emulator._triton.disassembly import disassembled
from opstrata.emulator._triton.later_stages import laid_out
from opstrata.emulator._triton.tuning import current_trial

_DESCRIPTOR_BYTES = 128


class Launcher:
    """For one `EmulatedKernel`, whose IR it lowers at the first launch."""

    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled
        self._facts = compiled.emulated_metadata
        self._is_dependent = bool(getattr(self._facts, "launch_pdl", False))

    @functools.cached_property
    def _kernel(self) -> Kernel:
        compiled, facts = self._compiled, self._facts
        if not compiled.kernel:
            raise Unsupported("the emulator cannot run Gluon, or other IR that has layouts")
        target = Target(
            facts.target.arch,
            compiled.triton.version,
            facts.num_warps,
            facts.enable_fp_fusion,
            getattr(facts, "enable_reflect_ftz", False),
        )
        return Kernel(
            compiled.name, compiled.kernel.decode(), target, compiled.triton.language_folder
        )

    @functools.cached_property
    def _barriers(self) -> BarrierCheck:
        compiled = self._compiled

        def with_layouts() -> str:
            if self._facts.has_descriptors:  # The GPU would use TMA, and not threads.
                return ""
            text = compiled.kernel.decode()
            return laid_out(compiled.triton, text, self._facts.target, compiled.options)

        return BarrierCheck(self._kernel, with_layouts)

    @functools.cached_property
    def _built(self) -> BuiltKernel:
        return BuiltKernel(self._kernel, disassembled(self._compiled.triton, self._compiled.real))

    def __call__(
        self,
        x: int,
        y: int,
        z: int,
        stream: int,
        function: Any,
        packed_metadata: Any,
        launch_metadata: Any,
        enter_hook: Any,
        exit_hook: Any,
        *arguments: Any,
    ) -> None:
        session = current_session()
        if session is None:
            raise RuntimeError(
                f"{self._compiled.name} was built in an emulate() block that has ended"
            )
        if session.compiles:
            self._compiled.require_fit(session.gpu.platform)
        grid = operator.index(x), operator.index(y), operator.index(z)
        self._ask_for_scratch(grid, stream)
        if enter_hook is not None:
            enter_hook(launch_metadata)
        try:
            self._launch(session, grid, stream, arguments)
        except Unsupported as reason:
            raise unsupported(f"{self._compiled.name}: {reason}") from None
        if exit_hook is not None:
            exit_hook(launch_metadata)

    def _ask_for_scratch(self, grid: tuple[int, int, int], stream: int) -> None:
        """A descriptor made in a kernel needs memory, so Triton raises if it has no allocator."""
        facts = self._facts
        size = _DESCRIPTOR_BYTES * facts.descriptors_made * facts.num_ctas
        if size and facts.target.backend == "cuda" and facts.target.arch >= 90:
            allocator = self._compiled.triton.module("runtime._allocation")._allocator.get()
            allocator(size * math.prod(grid), _DESCRIPTOR_BYTES, stream)

    def _launch(
        self, session: Session, grid: tuple[int, int, int], stream: int, arguments: tuple[Any, ...]
    ) -> None:
        kernel, barriers, runtime = self._kernel, self._barriers, session.runtime
        flat = flatten(session, self._compiled.src.signature, arguments)
        if len(flat) != len(kernel.parameters):
            raise Unsupported("the emulator cannot match the arguments to this Triton's IR")
        pointers = [each for each in flat if isinstance(each, Pointer)]
        parameters = [each.view if isinstance(each, Pointer) else each for each in flat]
        launch = Launch(kernel.name, grid, runtime.current_device if runtime else 0)
        _check_devices(session, launch, pointers)
        if kernel.target.is_nvidia_from(90):
            _check_descriptors(session, launch, pointers)
        pinned = [each.block for each in pointers if each.block and each.block.device is None]
        prepared = PreparedLaunch(
            kernel,
            barriers,
            lambda: self._built,
            launch,
            parameters,
            stream or 0,
            self._is_dependent,
            pinned,
        )
        capture = runtime.capture_on_stream(stream) if runtime else None
        if capture is None:
            prepared.run(session, [each.storage for each in pointers], current_trial())
        else:
            used = [(each.view.name, each.block) for each in pointers if each.block is not None]
            capture.add(
                stream, kernel.name, lambda: prepared.run(current_session() or session), used
            )


def _check_devices(session: Session, launch: Launch, pointers: list[Pointer]) -> None:
    for pointer in pointers:
        device = None if pointer.block is None else pointer.block.device
        if device not in (None, launch.device) and pointer.view.address:
            name = pointer.view.name
            message = (
                f"{name} is on cuda:{device} and the launch is on cuda:{launch.device}, which "
                f"needs peer access; launch under torch.cuda.device({name}.device)"
            )
            session.hazard(Hazard(Kind.WRONG_DEVICE, message, launch.kernel, tensor=name))


def _check_descriptors(session: Session, launch: Launch, pointers: list[Pointer]) -> None:
    for pointer in pointers:
        if pointer.descriptor is not None and (problem := problem_with(pointer.descriptor)):
            name = pointer.view.name
            message = f"for the descriptor {name}, TMA needs {problem}"
            session.raise_unless_allowed(
                Hazard(Kind.MISALIGNED, message, launch.kernel, tensor=name)
            )
