"""`emulate`, and the questions that a program can ask about it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Literal

from opstrata.emulator._runtime.session import EmulatedGpu, current_session, users_session
from opstrata.emulator._session.blame import is_failure
from opstrata.emulator._session.family import sharing
from opstrata.emulator._session.options import Options
from opstrata.emulator._session.preset import Preset, as_tuple

if TYPE_CHECKING:
    from opstrata.platforms import Platform


def emulate(
    gpu: "str | Platform" = "h100",
    devices: int = 1,
    strict: bool = False,
    *,
    compile: bool = False,
    extensions: Iterable[str] = (),
    allow: Iterable[str] = (),
    preset: str | os.PathLike[str] | Preset | None = None,
    autotune: Literal["all", "first"] = "all",
) -> AbstractContextManager[EmulatedGpu]:
    """Within the block this machine has a GPU, on which each Triton launch runs and is checked.

    The block holds for the whole process, and for threads that start inside it. Blocks nest.
    What a child that is forked inside it launches and finds is listed too.
    A tensor that outlives the block can still be read and computed with. Beside a real GPU it is
    emptied instead, so move results to the CPU inside the block.

    Args:
        gpu: "a100", "h100", "h200", "b200", "mi300x", or the Platform of an NVIDIA or AMD GPU.
        devices: How many of them there are.
        strict: Raise each hazard as a fault.
        compile: Also build each launch with the real compiler, so that a kernel that would not
            compile fails as it does on that GPU.
        extensions: CUDA extensions to stand in for: names of modules, or "torch.ops.NAMESPACE".
            They import, and calling anything in them raises Unsupported. A query can be given
            an answer, as in "torch.ops._C.supports_fp8=False".
        allow: Faults to list in `allowed_faults` and not raise, each as "KIND:KERNEL" with globs,
            such as "missing_barrier:_topk_*". The launch goes on if it can.
        preset: What a project needs in place of its compiled extensions: "vllm", "sglang",
            "tokenspeed", a `Preset`, or the path of a Python file that defines one.
        autotune: With "all", an autotuner runs each config, and their results must agree. With
            "first", it runs only the first that fits the GPU.

    Returns:
        A context manager that gives the `EmulatedGpu`, with its launches and hazards.

    Raises:
        ValueError: For an unknown GPU, a number of devices below 1, a malformed entry of
            `extensions` or `allow`, an unknown `autotune`, or a preset that cannot be loaded.
        KernelFault: At a launch that faults. Also at the end of the block, if one was swallowed.
        Unsupported: At whatever the emulator cannot run.

    Example:
        >>> with emulate("h100") as gpu:
        ...     y = my_launcher(torch.randn(8, 64, device="cuda"))
        >>> assert not gpu.hazards
    """
    options = Options(
        gpu, devices, strict, compile, as_tuple(extensions), as_tuple(allow), preset, autotune
    )
    return _failing_if_swallowed(options.checked())


@contextmanager
def _failing_if_swallowed(options: Options) -> Iterator[EmulatedGpu]:
    enclosing, owner = users_session(), os.getpid()
    with options.started() as session, sharing(session):
        try:
            yield session.gpu
        except BaseException as ending:
            if not session.gpu.faults or is_failure(ending):
                raise
        finally:
            # A test with a block of its own has launched something, or met something unsupported.
            if enclosing is not None and os.getpid() == owner:
                session.catch_up()
                enclosing.record(session.news)
    if session.gpu.faults:
        raise session.gpu.faults[0]


def current_gpu() -> EmulatedGpu | None:
    """The GPU of the innermost `emulate` block, else that of the command or the plugin, or None.

    Under the plugin its lists start empty in each test.

    Example:
        >>> with pytest.raises(KernelFault):
        ...     my_launcher(too_short)
        >>> current_gpu().faults.clear()
    """
    session = users_session()
    return None if session is None else session.gpu


def is_emulated() -> bool:
    """Whether the GPU is an emulated one just now, so that a time measured on it means nothing."""
    return current_session() is not None
