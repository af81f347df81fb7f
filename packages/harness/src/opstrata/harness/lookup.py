"""From the names that users type to ops, kernels, dtypes, devices and generators."""

import importlib
import importlib.util
from collections.abc import Iterable
from typing import Any

import torch

from opstrata.core import Kernel, Op, registered_ops
from opstrata.harness.errors import UsageError, unknown
from opstrata.harness.text import short_name
from opstrata.signatures import (
    FormatSignature,
    InputGenerator,
    get_benchmark_shapes,
    get_input_generator,
    get_standard_shapes,
)

AnyOp = Op[..., Any]

# Its ops can be named without an import, where it is installed.
_CATALOGUE = "opstrata.kernels"
_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
    "float64": torch.float64,
}
_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "float": "float32",
    "fp64": "float64",
    "double": "float64",
}


def load_catalogue() -> None:
    if importlib.util.find_spec(_CATALOGUE) is not None:
        importlib.import_module(_CATALOGUE)


def find_op(name: str | AnyOp) -> AnyOp:
    """By full name, or by bare name: the catalogue's op, else the only one called so."""
    if isinstance(name, Op):
        return name
    if not isinstance(name, str):
        raise UsageError(f"expected an @op or its name, got {name!r}")
    load_catalogue()
    ops = {op.name: op for op in registered_ops()}
    if found := ops.get(name) or ops.get(f"opstrata::{name}"):
        return found
    matches = [full for full in ops if full.endswith(f"::{name}")]
    if len(matches) > 1:
        raise UsageError(f"the op {name!r} could be {' or '.join(matches)}; give its full name")
    if not matches:
        raise unknown("op", name, ops if "::" in name else map(short_name, ops))
    return ops[matches[0]]


def find_ops(names: Iterable[str] | None) -> list[AnyOp]:
    """The named ops, or all of them when none is named."""
    load_catalogue()
    return list(dict.fromkeys(map(find_op, names or ()))) or registered_ops()


def find_kernel(op: AnyOp, name: str) -> Kernel:
    if name not in op.kernels:
        raise unknown(f"{short_name(op.name)} kernel", name, op.kernels)
    return op.kernels[name]


def find_dtype(name: str | torch.dtype) -> torch.dtype:
    if isinstance(name, torch.dtype):
        return name
    key = str(name).strip().lower().removeprefix("torch.")
    key = _DTYPE_ALIASES.get(key, key)
    if key not in _DTYPES:
        raise unknown("dtype", str(name), [*_DTYPES, "bf16", "fp16", "fp32"])
    return _DTYPES[key]


def find_device(name: str | torch.device | None) -> torch.device:
    """The named device, if it is here; by default the accelerator, and else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    here = ["cpu"]
    if accelerator is not None:
        count = torch.accelerator.device_count()
        here += [accelerator.type, *(f"{accelerator.type}:{index}" for index in range(count))]
    if str(name) not in here:
        raise UsageError(f"there is no device {str(name)!r} here; choose from {', '.join(here)}")
    return torch.device(name)


def generator_for(
    op: AnyOp,
    dtype: torch.dtype,
    device: torch.device | str,
    *,
    format_signature: FormatSignature | None = None,
    seed: int = 42,
) -> InputGenerator:
    family, mode = op.name.split("::")
    try:
        return get_input_generator(
            family, mode, dtype, {}, format_signature=format_signature, device=device, seed=seed
        )
    except KeyError:
        raise UsageError(
            f"{op.name} has no input generator; register one with "
            f"set_input_generator({family!r}, {mode!r}, YourGenerator)"
        ) from None


def shapes_for(op: AnyOp, benchmark: bool = False) -> list[dict[str, Any]]:
    family, mode = op.name.split("::")
    try:
        return (get_benchmark_shapes if benchmark else get_standard_shapes)(family, mode)
    except KeyError:
        raise UsageError(
            f"{op.name} has no shapes; register some with "
            f"set_standard_shapes({family!r}, {mode!r}, [{{...}}])"
        ) from None


def has_generator(op: AnyOp) -> bool:
    try:
        generator_for(op, torch.float32, "cpu")
    except UsageError:
        return False
    return True
