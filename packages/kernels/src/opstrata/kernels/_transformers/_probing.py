"""Find out whether some code computes the same function as an op's reference.

Equal results on random inputs prove little about code with a branch or a clamp, which may act only
on other inputs. So the code must also trace without looking at its inputs, and run only smooth
arithmetic. Two such functions that agree at random points agree everywhere.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode  # The only way to see each aten op.

from opstrata.kernels._transformers._replacement import NotReplaceableError

_ARITHMETIC = (
    "add sub rsub mul div neg pow sqrt rsqrt reciprocal mean sum silu gelu sigmoid tanh erf"
)
_MOVES = (
    "_to_copy clone alias view _unsafe_view expand unsqueeze squeeze transpose permute slice "
    "select split split_with_sizes unbind cat stack"
)
_SMOOTH_OPS = frozenset(f"{_ARITHMETIC} {_MOVES}".split())
# Half precision allows for code that rounds after each step, where an op rounds once.
_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 5e-2, torch.float16: 1e-2}
# Rounding hides a tiny eps or a distant soft cap on ordinary inputs, and not on ones so scaled.
_EXTREME_SCALES = (1e-12, 1e6)


@contextmanager
def probing() -> Iterator[None]:
    """Set the caller's modes aside, and turn any failure into a NotReplaceableError."""
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.device("cpu"),
        ):
            yield
    except NotReplaceableError:
        raise
    except fx.proxy.TraceError as error:
        raise NotReplaceableError("its code branches on its input") from error
    except Exception as error:  # The code is the model's, and may raise anything.
        raise NotReplaceableError(f"probing it raised a {type(error).__name__}") from error


def stand_in(module: nn.Module, stock: type) -> Any:
    """An unpatched copy of `module`, whose members can be swapped without touching the original."""
    copy: Any = object.__new__(stock)
    for name, value in vars(module).items():
        vars(copy)[name] = value.copy() if isinstance(value, dict | set) else value
    return copy


def call_forward(copy: nn.Module, *inputs: Any) -> Any:
    """Run a stand-in without its hooks. Raises NotReplaceableError if that sets an attribute."""
    before = dict(vars(copy))
    result = type(copy).forward(copy, *inputs)
    for name, value in vars(copy).items():
        if name not in before or before[name] is not value:
            raise NotReplaceableError(f"its forward sets {name}")
    return result


def trace(function: Callable[..., Any], inputs: int) -> fx.Graph:
    """The calls that `function` makes on this many inputs. Raises TraceError at a branch on one."""
    graph = fx.Graph()
    tracer = _Tracer(graph)
    result = function(*(fx.Proxy(graph.placeholder(f"x{i}"), tracer) for i in range(inputs)))
    graph.output(tracer.create_arg(result))
    return graph


def random_tensors(*shapes: Sequence[int]) -> list[Tensor]:
    """Normal values, which leave the global generator where it was."""
    rng = torch.Generator().manual_seed(0)
    return [torch.randn(*shape, generator=rng, dtype=torch.float32) for shape in shapes]


def agrees(code: Callable[..., Any], reference: Callable[..., Any], *inputs: Tensor) -> bool:
    """Whether both give the same results and, in float32, the same gradients.

    Raises NotReplaceableError if `code` runs anything but smooth arithmetic.
    """
    tolerance = max(_TOLERANCES[each.dtype] for each in inputs)
    with _OnlySmoothOps():  # type: ignore[no-untyped-call]
        found = _as_list(code(*inputs))
    if not _close(found, _as_list(reference(*inputs)), tolerance):
        return False
    if any(each.dtype is not torch.float32 for each in inputs):
        return True
    for scale in _EXTREME_SCALES:
        scaled = [each * scale for each in inputs]
        if not _close(_as_list(code(*scaled)), _as_list(reference(*scaled)), tolerance):
            return False
    return _close(_gradients(code, inputs), _gradients(reference, inputs), 1e-3)


def _gradients(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [each.clone().requires_grad_() for each in inputs]
    with torch.enable_grad():
        results = _as_list(function(*leaves))
        loss = torch.stack([result.sin().sum() for result in results]).sum()
    return list(torch.autograd.grad(loss, leaves, materialize_grads=True))


def _close(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    if [(t.dtype, t.shape) for t in found] != [(t.dtype, t.shape) for t in expected]:
        return False
    for ours, theirs in zip(found, expected, strict=True):
        scale = theirs.abs().amax(-1, keepdim=True)
        if not ((ours - theirs).abs() <= tolerance * scale).all():
            return False
    return True


def _as_list(result: Any) -> list[Tensor]:
    return list(result) if isinstance(result, tuple) else [result]


class _Tracer(fx.proxy.GraphAppendingTracer):
    def create_arg(self, a: Any) -> Any:
        return "a tensor" if isinstance(a, Tensor) else super().create_arg(a)


class _OnlySmoothOps(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name not in _SMOOTH_OPS:
            raise NotReplaceableError(f"it computes {name}, which the op does not")
        return func(*args, **(kwargs or {}))
