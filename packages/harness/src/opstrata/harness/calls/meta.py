"""Tell code that needs a tensor's values from code that is wrong, when it fails on meta tensors."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from opstrata.harness.nesting import map_tensors, tensors_in
from opstrata.harness.tensors import untouched

_MOST_TRIED_ON_CPU = 2**26  # Elements.


class NeedsValues(Exception):
    """The code is not wrong, but cannot run on meta tensors."""


class NoticingMissingValues(TorchFunctionMode):
    """Within the block, such a call raises NeedsValues in place of torch's own error."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except Exception as error:
            if isinstance(error, NotImplementedError) or _works_on_cpu(func, args, kwargs):
                name = getattr(func, "__name__", func)
                raise NeedsValues(f"{name} reads the values of a tensor") from error
            raise


def _works_on_cpu(func: Any, args: Any, kwargs: Any) -> bool:
    tensors = tensors_in([args, kwargs])
    if not tensors or any(tensor.numel() > _MOST_TRIED_ON_CPU for tensor in tensors):
        return False
    try:
        zeros = map_tensors(_zeros_like, {"args": args, "kwargs": kwargs})
        func(*zeros["args"], **zeros["kwargs"])
    except Exception:
        return False
    return True


def _zeros_like(path: str, tensor: Tensor) -> Tensor:
    return untouched(tensor.shape, tensor.stride(), tensor.dtype)
