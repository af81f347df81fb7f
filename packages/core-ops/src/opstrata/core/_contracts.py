"""Find the faults that only a real call can show."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from opstrata.core import _definition, _torch
from opstrata.core._definition import Definition
from opstrata.core._results import settle, tensors_in
from opstrata.core._watching import watching


class ContractError(RuntimeError):
    """An op did something that its registration rules out."""


def check_contracts() -> AbstractContextManager[None]:
    """Check each op call in the process, and raise ContractError at the first breach.

    It finds undeclared mutation, a result that aliases an input, and a fake that disagrees with
    the kernel. Each input is copied and compared, so expect a slow run. `OPSTRATA_CHECK=1` does
    the same for a whole program.
    """
    return watching(_check)


def _check(definition: Definition, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
    spec = definition.spec
    inputs = [
        (name, tensor)
        for name, value in arguments.items()
        for tensor in tensors_in([value])
        if tensor.layout is torch.strided
    ]
    # Comparing values synchronises, which the capture of a CUDA graph forbids.
    if any(t.is_cuda for _, t in inputs) and torch.cuda.is_current_stream_capturing():
        return run()
    written = [tensor for name, tensor in inputs if name in spec.schema.mutated]
    kept = [
        (name, t, t.stride(), _bits(t)) for name, t in inputs if name not in spec.schema.mutated
    ]
    has_fake = spec.fake is not None and bool(spec.schema.results)
    expected = unfaked = None
    try:
        expected = definition.expected(arguments) if has_fake else None
    except Exception as error:
        has_fake = False
        # A reference that cannot be traced is no fault in an eager program.
        is_reference = getattr(spec.fake, "__wrapped__", None) is spec.function
        unfaked = None if is_reference else error

    def breaches(result: Any) -> Iterator[str]:
        for name, tensor, strides, before in kept:
            if tensor.stride() != strides or _changed(tensor, before, written):
                yield f"changed {name!r} without declaring it; add it to mutates_args"
        for output in tensors_in([result]):
            for name, tensor, _, _ in kept:
                shared = [t for t in (tensor, *written) if _torch.shares_storage(output, t)]
                if len(shared) == 1 and shared[0] is tensor and output.numel():
                    yield f"returned an alias of {name!r}; return a new tensor, such as a .clone()"
        if unfaked is not None:
            yield f"served a call for which its fake raises {unfaked!r}; mend the fake"
        if has_fake:
            settled = settle(definition.name, spec.schema, spec.contiguous, result, written)
            for difference in _differences(settled, expected):
                yield f"returned {difference}; make the fake and the kernel agree"

    result = run()
    for breach in breaches(result):
        raise ContractError(f"{definition.name} {breach}")
    return result


def _bits(tensor: Tensor) -> Tensor:
    """A copy in which NaN equals NaN, with one more dimension for each element's bytes."""
    values = tensor.detach().resolve_conj().resolve_neg().unsqueeze(-1)
    return (
        torch.empty_like(values, memory_format=torch.contiguous_format)
        .copy_(values)
        .view(torch.uint8)
    )


def _changed(tensor: Tensor, before: Tensor, written: list[Tensor]) -> bool:
    after = _bits(tensor)
    if after.shape != before.shape:
        return True
    changed = after != before
    # An argument may overlap one that is declared mutable, as in add(x, y, out=x).
    if neighbours := [other for other in written if _torch.shares_storage(tensor, other)]:
        declared = tensor.new_zeros(tensor.untyped_storage().nbytes(), dtype=torch.bool)
        for other in neighbours:
            _bytes_of(other, declared).fill_(True)
        changed &= ~_bytes_of(tensor, declared)
    return bool(changed.any())


def _bytes_of(tensor: Tensor, storage: Tensor) -> Tensor:
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    return storage.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size)


def _differences(result: Any, expected: Any) -> Iterator[str]:
    reals, fakes = list(tensors_in([result])), list(tensors_in([expected]))
    if len(reals) != len(fakes):
        yield f"{len(reals)} tensors where its fake returns {len(fakes)}"
    for real, fake in zip(reals, fakes, strict=False):
        # A size that depends on the data is symbolic in the fake, and matches any.
        known = [i for i, size in enumerate(fake.shape) if isinstance(size, int)]
        if real.dtype != fake.dtype:
            yield f"dtype {real.dtype} where its fake says {fake.dtype}"
        elif real.device != fake.device:
            yield f"device {real.device} where its fake says {fake.device}"
        elif real.dim() != fake.dim() or any(real.shape[i] != fake.shape[i] for i in known):
            yield f"shape {tuple(real.shape)} where its fake says {tuple(fake.shape)}"
        elif (
            len(known) == real.dim()
            and real.numel()
            and any(real.shape[i] > 1 and real.stride(i) != fake.stride(i) for i in known)
        ):
            yield f"strides {real.stride()} where its fake says {fake.stride()}"


if os.environ.get("OPSTRATA_CHECK", "").strip().lower() not in ("", "0", "false", "no", "off"):
    _definition.watchers.append(_check)
