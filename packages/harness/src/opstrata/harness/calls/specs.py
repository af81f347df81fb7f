"""An op's arguments without their contents, and arguments like them made again."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opstrata.harness.tensors import span
from opstrata.harness.text import dtype_name


class TensorSpec(NamedTuple):
    """A tensor without its contents."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        """How many elements of storage it reaches over."""
        return span(self.shape, self.strides)


def spec_of(value: Any) -> Any:
    """A hashable description. Raises TypeError for a value that a file could not hold."""
    if isinstance(value, Tensor):
        if value.layout is not torch.strided:
            raise TypeError(f"a {value.layout} tensor")
        return TensorSpec(value.dtype, tuple(value.shape), value.stride())
    if isinstance(value, list | tuple):
        return tuple([spec_of(member) for member in value])
    if value is None or isinstance(value, int | float | str | torch.dtype | torch.device):
        return math.nan if value != value else value  # One NaN, so that it equals itself as a key.
    raise TypeError(f"a {type(value).__name__}")


def realize(spec: Any, device: torch.device, rng: torch.Generator) -> Any:
    """Floating-point tensors get normal values, and the others zeros."""
    if isinstance(spec, TensorSpec):
        if spec.dtype.is_complex or (spec.dtype.is_floating_point and _is_castable(spec.dtype)):
            flat = torch.randn(spec.span, generator=rng, device=device).to(spec.dtype)
        else:
            flat = torch.zeros(spec.span * spec.dtype.itemsize, dtype=torch.uint8, device=device)
            flat = flat.view(spec.dtype) if spec.span else flat.new_empty(0, dtype=spec.dtype)
        return flat.as_strided(spec.shape, spec.strides)
    if isinstance(spec, tuple):
        return [realize(member, device, rng) for member in spec]
    return device if isinstance(spec, torch.device) else spec


def to_json(spec: Any) -> Any:
    if isinstance(spec, TensorSpec):
        return {"dtype": dtype_name(spec.dtype), "shape": spec.shape, "strides": spec.strides}
    if isinstance(spec, tuple):
        return [to_json(member) for member in spec]
    if isinstance(spec, torch.dtype):
        return {"dtype": dtype_name(spec)}
    if isinstance(spec, torch.device):
        return {"device": spec.type}
    if isinstance(spec, float) and not math.isfinite(spec):
        return {"float": str(spec)}
    return spec


def from_json(data: Any) -> Any:
    """Raises ValueError for what `to_json` could not have written."""
    if isinstance(data, list):
        return tuple(map(from_json, data))
    if not isinstance(data, dict):
        return data
    if data.keys() == {"device"}:
        return torch.device("cpu")  # A replay runs on the device that it is given.
    if data.keys() == {"float"} and data["float"] in ("inf", "-inf", "nan"):
        return float(data["float"])
    dtype = vars(torch).get(str(data.get("dtype")))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{data.get('dtype')!r:.40} is not a dtype")
    if data.keys() == {"dtype"}:
        return dtype
    shape, strides = data.get("shape"), data.get("strides")
    if isinstance(shape, list) and isinstance(strides, list) and len(shape) == len(strides):
        spec = TensorSpec(dtype, tuple(shape), tuple(strides))
        if all(type(n) is int and 0 <= n < 2**56 for n in shape + strides) and spec.span < 2**56:
            return spec
    raise ValueError(f"{shape!r:.40} and {strides!r:.40} are not a shape and its strides")


def describe(spec: Any) -> str:
    if isinstance(spec, TensorSpec):
        sizes, expected, dense = ",".join(map(str, spec.shape)), 1, True
        for size, step in zip(reversed(spec.shape), reversed(spec.strides), strict=True):
            if size != 1 and step != expected:
                dense = False
            expected *= size
        return f"[{sizes}]" if dense else f"[{sizes}]/{','.join(map(str, spec.strides))}"
    if isinstance(spec, tuple):
        return f"({','.join(map(describe, spec))})"
    return dtype_name(spec) if isinstance(spec, torch.dtype) else str(spec)


def _is_castable(dtype: torch.dtype) -> bool:
    return dtype is not torch.float4_e2m1fn_x2
