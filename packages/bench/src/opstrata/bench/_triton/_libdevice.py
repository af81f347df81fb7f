"""libdevice's functions, which the stock interpreter lacks, by their numpy twins."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as stock

from opstrata.bench._triton._builder import Unsupported, holding, numbers, through_torch
from opstrata.bench._triton._floats import Array

_SAME_NAME = """abs floor ceil trunc rint sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan
    sinh cosh tanh hypot copysign fmod isnan isinf signbit ldexp nextafter"""
_FROM_TORCH = "erf erfc erfinv lgamma rsqrt asin acos atan atan2 asinh acosh atanh"
_TWINS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{name: through_torch(getattr(torch, name)) for name in _FROM_TORCH.split()},
    **dict.fromkeys(("nearbyint", "llrint", "float2int_rn"), np.rint),
    **dict.fromkeys(("round", "llround"), lambda x: np.trunc(x + np.copysign(0.5, x))),
    **dict.fromkeys(("finitef", "isfinited"), np.isfinite),
    **dict.fromkeys(("div", "divide"), np.divide),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "rcp": np.reciprocal,
    "pow": np.power,
    "fma": lambda x, y, z: x * y + z,
    "exp10": lambda x: 10.0**x,
    "saturatef": lambda x: np.fmin(np.fmax(x, 0), 1),
    "normcdf": through_torch(torch.special.ndtr),
}
_RESULTS = {"llrint": tl.int64, "llround": tl.int64, "float2int_rn": tl.int32}


def twin(name: str) -> Callable[..., Any]:
    plain = name[len("fast_") : -1] if name.startswith("fast_") else name.removesuffix("_rn")
    function = _TWINS.get(name) or _TWINS.get(plain)

    def call(*arguments: Any) -> Any:
        if function is None:
            raise Unsupported(f"libdevice.{name}")
        tensors = [stock.interpreter_semantic.to_tensor(argument) for argument in arguments]
        values = [numbers(tensor.handle) for tensor in tensors]
        result = function(*(v.astype(np.float64) if v.dtype.kind == "f" else v for v in values))
        type_ = tl.int1 if result.dtype == bool else _RESULTS.get(name, tensors[0].dtype)
        block = any(tensor.type.is_block() for tensor in tensors)
        shaped = tl.block_type(type_, list(result.shape)) if block else type_
        return tl.tensor(holding(result, type_), shaped)

    return call
