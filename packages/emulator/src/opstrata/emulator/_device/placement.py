"""Decide from its tensors and its `device=` where a torch call runs, as torch would on a GPU."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from opstrata.emulator._device import aten, generators, storages, torch_private
from opstrata.emulator._device.execution import note_host_copy, run_on_gpu
from opstrata.emulator._device.methods import HANDLERS, as_device
from opstrata.emulator._device.runtime import runtime
from opstrata.emulator._runtime.session import unsupported

# Calls that take host tensors beside GPU ones.
_MIXING = frozenset(
    """__deepcopy__ __getitem__ __set__ __setitem__ _foreach_copy_ _fused_adam_ _fused_adamw_
    _has_compatible_shallow_copy_type _pack_padded_sequence _pad_packed_sequence copy_ ctc_loss
    expand_as gru index index_put index_put_ is_same_size is_set_to lstm module_load new_tensor
    reshape_as resize_as_ result_type rnn_relu rnn_tanh tensor tensor_split view_as
    _nested_view_from_jagged""".split()  # noqa: SIM905
)
# Calls in which a tensor after the first is a size or another number.
_TAKING_NUMBERS = frozenset(
    """chunk expand fill_ narrow new_empty new_full new_ones new_zeros pad repeat reshape roll
    select split topk view""".split()  # noqa: SIM905
)


def call_tracked(func: Any, args: Any, kwargs: Any) -> Any:
    if handler := HANDLERS.get(func):
        return handler(func, *args, **kwargs)
    name = _name_of(func)
    if name == "triton_kernel_wrapper_functional":  # Such a graph makes its tensors on the CPU.
        raise unsupported("the emulator cannot run a traced graph that holds a Triton kernel")
    inputs = tensors_in((*args, *kwargs.values()))
    devices = [storages.device_of(tensor) for tensor in inputs]
    on_gpus = [device for device in devices if device is not None]
    device, wanted = next(iter(on_gpus), None), kwargs.get("device")
    if wanted is not None and not name.startswith("_parse"):
        wanted = as_device(wanted)
        device = runtime().index_of(wanted) if wanted.type == "cuda" else None
        if device is not None:
            kwargs = {**kwargs, "device": "cpu"}
    elif on_gpus and _reads_gpu_numbers(name, func, args, devices):
        runtime().wait_for(on_gpus[0])
        device = None
    elif on_gpus and any(each != device for each in devices):
        device = _device_of_mixed_call(name, inputs, devices)

    if device is None:
        return _call_on_host(func, args, kwargs, inputs)
    if _takes_host_values(name, args):
        note_host_copy(device, non_blocking=False, is_pinned=False)
    return run_on_gpu(device, name, func, args, kwargs, inputs)


def _call_on_host(func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
    if inputs or kwargs.get("device") is not None:  # Otherwise the default device has yet to say.
        generators.check_generator(kwargs.get("generator"), is_on_gpu=False)
    if not kwargs.get("pin_memory"):
        return func(*args, **kwargs)
    pinned = func(*args, **{**kwargs, "pin_memory": False})
    aten.place_results(pinned, None, inputs)
    return pinned


def _reads_gpu_numbers(name: str, func: Any, args: Any, devices: list[int | None]) -> bool:
    """Whether this is a call on the host, whose GPU tensors stand for sizes or other numbers."""
    if name in _TAKING_NUMBERS:
        return devices[0] is None
    copies_a_tensor = name == "tensor" and isinstance(args[0], Tensor)
    return (
        torch_private.takes_default_device(func)
        and not copies_a_tensor
        and "sparse" not in name
        and "nested" not in name
    )


def _takes_host_values(name: str, args: Any) -> bool:
    """Whether a call on a GPU first copies a list, an array or an index from the host."""
    if name in ("tensor", "new_tensor"):
        values = list(args[:1] if name == "tensor" else args[1:2])
        return any(not isinstance(v, Tensor) or storages.device_of(v) is None for v in values)
    if name not in ("__getitem__", "__setitem__"):
        return False
    values = [*(args[1] if isinstance(args[1], tuple) else [args[1]]), *args[2:]]
    return any(
        isinstance(v, list)
        or (isinstance(v, Tensor) and v.ndim > 0 and storages.device_of(v) is None)
        for v in values
    )


def _device_of_mixed_call(name: str, inputs: list[Tensor], devices: list[int | None]) -> int | None:
    """Where a call with tensors in several places runs. Raises torch's error if it cannot."""
    if name in ("__getitem__", "__setitem__") and devices[0] is None:
        indices = list(zip(inputs, devices, strict=True))[1 : -1 if name == "__setitem__" else None]
        if any(device is not None and index.ndim for index, device in indices):
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
            )
        runtime().wait_for(next(device for device in devices if device is not None))
        return None
    first = next(device for device in devices if device is not None)
    if name in _MIXING:
        return devices[0]
    for tensor, device in zip(inputs, devices, strict=True):
        is_host_number = device is None and tensor.ndim == 0
        if device != first and not is_host_number and storages.storage_of(tensor) is not None:
            other = "cpu" if device is None else f"cuda:{device}"
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"cuda:{first} and {other}!"
            )
    return first


def _name_of(func: Any) -> str:
    return str(getattr(getattr(func, "overloadpacket", func), "__name__", ""))


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """In order. This runs for every call, and torch's pytree would double its cost."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
        elif isinstance(value, dict):
            found += tensors_in(value.values())
    return found
