"""The private torch names that the emulated tensors need, each with its reason.

The ones that stand below torch.cuda are replaced and not used, and are listed in `cuda.py`.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

__all__ = ["DeviceContext"]  # The mode that `set_default_device` installs.

# torch.ops hands these out, and gives their classes no public name.
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
OpNamespace = torch._ops._OpNamespace

# To look at a tensor as it really is.
without_function_modes = torch._C.DisableTorchFunction
# A dispatch mode's handler runs with function modes off, and a kernel's body needs them.
with_function_modes = torch._C._EnableTorchFunction


class DispatchMode(TorchDispatchMode):
    """The only way to see the aten ops that a call, or a backward pass, comes to."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first op imports Dynamo, which takes seconds.


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For the emulator's own work on tensors, which is no part of the user's program."""
    with without_function_modes(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield


def dispatch_modes() -> list[TorchDispatchMode]:
    """Those that are on, the first to see an op last. Tracing's own modes are left out."""
    return [mode for mode in _get_current_dispatch_mode_stack() if not hasattr(mode, "_mode_key")]


@contextlib.contextmanager
def below_other_modes(mode: TorchDispatchMode) -> Iterator[None]:
    others = [torch._C._pop_torch_dispatch_stack(None) for _ in dispatch_modes()]
    try:
        with mode:
            for other in reversed(others):
                torch._C._push_on_torch_dispatch_stack(other)
            try:
                yield
            finally:
                for _ in others:
                    torch._C._pop_torch_dispatch_stack(None)
    finally:
        for other in reversed(others):
            torch._C._push_on_torch_dispatch_stack(other)


def function_modes() -> list[TorchFunctionMode]:
    """This thread's, the first to see a call last."""
    return [torch._C._get_function_stack_at(i) for i in range(torch._C._len_torch_function_stack())]


def set_function_modes(modes: list[TorchFunctionMode]) -> None:
    """A mode's `__exit__` pops whichever mode is on top, so one lower down needs this."""
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def without_mode(kind: type) -> Iterator[None]:
    before = function_modes()
    set_function_modes([mode for mode in before if not isinstance(mode, kind)])
    try:
        yield
    finally:
        set_function_modes(before)


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """Those that a wrapper subclass, such as a quantised or a jagged tensor, is made of."""
    if type(tensor) is torch.Tensor or not hasattr(tensor, "__tensor_flatten__"):
        return []
    inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [each for each in inner if isinstance(each, torch.Tensor)]


def overrides_functions(type_: Any) -> bool:
    """Whether this is a tensor subclass whose own `__torch_function__` has yet to see the call."""
    own = getattr(type_.__torch_function__, "__func__", None)
    is_inherited = own is None or own is torch.Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
    return not is_inherited and bool(torch._C._is_torch_function_enabled())


def takes_default_device(func: Any) -> bool:
    return func in _device_constructors()


def is_faking() -> bool:
    """Whether new tensors are fake ones, as under torch.export."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The memory that decides where a tensor is, under any wrappers, if it has any."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    if inner := inner_tensors(tensor):
        return storage_of(inner[0])
    if tensor.layout == torch.sparse_coo:
        tensor = tensor._values()
    return tensor.untyped_storage() if torch._C._has_storage(tensor) and tensor.is_cpu else None


def schema_of(overload: Any) -> Any:
    """Names and alias annotations are nowhere else."""
    return overload._schema


def name_of(op: Any) -> str:
    """As "namespace::name", for an overload or a packet of them."""
    return str(getattr(op, "overloadpacket", op)._qualified_op_name)


def resolve(packet: Any, args: Any, kwargs: Any) -> Any:
    """The overload that a call of the packet means."""
    names = packet.overloads()
    if len(names) > 1:
        names = [torch._C._jit_resolve_packet(name_of(packet), *args, **kwargs)]
    return getattr(packet, names[0])


def has_kernel(overload: Any, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key))


def has_python_kernel(overload: Any, key: str) -> bool:
    """The dispatcher does not say what language a kernel is in, and a C++ one may call CUDA."""
    return f"{overload.name().replace('::', '/')}/{key}" in torch.library._impls


def call_past_function_modes(overload: Any, args: Any, kwargs: Any) -> Any:
    """Call an op without handing the call to the modes, so that they can stay on for its body."""
    return torch._C._dispatch_call_boxed(overload._handle, *args, **kwargs)


def call_kernel(overload: Any, key: str, args: Any, kwargs: Any) -> Any:
    """Run the op's kernel for one dispatch key, from a dispatch mode's handler."""
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    return overload.redispatch(keys, *args, **kwargs)


def release(library: torch.library.Library) -> None:
    """Undo a library's definitions now, and not when it is collected."""
    library._destroy()
