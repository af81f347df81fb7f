"""What it takes to know that torch's dispatcher would do nothing but run a kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


def find(path: str) -> Any:
    """`torch.<path>`, or None if there is no such thing."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _holds(test: Callable[..., object], *arguments: Any) -> bool:
    try:
        with _disable_current_modes(), torch.inference_mode(False):
            return bool(test(*arguments))
    except Exception:
        return False


def _tried(path: str, test: Callable[[Any], object]) -> Any:
    """`torch.<path>` if it passes the test, and else None."""
    found = find(path)
    return found if found is not None and _holds(test, found) else None


def _sample(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def _sees(mode: Any, is_active: Callable[[], object]) -> bool:
    with mode():
        return is_active() == 1


def _bumps(bump: Callable[[tuple[Tensor]], None]) -> bool:
    tensor = _sample(1)
    bump((tensor,))
    return tensor._version == 1


def _sees_views(shares: Callable[[Tensor, Tensor], bool]) -> bool:
    tensor = _sample(2)
    return shares(tensor, tensor[1:]) is True and shares(tensor, _sample(2)) is False


def _counts_users(users: Callable[[int], int]) -> bool:
    known = _sample(1)
    if storage_address(known) != known.untyped_storage()._cdata:  # `users` would follow it.
        return False
    tensor = _sample(2)
    alone = users(storage_address(tensor))
    view = tensor[1:]
    return (alone, users(storage_address(view))) == (1, 2)


# One call checks type, dispatch keys, dtype, device, rank and requires_grad of several tensors.
_TensorGuards = find("_C._dynamo.guards.TensorGuards")
# What those guards cannot see.
function_mode_active = _tried(
    "_C._is_torch_function_mode_enabled", partial(_sees, TorchFunctionMode)
)
# Nor do they see the modes of torch's own tracers.
dispatch_modes = _tried("_C._len_torch_dispatch_stack", partial(_sees, TorchDispatchMode))
profiler = torch.autograd.profiler  # Its _is_profiler_enabled is what Inductor's code reads too.
_knows_profiler = isinstance(getattr(profiler, "_is_profiler_enabled", None), bool)
forward_ad = torch.autograd.forward_ad  # Its _current_level is -1 outside forward-mode AD.
_knows_forward_ad = isinstance(getattr(forward_ad, "_current_level", None), int)
# To work out whether the dispatcher would do anything but call the kernel.
_keys_of = find("_C._dispatch_keys")
_included = find("_C._dispatch_tls_local_include_set")
_excluded = find("_C._dispatch_tls_local_exclude_set")
_KeySet = find("_C.DispatchKeySet")
_Key = find("_C.DispatchKey")
_has_kernel = _tried(
    "_C._dispatch_has_kernel_for_dispatch_key",
    lambda has: has("aten::empty.memory_format", "CPU") and not has("aten::linear", "CPU"),
)
# To hand a call on from an autograd kernel.
_after_autograd = _tried(
    "_C._after_autograd_keyset", lambda keys: keys.has(_Key.CPU) and not keys.has(_Key.AutogradCPU)
)
_below_autograd = find("_C._AutoDispatchBelowAutograd")

# The public function costs twice as much.
bump_versions = _tried("_C._increment_version", _bumps) or torch.autograd.graph.increment_version
# `len(tensor)` goes through Python, and `tensor.shape[0]` builds a tuple.
leading_size = _tried("_C.TensorBase.__len__", lambda size: size(_sample(3, 1)) == 3) or len
# Safe on tensors that have no storage, unlike the fallback.
shares_storage: Callable[[Tensor, Tensor], bool] = _tried("_C._is_alias_of", _sees_views) or (
    lambda a, b: a.untyped_storage() is b.untyped_storage()
)
# `storage_users(storage_address(tensor))` is 1 only if no other tensor shares its memory.
storage_address = find("_C._storage_address")
storage_users = _tried("_C._storage_Use_Count", _counts_users)


def forward_ad_active() -> bool:
    return _knows_forward_ad and forward_ad._current_level >= 0


def guard_on(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A check that passes for tensors like these, of any size, in today's dispatch state.

    Call it only in a state for which `plain_backend` has answered.
    """
    free = [[None] * tensor.dim() for tensor in tensors]
    guards = _TensorGuards(*tensors, dynamic_dims_sizes=free, dynamic_dims_strides=free)
    return guards.check  # type: ignore[no-any-return]


def _guards_work() -> bool:
    tensor = _sample(2, 3)
    check = guard_on([tensor])
    others = [tensor.int(), tensor[0], tensor.to("meta"), tensor.clone().requires_grad_(), None]
    others += [torch.nn.Parameter(tensor, requires_grad=False), torch._neg_view(tensor)]
    with torch.inference_mode():
        ignores_the_mode = check(tensor)
    return check(_sample(5, 4).T) is True and not any([ignores_the_mode, *map(check, others)])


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


def _tells_backends_apart() -> bool:
    tensor = _sample(1)
    with torch._C._IncludeDispatchKeyGuard(_Key.Python):  # As a dispatch mode does.
        under_a_mode = plain_backend(tensor)
    others = under_a_mode, plain_backend(torch._neg_view(tensor))
    return plain_backend(tensor) == "CPU" and others == (None, None)


_keys_work = _has_kernel is not None and _holds(_tells_backends_apart)
_sees_all_modes = all((function_mode_active, dispatch_modes, _knows_profiler, _knows_forward_ad))
SHORTCUT_AVAILABLE = all((_keys_work, _sees_all_modes, storage_users)) and _holds(_guards_work)


def has_kernel(name: str, key: str) -> bool:
    return _has_kernel is not None and bool(_has_kernel(name, key))


def backend_below_autograd(keys: Any) -> str | None:
    """In an autograd kernel: the backend, if nothing else lies between."""
    return _backend_alone(keys) if _keys_work else None


def call_below_autograd(overload: Any, keys: Any, args: Any, kwargs: Any) -> Any:
    """In an autograd kernel: hand the call on."""
    if _after_autograd is not None:
        return overload.redispatch(keys & _after_autograd, *args, **kwargs)
    with _below_autograd():
        return overload(*args, **kwargs)


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether it is of a subclass that handles ops itself, other than the tracers' own."""
    kind = type(tensor)
    if kind is Tensor or kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
        return False
    return not kind.__module__.startswith("torch._subclasses.")
