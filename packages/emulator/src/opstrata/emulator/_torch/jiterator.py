"""torch.cuda.jiterator. Its kernel is C++ for one element, so the host's compiler builds it."""

import ctypes
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opstrata.emulator._base.building import BuildError, NativeLibrary
from opstrata.emulator._base.cache import cache_folder, ensure_file
from opstrata.emulator._runtime.session import unsupported
from opstrata.emulator._torch.graphs import is_capturing

_TYPES = {
    torch.bool: "bool",
    torch.uint8: "std::uint8_t",
    torch.int8: "std::int8_t",
    torch.int16: "std::int16_t",
    torch.int32: "std::int32_t",
    torch.int64: "std::int64_t",
    torch.float32: "float",
    torch.float64: "double",
    torch.complex64: "std::complex<float>",
    torch.complex128: "std::complex<double>",
}
_COMPUTED_IN = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
_SOURCE = """
#include <cstdint>
#include <{header}>
using namespace std;
{code}
using Element = {element};
extern "C" __attribute__((visibility("default"))) void run(Element** columns, int64_t count) {{
  for (int64_t i = 0; i < count; ++i) {statement};
}}
"""


def launch(
    code: str,
    name: str,
    returns_by_reference: bool,
    result_count: int,
    tensors: Sequence[Tensor],
    options: Mapping[str, Any],
) -> Tensor | tuple[Tensor, ...]:
    """The function takes the tensors' elements, then the options, and then any results."""
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    wide, device = _COMPUTED_IN.get(dtype, dtype), tensors[0].device
    if wide not in _TYPES or is_capturing():
        raise unsupported(f"the jiterator cannot run in a CUDA graph, or in {dtype}")
    if any(tensor.device != device for tensor in tensors) or device.type != "cuda":
        raise RuntimeError("Expected all tensors to be on the same CUDA device")
    numbers = [
        torch.tensor(value, dtype=_exact_dtype(value), device=device) for value in options.values()
    ]
    inputs = [each.to(wide).contiguous() for each in torch.broadcast_tensors(*tensors, *numbers)]
    results = [torch.empty_like(inputs[0]) for _ in range(result_count)]

    columns = [each.data_ptr() for each in (*inputs, *results)]
    elements = [f"columns[{number}][i]" for number in range(len(columns))]
    if returns_by_reference:
        statement = f"{name}<Element>({', '.join(elements)})"
    else:
        statement = f"{elements[-1]} = {name}<Element>({', '.join(elements[:-1])})"
    header = "complex" if wide.is_complex else "math.h"
    source = _SOURCE.format(header=header, code=code, element=_TYPES[wide], statement=statement)
    addresses = (ctypes.c_void_p * len(columns))(*columns)
    _built(source).run(addresses, ctypes.c_int64(inputs[0].numel()))
    rounded = tuple(result.to(dtype) for result in results)
    return rounded[0] if result_count == 1 else rounded


def _exact_dtype(number: Any) -> torch.dtype:
    if isinstance(number, complex):
        return torch.complex128
    return torch.float64 if isinstance(number, float) else torch.int64


@functools.cache
def _built(source: str) -> ctypes.CDLL:
    folder = cache_folder(f"jiterator/{hashlib.sha256(source.encode()).hexdigest()[:20]}")
    ensure_file(folder / "kernel.cpp", source.encode())
    try:
        return ctypes.CDLL(str(NativeLibrary("jiterator", folder, ("-fwrapv",), None).built()))
    except BuildError as error:
        raise unsupported(
            "the host's compiler cannot build this kernel of the jiterator"
        ) from error
