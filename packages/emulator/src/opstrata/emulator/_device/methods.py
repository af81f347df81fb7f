"""The attributes and methods of a tensor whose whole meaning is where the tensor is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opstrata.emulator._device import aten, storages
from opstrata.emulator._device.execution import note_host_copy, run_on_gpu, transfer
from opstrata.emulator._device.runtime import runtime

# Each takes the torch function that was called, and then its arguments.
Handler = Callable[..., Any]
HANDLERS: dict[Any, Handler] = {}

_HOST = torch.device("cpu")


def _handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def getter(name: str) -> Any:
    """What a function mode is given when this attribute of a tensor is read."""
    return getattr(Tensor, name).__get__


def as_device(value: Any) -> torch.device:
    """A bare index means a GPU."""
    return torch.device("cuda", value) if isinstance(value, int) else torch.device(value)


def device_of(tensor: Tensor) -> torch.device:
    index = storages.device_of(tensor)
    return tensor.device if index is None else torch.device("cuda", index)


@_handles(torch.device)
def _make_device(func: Any, *args: Any, **kwargs: Any) -> Any:
    is_bare_index = len(args) == 1 and isinstance(args[0], int)
    return as_device(args[0]) if is_bare_index else func(*args, **kwargs)


@_handles(getter("device"))
def _device(func: Any, tensor: Tensor) -> torch.device:
    return device_of(tensor)


@_handles(getter("is_cuda"), getter("is_cpu"))
def _is_of_type(func: Any, tensor: Tensor) -> bool:
    if storages.device_of(tensor) is None:
        return bool(func(tensor))
    return bool(func.__self__.__name__ == "is_cuda")


@_handles(Tensor.get_device, torch.get_device)
def _get_device(func: Any, tensor: Tensor) -> int:
    index = storages.device_of(tensor)
    return int(func(tensor)) if index is None else index


@_handles(Tensor.to)
def _to(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    names = ["device", "dtype", "non_blocking", "copy"]
    if args and isinstance(args[0], Tensor):
        args = (device_of(args[0]), args[0].dtype, *args[1:])
    elif args and isinstance(args[0], torch.dtype):
        names.remove("device")
    elif len(args) > 1 and isinstance(args[1], bool):
        names.remove("dtype")
    return _move(tensor, **dict(zip(names, args, strict=False)), **kwargs)


def _move(tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    source = storages.device_of(tensor)
    wanted = device_of(tensor) if device is None else as_device(device)
    target = runtime().index_of(wanted) if wanted.type == "cuda" else None
    if not tensor.is_cpu or wanted.type not in ("cpu", "cuda") or source is target is None:
        return tensor.to(
            _HOST if target is not None else wanted, non_blocking=non_blocking, **options
        )
    if target is not None and source == target:
        moved: Tensor = run_on_gpu(target, "to", Tensor.to, (tensor,), options, [tensor])
        return moved
    return transfer(tensor, target, non_blocking, **options)


@_handles(Tensor.cuda)
def _cuda(func: Any, tensor: Tensor, device: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    if device is None and storages.device_of(tensor) is not None:
        device = device_of(tensor)
    return _move(tensor, torch.device("cuda", runtime().index_of(device)), *args, **kwargs)


@_handles(Tensor.cpu)
def _cpu(func: Any, tensor: Tensor, **kwargs: Any) -> Tensor:
    return _move(tensor, _HOST, **kwargs)


@_handles(Tensor.type_as)
def _type_as(func: Any, tensor: Tensor, other: Tensor) -> Tensor:
    return _move(tensor, device_of(other), dtype=other.dtype)


@_handles(Tensor.type)
def _type(func: Any, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        is_on_gpu = storages.device_of(tensor) is not None
        return func(tensor).replace("torch.", "torch.cuda.") if is_on_gpu else func(tensor)
    if isinstance(dtype, torch.dtype):
        return _move(tensor, None, *args, dtype=dtype, **kwargs)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    device = "cuda" if ".cuda." in name else "cpu"
    return _move(
        tensor, device, dtype=func(torch.empty(0, device="cpu"), name.replace("cuda.", "")).dtype
    )


@_handles(torch.as_tensor, torch.asarray)
def _as_tensor(func: Any, *args: Any, device: Any = None, **kwargs: Any) -> Tensor:
    """These share memory with their argument where they can."""
    if len(args) > 2:
        args, device = args[:2], args[2]
    source = storages.device_of(args[0]) if args and isinstance(args[0], Tensor) else None
    if device is not None:
        kwargs["device"] = _HOST if as_device(device).type == "cuda" else device
    elif source is not None:
        kwargs["device"] = _HOST
    if source is None:
        return _move(func(*args, **kwargs), device)
    return _move(run_on_gpu(source, "to", func, args, kwargs, [args[0]]), device)


@_handles(Tensor.copy_)
def _copy(func: Any, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    source: Any = args[0] if args else kwargs.get("src", kwargs.get("other"))
    into = storages.device_of(target)
    out_of = storages.device_of(source) if isinstance(source, Tensor) else into
    gpu = out_of if into is None else into
    if gpu is None:
        return func(target, *args, **kwargs)
    if (into is None or out_of is None) and target.is_cpu:
        non_blocking = args[1] if len(args) > 1 else kwargs.get("non_blocking", False)
        note_host_copy(gpu, non_blocking, storages.is_pinned(target if into is None else source))
    return run_on_gpu(gpu, "copy_", func, (target, *args), kwargs, [target])


@_handles(Tensor.pin_memory)
def _pin_memory(func: Any, tensor: Tensor, device: Any = None) -> Tensor:
    if storages.device_of(tensor) is not None:
        raise RuntimeError(
            f"cannot pin '{_type(Tensor.type, tensor)}' only dense CPU tensors can be pinned"
        )
    if storages.is_pinned(tensor):
        return tensor
    pinned = tensor.clone()
    aten.place_results(pinned, None, [])
    return pinned


@_handles(Tensor.is_pinned)
def _is_pinned(func: Any, tensor: Tensor, device: Any = None) -> bool:
    return storages.is_pinned(tensor)


@_handles(Tensor.record_stream)
def _record_stream(func: Any, tensor: Tensor, stream: Any) -> None:
    """No work is ever outstanding, so memory can always be freed."""


@_handles(Tensor.numpy, Tensor.__array__)
def _numpy(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if storages.device_of(tensor) is None:
        return func(tensor, *args, **kwargs)
    if kwargs.get("force"):
        return func(_move(tensor.detach(), _HOST), *args, **kwargs)
    raise TypeError(
        f"can't convert {device_of(tensor)} device type tensor to numpy. Use Tensor.cpu() to copy "
        "the tensor to host memory first."
    )


@_handles(
    *(Tensor.item, Tensor.tolist, Tensor.is_nonzero, Tensor.__format__, Tensor.__repr__),
    *(Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__, Tensor.__complex__),
)
def _read_on_host(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    device = storages.device_of(tensor)
    if device is not None:
        runtime().wait_for(device)
    value = func(tensor, *args, **kwargs)
    if device is not None and isinstance(value, str) and value.endswith(")"):
        return f"{value[:-1]}, device='cuda:{device}')"
    return value
