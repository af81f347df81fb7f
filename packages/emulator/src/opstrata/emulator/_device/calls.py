"""The function mode through which each torch call passes while a GPU is emulated."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opstrata.emulator._device import aten, extensions, generators, storages, torch_private
from opstrata.emulator._device.execution import note_host_copy, run_on_gpu
from opstrata.emulator._device.methods import HANDLERS, as_device, getter
from opstrata.emulator._device.runtime import Runtime, runtime
from opstrata.emulator._session import current_runtime, unsupported

# Calls whose answer is the same wherever the tensor is.
_ANYWHERE = frozenset(
    [
        *map(getter, ("shape", "dtype", "ndim", "layout", "requires_grad", "grad", "grad_fn")),
        *(
            Tensor.size,
            Tensor.stride,
            Tensor.dim,
            Tensor.numel,
            Tensor.element_size,
            Tensor.__len__,
        ),
        *(Tensor.data_ptr, Tensor.is_contiguous, Tensor.storage_offset, Tensor.untyped_storage),
        *(Tensor.__hash__, Tensor.is_floating_point, Tensor.register_hook, Tensor.__reduce_ex__),
    ]
)
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# Calls that take host tensors beside GPU ones.
_MIXING = frozenset(
    """__deepcopy__ __getitem__ __set__ __setitem__ _foreach_copy_ _fused_adam_ _fused_adamw_
    _has_compatible_shallow_copy_type _pack_padded_sequence _pad_packed_sequence copy_ ctc_loss
    expand_as gru index index_put index_put_ is_same_size is_set_to lstm module_load new_tensor
    reshape_as resize_as_ result_type rnn_relu rnn_tanh tensor tensor_split view_as
    _nested_view_from_jagged""".split()  # noqa: SIM905
)
_TAKING_NUMBERS = frozenset(
    """chunk expand fill_ narrow new_empty new_full new_ones new_zeros pad repeat reshape roll
    select split topk view""".split()  # noqa: SIM905
)
_PYTHON_KEYS = ("CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd", "", "CPU")


class GpuMode(TorchFunctionMode):
    """Turns "cuda" into the CPU on the way into torch, and back on the way out."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, state = kwargs or {}, current_runtime()
        if state is None or func in _ANYWHERE or func in _BACKWARD:
            return func(*args, **kwargs)
        if any(torch_private.overrides_functions(type_) for type_ in types if type_ is not Tensor):
            return NotImplemented  # So that the subclass's code runs with this mode still on.
        if aten.is_custom(func):
            return call_custom(func, args, kwargs)
        return call(state, func, args, kwargs)


def call(state: Runtime, func: Any, args: Any, kwargs: Any) -> Any:
    """Any of torch's own functions."""
    if torch_private.is_faking():
        return _call_on(torch.device("cpu"), func, args, kwargs)
    if not state.tracks_devices:
        return _call_untracked(state, func, args, kwargs)
    if aten.Backward.passes_running:
        with aten.in_function(True):
            return _call_tracked(func, args, kwargs)
    return _call_tracked(func, args, kwargs)


def _call_tracked(func: Any, args: Any, kwargs: Any) -> Any:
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


def call_custom(op: Any, args: Any, kwargs: Any) -> Any:
    """An op from torch.library. A body in Python runs with the emulator on, as other code does."""
    if extensions.is_stand_in(op):
        return extensions.call_stand_in(op)
    overload = op
    if not isinstance(op, torch_private.OpOverload):
        overload = torch_private.resolve(op, args, kwargs)
    inputs = tensors_in((*args, *kwargs.values()))
    device = next((each for each in map(storages.device_of, inputs) if each is not None), None)
    if not runtime().tracks_devices and runtime().backing.type == "cpu":
        device = 0
    if not any(torch_private.has_python_kernel(overload, key) for key in _PYTHON_KEYS):
        if device is not None and not runtime().tracks_devices:
            return _untracked_extension(overload, args, kwargs)
        return call(runtime(), op, args, kwargs)
    has_cuda_kernel = device is not None and torch_private.has_python_kernel(overload, "CUDA")
    key = "CUDA" if has_cuda_kernel else "CPU"
    is_composite = not has_cuda_kernel and torch_private.has_kernel(
        overload, "CompositeImplicitAutograd"
    )
    if not is_composite and torch_private.is_faking():
        return overload(*args, **kwargs)
    if not is_composite and device is not None and aten.has_other_modes():
        # They must see the op first, and see its tensors as the CPU's.
        with torch_private.below_other_modes(aten.KernelChoice(overload, key, GpuMode)):
            return overload(*args, **kwargs)
    # A backward pass's mode would see the op and not its body.
    needs_choice = has_cuda_kernel or aten.Backward.passes_running
    with GpuMode(), aten.KernelChoice(overload, key) if needs_choice else nullcontext():
        return torch_private.call_past_function_modes(overload, args, kwargs)


def _untracked_extension(overload: Any, args: Any, kwargs: Any) -> Any:
    try:
        return overload(*args, **kwargs)
    except NotImplementedError as error:
        raise unsupported(f"{overload} has only compiled GPU code") from error


def _call_untracked(state: Runtime, func: Any, args: Any, kwargs: Any) -> Any:
    """Every tensor seems to be on GPU 0, and is really on the backing device."""
    attribute = getattr(getattr(func, "__self__", None), "__name__", None)
    if attribute in ("is_cuda", "is_cpu", "is_meta"):
        return attribute == "is_cuda"
    if attribute == "device":
        return torch.device("cuda", 0)
    return _call_on(state.backing, func, args, kwargs)


def _call_on(backing: torch.device, func: Any, args: Any, kwargs: Any) -> Any:
    """With this device wherever the call names a GPU."""
    if func is Tensor.cuda:
        return args[0].to(backing)

    def backed(value: Any) -> Any:
        is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return backing if is_gpu or type(value) is int else value

    if "device" in kwargs and func is not torch.device:
        kwargs = {**kwargs, "device": backed(kwargs["device"])}
    if func is Tensor.to:
        args = [backed(argument) for argument in args]
    return func(*args, **kwargs)


def default_device_handler(real: Callable[..., Any]) -> Callable[..., Any]:
    """`set_default_device` keeps its mode below all others, so what it adds is translated anew."""

    def handle(context: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        state, kwargs = current_runtime(), kwargs or {}
        if (
            state is None
            or context.device.type != "cuda"
            or not torch_private.takes_default_device(func)
        ):
            return real(context, func, types, args, kwargs)
        if kwargs.get("device") is not None:
            return func(*args, **kwargs)
        return call(state, func, args, {**kwargs, "device": context.device})

    return handle
