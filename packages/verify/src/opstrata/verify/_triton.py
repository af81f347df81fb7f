"""What the verifier needs to know of Triton's errors and hooks. Triton itself may be absent."""

import copy
import traceback
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

from opstrata.harness.errors import in_a_line
from opstrata.verify._emulator import HAS_TRITON


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Triton wraps a compile error once for each function on the way."""
    while error is not None:
        yield error
        error = error.__cause__


def _is_instance(error: BaseException, class_name: str) -> bool:
    """By name, since an engine may bring a copy of Triton with classes of its own."""
    return any(
        each.__name__ == class_name and each.__module__.endswith("compiler.errors")
        for each in type(error).__mro__
    )


def is_compile_error(error: BaseException) -> bool:
    return _is_instance(error, "CompilationError")


def is_out_of_resources(error: BaseException) -> bool:
    return type(error).__name__ == "OutOfResources"


def is_kernel(value: object) -> bool:
    """Whether it is a `@triton.jit` function, or an autotuner or heuristics around one."""
    return any(each.__name__ == "KernelInterface" for each in type(value).__mro__)


def is_static_assert(error: BaseException) -> bool:
    return any(_is_instance(cause, "CompileTimeAssertionFailure") for cause in causes(error))


def is_block_too_large(error: BaseException) -> bool:
    """Whether Triton refused a block for its number of elements. It has no class for that."""
    for cause in causes(error):
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            limit = frame.f_globals.get("TRITON_MAX_TENSOR_NUMEL")
            if frame.f_code.co_name == "validate_block_shape" and limit is not None:
                return bool(frame.f_locals.get("numel", 0) > limit)
    return False


def is_dot_too_small(error: BaseException) -> bool:
    """Whether Triton refused a `tl.dot` for the size of its operands. It has no class for that."""
    for cause in causes(error):
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            if frame.f_code.co_name == "dot" and "min_dot_size" in frame.f_locals:
                left, right = frame.f_locals["lhs"].shape, frame.f_locals["rhs"].shape
                sizes = zip(
                    (left[-2], right[-1], left[-1]), frame.f_locals["min_dot_size"], strict=True
                )
                return any(int(size) < least for size, least in sizes)
    return False


def compile_error_text(error: BaseException) -> str:
    """The innermost cause and its source line, without the page of source that Triton adds."""
    if not is_compile_error(error):
        return in_a_line(error)
    line = ""
    for cause in causes(error):
        number = getattr(getattr(cause, "node", None), "lineno", None)
        if number is not None and (source := getattr(cause, "src", None)):
            line = f", at `{source.splitlines()[number - 1].strip()}`"
    message = getattr(cause, "error_message", None) or str(cause)
    return f"{type(cause).__name__}: {' '.join(message.split()):.400}{line}"


@contextmanager
def launches_on_gpu() -> Iterator[list[tuple[str, Hashable]]]:
    """Lists each launch in the block by its kernel's name and its binary's handle."""
    launches: list[tuple[str, Hashable]] = []
    if not HAS_TRITON:
        yield launches
        return
    from triton import knobs

    def note(metadata: Any) -> None:
        facts = metadata.get()
        launches.append((facts["name"], facts["function"]))

    knobs.runtime.launch_enter_hook.add(note)
    try:
        yield launches
    finally:
        knobs.runtime.launch_enter_hook.remove(note)


@contextmanager
def binaries_launched() -> Iterator[list[Any]]:
    """Lists the `CompiledKernel` of each launch in the block. Triton's hooks are not given it."""
    from triton.runtime import JITFunction

    binaries: list[Any] = []
    own_run = JITFunction.run

    def run(*args: Any, **kwargs: Any) -> Any:
        if (binary := own_run(*args, **kwargs)) is not None:
            binaries.append(binary)
        return binary

    with mock.patch.object(JITFunction, "run", run):
        yield binaries


def without_fused_products() -> AbstractContextManager[object]:
    """Within the block, each launch is built with no fused multiply-add."""
    from triton.runtime import JITFunction

    own_run = JITFunction.run

    def run(*args: Any, **kwargs: Any) -> Any:
        return own_run(*args, **kwargs | {"enable_fp_fusion": False})

    return mock.patch.object(JITFunction, "run", run)


def error_with_float64_arguments(binary: Any) -> Exception | None:
    """What building this kernel raises if each float32 parameter is a float64."""
    import triton

    source = copy.copy(binary.src)
    source.signature = {n: "fp64" if t == "fp32" else t for n, t in source.signature.items()}
    if source.signature == binary.src.signature:
        return None
    try:
        triton.compile(source, options={"num_warps": binary.metadata.num_warps})
    except triton.CompilationError as error:
        return error  # type: ignore[no-any-return]
    return None
