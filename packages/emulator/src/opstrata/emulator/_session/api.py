"""`emulate`, and the options that it shares with the pytest plugin and the command."""

import ast
import json
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._runtime.session import EmulatedGpu, Session, current_session

if TYPE_CHECKING:
    from opstrata.platforms import Platform

_MOST_DEVICES = 64


def emulate(
    gpu: "str | Platform" = "h100",
    devices: int = 1,
    strict: bool = False,
    *,
    compile: bool = False,
    extensions: Iterable[str] = (),
) -> AbstractContextManager[EmulatedGpu]:
    """Within the block this machine has a GPU, on which each Triton launch runs and is checked.

    The block holds for the whole process, and for threads that start inside it. Blocks nest.
    Afterwards the tensors that were on the GPU are CPU tensors.

    Args:
        gpu: "a100", "h100", "h200", "b200", "mi300x", or the Platform of an NVIDIA or AMD GPU.
        devices: How many of them there are.
        strict: Raise each hazard as a fault.
        compile: Also build each launch with the real compiler, so that a kernel that would not
            compile or would not fit fails as it does on that GPU.
        extensions: CUDA extensions to stand in for: names of modules, or "torch.ops.NAMESPACE".
            They import, and calling anything in them raises Unsupported. A query can be given
            an answer, as in "torch.ops._C.supports_fp8=False".

    Returns:
        A context manager that gives the `EmulatedGpu`, with its launches and hazards.

    Raises:
        ValueError: For an unknown GPU, or a number of devices below 1.
        KernelFault: At a launch that faults. Also at the end of the block, if one was swallowed.
        Unsupported: At whatever the emulator cannot run.

    Example:
        >>> with emulate("h100") as gpu:
        ...     y = my_launcher(torch.randn(8, 64, device="cuda"))
        >>> assert not gpu.hazards
    """
    names = (extensions,) if isinstance(extensions, str) else tuple(extensions)
    return _failing_if_swallowed(Options(gpu, devices, strict, compile, names).checked())


@contextmanager
def _failing_if_swallowed(options: "Options") -> Iterator[EmulatedGpu]:
    with options.started() as session:
        try:
            yield session.gpu
        except Unsupported:
            if not session.gpu.faults:
                raise
    if session.gpu.faults:
        raise session.gpu.faults[0]


@dataclass(frozen=True)
class Options:
    """The arguments of `emulate`."""

    gpu: "str | Platform"
    devices: int = 1
    strict: bool = False
    compile: bool = False
    extensions: tuple[str, ...] = ()

    def checked(self) -> "Options":
        """Raises ValueError or TypeError for what cannot be emulated."""
        _find_platform(self.gpu)
        if type(self.devices) is not int or not 1 <= self.devices <= _MOST_DEVICES:
            raise ValueError(f"devices must be from 1 to {_MOST_DEVICES}, got {self.devices!r}")
        for entry in self.extensions:
            if not _is_extension(entry):
                raise ValueError(
                    "an extension is named as in vllm._C, torch.ops._C or "
                    f"torch.ops._C.supports_fp8=False; got {entry!r}"
                )
        return self

    @contextmanager
    def started(self) -> Iterator[Session]:
        # Imported here, since pytest imports this package in every run and torch takes seconds.
        from opstrata.emulator._session.extensions import standing_in
        from opstrata.emulator._session.installation import running
        from opstrata.emulator._torch.runtime import NativeRuntime

        platform = _find_platform(self.gpu)
        session = Session(
            EmulatedGpu(platform), NativeRuntime(platform, self.devices), self.strict, self.compile
        )
        with running(session), standing_in(self.extensions):
            yield session

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Options":
        fields = json.loads(text)
        return cls(**{**fields, "extensions": tuple(fields["extensions"])})


def _is_extension(entry: object) -> bool:
    if not isinstance(entry, str):
        return False
    name, has_answer, answer = entry.partition("=")
    if has_answer:
        try:
            ast.literal_eval(answer)
        except (ValueError, SyntaxError):
            return False
    parts = name.split(".")
    return all(part.isidentifier() for part in parts) and (len(parts) > 1 or not has_answer)


def _find_platform(gpu: "str | Platform") -> "Platform":
    from opstrata.platforms import Platform
    from opstrata.platforms._gpus import NAMED
    from opstrata.platforms._platform import unknown

    if isinstance(gpu, str):
        if gpu.strip().lower() not in NAMED:
            raise unknown("GPU", gpu, NAMED)
        return NAMED[gpu.strip().lower()]
    if not isinstance(gpu, Platform):
        raise TypeError(f"gpu must be a name such as 'h100' or a Platform, got {gpu!r}")
    if gpu.kind not in ("cuda", "hip"):
        raise ValueError(f"only NVIDIA and AMD GPUs can be emulated, and {gpu} is neither")
    return gpu


def is_emulated() -> bool:
    """Whether the GPU is an emulated one just now, so that a time measured on it means nothing."""
    return current_session() is not None
