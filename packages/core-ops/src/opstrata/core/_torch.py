"""Every private torch name that this package uses, with the reason for it.

A name that a release of torch lacks is None here, and its user takes a slower, safe route.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket  # What torch.ops holds; no public name.

__all__ = ["OpOverload", "OpOverloadPacket"]


def _find(path: str) -> Any:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


# One call checks type, dispatch keys, dtype, device, rank and requires_grad of several tensors.
_TensorGuards = _find("_C._dynamo.guards.TensorGuards")
# What those guards cannot see.
function_mode_active = _find("_C._is_torch_function_mode_enabled")
profiler_active = _find("_C._autograd._profiler_enabled")
forward_ad = torch.autograd.forward_ad  # Its _current_level is -1 outside forward-mode AD.
# To work out whether the dispatcher would do anything but call the kernel.
_keys_of = _find("_C._dispatch_keys")
_included = _find("_C._dispatch_tls_local_include_set")
_excluded = _find("_C._dispatch_tls_local_exclude_set")
_has_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key")
_KeySet = _find("_C.DispatchKeySet")
_Key = _find("_C.DispatchKey")
# To hand a call on from an autograd kernel.
_after_autograd = _find("_C._after_autograd_keyset")
_below_autograd = _find("_C._AutoDispatchBelowAutograd")
# To learn whether a schema can spell a default value.
_parse_schema = _find("_C.parse_schema")

# The public function costs twice as much.
bump_versions = _find("_C._increment_version") or torch.autograd.graph.increment_version
# `len(tensor)` goes through Python, and `tensor.shape[0]` builds a tuple.
leading_size = _find("_C.TensorBase.__len__") or len
# Safe on tensors that have no storage, unlike the fallback.
shares_storage: Callable[[Tensor, Tensor], bool] = _find("_C._is_alias_of") or (
    lambda a, b: a.untyped_storage() is b.untyped_storage()
)

SHORTCUT_AVAILABLE = hasattr(forward_ad, "_current_level") and all(
    (
        *(_TensorGuards, function_mode_active, profiler_active, _has_kernel),
        *(_keys_of, _included, _excluded, _KeySet, _Key),
    )
)


def forward_ad_active() -> bool:
    return getattr(forward_ad, "_current_level", -1) >= 0


def guard_on(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A check that passes for tensors like these, of any size, in today's dispatch state."""
    free = [[None] * tensor.dim() for tensor in tensors]
    guards = _TensorGuards(*tensors, dynamic_dims_sizes=free, dynamic_dims_strides=free)
    return guards.check  # type: ignore[no-any-return]


def plain_backend(tensor: Tensor) -> str | None:
    """The tensor's backend key, if no mode, transform or view would act before the kernel."""
    return _backend_alone((_keys_of(tensor) | _included()) - _excluded())


_backends: dict[int, str | None] = {}


def _backend_alone(keys: Any) -> str | None:
    bits = keys.raw_repr()
    if bits not in _backends:
        for passive in (_Key.BackendSelect, _Key.ADInplaceOrView, _Key.AutogradFunctionality):
            keys = keys - _KeySet(passive)
        top = keys.highestPriorityTypeId()
        dense = keys.has(_Key.Dense) and keys.raw_repr() == _KeySet(top).raw_repr()
        _backends[bits] = top.name if dense and top != _Key.Meta else None
    return _backends[bits]


def has_kernel(name: str, key: str) -> bool:
    return _has_kernel is not None and bool(_has_kernel(name, key))


def skip_autograd(overload: OpOverload, keys: Any, kernel: Any, args: Any, kwargs: Any) -> Any:
    """Continue a call below autograd; straight in `kernel` when nothing else lies between."""
    backend = _backend_alone(keys) if SHORTCUT_AVAILABLE else None
    if kernel is not None and backend is not None and not has_kernel(overload.name(), backend):
        return kernel(*args, **kwargs)
    if _after_autograd is not None:
        return overload.redispatch(keys & _after_autograd, *args, **kwargs)
    with _below_autograd():
        return overload(*args, **kwargs)


def schema_parses(text: str) -> bool:
    try:
        return _parse_schema is not None and _parse_schema(text) is not None
    except (RuntimeError, IndexError, ValueError):
        return False


def release(library: torch.library.Library) -> None:
    """Undo a library's registrations now; without `_destroy`, collecting it does the same."""
    getattr(library, "_destroy", lambda: None)()


def redirect(stale: OpOverload, current: OpOverload) -> None:
    """Make handles to a redefined op call its successor, and not freed memory."""
    stale._op = stale.overloadpacket._op = current


def forget_routes(overload: OpOverload | None) -> None:
    """Tracing remembers which kernel each key led to, and would miss one registered later."""
    getattr(overload, "_dispatch_cache", {}).clear()


def forget_parameters(function: Callable[..., Any]) -> None:
    """Dynamo remembers a function's parameters even after its code is replaced."""
    functions = sys.modules.get("torch._dynamo.variables.functions")
    getattr(functions, "_spec_cache", {}).pop(function, None)


def constant_under_dynamo(function: Callable[[], None]) -> Callable[[], None]:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def tracing_context() -> object | None:
    """The compilation that this thread is in, if any."""
    current = _find("_guards.TracingContext.try_get")
    return None if current is None else current()


def dynamo_is_tracing() -> bool:
    """Whether a fake was called by Dynamo, which runs even when the disk cache will hit."""
    current = _find("_dynamo.utils.get_current_node")
    return current is not None and current() is not None


@cache
def inductor_config() -> Any:
    """Holds the list of ops to partition at, and a free-form entry of the disk caches' key."""
    import torch._inductor.config

    return torch._inductor.config


def fake_mode() -> Any:
    """Runs a fake on tensors that keep their device, with room for data-dependent sizes."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True)


def op_names() -> list[str]:
    """Every op that the dispatcher knows, for suggestions."""
    return list((_find("_C._dispatch_get_all_op_names") or list)())
